//! Where a delta rule's state lies in the cache.

use plimsoll_graph::Delta;

/// No column of a state depends on another, so it is kept as strips of a few columns, row after row in F32. They are
/// counted head by head, and each plane holds as many as fit.
#[derive(Clone, Copy, Debug)]
pub struct Strips {
    pub per_head: usize,
    pub per_plane: usize,
    pub planes: usize,
}

impl Strips {
    pub const COLUMNS: usize = 16;

    pub fn new(op: Delta, plane_bytes: u64) -> Self {
        let (per_head, per_plane) = (op.value_dim.div_ceil(Self::COLUMNS), (plane_bytes / Self::bytes(op)) as usize);
        Self { per_head, per_plane, planes: (op.heads.queries * per_head).div_ceil(per_plane) }
    }

    /// Of one strip. No plane is smaller.
    pub(crate) fn bytes(op: Delta) -> u64 {
        (op.key_dim * Self::COLUMNS * size_of::<f32>()) as u64
    }
}
