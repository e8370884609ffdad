//! The operators in which each value of the output depends only on the inputs' values at the same place. The passes
//! and the planner know no more of them than this file says.

use crate::{Activation, WeightId};

/// The output has the shape of the first input.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Elementwise {
    Add,
    Multiply,
    Scale(Factor),
    Activate(Activation),
    /// Takes `x` and a gate, and gives `x * sigmoid(gate)`. The gate is as wide as `x`, or is one precise column.
    SigmoidGate,
    /// Keeps each value from the least to the most, which are tables of one value. They may be infinite.
    Clamp([WeightId; 2]),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Factor {
    Constant(f32),
    /// A table of one value.
    Learned(WeightId),
}

pub(crate) struct Signature {
    pub name: &'static str,
    pub inputs: usize,
    /// Whether an input after the first may be one column, which serves for all. Such an input is never overwritten.
    pub broadcasts: bool,
    /// Whether each rank may apply it to its own terms of a sum over the ranks.
    pub linear: bool,
}

impl Elementwise {
    pub(crate) fn signature(self) -> Signature {
        match self {
            Self::Add => Signature { name: "add", inputs: 2, broadcasts: false, linear: true },
            Self::Multiply => Signature { name: "multiply", inputs: 2, broadcasts: false, linear: false },
            Self::Scale(_) => Signature { name: "scale", inputs: 1, broadcasts: false, linear: true },
            Self::Activate(_) => Signature { name: "activate", inputs: 1, broadcasts: false, linear: false },
            Self::Clamp(_) => Signature { name: "clamp", inputs: 1, broadcasts: false, linear: false },
            Self::SigmoidGate => Signature { name: "sigmoid-gate", inputs: 2, broadcasts: true, linear: false },
        }
    }
}

impl Signature {
    pub fn takes(&self, first: usize, others: &[usize]) -> bool {
        1 + others.len() == self.inputs && others.iter().all(|&width| width == first || (self.broadcasts && width == 1))
    }
}
