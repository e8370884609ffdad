//! The step loop, and the ranks that run its steps.

mod backend;
mod batch;
mod beam;
mod footprint;
mod guided;
mod handle;
mod jobs;
mod rank;
mod step_loop;

pub use backend::{Backend, Batch, Fault, Outcome};
pub use footprint::bookkeeping_bytes;
pub use handle::{Handle, Options, start};
pub use rank::{Rank, follow};
