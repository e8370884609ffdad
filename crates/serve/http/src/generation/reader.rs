//! One choice's text, read as reasoning, content and calls.

use plimsoll_parsers::{Parser, Piece};

use super::{Cursor, Generation};
use crate::parse::Job;

pub struct Reader {
    parser: Parser,
    /// Calls given out so far.
    pub calls: usize,
    /// Tokens that have added to the reasoning's text.
    pub reasoning_tokens: usize,
}

impl Reader {
    pub fn new(job: &Job) -> Self {
        Self { parser: Parser::new(job.syntax.clone()), calls: 0, reasoning_tokens: 0 }
    }

    /// Takes the text of one token, and returns the pieces that the request wants to see.
    pub fn push(&mut self, text: &str, is_last: bool, job: &Job) -> Vec<Piece> {
        let mut pieces = self.parser.push(text, is_last);
        self.reasoning_tokens += usize::from(pieces.iter().any(|piece| matches!(piece, Piece::Reasoning(_))));
        pieces.retain(|piece| match piece {
            Piece::Reasoning(_) => job.format.reasoning,
            Piece::Content(_) => true,
            Piece::Call(_) => {
                let is_wanted = self.calls == 0 || job.format.parallel_calls;
                self.calls += usize::from(is_wanted);
                is_wanted
            }
        });
        pieces
    }
}

impl Generation {
    /// The pieces of a choice's steps so far, read again from its tokens, since no text is kept.
    pub fn replay(&self, choice: usize) -> impl Iterator<Item = Piece> {
        let (mut cursor, mut reader, reached) = (Cursor::default(), Reader::new(&self.job), self.cursor(choice));
        let step = move || {
            let text = if cursor.tokens < reached.tokens {
                cursor.push(self.output_token(choice, cursor.tokens).0, self.rules(choice))
            } else if cursor.end.is_none() && reached.end.is_some() {
                cursor.finish()
            } else {
                return None;
            };
            Some(reader.push(&text, cursor.end.is_some(), &self.job))
        };
        std::iter::from_fn(step).flatten()
    }
}
