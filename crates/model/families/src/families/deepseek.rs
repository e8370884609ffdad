//! DeepSeek-V3: latent attention, and then a dense block, or experts that are routed by groups beside shared ones.
//!
//! Keys and values are never made for each head. The two halves of `kv_b_proj` go to the queries and to the outputs
//! instead, so that every head attends to the one latent that the cache holds.

use plimsoll_graph::{
    Attention, Form, Grouped, Heads, KvSource, Latent, Norm, Op, Part, PerHead, Route, Scoring, Span, Split, TensorId,
    Weight,
};

use crate::blocks::{Builder, Mlp, Projections};
use crate::config::{ModelConfig, most};
use crate::decoder::{Moe, read_chosen, read_mlp};
use crate::mtp::Mtp;
use crate::stack::{Defaults, Layer, LayerBlocks, Stack};
use crate::{CheckpointHints, Error, Model, rope};

const DEFAULTS: Defaults = Defaults {
    vocab: 129_280,
    hidden: 7168,
    width: 18432,
    layers: 61,
    heads: 128,
    kv_heads: None,
    head_dim: None,
    eps: 1e-6,
    theta: 1e4,
    max_positions: 4096,
};

/// The norms inside attention have this, whatever the config says.
const INNER_EPS: f32 = 1e-6;

struct Mla {
    heads: Heads,
    query_rank: Option<usize>,
    rank: usize,
    /// A head's values: those of a key that do not rotate, those that do, and those of a value.
    nope_dim: usize,
    rope_dim: usize,
    value: usize,
    scale: f32,
    interleaved: bool,
    bias: bool,
}

struct DeepSeek {
    mla: Mla,
    dense: Mlp,
    /// The first layer that has experts, unless none has.
    sparse: Option<(usize, SparseMlp)>,
}

struct SparseMlp {
    expert: Mlp,
    shared: Mlp,
    count: usize,
    chosen: usize,
    groups: usize,
    kept_groups: usize,
    renormalise: bool,
    scale: f32,
}

pub(super) fn build(config: &ModelConfig, hints: CheckpointHints) -> Result<Model, Error> {
    let mut stack = Stack::read(config, DEFAULTS, config.flag("tie_word_embeddings", false)?)?;
    let mla = Mla::read(config)?;
    let positions = rope::read(config, mla.rope_dim, DEFAULTS, rope::RopeOptions::default())?;
    stack.ropes.push(("rope_angles", positions.rope));
    let dense = read_mlp(config, DEFAULTS, "hidden_act", "silu")?;
    let first = config.index("first_k_dense_replace", 3)?;
    let drafting = config.index(config.spelling(["num_nextn_predict_layers", "num_mtp_layers"]), 1)?.min(most::LAYERS);
    let name = |part| stack.name(stack.layers, part);
    stack.mtp = (hints.drafts && drafting > 0).then(|| Mtp {
        layers: drafting,
        embedding_norm: name("enorm"),
        hidden_norm: name("hnorm"),
        projection: name("eh_proj"),
        is_hidden_first: false,
        prefix: name(""),
        final_norm: Some(name("shared_head.norm")),
    });
    let sparse = match first < stack.layers + usize::from(stack.mtp.is_some()) {
        true => Some((first, SparseMlp::read(config, dense, Moe::layout(&stack, hints, "mlp.experts"))?)),
        false => None,
    };
    let mut model = stack.build(DeepSeek { mla, dense, sparse }, positions.context, hints);
    // Beside the drafting layers that go unused, these have copies of the embedding and the head.
    model.skipped_modules.extend((stack.layers..stack.layers + drafting).map(|layer| stack.name(layer, "")));
    Ok(model)
}

impl LayerBlocks for DeepSeek {
    fn attention(&self, b: &mut Builder, layer: &Layer, x: TensorId) -> TensorId {
        self.mla.build(b, &layer.name("self_attn"), x, layer.angles[0])
    }

    fn mlp(&self, b: &mut Builder, layer: &Layer, x: TensorId) -> TensorId {
        match &self.sparse {
            Some((first, sparse)) if layer.index >= *first => sparse.build(b, layer, x),
            _ => b.mlp(&layer.name("mlp"), x, self.dense),
        }
    }
}

impl SparseMlp {
    fn read(config: &ModelConfig, dense: Mlp, projections: Projections) -> Result<Self, Error> {
        config.require_text("scoring_func", "sigmoid", "DeepSeek-V3's router scores with sigmoid")?;
        config.require_text("topk_method", "noaux_tc", "DeepSeek-V3's router picks with noaux_tc")?;
        if config.index("moe_layer_freq", 1)? != 1 {
            return Err(config.unsupported("moe_layer_freq", "every layer after the dense ones must have experts"));
        }
        let count = config.size(config.spelling(["num_local_experts", "n_routed_experts"]), 256, most::EXPERTS)?;
        let (groups, chosen) = (config.size("n_group", 8, Grouped::MOST_GROUPS)?, read_chosen(config, 8, count)?);
        let kept_groups = config.size("topk_group", 4, Grouped::MOST_GROUPS)?;
        if !count.is_multiple_of(groups) || (kept_groups < groups && count < 2 * groups) {
            let expected = format!("a count that divides the {count} experts into twos or more");
            return Err(config.invalid("n_group", &expected));
        }
        if kept_groups > groups || chosen > kept_groups * count / groups {
            let expected = format!("enough of the {groups} groups to hold {chosen} experts");
            return Err(config.invalid("topk_group", &expected));
        }
        let width = config.size("moe_intermediate_size", 2048, most::WIDTH)?;
        Ok(Self {
            expert: Mlp { projections, width, ..dense },
            shared: Mlp { width: width * config.size("n_shared_experts", 1, most::PICKS)?, ..dense },
            count,
            chosen,
            groups,
            kept_groups,
            renormalise: config.flag("norm_topk_prob", true)?,
            scale: config.positive("routed_scaling_factor", 2.5)? as f32,
        })
    }

