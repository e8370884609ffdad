//! From tokens back to text, at a constant cost for each token.

use std::borrow::Cow;

use tokenizers::pre_tokenizers::metaspace::PrependScheme;
use tokenizers::{Decoder, DecoderWrapper};

/// The bytes that each token adds to a text.
pub struct Spellings {
    bytes: Vec<u8>,
    /// Token `i` is `bytes[bounds[i]..bounds[i + 1]]`.
    bounds: Vec<u32>,
    special: Vec<bool>,
    pub longest_bytes: usize,
    /// A word's first token is spelled with a space before it, which a text's first word does not get.
    pub strips_first_space: bool,
}

impl Spellings {
    /// From the steps of the decoder that the tokenizer declares.
    pub fn of(tokenizer: &tokenizers::Tokenizer) -> Self {
        let (added, steps) = (tokenizer.get_added_vocabulary(), tokenizer.get_decoder().map(steps).unwrap_or_default());
        let strips_first_space = steps.iter().any(|step| match step {
            DecoderWrapper::Metaspace(step) => step.get_prepend_scheme() != PrependScheme::Never,
            DecoderWrapper::WordPiece(_) => true,
            DecoderWrapper::Strip(step) => step.content == ' ' && step.start > 0,
            _ => false,
        });
        let last_added = added.get_added_tokens_decoder().keys().max().map_or(0, |id| id + 1);
        let (mut bytes, mut bounds, mut special, mut longest_bytes) = (Vec::new(), vec![0], Vec::new(), 0);
        for id in 0..last_added.max(tokenizer.get_vocab_size(false) as u32) {
            let token = tokenizer.id_to_token(id).unwrap_or_default();
            special.push(added.is_special_token(&token));
            let spelling = if token.is_empty() { Vec::new() } else { spell(token, &steps) };
            longest_bytes = longest_bytes.max(spelling.len());
            bytes.extend(spelling);
            bounds.push(bytes.len() as u32);
        }
        Self { bytes, bounds, special, longest_bytes, strips_first_space }
    }

    /// Empty for the ids that pad a model's vocabulary past its tokenizer's.
    pub fn bytes(&self, token: u32) -> &[u8] {
        match self.bounds.get(token as usize..) {
            Some(&[start, end, ..]) => &self.bytes[start as usize..end as usize],
            _ => &[],
        }
    }

    /// The token on its own, with U+FFFD for any part of a character.
    pub fn text(&self, token: u32) -> Cow<'_, str> {
        String::from_utf8_lossy(self.bytes(token))
    }

    pub fn is_special(&self, token: u32) -> bool {
        self.special.get(token as usize) == Some(&true)
    }
}

fn steps(decoder: &DecoderWrapper) -> Vec<&DecoderWrapper> {
    match decoder {
        DecoderWrapper::Sequence(sequence) => sequence.get_decoders().iter().flat_map(steps).collect(),
        step => vec![step],
    }
}

/// A token inside a text. The library's two steps that make bytes would give U+FFFD for a part of a character, so
/// those are taken here.
fn spell(mut token: String, steps: &[&DecoderWrapper]) -> Vec<u8> {
    // Without a decoder, the library puts spaces between tokens.
    if steps.is_empty() {
        token.insert(0, ' ');
    }
    for step in steps {
        match step {
            DecoderWrapper::ByteLevel(_) => {
                return token.chars().map(byte_level_byte).collect::<Option<_>>().unwrap_or_else(|| token.into());
            }
            DecoderWrapper::ByteFallback(_) if let Some(byte) = fallback_byte(&token) => return vec![byte],
            // It leaves the space off a text's last token, which this one would be.
            DecoderWrapper::BPE(step) => token = token.replace(&step.suffix, " "),
            // It trims the ends of the whole text.
            DecoderWrapper::Strip(_) => {}
            // Some steps have another rule for a text's first token.
            step => token = step.decode(vec![String::new(), token.clone()]).unwrap_or(token),
        }
    }
    token.into()
}

/// SentencePiece spells a lone byte as `<0x0A>`.
fn fallback_byte(token: &str) -> Option<u8> {
    let digits = token.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}

/// Byte-level vocabularies spell a visible Latin-1 byte as itself, and the other 68 in order from U+0100.
fn byte_level_byte(letter: char) -> Option<u8> {
    let byte = match u32::from(letter) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => code,
        code @ 0x100..=0x120 => code - 0x100,
        code @ 0x121..=0x142 => code - 0x121 + 0x7f,
        0x143 => 0xad,
        _ => return None,
    };
    Some(byte as u8)
}

