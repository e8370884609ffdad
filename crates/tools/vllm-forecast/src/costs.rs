//! What one rank holds besides its cache, estimated from the tensors that are alive in each phase.

use plimsoll_planner::Case;

use crate::constants::*;
use crate::footprint::{LayerCache, LayerSizes};
use crate::run::{HOPPER, ModelRunner, VllmRun};
use crate::stage::PipelineStage;
use crate::version::since;

/// Bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Costs {
    /// Taken before vLLM looks at the free memory: by other programs, the CUDA context and NCCL.
    pub others: f64,
    pub context: f64,
    pub nccl: f64,

    pub weights: f64,
    /// Beyond the weights, and only while they load.
    pub loading: f64,

    /// Taken by the end of the profile run, and kept.
    pub non_torch: f64,
    pub all_reduce: f64,
    pub penalty_table: f64,
    pub expert_workspace: f64,

    /// Peaks, of which one is alive at a time.
    pub compiling: f64,
    pub step: f64,
    pub logprobs: f64,
    /// The largest buffer of logits, which is a part of `step`.
    pub logits: f64,

    /// Taken after the cache is allocated.
    pub graphs: f64,
    pub attention_workspace: f64,
    /// What vLLM expects those two to be.
    pub graphs_estimate: f64,
}

impl Costs {
    /// On a card that no other program uses.
    pub fn new(run: &VllmRun, stage: &PipelineStage, leads_stage: bool, case: Case) -> Self {
        let (card, peak) = (&run.setup.card, factor(case, PEAK_RANGE));
        let rank = RankCosts { run, stage, has_logits: run.runner != ModelRunner::V0 || leads_stage };
        let (tokens, (non_torch, all_reduce)) = (run.step_tokens as f64, rank.outside_torch());
        let is_lasting = run.since(since::LASTING_EXPERT_WORKSPACE) && !stage.weights.has_mxfp4;
        let workspace = rank.expert_workspace(tokens);
        let (lasting, passing) = if is_lasting { (workspace, 0.0) } else { (0.0, workspace) };
        let (encoding, encoded) = rank.tower();
        let forward =
            rank.forward(tokens).max(passing + rank.hidden(tokens) * HIDDEN_TENSORS).max(rank.latent_prefill());
        let attention_workspace = if run.uses_flashinfer() { FLASHINFER_WORKSPACE } else { 0.0 };
        let (graphs, estimate) = rank.graphs();
        let nccl = if card.nvlink { NCCL_NVLINK } else { NCCL_PCIE };
        let estimate = estimate * factor(case, GRAPHS_RANGE) + attention_workspace;
        Self {
            others: 0.0,
            context: (CONTEXT + CONTEXT_SHARE * card.total_bytes as f64) * factor(case, CONTEXT_RANGE),
            nccl: if run.cards() > 1 { nccl * factor(case, COLLECTIVES_RANGE) } else { 0.0 },
            weights: stage.weights.bytes() as f64 * factor(case, WEIGHTS_RANGE),
            loading: if run.since(since::QUANTISING_BY_LAYER) { 0.0 } else { stage.weights.quantised_away as f64 },
            non_torch: non_torch * factor(case, NON_TORCH_RANGE),
            all_reduce: all_reduce * factor(case, COLLECTIVES_RANGE),
            penalty_table: if run.runner == ModelRunner::V2 { rank.logit_count() * PENALTY_TABLE } else { 0.0 },
            expert_workspace: lasting * peak,
            compiling: rank.compiling(),
            step: (forward.max(rank.sampling()) + encoded).max(encoding) * peak,
            logprobs: rank.logprobs() * peak,
            logits: rank.logit_count()
                * if rank.has_logits { 4.0 } else { run.element_bytes as f64 / run.tensor_ranks as f64 },
            graphs: graphs * factor(case, GRAPHS_RANGE),
            attention_workspace,
            graphs_estimate: if run.charges_graphs() { estimate } else { 0.0 },
        }
    }

    pub fn before_start(&self) -> f64 {
        self.others + self.context + self.nccl
    }

    /// What stays once the profile run is over.
    pub fn lasting(&self) -> f64 {
        self.weights + self.non_torch + self.all_reduce + self.penalty_table + self.expert_workspace
    }

    pub fn profile_peak(&self) -> f64 {
        self.step.max(self.compiling)
    }

    pub fn after_cache(&self) -> f64 {
        self.graphs + self.attention_workspace
    }
}

struct RankCosts<'a> {
    run: &'a VllmRun<'a>,
    stage: &'a PipelineStage,
    /// V0 gathers the logits on the first rank of a stage, and V1 on all of them.
    has_logits: bool,
}

