//! A step's integers on the card, as `kernels/step.cuh` reads them.
//!
//! Lists lie end to end, and travel in one copy. A graph's launches hold addresses, so in a step for a graph, every
//! list that one reads is padded to a length that only the graph's batch decides, except for the last.

use std::iter::repeat;

use bytemuck::NoUninit;
use plimsoll_backend::Batch;
use plimsoll_cuda_driver::{DeviceSpan, Result};
use plimsoll_graph::{Graph, Op, ProgramRole, Rope};
use plimsoll_planner::RankPlan;
use plimsoll_scheduler::{BLOCK_TOKENS, BlockCopy, Chunk, GroupKind, Input, Step};

use crate::heights::most_decodes;
use crate::layout::WORD;
use crate::shares::{AttentionKind, Merge, Segment, StepChunks};
use crate::staging::{StagedWriter, Staging};

/// `Row` in `kernels/step.cuh`.
#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
pub(crate) struct TokenRow {
    token: u32,
    chunk: u32,
    position: u32,
    before: u32,
    after: u32,
}

/// As in `kernels/step.cuh`.
#[derive(Clone, Copy, Default, NoUninit)]
#[repr(C)]
struct ShortChunk {
    first_row: u32,
    tokens: u32,
    position: u32,
    replayed: u32,
    tentative: u32,
}

/// A step, and the rows that its programs take.
#[derive(Clone, Copy)]
pub(crate) struct StepRows<'a> {
    pub step: &'a Step,
    /// The rows that need the head.
    pub picked: &'a [u32],
    /// As in [`Batch::drafter`].
    pub drafter: Option<&'a [u32]>,
}

/// As in `kernels/step.cuh`.
const LAST_DRAWN: u32 = 1 << 31;
/// As in `kernels/adapters.cu`.
const NO_ADAPTER: u32 = u32::MAX;
const PADDING: TokenRow = TokenRow { token: 0, chunk: u32::MAX, position: 0, before: 0, after: 0 };

/// The arena, and the step that was last sent to it.
#[derive(Default)]
pub(crate) struct Inputs {
    arena: DeviceSpan,
    /// That work is shared out among.
    pub multiprocessors: usize,
    /// Those of each [`Op::Angles`], by its node.
    frequencies: Vec<(usize, DeviceSpan)>,
    shares: Vec<(AttentionKind, Shares)>,
    /// Both with a graph's padding.
    pub tokens: usize,
    pub chunks: usize,
    /// Whether each chunk has one row. For a graph, that must hold in any step that it may run.
    pub has_single_rows: bool,
    /// Whether the delta rule takes any chunk in blocks.
    pub has_long_chunks: bool,
    /// With speculation, an entry for each chunk.
    pub short_chunks: Option<DeviceSpan>,
    pub rows: DeviceSpan,
    /// The sampler's, which has each slot's latest draw there.
    pub drawn: DeviceSpan,
    /// Where each chunk's table in each group starts, and then the tables.
    pub tables: DeviceSpan,
    pub copies: DeviceSpan,
    /// The rows that need the head.
    pub picked: DeviceSpan,
    /// Each row's slot. `None` in a step that has no adapter, unless a graph runs it.
    pub adapters: Option<DeviceSpan>,
    /// For each row of a drafter's step, the row of the features that it reads.
    pub features: DeviceSpan,
    /// For a model that pools: each row's [`Step::segments`], and how many blocks the inputs fill.
    pub segments: DeviceSpan,
    pub blocks: usize,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Shares {
    pub tiles: DeviceSpan,
    pub segments: DeviceSpan,
    pub merges: DeviceSpan,
}

pub(crate) fn arena_bytes(plan: &RankPlan, context: usize) -> u64 {
    let (limits, context) = (plan.limits, u32::try_from(context).unwrap_or(u32::MAX));
    let blocks = |kind: &GroupKind| u64::from(kind.blocks_per_sequence(context, limits.tokens as u32));
    let group = |kind| (1 + blocks(kind)) * WORD as u64 + size_of::<BlockCopy>() as u64;
    let short = if plan.graph.draft_tokens > 0 { size_of::<ShortChunk>() } else { 0 };
    let features = if plan.graph.features().is_some() { WORD } else { 0 };
    let adapter = if plan.graph.adapters.is_some() { WORD } else { 0 };
    let chunk: u64 = plan.cache.groups.iter().map(group).sum();
    let shares: usize = AttentionKind::all(&plan.graph).into_iter().map(|kind| kind.most_bytes(limits)).sum();
    let frequencies: usize = ropes(&plan.graph).map(|(_, rope)| rope.frequencies.len() * WORD).sum();
    let pooled_words = limits.tokens + limits.sequences.min(limits.tokens) + limits.input_blocks();
    let pooled = if plan.graph.pools { pooled_words * WORD } else { 0 };
    let others = frequencies
        + shares
        + pooled
        + most_decodes(limits) * short
        + limits.tokens * (size_of::<TokenRow>() + WORD + features + adapter);
    chunk.saturating_mul(limits.sequences.min(limits.tokens) as u64).saturating_add(others as u64)
}

impl<'a> StepRows<'a> {
    pub fn of(batch: &'a Batch) -> Self {
        Self { step: &batch.step, picked: &batch.rows, drafter: batch.drafter.as_deref() }
    }

