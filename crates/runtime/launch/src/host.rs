//! The ledger's lines for the process itself. They are formulas, so that `plan` and `serve` agree.

use plimsoll_cpu::CpuSizing;
use plimsoll_engine::Service;
use plimsoll_graph::WeightType;
use plimsoll_http::{Caps, Limits, RegistryLimits};
use plimsoll_planner::{HostSizes, KIB, Known, Line, MIB, RankPlan};

/// The pages of the program and its libraries that serving touches.
const CODE_BYTES: u64 = 18 * MIB;
/// Their data, the main thread, and what a download leaves on the heap.
const PROGRAM_BYTES: u64 = 4 * MIB;
/// Log lines on their way to standard error.
pub const LOG_BYTES: u64 = 256 * KIB;
/// A compute thread's stack, as far as loading touches it.
const THREAD_BYTES: u64 = 128 * KIB;
/// A node or a weight of the graph, with its names, its plan and its entry in the checkpoint's index.
const GRAPH_ENTRY_BYTES: u64 = 2 * KIB;
/// A section of an adapter, in each copy of the graph and while a slot is filled.
const SECTION_BYTES: u64 = KIB;
/// The kernel keeps 8 bytes for each page of 4 KiB, and a cgroup is charged for them.
const BYTES_FOR_A_PAGE_TABLE_BYTE: u64 = 512;
/// A compute thread's whole stack, with its guard.
const STACK_BYTES: u64 = 576 * KIB;
/// The stacks of a rank's other threads are as large as this many.
const RANK_THREADS: u64 = 10;
/// For the stacks of the process's other threads, and lists that have room to grow.
const SPARE_ADDRESS_BYTES: u64 = 48 * MIB;

/// What the host's lines depend on, besides the plan.
#[derive(Clone, Copy)]
pub struct Host {
    pub sizing: CpuSizing,
    pub local_ranks: usize,
    pub prefix_caching: bool,
    pub mpi: Option<(u64, Known)>,
    pub caps: Caps,
    pub adapters: RegistryLimits,
}

impl Host {
    pub fn lines(&self, plan: &RankPlan, context: usize) -> Vec<Line> {
        // The tokenizer is parsed before any weight is loaded, so its peak may use their room.
        let loading = plimsoll_http::tokenizer_load_bytes(plan.graph.vocab).saturating_sub(plan.weight_bytes());
        let front_end = self.front_end_bytes(plan, context).max(loading);
        let fence = plimsoll_http::fence_bytes(&self.limits(plan, context));
        let runtime = self.runtime_bytes(plan, context);
        HostSizes { runtime, front_end, fence, staging: None, libraries: None, mpi: self.mpi }.lines()
    }

    /// The same where the arenas are on cards. `libraries` is what NVIDIA's were found to take, once they have started.
    pub fn lines_beside_cards(&self, plan: &RankPlan, context: usize, libraries: Option<u64>) -> Vec<Line> {
        let (ranks, (pinned, heap)) = (self.local_ranks as u64, plimsoll_cuda::host_bytes(plan, self.sizing.threads));
        let runtime = self.runtime_bytes(plan, context).saturating_sub(ranks.saturating_mul(page_table_bytes(plan)));
        let runtime = runtime.saturating_add(ranks * heap);
        let front_end = self.front_end_bytes(plan, context).max(plimsoll_http::tokenizer_load_bytes(plan.graph.vocab));
        let fence = plimsoll_http::fence_bytes(&self.limits(plan, context));
        let estimate = plimsoll_cuda::host_library_bytes(ranks, plan.graph.ranks);
        let libraries = Some(libraries.map_or((estimate, Known::Estimated), |bytes| (bytes, Known::Measured)));
        HostSizes { runtime, front_end, fence, staging: Some(ranks * pinned), libraries, mpi: self.mpi }.lines()
    }

    /// The most heap that the process should hold once the tokenizer is loaded, and before it takes its arenas.
    pub fn startup_bytes(&self, plan: &RankPlan, context: usize) -> u64 {
        let mpi = self.mpi.map_or(0, |(bytes, _)| bytes);
        self.runtime_bytes(plan, context) - CODE_BYTES + plimsoll_http::tokenizer_bytes(plan.graph.vocab) + mpi
    }

