//! From sequences to steps: blocks, the prefix cache and preemption. Integers in, integers out: no tensors, threads
//! or clocks.

mod cache;
mod config;
mod footprint;
mod lender;
mod media;
mod owner;
mod packer;
mod pool;
mod scheduler;
mod sequence;
mod shares;
mod slabs;
mod step;

pub use config::{Config, DraftLimits, DrafterKind};
pub use footprint::ALLOCATION_BYTES;
pub use lender::Lender;
pub use media::{CropWork, Decode, ImageKey, MediaLimits, PromptCrop, PromptCrops};
pub use packer::{Packer, PoolingLimits};
pub use pool::Census;
pub use scheduler::{DrafterRow, Scheduled, Scheduler, StepLoad, Work};
pub use sequence::{Sequence, SequenceId};
pub use slabs::Slabs;
pub use step::{BLOCK_TOKENS, BlockCopy, Chunk, GroupKind, Input, NO_BLOCK, Step};
