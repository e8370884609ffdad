//! `selftest` on GPUs: each card's checks, the first card's speeds, and a model on one card and on all.

use std::sync::Arc;
use std::time::Duration;

use plimsoll_conformance::{Scale, cases};
use plimsoll_cuda::selftest::CudaHarness;
use plimsoll_cuda_driver::{Device, Number, Platform};
use plimsoll_launch::cuda::checks::{Check, Product, Suite};
use plimsoll_launch::cuda::model;
use plimsoll_planner::Bytes;
use serde::Serialize;
use serde_json::json;

use super::Speed;
use crate::failure::{Failure, print};

/// Speeds are for the end of a sequence of this length: its last token, and a step of its last tokens.
const CONTEXT: usize = 4096;
const STEP_TOKENS: usize = 2048;
const TRIES: usize = 5;

struct Session<'a> {
    platform: &'a dyn Platform,
    json: bool,
    /// Each with its card; none for those of a whole model.
    checks: Vec<(Option<usize>, Check)>,
}

#[derive(Serialize)]
struct Speeds {
    bandwidth_bytes_per_second: f64,
    peak_operations_per_second: f64,
    kernels: Vec<Timed>,
}

#[derive(Serialize)]
struct Timed {
    kernel: &'static str,
    one_token: Speed,
    many_tokens: Speed,
}

/// Fails where `serve` could not even start the first card.
pub fn usable(platform: Arc<dyn Platform>) -> Result<Arc<dyn Platform>, Failure> {
    platform.open(0)?;
    Ok(platform)
}

pub fn selftest(platform: &dyn Platform, json: bool) -> Result<(), Failure> {
    let mut session = Session { platform, json, checks: Vec::new() };
    session.show(format!("{}\n", platform.describe()))?;
    session.check_cards()?;
    if session.passed() {
        session.check_models()?;
    }
    let speeds = session.passed().then(|| session.time()).transpose()?;
    if json {
        let check = |(card, check): &(Option<usize>, Check)| {
            let mut row = json!(check);
            row["gpu"] = json!(card);
            row
        };
        let document = json!({
            "passed": session.passed(),
            "libraries": platform.describe(),
            "gpus": platform.cards().iter().map(|card| &card.name).collect::<Vec<_>>(),
            "checks": session.checks.iter().map(check).collect::<Vec<_>>(),
            "speeds": speeds,
        });
        print(format_args!("{document:#}\n"))?;
    }
    match session.passed() {
        true => session.show("\nEvery check has passed.\n".into()),
        false => Err(Failure::failed("a check has failed; please report this output, and meanwhile use --device cpu")),
    }
}

impl Session<'_> {
    /// The first card gets long sequences, unless it is simulated, and the others what `serve` gives them.
    fn check_cards(&mut self) -> Result<(), Failure> {
        let (platform, suites) = (self.platform, [Suite::full(), Suite::quick(&model::model()?.graph)]);
        for (card, properties) in platform.cards().iter().enumerate() {
            let ((major, minor), total) = (properties.capability, Bytes(properties.total_bytes));
            self.show(format!("\nGPU {card}: {}, sm_{major}{minor}, {total}\n", properties.name))?;
            suites[usize::from(card > 0 || properties.simulated)]
                .run(platform, card, &mut |check| self.add(Some(card), check))?;
        }
        Ok(())
    }

    fn check_models(&mut self) -> Result<(), Failure> {
        self.show("\nFrom a plan to its tokens\n".into())?;
        let all = Some(self.platform.cards().len()).filter(|&cards| cards > 1);
        for ranks in [1].into_iter().chain(all) {
            model::check(self.platform, ranks)?.into_iter().try_for_each(|check| self.add(None, check))?;
        }
        Ok(())
    }

    fn time(&self) -> Result<Speeds, Failure> {
        let is_simulated = self.platform.cards().iter().any(|card| card.simulated);
        let (scale, context, tokens) =
            if is_simulated { (Scale::Awkward, 20, 4) } else { (Scale::Large, CONTEXT, STEP_TOKENS) };
        // Its context serves the handles that follow.
        let held = self.platform.open(0)?;
        let (bandwidth, peak) = ceilings(&*held)?;
        self.show(format!(
            "\nGPU 0 moves {:.0} GB/s at best, and cuBLASLt reaches {:.0} GOP/s in BF16.{}\n{:>47}{:>22}\n",
            bandwidth / 1e9,
            peak / 1e9,
            if is_simulated { " It is simulated, so its speeds mean nothing." } else { "" },
            "1 token",
            format!("{tokens} tokens"),
        ))?;
        let mut kernels = Vec::new();
        for case in cases(scale) {
            let speed = |rows| -> Result<Speed, Failure> {
                let timing = CudaHarness { step_tokens: tokens, ..CudaHarness::new(self.platform) }
                    .time(&case.graph, (context, rows))?;
                Ok(Speed::of(timing.bytes / timing.seconds, timing.operations / timing.seconds, bandwidth, peak))
            };
            let (one_token, many_tokens) = (speed(1)?, speed(tokens)?);
            self.show(format!("  {:<26}{:>19}{:>22}\n", case.name, one_token.bandwidth(), many_tokens.arithmetic()))?;
            kernels.push(Timed { kernel: case.name, one_token, many_tokens });
        }
        Ok(Speeds { bandwidth_bytes_per_second: bandwidth, peak_operations_per_second: peak, kernels })
    }

    fn add(&mut self, card: Option<usize>, check: Check) -> Result<(), Failure> {
        let verdict = if check.passed { "ok" } else { "FAIL" };
        let line = format!("  {:<30}{verdict:<4}{:>10.1e}  {}", check.name, check.error, check.remark);
        self.checks.push((card, check));
        self.show(format!("{}\n", line.trim_end()))
    }

    fn passed(&self) -> bool {
        self.checks.iter().all(|(_, check)| check.passed)
    }

    fn show(&self, text: String) -> Result<(), Failure> {
        if self.json { Ok(()) } else { print(text) }
    }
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
