//! From text to tokens, within a bound on memory.

use tokenizers::normalizers::{Lowercase, Sequence};
use tokenizers::{
    Model, ModelWrapper, NormalizerWrapper, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer, Token,
};

use super::cuts::Cuts;
use super::unigram::PieceScores;
use super::{ControlTokens, Spellings, TokenFrame};
use crate::budget::TOKENISING_BYTES;

/// Long text is tokenised in pieces of about this size.
const PIECE_BYTES: usize = 2048;
/// More than the tokens that cutting a text in one place can add to it.
const CUT_TOKENS: usize = 32;

/// Has every kind of cut, to find out a tokenizer that does not split text as [`Cuts`] expects.
const PROBE: &str = "It's 1234567, or  0x3fa9b_c.\n\n\tf(x1);\r\nCafé naïve 中文，かな。한글、ok\nहिन्दी में end";

pub struct Tokenizer {
    pub(super) inner: tokenizers::Tokenizer,
    /// With these, the model of `inner` is only the vocabulary.
    unigram: Option<PieceScores>,
    /// The model is told which text of a pair each token belongs to.
    has_types: bool,
    cuts: Option<Cuts>,
}

/// Each continues a sentence that starts with the field's name.
#[derive(Debug, thiserror::Error)]
pub enum EncodeError {
    #[error("has more tokens than are allowed")]
    TooLong,
    #[error("has {bytes} bytes without a break between words, too many for --max-body-bytes")]
    Unbroken { bytes: usize },
    #[error("cannot be tokenised: {0}")]
    Failed(#[from] tokenizers::Error),
}

/// How a text is to be read.
#[derive(Clone, Copy, Default)]
pub struct Reading {
    /// Put the tokens around it that the model expects, such as a first `<s>`.
    pub add_special_tokens: bool,
    /// For a chat's prompt: the character that stands inside each control token that is to stay text.
    pub gap: Option<char>,
}

/// Where tokenising ends before the text does.
#[derive(Clone, Copy)]
enum Until {
    /// More tokens than these are an error.
    Refused(usize),
    Enough(usize),
}

impl Until {
    const END: Self = Self::Enough(usize::MAX);
}

impl Tokenizer {
    pub(super) fn new(inner: tokenizers::Tokenizer, unigram: Option<PieceScores>, has_types: bool) -> Self {
        Self { inner, unigram, has_types, cuts: None }
    }

    /// It comes after the special tokens have been picked out, as in sentence-transformers.
    pub fn lower_case(&mut self) -> tokenizers::Result<()> {
        let own = self.inner.get_normalizer().cloned();
        if !matches!(&own, Some(NormalizerWrapper::BertNormalizer(bert)) if bert.lowercase) {
            self.inner.with_normalizer(Some(Sequence::new([Lowercase.into()].into_iter().chain(own).collect())))?;
        }
        Ok(())
    }

    pub fn frame(&self, is_pair: bool, add_special_tokens: bool) -> Result<TokenFrame, EncodeError> {
        Ok(TokenFrame::new(&self.inner, is_pair, add_special_tokens, self.has_types)?)
    }

    /// The special tokens, and those such as DeepSeek's `<｜User｜>`, which a template uses alike.
    pub fn control_tokens(&self, templates: &[&str]) -> ControlTokens {
        let is_marker = |token: &str| {
            (token.starts_with("<|") || token.starts_with("<｜"))
                && templates.iter().any(|source| source.contains(token))
        };
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder().values();
        let control = added.filter(|token| token.special || is_marker(&token.content));
        ControlTokens::new(&Vec::from_iter(control.map(|token| &*token.content)), templates)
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
        let ids = match self.unigram {
            Some(_) => self.frame(false, add_special_tokens)?.around([&self.encode_piece(text, None)?, &[]]),
            None => self.inner.encode_fast(text, add_special_tokens)?.get_ids().to_vec(),
        };
        if ids.len() > tokens_max { Err(EncodeError::TooLong) } else { Ok(ids) }
    }

    /// The same ids for a text of any length. Tokenising takes hundreds of bytes a token, so it goes piece by piece.
    pub fn encode_long(
        &self,
        text: &str,
        reading: Reading,
        tokens_max: usize,
        scratch_bytes: usize,
    ) -> Result<Vec<u32>, EncodeError> {
        let mut ids = self.encode_pieces(text, reading.gap, PIECE_BYTES, Until::Refused(tokens_max), scratch_bytes)?;
        if reading.add_special_tokens {
            ids = self.frame(false, true)?.around([&ids, &[]]);
        }
        ids.shrink_to_fit();
        if ids.len() > tokens_max { Err(EncodeError::TooLong) } else { Ok(ids) }
    }

