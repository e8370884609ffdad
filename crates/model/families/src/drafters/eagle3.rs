//! EAGLE-3: it merges the hidden states of a few of the model's layers, and its first layer attends with the next token's
//! embedding beside them. Its head may have only the commonest tokens.
//!
//! SafeAILab's config is that of the layers, with more keys. The `speculators` library nests the layers' config.

use plimsoll_graph::{Linear, Op, Span, TensorId};

use super::TokenOffsets;
use crate::blocks::Builder;
use crate::config::{ModelConfig, most};
use crate::decoder::{Decoder, read_sliding};
use crate::families::{llama, qwen};
use crate::stack::{Layer, Stack, token_tables};
use crate::{CheckpointHints, Error, Model};

const EMBEDDING: &str = "embed_tokens.weight";
const HEAD: &str = "lm_head.weight";
const TAPS: &str = "eagle_aux_hidden_state_layer_ids";
const TAPS_MAX: usize = 16;

/// How the model's hidden states become the drafter's features.
struct TapMerge {
    /// The layers whose inputs are taken.
    taps: Vec<usize>,
    norms_each: bool,
    norms_all: bool,
}

/// The graph is the model's, with the drafter added.
pub(super) fn build(model: &Model, config: &ModelConfig, hints: CheckpointHints) -> Result<Model, Error> {
    let nested = config.object("transformer_layer_config")?;
    let decoder = read_layers(nested.as_ref().unwrap_or(config), hints)?;
    let (stack, merge) = (&decoder.stack, TapMerge::read(config, model.stack.layers)?);
    model.require_vocab(stack.vocab)?;
    model.require_hidden(config.size("target_hidden_size", stack.hidden, most::HIDDEN)?)?;
    let (tokens, stored) =
        (stack.vocab.min(model.graph.vocab), config.size("draft_vocab_size", stack.vocab, stack.vocab)?);
    let token_offsets = (stored < stack.vocab).then_some(TokenOffsets { tensor: "d2t", tokens: stored });
    if token_offsets.is_some() && stored > tokens {
        return Err(config.invalid("draft_vocab_size", &format!("at most the model's {tokens} tokens")));
    }
    // Unless it was trained, the embedding that `speculators` saves is a copy of the model's.
    let has_embedding = stack.hidden != model.stack.hidden
        || config.flag("embed_requires_grad", false)?
        || hints.findings.own_embedding;

    let (mut b, vocab) = (stack.builder(model.graph.clone()), stored.min(tokens));
    let features = b.begin_drafter(vocab, |b| merge.build(b, &model.stack, stack.hidden));
    let angles = &stack.angles(&mut b, 0);
    let table =
        if has_embedding { b.token_table(EMBEDDING, stack.vocab, tokens) } else { token_tables(&model.graph).0 };
    let embedded = stack.embed(&mut b, table);
    let first = if (hints.has)("midlayer.hidden_norm.weight") { "midlayer." } else { "layers.0." };
    let both = [b.norm(&format!("{first}input_layernorm"), embedded), b.norm(&format!("{first}hidden_norm"), features)];
    let residual = if config.flag("norm_before_residual", false)? { both[1] } else { features };
    let both = b.graph.push("drafter.inputs", Op::Join, &both);
    let mut h = Layer { stack, index: 0, prefix: first, angles, residual }.build_on(&mut b, &&decoder, both);
    for index in 1..stack.layers {
        h = Layer { stack, index, prefix: &format!("layers.{index}."), angles, residual: h }.build(&mut b, &&decoder);
    }
    let normed = b.norm("norm", h);
    let head = if hints.findings.lacks_head {
        token_tables(&model.graph).1.weight
    } else {
        b.token_table(HEAD, stored, vocab)
    };
    let head = Linear::new(head, None);
    b.graph.end_drafter(head, normed, if config.flag("norm_output", false)? { normed } else { h });
    let optional_embedding = (!has_embedding && nested.is_none()).then_some(EMBEDDING);
    let optional_head =
        (token_offsets.is_none() && (stack.hidden, vocab) == (model.stack.hidden, model.graph.vocab)).then_some(HEAD);
    Ok(Model {
        token_offsets,
        optional_embedding,
        optional_head,
        ..Model::new(b.graph, stack.clone(), decoder.context, None)
    })
}

fn read_layers(config: &ModelConfig, hints: CheckpointHints) -> Result<Decoder, Error> {
    let mut decoder = match config.text("model_type")? {
        None | Some("llama") => llama::read(config)?,
        Some("qwen3") => qwen::read_qwen3(config)?,
        Some(_) => return Err(config.unsupported("model_type", "EAGLE-3's layers must be those of llama or qwen3")),
    };
    if let Some(sliding) = read_sliding(config, decoder.stack.layers)? {
        decoder.slide(config.window(None)?, hints, |layer| sliding[layer]);
    }
    Ok(decoder)
}

impl TapMerge {
    fn read(config: &ModelConfig, layers: usize) -> Result<Self, Error> {
        // NVIDIA's checkpoints have these keys in a section.
        let section = config.section("eagle_config")?;
        section.require("use_aux_hidden_state", true, "EAGLE-3 must read the hidden states of several layers")?;
        let place = |key| if section.has(key) { &section } else { config };
        let usual = || vec![2, layers / 2, layers.wrapping_sub(3)];
        let taps = place(TAPS).indices(TAPS)?.filter(|taps| !taps.is_empty()).unwrap_or_else(usual);
        if !(2..=TAPS_MAX).contains(&taps.len()) || taps.iter().any(|&layer| layer > layers) {
            let expected = format!("a list of 2 to {TAPS_MAX} numbers, none above the model's {layers} layers");
            return Err(place(TAPS).invalid(TAPS, &expected));
        }
        let norms_all = place("norm_before_fc").flag("norm_before_fc", false)?;
        Ok(Self { taps, norms_each: config.flag("fc_norm", false)?, norms_all })
    }

    fn build(&self, b: &mut Builder, model: &Stack, width: usize) -> TensorId {
        let tap = |(index, &layer): (usize, &usize)| {
            let hidden = model.hidden_before(&b.graph, layer);
            if self.norms_each { b.norm(&format!("fc_norm.{index}"), hidden) } else { hidden }
        };
        let taps = Vec::from_iter(self.taps.iter().enumerate().map(tap));
        let all = b.graph.push("drafter.taps", Op::Join, &taps);
        let all = if self.norms_all { b.norm("input_norm", all) } else { all };
        b.module("fc", all, Span::replicated(width), false)
    }
}
