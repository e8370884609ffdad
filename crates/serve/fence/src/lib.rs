//! Runs other people's code on a stranger's input, within a limit of bytes and a deadline.
//!
//! Rust can neither unwind out of an allocator nor stop a thread, so the fence is a process boundary. The helper is
//! this same program, started under another name. It allocates from a fixed arena (`allocator`) and ends when a call
//! takes too much of it; the server ends it when a call takes too long. The next call gets a new one.
//!
//! A helper has a few lanes: a thread in the server, a socket, and a thread in the helper. `queue` deals them out so
//! that slow tasks hold up only each other.

mod allocator;
mod exit;
mod fence;
pub mod helper;
mod process;
mod queue;
mod wire;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use allocator::Allocator;
pub use fence::Fence;
pub use queue::{Flow, Stage};

/// What a helper may take.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Allowance {
    /// Everything that it allocates.
    pub heap_bytes: u64,
    /// What one call may add to that, at its peak.
    pub call_bytes: u64,
    pub call_time: Duration,
    /// Calls that may run at once.
    pub lanes: usize,
    pub stack_bytes: u64,
}

/// What is needed to measure a helper's memory.
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    pub process_id: Option<u32>,
    /// The most that an earlier helper held when it ended, apart from the program's code.
    pub ended_bytes: u64,
}

/// Why a call has no reply. The text of the first three continues a sentence about the call's input.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Breach {
    #[error("takes more memory than the {0} bytes allowed; simplify it, or raise --fence-memory")]
    Memory(u64),
    #[error("takes longer than the {0:?} allowed; simplify it, or raise --fence-timeout-seconds")]
    Time(Duration),
    #[error("is nested too deeply, or makes its library fail; simplify it")]
    Crash,
    #[error("the server is busy with other costly requests; try again soon")]
    Busy,
    #[error("{0}")]
    Unavailable(String),
    /// The helper ended through no fault of this call. Its task should return [`Flow::Again`].
    #[error("the helper was restarted")]
    Interrupted,
}

impl Allowance {
    /// An estimate of a helper's data, main thread and page tables. It shares the program's code with the server.
    const PROGRAM_BYTES: u64 = 2 << 20;

    /// The most that the helper adds to the server's memory.
    pub fn resident_bytes(&self) -> u64 {
        self.heap_bytes.saturating_add(Self::PROGRAM_BYTES + self.lanes as u64 * self.stack_bytes)
    }
}
