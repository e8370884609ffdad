//! The ids of a tokenizer's tokens, and whether two tokenizers agree on them.

use std::collections::{BTreeMap, HashSet};

use serde::Deserialize;

use crate::{Error, TextFile, TextFiles, read_text};

const FILE_BYTES_MAX: u64 = 1 << 30;

/// The parts of `tokenizer.json` that name tokens. They take a small share of what the whole tokenizer does.
#[derive(Deserialize)]
struct TokenizerFile {
    model: TokenizerModel,
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
}

#[derive(Deserialize)]
struct TokenizerModel {
    vocab: Vocab,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Vocab {
    Ids(BTreeMap<String, usize>),
    /// Unigram's, in the order of their ids.
    Scores(Vec<(String, f64)>),
}

#[derive(Deserialize)]
struct AddedToken {
    content: String,
}

impl TextFiles<'_> {
    /// The first id that both tokenizers have, but for different tokens, with this one's and the other's. `None` also
    /// where either has no tokenizer. Added tokens do not count, since fine-tunes of one model rename them.
    pub fn first_other_token(&self, other: &Self) -> Result<Option<(usize, [String; 2])>, Error> {
        let (ours, mut theirs) = (self.tokens()?, other.tokens()?);
        Ok(ours.into_iter().find_map(|(id, ours)| {
            let theirs = theirs.remove(&id).filter(|theirs| *theirs != ours)?;
            Some((id, [ours, theirs]))
        }))
    }

    /// The ids of those of these tokens that the tokenizer has, and that were not added to it.
    pub fn ids_of(&self, wanted: &[&str]) -> Result<BTreeMap<String, usize>, Error> {
        let found = self.tokens()?.into_iter().filter(|(_, token)| wanted.contains(&token.as_str()));
        Ok(found.map(|(id, token)| (token, id)).collect())
    }

    fn tokens(&self) -> Result<BTreeMap<usize, String>, Error> {
        let (text, path) = match self.get("tokenizer.json")? {
            None => return Ok(BTreeMap::new()),
            Some(TextFile::Derived { origin, text }) => (text, origin),
            Some(TextFile::Saved(path)) => (
                read_text(&path, FILE_BYTES_MAX)
                    .map_err(|cause| Error::damaged(&path, format!("is unreadable ({cause})")))?,
                path,
            ),
        };
        let TokenizerFile { model, added_tokens } = serde_json::from_str(&text)
            .map_err(|cause| Error::damaged(&path, format!("is not a tokenizer ({cause})")))?;
        let mut tokens: BTreeMap<usize, String> = match model.vocab {
            Vocab::Ids(ids) => ids.into_iter().map(|(token, id)| (id, token)).collect(),
            Vocab::Scores(scores) => scores.into_iter().map(|(token, _)| token).enumerate().collect(),
        };
        let added: HashSet<String> = added_tokens.into_iter().map(|token| token.content).collect();
        tokens.retain(|_, token| !added.contains(token));
        Ok(tokens)
    }
}
