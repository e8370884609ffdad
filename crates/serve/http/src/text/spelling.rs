//! From tokens back to text, at a constant cost for each token.

use std::borrow::Cow;

/// The bytes that each token adds to a text.
pub struct Spellings {
    bytes: Vec<u8>,
    /// Token `i` is `bytes[bounds[i]..bounds[i + 1]]`.
    bounds: Vec<u32>,
    special: Vec<bool>,
    longest_bytes: usize,
    /// SentencePiece puts a space before a text, and takes it off again.
    pub strips_first_space: bool,
}

impl Spellings {
    pub fn new(strips_first_space: bool) -> Self {
        Self { bytes: Vec::new(), bounds: vec![0], special: Vec::new(), longest_bytes: 0, strips_first_space }
    }

    pub fn push(&mut self, bytes: &[u8], special: bool) {
        self.bytes.extend_from_slice(bytes);
        self.bounds.push(self.bytes.len() as u32);
        self.special.push(special);
        self.longest_bytes = self.longest_bytes.max(bytes.len());
    }

    /// Empty for the ids that pad a model's vocabulary past its tokenizer's.
    pub fn bytes(&self, token: u32) -> &[u8] {
        match self.bounds.get(token as usize..) {
            Some(&[start, end, ..]) => &self.bytes[start as usize..end as usize],
            _ => &[],
        }
    }

    /// The token on its own, with U+FFFD for any part of a character.
    pub fn text(&self, token: u32) -> Cow<'_, str> {
        String::from_utf8_lossy(self.bytes(token))
    }

    pub fn is_special(&self, token: u32) -> bool {
        self.special.get(token as usize) == Some(&true)
    }

    pub fn longest_bytes(&self) -> usize {
        self.longest_bytes
    }
}

/// Turns bytes into whole characters as they come. The pieces add up to the lossy decoding of all the bytes.
#[derive(Clone, Default)]
pub struct Utf8Stream {
    unfinished: Vec<u8>,
}

impl Utf8Stream {
    pub fn push(&mut self, bytes: &[u8], text: &mut String) {
        self.unfinished.extend_from_slice(bytes);
        let tail = self.unfinished.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_go_on = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let ready = self.unfinished.len() - if may_go_on { tail.len() } else { 0 };
        text.push_str(&String::from_utf8_lossy(&self.unfinished[..ready]));
        self.unfinished.drain(..ready);
    }

    pub fn finish(&mut self, text: &mut String) {
        text.push_str(&String::from_utf8_lossy(&std::mem::take(&mut self.unfinished)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_add_up_to_the_lossy_whole() {
        let alphabet = "a안é🙂".bytes().chain([0xff]).collect::<Vec<_>>();
        for seed in 0..2000 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let bytes: Vec<u8> = (0..rng.usize(..16)).map(|_| alphabet[rng.usize(..alphabet.len())]).collect();
            let (mut stream, mut text) = (Utf8Stream::default(), String::new());
            bytes.chunks(rng.usize(1..5)).for_each(|piece| stream.push(piece, &mut text));
            stream.finish(&mut text);
            assert_eq!(text, String::from_utf8_lossy(&bytes), "seed {seed}");
        }
    }
}
