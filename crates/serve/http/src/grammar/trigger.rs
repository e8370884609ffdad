//! Waiting for the text after which a grammar applies.

use std::sync::Arc;

#[derive(Clone)]
pub struct Trigger {
    text: Arc<[u8]>,
    /// The longest start of `text` that the output ends with.
    matched: usize,
}

impl Trigger {
    pub fn new(text: String) -> Self {
        Self { text: text.into_bytes().into(), matched: 0 }
    }

    pub fn text(&self) -> &[u8] {
        &self.text
    }

    pub fn is_under_way(&self) -> bool {
        self.matched > 0
    }

    /// Reads a token. If it completes the text, returns what it has after that.
    pub fn push<'a>(&mut self, token: &'a [u8]) -> Option<&'a [u8]> {
        let rest;
        (self.matched, rest) = self.after(token);
        rest
    }

    /// Whether a token would complete the text and go on, into what the grammar should govern.
    pub fn is_overshot_by(&self, token: &[u8]) -> bool {
        self.after(token).1.is_some_and(|rest| !rest.is_empty())
    }

    fn after<'a>(&self, token: &'a [u8]) -> (usize, Option<&'a [u8]>) {
        let mut matched = self.matched;
        for (index, byte) in token.iter().enumerate() {
            let goes_on =
                |&length: &usize| self.text[length] == *byte && self.text[..matched].ends_with(&self.text[..length]);
            matched = (0..=matched).rev().find(goes_on).map_or(0, |length| length + 1);
            if matched == self.text.len() {
                return (0, Some(&token[index + 1..]));
            }
        }
        (matched, None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_split_into_tokens_fires_where_a_search_of_the_whole_text_does() {
        for seed in 0..2000 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut word = |letters| (0..letters).map(|_| rng.char('a'..='b')).collect::<String>();
            let (text, output) = (word(4), word(20));
            let (mut trigger, mut read) = (Trigger::new(text.clone()), 0);
            let end = output.as_bytes().chunks(rng.usize(1..7)).find_map(|token| {
                read += token.len();
                trigger.push(token).map(|rest| read - rest.len())
            });
            assert_eq!(end, output.find(&text).map(|start| start + text.len()), "seed {seed}");
        }
    }
}
