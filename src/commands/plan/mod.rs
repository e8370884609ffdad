//! `plimsoll plan`: the ledger of our own engine or the forecast of vLLM's, with the advice that goes with it.

mod advice_text;
mod bars;
mod charts;
mod flags;
mod gguf;
mod gpu_list;
mod gpu_text;
mod options_text;
mod own;
mod page;
mod table;
mod together;
mod unserved;
mod vllm;
mod vllm_text;

pub use flags::Plan;
use plimsoll_advice::{Advice, SetupOptions};
use plimsoll_planner::{Ledger, RankPlan};
use plimsoll_vllm_forecast::shell_words;
use serde_json::{Value, json};

use self::bars::Bar;
use self::options_text::{OptionsText, SearchText};
use self::page::Page;
use self::table::Table;
use crate::failure::{Failure, print};

/// The answer for one model, in each of its forms.
pub struct Planned {
    model: String,
    /// As in "2 x H100 80GB", with the engine unless it is ours.
    place: String,
    ledger: Ledger,
    /// Why it does not fit, as a clause.
    reason: Option<String>,
    /// What a table must say beside the verdict.
    caveat: Option<&'static str>,
    text: String,
    json: Value,
    bars: Vec<Bar>,
    plan: Option<RankPlan>,
    advice: Advice,
}

/// A model that cannot be read costs only its own row.
type Row<'a> = (&'a str, Result<Planned, Failure>);

pub fn plan(flags: &Plan) -> Result<(), Failure> {
    let (shared, models) = (&flags.shared, flags.models());
    if shared.list_gpus {
        return gpu_list::list(shared.json);
    }
    if flags.together || !flags.listed.is_empty() {
        return together::plan(flags);
    }
    shared.html.as_deref().map(page::require_replaceable).transpose()?;
    let question = flags.question()?;
    let answer = |model: Option<&str>| match model {
        _ if flags.is_for_vllm() => vllm::plan(model, flags, &question),
        Some(model) => own::plan(model, flags, &question),
        None => Err(flags::no_model()),
    };
    let files = gguf::files(flags)?;
    let models = if files.is_empty() { models } else { &files };
    let rows: Vec<Row> = match models {
        [] | [_] => vec![("", Ok(answer(models.first().map(String::as_str))?))],
        _ => models.iter().map(|model| (model.as_str(), answer(Some(model)))).collect(),
    };
    let is_search = question.is_search;
    match (&rows[..], shared.json) {
        ([row], true) => print(format_args!("{:#}\n", document(row, is_search))),
        (_, true) => print(format_args!("{:#}\n", Value::from_iter(rows.iter().map(|row| document(row, is_search))))),
        ([(_, Ok(planned))], false) if is_search => print(SearchText(planned)),
        ([(_, Ok(planned))], false) => {
            let priced =
                planned.advice.options.as_ref().filter(|it| planned.advice.cost.is_some() && !it.options.is_empty());
            print(format_args!("{}{}", planned.text, priced.map(|it| OptionsText(it).to_string()).unwrap_or_default()))
        }
        _ => print(Table { rows: &rows, is_search }),
    }?;
    if let Some(path) = &shared.html {
        std::fs::write(path, Page { rows: &rows, is_search }.to_string())
            .map_err(|error| Failure::BadInput(format!("cannot write {path:?}: {error}; give --html another file")))?;
    }
    let unread = rows.iter().filter(|(_, outcome)| outcome.is_err()).count();
    let fits = |(_, outcome): &Row| outcome.as_ref().is_ok_and(|outcome| outcome.ledger.fits);
    // One model's files are alternatives, so one that fits is enough.
    match if files.is_empty() { rows.iter().all(fits) } else { rows.iter().any(fits) } {
        true => Ok(()),
        false if unread == 0 || unread < files.len() => Err(Failure::Reported),
        false => Err(Failure::BadInput(format!("{unread} of the models could not be planned; their rows say why"))),
    }
}

fn document((model, outcome): &Row, is_search: bool) -> Value {
    let Planned { model, json, advice, .. } = match outcome {
        Ok(planned) => planned,
        Err(failure) => return json!({"model": model, "error": failure.message()}),
    };
    let mut document = json.clone();
    let (fields, parallelism) = (document.as_object_mut().expect("it is a ledger"), advice.parallelism);
    fields.insert("model".into(), json!(model));
    fields.extend(json!(advice).as_object().cloned().unwrap_or_default());
    // A page has options for a single card too, but writing one must not change the JSON.
    if !is_search && advice.cost.is_none() {
        fields.retain(|key, _| !["options", "cards_without_option"].contains(&key.as_str()));
    }
    if let Some(Value::Array(ranks)) =
        fields.get_mut("ranks").filter(|_| parallelism.cards() > parallelism.tensor_parallel)
    {
        for (index, rank) in ranks.iter_mut().enumerate() {
            rank["stage"] = json!(index / parallelism.tensor_parallel % parallelism.pipeline_parallel);
            rank["replica"] = json!(index / parallelism.replica_cards());
        }
    }
    document
}

impl Planned {
    fn heading(&self) -> String {
        heading(&self.model, &self.place)
    }

    fn options(&self) -> Option<&SetupOptions> {
        self.advice.options.as_ref()
    }
}

fn heading(model: &str, place: &str) -> String {
    format!("{} on {place}", model.escape_debug())
}

fn verdict(ledger: &Ledger) -> &'static str {
    match (ledger.fits, ledger.close) {
        (true, false) => "It fits.",
        (true, true) => "It probably fits, but it is close.",
        (false, true) => "It probably does not fit, but it is close.",
        (false, false) => "It does not fit.",
    }
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