    pub fn of_model(step: &'a Step, picked: &'a [u32]) -> Self {
        Self { step, picked, drafter: None }
    }

    pub fn role(self) -> ProgramRole {
        if self.drafter.is_some() { ProgramRole::Drafter } else { ProgramRole::Model }
    }
}

impl Inputs {
    pub fn new(
        graph: &Graph,
        arena: DeviceSpan,
        drawn: DeviceSpan,
        multiprocessors: usize,
        staging: &mut Staging,
    ) -> Result<Self> {
        let mut stream = staging.stream(arena);
        let place = |(node, rope): (usize, &Rope)| Ok((node, stream.list(rope.frequencies.iter().copied())?));
        let frequencies = ropes(graph).map(place).collect::<Result<_>>()?;
        stream.flush()?;
        let shares = AttentionKind::all(graph).into_iter().map(|kind| (kind, Shares::default())).collect();
        Ok(Self { arena: stream.rest(), multiprocessors, frequencies, shares, drawn, ..Self::default() })
    }

    /// `batch` is the count of rows to pad to, for a step whose chunks are all short.
    pub fn send(
        &mut self,
        staging: &mut Staging,
        plan: &RankPlan,
        StepRows { step, picked, drafter }: StepRows,
        batch: Option<usize>,
    ) -> Result<()> {
        let (mut stream, chunks, multiprocessors) = (staging.stream(self.arena), &step.chunks, self.multiprocessors);
        let (groups, has_drafts) = (&plan.cache.groups, plan.graph.draft_tokens > 0);
        let sorted = match plan.graph.pools {
            true => StepChunks::whole(chunks),
            false => StepChunks::new(chunks, plan.graph.draft_tokens, plan.limits),
        };
        self.tokens = batch.unwrap_or(step.inputs.len());
        self.chunks = batch.unwrap_or(chunks.len());
        self.has_single_rows = if batch.is_some() { !has_drafts } else { chunks.len() == step.inputs.len() };
        self.has_long_chunks = short_chunks(sorted).any(|chunk| chunk.tokens == 0);
        self.rows = padded(&mut stream, rows(step), PADDING, batch)?;
        self.picked = padded(&mut stream, picked.iter().copied(), 0, batch)?;
        let is_adapted = batch.is_some() || chunks.iter().any(|chunk| chunk.adapter.is_some());
        let slots = step.adapters().map(|slot| slot.map_or(NO_ADAPTER, u32::from));
        self.adapters = (plan.graph.adapters.is_some() && is_adapted)
            .then(|| padded(&mut stream, slots, NO_ADAPTER, batch))
            .transpose()?;
        if has_drafts {
            self.short_chunks = Some(padded(&mut stream, short_chunks(sorted), ShortChunk::default(), batch)?);
        }
        if let Some(features) = drafter.filter(|_| plan.graph.features().is_some()) {
            self.features = padded(&mut stream, features.iter().copied(), 0, batch)?;
        }
        for (kind, shares) in &mut self.shares {
            let segments = batch.map(|batch| kind.most_segments(batch, multiprocessors));
            *shares = Shares {
                tiles: stream.list(kind.tiles(sorted))?,
                segments: padded(&mut stream, kind.segments(sorted, multiprocessors), Segment::default(), segments)?,
                merges: padded(&mut stream, kind.merges(sorted, multiprocessors), Merge::default(), batch)?,
            };
        }

        self.tables = stream.rest();
        if plan.graph.pools {
            let blocks = || chunks.iter().map(|chunk| (chunk.tokens as usize).div_ceil(BLOCK_TOKENS));
            self.blocks = blocks().sum();
            let starts = blocks().scan(chunks.len(), |next, blocks| Some(std::mem::replace(next, *next + blocks)));
            stream.list(starts.chain(0..self.blocks).map(|word| word as u32))?;
            self.segments = stream.list(step.segments.iter().map(|&segment| u32::from(segment)))?;
            return stream.flush();
        }
        let tables = || (0..chunks.len()).flat_map(|chunk| live_tables(step, chunk, groups));
        stream.list(tables().scan(chunks.len() * groups.len(), |next, (gone, blocks)| {
            Some(std::mem::replace(next, *next + blocks.len()).wrapping_sub(gone) as u32)
        }))?;
        stream.runs(tables().map(|(_, blocks)| blocks))?;
        self.copies = stream.list(step.copies.iter().map(|copy| [copy.from, copy.to]))?;
        stream.flush()
    }

