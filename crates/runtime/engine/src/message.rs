//! All that the step loop hears, from front ends, ranks and guides.

use plimsoll_backend::Outcome;
use plimsoll_request::{PoolRequest, Request, Sink};

use crate::guided::NextMasks;

pub(crate) enum LoopMessage {
    Submit {
        number: u64,
        request: Request,
        sink: Box<dyn Sink>,
    },
    Pool {
        number: u64,
        request: PoolRequest,
        sink: Box<dyn Sink>,
    },
    Stop {
        number: u64,
        choice: u32,
    },
    Cancel {
        number: u64,
    },
    /// Rank 0 has run the oldest step in flight.
    Ran(Outcome),
    Mask(NextMasks),
    Failed(String),
    Shutdown,
}
