//! The fields that decide how a token is drawn.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use plimsoll_request::{Sampling, limits};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::field::{Integer, Name, TextOr, count, within};
use crate::text::EncodeError;
use crate::{ApiError, Text};

/// Dividing logits by less could overflow, and would be greedy anyway.
const TEMPERATURE_MIN: f32 = 1e-5;
const BAD_WORD_BYTES: usize = 1024;

#[derive(Deserialize, JsonSchema)]
pub struct SamplingFields<'a> {
    #[schemars(range(min = 0, max = 1e6))]
    temperature: Option<f32>,
    top_k: Option<Integer>,
    #[schemars(range(min = 0, max = 1))]
    top_p: Option<f32>,
    #[schemars(range(min = 0, max = 1))]
    min_p: Option<f32>,
    #[schemars(range(min = 1e-3, max = 1e3))]
    repetition_penalty: Option<f32>,
    #[schemars(range(min = -2, max = 2))]
    presence_penalty: Option<f32>,
    #[schemars(range(min = -2, max = 2))]
    frequency_penalty: Option<f32>,
    logit_bias: Option<BTreeMap<u32, f64>>,
    allowed_token_ids: Option<Vec<u32>>,
    bad_words: Option<TextOr<Vec<String>>>,
    stop_token_ids: Option<Vec<u32>>,
    ignore_eos: Option<bool>,
    min_tokens: Option<Integer>,
    /// -1 means none.
    #[serde(borrow)]
    #[schemars(with = "Option<Integer>")]
    seed: Option<&'a RawValue>,
}

impl SamplingFields<'_> {
    /// Also says whether the request chose its seed.
    pub fn check(self, text: &Text, vocab: usize) -> Result<(Sampling, bool), ApiError> {
        // The request's value, else the model's, else the neutral one.
        let number = |name, value, range: RangeInclusive<f32>, neutral| {
            let model = text.defaults.get(name).and_then(|value| value.as_f64()).map(|value| value as f32);
            let model = model.filter(|value| range.contains(value));
            Ok::<_, ApiError>(within(name, value, range)?.or(model).unwrap_or(neutral))
        };
        let penalty = |name, value| number(name, value, -2.0..=2.0, 0.0);
        let temperature = number("temperature", self.temperature, 0.0..=1e6, 1.0)?;
        let top_k = within("top_k", self.top_k.map(|k| k.0), -1..=i64::MAX)?;
        let top_k = top_k.or_else(|| text.defaults.get("top_k")?.as_i64());
        let mut stop_tokens = self.stop_token_ids.unwrap_or_default();
        if self.ignore_eos != Some(true) {
            stop_tokens.extend(text.eos_tokens.iter().filter(|&&id| (id as usize) < vocab));
        }
        let seed = seed(self.seed)?;
        let sampling = Sampling {
            temperature: if temperature < TEMPERATURE_MIN { 0.0 } else { temperature },
            top_k: top_k.filter(|k| (0..vocab as i64).contains(k)).unwrap_or(0) as u32,
            // OpenAI takes 0, which keeps the likeliest token alone.
            top_p: number("top_p", self.top_p, 0.0..=1.0, 1.0)?.max(f32::MIN_POSITIVE),
            min_p: number("min_p", self.min_p, 0.0..=1.0, 0.0)?,
            repetition_penalty: number("repetition_penalty", self.repetition_penalty, 1e-3..=1e3, 1.0)?,
            presence_penalty: penalty("presence_penalty", self.presence_penalty)?,
            frequency_penalty: penalty("frequency_penalty", self.frequency_penalty)?,
            logit_bias: logit_bias(self.logit_bias.unwrap_or_default(), vocab)?,
            allowed_tokens: allowed_tokens(self.allowed_token_ids, vocab)?,
            bad_words: bad_words(self.bad_words.map(TextOr::into_list).unwrap_or_default(), text, vocab)?,
            stop_tokens: id_set("stop_token_ids", stop_tokens, limits::STOP_TOKENS, vocab)?,
            min_tokens: count("min_tokens", self.min_tokens, 0, usize::MAX)?.unwrap_or(0),
            seed: seed.unwrap_or(0),
        };
        check_something_is_left(&sampling)?;
        Ok((sampling, seed.is_some()))
    }

    /// The first field that lowers some tokens' odds by what came before them.
    pub fn penalty_in_use(&self) -> Option<Name> {
        let penalties = [
            ("min_tokens", self.min_tokens.map(|tokens| tokens.0 as f32), 0.0),
            ("presence_penalty", self.presence_penalty, 0.0),
            ("frequency_penalty", self.frequency_penalty, 0.0),
            ("repetition_penalty", self.repetition_penalty, 1.0),
        ];
        penalties.into_iter().find_map(|(name, value, neutral)| (value? != neutral).then_some(name))
    }
}

