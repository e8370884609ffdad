//! Quantisation, as a pass: it says what is to be stored in fewer bits, and each back end knows how.

use crate::{CacheType, Form, Graph, Linear, Op, WeightType};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Precision {
    pub weights: WeightType,
    pub cache: CacheType,
}

impl Graph {
    /// Keeps in F16 each 16-bit weight whose tensors all have that type, since BF16 would drop three of their bits.
    #[must_use]
    pub fn keeping_f16(mut self, is_f16: impl Fn(&str) -> bool) -> Graph {
        for weight in &mut self.weights {
            let has_16_bits = weight.stored == WeightType::Bf16 && !matches!(weight.form, Form::Table | Form::Taps);
            if has_16_bits && weight.tensors().all(|(name, _)| is_f16(&name)) {
                weight.stored = WeightType::F16;
            }
        }
        self
    }

    /// Applies to every layer's keys and values, and to every matrix that is not packed already. Routers stay as they
    /// are, since their choices are too sensitive, and so do the matrices of single heads. The embedding and the head
    /// keep at least 8 bits.
    #[must_use]
    pub fn with_precision(mut self, precision: Precision) -> Graph {
        let matrices = self.weights.iter_mut().filter(|weight| matches!(weight.form, Form::Matrix | Form::GatedMatrix));
        let plain = matrices.filter(|weight| !matches!(weight.stored, WeightType::Packed(_)));
        plain.for_each(|weight| weight.stored = precision.weights);
        for node in &mut self.nodes {
            match &mut node.op {
                Op::Linear(Linear { weight, precise: true, .. })
                    if self.weights[weight.0].stored == precision.weights =>
                {
                    self.weights[weight.0].stored = WeightType::Bf16;
                }
                Op::Embed { table: weight } | Op::Logits(Linear { weight, .. })
                    if self.weights[weight.0].stored == WeightType::Int4 =>
                {
                    self.weights[weight.0].stored = WeightType::Int8;
                }
                Op::PerHead(op) => self.weights[op.weight.0].stored = WeightType::Bf16,
                Op::Attention(attention) => attention.cache = precision.cache,
                _ => {}
            }
        }
        self
    }
}
