//! Where every byte of one rank goes.

use std::ops::Range;

use plimsoll_graph::{Attention, Element, Fusions, Graph, Node, Rows, Tensor, Weight};

use crate::{Activations, CacheLayout, Known, Line, LineName};

/// Every region starts on a cache line.
pub const ALIGNMENT: u64 = 64;

/// The head's tile is never smaller than this, so that scoring a prompt stays a matrix product.
const LEAST_TILE_ROWS: usize = 32;

/// What a back end needs, as pure functions: they run where the device is absent.
pub trait Sizing {
    fn fusions(&self) -> Fusions;

    /// Once it is packed.
    fn weight_bytes(&self, weight: &Weight) -> u64;

    fn element_bytes(&self, element: Element) -> u64;

    /// What an operator needs only while it runs.
    fn scratch_bytes(&self, graph: &Graph, node: &Node, limits: StepLimits) -> u64;

    /// One block of one KV head's keys and values.
    fn head_block_bytes(&self, attention: Attention) -> u64;

    /// How many planes of the cache hold one sequence's state for this operator.
    fn state_planes(&self, graph: &Graph, node: &Node, plane_bytes: u64) -> usize;

    fn sampler_bytes(&self, graph: &Graph, limits: StepLimits) -> u64;

    fn collective_bytes(&self, ranks: usize) -> u64;
}

/// The largest step. A smaller one uses a prefix of each buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StepLimits {
    pub tokens: usize,
    pub sequences: usize,
}

/// A stretch of an arena.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Region {
    pub offset: u64,
    pub bytes: u64,
}

#[derive(Clone, Debug)]
pub struct RankPlan {
    /// Sharded and fused.
    pub graph: Graph,
    pub limits: StepLimits,
    /// One for each of the graph's weights, end to end.
    pub weights: Vec<Region>,
    pub activations: Activations,
    pub cache: CacheLayout,
    /// In the cache's pool.
    pub blocks: u32,
    pub sampler_bytes: u64,
    pub collective_bytes: u64,
}

impl StepLimits {
    /// Rows whose logits exist at one time.
    pub fn tile_rows(self) -> usize {
        self.sequences.max(LEAST_TILE_ROWS).min(self.tokens)
    }

    pub fn rows(self, rows: Rows) -> usize {
        match rows {
            Rows::Tokens => self.tokens,
            Rows::Tile => self.tile_rows(),
        }
    }

    pub(crate) fn tensor_bytes(self, tensor: &Tensor, sizing: &dyn Sizing) -> u64 {
        self.rows(tensor.rows) as u64 * tensor.width as u64 * sizing.element_bytes(tensor.element)
    }
}

impl Region {
    pub fn end(self) -> u64 {
        self.offset.saturating_add(self.bytes)
    }

    pub fn range(self) -> Range<usize> {
        self.offset as usize..self.end() as usize
    }
}

impl RankPlan {
    /// Plans one rank's unfused graph, with no cache blocks yet.
    pub fn new(graph: Graph, sizing: &dyn Sizing, limits: StepLimits, in_place: bool) -> Self {
        let graph = graph.fuse(sizing.fusions());
        let mut end = 0;
        let place = |weight: &Weight| {
            let region = Region { offset: end, bytes: sizing.weight_bytes(weight).next_multiple_of(ALIGNMENT) };
            end = region.end();
            region
        };
        Self {
            limits,
            weights: graph.weights.iter().map(place).collect(),
            activations: Activations::plan(&graph, sizing, limits, in_place),
            cache: CacheLayout::new(&graph, sizing),
            blocks: 0,
            sampler_bytes: sizing.sampler_bytes(&graph, limits),
            collective_bytes: sizing.collective_bytes(graph.ranks),
            graph,
        }
    }

    /// The same sizes and offsets, over one rank's slices of a whole model of the planned shape.
    pub fn for_rank(&self, whole: &Graph, rank: usize, sizing: &dyn Sizing) -> Self {
        let plan = Self { graph: whole.shard(rank, self.graph.ranks).fuse(sizing.fusions()), ..self.clone() };
        let sizes = plan.graph.weights.iter().map(|weight| sizing.weight_bytes(weight).next_multiple_of(ALIGNMENT));
        assert!(sizes.eq(self.weights.iter().map(|region| region.bytes)), "a rank's weights differ from the plan");
        plan
    }

    pub fn weight_bytes(&self) -> u64 {
        self.weights.last().map_or(0, |region| region.end())
    }

    pub fn cache_bytes(&self) -> u64 {
        self.cache.block_bytes().saturating_mul(self.blocks.into())
    }

    /// The rank's lines of the ledger.
    pub fn lines(&self) -> Vec<Line> {
        let mut lines = vec![
            Line::new(LineName::Weights, self.weight_bytes(), Known::Exact),
            Line::new(LineName::KvCache, self.cache_bytes(), Known::Exact),
            Line::new(LineName::Activations, self.activations.bytes, Known::Exact),
            Line::new(LineName::Sampler, self.sampler_bytes, Known::Exact),
        ];
        if self.graph.ranks > 1 {
            lines.push(Line::new(LineName::Collectives, self.collective_bytes, Known::Exact));
        }
        lines
    }
}
