//! `plan --html`: one page that needs no other file and runs no script.

use std::fmt::{self, Display, Formatter};
use std::path::Path;

use plimsoll_planner::Bytes;

use super::bars::Bar;
use super::charts::{self, Escaped};
use super::{Planned, shell_words, verdict};
use crate::failure::Failure;

/// Enough for a layer or two.
const OPERATORS_AROUND_PEAK: usize = 12;
/// The first and the last words of every page, by which we know our own.
const START: &str = "<!doctype html><html lang=en><meta charset=utf-8><title>";
const END: &str = "<p>Point at any part of a chart for its size.</p></html>";
const PAGE_BYTES_MAX: u64 = 64 << 20;

pub struct Page<'a>(pub &'a Planned);

/// Refuses a file whose content would be lost: `--html` is easily taken for a switch, with a config after it.
pub fn require_replaceable(path: &Path) -> Result<(), Failure> {
    let has_content = path.metadata().is_ok_and(|found| found.is_file() && found.len() > 0);
    let is_page = |text: String| text.starts_with(START) && text.trim_end().ends_with(END);
    if has_content && !plimsoll_hub::read_text(path, PAGE_BYTES_MAX).is_ok_and(is_page) {
        return Err(Failure::BadInput(format!(
            "--html would replace {path:?}, which is not a page that `plan` wrote; give --html a new file's name"
        )));
    }
    Ok(())
}

impl Display for Page<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let Planned { model, heading, ledger, caveat, curves, .. } = self.0;
        writeln!(f, "{START}{}</title>", Escaped(model))?;
        writeln!(f, "<meta name=viewport content='width=device-width'><style>{}</style>", include_str!("page.css"))?;
        let caveat = caveat.unwrap_or_default();
        let (context, tokens) = (ledger.max_model_len, ledger.kv_tokens);
        writeln!(f, "<h1>{}</h1>", Escaped(heading))?;
        writeln!(
            f,
            "<p>{} The context is {context} tokens, and the cache holds {tokens}.<br>{caveat}</p>",
            verdict(ledger)
        )?;
        self.ranks(f)?;
        for fix in &ledger.fixes {
            writeln!(f, "<p><code>{}</code>: {}</p>", Escaped(&shell_words(&fix.flags)), Escaped(&fix.why))?;
        }
        self.arena(f)?;
        if curves.iter().any(|curve| !curve.points.is_empty()) {
            writeln!(f, "<h2>The longest context for each count of users</h2>")?;
            charts::curves(f, curves)?;
            let names = curves.iter().enumerate().map(|(index, curve)| {
                let lack = if curve.points.is_empty() { ": no context fits" } else { "" };
                (format!("curve{index}"), format!("{}{lack}", curve.engine))
            });
            key(f, names)?;
        }
        writeln!(f, "<h2>Notes</h2>")?;
        ledger.notes.iter().try_for_each(|note| writeln!(f, "<p>{}</p>", Escaped(note)))?;
        writeln!(f, "{END}")
    }
}

impl Page<'_> {
    fn ranks(&self, f: &mut Formatter) -> fmt::Result {
        let bars = &self.0.bars;
        writeln!(f, "<h2>Memory, against the limit</h2>")?;
        charts::bars(f, bars, 0)?;
        // Where the weights take most of the width, the lines that decide the verdict are too thin to see.
        let weights = bars.iter().map(|bar| bar.parts.first().map_or(0, |part| part.1).min(bar.limit)).min();
        if let Some(start) = weights.filter(|&bytes| (0.6..1.0).contains(&(bytes as f64 / Bar::scale(bars)))) {
            writeln!(f, "<h2>The same, past the first {}</h2>", Bytes(start))?;
            charts::bars(f, bars, start)?;
        }
        key(f, Bar::names(bars).into_iter().map(|name| (name.into(), name.into())))
    }

    fn arena(&self, f: &mut Formatter) -> fmt::Result {
        let Some(plan) = &self.0.plan else { return Ok(()) };
        let (arena, count) = (&plan.activations, plan.graph.nodes.len());
        let (bytes, bound) = (Bytes(arena.bytes), Bytes(arena.lower_bound));
        writeln!(f, "<h2>The arena over a step's {count} operators</h2>")?;
        writeln!(f, "<p>It takes {bytes}, and {bound} are alive at the peak.</p>")?;
        charts::arena(f, plan, 0..count)?;
        writeln!(f, "<p>Around the peak:</p>")?;
        let first = arena.peak_node.saturating_sub(OPERATORS_AROUND_PEAK);
        charts::arena(f, plan, first..count.min(first + 2 * OPERATORS_AROUND_PEAK))?;
        key(f, ["output", "scratch"].into_iter().map(|name| (name.into(), name.into())))
    }
}

/// From each entry's class and name.
fn key(f: &mut Formatter, mut entries: impl Iterator<Item = (String, String)>) -> fmt::Result {
    write!(f, "<p class=key>")?;
    entries.try_for_each(|(class, name)| write!(f, "<span><i class={class}></i>{}</span>", Escaped(&name)))?;
    writeln!(f, "</p>")
}