    fn build(&self, b: &mut Builder, layer: &Layer, x: TensorId) -> TensorId {
        let Self { count, chosen, groups, kept_groups: kept, renormalise, scale, .. } = *self;
        let bias = b.table(layer.name("mlp.gate.e_score_correction_bias"), &[count]);
        let scoring = Scoring::Grouped(Grouped { bias, groups, kept, renormalise, scale });
        let picks = b.route(&layer.name("mlp.gate"), x, count, Route { chosen, shared: 0, scoring }, None);
        let routed = b.experts(&layer.name("mlp.experts"), [x, picks], self.expert, count, 0..chosen);
        let shared = b.mlp(&layer.name("mlp.shared_experts"), x, self.shared);
        b.add(routed, shared)
    }
}

impl Mla {
    fn read(config: &ModelConfig) -> Result<Self, Error> {
        let queries = config.size("num_attention_heads", DEFAULTS.heads, most::HEADS)?;
        let nope_dim = config.size("qk_nope_head_dim", 128, most::HEAD_DIM)?;
        let rope_dim = config.size("qk_rope_head_dim", 64, most::HEAD_DIM / 4)?;
        if rope_dim % 2 == 1 {
            return Err(config.invalid("qk_rope_head_dim", "an even number"));
        }
        Ok(Self {
            heads: Heads { queries, kv: 1 },
            query_rank: config.nullable_size("q_lora_rank", Some(1536), most::HIDDEN)?,
            rank: config.size("kv_lora_rank", 512, most::HEAD_DIM - rope_dim)?,
            nope_dim,
            rope_dim,
            value: config.size("v_head_dim", 128, most::HEAD_DIM)?,
            scale: (rope::score_scale(config)? / ((nope_dim + rope_dim) as f64).sqrt()) as f32,
            interleaved: config.flag("rope_interleave", true)?,
            bias: config.flag("attention_bias", false)?,
        })
    }

    fn build(&self, b: &mut Builder, block: &str, x: TensorId, angles: TensorId) -> TensorId {
        let Self { heads, rank, nope_dim, rope_dim, value, scale, interleaved, bias, .. } = *self;
        let name = |part: &str| format!("{block}.{part}");
        let norm_of = |b: &mut Builder, part: &str, width| Norm { eps: INNER_EPS, ..b.norm_of(&name(part), width) };
        let queries = match self.query_rank {
            None => b.module(&name("q_proj"), x, self.by_heads(nope_dim + rope_dim), false),
            Some(width) => {
                let x = b.module(&name("q_a_proj"), x, Span::replicated(width), bias);
                let norm = norm_of(b, "q_a_layernorm", width);
                let x = b.graph.push(name("q_a_layernorm"), Op::Norm(norm), &[x]);
                b.module(&name("q_b_proj"), x, self.by_heads(nope_dim + rope_dim), false)
            }
        };
        let latent = b.module(&name("kv_a_proj_with_mqa"), x, Span::replicated(rank + rope_dim), bias);
        let whole =
            Part::new(name("kv_b_proj.weight"), vec![heads.queries * (nope_dim + value), rank], Span::replicated(rank));
        let whole = Part { heads: Some(self.by_heads(1)), ..whole };
        let halves = [
            (Part { transposed: true, ..whole.clone() }, nope_dim),
            (Part { first_row: nope_dim, rows: Span::replicated(value), ..whole }, rank),
        ];
        let [for_keys, for_values] = halves.map(|(part, columns)| {
            let weight = Weight::new(Form::Matrix, vec![part], Span::replicated(columns));
            b.graph.weight(Weight { experts: heads.queries, ..weight })
        });
        let queries =
            b.graph.push(name("queries"), Op::PerHead(PerHead { weight: for_keys, kept: rope_dim }), &[queries]);
        let source = KvSource::Latent(Latent { norm: norm_of(b, "kv_a_layernorm", rank), interleaved });
        let op = Attention { scale, source, ..Attention::new(heads, rank + rope_dim) };
        let x = b.graph.push(block, Op::Attention(op), &[queries, angles, latent]);
        let x = b.graph.push(name("values"), Op::PerHead(PerHead { weight: for_values, kept: 0 }), &[x]);
        b.row_parallel(block, x, self.by_heads(value), Projections::ATTENTION.biased(bias))
    }

    fn by_heads(&self, each: usize) -> Span {
        Span::new(self.heads.queries * each, Split::Queries(self.heads))
    }
}
