//! The one module that knows the `tokenizers` crate.

use serde::Deserialize;
use serde_json::value::RawValue;
use tokenizers::models::bpe::BPE;
use tokenizers::{
    AddedToken, Decoder, DecoderWrapper, ModelWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper,
};

use super::Spellings;
use super::cuts::Cuts;
use crate::budget::TOKENISING_BYTES;

/// Long text is tokenised in pieces of about this size.
const PIECE_BYTES: usize = 2048;
/// More than the tokens that cutting a text in one place can add to it.
const CUT_TOKENS: usize = 32;

/// Has every kind of cut, to find out a tokenizer that does not split text as [`Cuts`] expects.
const PROBE: &str = "It's 1234567, or  0x3fa9b_c.\n\n\tf(x1);\r\nCafé naïve 中文，かな。한글、ok\nहिन्दी में end";

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    cuts: Option<Cuts>,
}

#[derive(Debug)]
pub enum EncodeError {
    /// The text has more tokens than were allowed.
    TooLong,
    /// It has a stretch without a cut that would take too much memory.
    Unbroken {
        bytes: usize,
    },
    Failed(tokenizers::Error),
}

/// `tokenizer.json`, less its truncation and padding, which are left over from training.
#[derive(Deserialize)]
struct File<'a> {
    #[serde(borrow)]
    model: &'a RawValue,
    added_tokens: Option<Vec<AddedToken>>,
    normalizer: Option<NormalizerWrapper>,
    pre_tokenizer: Option<PreTokenizerWrapper>,
    post_processor: Option<PostProcessorWrapper>,
    decoder: Option<DecoderWrapper>,
}

impl Tokenizer {
    pub fn from_json(json: &str) -> tokenizers::Result<Self> {
        tokenizers::parallelism::set_parallelism(false);
        let file: File = serde_json::from_str(json)?;
        // The general parser builds the model as a JSON tree twice over, so the usual kind is read directly.
        let mut model = match serde_json::from_str::<BPE>(file.model.get()) {
            Ok(bpe) => ModelWrapper::BPE(bpe),
            Err(_) => serde_json::from_str(file.model.get())?,
        };
        model.resize_cache(0);
        let mut tokenizer = tokenizers::Tokenizer::new(model);
        tokenizer.with_normalizer(file.normalizer)?;
        tokenizer.with_pre_tokenizer(file.pre_tokenizer);
        tokenizer.with_post_processor(file.post_processor);
        tokenizer.with_decoder(file.decoder);
        tokenizer.add_tokens(file.added_tokens.unwrap_or_default())?;
        Ok(Self { inner: tokenizer, cuts: None })
    }

    /// As the vocabulary spells it.
    pub fn name(&self, token: u32) -> Option<String> {
        self.inner.id_to_token(token)
    }

