//! Sampling on vocabulary shards, with no gather of logits. `docs/sampling.md` gives the method.
//!
//! `protocol` holds the rounds and merges, and reaches the logits only through the queries in `passes`. `host`
//! answers those on the CPU.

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

/// What a back end needs to draw the same tokens from logits that it keeps elsewhere.
pub mod shard {
    pub use crate::host::{Rules, Seen};
    pub use crate::noise::Noise;
    pub use crate::passes::{BINS, Normalizer, Pick, RowQuery, TopToken};
    pub use crate::settings::DrawSettings;
}

pub use protocol::heap_bytes;
pub use sampler::{Sampler, workspace_bytes};
pub use task::{Admission, Answer, LogitsTile, MAX_TOP, SamplerShape, Task, Traffic, Workers};
