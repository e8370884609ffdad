//! Where the threads that load lossless strips put their escapes.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::grid::Grid;
use crate::kernels::lossless::Escape;

/// The escapes of all of a rank's lossless matrices.
pub(crate) struct EscapePool<'a> {
    room: Grid<'a, Escape>,
    /// It passes the room once that overflows.
    wanted: AtomicUsize,
}

impl<'a> EscapePool<'a> {
    pub fn new(bytes: &'a mut [u8], taken: usize) -> Self {
        let escapes: &mut [Escape] = bytemuck::cast_slice_mut(bytes);
        let len = escapes.len();
        Self { room: Grid::new(escapes, len), wanted: AtomicUsize::new(taken) }
    }

    pub fn taken(&self) -> usize {
        self.wanted.load(Relaxed)
    }

    pub fn has_overflowed(&self) -> bool {
        self.taken() > self.room.width
    }

    pub(super) fn keep(&self, escapes: &[Escape]) -> usize {
        let first = self.wanted.fetch_add(escapes.len(), Relaxed);
        if !escapes.is_empty() && first + escapes.len() <= self.room.width {
            // SAFETY: the count gave this stretch to this call alone.
            unsafe { self.room.part_mut(0, first..first + escapes.len()) }.copy_from_slice(escapes);
        }
        first
    }
}
