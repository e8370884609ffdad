//! `--speculative-config`, with vLLM's keys.

use std::ops::RangeInclusive;
use std::path::Path;

use clap::Args;
use plimsoll_engine::DraftOptions;
use plimsoll_families::DrafterFormat;
use plimsoll_http::Object;
use plimsoll_launch::{DraftCheckpoint, DraftSource, Speculation};
use serde_json::Value;

use super::model::ModelFlags;
use super::overrides::object;
use crate::failure::Failure;

/// A search compares up to this many tokens at each position of the context.
const NGRAM_TOKENS_MAX: usize = 32;
/// Methods that we lack, by how the names of their checkpoints show them.
const OTHER_METHODS: [&str; 4] = ["eagle", "dflash", "dspark", "medusa"];

#[derive(Debug, Args)]
#[command(next_help_heading = "Model")]
pub struct SpeculationFlags {
    /// What drafts tokens for a step to verify, which changes no output: off, or JSON with a method of ngram,
    /// draft_model, mtp or eagle3; also -sc [default: ngram on a CPU, and off on a GPU]
    #[arg(long, value_name = "JSON", value_parser = keys)]
    speculative_config: Vec<Given>,
    #[arg(skip)]
    choice: DraftChoice,
}

/// One use of the flag. `None` is `off`.
#[derive(Clone, Debug)]
struct Given(Option<Object>);

#[derive(Debug, Default)]
enum DraftChoice {
    #[default]
    Default,
    Off,
    On(Keys),
}

#[derive(Debug)]
struct Keys {
    /// `None` leaves it to the `model`.
    method: Option<Method>,
    model: Option<String>,
    revision: Option<String>,
    tokens: Option<usize>,
    ngram_lengths: Option<RangeInclusive<usize>>,
    adapts: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Method {
    Ngram,
    DraftModel,
    Mtp,
    Eagle3,
}

impl SpeculationFlags {
    /// Adds up the flag's uses since the last `off`. It gives a warning about whatever it does not follow.
    pub fn settle(&mut self) -> Result<Option<String>, String> {
        let given = self.speculative_config.rsplit(|given| given.0.is_none()).next().unwrap_or_default();
        let keys = given.iter().flat_map(|given| given.0.clone()).flatten().collect();
        let (choice, warning) = match given {
            [] if self.speculative_config.is_empty() => (DraftChoice::Default, None),
            [] => (DraftChoice::Off, None),
            _ => DraftChoice::read(keys).map_err(|fault| format!("--speculative-config: {fault}"))?,
        };
        self.choice = choice;
        Ok(warning)
    }

