//! Kimi's `tiktoken.model`: a line for each token, with its rank. The special tokens follow those.

use std::path::Path;

use serde_json::{Map, Value};

use super::{FILE_BYTES_MAX, RankedVocabulary, SPECIAL_TOKENS_MAX};
use crate::{Error, json, read_text};

pub(super) const FILE: &str = "tiktoken.model";
const CLASS: &str = "TikTokenTokenizer";
const RESERVED_TOKENS: usize = 256;

/// Only the model's Python code has it: runs of Chinese, and then words, numbers, signs and spaces as in GPT-4o.
fn pattern() -> String {
    let [upper, lower] =
        [r"\p{Lu}\p{Lt}", r"\p{Ll}"].map(|case| format!(r"[{case}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]"));
    let [before, after] = [r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"];
    let words = format!("{before}{upper}*{lower}+{after}|{before}{upper}+{lower}*{after}");
    format!(r"\p{{Han}}+|{words}|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+")
}

/// `settings` is `tokenizer_config.json`.
pub(super) fn tokenizer(path: &Path, settings: &Map<String, Value>) -> Result<String, Error> {
    if settings.get("tokenizer_class").and_then(Value::as_str) != Some(CLASS) {
        let (path, cure) = (path.display(), "give a folder with a tokenizer.json to --tokenizer");
        return Err(Error::BadInput(format!(
            "{path} is read only as Kimi's, whose `tokenizer_class` is {CLASS}; {cure}"
        )));
    }
    let text = read_text(path, FILE_BYTES_MAX).map_err(Error::reading(path))?;
    json::refuse_lfs_pointer(path, text.as_bytes())?;
    let lines = text.lines().filter(|line| !line.is_empty()).enumerate();
    let tokens = lines.map(|(rank, line)| line.split_once(' ').filter(|it| it.1.parse() == Ok(rank)).map(|it| it.0));
    let tokens: Vec<_> = tokens
        .collect::<Option<_>>()
        .ok_or_else(|| Error::damaged(path, "does not list tokens in the order of their ranks".to_owned()))?;
    let (first, listed) = (tokens.len(), settings.get("added_tokens_decoder").unwrap_or(&Value::Null));
    let ids = listed.as_object().into_iter().flat_map(Map::keys).filter_map(|id| id.parse::<usize>().ok());
    let last = ids.fold(first + RESERVED_TOKENS - 1, usize::max).min(first + SPECIAL_TOKENS_MAX);
    let added = (first..=last).map(|id| {
        let token = &listed[id.to_string()];
        let text = token["content"].as_str().map_or_else(|| format!("<|reserved_token_{id}|>"), str::to_owned);
        (id, text, token["special"] != false)
    });
    RankedVocabulary { tokens, first_id: 0, added: added.collect(), pattern: &pattern(), start: None }.tokenizer(path)
}
