//! Vocabularies that only rank byte strings, as tiktoken's do. Each is restated as the `tokenizer.json` that gives the
//! same tokens, so that one library tokenises for every model.

mod kimi;
mod tekken;

use std::collections::HashMap;
use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use crate::{Error, Source, TextFile, json};

pub(crate) const TOKENIZER: &str = "tokenizer.json";
const SETTINGS: &str = "tokenizer_config.json";
/// The files that can stand for `tokenizer.json`.
pub(crate) const FILES: [&str; 2] = [tekken::FILE, kimi::FILE];

const FILE_BYTES_MAX: u64 = 128 << 20;
/// Real vocabularies are well within all three.
const TOKEN_BYTES_MAX: usize = 1024;
const MERGES_FOR_A_TOKEN: usize = 16;
const SPECIAL_TOKENS_MAX: usize = 1 << 16;

struct RankedVocabulary<'a> {
    /// In base 64, by rank.
    tokens: Vec<&'a str>,
    /// The id of the first of those.
    first_id: usize,
    /// Each one's id and text, and whether it is hidden from users.
    added: Vec<(usize, String, bool)>,
    /// Matches the pieces of a text that no token crosses.
    pattern: &'a str,
    /// The token that starts every text.
    start: Option<(usize, &'a str)>,
}

impl Source {
    /// What the model's other files imply, for a text file that it lacks.
    pub(crate) fn implied_text_file(&self, name: &str) -> Result<Option<TextFile>, Error> {
        if ![TOKENIZER, SETTINGS, tekken::TEMPLATE].contains(&name)
            || (name == tekken::TEMPLATE && self.has_other_template()?)
        {
            return Ok(None);
        }
        let (text, origin) = if let Some(path) = self.optional_file(tekken::FILE)? {
            (tekken::file(&path, name)?, path)
        } else if name == TOKENIZER
            && let Some(path) = self.optional_file(kimi::FILE)?
        {
            (Some(kimi::tokenizer(&path, &json::read_object(&self.file(SETTINGS)?)?)?), path)
        } else {
            return Ok(None);
        };
        Ok(text.map(|text| TextFile::Derived { origin, text }))
    }

    fn has_other_template(&self) -> Result<bool, Error> {
        let settings = self.optional_file(SETTINGS)?.map(|path| json::read_object(&path)).transpose()?;
        let is_embedded = settings.is_some_and(|it| it.get("chat_template").is_some_and(|it| !it.is_null()));
        Ok(is_embedded || self.optional_file("chat_template.json")?.is_some())
    }
}

impl RankedVocabulary<'_> {
    fn tokenizer(&self, path: &Path) -> Result<String, Error> {
        let fault = |cause: &str| Error::damaged(path, format!("is not a vocabulary: {cause}"));
        let decode =
            |token: &&str| BASE64_STANDARD.decode(token).ok().filter(|it| (1..=TOKEN_BYTES_MAX).contains(&it.len()));
        let tokens: Option<Vec<_>> = self.tokens.iter().map(decode).collect();
        let tokens = tokens.ok_or_else(|| fault(&format!("a token is not 1 to {TOKEN_BYTES_MAX} bytes in base 64")))?;
        let ranks = HashMap::<&[u8], usize>::from_iter(tokens.iter().map(Vec::as_slice).zip(0..));
        if ranks.len() < tokens.len() || !(0..=u8::MAX).all(|byte| ranks.contains_key(&[byte][..])) {
            return Err(fault("it must have each byte as a token, and no token twice"));
        }
        let texts =
            Vec::from_iter(tokens.iter().map(|token| String::from_iter(token.iter().map(|&byte| printable(byte)))));
        // Any two tokens that spell a third may merge, in the order of that third's rank.
        let mut merges = Vec::new();
        for token in &tokens {
            let halves = |cut: usize| Some([*ranks.get(&token[..cut])?, *ranks.get(&token[cut..])?]);
            let mut own = Vec::from_iter((1..token.len()).filter_map(halves));
            own.sort_unstable();
            merges.extend(own.into_iter().map(|pair| pair.map(|rank| texts[rank].as_str())));
            if merges.len() > MERGES_FOR_A_TOKEN * tokens.len() {
                return Err(fault(&format!("its tokens imply over {MERGES_FOR_A_TOKEN} merges each")));
            }
        }
        // An added token has the id that the vocabulary gives it.
        let mut vocab = HashMap::<&str, usize>::from_iter(texts.iter().map(String::as_str).zip(self.first_id..));
        for (id, text, _) in &self.added {
            if vocab.insert(text, *id).is_some() {
                return Err(fault(&format!("it has the special token {text:.60?} twice")));
            }
        }
        let (vocab, merges) = (serde_json::to_string(&vocab), serde_json::to_string(&merges));
        let (vocab, merges) = (vocab.expect("its keys are strings"), merges.expect("they are strings"));
        // The two long lists are spliced in, since a tree of them would take many times their text.
        let steps = self.steps().to_string();
        Ok(format!(
            r#"{{"model":{{"type":"BPE","ignore_merges":true,"vocab":{vocab},"merges":{merges}}},{}"#,
            &steps[1..]
        ))
    }

    /// All of the file but its model.
    fn steps(&self) -> Value {
        let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
        let split =
            json!({"type": "Split", "pattern": {"Regex": self.pattern}, "behavior": "Isolated", "invert": false});
        let added = |(id, text, special): &(usize, String, bool)| {
            json!({"id": id, "content": text, "special": special, "single_word": false, "lstrip": false,
                "rstrip": false, "normalized": false})
        };
        let frame = |(id, text): (usize, &str)| {
            let start = json!({"SpecialToken": {"id": text, "type_id": 0}});
            let [first, second] = ["A", "B"].map(|id| json!({"Sequence": {"id": id, "type_id": 0}}));
            json!({"type": "TemplateProcessing", "single": [start, first], "pair": [start, first, start, second],
                "special_tokens": {text: {"id": text, "ids": [id], "tokens": [text]}}})
        };
        json!({
            "added_tokens": Value::from_iter(self.added.iter().map(added)),
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, bytes]},
            "post_processor": self.start.map(frame),
            "decoder": bytes,
        })
    }
}

/// A byte-level vocabulary spells each byte that does not print as a letter after the first 256.
fn printable(byte: u8) -> char {
    let code = match u32::from(byte) {
        code @ ..=0x20 => 0x100 + code,
        code @ 0x7f..=0xa0 => 0x121 + code - 0x7f,
        0xad => 0x143,
        code => code,
    };
    char::from_u32(code).expect("these are Latin letters")
}
