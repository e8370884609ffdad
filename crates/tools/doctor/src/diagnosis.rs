//! The answer.

use std::io::{self, Read};

use serde::Serialize;

use crate::cause::DiagnosedCause;
use crate::figures::{Figure, Figures};
use crate::fixes::{Adviser, Remedy};
use crate::history::History;
use crate::input;
use crate::ledger::LoggedLedger;
use crate::run::LoggedRun;
use crate::settings::LoggedSettings;
use crate::verdict::{self, Finding};

/// The figures that are flags too.
pub(crate) const FLAG_FIGURES: [(Figure, &str); 4] = [
    (Figure::GpuMemoryUtilization, "gpu-memory-utilization"),
    (Figure::MaxModelLen, "max-model-len"),
    (Figure::MaxNumSeqs, "max-num-seqs"),
    (Figure::MaxNumBatchedTokens, "max-num-batched-tokens"),
];

/// No text in it holds a control character.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Diagnosis {
    pub cause: DiagnosedCause,
    pub summary: &'static str,
    pub vllm_version: Option<String>,
    pub model: Option<String>,
    pub figures: Figures,
    /// The lines that decide the cause, without their prefixes.
    pub evidence: Vec<String>,
    pub ledger: Option<LoggedLedger>,
    pub fixes: Vec<Remedy>,
    pub notes: Vec<String>,
    #[serde(skip)]
    pub settings: LoggedSettings,
    /// Whether the run failed with its KV cache in memory.
    #[serde(skip)]
    pub(crate) has_cache: bool,
}

/// Reads `log` to its end, in constant memory. No fix is checked yet.
pub fn diagnose(log: impl Read) -> io::Result<Diagnosis> {
    let mut history = History::default();
    input::read(log, |record| history.read(record))?;
    let (run, other_runs) = history.finish();
    let Finding { cause, evidence, note } = Finding::of(&run);
    let figures = figures(&run);
    let has_cache = run.oom.as_ref().is_none_or(verdict::follows_cache);
    Ok(Diagnosis {
        cause,
        summary: cause.summary(),
        vllm_version: run.settings.version.clone(),
        model: run.settings.model.clone(),
        evidence,
        ledger: LoggedLedger::of(&figures, has_cache && cause != DiagnosedCause::KvAllocationOom),
        fixes: Adviser { figures: &figures, settings: &run.settings, has_cache }.fixes(cause),
        notes: note.into_iter().chain(other_runs).map(String::from).collect(),
        figures,
        settings: run.settings,
        has_cache,
    })
}

/// What vLLM says it resolved overrides what it was given.
fn figures(run: &LoggedRun) -> Figures {
    let mut figures = Figures::default();
    for (figure, name) in FLAG_FIGURES {
        run.settings.number(name).into_iter().for_each(|value| figures.set(figure, value));
    }
    figures.extend(&run.figures);
    run.oom.iter().for_each(|oom| figures.extend(&oom.figures));
    figures
}
