//! Why a vLLM run failed, from its log.
//!
//! `input` turns bytes into vLLM's own messages, whatever they were saved in. `signs` and `stack` know what those
//! messages and tracebacks mean, and `run` keeps the little of them that matters. The cause then follows from the phase
//! that failed and from the figures, and `check` tries the fixes on the forecast.

mod cause;
mod check;
mod diagnosis;
mod figures;
mod fixes;
mod history;
mod input;
mod ledger;
mod oom;
mod pattern;
mod run;
mod settings;
mod signs;
mod stack;
mod verdict;

pub use cause::DiagnosedCause;
pub use check::UserHints;
pub use diagnosis::{Diagnosis, diagnose};
pub use figures::{Figure, Figures};
pub use fixes::Remedy;
pub use ledger::LoggedLedger;
pub use settings::LoggedSettings;
