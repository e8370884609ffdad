//! One step's work, as a back end reads it.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::Config;

/// Tokens whose keys and values share a block.
pub const BLOCK_TOKENS: usize = 16;

/// Stands in a block table where a sliding window has given the block back.
pub const NO_BLOCK: u32 = u32::MAX;

/// How a group of layers remembers a sequence. Each group has its own block table, over one pool of equal blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GroupKind {
    /// A block for each [`BLOCK_TOKENS`] tokens.
    Full,
    /// The same, but a token sees only the last `window` positions, its own among them.
    Sliding { window: u32 },
    /// One block that every step overwrites. A chunk at position 0 ignores what it holds.
    State,
}

/// Steps run one after another, in the order in which they were scheduled.
///
/// Within a layer, every chunk's keys and values are written before any are read, so a chunk may share full blocks
/// that an earlier chunk of the same step fills. A chunk may start at a position that a rejected draft has written.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Step {
    /// Made in order, before anything else.
    pub copies: Vec<BlockCopy>,
    /// At most one for each sequence. Their tokens, in order, are the rows of the step.
    pub chunks: Vec<Chunk>,
    /// One for each row.
    pub inputs: Vec<Input>,
    /// For a model that pools, one for each row: 1 in the second text of a pair, and otherwise 0.
    pub segments: Vec<u8>,
    /// For a decoder with three-axis positions, one for each row: time, row and column. Where it is empty, a row's place
    /// in its sequence stands for all three.
    pub rotary: Vec<[u32; 3]>,
    /// Rows that also see the later rows of their span, in the layers that let an image's tokens do so. They are in
    /// order, and each lies in one chunk. A span may be the rest of a crop whose start came from the prefix cache.
    pub spans: Vec<Range<u32>>,
    /// The block tables, end to end: see [`Step::table`].
    pub blocks: Vec<u32>,
    /// For each chunk and then each group, where its table ends in `blocks`.
    pub table_ends: Vec<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BlockCopy {
    pub from: u32,
    pub to: u32,
}

/// Consecutive tokens of one sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Chunk {
    /// The first token's position in its sequence.
    pub position: u32,
    pub tokens: u32,
    /// A state lacks this many tokens before `position`, which were tentative when they ran. It replays them first.
    pub replayed: u32,
    /// This many positions before the chunk's end may be taken back. They may include replayed ones. A state must be left
    /// as it was before them, and keep what it needs to replay them.
    pub tentative: u32,
    /// The slot of the adapter that its rows get.
    pub adapter: Option<u16>,
}

impl Chunk {
    pub fn new(position: u32, tokens: u32) -> Self {
        Self { position, tokens, replayed: 0, tentative: 0, adapter: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Input {
    Token(u32),
    /// Whatever was last drawn for the sequence in this slot. The scheduler may not have seen it yet.
    LastDrawn {
        slot: u32,
    },
    /// A token of an image, which an earlier step of the tower has left in this row of the media buffer. No drafter
    /// gets one.
    Media {
        row: u32,
    },
}

impl Step {
    /// At its limits from the start, since growing by doubling would pass [`Config::step_bytes`].
    pub(crate) fn with_room(config: &Config) -> Self {
        let chunks = config.max_chunks() as usize;
        Self {
            copies: Vec::with_capacity(chunks * config.groups.len()),
            chunks: Vec::with_capacity(chunks),
            inputs: Vec::with_capacity(config.max_num_batched_tokens as usize),
            ..Self::default()
        }
    }

    /// Appends a whole input for a model that pools, which has no blocks. Returns its first row.
    pub fn push_input(&mut self, tokens: &[u32], second_tokens: u32) -> u32 {
        let first = self.inputs.len() as u32;
        self.chunks.push(Chunk::new(0, tokens.len() as u32));
        self.inputs.extend(tokens.iter().map(|&token| Input::Token(token)));
        self.segments.resize(self.inputs.len() - second_tokens as usize, 0);
        self.segments.resize(self.inputs.len(), 1);
        first
    }

    /// Each row's [`Chunk::adapter`].
    pub fn adapters(&self) -> impl Iterator<Item = Option<u16>> {
        self.chunks.iter().flat_map(|chunk| std::iter::repeat_n(chunk.adapter, chunk.tokens as usize))
    }

    /// A chunk's blocks in a group: those from position 0 to the chunk's end, or the one block of a state.
    pub fn table(&self, chunk: usize, group: usize) -> &[u32] {
        let index = chunk * (self.table_ends.len() / self.chunks.len()) + group;
        let start = index.checked_sub(1).map_or(0, |before| self.table_ends[before]);
        &self.blocks[start as usize..self.table_ends[index] as usize]
    }
}
