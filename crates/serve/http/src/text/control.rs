//! Keeps control tokens that a user typed from acting as the template's own.
//!
//! A template may trim, join, escape or repeat a text, so where that text lands in the prompt is unknown. Before the
//! template runs, a mark goes wherever a control token would be made of it. The mark is all digits, which every
//! filter leaves alone. Afterwards a mark inside a control token becomes a gap, which the tokenizer closes only once
//! it has picked out the control tokens, and every other mark is taken out again.

use std::ops::Range;
use std::sync::LazyLock;

use aho_corasick::{AhoCorasick, AhoCorasickKind, Input, MatchKind};

pub const MARK_BYTES: usize = 16;
/// Unicode has assigned none of these.
const GAPS: Range<char> = '\u{40000}'..'\u{e0000}';
const GAP_TRIES: usize = 64;

/// Random, so that no text has it. Only its first digit is 9, so it cannot overlap itself.
static MARK: LazyLock<String> =
    LazyLock::new(|| std::iter::once('9').chain((1..MARK_BYTES).map(|_| fastrand::digit(9))).collect());

pub struct ControlTokens {
    finder: AhoCorasick,
    /// Their spellings, a line each.
    spellings: String,
    /// Texts that the templates take out of messages, such as `/no_think`.
    removed: Vec<String>,
    firsts: Vec<char>,
    lasts: Vec<char>,
    longest_bytes: usize,
}

impl ControlTokens {
    pub fn new(tokens: &[&str], templates: &[&str]) -> Self {
        let letters = |pick: fn(&str) -> Option<char>| {
            let mut letters = Vec::from_iter(tokens.iter().filter_map(|token| pick(token)));
            letters.sort_unstable();
            letters.dedup();
            letters
        };
        let mut builder = AhoCorasick::builder();
        builder.kind(Some(AhoCorasickKind::ContiguousNFA)).match_kind(MatchKind::LeftmostLongest);
        Self {
            finder: builder.build(tokens).expect("the tokenizer has built a finder of more tokens"),
            spellings: tokens.join("\n"),
            removed: templates.iter().flat_map(|source| source.split("replace(").skip(1).filter_map(removed)).collect(),
            firsts: letters(|token| token.chars().next()),
            lasts: letters(|token| token.chars().next_back()),
            longest_bytes: tokens.iter().map(|token| token.len()).max().unwrap_or(0),
        }
    }

    /// Where a text needs marks: in each control token, and where taking a part out could close up to one.
    pub fn places<'a>(&'a self, text: &'a str) -> impl Iterator<Item = usize> + 'a {
        let removed = self.removed.iter().flat_map(|part| text.match_indices(part.as_str()));
        // After a blank, a mark would keep the template from trimming that.
        let is_joint = |before: &str, part| before.ends_with(|it: char| !it.is_whitespace()) && !before.ends_with(part);
        let joints = removed.filter_map(move |(start, part)| is_joint(&text[..start], part).then_some(start));
        self.find(text).map(|token| text.ceil_char_boundary(token.start + 1)).chain(joints)
    }

    pub fn mark(&self, text: &mut String) {
        let mut places = Vec::from_iter(self.places(text));
        places.sort_unstable();
        insert(text, &places, &MARK);
    }

    /// Marks only this token, wherever the text spells it.
    pub fn mark_token(text: &mut String, token: &str) {
        let places = Vec::from_iter(text.match_indices(token).map(|(start, _)| text.ceil_char_boundary(start + 1)));
        insert(text, &places, &MARK);
    }

    /// Marks each end of the text that could form a control token with whatever the template puts beside it.
    pub fn mark_ends(&self, text: &mut String) {
        let (trimmed, end) = (text.trim(), text.trim_end().len());
        let is_fragment = |part: &str| (1..self.longest_bytes).contains(&part.len()) && self.spellings.contains(part);
        let head = trimmed.split_inclusive(&self.lasts[..]).next().unwrap_or_default();
        let tail = &trimmed[trimmed.rfind(&self.firsts[..]).unwrap_or(0)..];
        let ends = [(head, end - trimmed.len()), (tail, end)];
        let places = Vec::from_iter(ends.into_iter().filter_map(|(part, place)| is_fragment(part).then_some(place)));
        insert(text, &places, &MARK);
    }

    /// The prompt, and its gap. `None` for a text that has nearly every character that could be one.
    pub fn resolve(&self, marked: String) -> Option<(String, char)> {
        let (mut text, mut places) = (String::with_capacity(marked.len()), Vec::new());
        for part in marked.split(MARK.as_str()) {
            text.push_str(part);
            places.push(text.len());
        }
        let mut tokens = self.find(&text).peekable();
        places.retain(|&place| {
            while tokens.next_if(|token| token.end <= place).is_some() {}
            tokens.peek().is_some_and(|token| token.start < place)
        });
        drop(tokens);
        let gap = (0..GAP_TRIES).map(|_| fastrand::char(GAPS)).find(|&gap| !text.contains(gap))?;
        insert(&mut text, &places, gap.encode_utf8(&mut [0; 4]));
        Some((text, gap))
    }

    /// For a message that may quote marked text.
    pub fn unmark(text: &str) -> String {
        text.replace(MARK.as_str(), "")
    }

    /// The longest token at each place where one starts, so they may overlap.
    fn find<'a>(&'a self, text: &'a str) -> impl Iterator<Item = Range<usize>> + 'a {
        let from = move |start| self.finder.find(Input::new(text).range(start..)).map(|token| token.range());
        std::iter::successors(from(0), move |token| from(token.start + 1))
    }
}

/// The first argument of a template's `replace`, if the second is empty.
fn removed(arguments: &str) -> Option<String> {
    let (text, by) = arguments.split_once(')')?.0.rsplit_once(',')?;
    let text = text.trim().strip_prefix(['"', '\''])?.strip_suffix(['"', '\''])?;
    (matches!(by.trim(), "''" | "\"\"") && !text.is_empty()).then(|| text.to_owned())
}

/// `places` is sorted.
fn insert(text: &mut String, places: &[usize], filler: &str) {
    if places.is_empty() {
        return;
    }
    let (mut longer, mut start) = (String::with_capacity(text.len() + places.len() * filler.len()), 0);
    for &place in places {
        longer.extend([&text[start..place], filler]);
        start = place;
    }
    *text = longer + &text[start..];
}
