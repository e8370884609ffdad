//! `plan --gpu` for our own engine: the same graph and planner as on the CPU, with CUDA's sizes and a card's budget.

use plimsoll_cards::Card;
use plimsoll_cuda::LEAST_CAPABILITY;
use plimsoll_graph::{CacheType, WeightType};
use plimsoll_launch::Target;
use plimsoll_launch::cuda::cards;
use plimsoll_planner::{Fitted, Ledger, Problem};
use plimsoll_vllm_forecast::{Footprint, Forecast, VllmCommand, quote};

use super::bars::Bar;
use super::capacity::{Capacity, Curve};
use super::gpu_text::{GpuAnswer, GpuText};
use super::{Plan, Planned, vllm};

const UNTRIED: &str = "Plimsoll has never run on a real GPU, so no plan has been compared with one.";

pub fn plan(target: &Target, card: &Card, problem: &Problem, flags: &Plan) -> Planned {
    let ranks = target.ranks;
    let fitted = problem.fit();
    let capacity = Capacity::of(problem, &fitted, flags.shared.users);
    let mut curves = Vec::from_iter(Curve::ours(problem, &fitted, flags));
    let Fitted { mut ledger, cause, plan, ranges } = fitted;
    let refusal = plimsoll_cuda::check(problem.graph).err().map(|why| format!("`serve` would refuse it: {why}."));
    ledger.notes.extend(target.notes().chain(refusal.clone()).chain(notes(card)));
    let (vllm, their_curve) = under_vllm(target, card, ledger.max_model_len, flags).unzip();
    curves.extend(their_curve.flatten());
    let mut bars = Bar::of_ranks("Plimsoll", &ledger);
    bars.extend(vllm.iter().flat_map(|it| Bar::of_ranks(&format!("vLLM {} (forecast)", it.vllm_version), &it.ledger)));

    let (command, gpu_supported) = (command(&ledger), card.capability >= LEAST_CAPABILITY);
    let (gpu, ranges) = (card.to_string(), vec![ranges; ranks]);
    let answer = GpuAnswer { ledger, cause, gpu, gpu_supported, ranges, capacity, command, vllm };
    let heading = format!("{} on {}", target.name.escape_debug(), cards(card, ranks));
    let text = GpuText { heading: &heading, answer: &answer, bars: &bars }.to_string();
    let caveats = [
        (!gpu_supported).then_some("Plimsoll does not support this card."),
        refusal.map(|_| "The GPU kernels cannot run this model."),
    ];
    let caveat = caveats.into_iter().flatten().next();
    let (model, json, plan) = (target.name.clone(), serde_json::json!(answer), Some(plan));
    Planned { model, heading, ledger: answer.ledger, caveat, text, json, bars, curves, plan }
}

/// What every plan for this card must say.
pub fn notes(card: &Card) -> impl Iterator<Item = String> {
    let [has, needs] = [card.capability, LEAST_CAPABILITY].map(|(major, minor)| format!("sm_{major}{minor}"));
    let unsupported = (card.capability < LEAST_CAPABILITY).then(|| {
        format!("Plimsoll does not support this card: it is {has}, and BF16 needs {needs}. Try --engine vllm.")
    });
    card.caveats().map(String::from).chain(unsupported).chain([UNTRIED.into()])
}

fn under_vllm(target: &Target, card: &Card, context: usize, flags: &Plan) -> Option<(Forecast, Option<Curve>)> {
    let (settings, text) = (target.options.settings, |count: usize| count.to_string());
    let values = [
        ("tensor-parallel-size", Some(text(target.ranks))),
        ("max-model-len", Some(text(context))),
        ("max-num-seqs", settings.max_num_seqs.map(text)),
        ("max-num-batched-tokens", settings.max_num_batched_tokens.map(text)),
        ("gpu-memory-utilization", flags.engine.gpu.gpu_memory_utilization.map(|share| share.to_string())),
        ("kv-cache-memory-bytes", settings.kv_cache_bytes.map(|bytes| bytes.to_string())),
        ("kv-cache-dtype", (settings.precision.cache == CacheType::Fp8).then(|| "fp8".into())),
        // vLLM's way to make smaller weights while loading.
        ("quantization", (settings.precision.weights != WeightType::Bf16).then(|| "fp8".into())),
    ];
    let valued = values.into_iter().filter_map(|(flag, value)| Some(format!("--{flag}={}", value?)));
    let words: Vec<String> = valued.chain(flags.engine.gpu.enforce_eager.then(|| "--enforce-eager".into())).collect();
    let model = Footprint::from_config(&target.config).ok()?;
    let setup = vllm::setup(&model, VllmCommand::parse(&words).ok()?, card.clone(), &flags.shared);
    Some((setup.forecast().ok()?, Curve::vllms(&setup, flags)))
}

/// `None` also where a word has a control character, which no quoting keeps from a terminal.
fn command(ledger: &Ledger) -> Option<String> {
    let given = std::env::args_os().skip(1).map(|word| word.into_string().ok());
    let words: Vec<String> =
        given.chain(ledger.fixes.first()?.flags.iter().cloned().map(Some)).collect::<Option<_>>()?;
    let line = words.iter().fold("plimsoll".to_owned(), |line, word| format!("{line} {}", quote(word)));
    (!line.contains(char::is_control)).then_some(line)
}
