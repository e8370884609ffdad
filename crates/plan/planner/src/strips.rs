//! Where a delta rule's state lies in the cache, and the tokens that it has yet to take in.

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

/// A state cannot forget a token, so it takes in no draft token until that is accepted. Until then, each value head
/// keeps the token's key, value and two gates in F32, in a ring by position. The rings' planes follow the strips'.
#[derive(Clone, Copy, Debug)]
pub struct Journal {
    /// In each ring.
    pub entries: usize,
    pub per_plane: usize,
    pub planes: usize,
}

impl Journal {
    pub fn new(op: Delta, entries: usize, plane_bytes: u64) -> Self {
        let per_plane = (plane_bytes as usize / size_of::<f32>() / Self::entry_len(op)).max(1);
        Self { entries, per_plane, planes: (op.heads.queries * entries).div_ceil(per_plane) }
    }

    /// The floats of one entry. No plane is smaller.
    pub fn entry_len(op: Delta) -> usize {
        op.key_dim + op.value_dim + 2
    }

    /// The plane of a head's entry for a position, counted from the journal's first, and its place among that plane's.
    pub fn place(self, head: usize, position: usize) -> (usize, usize) {
        let entry = head * self.entries + position % self.entries;
        (entry / self.per_plane, entry % self.per_plane)
    }
}
