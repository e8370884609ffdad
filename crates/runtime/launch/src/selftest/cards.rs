//! `selftest` on GPUs: each card's checks, the first card's speeds, and a model on one card and on all.

use std::time::Duration;

use plimsoll_conformance::{Scale, timed_cases};
use plimsoll_cuda::formats::{dense_cases, expert_cases};
use plimsoll_cuda::selftest::{CudaHarness, CudaTiming, TimedStep};
use plimsoll_cuda_driver::{Device, Number, Platform};
use plimsoll_planner::Bytes;
use serde::Serialize;
use serde_json::{Value, json};

use super::options::{NOTHING_MATCHES, SelftestOptions};
use super::speed::Speed;
use crate::cuda::checks::{Check, Product, Suite, attempt};
use crate::cuda::model;
use crate::failure::Failure;

/// Decoding for one sequence and for two batches, and a step of a prompt.
const STEPS: [TimedStep; 4] = [step(1, 4096, 1), step(32, 4096, 1), step(256, 1024, 1), step(1, 4096, 2048)];
const SIMULATED_STEPS: [TimedStep; 4] = [step(1, 40, 1), step(2, 40, 1), step(3, 20, 1), step(1, 40, 20)];
const TRIES: usize = 5;

struct Session<'a> {
    platform: &'a dyn Platform,
    options: &'a SelftestOptions<'a>,
    checks: Vec<CardCheck>,
    speeds: Option<Speeds>,
}

#[derive(Serialize)]
struct CardCheck {
    #[serde(flatten)]
    check: Check,
    /// None for the checks of a whole model.
    gpu: Option<usize>,
}