/// Turns bytes into whole characters as they come. The pieces add up to the lossy decoding of all the bytes.
#[derive(Clone, Default)]
pub struct Utf8Stream {
    unfinished: Vec<u8>,
}

impl Utf8Stream {
    pub fn push(&mut self, bytes: &[u8], text: &mut String) {
        self.unfinished.extend_from_slice(bytes);
        let tail = self.unfinished.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_go_on = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let ready = self.unfinished.len() - if may_go_on { tail.len() } else { 0 };
        text.push_str(&String::from_utf8_lossy(&self.unfinished[..ready]));
        self.unfinished.drain(..ready);
    }

    pub fn finish(&mut self, text: &mut String) {
        text.push_str(&String::from_utf8_lossy(&std::mem::take(&mut self.unfinished)));
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use serde_json::{Map, Value, json};
    use tokenizers::pre_tokenizers::byte_level::ByteLevel;

    use super::*;

    #[test]
    fn spellings_add_up_to_what_the_library_decodes() {
        let sequence = |steps: &[&Value]| json!({"type": "Sequence", "decoders": steps});
        let metaspace = |scheme| json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme});
        let bytes = json!({"type": "ByteLevel", "add_prefix_space": true, "trim_offsets": true});
        let replace = json!({"type": "Replace", "pattern": {"String": "▁"}, "content": " "});
        let (fallback, fuse) = (json!({"type": "ByteFallback"}), json!({"type": "Fuse"}));
        let strip = json!({"type": "Strip", "content": " ", "start": 1, "stop": 0});
        let letters = Vec::from_iter(BTreeSet::from_iter(ByteLevel::alphabet()).into_iter().map(String::from));
        let pieces =
            ["▁a", "b", "▁", "▁中", "<0x0A>", "<0x41>", "<0x4>", "Ġ", "##c", "d</w>"].map(String::from).to_vec();
        let cases = [
            (bytes.clone(), &letters, false),
            (sequence(&[&bytes]), &letters, false),
            (sequence(&[&replace, &fallback, &fuse, &strip]), &pieces, true),
            (sequence(&[&sequence(&[&fallback, &fuse]), &replace]), &pieces, false),
            (metaspace("always"), &pieces, true),
            (metaspace("first"), &pieces, true),
            (metaspace("never"), &pieces, false),
            (json!({"type": "WordPiece", "prefix": "##", "cleanup": false}), &pieces, true),
            (json!({"type": "BPEDecoder", "suffix": "</w>"}), &pieces, false),
            (Value::Null, &pieces, false),
        ];
        for (decoder, tokens, strips_first_space) in cases {
            let mut vocab = Map::from_iter(tokens.iter().cloned().zip((0..).map(Value::from)));
            let first = vocab.entry("x").or_insert(tokens.len().into()).as_u64().unwrap() as u32;
            let file = json!({"decoder": decoder, "model": {"type": "BPE", "vocab": vocab, "merges": []}});
            let tokenizer: tokenizers::Tokenizer = file.to_string().parse().unwrap();
            let spellings = Spellings::of(&tokenizer);
            assert_eq!(spellings.strips_first_space, strips_first_space, "{decoder}");
            for seed in 0..200 {
                let mut rng = fastrand::Rng::with_seed(seed);
                let ids = Vec::from_iter((0..12).map(|_| rng.u32(..tokens.len() as u32)).chain([first]));
                let spelled = Vec::from_iter(ids.iter().flat_map(|&id| spellings.bytes(id)).copied());
                let decoded = tokenizer.decode(&[&[first], &ids[..]].concat(), false).unwrap();
                assert_eq!(String::from_utf8_lossy(&spelled), decoded[1..], "{decoder}, seed {seed}");
            }
        }
    }

    #[test]
    fn pieces_add_up_to_the_lossy_whole() {
        let alphabet = "a안é🙂".bytes().chain([0xff]).collect::<Vec<_>>();
        for seed in 0..2000 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let bytes: Vec<u8> = (0..rng.usize(..16)).map(|_| alphabet[rng.usize(..alphabet.len())]).collect();
            let (mut stream, mut text) = (Utf8Stream::default(), String::new());
            bytes.chunks(rng.usize(1..5)).for_each(|piece| stream.push(piece, &mut text));
            stream.finish(&mut text);
            assert_eq!(text, String::from_utf8_lossy(&bytes), "seed {seed}");
        }
    }
}