    pub fn id(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    /// For a text of no more than a few thousand bytes.
    pub fn encode(&self, text: &str, add_special_tokens: bool, tokens_max: usize) -> Result<Vec<u32>, EncodeError> {
        let encoding = self.inner.encode_fast(text, add_special_tokens).map_err(EncodeError::Failed)?;
        if encoding.len() > tokens_max { Err(EncodeError::TooLong) } else { Ok(encoding.get_ids().to_vec()) }
    }

    /// The same ids for a text of any length. Tokenising takes hundreds of bytes a token, so it goes piece by piece.
    pub fn encode_long(
        &self,
        text: &str,
        add_special_tokens: bool,
        tokens_max: usize,
        scratch_bytes: usize,
    ) -> Result<Vec<u32>, EncodeError> {
        if text.len() <= PIECE_BYTES {
            return self.encode(text, add_special_tokens, tokens_max);
        }
        let mut ids = self.encode_pieces(text, PIECE_BYTES, tokens_max, scratch_bytes)?;
        if add_special_tokens {
            let framed = self.inner.encode_fast("a", true).map_err(EncodeError::Failed)?;
            let (frame, is_added) = (framed.get_ids(), framed.get_special_tokens_mask());
            let before = is_added.iter().take_while(|&&mark| mark == 1).count();
            let after = is_added[before..].iter().rev().take_while(|&&mark| mark == 1).count();
            ids = [&frame[..before], &ids, &frame[frame.len() - after..]].concat();
        }
        ids.shrink_to_fit();
        if ids.len() > tokens_max { Err(EncodeError::TooLong) } else { Ok(ids) }
    }

    pub fn find_cuts(&mut self, spellings: &Spellings) {
        let mut cuts = Cuts::default();
        for id in 0..self.inner.get_vocab_size(false) as u32 {
            cuts.keep_whole(&String::from_utf8_lossy(spellings.bytes(id)));
        }
        self.inner.get_added_vocabulary().get_vocab().keys().for_each(|token| cuts.keep_closed(token));
        self.cuts = Some(cuts);
        if self.encode_pieces(PROBE, 1, usize::MAX, usize::MAX).ok() != self.encode(PROBE, false, usize::MAX).ok() {
            self.cuts = None;
        }
    }

    fn encode_pieces(
        &self,
        text: &str,
        piece_bytes: usize,
        tokens_max: usize,
        scratch_bytes: usize,
    ) -> Result<Vec<u32>, EncodeError> {
        let (mut ids, mut start) = (Vec::new(), 0);
        while start < text.len() {
            let end =
                self.cuts.as_ref().map_or(text.len(), |cuts| start + cuts.piece_bytes(&text[start..], piece_bytes));
            let anchor = text.floor_char_boundary(start.saturating_sub(1));
            self.check_cost(&text[start..end], tokens_max - ids.len(), scratch_bytes)?;
            let repeated = self.encode(&text[anchor..start], false, usize::MAX)?.len();
            ids.extend(self.encode(&text[anchor..end], false, usize::MAX)?.into_iter().skip(repeated));
            if ids.len() > tokens_max {
                return Err(EncodeError::TooLong);
            }
            start = end;
        }
        Ok(ids)
    }

    /// A stretch that may be too large for the scratch has its tokens estimated first, by cutting it anywhere.
    fn check_cost(&self, stretch: &str, tokens_max: usize, scratch_bytes: usize) -> Result<(), EncodeError> {
        let [per_byte, per_token] = TOKENISING_BYTES;
        let fits = |tokens| per_byte * stretch.len() + per_token * tokens <= scratch_bytes;
        let (mut rest, mut least, mut tokens) = (stretch, 0, 0);
        while !fits(tokens + rest.len()) {
            if rest.is_empty() {
                return Err(EncodeError::Unbroken { bytes: stretch.len() });
            }
            let piece;
            (piece, rest) = rest.split_at(rest.floor_char_boundary(PIECE_BYTES));
            let count = self.encode(piece, false, usize::MAX)?.len();
            (tokens, least) = (tokens + count, least + count.saturating_sub(CUT_TOKENS));
            if least > tokens_max {
                return Err(EncodeError::TooLong);
            }
        }
        Ok(())
    }

    /// Works out each token's bytes by asking the decoder what the token adds to a text.
    pub fn spellings(&self) -> Spellings {
        let added = self.inner.get_added_vocabulary();
        let last_added = added.get_added_tokens_decoder().keys().max().map_or(0, |id| id + 1);
        let count = last_added.max(self.inner.get_vocab_size(false) as u32);
        let byte_level = self.decode(&["aĠa"]) == "a a";
        let byte_fallback = self.decode(&["<0x41>"]) == "A";
        let mut spellings = Spellings::new(self.decode(&["▁a"]) == "a");
        for id in 0..count {
            let token = self.inner.id_to_token(id).unwrap_or_default();
            let raw = match fallback_byte(&token) {
                _ if token.is_empty() => Some(Vec::new()),
                Some(byte) if byte_fallback => Some(vec![byte]),
                _ if byte_level => token.chars().map(byte_level_byte).collect(),
                _ => self.decode(&["a", &token]).strip_prefix('a').map(Vec::from),
            };
            spellings.push(raw.as_deref().unwrap_or(token.as_bytes()), added.is_special_token(&token));
        }
        spellings
    }

    fn decode(&self, tokens: &[&str]) -> String {
        match self.inner.get_decoder() {
            Some(decoder) => decoder.decode(tokens.iter().map(|&token| token.into()).collect()).unwrap_or_default(),
            None => tokens.join(" "),
        }
    }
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

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};
    use tokenizers::models::TrainerWrapper;
    use tokenizers::models::bpe::BpeTrainer;
    use tokenizers::pre_tokenizers::byte_level::ByteLevel;