    /// What `ulimit -v` and `-d` count beyond the ledger, whose lines have only the pages that get touched.
    pub fn untouched_bytes(&self, vocab: usize) -> u64 {
        let rank = (self.sizing.threads as u64 + RANK_THREADS) * STACK_BYTES;
        // The heap keeps its addresses after the tokenizer's parser has freed them.
        self.local_ranks as u64 * rank + SPARE_ADDRESS_BYTES + plimsoll_http::tokenizer_load_bytes(vocab)
    }

    pub fn limits(&self, plan: &RankPlan, context: usize) -> Limits {
        let weight_bytes = plan.weight_bytes().saturating_mul(plan.graph.ranks as u64);
        let kv_tokens = u64::from(plan.blocks) * plimsoll_scheduler::BLOCK_TOKENS as u64;
        Limits {
            vocab: plan.graph.vocab,
            weight_bytes,
            max_model_len: context,
            max_num_seqs: plan.limits.sequences,
            kv_tokens: kv_tokens.min((plan.limits.sequences as u64).saturating_mul(context as u64)),
            draft_masks: plan.speculation().draws as usize,
            pooled_width: plan.pooling().map(|pooling| pooling.width),
            caps: self.caps,
        }
    }

    pub fn service(&self, plan: &RankPlan, context: usize) -> Service {
        plan.pooling().map_or_else(|| Service::Generation(self.scheduler(plan, context)), Service::Pooling)
    }

    fn scheduler(&self, plan: &RankPlan, context: usize) -> plimsoll_scheduler::Config {
        plimsoll_scheduler::Config {
            groups: plan.cache.groups.clone(),
            blocks: plan.blocks,
            max_num_seqs: plan.limits.sequences as u32,
            max_num_batched_tokens: plan.limits.tokens as u32,
            max_model_len: context as u32,
            prefix_caching: self.prefix_caching,
            speculation: plan.speculation(),
        }
    }

    /// No request is served yet while a quantised checkpoint is read, so its buffers have their room.
    fn front_end_bytes(&self, plan: &RankPlan, context: usize) -> u64 {
        let is_packed = plan
            .graph
            .weights
            .iter()
            .any(|weight| matches!(weight.stored, WeightType::Packed(_) | WeightType::Lossless));
        let threads = self.sizing.threads.saturating_mul(self.local_ranks);
        let reading = if is_packed { plimsoll_weights::reading_bytes(threads) } else { 0 };
        let serving = plimsoll_http::front_end_bytes(&self.limits(plan, context));
        serving.max(plimsoll_http::tokenizer_bytes(plan.graph.vocab) + reading)
    }

    /// Each rank reads an adapter for itself, and so does the front end if it may load one while it serves.
    fn adapter_bytes(&self, plan: &RankPlan) -> u64 {
        let Some(slots) = &plan.graph.adapters else { return 0 };
        let reader = plimsoll_adapters::reading_bytes(slots) + slots.sections.len() as u64 * SECTION_BYTES;
        let rows = (3 * plan.limits.tokens * size_of::<u32>()) as u64;
        self.local_ranks as u64 * (reader + rows) + u64::from(self.adapters.may_load) * reader + self.adapters.bytes()
    }

    fn runtime_bytes(&self, plan: &RankPlan, context: usize) -> u64 {
        let graph = &plan.graph;
        let rank = self.sizing.threads as u64 * THREAD_BYTES
            + (graph.nodes.len() + graph.weights.len()) as u64 * GRAPH_ENTRY_BYTES
            + 2 * (plan.limits.tokens * size_of::<u32>()) as u64
            + self.sizing.sampler_shape(graph, plan.limits).map_or(0, |it| plimsoll_sampler::heap_bytes(&it) as u64)
            + page_table_bytes(plan);
        let engine = plimsoll_engine::bookkeeping_bytes(&self.service(plan, context), graph.ranks);
        let drafter = graph.drafter.filter(|drafter| graph.features().is_some() && drafter.vocab < graph.vocab);
        let token_map = drafter.map_or(0, |drafter| (drafter.vocab * size_of::<u32>()) as u64);
        let process = CODE_BYTES + PROGRAM_BYTES + LOG_BYTES + engine + token_map + self.adapter_bytes(plan);
        rank.saturating_mul(self.local_ranks as u64).saturating_add(process)
    }
}

fn page_table_bytes(plan: &RankPlan) -> u64 {
    Line::sum(&plan.lines()) / BYTES_FOR_A_PAGE_TABLE_BYTE
}
