//! Our own plan for a card, as JSON and as text, with vLLM's ledger beside it.

use std::fmt::{self, Display, Formatter};

use plimsoll_planner::{Bytes, Cause, Known, Ledger, Range};
use plimsoll_vllm_forecast::Forecast;
use serde::Serialize;

use super::bars::{Bar, Bars};
use super::capacity::Capacity;
use super::{verdict, vllm_text};
use crate::report::{beside_cards, reason};

/// The JSON document.
#[derive(Serialize)]
pub struct GpuAnswer {
    #[serde(flatten)]
    pub ledger: Ledger,
    pub cause: Option<Cause>,
    pub gpu: String,
    pub gpu_supported: bool,
    /// For each rank, the range of each of its lines.
    pub ranges: Vec<Vec<Range>>,
    pub capacity: Capacity,
    /// The user's line, with the first fix.
    pub command: Option<String>,
    /// With the same flags and context, where vLLM would take them.
    pub vllm: Option<Forecast>,
}

pub struct GpuText<'a> {
    pub heading: &'a str,
    pub answer: &'a GpuAnswer,
    pub bars: &'a [Bar],
}

impl Display for GpuText<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let GpuAnswer { ledger, capacity, command, .. } = self.answer;
        writeln!(f, "{}\n", self.heading)?;
        self.ledgers(f)?;
        writeln!(f, "\n{}", Bars(self.bars))?;
        self.verdicts(f)?;
        writeln!(f, "{capacity}")?;
        writeln!(f, "{}", beside_cards(ledger))?;
        ledger.notes.iter().try_for_each(|note| writeln!(f, "{note}"))?;
        command.iter().try_for_each(|command| writeln!(f, "\nThe plan with the first fix:\n  {command}"))
    }
}

impl GpuText<'_> {
    fn ledgers(&self, f: &mut Formatter) -> fmt::Result {
        let GpuAnswer { ledger, ranges, vllm, .. } = self.answer;
        let mut row = |name: &str, ours: &str, theirs: Option<String>, remark: &str| {
            let theirs = theirs.map(|text| format!("{text:>14}")).unwrap_or_default();
            writeln!(f, "{}", format!("  {name:<14}{ours:>11}{theirs}   {remark}").trim_end())
        };
        let release = vllm.as_ref().map(|it| format!("vLLM {}", it.vllm_version));
        let remark = if vllm.is_some() { "how Plimsoll's is known; all of vLLM's are estimated" } else { "" };
        row(if ledger.ranks.len() > 1 { "each card" } else { "" }, "Plimsoll", release, remark)?;
        for (line, range) in ledger.ranks[0].lines.iter().zip(&ranges[0]) {
            let theirs = vllm.as_ref().map(|it| {
                let same = it.ledger.ranks[it.tightest_rank].lines.iter().find(|other| other.name == line.name);
                same.map_or("-".into(), |same| Bytes(same.bytes).to_string())
            });
            let known = match line.known {
                Known::Estimated => format!("estimated, {} to {}", Bytes(range.low), Bytes(range.high)),
                Known::Exact => "exact".into(),
                Known::Measured => "measured".into(),
            };
            row(line.name.as_str(), &Bytes(line.bytes).to_string(), theirs, &known)?;
        }
        let mut both = |name: &str, figure: fn(&Ledger) -> String, remark: String| {
            row(name, &figure(ledger), vllm.as_ref().map(|it| figure(&it.ledger)), &remark)
        };
        both("total", |it| Bytes(it.total).to_string(), format!("of {}", Bytes(ledger.memory_limit)))?;
        let holds = format!("{} times a context of {}", ledger.max_concurrency, ledger.max_model_len);
        both("KV tokens", |it| it.kv_tokens.to_string(), holds)?;
        let step = |it: &Ledger| format!("{}/{}", it.max_num_batched_tokens, it.max_num_seqs);
        both("step", step, format!("tokens/sequences; {} of logits", Bytes(ledger.ranks[0].logits_bytes)))
    }

    fn verdicts(&self, f: &mut Formatter) -> fmt::Result {
        let GpuAnswer { ledger, cause, vllm, gpu_supported, .. } = self.answer;
        let support = if *gpu_supported { "" } else { " But this card is not supported." };
        let why = |reason: String, ledger: &Ledger| format!("{reason}. It is {} short.", Bytes(ledger.shortfall));
        let ours = cause.map(|cause| format!(" The cause: {}", why(reason(cause, ledger), ledger))).unwrap_or_default();
        writeln!(f, "Plimsoll: {}{ours}{support}", verdict(ledger))?;
        if let Some(theirs) = vllm {
            let failure =
                theirs.phase.zip(theirs.cause.map(|it| why(vllm_text::reason(it, &theirs.ledger), &theirs.ledger)));
            let failure = failure.map(|(phase, why)| format!(" It fails {}: {why}", vllm_text::during(phase)));
            writeln!(f, "vLLM, with the same flags: {}{}", verdict(&theirs.ledger), failure.unwrap_or_default())?;
        }
        match ledger.fixes.len() {
            _ if ledger.fits => Ok(()),
            0 => writeln!(f, "No flag makes it fit on cards like this. Choose a smaller model, or a larger card."),
            _ => writeln!(f, "\nAdd one of these, the least harmful first:"),
        }?;
        ledger.fixes.iter().try_for_each(|fix| writeln!(f, "  {}\n      {}", super::shell_words(&fix.flags), fix.why))
    }
}
