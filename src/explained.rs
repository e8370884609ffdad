//! `plan --explain` as text.

use std::fmt::{self, Display, Formatter};

use plimsoll_planner::{Bytes, ExplainedBuffer, Explanation, RankLedger};

const REFUSALS_SHOWN: usize = 8;

pub struct Explained<'a> {
    pub explanation: &'a Explanation,
    pub rank: &'a RankLedger,
}

impl Display for Explained<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let Explanation { peak_at, alive_at_peak, reused, refused } = self.explanation;
        writeln!(f, "\nAlive at the peak, in {peak_at}: {}", Bytes(self.rank.activations_lower_bound))?;
        table(f, alive_at_peak)?;
        writeln!(f, "\nOutputs that need no buffer of their own: {} over a step", Bytes(self.rank.reused_bytes))?;
        table(f, reused)?;
        writeln!(f, "\nThe largest reuses that were refused")?;
        table(f, &refused[..refused.len().min(REFUSALS_SHOWN)])
    }
}

fn table(f: &mut Formatter, entries: &[ExplainedBuffer]) -> fmt::Result {
    if entries.is_empty() {
        return writeln!(f, "  none");
    }
    entries.iter().try_for_each(|ExplainedBuffer { name, bytes, count, why }| {
        let times = if *count > 1 { format!("× {count}") } else { String::new() };
        writeln!(f, "  {:>10} {times:<6}{name}: {why}", Bytes(*bytes))
    })
}
