//! Shares a step's attention out among thread blocks. `kernels/prefill.cu` and `kernels/decode.cu` read the lists.

use bytemuck::NoUninit;
use plimsoll_graph::{Attention, Graph, Heads, Op};
use plimsoll_planner::StepLimits;
use plimsoll_scheduler::{BLOCK_TOKENS, Chunk};

/// The most queries of a block of prefill, and of decode.
pub(crate) const TILE_QUERIES: usize = 128;
pub(crate) const SEGMENT_QUERIES: usize = 16;
/// A segment has a block of the cache for each of its warps, if the context has that many.
const SEGMENT_WARPS: usize = 4;
/// Decode cuts its contexts until each multiprocessor has this many thread blocks, but no further than the limit.
const BLOCKS_FOR_A_MULTIPROCESSOR: usize = 6;
const MOST_BLOCKS: usize = 1024;

/// Layers of one kind share their lists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct AttentionKind {
    heads: Heads,
    window: Option<usize>,
}

/// `Tile` in `kernels/attention.cuh`.
#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
pub(crate) struct QueryTile {
    chunk: u32,
    first_row: u32,
    tokens: u32,
    position: u32,
    first_query: u32,
}

#[derive(Clone, Copy, Debug, Default, NoUninit)]
#[repr(C)]
pub(crate) struct Segment {
    row: u32,
    chunk: u32,
    position: u32,
    first_block: u32,
    end_block: u32,
}

#[derive(Clone, Copy, Debug, Default, NoUninit)]
#[repr(C)]
pub(crate) struct Merge {
    row: u32,
    first: u32,
    count: u32,
}

impl AttentionKind {
    pub fn of(attention: Attention) -> Self {
        Self { heads: attention.heads, window: attention.window }
    }

    pub fn all(graph: &Graph) -> Vec<Self> {
        let mut kinds = Vec::new();
        for node in &graph.nodes {
            if let Op::Attention(attention) = node.op
                && !kinds.contains(&Self::of(attention))
            {
                kinds.push(Self::of(attention));
            }
        }
        kinds
    }

    pub fn blocks_for_a_segment(self) -> usize {
        self.heads.kv * self.heads.group().div_ceil(SEGMENT_QUERIES)
    }

    /// For this many chunks of one token.
    pub fn most_segments(self, decodes: usize, multiprocessors: usize) -> usize {
        decodes + self.wanted_segments(multiprocessors)
    }

    /// Of all three lists, on any card.
    pub fn most_bytes(self, limits: StepLimits) -> usize {
        let chunks = limits.sequences.min(limits.tokens);
        let tiles = chunks + limits.tokens * self.heads.group() / TILE_QUERIES;
        let segments = self.most_segments(chunks, usize::MAX);
        tiles * size_of::<QueryTile>() + segments * size_of::<Segment>() + chunks * size_of::<Merge>()
    }

    /// A chunk's last queries see the most keys, so they start first.
    pub fn tiles(self, chunks: &[Chunk]) -> impl Iterator<Item = QueryTile> {
        placed(chunks).filter(|(.., chunk)| chunk.tokens > 1).flat_map(move |(chunk, first_row, it)| {
            let firsts = (0..it.tokens * self.heads.group() as u32).step_by(TILE_QUERIES).rev();
            firsts.map(move |first_query| QueryTile {
                chunk,
                first_row,
                tokens: it.tokens,
                position: it.position,
                first_query,
            })
        })
    }

    pub fn segments(self, chunks: &[Chunk], multiprocessors: usize) -> impl Iterator<Item = Segment> {
        self.contexts(chunks, multiprocessors).flat_map(|(whole, count)| {
            let blocks = u64::from(whole.end_block - whole.first_block);
            let cut = move |nth: u32| whole.first_block + (blocks * u64::from(nth) / u64::from(count)) as u32;
            (0..count).map(move |nth| Segment { first_block: cut(nth), end_block: cut(nth + 1), ..whole })
        })
    }

    pub fn merges(self, chunks: &[Chunk], multiprocessors: usize) -> impl Iterator<Item = Merge> {
        self.contexts(chunks, multiprocessors).scan(0, |next, (whole, count)| {
            Some(Merge { row: whole.row, first: std::mem::replace(next, *next + count), count })
        })
    }

    /// Each chunk of one token as one segment, and how many to cut that into.
    fn contexts(self, chunks: &[Chunk], multiprocessors: usize) -> impl Iterator<Item = (Segment, u32)> {
        let wholes = move || {
            placed(chunks).filter(|(.., chunk)| chunk.tokens == 1).map(move |(chunk, row, Chunk { position, .. })| {
                let first = self.window.map_or(0, |window| (position as usize + 1).saturating_sub(window));
                let end_block = position / BLOCK_TOKENS as u32 + 1;
                Segment { row, chunk, position, first_block: (first / BLOCK_TOKENS) as u32, end_block }
            })
        };
        let blocks = |whole: Segment| (whole.end_block - whole.first_block) as usize;
        let all: usize = wholes().map(blocks).sum();
        let longest = all.div_ceil(self.wanted_segments(multiprocessors)).next_multiple_of(SEGMENT_WARPS);
        wholes().map(move |whole| (whole, blocks(whole).div_ceil(longest) as u32))
    }

    fn wanted_segments(self, multiprocessors: usize) -> usize {
        let blocks = multiprocessors.saturating_mul(BLOCKS_FOR_A_MULTIPROCESSOR).min(MOST_BLOCKS);
        (blocks / self.blocks_for_a_segment()).max(1)
    }
}

/// Each chunk, after its index and its first row.
fn placed(chunks: &[Chunk]) -> impl Iterator<Item = (u32, u32, Chunk)> {
    (0..).zip(chunks).scan(0, |row, (index, &chunk)| Some((index, std::mem::replace(row, *row + chunk.tokens), chunk)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn segments_cover_each_window_once_and_keep_to_their_bound() {
        for seed in 0..300 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (kv, window, multiprocessors) =
                (rng.usize(1..9), rng.bool().then(|| rng.usize(1..900)), rng.usize(1..200));
            let kind = AttentionKind { heads: Heads { queries: kv * rng.usize(1..40), kv }, window };
            let longest = 1 << rng.u32(1..20);
            let chunks: Vec<Chunk> =
                (0..rng.usize(1..60)).map(|_| Chunk::new(rng.u32(..longest), rng.u32(1..3))).collect();
            let segments: Vec<Segment> = kind.segments(&chunks, multiprocessors).collect();
            let merges: Vec<Merge> = kind.merges(&chunks, multiprocessors).collect();
            assert_eq!(merges.len(), chunks.iter().filter(|chunk| chunk.tokens == 1).count());
            assert!(segments.len() <= kind.most_segments(merges.len(), multiprocessors), "seed {seed}");
            for merge in merges {
                let own = &segments[merge.first as usize..][..merge.count as usize];
                assert!(own.iter().all(|segment| segment.row == merge.row && segment.first_block < segment.end_block));
                let position = chunks[own[0].chunk as usize].position;
                let first = window.map_or(0, |window| (position + 1).saturating_sub(window as u32));
                let covered = own.iter().flat_map(|segment| segment.first_block..segment.end_block);
                assert!(covered.eq(first / 16..=position / 16), "seed {seed}");
            }
        }
    }
}
