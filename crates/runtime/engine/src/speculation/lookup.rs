//! N-gram drafts: where a sequence's last tokens stood before, what followed them then is likely to follow again.

use std::cmp::Reverse;
use std::ops::RangeInclusive;

use super::chance::Chance;

/// By the length of a match, from none up, the first guess at the chance that its next token is right. The first is for
/// going on after a word that was replaced.
const FIRST_CHANCES: [f32; 9] = [0.4, 0.15, 0.3, 0.45, 0.6, 0.7, 0.75, 0.8, 0.88];
/// A match of this length is taken for a copy, whose place is kept for some tokens after it breaks.
const COPY_TOKENS: usize = 4;
const KEPT_TOKENS: usize = 2;

/// A sequence's tokens, in pieces.
#[derive(Clone, Copy)]
pub(super) struct TokenPieces<'a>(pub [&'a [u32]; 3]);

/// One sequence's. It scores every guess against what comes, whether or not a step verifies it.
#[derive(Clone)]
pub(super) struct NgramLookup {
    chances: [Chance; FIRST_CHANCES.len()],
    guess: Option<NgramMatch>,
    /// Of the last copy: how far back its source is, and where it broke.
    copy: Option<(usize, usize)>,
}

/// The `length` tokens before `end` are the same as those that stand `distance` earlier.
#[derive(Clone, Copy)]
struct NgramMatch {
    end: usize,
    distance: usize,
    length: usize,
    /// It goes on with a copy that has just broken.
    resumes: bool,
}

impl Default for NgramLookup {
    fn default() -> Self {
        Self { chances: FIRST_CHANCES.map(Chance::new), guess: None, copy: None }
    }
}

impl NgramLookup {
    /// Looks for a match of one of these lengths, and gives the chances of the first `most` tokens that follow it.
    pub fn search(&mut self, tokens: TokenPieces, lengths: &RangeInclusive<usize>, most: usize) -> Vec<f32> {
        self.score(tokens);
        let end = tokens.len();
        let resumed = self.copy.filter(|&(_, broke)| end <= broke + KEPT_TOKENS && *lengths.start() == 1);
        let resumed = resumed.map(|(distance, _)| NgramMatch { end, distance, length: 0, resumes: true });
        let longest = self.longest(tokens, *lengths.end()).filter(|found| lengths.contains(&found.length));
        let chance = |found: NgramMatch, index| self.chances[found.class(index)].value();
        let best = longest.into_iter().chain(resumed).max_by(|&a, &b| chance(a, 0).total_cmp(&chance(b, 0)));
        let chances = best.map_or_else(Vec::new, |found| (0..most).map(|index| chance(found, index)).collect());
        self.guess = best;
        chances
    }

    /// The first tokens of what the last search found. A match that runs into its own end repeats.
    pub fn draft(&self, tokens: TokenPieces, length: usize) -> impl Iterator<Item = u32> {
        let found = self.guess.into_iter();
        found.flat_map(move |NgramMatch { end, distance, .. }| {
            (0..length).map(move |at| tokens.at(end - distance + at % distance))
        })
    }

    fn score(&mut self, tokens: TokenPieces) {
        let Some(guess) = self.guess.take() else { return };
        for position in guess.end..tokens.len() {
            let (class, is_right) =
                (guess.class(position - guess.end), tokens.at(position) == tokens.at(position - guess.distance));
            self.chances[class].observe(is_right);
            if class >= COPY_TOKENS {
                self.copy = Some((guess.distance, if is_right { 0 } else { position }));
            }
            if !is_right {
                return;
            }
        }
    }

    /// Among equals, the nearest to the last copy's place, or else the latest.
    fn longest(&self, tokens: TokenPieces, most: usize) -> Option<NgramMatch> {
        let (end, near) = (tokens.len(), self.copy.map_or(0, |(distance, _)| distance));
        let found = |distance: usize| {
            let is_same = |back: &usize| tokens.at(end - back) == tokens.at(end - back - distance);
            NgramMatch {
                end,
                distance,
                length: (1..=most.min(end - distance)).take_while(is_same).count(),
                resumes: false,
            }
        };
        if let Some(going_on) = (near > 0).then(|| found(near)).filter(|it| it.length == most) {
            return Some(going_on);
        }
        let (last, mut best) = (tokens.at(end - 1), None::<NgramMatch>);
        let rank = |it: NgramMatch| (it.length, Reverse(it.distance.abs_diff(near)));
        let backwards = tokens.0.into_iter().rev().flat_map(|piece| piece.iter().rev());
        for (distance, _) in backwards.enumerate().skip(1).filter(|&(_, &token)| token == last) {
            let next = found(distance);
            best = best.filter(|&best| rank(best) >= rank(next)).or(Some(next));
            if next.length == most && distance >= near {
                break;
            }
        }
        best
    }
}

impl NgramMatch {
    /// Which chance applies to the token at `index` of its draft.
    fn class(self, index: usize) -> usize {
        let length = if self.resumes && index > 0 { COPY_TOKENS } else { self.length };
        (length + index).min(FIRST_CHANCES.len() - 1)
    }
}

impl TokenPieces<'_> {
    fn len(self) -> usize {
        self.0.iter().map(|piece| piece.len()).sum()
    }

    fn at(self, position: usize) -> u32 {
        let [first, second, third] = self.0;
        let later = |position: usize| second.get(position).unwrap_or_else(|| &third[position - second.len()]);
        *first.get(position).unwrap_or_else(|| later(position - first.len()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn draft(lookup: &mut NgramLookup, text: &str, lengths: RangeInclusive<usize>) -> String {
        let all = Vec::from_iter(text.bytes().map(u32::from));
        let (prompt, rest) = all.split_at(all.len() / 2);
        let tokens = TokenPieces([prompt, &rest[..rest.len() - 1], &rest[rest.len() - 1..]]);
        let count = lookup.search(tokens, &lengths, 5).len();
        lookup.draft(tokens, count).map(|token| char::from(token as u8)).collect()
    }

    #[test]
    fn it_continues_the_longest_match_within_the_limits() {
        for (text, lengths, expected) in [
            ("abc123 xbc456 abc", 1..=8, "123 x"),
            ("abc123 xbc456 abc", 1..=2, "456 a"),
            ("abc123 xbc456 abc", 4..=8, ""),
            ("xyzababa", 1..=8, "babab"),
            ("abcd", 1..=8, ""),
            ("a", 1..=8, ""),
        ] {
            assert_eq!(draft(&mut NgramLookup::default(), text, lengths), expected, "{text}");
        }
    }

    #[test]
    fn a_copy_goes_on_after_a_word_that_was_replaced() {
        let mut lookup = NgramLookup::default();
        assert_eq!(draft(&mut lookup, "abcdefghijklm abcde", 1..=8), "fghij");
        assert_eq!(draft(&mut lookup, "abcdefghijklm abcdefX", 1..=8), "hijkl");
    }

    #[test]
    fn chances_follow_the_sequences_own_record() {
        let chance_after = |next: &mut dyn FnMut(usize) -> u32| {
            let (mut lookup, mut all, mut chances) = (NgramLookup::default(), vec![0], Vec::new());
            for position in 1..300 {
                all.push(next(position));
                chances = lookup.search(TokenPieces([&all, &[], &[]]), &(1..=1), 1);
            }
            chances[0]
        };
        let mut rng = fastrand::Rng::with_seed(1);
        assert!(chance_after(&mut |position| position as u32 % 20) > 0.95);
        assert!(chance_after(&mut |_| rng.u32(..30)) < 0.12);
    }
}
