//! The sampler's memory on the card and beside it.

use plimsoll_cuda_driver::DeviceSpan;
use plimsoll_graph::Graph;
use plimsoll_planner::StepLimits;
use plimsoll_sampler::shard::{BINS, Exchange, Protocol, RowQuery, Rules, Seen};
use plimsoll_sampler::{MAX_TOP, SamplerShape};

use super::CudaSlot;
use super::query::DeviceQuery;

/// The columns that a thread block takes, as in `sampler_rows.cuh`.
const CHUNK: usize = 4096;
const ALIGNMENT: usize = 256;
pub const WORD: usize = size_of::<u64>();

const _: () = assert!(size_of::<Rules>() == 17060, "`sampler_rows.cuh` repeats this layout");

/// The parts of the sampler's arena.
#[derive(Clone, Copy)]
pub struct SamplerArena {
    pub queries: DeviceSpan,
    pub replies: DeviceSpan,
    /// Each chunk's reply to each query.
    pub parts: DeviceSpan,
    /// For each slot, like the next.
    pub rules: DeviceSpan,
    pub seen: DeviceSpan,
    /// For each row of a tile that has one, a bit for each column.
    pub masks: DeviceSpan,
}

pub fn shape(graph: &Graph, limits: StepLimits) -> SamplerShape {
    let (vocab, width, ranks) = (graph.vocab, graph.logits().width, graph.ranks);
    SamplerShape { vocab, width, ranks, slots: limits.sequences, rows: limits.tile_rows(), threads: 0 }
}

/// On the card.
pub fn workspace_bytes(shape: &SamplerShape) -> u64 {
    sizes(shape).iter().map(|bytes| bytes.next_multiple_of(ALIGNMENT) as u64).sum()
}

/// Pinned on the host.
pub fn staging_bytes(shape: &SamplerShape) -> u64 {
    staging(shape).iter().sum::<usize>() as u64
}

pub fn heap_bytes(shape: &SamplerShape) -> u64 {
    (Protocol::heap_bytes(shape) + Exchange::words(shape) * WORD + shape.slots * size_of::<CudaSlot>()) as u64
}

/// Of all its graphs together: two passes of two nodes, at each size.
pub fn graph_nodes(shape: &SamplerShape) -> usize {
    4 * batches(shape).count()
}

/// The counts of queries at which the passes are captured.
pub fn batches(shape: &SamplerShape) -> impl Iterator<Item = usize> + use<> {
    let rows = shape.rows;
    (0..=rows.next_power_of_two().ilog2()).map(move |bits| rows.min(1 << bits))
}

pub fn chunks(shape: &SamplerShape) -> usize {
    shape.width.div_ceil(CHUNK)
}

pub fn mask_bytes(shape: &SamplerShape) -> usize {
    shape.width.div_ceil(32) * size_of::<u32>()
}

pub fn seen_bytes(shape: &SamplerShape) -> usize {
    shape.width * size_of::<Seen>()
}

/// For queries, for replies, for one admission, and for a tile's masks.
pub fn staging(shape: &SamplerShape) -> [usize; 4] {
    let [queries, replies, .., masks] = sizes(shape);
    [queries, replies, size_of::<Rules>() + seen_bytes(shape), masks]
}

impl SamplerArena {
    pub fn new(shape: &SamplerShape, mut arena: DeviceSpan) -> Self {
        let [queries, replies, parts, rules, seen, masks] = sizes(shape).map(|bytes| {
            let part = arena.first(bytes);
            arena = arena.skip(bytes.next_multiple_of(ALIGNMENT));
            part
        });
        Self { queries, replies, parts, rules, seen, masks }
    }
}

fn sizes(shape: &SamplerShape) -> [usize; 6] {
    let query = RowQuery::words_for(Some(MAX_TOP));
    [
        shape.rows * size_of::<DeviceQuery>(),
        shape.rows * BINS.max(query) * WORD,
        shape.rows * chunks(shape) * query * WORD,
        shape.slots * size_of::<Rules>(),
        shape.slots * seen_bytes(shape),
        shape.rows * mask_bytes(shape),
    ]
}
