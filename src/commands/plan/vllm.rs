//! `plan --engine vllm`: the figures, from the model's files and the command. `vllm_text` puts them into words.

use plimsoll_cards::Card;
use plimsoll_hub::Source;
use plimsoll_launch::cuda::cards;
use plimsoll_vllm_forecast::footprint::SizeError;
use plimsoll_vllm_forecast::{Footprint, Version, VllmCommand, VllmSetup};
use serde_json::Value;

use super::Planned;
use super::bars::Bar;
use super::capacity::Curve;
use super::flags::{CompileCache, Plan, SharedFlags, no_model};
use super::vllm_text::{VllmAnswer, VllmCapacity, VllmText};
use crate::failure::Failure;

/// `model` is one of several; without it, vLLM's own words name the model.
pub fn plan(model: Option<&str>, flags: &Plan) -> Result<Planned, Failure> {
    let words: Vec<&str> = model.into_iter().chain(flags.vllm_words().iter().map(String::as_str)).collect();
    let command = VllmCommand::parse(&words).map_err(Failure::bad_input)?;
    let (name, card) = (command.model.clone().ok_or_else(no_model)?, flags.shared.card()?);
    let model = footprint(&name, &command)?;
    let drafter = command.drafter().map(|name| footprint(&name, &VllmCommand::default())).transpose()?;
    let setup = VllmSetup { drafter: drafter.as_ref(), ..setup(&model, command, card, &flags.shared) };
    let answer = answer(name, &setup, flags.shared.users as u64).map_err(Failure::bad_input)?;
    let (engine, ledger) = (format!("vLLM {}", setup.version), answer.forecast.ledger.clone());
    let (bars, curves) = (Bar::of_ranks(&engine, &ledger), Vec::from_iter(Curve::vllms(&setup, flags)));
    let heading =
        format!("{} under {engine} on {}", answer.model.escape_debug(), cards(&setup.card, ledger.ranks.len()));
    let (text, json) =
        (VllmText { heading: &heading, answer: &answer, bars: &bars }.to_string(), serde_json::json!(answer));
    Ok(Planned { model: answer.model, heading, ledger, caveat: None, text, json, bars, curves, plan: None })
}

pub fn setup<'a>(model: &'a Footprint, command: VllmCommand, card: Card, shared: &SharedFlags) -> VllmSetup<'a> {
    VllmSetup {
        model,
        drafter: None,
        card,
        used_bytes: shared.gpu_memory_used.0,
        version: shared.vllm_version.or(command.version).unwrap_or(Version::NEWEST),
        warm_compile_cache: shared.compile_cache == CompileCache::Warm,
        offline_api: shared.offline_api,
        command,
    }
}

pub fn footprint(name: &str, command: &VllmCommand) -> Result<Footprint, Failure> {
    let source = Source::open(name, command.revision().as_deref())?;
    let mut config = source.model_config()?;
    command.override_config(&mut config);
    measure(&source, &config)
}

/// From the config, or else from the checkpoint's headers.
pub fn measure(source: &Source, config: &Value) -> Result<Footprint, Failure> {
    let footprint = match Footprint::from_config(config) {
        Err(reason @ SizeError::NeedsHeaders(_)) => {
            let explain = |error| Failure::BadInput(format!("{reason}, and its weights cannot be measured: {error}"));
            Footprint::from_headers(config, &source.tensor_sizes().map_err(explain)?)
        }
        footprint => footprint,
    };
    footprint.map_err(Failure::bad_input)
}

fn answer(model: String, setup: &VllmSetup, users: u64) -> Result<VllmAnswer, plimsoll_vllm_forecast::Error> {
    let forecast = setup.plan()?;
    let context = forecast.ledger.max_model_len as u64;
    let settled = setup.with(&["--max-model-len", &context.to_string()])?;
    let capacity = forecast.cache_is_known.then(|| VllmCapacity {
        users,
        longest_context: settled.longest_context(users),
        fewest_cards: settled.fewest_cards(users),
        smallest_card: settled.smallest_card(users).map(ToString::to_string),
        users_at_context: settled.users_at(context),
    });
    let command = match forecast.ledger.fixes.first() {
        Some(fix) => Some(setup.with(&fix.flags)?.command.to_string()),
        None => forecast.ledger.fits.then(|| setup.command.to_string()),
    };
    Ok(VllmAnswer { model, forecast, capacity, command })
}
