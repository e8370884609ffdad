//! The sizes of Gemma 2, which Plimsoll cannot serve. A family leaves this file when it gains a graph.

use crate::config::Config;
use crate::{Axis, Cache, Decoder, Error, Layer, Place, Role, Tensor};

/// `None` for a family that has no formula.
pub(crate) fn decoder(config: Config) -> Result<Option<Decoder>, Error> {
    let text = config.text_config();
    if text.text("model_type").unwrap_or(config.family()?) != "gemma2" {
        return Ok(None);
    }
    let (hidden, vocab, tied) =
        (Axis::whole(text.size("hidden_size")?), text.size("vocab_size")?, config.is_tied(true));
    let heads = Heads { dim: text.size_or("head_dim", 256)?, ..read_heads(text, hidden.len)? };
    let (queries, keys) = (Axis::heads(heads.queries, heads.dim), Axis::heads(heads.kv, heads.dim));
    let (width, window) = (Axis::even(text.size("intermediate_size")?), text.size_or("sliding_window", 4096)?);
    let table = |name: &str, role, place| Tensor::new(name.into(), role, place, &[Axis::even(vocab)], hidden);
    let mut tensors = vec![
        table("model.embed_tokens", Role::Embedding, Place::First),
        Tensor::new("model.norm".into(), Role::Small, Place::Last, &[hidden], Axis::whole(1)),
    ];
    tensors.extend((!tied).then(|| table("lm_head", Role::Head, Place::Last)));
    let mut layers = Vec::new();
    for index in 0..text.layers("num_hidden_layers")? {
        let tensor = |name: &str, role, rows: &[Axis], columns| {
            Tensor::new(format!("model.layers.{index}.{name}"), role, Place::Layer(index), rows, columns)
        };
        tensors.extend([
            tensor("self_attn.q_proj", Role::Linear, &[queries, keys, keys], hidden),
            tensor("self_attn.o_proj", Role::Linear, &[hidden], queries),
            tensor("mlp.gate_proj", Role::Linear, &[width; 2], hidden),
            tensor("mlp.down_proj", Role::Linear, &[hidden], width),
            tensor("vectors", Role::Small, &[hidden; 4], Axis::whole(1)),
        ]);
        let window = (!text.is_full(index, 2)).then_some(window);
        let cache = Cache::Heads { heads: heads.kv, head_dim: heads.dim, window };
        layers.push(Layer { cache, heads: heads.queries, dense_width: width.len, ..Layer::EMPTY });
    }
    Ok(Some(Decoder { hidden: hidden.len, vocab, tied, tensors, layers, rotary_dims: vec![heads.dim] }))
}

#[derive(Clone, Copy)]
pub(crate) struct Heads {
    pub queries: u64,
    pub kv: u64,
    pub dim: u64,
}

pub(crate) fn read_heads(config: Config, hidden: u64) -> Result<Heads, Error> {
    let queries = config.size("num_attention_heads")?;
    let kv = if config.flag("multi_query", false) { 1 } else { config.size_or("num_key_value_heads", queries)? };
    Ok(Heads { queries, kv, dim: config.size_or("head_dim", (hidden / queries).max(1))? })
}
