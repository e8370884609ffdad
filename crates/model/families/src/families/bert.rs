//! BERT. RoBERTa starts its positions later and has another classifier, and MPNet also adds biases by distance.

use plimsoll_graph::Attention;

use crate::blocks::{Mlp, Projections, Stored};
use crate::config::{ModelConfig, most};
use crate::encoder::{Encoder, EncoderNames, read_both_ways, read_encoder_activation};
use crate::pooled::PooledBody;
use crate::stack::{Defaults, Stack};
use crate::{Error, MAX_CONTEXT};

pub(super) const DEFAULTS: Defaults = Defaults {
    vocab: 30522,
    hidden: 768,
    width: 3072,
    layers: 12,
    heads: 12,
    kv_heads: None,
    head_dim: None,
    eps: 1e-12,
    theta: 1e4,
    max_positions: 512,
};

pub(super) const NAMES: EncoderNames = EncoderNames {
    prefix: "bert.",
    embedding_norm: "embeddings.LayerNorm",
    layers: "encoder.layer",
    attention: "attention",
    projections: Projections::new(
        Stored::Apart(&["self.query.weight", "self.key.weight", "self.value.weight"]),
        "output.dense.weight",
    )
    .biased(true),
    norms: ["attention.output.LayerNorm", "output.LayerNorm"],
    classifier: ["pooler.dense", "classifier"],
};

const ROBERTA_NAMES: EncoderNames =
    EncoderNames { prefix: "roberta.", classifier: ["classifier.dense", "classifier.out_proj"], ..NAMES };

const MPNET_NAMES: EncoderNames = EncoderNames {
    prefix: "mpnet.",
    projections: Projections::new(Stored::Apart(&["attn.q.weight", "attn.k.weight", "attn.v.weight"]), "attn.o.weight")
        .biased(true),
    norms: ["attention.LayerNorm", "output.LayerNorm"],
    ..ROBERTA_NAMES
};

pub(super) fn bert(config: &ModelConfig) -> Result<PooledBody, Error> {
    Ok(Encoder { segments: Some(read_segments(config)?), ..read(config, DEFAULTS, NAMES, 0)? }.build())
}

pub(super) fn roberta(config: &ModelConfig, vocab: usize) -> Result<PooledBody, Error> {
    let first_position = config.index("pad_token_id", 1)?.saturating_add(1);
    let encoder = read(config, Defaults { vocab, ..DEFAULTS }, ROBERTA_NAMES, first_position)?;
    Ok(Encoder { segments: Some(read_segments(config)?), ..encoder }.build())
}

pub(super) fn mpnet(config: &ModelConfig) -> Result<PooledBody, Error> {
    let (key, buckets) = ("relative_attention_num_buckets", 2 * Attention::BUCKET_STARTS.len());
    if config.index(key, buckets)? != buckets {
        return Err(config.unsupported(key, "only 32 works"));
    }
    let encoder = read(config, Defaults { vocab: 30527, ..DEFAULTS }, MPNET_NAMES, 2)?;
    Ok(Encoder { buckets: Some("encoder.relative_attention_bias.weight"), ..encoder }.build())
}

pub(super) fn read_segments(config: &ModelConfig) -> Result<usize, Error> {
    config.size("type_vocab_size", 2, most::VOCAB)
}

fn read(
    config: &ModelConfig,
    defaults: Defaults,
    names: EncoderNames,
    first_position: usize,
) -> Result<Encoder, Error> {
    config.require_text("position_embedding_type", "absolute", "only absolute positions work")?;
    let stack = Stack::read_sizes(config, defaults, "layer_norm_eps")?;
    let positions = config.size("max_position_embeddings", defaults.max_positions, MAX_CONTEXT)?;
    if positions <= first_position {
        return Err(config.invalid("max_position_embeddings", &format!("more than {first_position}")));
    }
    let projections = Projections::new(Stored::Stacked("intermediate.dense.weight"), "output.dense.weight");
    Ok(Encoder {
        attention: read_both_ways(config, stack.hidden, defaults)?,
        mlp: Mlp {
            projections: projections.biased(true),
            width: config.size("intermediate_size", defaults.width, most::WIDTH)?,
            activation: read_encoder_activation(config, "hidden_act", "gelu")?,
        },
        is_gated: false,
        context: positions - first_position,
        first_position: Some(first_position),
        segments: None,
        buckets: None,
        stack,
        names,
    })
}
