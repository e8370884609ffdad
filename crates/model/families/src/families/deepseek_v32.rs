//! DeepSeek-V3.2 and GLM-5 are DeepSeek-V3 with sparse attention: an indexer picks the tokens that each token sees. In
//! GLM, a layer may take the picks of the one before.

use std::cell::Cell;

use plimsoll_graph::{Indexer, Op, Part, Span, TensorId};

use super::deepseek::{self, Mlps, build_with_mtp};
use crate::blocks::Builder;
use crate::config::{ModelConfig, most};
use crate::decoder::read_mlp;
use crate::latent::{Mla, MlaDefaults};
use crate::router::SigmoidRouter;
use crate::stack::{Defaults, Layer, LayerBlocks, Stack};
use crate::{CheckpointHints, Error, Model, rope};

const KEY_EPS: f32 = 1e-6;
const MOST_CHOSEN: usize = 1 << 16;

struct Variant {
    defaults: Defaults,
    latent: MlaDefaults,
    router: SigmoidRouter,
    index_heads: usize,
    /// Of the indexer.
    interleaved: bool,
}

const DEEPSEEK: Variant = Variant {
    defaults: Defaults { max_positions: 163_840, ..deepseek::DEFAULTS },
    latent: deepseek::LATENT,
    router: deepseek::ROUTER,
    index_heads: 64,
    interleaved: false,
};
const GLM: Variant = Variant {
    defaults: Defaults {
        vocab: 154_880,
        hidden: 6144,
        width: 12288,
        layers: 78,
        eps: 1e-5,
        max_positions: 202_752,
        ..deepseek::DEFAULTS
    },
    latent: MlaDefaults { heads: 64, query_rank: 2048, rank: 512, nope_dim: 192, value: 256 },
    router: SigmoidRouter { groups: 1, kept_groups: 1, ..deepseek::ROUTER },
    index_heads: 32,
    interleaved: true,
};

struct Sparse {
    mla: Mla,
    mlps: Mlps,
    indexer: Indexer,
    /// For each layer, whether it takes the latest picks.
    shares: Vec<bool>,
    latest: Cell<Option<TensorId>>,
}

pub(super) fn deepseek(config: &ModelConfig, hints: CheckpointHints) -> Result<Model, Error> {
    build(config, hints, DEEPSEEK)
}

pub(super) fn glm(config: &ModelConfig, hints: CheckpointHints) -> Result<Model, Error> {
    build(config, hints, GLM)
}

fn build(config: &ModelConfig, hints: CheckpointHints, variant: Variant) -> Result<Model, Error> {
    config.require("mlp_bias", false, "this family's MLPs have no bias")?;
    let mut stack = Stack::read(config, variant.defaults, config.flag("tie_word_embeddings", false)?)?;
    // Both names have been saved for the one kind.
    config.layer_kinds("layer_types", stack.layers, ["indexed_attention", "deepseek_sparse_attention"])?;
    let mla = Mla::read(config, rope::score_scale(config)?, variant.latent)?;
    let indexer = Indexer {
        heads: config.size("index_n_heads", variant.index_heads, most::HEADS)?,
        head_dim: config.size("index_head_dim", 128, most::HEAD_DIM)?,
        chosen: config.size("index_topk", 2048, MOST_CHOSEN)?,
        interleaved: config.flag("indexer_rope_interleave", variant.interleaved)?,
    };
    if !mla.has_low_rank_queries() {
        return Err(config.invalid("q_lora_rank", "a whole number"));
    } else if indexer.head_dim < mla.rope_dim {
        return Err(config.invalid("index_head_dim", &format!("at least the {} values that rotate", mla.rope_dim)));
    }
    let positions = rope::read(config, mla.rope_dim, variant.defaults, rope::RopeOptions::default())?;
    stack.ropes.push(("rope_angles", positions.rope));
    let (shares, listed) = (
        read_sharing(config, stack.layers)?,
        config.layer_kinds("mlp_layer_types", stack.layers, ["dense", "sparse"])?,
    );
    let (dense, first) =
        (read_mlp(config, variant.defaults, "hidden_act", "silu")?, config.index("first_k_dense_replace", 3)?);
    let is_sparse = |layer| listed.as_ref().map_or(layer >= first, |listed| listed.get(layer) != Some(&false));
    build_with_mtp(config, hints, stack, positions.context, |stack| {
        let mlps = Mlps::read(config, hints, stack, dense, (variant.router, 2048), is_sparse)?;
        Ok(Sparse { mla, mlps, indexer, shares, latest: Cell::new(None) })
    })
}

/// As a list, as a pattern of letters, or as a period.
fn read_sharing(config: &ModelConfig, layers: usize) -> Result<Vec<bool>, Error> {
    let key = config.spelling(["indexer_types", config.spelling(["index_topk_pattern", "index_topk_freq"])]);
    let shares = if key == "index_topk_freq" {
        let (period, offset) = (config.index(key, 1)?.max(1), config.index("index_skip_topk_offset", 2)?);
        (1..=layers).map(|layer| !layer.saturating_sub(offset).is_multiple_of(period)).collect()
    } else if let Ok(Some(letters)) = config.text(key) {
        if letters.len() != layers || letters.contains(|letter| !"FS".contains(letter)) {
            return Err(config.invalid(key, &format!("F or S for each of the {layers} layers")));
        }
        letters.chars().map(|letter| letter == 'S').collect()
    } else {
        config.layer_kinds(key, layers, ["full", "shared"])?.unwrap_or_default()
    };
    if shares.first() == Some(&false) {
        Ok(shares)
    } else {
        Err(config.invalid(key, "such that the first layer has an indexer"))
    }
}

impl Sparse {
    /// Positive factors change no choice, so the scores' two are left out.
    fn pick(&self, b: &mut Builder, layer: &Layer, x: TensorId, asked: TensorId) -> TensorId {
        let (Indexer { heads, head_dim, .. }, name) =
            (self.indexer, |part| layer.name(&format!("self_attn.indexer.{part}")));
        let queries = b.module(&name("wq_b"), asked, Span::replicated(heads * head_dim), false);
        let key = b.module(&name("wk"), x, Span::replicated(head_dim), false);
        let key = b.layer_norm_with(&name("k_norm"), key, true, KEY_EPS);
        let part = Part::new(name("weights_proj.weight"), vec![heads, layer.stack.hidden], Span::replicated(heads));
        let weights = b.project(name("weights_proj"), x, vec![part], true);
        b.graph.push(name("picks"), Op::Index(self.indexer), &[queries, key, weights, layer.angles[0]])
    }
}

impl LayerBlocks for Sparse {
    fn attention(&self, b: &mut Builder, layer: &Layer, x: TensorId) -> TensorId {
        self.mla.build_sparse(b, &layer.name("self_attn"), x, layer.angles[0], |b, asked| {
            if self.shares.get(layer.index) != Some(&true) {
                self.latest.set(Some(self.pick(b, layer, x, asked)));
            }
            self.latest.get()
        })
    }

    fn mlp(&self, b: &mut Builder, layer: &Layer, x: TensorId) -> TensorId {
        self.mlps.build(b, layer, x)
    }
}
