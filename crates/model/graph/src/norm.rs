//! The norms. The RMS norm is an operator and also a part of several others.

use crate::WeightId;

/// RMS normalisation of each row, times `weight + offset`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Norm {
    pub weight: WeightId,
    pub eps: f32,
    pub offset: f32,
}

/// Each row less its mean, over its standard deviation, times `weight`, plus `bias`. Both are tables.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LayerNorm {
    pub weight: WeightId,
    pub bias: Option<WeightId>,
    pub eps: f32,
}