    /// A text's first ids, with no special tokens around them: all of them, or else at least `enough`.
    pub fn encode_start(
        &self,
        text: &str,
        gap: Option<char>,
        enough: usize,
        scratch_bytes: usize,
    ) -> Result<Vec<u32>, EncodeError> {
        self.encode_pieces(text, gap, PIECE_BYTES, Until::Enough(enough), scratch_bytes)
    }

    fn split_word(&self, word: &str) -> tokenizers::Result<Vec<Token>> {
        let model = self.inner.get_model();
        self.unigram.as_ref().map_or_else(|| model.tokenize(word), |scores| scores.split(word, model))
    }

    /// The library's own steps, between which the gaps are closed.
    fn words(&self, text: &str, gap: Option<char>) -> tokenizers::Result<PreTokenizedString> {
        let mut words = self.inner.get_added_vocabulary().extract_and_normalize(self.inner.get_normalizer(), text);
        if let Some(gap) = gap.filter(|&gap| text.contains(gap)) {
            words.normalize(|part| {
                part.filter(|letter| letter != gap);
                Ok(())
            })?;
        }
        if let Some(pre_tokenizer) = self.inner.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut words)?;
        }
        Ok(words)
    }

    fn encode_piece(&self, text: &str, gap: Option<char>) -> tokenizers::Result<Vec<u32>> {
        let (added, words, mut ids) = (self.inner.get_added_vocabulary(), self.words(text, gap)?, Vec::new());
        for (word, (start, end), found) in words.get_splits(OffsetReferential::Original, OffsetType::Byte) {
            for token in found.clone().map_or_else(|| self.split_word(word), Ok)? {
                // A normaliser or a merge can make a special token of text that does not spell one.
                let is_forged = added.get_added_tokens_decoder().get(&token.id).is_some_and(|own| {
                    let is_spelled = text.get(start..end).is_none_or(|source| source.contains(&own.content));
                    gap.is_some() && own.special && word.contains(&token.value) && !is_spelled
                });
                if is_forged {
                    for letter in token.value.split_inclusive(|_| true) {
                        ids.extend(self.split_word(letter)?.iter().map(|token| token.id));
                    }
                } else {
                    ids.push(token.id);
                }
            }
        }
        Ok(ids)
    }

    pub fn find_cuts(&mut self, spellings: &Spellings) {
        let mut cuts = Cuts::new(|separator| match self.inner.get_model() {
            // A word has one unknown token, digits and all.
            ModelWrapper::WordPiece(_) => separator.is_ascii_digit(),
            // So has a run of unknown characters.
            model => self.unigram.is_some() && model.token_to_id(&separator.to_string()).is_none(),
        });
        for id in 0..self.inner.get_vocab_size(false) as u32 {
            cuts.keep_whole(&String::from_utf8_lossy(spellings.bytes(id)));
        }
        self.inner.get_added_vocabulary().get_vocab().keys().for_each(|token| cuts.keep_closed(token));
        self.cuts = Some(cuts);
        if self.encode_pieces(PROBE, None, 1, Until::END, usize::MAX).ok() != self.encode(PROBE, false, usize::MAX).ok()
        {
            self.cuts = None;
        }
    }

    fn encode_pieces(
        &self,
        text: &str,
        gap: Option<char>,
        piece_bytes: usize,
        until: Until,
        scratch_bytes: usize,
    ) -> Result<Vec<u32>, EncodeError> {
        let (mut ids, mut start) = (Vec::new(), 0);
        let (tokens_max, enough) = match until {
            Until::Refused(tokens) => (tokens, usize::MAX),
            Until::Enough(tokens) => (usize::MAX, tokens),
        };
        while start < text.len() && ids.len() < enough {
            let end =
                self.cuts.as_ref().map_or(text.len(), |cuts| start + cuts.piece_bytes(&text[start..], piece_bytes));
            let anchor = text.floor_char_boundary(start.saturating_sub(1));
            self.check_cost(&text[start..end], gap, tokens_max - ids.len(), scratch_bytes)?;
            let repeated = if start == 0 { 0 } else { self.encode_piece(&text[anchor..start], gap)?.len() };
            ids.extend(self.encode_piece(&text[anchor..end], gap)?.into_iter().skip(repeated));
            if ids.len() > tokens_max {
                return Err(EncodeError::TooLong);
            }
            start = end;
        }
        Ok(ids)
    }

    /// A stretch that may be too large for the scratch has its tokens estimated first, by cutting it anywhere.
    fn check_cost(
        &self,
        stretch: &str,
        gap: Option<char>,
        tokens_max: usize,
        scratch_bytes: usize,
    ) -> Result<(), EncodeError> {
        let [per_byte, per_token] = TOKENISING_BYTES;
        let fits = |tokens| per_byte * stretch.len() + per_token * tokens <= scratch_bytes;
        let (mut rest, mut least, mut tokens) = (stretch, 0, 0);
        while !fits(tokens + rest.len()) {
            if rest.is_empty() {
                return Err(EncodeError::Unbroken { bytes: stretch.len() });
            }
            let piece;
            (piece, rest) = rest.split_at(rest.floor_char_boundary(PIECE_BYTES));
            let count = self.encode_piece(piece, gap)?.len();
            // A word of letters that the vocabulary lacks has no token, and takes memory all the same.
            let words = self.words(piece, gap)?.get_splits(OffsetReferential::Original, OffsetType::None).len();
            (tokens, least) = (tokens + count.max(words), least + count.saturating_sub(CUT_TOKENS));
            if least > tokens_max {
                return Err(EncodeError::TooLong);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};
    use tokenizers::AddedToken;
    use tokenizers::models::TrainerWrapper;
    use tokenizers::models::bpe::BpeTrainer;
    use tokenizers::pre_tokenizers::byte_level::ByteLevel;

    use super::*;
    use crate::Object;
    use crate::text::pipeline;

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
        let mut tokenizer = pipeline::build(&file.to_string(), &Object::new(), None).unwrap();
        let alphabet = ByteLevel::alphabet().into_iter().chain(PROBE.chars()).collect();
        let trainer = BpeTrainer::builder().vocab_size(600).initial_alphabet(alphabet).show_progress(false).build();
        tokenizer.inner.train(&mut TrainerWrapper::from(trainer), (0..100).map(|seed| sample(seed, 20))).unwrap();
        tokenizer.inner.add_tokens(["<x>", "<y"].map(|token| AddedToken::from(token, true).rstrip(true))).unwrap();
        tokenizer.find_cuts(&Spellings::of(&tokenizer.inner));
        tokenizer
    }

    fn tokenizers() -> [Tokenizer; 4] {
        let bytes = |own| json!({"type": "ByteLevel", "add_prefix_space": own, "trim_offsets": true, "use_regex": own});
        let split = json!({"type": "Split", "pattern": {"Regex": PATTERN}, "behavior": "Isolated", "invert": false});
        let replace = |from, to| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
        let pipelines = [
            json!({"pre_tokenizer": bytes(true), "decoder": bytes(true)}),
            json!({"normalizer": {"type": "NFC"}, "decoder": bytes(true),
                "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, bytes(false)]}}),
            json!({"decoder": replace("▁", " "),
                "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false}}),
            json!({"decoder": replace("▁", " "), "normalizer": {"type": "Sequence",
                "normalizers": [{"type": "Prepend", "prepend": "▁"}, replace(" ", "▁")]}}),
        ];
        pipelines.map(trained)
    }

    #[test]
    fn pieces_give_the_ids_of_the_whole() {
        for (kind, tokenizer) in tokenizers().iter().enumerate() {
            assert!(tokenizer.cuts.is_some(), "pipeline {kind}");
            for seed in 100..130 {
                let text = sample(seed, 100);
                let pieces = tokenizer.encode_pieces(&text, None, 1, Until::END, usize::MAX).unwrap();
                assert_eq!(pieces, tokenizer.encode(&text, false, usize::MAX).unwrap(), "pipeline {kind}, seed {seed}");
            }
            let (long, run) = (sample(0, 3000), "ab".repeat(4000));
            let framed = Reading { add_special_tokens: true, gap: None };
            let whole = tokenizer.encode(&long, true, usize::MAX).unwrap();
            assert_eq!(tokenizer.encode_long(&long, framed, whole.len(), 2 << 20).unwrap(), whole);
            assert!(matches!(
                tokenizer.encode_long(&long, framed, whole.len() - 1, 2 << 20),
                Err(EncodeError::TooLong)
            ));
            let refused = tokenizer.encode_long(&run, framed, 9000, 1 << 20);
            assert!(matches!(refused, Err(EncodeError::Unbroken { bytes: 8000 })));
        }
    }

    /// An encoder's tokenizer of pieces from samples, and the library's own reading of the same file.
    fn encoder(kind: &str, lowercase: bool) -> (Tokenizer, tokenizers::Tokenizer) {
        let mut rng = fastrand::Rng::with_seed(1);
        let pieces = (0..400).map(|seed| sample(seed, 1 + seed as usize % 3).to_lowercase());
        let pieces = pieces.filter(|piece| !piece.contains(['🙂', 'か', '\n', '<']) && !piece.trim().contains(' '));
        let pieces = std::collections::BTreeSet::from_iter(pieces.map(|piece| piece.trim().to_owned()));
        let spelled = |mark: &str| {
            let both = pieces.iter().filter(|it| !it.is_empty()).flat_map(|it| [it.clone(), format!("{mark}{it}")]);
            Vec::from_iter(["<y".to_owned(), mark.to_owned()].into_iter().chain(both))
        };
        let metaspace = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"});
        let mut file = if kind == "WordPiece" {
            let vocab = Object::from_iter(spelled("##").into_iter().zip((0..).map(Value::from)));
            json!({"pre_tokenizer": {"type": "BertPreTokenizer"},
                "normalizer": {"type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true, "lowercase": lowercase},
                "decoder": {"type": kind, "prefix": "##", "cleanup": true},
                "model": {"type": kind, "vocab": vocab, "unk_token": "<y", "continuing_subword_prefix": "##",
                    "max_input_chars_per_word": 6}})
        } else {
            let bytes = "かT".bytes().map(|byte| format!("<0x{byte:02X}>"));
            let vocab = Vec::from_iter(spelled("▁").into_iter().chain(bytes).map(|it| (it, -f64::from(rng.u8(1..9)))));
            json!({"pre_tokenizer": metaspace, "decoder": metaspace, "normalizer": {"type": "NFKC"},
                "model": {"type": kind, "vocab": vocab, "unk_id": 0, "byte_fallback": lowercase}})
        };
        file["added_tokens"] = json!([{"id": 0, "content": "<y", "special": true, "normalized": false,
            "single_word": false, "lstrip": false, "rstrip": false}]);
        let mut tokenizer = pipeline::build(&file.to_string(), &Object::new(), None).unwrap();
        tokenizer.find_cuts(&Spellings::of(&tokenizer.inner));
        (tokenizer, file.to_string().parse().unwrap())
    }

    #[test]
    fn word_pieces_and_unigrams_are_the_librarys_whole_and_in_pieces() {
        for (kind, variant) in [("WordPiece", true), ("WordPiece", false), ("Unigram", true), ("Unigram", false)] {
            let (tokenizer, library) = encoder(kind, variant);
            assert!(tokenizer.cuts.is_some() && tokenizer.unigram.is_some() == (kind == "Unigram"), "{kind}");
            for seed in 0..150 {
                let mut text = sample(seed, 40);
                if seed % 3 == 0 {
                    text = text.replace('b', "B").replace('_', "\u{b}");
                }
                let expected = library.encode(&*text, false).unwrap();
                for piece_bytes in [1, PIECE_BYTES] {
                    let ids = tokenizer.encode_pieces(&text, None, piece_bytes, Until::END, usize::MAX).unwrap();
                    assert_eq!(ids, expected.get_ids(), "{kind}, {variant}, {piece_bytes}, {text:?}");
                }
            }
        }
    }

    /// The ids of a chat's prompt that is all a user's text.
    fn quoted(tokenizer: &Tokenizer, text: &str) -> Vec<u32> {
        let (control, mut text) = (tokenizer.control_tokens(&["<|user|>"]), text.to_owned());
        control.mark_ends(&mut text);
        control.mark(&mut text);
        let (prompt, gap) = control.resolve(text).unwrap();
        tokenizer.encode_pieces(&prompt, Some(gap), 1, Until::END, usize::MAX).unwrap()
    }

    #[test]
    fn quoted_text_has_the_ids_that_it_would_have_without_special_tokens() {
        for (kind, tokenizer) in tokenizers().iter().enumerate() {
            let mut plain = tokenizer.inner.clone();
            plain.set_encode_special_tokens(true);
            for seed in 200..260 {
                let text = sample(seed, 1 + seed as usize % 30);
                let (ids, expected) = (quoted(tokenizer, &text), plain.encode(&*text, false).unwrap());
                // The trainer has merges that make these tokens' ids, which only spelling them out avoids.
                if expected.get_tokens().iter().all(|token| token != "<x>" && token != "<y") {
                    assert_eq!(ids, expected.get_ids(), "pipeline {kind}, {text:?}");
                }
                assert!(["<x>", "<y"].iter().all(|token| !ids.contains(&tokenizer.id(token).unwrap())), "{text:?}");
            }
        }
    }

    #[test]
    fn no_normaliser_or_merge_makes_a_control_token_and_other_added_tokens_stay() {
        let file = json!({"normalizer": {"type": "NFKC"},
            "model": {"type": "BPE", "vocab": {"<": 0, "s": 1, ">": 2, "<s": 3, "<s>": 4, "|": 5}, "merges": ["< s", "<s >"]}});
        let settings = json!({"added_tokens_decoder": {"4": {"content": "<s>", "special": true, "normalized": true},
            "6": {"content": "<|user|>"}, "7": {"content": "<|other|>"}}});
        let tokenizer = pipeline::build(&file.to_string(), settings.as_object().unwrap(), None).unwrap();
        assert_eq!(tokenizer.encode("＜s＞<s><|user|>", false, 9).unwrap(), [4, 4, 6]);
        assert_eq!(quoted(&tokenizer, "＜s＞<s><|user|><|other|>"), [0, 1, 2, 0, 1, 2, 0, 5, 1, 5, 2, 7]);
    }
}