pub fn check_ids(name: &str, ids: &[u32], vocab: usize) -> Result<(), ApiError> {
    match ids.iter().find(|&&id| id as usize >= vocab) {
        Some(id) => Err(ApiError::field(name, format_args!("has token {id}, but the model's ids are below {vocab}"))),
        None => Ok(()),
    }
}

/// Sorted, with each id once.
fn id_set(name: Name, mut ids: Vec<u32>, count_max: usize, vocab: usize) -> Result<Vec<u32>, ApiError> {
    check_ids(name, &ids, vocab)?;
    ids.sort_unstable();
    ids.dedup();
    if ids.len() > count_max {
        return Err(ApiError::field(name, format_args!("may have at most {count_max} tokens, not {}", ids.len())));
    }
    ids.shrink_to_fit();
    Ok(ids)
}

fn logit_bias(biases: BTreeMap<u32, f64>, vocab: usize) -> Result<Vec<(u32, f32)>, ApiError> {
    id_set("logit_bias", biases.keys().copied().collect(), limits::LOGIT_BIASES, vocab)?;
    Ok(biases.into_iter().map(|(token, bias)| (token, bias.clamp(-100.0, 100.0) as f32)).collect())
}

fn allowed_tokens(ids: Option<Vec<u32>>, vocab: usize) -> Result<Vec<u32>, ApiError> {
    const NAME: &str = "allowed_token_ids";
    match ids {
        Some(ids) if ids.is_empty() => Err(ApiError::field(NAME, "must have at least one token, or be left out")),
        ids => id_set(NAME, ids.unwrap_or_default(), limits::ALLOWED_TOKENS, vocab),
    }
}

/// Each word is banned as it is spelled at the start of a text, and after a space.
fn bad_words(words: Vec<String>, text: &Text, vocab: usize) -> Result<Vec<Vec<u32>>, ApiError> {
    const NAME: &str = "bad_words";
    let too_long = || {
        let (each, all) = (limits::BAD_WORD_LENGTH, limits::BAD_WORD_TOKENS);
        ApiError::field(NAME, format_args!("may have at most {each} tokens in a word, and {all} in all spellings"))
    };
    let (mut sequences, mut total) = (Vec::new(), 0);
    for word in words {
        if word.len() > BAD_WORD_BYTES {
            return Err(too_long());
        }
        let bare = if word.trim().is_empty() { &word } else { word.trim_start() };
        for spelling in [bare, &format!(" {bare}")] {
            let tokens = match text.tokenizer.encode(spelling, false, limits::BAD_WORD_LENGTH) {
                Ok(tokens) if !tokens.is_empty() => tokens,
                Err(EncodeError::TooLong) => return Err(too_long()),
                _ => return Err(ApiError::field(NAME, format_args!("has a word without tokens: {word:?}"))),
            };
            check_ids(NAME, &tokens, vocab)?;
            if !sequences.contains(&tokens) {
                total += tokens.len();
                sequences.push(tokens);
            }
        }
        if total > limits::BAD_WORD_TOKENS {
            return Err(too_long());
        }
    }
    sequences.shrink_to_fit();
    Ok(sequences)
}

/// Any integer, modulo 2^64.
fn seed(json: Option<&RawValue>) -> Result<Option<u64>, ApiError> {
    let json = json.map(|json| json.get().trim_end_matches(".0"));
    let Some(json) = json.filter(|&json| json != "-1") else { return Ok(None) };
    let digits = json.trim_start_matches('-');
    let append = |seed: u64, digit: char| Some(seed.wrapping_mul(10).wrapping_add(digit.to_digit(10)?.into()));
    let seed = digits.chars().try_fold(0, append).ok_or_else(|| ApiError::field("seed", "must be an integer"))?;
    Ok(Some(if json.starts_with('-') { seed.wrapping_neg() } else { seed }))
}

fn check_something_is_left(sampling: &Sampling) -> Result<(), ApiError> {
    let banned = |token: &u32| {
        sampling.bad_words.iter().any(|word| word == &[*token])
            || (sampling.min_tokens > 0 && sampling.stop_tokens.contains(token))
    };
    if !sampling.allowed_tokens.is_empty() && sampling.allowed_tokens.iter().all(banned) {
        return Err(ApiError::field("allowed_token_ids", "has only tokens that `bad_words` or `min_tokens` rule out"));
    }
    Ok(())
}
