//! Sampling on vocabulary shards, with no gather of logits. `docs/sampling.md` gives the method.
//!
//! `protocol` holds the rounds and merges, and reaches the logits only through the trait in `passes`. `host`
//! implements that trait for the CPU.

mod cut;
mod host;
mod math;
mod noise;
mod passes;
mod protocol;
pub mod reference;
mod sampler;
mod settings;
mod task;

/// What a back end needs to run the same protocol over logits that it keeps elsewhere.
pub mod shard {
    pub use crate::host::{Rules, Seen};
    pub use crate::math::Softmax;
    pub use crate::passes::{BINS, Goal, GumbelDraw, Measure, Passes, Query, RowQuery, Tally, Window};
    pub use crate::protocol::{Exchange, Protocol};
}

pub use sampler::{Sampler, heap_bytes, workspace_bytes};
pub use task::{Admission, Answer, MAX_TOP, SamplerShape, Task, Traffic, Workers};
