//! BERT's steps for plain ASCII, without the alignment of every byte that the library keeps and we do not use.

use tokenizers::{Model, ModelWrapper, NormalizerWrapper, PreTokenizerWrapper};

pub struct AsciiWords {
    lowercase: bool,
    word_bytes_max: usize,
    /// The characters that need no cleaning, and start no added token.
    is_plain: [bool; 128],
}

impl AsciiWords {
    pub fn of(tokenizer: &tokenizers::Tokenizer) -> Option<Self> {
        let (
            Some(NormalizerWrapper::BertNormalizer(normaliser)),
            Some(PreTokenizerWrapper::BertPreTokenizer(_)),
            ModelWrapper::WordPiece(model),
        ) = (tokenizer.get_normalizer(), tokenizer.get_pre_tokenizer(), tokenizer.get_model())
        else {
            return None;
        };
        let mut is_plain = std::array::from_fn(|byte| matches!(byte as u8, b' '..=b'~' | b'\t' | b'\n' | b'\r'));
        for token in tokenizer.get_added_vocabulary().get_added_tokens_decoder().values() {
            // It could be spelled in other ways.
            if token.normalized {
                return None;
            }
            if let Some(first) = token.content.bytes().next().filter(u8::is_ascii) {
                is_plain[usize::from(first)] = false;
            }
        }
        Some(Self { lowercase: normaliser.lowercase, word_bytes_max: model.max_input_chars_per_word, is_plain })
    }

    pub fn takes(&self, text: &str) -> bool {
        text.bytes().all(|byte| self.is_plain.get(usize::from(byte)) == Some(&true))
    }

    pub fn encode(&self, text: &str, model: &ModelWrapper) -> tokenizers::Result<Vec<u32>> {
        let text = if self.lowercase { text.to_ascii_lowercase() } else { text.to_owned() };
        let (mut ids, mut rest) = (Vec::with_capacity(text.len() / 4), text.trim_ascii_start());
        while !rest.is_empty() {
            // Any other character is a word of its own.
            let letters = rest.bytes().take_while(u8::is_ascii_alphanumeric).count();
            let (word, after) = rest.split_at(letters.max(1));
            match model.token_to_id(word).filter(|_| word.len() <= self.word_bytes_max) {
                Some(id) => ids.push(id),
                None => ids.extend(model.tokenize(word)?.iter().map(|token| token.id)),
            }
            rest = after.trim_ascii_start();
        }
        Ok(ids)
    }
}