impl RankCosts<'_> {
    fn outside_torch(&self) -> (f64, f64) {
        let (run, card) = (self.run, &self.run.setup.card);
        let non_torch = match card.capability >= HOPPER && card.nvlink {
            true if run.since(since::LARGER_RUNTIME) && run.runner == ModelRunner::V1 => NON_TORCH_HOPPER_LATER,
            true => NON_TORCH_HOPPER,
            false => NON_TORCH,
        };
        let all_reduce = match card.nvlink {
            _ if run.tensor_ranks == 1 => 0.0,
            true if card.capability >= HOPPER && run.since(since::SYMMETRIC_MEMORY) => ALL_REDUCE_SYMMETRIC,
            true => ALL_REDUCE_NVLINK,
            false => ALL_REDUCE_PCIE,
        };
        (non_torch, all_reduce)
    }

    /// One tensor of the hidden width.
    fn hidden(&self, tokens: f64) -> f64 {
        tokens * (self.run.setup.model.decoder.hidden * self.run.element_bytes) as f64
    }

    fn widest(&self, width: impl Fn(&LayerSizes) -> u64) -> f64 {
        self.stage.layers.iter().map(width).max().unwrap_or(0) as f64 * self.run.element_bytes as f64
    }

    /// The gate, the up projection and their product, in the widest dense block.
    fn forward(&self, tokens: f64) -> f64 {
        let ranks = self.run.tensor_ranks;
        let hidden_tensors = HIDDEN_TENSORS + f64::from(u8::from(ranks > 1));
        3.0 * tokens * self.widest(|layer| layer.dense_width / ranks) + hidden_tensors * self.hidden(tokens)
    }

    /// Two buffers with a row for each choice of an expert. Data-parallel replicas pool their tokens.
    fn expert_workspace(&self, tokens: f64) -> f64 {
        let (sharding, hidden) = (self.run.sharding(), self.run.setup.model.decoder.hidden);
        let ranks = if sharding.expert_parallel { 1 } else { sharding.expert_ranks };
        let values = |layer: &LayerSizes| {
            layer.experts.map_or(0, |experts| {
                experts.per_token * (hidden.max(experts.width / ranks) + hidden.max(2 * experts.width / ranks))
            })
        };
        tokens * self.run.replicas as f64 * self.widest(values)
    }

    fn latent_prefill(&self) -> f64 {
        let heads = |layer: &LayerSizes| {
            if matches!(layer.cache, LayerCache::Latent { .. }) { layer.heads / self.run.tensor_ranks } else { 0 }
        };
        LATENT_PREFILL_TOKENS.min(8.0 * self.run.context as f64) * LATENT_HEAD_VALUES * self.widest(heads)
    }

    /// A model with a vision tower looks its tokens up outside the compiled code.
    fn compiling(&self) -> f64 {
        let run = self.run;
        let is_copied = run.compiles() && run.since(since::COMPILE_COPIES_EMBEDDING) && !run.setup.warm_compile_cache;
        match is_copied && self.stage.is_first && run.tower().is_none() {
            true => {
                self.stage.weights.largest_embedding as f64
                    + HIDDEN_TENSORS_COMPILING * self.hidden(run.step_tokens as f64)
            }
            false => 0.0,
        }
    }

    /// The peak of encoding as many of the largest images as a step may hold, and their outputs, which stay cached.
    fn tower(&self) -> (f64, f64) {
        let run = self.run;
        let Some(tower) = run.tower().filter(|_| self.stage.is_first && !run.args.skip_tower_profile) else {
            return (0.0, 0.0);
        };
        let images = (run.step_tokens / tower.image_tokens)
            .min(run.sequences * (run.context / tower.image_tokens))
            .max(1) as f64;
        let values = 2.0 * (tower.width / run.tensor_ranks) as f64 + HIDDEN_TENSORS_TOWER * tower.hidden as f64;
        (
            images * tower.image_patches as f64 * values * run.element_bytes as f64,
            self.hidden(images * tower.image_tokens as f64),
        )
    }

    fn logit_count(&self) -> f64 {
        if self.stage.is_last { (self.run.sequences * self.run.setup.model.decoder.vocab) as f64 } else { 0.0 }
    }

    fn sampling(&self) -> f64 {
        let (run, element) = (self.run, self.run.element_bytes as f64);
        let added = match run.runner {
            _ if !self.stage.is_last => return 0.0,
            _ if !self.has_logits => return self.logit_count() * element / run.tensor_ranks as f64,
            ModelRunner::V2 if !run.since(since::FULL_SAMPLER_PROFILED) => SAMPLER_PLAIN,
            _ if run.since(since::SORT_FREE_SAMPLER) => SAMPLER_SORT_FREE,
            _ => SAMPLER_SORTING,
        };
        let base = if run.runner == ModelRunner::V2 { 0.0 } else { SAMPLER_BASE };
        let bytes = (element + added).max(run.draft_tokens() as f64 * SAMPLER_DRAFT + element);
        self.logit_count() * bytes + self.hidden(run.step_tokens as f64) + base
    }

    /// The warm-up that sizes a measured cache asks for prompt logprobs. Gathering them makes a third copy.
    fn logprobs(&self) -> f64 {
        let run = self.run;
        let rows = LOGPROB_ROWS.min(run.step_tokens.min(run.context) as f64);
        let copies = if !self.stage.is_last {
            0.0
        } else if run.tensor_ranks > 1 {
            3.0
        } else {
            2.0
        };
        copies * rows * (run.setup.model.decoder.vocab * run.element_bytes) as f64
    }

    /// What they take, and what vLLM expects them to.
    fn graphs(&self) -> (f64, f64) {
        let (run, (sizes, largest)) = (self.run, self.run.graph_sizes());
        let [actual, expected] = match run.runner {
            _ if sizes == 0 => return (0.0, 0.0),
            ModelRunner::V0 => [GRAPH_LAYER_LEAN; 2],
            ModelRunner::V2 if run.since(since::RUNNER_V2) => [GRAPH_LAYER_LEAN, GRAPH_LAYER_LEAN_ESTIMATE],
            _ if run.setup.card.capability >= HOPPER && run.setup.card.nvlink => [GRAPH_LAYER_HOPPER; 2],
            _ => [GRAPH_LAYER; 2],
        };
        let weight = |layer: &LayerSizes| if layer.experts.is_some() { GRAPH_EXPERTS_FACTOR } else { 1.0 };
        let captured = sizes as f64 * self.stage.layers.iter().map(weight).sum::<f64>();
        let fixed = GRAPHS_BASE + self.forward(largest as f64);
        (fixed + captured * actual, fixed + captured * expected)
    }
}
