//! DeepSeek-V3: latent attention, and then a dense block, or experts that are routed by groups beside shared ones.
//!
//! Keys and values are never made for each head. The two halves of `kv_b_proj` go to the queries and to the outputs
//! instead, so that every head attends to the one latent that the cache holds.

use plimsoll_graph::{
    Attention, Form, Grouped, Heads, Latent, Norm, Op, Part, PerHead, Route, Scoring, Source, Span, Split, TensorId,
    Weight,
};

use super::qwen;
use crate::blocks::{Builder, Mlp, Projections};
use crate::config::{Config, most};
use crate::decoder::{Defaults, Moe, read_activation, read_chosen};
use crate::{Error, Hints, Model, rope};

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
    /// A head's values: those of a key that do not turn, those that do, and those of a value.
    plain: usize,
    turned: usize,
    value: usize,
    scale: f32,
    interleaved: bool,
    bias: bool,
}

pub(super) fn build(config: &Config, hints: Hints) -> Result<Model, Error> {
    let vocab = config.size("vocab_size", DEFAULTS.vocab, most::VOCAB)?;
    let hidden = config.size("hidden_size", DEFAULTS.hidden, most::HIDDEN)?;
    let layers = config.size("num_hidden_layers", DEFAULTS.layers, most::LAYERS)?;
    let mla = Mla::read(config)?;
    let positions = rope::read(config, mla.turned, DEFAULTS, rope::Options::default())?;
    let dense = Mlp {
        projections: Projections::MLP,
        width: config.size("intermediate_size", DEFAULTS.width, most::WIDTH)?,
        activation: read_activation(config, "hidden_act", "silu")?,
    };
    let width = config.size("moe_intermediate_size", 2048, most::WIDTH)?;
    let shared = Mlp { width: width * config.size("n_shared_experts", 1, most::PICKS)?, ..dense };
    let fused = (0..layers).any(|layer| (hints.has)(&format!("model.layers.{layer}.mlp.experts.gate_up_proj")));
    let expert = Mlp { projections: if fused { Moe::FUSED } else { qwen::EXPERTS }, width, ..dense };
    let first_sparse = config.index("first_k_dense_replace", 3)?;

    let mut b = Builder::new(vocab, hidden, config.positive("rms_norm_eps", DEFAULTS.eps)?);
    let embedding = b.token_table("model.embed_tokens", vocab);
    let angles = b.angles("rope_angles", positions.rope);
    let mut h = b.embed(embedding);
    for index in 0..layers {
        let name = |part: &str| format!("model.layers.{index}.{part}");
        let x = b.norm(&name("input_layernorm"), h);
        let x = mla.build(&mut b, &name("self_attn"), x, angles);
        h = b.add(h, x);
        let x = b.norm(&name("post_attention_layernorm"), h);
        let x = if index < first_sparse {
            b.mlp(&name("mlp"), x, dense)
        } else {
            let (count, route) = read_route(config, &mut b, &name("mlp.gate"))?;
            let picks = b.route(&name("mlp.gate"), x, count, route);
            let routed = b.experts(&name("mlp.experts"), [x, picks], expert, count, 0..route.chosen);
            let shared = b.mlp(&name("mlp.shared_experts"), x, shared);
            b.add(routed, shared)
        };
        h = b.add(h, x);
    }
    let h = b.norm("model.norm", h);
    let head = if config.flag("tie_word_embeddings", false)? { embedding } else { b.token_table("lm_head", vocab) };
    let mut model = Model::new(b.head(head, h), positions.max_context);
    // The layers that draft tokens for speculative decoding.
    let drafting = config.index("num_nextn_predict_layers", 1)?.min(most::LAYERS);
    model.skipped_modules.extend((layers..layers + drafting).map(|layer| format!("model.layers.{layer}.")));
    Ok(model)
}

