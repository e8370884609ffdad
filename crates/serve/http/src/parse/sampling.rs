//! The fields that decide how a token is drawn.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use plimsoll_request::{Sampling, limits};

use super::Fields;
use crate::text::EncodeError;
use crate::{ApiError, Text};

/// Dividing logits by less could overflow, and would be greedy anyway.
const TEMPERATURE_MIN: f32 = 1e-5;
const BAD_WORD_BYTES: usize = 1024;

pub fn parse(fields: &Fields, text: &Text, vocab: usize) -> Result<Sampling, ApiError> {
    // The request's value, else the model's, else the neutral one.
    let number = |name, range: RangeInclusive<f32>, neutral| {
        let model = text.defaults.get(name).and_then(|value| value.as_f64()).map(|value| value as f32);
        let model = model.filter(|value| range.contains(value));
        Ok::<_, ApiError>(fields.within(name, range)?.or(model).unwrap_or(neutral))
    };
    let penalty = |name| fields.within(name, -2.0..=2.0).map(Option::unwrap_or_default);
    let temperature = number("temperature", 0.0..=1e6, 1.0)?;
    let top_k = fields.within("top_k", -1..=i64::MAX)?.or_else(|| text.defaults.get("top_k")?.as_i64());
    let sampling = Sampling {
        temperature: if temperature < TEMPERATURE_MIN { 0.0 } else { temperature },
        top_k: top_k.filter(|k| (0..vocab as i64).contains(k)).unwrap_or(0) as u32,
        // OpenAI takes 0, which keeps the likeliest token alone.
        top_p: number("top_p", 0.0..=1.0, 1.0)?.max(f32::MIN_POSITIVE),
        min_p: number("min_p", 0.0..=1.0, 0.0)?,
        repetition_penalty: number("repetition_penalty", 1e-3..=1e3, 1.0)?,
        presence_penalty: penalty("presence_penalty")?,
        frequency_penalty: penalty("frequency_penalty")?,
        logit_bias: logit_bias(fields, vocab)?,
        allowed_tokens: allowed_tokens(fields, vocab)?,
        bad_words: bad_words(fields, text, vocab)?,
        stop_tokens: stop_tokens(fields, text, vocab)?,
        min_tokens: fields.count("min_tokens", 0, usize::MAX)?.unwrap_or(0),
        seed: seed(fields)?,
    };
    check_something_is_left(&sampling)?;
    Ok(sampling)
}

pub fn check_ids(name: &'static str, ids: &[u32], vocab: usize) -> Result<(), ApiError> {
    match ids.iter().find(|&&id| id as usize >= vocab) {
        Some(id) => Err(ApiError::field(name, format_args!("has token {id}, but the model's ids are below {vocab}"))),
        None => Ok(()),
    }
}

/// Sorted, with each id once.
fn id_set(name: &'static str, mut ids: Vec<u32>, count_max: usize, vocab: usize) -> Result<Vec<u32>, ApiError> {
    check_ids(name, &ids, vocab)?;
    ids.sort_unstable();
    ids.dedup();
    if ids.len() > count_max {
        return Err(ApiError::field(name, format_args!("may have at most {count_max} tokens, not {}", ids.len())));
    }
    ids.shrink_to_fit();
    Ok(ids)
}

fn logit_bias(fields: &Fields, vocab: usize) -> Result<Vec<(u32, f32)>, ApiError> {
    let biases: BTreeMap<u32, f64> = fields.get("logit_bias")?.unwrap_or_default();
    id_set("logit_bias", biases.keys().copied().collect(), limits::LOGIT_BIASES, vocab)?;
    Ok(biases.into_iter().map(|(token, bias)| (token, bias.clamp(-100.0, 100.0) as f32)).collect())
}

fn allowed_tokens(fields: &Fields, vocab: usize) -> Result<Vec<u32>, ApiError> {
    const NAME: &str = "allowed_token_ids";
    match fields.get::<Vec<u32>>(NAME)? {
        Some(ids) if ids.is_empty() => Err(ApiError::field(NAME, "must have at least one token, or be left out")),
        ids => id_set(NAME, ids.unwrap_or_default(), limits::ALLOWED_TOKENS, vocab),
    }
}

fn stop_tokens(fields: &Fields, text: &Text, vocab: usize) -> Result<Vec<u32>, ApiError> {
    let mut ids: Vec<u32> = fields.get("stop_token_ids")?.unwrap_or_default();
    if !fields.flag("ignore_eos", false)? {
        ids.extend(text.eos_tokens.iter().filter(|&&id| (id as usize) < vocab));
    }
    id_set("stop_token_ids", ids, limits::STOP_TOKENS, vocab)
}

/// Each word is banned as it is spelled at the start of a text, and after a space.
fn bad_words(fields: &Fields, text: &Text, vocab: usize) -> Result<Vec<Vec<u32>>, ApiError> {
    const NAME: &str = "bad_words";
    let too_long = || {
        let (each, all) = (limits::BAD_WORD_LENGTH, limits::BAD_WORD_TOKENS);
        ApiError::field(NAME, format_args!("may have at most {each} tokens in a word, and {all} in all spellings"))
    };
    let (mut sequences, mut total) = (Vec::new(), 0);
    for word in fields.strings(NAME)? {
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
fn seed(fields: &Fields) -> Result<u64, ApiError> {
    let json = fields.raw("seed").unwrap_or("0");
    let digits = json.trim_start_matches('-');
    let append = |seed: u64, digit: char| Some(seed.wrapping_mul(10).wrapping_add(digit.to_digit(10)?.into()));
    let seed = digits.chars().try_fold(0, append).ok_or_else(|| ApiError::field("seed", "must be an integer"))?;
    Ok(if json.starts_with('-') { seed.wrapping_neg() } else { seed })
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
