//! One choice's tokens, read as text up to where the choice ends.

use plimsoll_parsers::Syntax;
use plimsoll_request::Request;

use crate::parse::Stops;
use crate::text::{Spellings, Utf8Stream};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Length,
    Token(u32),
    /// The stop string with this index.
    String(usize),
}

/// All that decides a choice's text, besides its tokens.
#[derive(Clone, Copy)]
pub struct Rules<'a> {
    pub request: &'a Request,
    pub stops: &'a Stops,
    pub spellings: &'a Spellings,
    pub syntax: &'a Syntax,
}

#[derive(Default)]
pub struct Cursor {
    /// Tokens read so far.
    pub tokens: usize,
    pub end: Option<End>,
    utf8: Utf8Stream,
    /// Text that may yet turn out to start a stop string.
    held: String,
}

impl Cursor {
    /// Reads the next token, and returns the text that has become certain.
    pub fn push(&mut self, token: u32, rules: Rules) -> String {
        let Rules { request, stops, spellings, syntax } = rules;
        self.tokens += 1;
        let is_stop = request.sampling.stop_tokens.contains(&token);
        let is_special = spellings.is_special(token) && !syntax.is_marker(spellings.bytes(token));
        let hidden = (is_stop && !stops.include) || (stops.skip_special_tokens && is_special);
        let mut text = std::mem::take(&mut self.held);
        let seen = text.len();
        if !hidden {
            self.utf8.push(spellings.bytes(token), &mut text);
        }
        if self.tokens > request.sampling.min_tokens as usize
            && let Some((end, start, index)) = first_stop(&text, seen, &stops.strings)
        {
            self.end = Some(End::String(index));
            text.truncate(if stops.include { end } else { start });
        } else if is_stop || self.tokens == request.max_tokens as usize {
            self.end = Some(if is_stop { End::Token(token) } else { End::Length });
            self.utf8.finish(&mut text);
        } else {
            self.held = text.split_off(certain_bytes(&text, &stops.strings));
        }
        text
    }

    /// Ends a choice that the engine has finished short of `max_tokens`, and returns the rest of its text.
    pub fn finish(&mut self) -> String {
        self.end.get_or_insert(End::Length);
        self.utf8.finish(&mut self.held);
        std::mem::take(&mut self.held)
    }
}

/// The end, start and index of the stop string that is completed first after `seen` bytes.
fn first_stop(text: &str, seen: usize, stops: &[String]) -> Option<(usize, usize, usize)> {
    let find = |(index, stop): (usize, &String)| {
        let from = text.ceil_char_boundary((seen + 1).saturating_sub(stop.len()));
        let start = from + text[from..].find(stop.as_str())?;
        Some((start + stop.len(), start, index))
    };
    stops.iter().enumerate().filter_map(find).min()
}

/// Where the longest end of `text` begins that a stop string starts with.
fn certain_bytes(text: &str, stops: &[String]) -> usize {
    let mut starts = text.char_indices().map(|(start, _)| start);
    starts.find(|&start| stops.iter().any(|stop| stop.starts_with(&text[start..]))).unwrap_or(text.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The text and the end that a search of the whole output gives.
    fn expected(whole: &str, stops: &Stops) -> (String, End) {
        let found = stops
            .strings
            .iter()
            .enumerate()
            .filter_map(|(index, stop)| whole.find(stop.as_str()).map(|start| (start + stop.len(), start, index)));
        match found.min() {
            Some((end, start, index)) => (whole[..if stops.include { end } else { start }].into(), End::String(index)),
            None => (whole.into(), End::Length),
        }
    }

    #[test]
    fn any_split_into_tokens_stops_where_a_search_of_the_whole_text_does() {
        for seed in 0..3000 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut word = |letters| (0..letters).map(|_| ['a', 'b', '안'][rng.usize(..3)]).collect::<String>();
            let (whole, strings) = (word(24), vec![word(3), word(5)]);
            let stops = Stops { strings, include: rng.bool(), skip_special_tokens: true };
            let mut spellings = Spellings::new(false);
            let pieces = whole.as_bytes().chunks(rng.usize(1..7));
            let max_tokens = pieces.map(|piece| spellings.push(piece, false)).count() as u32;
            let request = Request {
                prompt: [0].into(),
                max_tokens,
                choices: 1,
                sampling: Default::default(),
                logprobs: None,
                prompt_logprobs: None,
                beams: None,
                grammar: None,
                cache_salt: 0,
            };
            let rules = Rules { request: &request, stops: &stops, spellings: &spellings, syntax: &Syntax::default() };
            let (mut cursor, mut text) = (Cursor::default(), String::new());
            while cursor.end.is_none() {
                text += &cursor.push(cursor.tokens as u32, rules);
            }
            assert_eq!((text, cursor.end.unwrap()), expected(&whole, &stops), "seed {seed}");
        }
    }
}
