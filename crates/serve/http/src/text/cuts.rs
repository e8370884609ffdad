//! Places where a text can be tokenised in two parts, with the same ids as in one.
//!
//! A cut follows a word and comes before a separator. No token spans it, since none spells that pair of characters.
//! The patterns that split text into words all end a match there, and none looks behind. What a tokenizer adds at the
//! start of a text is kept off the second part by encoding it after the word's last character, whose ids are dropped.

use std::collections::HashSet;

#[derive(Default)]
pub struct Cuts {
    /// Pairs that would be cuts, but stand inside a token.
    joined: HashSet<(char, char)>,
    /// The last characters of added tokens, which may swallow the space after them, or start a new text.
    closers: HashSet<char>,
    /// Separators that could share an unknown token with what is before them.
    clingers: HashSet<char>,
}

impl Cuts {
    /// There is no cut before a separator that `clings`, in both of its spellings.
    pub fn new(clings: impl Fn(char) -> bool) -> Self {
        let separators = ('!'..='~').chain(['\n', '，', '。', '、']);
        let clingers = separators.filter(|&after| clings(after) && clings(folded(('a', after)).1)).collect();
        Self { clingers, ..Self::default() }
    }

    pub fn keep_whole(&mut self, token: &str) {
        let pairs = token.chars().zip(token.chars().skip(1));
        self.joined.extend(pairs.filter(|&(before, after)| ends_word(before, after)).map(folded));
    }

    pub fn keep_closed(&mut self, added_token: &str) {
        self.keep_whole(added_token);
        self.closers.extend(added_token.chars().next_back());
    }

    /// The last cut within `bytes`, or else the first one after, or else the text's end.
    pub fn piece_bytes(&self, text: &str, bytes: usize) -> usize {
        let is_cut = |&at: &usize| {
            let Some((head, tail)) = text.split_at_checked(at) else { return false };
            head.chars().next_back().zip(tail.chars().next()).is_none_or(|(before, after)| {
                let is_joined = self.joined.contains(&folded((before, after))) || self.closers.contains(&before);
                ends_word(before, after) && !is_joined && !self.clingers.contains(&after)
            })
        };
        let bytes = bytes.min(text.len());
        (1..=bytes).rev().chain(bytes + 1..text.len()).find(is_cut).unwrap_or(text.len())
    }
}

/// A normaliser may make either spelling of the other.
fn folded((before, after): (char, char)) -> (char, char) {
    (before.to_ascii_lowercase(), if after == '，' { ',' } else { after })
}

/// Other scripts have marks that some patterns count as punctuation, so only a space ends their words.
fn ends_word(before: char, after: char) -> bool {
    let is_plain = before.is_ascii_alphanumeric() || matches!(before, 'ぁ'..='ゖ' | '一'..='龥' | '가'..='힣');
    match after {
        ' ' => before.is_alphanumeric(),
        '\'' => false,
        '0'..='9' => before.is_ascii_alphabetic(),
        '\n' | '，' | '。' | '、' => is_plain,
        _ => is_plain && after.is_ascii_punctuation(),
    }
}
