//! The operators that only a model that pools has. Such a model gives one vector for each input, and keeps no state.

use crate::WeightId;

/// Adds a row of a table to each token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AddRow {
    /// Its last row serves for any later one.
    pub table: WeightId,
    pub by: RowIndex,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowIndex {
    Position,
    /// 1 in the second text of a pair, and otherwise 0.
    Segment,
}

/// One row for each input of the step. The head's tile names the first token that counts, and all later ones of that
/// input count too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pooling {
    pub mode: PoolMode,
    /// Whether the result is kept in F32.
    pub precise: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PoolMode {
    First,
    Last,
    Max,
    Mean,
    /// The sum, over the square root of the count.
    SqrtMean,
    /// A token weighs its position plus one.
    WeightedMean,
}
