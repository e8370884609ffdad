//! Several models, a row each.

use std::fmt::{self, Display, Formatter};

use plimsoll_planner::Bytes;

use super::Planned;
use crate::failure::Failure;

pub struct Table<'a>(pub Vec<(&'a str, Result<Planned, Failure>)>);

impl Display for Table<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let names: Vec<String> = self.0.iter().map(|(name, _)| name.escape_debug().to_string()).collect();
        let width = names.iter().map(|name| name.chars().count()).fold("model".len(), usize::max);
        writeln!(f, "{:width$}  fits              weights    context  KV tokens", "model")?;
        let mut caveats: Vec<&str> = self.0.iter().filter_map(|(_, outcome)| outcome.as_ref().ok()?.caveat).collect();
        caveats.sort_unstable();
        caveats.dedup();
        for (name, (_, outcome)) in names.iter().zip(&self.0) {
            let row =
                outcome.as_ref().map_or_else(|failure| format!("error: {}", failure.message()), |it| row(it, &caveats));
            writeln!(f, "{name:width$}  {}", row.trim_end())?;
        }
        caveats.iter().zip(1..).try_for_each(|(caveat, number)| writeln!(f, "[{number}] {caveat}"))
    }
}

fn row(Planned { ledger, caveat, .. }: &Planned, caveats: &[&str]) -> String {
    let fits = format!("{}{}", if ledger.fits { "yes" } else { "no" }, if ledger.close { ", close" } else { "" });
    let mark = caveats.iter().position(|&other| Some(other) == *caveat).map(|index| format!("[{}]", index + 1));
    let count = |count: u64| if ledger.fits && ledger.kv_tokens > 0 { count.to_string() } else { "-".into() };
    let (context, tokens) = (count(ledger.max_model_len as u64), count(ledger.kv_tokens));
    let remarks = [
        (!ledger.fits).then(|| format!("{} short", Bytes(ledger.shortfall))),
        ledger.fixes.first().map(|fix| format!("try {}", super::shell_words(&fix.flags))),
    ];
    let remarks = remarks.into_iter().flatten().collect::<Vec<_>>().join("; ");
    let (weights, mark) = (Bytes(ledger.ranks[0].lines[0].bytes), mark.unwrap_or_default());
    format!("{fits:<11}{mark:<3}{weights:>11}{context:>11}{tokens:>11}  {remarks}")
}
