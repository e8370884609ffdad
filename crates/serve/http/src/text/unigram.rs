//! SentencePiece's Unigram model. The library's own keeps a hash table for every prefix of every piece, which for
//! XLM-RoBERTa's vocabulary takes 283 MiB. The ledger has 77 MiB for a tokenizer of that size.

use serde::Deserialize;
use tokenizers::models::wordlevel::WordLevel;
use tokenizers::{Model, ModelWrapper, Token};

/// How much less likely than the rarest piece an unknown character is.
const UNKNOWN_PENALTY: f64 = 10.0;

pub struct PieceScores {
    /// Log probabilities, by id.
    scores: Vec<f64>,
    unknown: Option<u32>,
    unknown_score: f64,
    byte_fallback: bool,
    longest_letters: usize,
}

#[derive(Deserialize)]
struct UnigramFile {
    vocab: Vec<(String, f64)>,
    unk_id: Option<u32>,
    #[serde(default)]
    byte_fallback: bool,
}

/// The likeliest way to spell a word up to some byte.
#[derive(Clone, Copy)]
struct Segmentation {
    score: f64,
    last_start: usize,
    last_id: u32,
}

impl PieceScores {
    /// From the `model` of `tokenizer.json`, with a model that holds its vocabulary. `None` for another kind, and for
    /// a flawed file, which is left to the library.
    pub fn read(json: &str) -> Option<(ModelWrapper, Self)> {
        let UnigramFile { vocab, unk_id: unknown, byte_fallback } = serde_json::from_str(json).ok()?;
        let scores = Vec::from_iter(vocab.iter().map(|&(_, score)| score));
        let longest_letters = vocab.iter().map(|(piece, _)| piece.chars().count()).max()?.max(1);
        let ids = vocab.into_iter().map(|(piece, _)| piece).zip(0..).collect();
        let vocabulary = WordLevel::builder().vocab(ids).build().ok()?;
        let unknown_score = scores.iter().copied().fold(f64::INFINITY, f64::min) - UNKNOWN_PENALTY;
        let is_sound = vocabulary.get_vocab_size() == scores.len() && unknown < Some(scores.len() as u32);
        is_sound.then(|| (vocabulary.into(), Self { scores, unknown, unknown_score, byte_fallback, longest_letters }))
    }

    /// The likeliest pieces of a word.
    pub fn split(&self, word: &str, vocabulary: &ModelWrapper) -> tokenizers::Result<Vec<Token>> {
        let best = self.search(word, vocabulary)?;
        let last_before = |end: usize| best[end].expect("every character ends some piece");
        let (mut tokens, mut end) = (Vec::new(), word.len());
        while end > 0 {
            let Segmentation { last_start: mut start, last_id: id, .. } = last_before(end);
            let is_unknown = Some(id) == self.unknown;
            while is_unknown && start > 0 && last_before(start).last_id == id {
                start = last_before(start).last_start;
            }
            let piece = &word[start..end];
            let token = |id| Token::new(id, piece.to_owned(), (start, end));
            let byte_token = |byte| vocabulary.token_to_id(&format!("<0x{byte:02X}>")).map(token);
            let may_fall_back = is_unknown && self.byte_fallback && vocabulary.token_to_id(piece).is_none();
            let bytes: Option<Vec<_>> = may_fall_back.then(|| piece.bytes().rev().map(byte_token).collect()).flatten();
            match bytes {
                Some(bytes) => tokens.extend(bytes),
                None => tokens.push(token(id)),
            }
            end = start;
        }
        tokens.reverse();
        Ok(tokens)
    }

    /// Viterbi's search. Of two that score the same, the one with the longer last piece wins.
    fn search(&self, word: &str, vocabulary: &ModelWrapper) -> tokenizers::Result<Vec<Option<Segmentation>>> {
        let mut best: Vec<Option<Segmentation>> = vec![None; word.len() + 1];
        for (start, _) in word.char_indices() {
            let (before, mut end) = (best[start].map_or(0.0, |it| it.score), start);
            for (index, letter) in word[start..].chars().take(self.longest_letters).enumerate() {
                end += letter.len_utf8();
                let (last_id, own) = match vocabulary.token_to_id(&word[start..end]) {
                    Some(id) => (id, self.scores[id as usize]),
                    None if index > 0 => continue,
                    None => (self.unknown.ok_or("the vocabulary has no token for unknown text")?, self.unknown_score),
                };
                if best[end].is_none_or(|other| before + own > other.score) {
                    best[end] = Some(Segmentation { score: before + own, last_start: start, last_id });
                }
            }
        }
        Ok(best)
    }
}