/// The count of routed experts, and how the router of this name picks among them.
fn read_route(config: &Config, b: &mut Builder, name: &str) -> Result<(usize, Route), Error> {
    config.require_text("scoring_func", "sigmoid", "DeepSeek-V3's router scores with sigmoid")?;
    config.require_text("topk_method", "noaux_tc", "DeepSeek-V3's router picks with noaux_tc")?;
    if config.index("moe_layer_freq", 1)? != 1 {
        return Err(config.unsupported("moe_layer_freq", "every layer after the dense ones must have experts"));
    }
    let count = config.size("n_routed_experts", 256, most::EXPERTS)?;
    let (groups, chosen) = (config.size("n_group", 8, Grouped::MOST_GROUPS)?, read_chosen(config, 8, count)?);
    let kept = config.size("topk_group", 4, Grouped::MOST_GROUPS)?;
    if !count.is_multiple_of(groups) || (kept < groups && count < 2 * groups) {
        return Err(config.invalid("n_group", &format!("a count that divides the {count} experts into twos or more")));
    }
    if kept > groups || chosen > kept * count / groups {
        return Err(config.invalid("topk_group", &format!("enough of the {groups} groups to hold {chosen} experts")));
    }
    let scoring = Scoring::Grouped(Grouped {
        bias: b.table(format!("{name}.e_score_correction_bias"), &[count]),
        groups,
        kept,
        renormalise: config.flag("norm_topk_prob", true)?,
        scale: config.positive("routed_scaling_factor", 2.5)? as f32,
    });
    Ok((count, Route { chosen, shared: 0, scoring }))
}

impl Mla {
    fn read(config: &Config) -> Result<Self, Error> {
        let queries = config.size("num_attention_heads", DEFAULTS.heads, most::HEADS)?;
        let plain = config.size("qk_nope_head_dim", 128, most::HEAD_DIM)?;
        let turned = config.size("qk_rope_head_dim", 64, most::HEAD_DIM / 4)?;
        if turned % 2 == 1 {
            return Err(config.invalid("qk_rope_head_dim", "an even number"));
        }
        Ok(Self {
            heads: Heads { queries, kv: 1 },
            query_rank: config.nullable_size("q_lora_rank", Some(1536), most::HIDDEN)?,
            rank: config.size("kv_lora_rank", 512, most::HEAD_DIM - turned)?,
            plain,
            turned,
            value: config.size("v_head_dim", 128, most::HEAD_DIM)?,
            scale: (rope::sharpness(config)? / ((plain + turned) as f64).sqrt()) as f32,
            interleaved: config.flag("rope_interleave", true)?,
            bias: config.flag("attention_bias", false)?,
        })
    }

    fn build(&self, b: &mut Builder, block: &str, x: TensorId, angles: TensorId) -> TensorId {
        let Self { heads, rank, plain, turned, value, scale, interleaved, bias, .. } = *self;
        let name = |part: &str| format!("{block}.{part}");
        let norm_of = |b: &mut Builder, part: &str, width| Norm { eps: INNER_EPS, ..b.norm_of(&name(part), width) };
        let queries = match self.query_rank {
            None => b.module(&name("q_proj"), x, self.by_heads(plain + turned), false),
            Some(width) => {
                let x = b.module(&name("q_a_proj"), x, Span::replicated(width), bias);
                let norm = norm_of(b, "q_a_layernorm", width);
                let x = b.graph.push(name("q_a_layernorm"), Op::Norm(norm), &[x]);
                b.module(&name("q_b_proj"), x, self.by_heads(plain + turned), false)
            }
        };
        let latent = b.module(&name("kv_a_proj_with_mqa"), x, Span::replicated(rank + turned), bias);
        let whole =
            Part::new(name("kv_b_proj.weight"), vec![heads.queries * (plain + value), rank], Span::replicated(rank));
        let whole = Part { heads: Some(self.by_heads(1)), ..whole };
        let halves = [
            (Part { transposed: true, ..whole.clone() }, plain),
            (Part { first_row: plain, rows: Span::replicated(value), ..whole }, rank),
        ];
        let [for_keys, for_values] = halves.map(|(part, columns)| {
            let weight = Weight::new(Form::Matrix, vec![part], Span::replicated(columns));
            b.graph.weight(Weight { experts: heads.queries, ..weight })
        });
        let queries =
            b.graph.push(name("queries"), Op::PerHead(PerHead { weight: for_keys, kept: turned }), &[queries]);
        let source = Source::Latent(Latent { norm: norm_of(b, "kv_a_layernorm", rank), interleaved });
        let op = Attention { scale, source, ..Attention::new(heads, rank + turned) };
        let x = b.graph.push(block, Op::Attention(op), &[queries, angles, latent]);
        let x = b.graph.push(name("values"), Op::PerHead(PerHead { weight: for_values, kept: 0 }), &[x]);
        b.narrow(block, x, self.by_heads(value), Projections::ATTENTION.biased(bias))
    }

    fn by_heads(&self, each: usize) -> Span {
        Span::new(self.heads.queries * each, Split::Queries(self.heads))
    }
}
