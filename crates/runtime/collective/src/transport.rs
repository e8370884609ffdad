//! What the algorithms need from threads and from MPI: rounds in which every rank hands some bytes to every rank.

use std::time::Duration;

use crate::Error;

/// A wait stays awake this long: ranks in step differ by less, and a sleeper takes tens of microseconds to wake.
pub(crate) const YIELD: Duration = Duration::from_millis(1);
const STAGE_BYTES: usize = 256 << 10;
const SLOT_BYTES_MIN: usize = 4 << 10;
const CACHE_LINE_BYTES: usize = 64;

/// All the buffer bytes that one rank of a group of `ranks` holds, between threads and over MPI alike.
pub fn staging_bytes(ranks: usize) -> usize {
    if ranks <= 1 { 0 } else { 2 * ranks * slot_bytes(ranks) }
}

pub(crate) trait Transport: Send {
    fn seat(&self) -> Seat;

    /// Lets `fill` write this rank's stage, sends what `round` names, and waits for the bytes of every rank.
    /// After one error, every later round fails too.
    fn exchange(&mut self, round: Round, fill: impl FnOnce(&mut [u8])) -> Result<(), Error>;

    /// Shows `read` the slot that `sender`, which may be this rank, sent here in the last round.
    fn received(&self, sender: usize, read: impl FnOnce(&[u8]));

    /// Fails the rounds that this rank has not completed, on every rank.
    fn leave(&mut self);
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Seat {
    pub rank: usize,
    pub ranks: usize,
}

/// Which bytes of a stage travel. A stage is one slot for each rank, and no round sends more than a slot to any.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Round {
    /// Every rank gets the start of the first slot.
    Same { bytes: usize },
    /// Every rank gets the start of its own slot.
    Each { bytes: usize },
}

impl Round {
    pub fn slot_for(self, receiver: usize) -> usize {
        if matches!(self, Round::Each { .. }) { receiver } else { 0 }
    }
}

/// Words, so that any slot can be viewed as `f32` or `u64`.
pub(crate) struct StagingArea {
    words: Box<[u64]>,
    slot_bytes: usize,
}

impl StagingArea {
    pub fn new(ranks: usize) -> StagingArea {
        let slot_bytes = slot_bytes(ranks);
        StagingArea { words: vec![0; ranks * slot_bytes / size_of::<u64>()].into(), slot_bytes }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.words)
    }

    pub fn slot(&self, index: usize) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[index * self.slot_bytes..][..self.slot_bytes]
    }
}

pub(crate) fn slot_bytes(ranks: usize) -> usize {
    (STAGE_BYTES / ranks / CACHE_LINE_BYTES * CACHE_LINE_BYTES).max(SLOT_BYTES_MIN)
}
