//! Multi-token prediction: one more layer of the model's own kind, between its embedding and its head. From the last
//! hidden state at one position and the token at the next, it predicts the token after that.

use plimsoll_graph::{Graph, WeightId};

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
    /// Quantised checkpoints leave this weight as it was, without saying so in their configs.
    pub fn projection(&self, graph: &Graph) -> WeightId {
        let tensor = format!("{}.weight", self.projection);
        WeightId(graph.weights.iter().rposition(|weight| weight.parts[0].tensor == tensor).expect("it has been built"))
    }
}
