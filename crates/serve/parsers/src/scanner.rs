//! Markers in a stream of characters.

/// The longest run of whitespace that is taken to belong to the marker after it.
const SPACE_BYTES: usize = 64;

/// Holds back whatever may turn out to be a marker, or the whitespace before one.
#[derive(Clone, Default)]
pub struct Scanner {
    held: String,
}

/// Text that is no part of a marker, and the marker that has ended it. Both are empty while the scanner is in doubt.
pub type Scan = (String, Option<&'static str>);

impl Scanner {
    pub fn push(&mut self, c: char, markers: &[&'static str]) -> Scan {
        self.held.push(c);
        if let Some(&marker) = markers.iter().find(|marker| self.held.ends_with(**marker)) {
            let mut text = self.take();
            text.truncate(text.len() - marker.len());
            return (text, Some(marker));
        }
        let mut starts = self.held.char_indices().map(|(start, _)| start);
        let start = starts.find(|&start| markers.iter().any(|marker| marker.starts_with(&self.held[start..])));
        let before = &self.held[..start.unwrap_or(self.held.len())];
        let certain = before.trim_end().len().max(before.ceil_char_boundary(before.len().saturating_sub(SPACE_BYTES)));
        (self.held.drain(..certain).collect(), None)
    }

    pub fn take(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}
