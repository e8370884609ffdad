//! `plimsoll plan`: the ledger of our own engine, or the forecast of vLLM's.

mod bars;
mod capacity;
mod charts;
mod flags;
mod gpu;
mod gpu_text;
mod own;
mod page;
mod table;
mod unserved;
mod vllm;
mod vllm_text;

pub use flags::Plan;
use plimsoll_planner::{Ledger, RankPlan};
use plimsoll_vllm_forecast::shell_words;
use serde_json::{Value, json};

use self::bars::Bar;
use self::capacity::Curve;
use self::page::Page;
use self::table::Table;
use crate::failure::{Failure, print};

/// The answer for one model, in each of its forms.
pub struct Planned {
    model: String,
    heading: String,
    ledger: Ledger,
    /// What a table must say beside the verdict.
    caveat: Option<&'static str>,
    text: String,
    json: Value,
    bars: Vec<Bar>,
    /// Only where a page is asked for.
    curves: Vec<Curve>,
    plan: Option<RankPlan>,
}

pub fn plan(flags: &Plan) -> Result<(), Failure> {
    let (shared, models) = (&flags.shared, flags.models());
    if shared.html.is_some() && models.len() > 1 {
        return Err(Failure::bad_input("--html draws one model; name only one"));
    }
    shared.html.as_deref().map(page::require_replaceable).transpose()?;
    let outcome = |model: &str| match flags.is_for_vllm() {
        true => vllm::plan(Some(model), flags),
        false => own::plan(model, flags),
    };
    let outcome = match models {
        [] if flags.is_for_vllm() => vllm::plan(None, flags)?,
        [] => return Err(flags::no_model()),
        [model] => outcome(model)?,
        _ => {
            return several(&Table(models.iter().map(|model| (model.as_str(), outcome(model))).collect()), shared.json);
        }
    };
    if shared.json { print(format_args!("{:#}\n", outcome.json)) } else { print(&outcome.text) }?;
    if let Some(path) = &shared.html {
        std::fs::write(path, Page(&outcome).to_string())
            .map_err(|error| Failure::BadInput(format!("cannot write {path:?}: {error}; give --html another file")))?;
    }
    if outcome.ledger.fits { Ok(()) } else { Err(Failure::Reported) }
}

/// A model that cannot be read costs only its own row.
fn several(table: &Table, as_json: bool) -> Result<(), Failure> {
    let document = |(model, outcome): &(&str, Result<Planned, Failure>)| match outcome {
        Ok(outcome) => outcome.json.clone(),
        Err(failure) => json!({"model": model, "error": failure.message()}),
    };
    if as_json { print(format_args!("{:#}\n", Value::from_iter(table.0.iter().map(document)))) } else { print(table) }?;
    let unread = table.0.iter().filter(|(_, outcome)| outcome.is_err()).count();
    match table.0.iter().all(|(_, outcome)| outcome.as_ref().is_ok_and(|outcome| outcome.ledger.fits)) {
        true => Ok(()),
        false if unread == 0 => Err(Failure::Reported),
        false => Err(Failure::BadInput(format!("{unread} of the models could not be planned; their rows say why"))),
    }
}

fn verdict(ledger: &Ledger) -> &'static str {
    match (ledger.fits, ledger.close) {
        (true, false) => "It fits.",
        (true, true) => "It probably fits, but it is close.",
        (false, true) => "It probably does not fit, but it is close.",
        (false, false) => "It does not fit.",
    }
}

fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
