//! Grammars against small tokenizers of both kinds.

mod language;
mod memory;

use plimsoll_request::{Guide, Sampling};
use serde_json::{Map, json};

use super::*;

const LIMITS: Limits =
    Limits { vocab: 2000, weight_bytes: 0, max_model_len: 4096, max_num_seqs: 64, caps: crate::Caps::DEFAULT };
/// After the 256 bytes: the end of a text, another special token, and then words.
const END: u32 = 256;
const CALL: u32 = 257;
const WORDS: [&str; 6] = [" hi", "\": \"", "예", "k>", ">{", "ab"];
/// The ids from here on pad the model's vocabulary.
const KNOWN: usize = 1990;

fn text(sentencepiece: bool) -> Text {
    let mut shifted = '\u{100}'..;
    let visible = |byte: u8| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..);
    let letters: Vec<_> =
        (0..=255).map(|byte| if visible(byte) { byte.into() } else { shifted.next().unwrap() }).collect();
    let spell = |word: &str| match sentencepiece {
        true => word.replace(' ', "▁"),
        false => word.bytes().map(|byte| letters[byte as usize]).collect(),
    };
    let byte = |byte: usize| if sentencepiece { format!("<0x{byte:02X}>") } else { letters[byte].to_string() };
    let tokens = (0..256).map(byte).chain(["</s>".into(), "<call>".into()]).chain(WORDS.map(spell));
    let mut vocab: Map<_, _> = tokens.zip((0..).map(Value::from)).collect();
    let mut rng = fastrand::Rng::with_seed(0);
    while vocab.len() < KNOWN {
        let stem = String::from_iter((0..rng.usize(1..7)).map(|_| rng.char('a'..='f')));
        let (word, id) = (format!("{}{stem}{}", [" ", ""][rng.usize(..2)], rng.lowercase()), vocab.len());
        vocab.entry(spell(&word)).or_insert(id.into());
    }
    let special = |id, content| {
        json!({"id": id, "content": content, "special": true,
        "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    };
    let byte_level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true});
    let pieces = json!({"type": "Sequence", "decoders": [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}, {"type": "Fuse"}]});
    let tokenizer = json!({
        "added_tokens": [special(END, "</s>"), special(CALL, "<call>")],
        "decoder": if sentencepiece { pieces } else { byte_level },
        "model": {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": sentencepiece},
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, tokenizer.to_string()).unwrap();
    Text::load(&|name| Ok((name == "tokenizer.json").then(|| file.path().to_owned())), &json!({})).unwrap()
}

fn compiled(text: &Text, shape: Shape, after: Option<&str>) -> Result<Compiled, String> {
    let constraint = Constraint { after: after.map(str::to_owned), ..Constraint::new("field", shape) };
    compile(constraint, Arc::new(Sampling { stop_tokens: vec![END], ..Sampling::default() }), text, &LIMITS)
}

/// Any allowed token, `END` only where there is no other. `bytes_only` keeps to the tokens of one byte.
fn draw(guide: &mut dyn Guide, rng: &mut fastrand::Rng, bytes_only: bool) -> Result<u32, String> {
    let (mask, count) = (guide.mask()?.unwrap(), if bytes_only { 256 } else { LIMITS.vocab as u32 });
    let allowed = |token: &u32| mask.allows(*token) && *token != END;
    let choices = (0..count).filter(allowed).count();
    let Some(token) = (0..count).filter(allowed).nth(rng.usize(..choices.max(1))) else {
        assert!(mask.allows(END));
        return Ok(END);
    };
    guide.accept(token).map(|()| token)
}

fn grammar(text: impl Into<String>) -> Shape {
    Shape::Grammar(text.into())
}
