//! The special tokens that a tokenizer puts around a text, or around the two of a pair.

use tokenizers::{Encoding, Token};

/// Stand for the texts. No vocabulary has these ids.
const TEXTS: [u32; 2] = [u32::MAX, u32::MAX - 1];

pub struct TokenFrame {
    slots: Vec<u32>,
    /// The slots from here on have the second type.
    second_start: usize,
}

impl TokenFrame {
    pub(super) fn new(
        tokenizer: &tokenizers::Tokenizer,
        is_pair: bool,
        add_special_tokens: bool,
        has_types: bool,
    ) -> tokenizers::Result<Self> {
        let stand_in =
            |index: u32| Encoding::from_tokens(vec![Token::new(TEXTS[index as usize], String::new(), (0, 0))], index);
        let framed = tokenizer.post_process(stand_in(0), is_pair.then(|| stand_in(1)), add_special_tokens)?;
        let types = if is_pair && has_types { framed.get_type_ids() } else { &[] };
        if !types.is_sorted() || types.last() > Some(&1) {
            return Err(format!("the token types {types:?} of a pair are not supported").into());
        }
        let second_start = types.iter().position(|&kind| kind == 1).unwrap_or(framed.len());
        Ok(Self { slots: framed.get_ids().to_vec(), second_start })
    }

    pub fn special_tokens(&self) -> usize {
        self.slots.iter().filter(|slot| !TEXTS.contains(slot)).count()
    }

    pub fn around(&self, texts: [&[u32]; 2]) -> Vec<u32> {
        Vec::from_iter(self.parts(texts)).concat()
    }

    /// How many of the last tokens of [`Self::around`] have the second type.
    pub fn second_tokens(&self, texts: [&[u32]; 2]) -> usize {
        self.parts(texts).skip(self.second_start).map(<[u32]>::len).sum()
    }

    fn parts<'a>(&'a self, texts: [&'a [u32]; 2]) -> impl Iterator<Item = &'a [u32]> {
        let text = move |slot: &u32| Some(texts[TEXTS.iter().position(|text| text == slot)?]);
        self.slots.iter().map(move |slot| text(slot).unwrap_or(std::slice::from_ref(slot)))
    }
}
