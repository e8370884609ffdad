//! The sampler's memory on the card and beside it.

use plimsoll_cuda_driver::DeviceSpan;
use plimsoll_graph::{Graph, ProgramRole};
use plimsoll_planner::StepLimits;
use plimsoll_request::limits::TOP_LOGPROBS;
use plimsoll_sampler::shard::{BINS, RowQuery, Rules, Seen};
use plimsoll_sampler::{MAX_TOP, SamplerShape};

use super::STEPS;
use super::query::{CudaSlot, DeviceQuery};

/// The columns that a thread block takes, as in `sampler_rows.cuh`.
const CHUNK: usize = 4096;
const ALIGNMENT: usize = 256;
pub const WORD: usize = size_of::<u64>();

const _: () = assert!(size_of::<Rules>() == 17056, "`sampler_rows.cuh` repeats this layout");

/// The parts of the sampler's arena.
#[derive(Clone, Copy)]
pub struct SamplerArena {
    /// One for each row of a tile.
    pub queries: DeviceSpan,
    /// End to end. They are this rank's at first, and the group's at last.
    pub replies: DeviceSpan,
    /// Each chunk's reply to each query, and then each rank's.
    pub parts: DeviceSpan,
    pub histograms: DeviceSpan,
    /// For each slot, like the next two.
    pub rules: DeviceSpan,
    pub seen: DeviceSpan,
    pub drawn: DeviceSpan,
    /// For each draw of a step that has one, a bit for each column.
    pub masks: DeviceSpan,
}

/// The model's, which decides the sampler's memory.
pub fn shape(graph: &Graph, limits: StepLimits) -> SamplerShape {
    shape_of(ProgramRole::Model, graph, limits)
}

pub fn shape_of(role: ProgramRole, graph: &Graph, limits: StepLimits) -> SamplerShape {
    let (vocab, width, ranks) = (graph.vocab_of(role), graph[graph.head_of(role).result()].width, graph.ranks);
    SamplerShape { vocab, width, ranks, slots: limits.sequences, rows: limits.tile_rows(), threads: 0 }
}

/// On the card.
pub fn workspace_bytes(shape: &SamplerShape) -> u64 {
    sizes(shape).iter().map(|bytes| bytes.next_multiple_of(ALIGNMENT) as u64).sum()
}

/// Pinned on the host, for steps of up to `tasks` tasks.
pub fn staging_bytes(shape: &SamplerShape, tasks: usize) -> u64 {
    (admission_bytes(shape) + STEPS * step_bytes(shape, tasks).iter().sum::<usize>()) as u64
}

pub fn heap_bytes(shape: &SamplerShape) -> u64 {
    (shape.slots * size_of::<CudaSlot>()) as u64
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

pub fn admission_bytes(shape: &SamplerShape) -> usize {
    size_of::<Rules>() + seen_bytes(shape)
}

/// Room for the longest replies to this many rows.
pub fn reply_bytes(rows: usize) -> usize {
    rows * RowQuery::words_for(Some(MAX_TOP)) * WORD
}

/// Of one step's queries, replies and masks. Any row may be scored, but only a tile's worth can be beams or draws.
pub fn step_bytes(shape: &SamplerShape, tasks: usize) -> [usize; 3] {
    let scores = (tasks - shape.rows) * RowQuery::words_for(Some(TOP_LOGPROBS)) * WORD;
    [tasks * size_of::<DeviceQuery>(), reply_bytes(shape.rows) + scores, shape.rows * mask_bytes(shape)]
}

impl SamplerArena {
    pub fn new(shape: &SamplerShape, mut arena: DeviceSpan) -> Self {
        let [queries, replies, parts, histograms, rules, seen, drawn, masks] = sizes(shape).map(|bytes| {
            let part = arena.first(bytes);
            arena = arena.skip(bytes.next_multiple_of(ALIGNMENT));
            part
        });
        Self { queries, replies, parts, histograms, rules, seen, drawn, masks }
    }
}

fn sizes(shape: &SamplerShape) -> [usize; 8] {
    [
        shape.rows * size_of::<DeviceQuery>(),
        reply_bytes(shape.rows),
        reply_bytes(shape.rows) * chunks(shape).max(shape.ranks),
        shape.rows * BINS * WORD,
        shape.slots * size_of::<Rules>(),
        shape.slots * seen_bytes(shape),
        shape.slots * size_of::<u32>(),
        shape.rows * mask_bytes(shape),
    ]
}