    pub fn frequencies(&self, node: usize) -> DeviceSpan {
        self.frequencies.iter().find(|&&(owner, _)| owner == node).expect("every rotation was sent").1
    }

    pub fn shares(&self, kind: AttentionKind) -> Shares {
        self.shares.iter().find(|&&(owner, _)| owner == kind).expect("every kind was listed").1
    }
}

fn rows(step: &Step) -> impl Iterator<Item = TokenRow> {
    let places = (0..).zip(&step.chunks).flat_map(|(index, chunk)| (0..chunk.tokens).map(move |at| (index, chunk, at)));
    places.zip(&step.inputs).map(move |((index, chunk, before), &input)| TokenRow {
        token: match input {
            Input::Token(token) => token,
            Input::LastDrawn { slot } => LAST_DRAWN | slot,
            Input::Media { .. } => unreachable!("a graph with a tower is refused"),
        },
        chunk: index,
        position: chunk.position + before,
        before,
        after: chunk.tokens - 1 - before,
    })
}

/// The delta rule's blocks know no journal, so a chunk that needs one counts as short however long it is.
fn short_chunks(chunks: StepChunks) -> impl Iterator<Item = ShortChunk> {
    chunks.placed().map(move |(_, first_row, chunk)| {
        let Chunk { position, tokens, replayed, tentative, .. } = chunk;
        let is_short = chunks.is_short(chunk) || replayed + tentative > 0;
        ShortChunk { first_row, tokens: if is_short { tokens } else { 0 }, position, replayed, tentative }
    })
}

/// For each group, the count of blocks that have left the chunk's window, and the blocks of the others.
fn live_tables<'a>(step: &'a Step, chunk: usize, groups: &'a [GroupKind]) -> impl Iterator<Item = (usize, &'a [u32])> {
    groups.iter().enumerate().map(move |(group, &kind)| {
        let gone = kind.first_live_block(step.chunks[chunk].position) as usize;
        (gone, &step.table(chunk, group)[gone..])
    })
}

fn padded<T: NoUninit>(
    stream: &mut StagedWriter,
    items: impl Iterator<Item = T>,
    filler: T,
    length: Option<usize>,
) -> Result<DeviceSpan> {
    match length {
        Some(length) => stream.list(items.chain(repeat(filler)).take(length)),
        None => stream.list(items),
    }
}

fn ropes(graph: &Graph) -> impl Iterator<Item = (usize, &Rope)> {
    let nodes = graph.nodes.iter().enumerate();
    nodes.filter_map(|(index, node)| if let Op::Angles(rope) = &node.op { Some((index, rope)) } else { None })
}
