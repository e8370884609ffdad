//! Where a model's blocks lie in a cache that is lent in slabs.

use std::ops::Range;

use crate::NO_BLOCK;

/// Each model cuts a slab into blocks of its own size, and stores them plane by plane. A model that has the cache to
/// itself has one slab.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slabs {
    pub count: u32,
    /// In each slab. It is also the distance between two planes of one block.
    pub blocks: u32,
    bytes: u64,
    plane_bytes: u64,
}

impl Slabs {
    pub fn one(blocks: u32) -> Self {
        Self { count: 1, blocks, bytes: 0, plane_bytes: 1 }
    }

    /// A slab's first block starts a whole number of planes into the cache, which may cost the room of one plane.
    pub fn cut(count: u32, bytes: u64, plane_bytes: u64, planes_per_block: usize) -> Self {
        let planes = (bytes / plane_bytes).saturating_sub(u64::from(!bytes.is_multiple_of(plane_bytes)));
        Self { count, blocks: (planes / planes_per_block as u64) as u32, bytes, plane_bytes }
    }

    pub fn cache_bytes(self) -> u64 {
        self.bytes.saturating_mul(self.count.into())
    }

    pub(crate) fn blocks_of(self, slab: u32) -> Range<u32> {
        slab * self.blocks..(slab + 1) * self.blocks
    }

    /// What a step calls a block: the place of its first plane in the whole cache. So kernels need not know of slabs.
    pub fn address(self, block: u32) -> u32 {
        if block < self.blocks || block == NO_BLOCK {
            return block;
        }
        (u64::from(block / self.blocks) * self.bytes).div_ceil(self.plane_bytes) as u32 + block % self.blocks
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_plane_of_a_block_is_inside_its_slab_and_no_two_overlap() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let (plane_bytes, planes) = (64 * rng.u64(1..40), rng.usize(1..6));
            let bytes = 64 * rng.u64(1..1000) + 2 * plane_bytes * planes as u64;
            let slabs = Slabs::cut(5, bytes, plane_bytes, planes);
            assert!(slabs.blocks > 0 && u64::from(slabs.blocks + 2) * plane_bytes * planes as u64 > bytes);
            let mut seen = std::collections::BTreeSet::new();
            for (slab, plane) in (0..slabs.count).flat_map(|slab| (0..planes as u32).map(move |plane| (slab, plane))) {
                for block in slabs.blocks_of(slab) {
                    let start = u64::from(slabs.address(block) + plane * slabs.blocks) * plane_bytes;
                    assert!(start / bytes == slab.into() && (start + plane_bytes - 1) / bytes == slab.into());
                    assert!(seen.insert(start));
                }
            }
        }
    }
}
