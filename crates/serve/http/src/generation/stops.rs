//! Stop strings in a text that comes in parts.

use plimsoll_parsers::Syntax;

use crate::parse::Stops;

/// Some of a job's stop strings.
pub struct StopSet {
    indices: Vec<usize>,
}

/// Holds back text that may yet turn out to start a stop string.
#[derive(Clone, Default)]
pub struct StopScanner {
    held: String,
}

impl StopSet {
    /// Those for the text as the model wrote it, and those for the content, which never end a thought or a call. The
    /// first are the strings with a marker in them, such as `</think>`, which the content could not have.
    pub fn split(stops: &Stops, syntax: &Syntax) -> [Self; 2] {
        let has_marker = |index: &usize| syntax.markers().any(|marker| stops.strings[*index].contains(marker));
        let (raw, content) = (0..stops.strings.len()).partition(has_marker);
        [Self { indices: raw }, Self { indices: content }]
    }

    pub fn longest_bytes(&self, stops: &Stops) -> usize {
        self.strings(stops).map(|(_, stop)| stop.len()).max().unwrap_or(0)
    }

    fn strings<'a>(&self, stops: &'a Stops) -> impl Iterator<Item = (usize, &'a str)> {
        self.indices.iter().map(|&index| (index, stops.strings[index].as_str()))
    }
}

impl StopScanner {
    /// Returns the text that has become certain, and the index of the stop string that it completes first, if it
    /// `may_stop`.
    pub fn push(&mut self, more: &str, set: &StopSet, stops: &Stops, may_stop: bool) -> (String, Option<usize>) {
        let seen = self.held.len();
        let mut text = self.take() + more;
        let find = |(index, stop): (usize, &str)| {
            let from = text.ceil_char_boundary((seen + 1).saturating_sub(stop.len()));
            // A search first studies the stop string, which is too much to do at every token.
            let start = from + Some(&text[from..]).filter(|rest| rest.len() >= stop.len())?.find(stop)?;
            Some((start + stop.len(), start, index))
        };
        if let Some((end, start, index)) = set.strings(stops).filter_map(find).min().filter(|_| may_stop) {
            text.truncate(if stops.include { end } else { start });
            return (text, Some(index));
        }
        let mut starts = text.char_indices().map(|(start, _)| start);
        if let Some(start) = starts.find(|&start| set.strings(stops).any(|(_, it)| it.starts_with(&text[start..]))) {
            self.held = text.split_off(start);
        }
        (text, None)
    }

    pub fn take(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The text and the stop that a search of the whole output gives.
    fn expected(whole: &str, stops: &Stops) -> (String, Option<usize>) {
        let found = stops
            .strings
            .iter()
            .enumerate()
            .filter_map(|(index, stop)| whole.find(stop.as_str()).map(|start| (start + stop.len(), start, index)));
        match found.min() {
            Some((end, start, index)) => (whole[..if stops.include { end } else { start }].into(), Some(index)),
            None => (whole.into(), None),
        }
    }

    #[test]
    fn any_split_stops_where_a_search_of_the_whole_text_does() {
        for seed in 0..3000 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut word = |letters| (0..letters).map(|_| ['a', 'b', '안'][rng.usize(..3)]).collect::<String>();
            let (whole, strings) = (word(24), vec![word(3), word(5)]);
            let stops = Stops { strings, include: rng.bool(), skip_special_tokens: true };
            let [_, set] = StopSet::split(&stops, &Syntax::default());
            let (mut scanner, mut text, mut stop, mut rest) = (StopScanner::default(), String::new(), None, &*whole);
            while stop.is_none() && !rest.is_empty() {
                let (part, certain);
                (part, rest) = rest.split_at(rest.ceil_char_boundary(rng.usize(1..7)));
                (certain, stop) = scanner.push(part, &set, &stops, true);
                text += &certain;
            }
            assert_eq!((text + &scanner.take(), stop), expected(&whole, &stops), "seed {seed}");
        }
    }
}
