//! The step loop, and the ranks that run its steps.

mod batch;
mod beam;
mod footprint;
mod guided;
mod handle;
mod jobs;
mod message;
mod rank;
mod speculation;
mod status;
mod step_loop;

pub use footprint::bookkeeping_bytes;
pub use handle::{EngineOptions, Handle, start};
pub use rank::{Rank, follow};
pub use speculation::DraftOptions;
