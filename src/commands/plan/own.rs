//! `plan` for our own engine: which kind of plan a model gets, and the one for this machine's CPU.

use plimsoll_families::{Error, Model};
use plimsoll_launch::cpu::{CpuDriver, kernels};
use plimsoll_launch::{Driver, Overview, Target, cuda};
use plimsoll_planner::{Bytes, Fitted, Problem};
use serde_json::json;

use super::bars::{Bar, Bars};
use super::capacity::{Capacity, Curve};
use super::{Plan, Planned, gpu, unserved, vllm};
use crate::explained::Explained;
use crate::failure::Failure;
use crate::report::Report;

pub fn plan(name: &str, flags: &Plan) -> Result<Planned, Failure> {
    let (card, files) = (flags.card()?, &flags.engine.files);
    let source = files.open(name, flags.engine.revision.as_deref())?;
    let config = files.config(&source)?;
    let model = match Model::from_config(&config) {
        Ok(model) => model,
        Err(reason @ (Error::UnknownFamily(_) | Error::Unsupported { .. })) => {
            let unmeasured = |failure| Failure::BadInput(format!("{reason}. Nor can it be sized: {failure}"));
            let footprint = vllm::measure(&source, &config);
            let footprint = footprint.map_err(|failure| unmeasured(failure.message().to_owned()))?;
            return Ok(unserved::plan(name, &footprint, &reason, card.as_ref(), flags));
        }
        Err(error) => return Err(error.into()),
    };
    flags.engine.bits.check(model.quantization.as_ref())?;
    let mut target = Target::new(name, source, config, model, crate::start::options(&flags.engine))?;
    target.options.settings.gather_logits = flags.gather_logits;
    let explain = |outcome, problem: &Problem| explained(outcome, problem, flags);
    let mut outcome = match card {
        Some(card) => cuda::with_problem(&target, &card, flags.shared.gpu_memory_used.0, |problem| {
            explain(gpu::plan(&target, &card, &problem, flags), &problem)
        }),
        None => {
            let driver = CpuDriver { path: kernels()? };
            CpuDriver::with_problem(&target, |problem| explain(on_cpu(&target, &driver, &problem, flags), &problem))
        }
    };
    outcome.json["model"] = json!(name);
    outcome.json["servable"] = json!(outcome.caveat.is_none());
    Ok(outcome)
}

/// Adds what `--explain` asks for.
fn explained(mut outcome: Planned, problem: &Problem, flags: &Plan) -> Planned {
    if let Some(plan) = outcome.plan.as_ref().filter(|_| flags.explain) {
        let explanation = &plan.explain(problem.sizing);
        outcome.text += &Explained { explanation, rank: &outcome.ledger.ranks[0] }.to_string();
        outcome.json["explanation"] = json!(explanation);
    }
    outcome
}

fn on_cpu(target: &Target, driver: &CpuDriver, problem: &Problem, flags: &Plan) -> Planned {
    let mut fitted = driver.fit(target);
    let (capacity, curve) = (Capacity::of(problem, &fitted, flags.shared.users), Curve::ours(problem, &fitted, flags));
    let ledger = &mut fitted.ledger;
    if ledger.fits && ledger.total > target.budget.available {
        let free = Bytes(target.budget.available);
        ledger.notes.push(format!("This machine has only {free} free, so `serve` would refuse this plan here."));
    }
    let (bars, overview) =
        (vec![Bar::of_process(ledger, problem.memory.sharers())], Overview::new(target, driver, &fitted));
    let text = format!("{}\n{}{capacity}", Report(&overview), Bars(&bars));
    let mut json = json!(fitted);
    json["capacity"] = json!(capacity);
    let (model, heading, curves) = (target.name.clone(), overview.heading, Vec::from_iter(curve));
    let Fitted { ledger, plan, .. } = fitted;
    Planned { model, heading, ledger, caveat: None, text, json, bars, curves, plan: Some(plan) }
}
