//! Multi-token prediction: one more layer of the model's own kind, between its embedding and its head. From the last
//! hidden state at one position and the token at the next, it predicts the token after that.

use plimsoll_graph::{Factor, Graph, Op, Span, WeightId};

use crate::blocks::Builder;
use crate::stack::{Layer, LayerBlocks, Stack, token_tables};

/// The first drafting layer, by its modules' names. To the family's blocks, it is the layer after the model's last.
#[derive(Clone, Debug)]
pub(crate) struct Mtp {
    /// In the checkpoint.
    pub layers: usize,
    pub embedding_norm: String,
    pub hidden_norm: String,
    /// Of those two norms' outputs, side by side.
    pub projection: String,
    pub is_hidden_first: bool,
    /// How the names of the layer's tensors start.
    pub prefix: String,
    pub final_norm: Option<String>,
}

impl Mtp {
    pub fn build(&self, b: &mut Builder, stack: &Stack, blocks: &mut impl LayerBlocks) {
        let (embedding, head) = token_tables(&b.graph);
        let hidden = b.graph.begin_drafter(stack.vocab, |graph| stack.last_hidden(graph));
        let angles = &stack.angles(b, 0);
        let embedded = stack.embed(b, embedding);
        let embedded = blocks.before_layers(b, embedded);
        let mut both = [b.norm(&self.embedding_norm, embedded), b.norm(&self.hidden_norm, hidden)];
        both.rotate_left(self.is_hidden_first.into());
        let both = b.graph.push("drafter.inputs", Op::Join, &both);
        let residual = b.module(&self.projection, both, Span::replicated(stack.hidden), false);
        let h = Layer { stack, index: stack.layers, prefix: &self.prefix, angles, residual }.build(b, blocks);
        let h = self.final_norm.as_ref().map_or(h, |name| b.norm(name, h));
        let scaled = b.scale(h, Factor::Constant(stack.logits_scale));
        b.graph.end_drafter(head, scaled, h);
    }

    /// Quantised checkpoints leave this weight as it was, without saying so in their configs.
    pub fn projection(&self, graph: &Graph) -> WeightId {
        let tensor = format!("{}.weight", self.projection);
        WeightId(graph.weights.iter().rposition(|weight| weight.parts[0].tensor == tensor).expect("it has been built"))
    }
}