    use super::*;

    const WORDS: &str =
        "a|b|ab|The|'s|'| | |  |\n|\r\n|\t|1|234|.|,|_|(|é|e\u{301}|中|文|，|。|か|한|हि|🙂|<|x>|<x>|<y";
    const PATTERN: &str = concat!(
        r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    );

    fn sample(seed: u64, words: usize) -> String {
        let (mut rng, choices) = (fastrand::Rng::with_seed(seed), Vec::from_iter(WORDS.split('|')));
        (0..words).map(|_| choices[rng.usize(..choices.len())]).collect()
    }

    /// Trained on such samples, so that its merges span whatever the pipeline lets them.
    fn trained(mut file: Value) -> Tokenizer {
        let token = |id| json!({"SpecialToken": {"id": id, "type_id": 0}});
        let single = json!([token("s"), {"Sequence": {"id": "A", "type_id": 0}}, token("s")]);
        file["post_processor"] = json!({"type": "TemplateProcessing", "single": single, "pair": single,
            "special_tokens": {"s": {"id": "s", "ids": [0], "tokens": ["s"]}}});
        file["model"] = json!({"type": "BPE", "vocab": {}, "merges": []});
        let mut tokenizer = Tokenizer::from_json(&file.to_string()).unwrap();
        let alphabet = ByteLevel::alphabet().into_iter().chain(PROBE.chars()).collect();
        let trainer = BpeTrainer::builder().vocab_size(600).initial_alphabet(alphabet).show_progress(false).build();
        tokenizer.inner.train(&mut TrainerWrapper::from(trainer), (0..100).map(|seed| sample(seed, 20))).unwrap();
        tokenizer.inner.add_tokens(["<x>", "<y"].map(|token| AddedToken::from(token, true).rstrip(true))).unwrap();
        tokenizer.find_cuts(&tokenizer.spellings());
        tokenizer
    }

    #[test]
    fn pieces_give_the_ids_of_the_whole() {
        let bytes = |own| json!({"type": "ByteLevel", "add_prefix_space": own, "trim_offsets": true, "use_regex": own});
        let split = json!({"type": "Split", "pattern": {"Regex": PATTERN}, "behavior": "Isolated", "invert": false});
        let replace = |from, to| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
        let pipelines = [
            json!({"pre_tokenizer": bytes(true), "decoder": bytes(true)}),
            json!({"normalizer": {"type": "NFC"}, "decoder": bytes(true),
                "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, bytes(false)]}}),
            json!({"decoder": replace("▁", " "), "normalizer": {"type": "Sequence",
                "normalizers": [{"type": "Prepend", "prepend": "▁"}, replace(" ", "▁")]}}),
        ];
        for (kind, tokenizer) in pipelines.map(trained).iter().enumerate() {
            assert!(tokenizer.cuts.is_some(), "pipeline {kind}");
            for seed in 100..130 {
                let text = sample(seed, 100);
                let pieces = tokenizer.encode_pieces(&text, 1, usize::MAX, usize::MAX).unwrap();
                assert_eq!(pieces, tokenizer.encode(&text, false, usize::MAX).unwrap(), "pipeline {kind}, seed {seed}");
            }
            let (long, run) = (sample(0, 3000), "ab".repeat(4000));
            let whole = tokenizer.encode(&long, true, usize::MAX).unwrap();
            assert_eq!(tokenizer.encode_long(&long, true, whole.len(), 2 << 20).unwrap(), whole);
            assert!(matches!(tokenizer.encode_long(&long, true, whole.len() - 1, 2 << 20), Err(EncodeError::TooLong)));
            let refused = tokenizer.encode_long(&run, true, 9000, 1 << 20);
            assert!(matches!(refused, Err(EncodeError::Unbroken { bytes: 8000 })));
        }
    }
}
