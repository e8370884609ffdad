//! A weight has one type, so a stack of projections that differ in type becomes a product for each.

use crate::{Graph, Linear, Op, Part, TensorId, Weight, WeightId, WeightType};

impl Graph {
    /// Gives each [`Op::Linear`] that is not precise the types that `stored` says of its parts. Where they differ, it
    /// becomes one product for each run of like parts, and an [`Op::Join`]. The model must be whole and unfused.
    #[must_use]
    pub fn split_by_type(self, stored: impl Fn(&Weight, &Part) -> WeightType) -> Graph {
        assert!(self.ranks == 1 && self.fused.is_empty() && self.adapters.is_none());
        let mut graph = self.emptied(self.weights.clone(), 1);
        let mut renumbered: Vec<TensorId> = Vec::with_capacity(self.nodes.len());
        for program in &self.programs {
            graph.begin(program.kind);
            for node in &self.nodes[program.nodes.clone()] {
                let (name, inputs) = (&node.output.name, Vec::from_iter(node.inputs.iter().map(|id| renumbered[id.0])));
                renumbered.push(match node.op {
                    Op::Linear(linear) if !linear.precise => graph.push_by_type(name, linear, &inputs, &stored),
                    ref op => graph.push(name, op.clone(), &inputs),
                });
            }
        }
        graph
    }

    fn push_by_type(
        &mut self,
        name: &str,
        linear: Linear,
        inputs: &[TensorId],
        stored: impl Fn(&Weight, &Part) -> WeightType,
    ) -> TensorId {
        let (weight, bias) = (self[linear.weight].clone(), linear.bias.map(|id| (id, self[id].clone())));
        let types = Vec::from_iter(weight.parts.iter().map(|part| stored(&weight, part)));
        let (mut products, mut first) = (Vec::new(), 0);
        for run in types.chunk_by(PartialEq::eq) {
            let mut cut = |id: WeightId, whole: &Weight, stored| {
                let piece = Weight { parts: whole.parts[first..first + run.len()].to_vec(), stored, ..*whole };
                // The first piece takes the place of the whole, so that no weight is left over.
                if first > 0 {
                    return self.weight(piece);
                }
                self.weights[id.0] = piece;
                id
            };
            let weight = cut(linear.weight, &weight, run[0]);
            let bias = bias.as_ref().map(|(id, whole)| cut(*id, whole, whole.stored));
            let name = if run.len() == types.len() { name.to_owned() } else { format!("{name}.{}", products.len()) };
            products.push(self.push(name, Op::Linear(Linear { weight, bias, ..linear }), inputs));
            first += run.len();
        }
        if let [whole] = products[..] { whole } else { self.push(name, Op::Join, &products) }
    }
}