#[derive(Serialize)]
struct Speeds {
    bandwidth_bytes_per_second: f64,
    peak_operations_per_second: f64,
    kernels: Vec<Timed>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Timed {
    Done { kernel: &'static str, one_token: Speed, small_batch: Speed, large_batch: Speed, many_tokens: Speed },
    Failed { kernel: &'static str, error: String },
}

pub fn selftest(platform: &dyn Platform, options: &SelftestOptions, document: &mut Value) -> Result<(), Failure> {
    let mut session = Session { platform, options, checks: Vec::new(), speeds: None };
    let ended = session.run();
    document["libraries"] = platform.describe().into();
    document["gpus"] = platform.cards().iter().map(|card| card.name.as_str()).collect();
    document["checks"] = json!(session.checks);
    document["speeds"] = json!(session.speeds);
    ended?;
    if session.checks.is_empty() && session.timings().is_empty() {
        return Err(Failure::bad_input(NOTHING_MATCHES));
    }
    match session.passed() {
        true => session.show("\nNothing has failed."),
        false => Err(Failure::failed("a check has failed; please report this output, and meanwhile use --device cpu")),
    }
}

impl Session<'_> {
    fn run(&mut self) -> Result<(), Failure> {
        self.show(&self.platform.describe())?;
        self.platform.compile(0, &plimsoll_cuda::all_sources());
        if self.options.checks {
            self.check_cards()?;
            self.check_models()?;
        }
        if self.options.timings && self.passed() {
            self.time()?;
        }
        Ok(())
    }

    /// The first card gets every check, and the others what `serve` gives them.
    fn check_cards(&mut self) -> Result<(), Failure> {
        let (platform, options, quick) = (self.platform, self.options, Suite::quick(&model::model()?.graph));
        for (card, properties) in platform.cards().iter().enumerate() {
            let ((major, minor), total) = (properties.capability, Bytes(properties.total_bytes));
            self.show(&format!("\nGPU {card}: {}, sm_{major}{minor}, {total}", properties.name))?;
            let suite = if card == 0 { &Suite::full(properties) } else { &quick };
            let ended = suite.run(platform, card, options.wants, &mut |check| self.add(Some(card), check));
            if let Err(failure) = ended {
                self.add(Some(card), Check::of("starting the card", 0.0, Err(failure)))?;
            }
        }
        Ok(())
    }

    fn check_models(&mut self) -> Result<(), Failure> {
        let (options, all) = (self.options, Some(self.platform.cards().len()).filter(|&cards| cards > 1));
        for ranks in [1].into_iter().chain(all) {
            let names = model::names(ranks);
            if !names.iter().any(|name| (options.wants)(name)) {
                continue;
            }
            self.show("")?;
            let checks = attempt(|| model::check(self.platform, ranks))
                .unwrap_or_else(|failure| names.map(|name| Check::of(name, 0.0, Err(failure.clone()))));
            for check in checks.into_iter().filter(|check| (options.wants)(&check.name)) {
                self.add(None, check)?;
            }
        }
        Ok(())
    }

    fn time(&mut self) -> Result<(), Failure> {
        let is_simulated = self.platform.cards().iter().any(|card| card.simulated);
        let (scale, steps) = if is_simulated { (Scale::Miniature, SIMULATED_STEPS) } else { (Scale::Large, STEPS) };
        let mut cases = timed_cases(scale);
        cases.extend(dense_cases(scale).into_iter().chain(expert_cases(scale)));
        cases.retain(|case| (self.options.wants)(case.name));
        if cases.is_empty() {
            return Ok(());
        }
        // Its context serves the handles that follow.
        let held = self.platform.open(0)?;
        let (bandwidth, peak) = ceilings(&*held)?;
        let [small, large] = [1, 2].map(|index| format!("{} sequences", steps[index].sequences));
        self.show(&format!(
            "\nGPU 0 moves {:.0} GB/s at best, and cuBLASLt reaches {:.0} GOP/s in BF16.{}\n\
             {:>47}{small:>19}{large:>19}{:>22}",
            bandwidth / 1e9,
            peak / 1e9,
            if is_simulated { " It is simulated, so its speeds mean nothing." } else { "" },
            "1 token",
            format!("{} tokens", steps[3].rows),
        ))?;
        let speed = |CudaTiming { seconds, bytes, operations }| Speed::new(seconds, bytes, operations, bandwidth, peak);
        let mut kernels = Vec::new();
        for case in cases {
            let timed = match attempt(|| Ok(CudaHarness::new(self.platform).time(&case.graph, &steps)?)) {
                Ok(timings) => {
                    let [one_token, small_batch, large_batch, many_tokens] = [0, 1, 2, 3].map(|it| speed(timings[it]));
                    Timed::Done { kernel: case.name, one_token, small_batch, large_batch, many_tokens }
                }
                Err(failure) => Timed::Failed { kernel: case.name, error: failure.message().into() },
            };
            self.show(&timed.text())?;
            kernels.push(timed);
        }
        self.speeds = Some(Speeds { bandwidth_bytes_per_second: bandwidth, peak_operations_per_second: peak, kernels });
        Ok(())
    }

    fn add(&mut self, gpu: Option<usize>, check: Check) -> Result<(), Failure> {
        let verdict = if check.passed { "ok" } else { "FAIL" };
        let line = format!("  {:<48}{verdict:<4}{:>10.1e}  {}", check.name, check.error, check.remark);
        self.checks.push(CardCheck { check, gpu });
        self.show(line.trim_end())
    }

    fn timings(&self) -> &[Timed] {
        self.speeds.as_ref().map_or(&[], |speeds| &speeds.kernels)
    }

    fn passed(&self) -> bool {
        self.checks.iter().all(|it| it.check.passed) && self.timings().iter().all(|it| matches!(it, Timed::Done { .. }))
    }

    fn show(&self, line: &str) -> Result<(), Failure> {
        (self.options.show)(line, true)
    }
}

impl Timed {
    fn text(&self) -> String {
        match self {
            Self::Done { kernel, one_token, small_batch, large_batch, many_tokens } => {
                let [one, small, large] = [one_token, small_batch, large_batch].map(|speed| speed.bandwidth());
                format!("  {kernel:<26}{one:>19}{small:>19}{large:>19}{:>22}", many_tokens.arithmetic())
            }
            Self::Failed { kernel, error } => format!("  {kernel:<26}FAIL  {error}"),
        }
    }
}

const fn step(sequences: usize, length: usize, rows: usize) -> TimedStep {
    TimedStep { sequences, length, rows }
}

/// Bytes and operations a second. The first is the memory's rating, or failing that the speed of a large fill.
fn ceilings(device: &dyn Device) -> Result<(f64, f64), Failure> {
    let best = |work: &mut dyn FnMut() -> plimsoll_cuda_driver::Result<()>| {
        let least = (0..TRIES).try_fold(Duration::MAX, |least, _| device.time(work).map(|time| time.min(least)));
        least.map(|time| time.as_secs_f64().max(1e-9))
    };
    let product = Product::new(device)?;
    let peak = 2.0 * (product.side as f64).powi(3) / best(&mut || product.run(product.side, Number::Bf16))?;
    if device.properties().bandwidth > 0.0 {
        return Ok((device.properties().bandwidth, peak));
    }
    let span = device.arena(32 * product.side * product.side)?;
    Ok((span.bytes() as f64 / best(&mut || device.fill(span, 1))?, peak))
}