    /// For the model with this name. Of a drafter, it reads only the config.
    pub fn open(&self, model: &str, files: &ModelFlags) -> Speculation {
        let keys = match &self.choice {
            DraftChoice::Default => return Speculation::default(),
            DraftChoice::Off => return Speculation { source: DraftSource::Off, ..Speculation::default() },
            DraftChoice::On(keys) => keys,
        };
        let source = match (keys.method, keys.model.as_deref()) {
            (Some(Method::Mtp), None) => DraftSource::OwnLayers,
            // Older lines for vLLM ask for MTP by naming the model itself.
            (None | Some(Method::Mtp), Some(name)) if Path::new(name) == Path::new(model) => DraftSource::OwnLayers,
            (Some(Method::Ngram), _) | (_, None) => DraftSource::Ngrams,
            (_, Some(name)) => match keys.checkpoint(name, files) {
                Ok(checkpoint) => DraftSource::Checkpoint(Box::new(checkpoint)),
                Err(fault) => return Speculation::without(name, fault),
            },
        };
        let usual = DraftOptions::default();
        let ngram_lengths = keys.ngram_lengths.clone().unwrap_or(usual.ngram_lengths.clone());
        Speculation {
            source,
            tokens: keys.tokens,
            options: DraftOptions { ngram_lengths, adapts: keys.adapts, ..usual },
        }
    }
}

impl Keys {
    fn checkpoint(&self, name: &str, files: &ModelFlags) -> Result<DraftCheckpoint, Failure> {
        let source = files.open(name, self.revision.as_deref())?;
        let config = source.model_config()?;
        let kind = kind(self.method, name, &config).map_err(Failure::BadInput)?;
        Ok(DraftCheckpoint { name: name.into(), source, config, kind, findings: None })
    }
}

impl DraftChoice {
    fn read(mut all: Object) -> Result<(Self, Option<String>), String> {
        let text = |value: &Value| value.as_str().filter(|text| !text.is_empty()).map(String::from);
        // vLLM takes a number in quotes too.
        let count = |value: &Value| value.to_string().trim_matches('"').parse().ok().filter(|&count: &usize| count > 0);
        let [method, model, revision] =
            ["method", "model", "revision"].map(|key| take(&mut all, key, "a string", text));
        let [tokens, least, most] = ["num_speculative_tokens", "prompt_lookup_min", "prompt_lookup_max"]
            .map(|key| take(&mut all, key, "a whole number above 0", count));
        let adapts = take(&mut all, "adaptive", "true or false", Value::as_bool)?.unwrap_or(true);
        let (model, revision, tokens, least, most) = (model?, revision?, tokens?, least?, most?);

        let named = method?.or_else(|| model.clone().filter(|name| name == "ngram" || name == "[ngram]"));
        let method = match named.as_deref() {
            None => None,
            Some("ngram" | "[ngram]" | "ngram_gpu") => Some(Method::Ngram),
            Some(name @ ("draft_model" | "eagle3")) if model.is_none() => {
                return Err(format!("the method {name} needs a \"model\"; give the drafter's id or folder"));
            }
            Some("draft_model") => Some(Method::DraftModel),
            Some("eagle3") => Some(Method::Eagle3),
            Some(name) if name == "mtp" || name.ends_with("_mtp") => Some(Method::Mtp),
            Some(name) => {
                let ours = "its methods are ngram, draft_model, mtp and eagle3";
                return Ok((
                    Self::Off,
                    Some(format!("decoding without speculation, since Plimsoll lacks the method {name:?}; {ours}")),
                ));
            }
        };
        // As in vLLM, each end defaults to the other.
        let lengths = least.or(most).zip(most.or(least));
        if let Some((least, most)) = lengths.filter(|(least, most)| least > most) {
            return Err(format!("\"prompt_lookup_min\" is {least}; it must be at most \"prompt_lookup_max\", {most}"));
        }
        let ngram_lengths = lengths.map(|(least, most)| least.min(NGRAM_TOKENS_MAX)..=most.min(NGRAM_TOKENS_MAX));
        let capped = lengths.filter(|&(_, most)| most > NGRAM_TOKENS_MAX);
        let ignored =
            Vec::from_iter(all.iter().filter(|(_, value)| !value.is_null()).map(|(key, _)| format!("{key:?}")));
        let remarks = [
            capped.map(|_| format!("looks for n-grams of at most {NGRAM_TOKENS_MAX} tokens")),
            (!ignored.is_empty()).then(|| format!("ignores {}, which can change no answer here", ignored.join(", "))),
        ];
        let warning = remarks.into_iter().flatten().reduce(|first, second| format!("{first}, and {second}"));
        let keys = Keys { method, model, revision, tokens, ngram_lengths, adapts };
        Ok((Self::On(keys), warning.map(|warning| format!("--speculative-config {warning}"))))
    }
}

/// What a drafter's checkpoint holds, or why it is of no use to us. Like vLLM, it goes by the name where it must.
fn kind(method: Option<Method>, name: &str, config: &Value) -> Result<DrafterFormat, String> {
    let last = name.trim_end_matches('/').rsplit('/').next().unwrap_or(name);
    let signs = format!("{last} {} {}", config["architectures"], config["speculators_model_type"]).to_lowercase();
    let other = OTHER_METHODS.into_iter().find(|other| method.is_none() && signs.contains(other));
    match (method, DrafterFormat::of(config), other) {
        (_, DrafterFormat::Assistant, _) => Ok(DrafterFormat::Assistant),
        (Some(Method::Mtp), ..) => {
            Err("it is no assistant, and MTP layers must be in the model's own checkpoint".into())
        }
        (Some(Method::Eagle3), ..) | (_, DrafterFormat::Eagle3, None | Some("eagle")) => Ok(DrafterFormat::Eagle3),
        (None, ..) if signs.contains("eagle3") => Ok(DrafterFormat::Eagle3),
        (.., Some(other)) => Err(format!("it seems to be for the method {other}, which Plimsoll lacks")),
        (.., None) => Ok(DrafterFormat::Model),
    }
}

/// Removes a key. A null counts as missing.
fn take<T>(
    keys: &mut Object,
    key: &str,
    expected: &str,
    read: impl Fn(&Value) -> Option<T>,
) -> Result<Option<T>, String> {
    let value = keys.shift_remove(key).filter(|value| !value.is_null());
    value.map(|value| read(&value).ok_or_else(|| format!("{key:?} is {value}, but must be {expected}"))).transpose()
}

fn keys(text: &str) -> Result<Given, String> {
    match text {
        "off" => Ok(Given(None)),
        _ => object(text).map(|keys| Given(Some(keys))).map_err(|fault| format!("{fault}; write one, or off")),
    }
}
