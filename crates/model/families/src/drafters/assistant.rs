//! Gemma 4's assistant: a few narrow layers with queries alone, which attend to the model's cache. It drafts every token
//! from one position, the first that the model has not computed.

use plimsoll_graph::{Attention, Graph, Linear, Op, Span};

use crate::config::{ModelConfig, most};
use crate::families::gemma4::{Gemma4, Gemma4Config};
use crate::stack::token_tables;
use crate::{CheckpointHints, Error, Model};

/// The graph is the model's, with the drafter added.
pub(super) fn build(model: &Model, config: &ModelConfig, hints: CheckpointHints) -> Result<Model, Error> {
    let (text, tied) = (config.section("text_config")?, config.flag("tie_word_embeddings", true)?);
    let mut layers = Gemma4Config::read_assistant(&text, hints)?;
    model.require_vocab(layers.stack.vocab)?;
    model.require_hidden(config.size("backbone_hidden_size", 1536, most::HIDDEN)?)?;
    for &is_local in &layers.local {
        let op = &mut layers.attention[usize::from(is_local)];
        op.window = shared_window(&model.graph, *op)?;
    }

    let (stack, vocab) = (&layers.stack, layers.stack.vocab.min(model.graph.vocab));
    let mut b = stack.builder(model.graph.clone());
    let hidden = b.graph.begin_drafter(vocab, |graph| model.stack.last_hidden(graph));
    let angles = stack.angles(&mut b, 1);
    let embedded = model.stack.embed(&mut b, token_tables(&model.graph).0);
    let both = b.graph.push("drafter.inputs", Op::Join, &[embedded, hidden]);
    let h = b.module("pre_projection", both, Span::replicated(stack.hidden), false);
    let h = stack.build_layers(&mut b, &Gemma4::new(&layers), &angles, h);
    let h = b.norm(&stack.final_norm(), h);
    let fed_back = b.module("post_projection", h, Span::replicated(model.stack.hidden), false);
    // The centroids only pick which of this head's rows to compute.
    let head = if tied && !(hints.has)("lm_head.weight") { "model.embed_tokens.weight" } else { "lm_head.weight" };
    let head = Linear { cap: stack.logits_cap, ..Linear::new(b.token_table(head, stack.vocab, vocab), None) };
    b.graph.end_drafter(head, h, fed_back);
    Ok(Model::new(b.graph, stack.clone(), layers.context, None))
}

/// The window of the model's last layer of the same kind, whose keys and values `op` reads.
fn shared_window(graph: &Graph, op: Attention) -> Result<Option<usize>, Error> {
    let last = graph.states.iter().rev().find_map(|state| match graph.nodes[state.writer].op {
        Op::Attention(it) if it.window.is_some() == op.window.is_some() => Some(it),
        _ => None,
    });
    let (kind, heads, head_dim) = (if op.window.is_some() { "local" } else { "global" }, op.heads.kv, op.head_dim);
    match last {
        Some(it) if (it.heads.kv, it.head_dim, it.stored()) == (heads, head_dim, 2) => Ok(it.window),
        _ => Err(Error::Mismatch(format!(
            "it reads {kind} layers with {heads} KV heads of {head_dim} values, and the model has none"
        ))),
    }
}
