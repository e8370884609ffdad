//! The norm, which is an operator and also a part of several others.

use crate::WeightId;

/// RMS normalisation of each row, times `weight + offset`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Norm {
    pub weight: WeightId,
    pub eps: f32,
    pub offset: f32,
}
