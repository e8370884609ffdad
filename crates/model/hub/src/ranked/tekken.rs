//! Mistral's `tekken.json`. Its special tokens come first, and its version says how a chat is laid out.

use std::path::Path;

use serde::Deserialize;
use serde_json::json;

use super::{FILE_BYTES_MAX, RankedVocabulary, SETTINGS, SPECIAL_TOKENS_MAX};
use crate::{Error, json};

pub(super) const FILE: &str = "tekken.json";
pub(super) const TEMPLATE: &str = "chat_template.jinja";

const START: &str = "<s>";
/// The first files list none, and have these.
const FIRST_SPECIAL_TOKENS: &str = "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] \
    [/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] \
    [/SYSTEM_PROMPT] [TOOL_CONTENT]";

#[derive(Deserialize)]
struct Tekken {
    config: Settings,
    vocab: Vec<Token>,
    special_tokens: Option<Vec<SpecialToken>>,
}

#[derive(Deserialize)]
struct Settings {
    pattern: String,
    default_vocab_size: usize,
    default_num_special_tokens: usize,
    version: String,
}

#[derive(Deserialize)]
struct Token {
    rank: usize,
    token_bytes: String,
}

#[derive(Deserialize)]
struct SpecialToken {
    rank: usize,
    token_str: String,
}

/// The tokenizer, its settings or the chat template. `None` for the template of a version that has none here.
pub(super) fn file(path: &Path, name: &str) -> Result<Option<String>, Error> {
    if name == SETTINGS {
        return Ok(Some(json!({"bos_token": START, "eos_token": "</s>"}).to_string()));
    }
    let Tekken { config, vocab, special_tokens } = json::read(path, FILE_BYTES_MAX)?;
    if name == TEMPLATE {
        let version = config.version.strip_prefix('v').filter(|it| ["7", "11", "13"].contains(it));
        return Ok(version.map(|it| format!("{{%- set version = {it} -%}}{}", include_str!("tekken.jinja"))));
    }
    let (specials, fault) =
        (config.default_num_special_tokens, |cause: &str| Err(Error::damaged(path, cause.to_owned())));
    let mut names = Vec::from_iter((0..specials.min(SPECIAL_TOKENS_MAX)).map(|id| format!("<SPECIAL_{id}>")));
    let first =
        || FIRST_SPECIAL_TOKENS.split(' ').zip(0..).map(|(it, rank)| SpecialToken { rank, token_str: it.into() });
    for SpecialToken { rank, token_str } in special_tokens.unwrap_or_else(|| first().collect()) {
        let Some(name) = names.get_mut(rank) else { return fault("has more special tokens than it counts") };
        *name = token_str;
    }
    let used = config.default_vocab_size.checked_sub(specials).and_then(|count| vocab.get(..count));
    let Some(used) =
        used.filter(|used| names.len() == specials && used.iter().zip(0..).all(|(it, rank)| it.rank == rank))
    else {
        return fault("does not list the tokens that it counts, in the order of their ranks");
    };
    let vocabulary = RankedVocabulary {
        tokens: used.iter().map(|token| token.token_bytes.as_str()).collect(),
        first_id: specials,
        start: names.iter().position(|name| name == START).map(|id| (id, START)),
        added: names.into_iter().enumerate().map(|(id, name)| (id, name, true)).collect(),
        pattern: &config.pattern,
    };
    vocabulary.tokenizer(path).map(Some)
}
