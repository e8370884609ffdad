//! The memory that follows from a scheduler's limits.

use std::ops::Range;

use crate::media::{MediaRows, PixelBudget};
use crate::pool::{BlockPool, PrefixHash};
use crate::scheduler::{Claim, Running};
use crate::shares::Share;
use crate::{BlockCopy, Chunk, Config, CropWork, GroupKind, Input, Slabs, Work};

/// What an allocator adds to each allocation, for its header and alignment.
pub const ALLOCATION_BYTES: u64 = 24;

impl Config {
    /// The most heap that a scheduler takes, apart from its [`crate::Sequence`]s and the steps that it has given out.
    pub fn books_bytes(&self) -> u64 {
        let keys = u64::from(GroupKind::Full.table_len(self.max_model_len)) * size_of::<PrefixHash>() as u64;
        let lists = (self.groups.len() as u64 + 1) * (size_of::<Vec<u32>>() as u64 + ALLOCATION_BYTES);
        let slot = (size_of::<Running>() + size_of::<Share>() + size_of::<u32>()) as u64 + lists + self.tables_bytes();
        let slot = slot + 4 * u64::from(self.speculation.draft_tokens) + ALLOCATION_BYTES;
        u64::from(self.blocks) * BlockPool::BLOCK_BYTES
            + keys
            + u64::from(self.max_num_seqs) * slot
            + self.media_books_bytes()
    }

    /// The most heap that one [`crate::Scheduled`] takes.
    pub fn step_bytes(&self) -> u64 {
        let group = size_of::<BlockCopy>() + size_of::<u32>();
        let chunk = (size_of::<Chunk>() + size_of::<Work>() + self.groups.len() * group) as u64 + self.tables_bytes();
        // The list of spans may have doubled.
        let spans = usize::from(self.media.spans) * 2 * size_of::<Range<u32>>();
        let row = size_of::<Input>() + usize::from(self.media.three_axes) * size_of::<[u32; 3]>() + spans;
        let crops = u64::from(self.media.step_crops) * size_of::<CropWork>() as u64;
        u64::from(self.max_chunks()) * chunk + u64::from(self.max_num_batched_tokens) * row as u64 + crops
    }

    fn media_books_bytes(&self) -> u64 {
        // A claim, and its entries in the lists by which the line is sorted.
        let slots = self.max_num_seqs as usize * (size_of::<Claim>() + 64);
        u64::from(self.media.has_tower())
            * ((MediaRows::BYTES + PixelBudget::BYTES + slots) as u64 + 5 * ALLOCATION_BYTES)
    }

    fn tables_bytes(&self) -> u64 {
        self.groups.iter().map(|kind| 4 * u64::from(kind.table_len(self.max_model_len))).sum()
    }
}

impl Slabs {
    /// The lists of slabs, and the costs by which they are sorted when some are given up.
    pub fn books_bytes(self) -> u64 {
        48 * u64::from(self.count)
    }
}
