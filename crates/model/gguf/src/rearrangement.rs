//! What llama.cpp's converter does to a tensor, so that reading can undo it.

use std::ops::Range;

/// A tensor of one dimension is one row.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rearrangement {
    pub rows: Option<Transposition>,
    pub columns: Option<Transposition>,
    pub values: Option<ValueChange>,
}

/// From `start` to `end`, each stretch of an axis that the original has as `[outer][inner][unit]` is stored as
/// `[inner][outer][unit]`.
#[derive(Clone, Copy, Debug)]
pub struct Transposition {
    start: usize,
    end: usize,
    outer: usize,
    inner: usize,
    pub unit: usize,
}

#[derive(Clone, Copy, Debug)]
pub enum ValueChange {
    PlusOne,
    NegatedExp,
}

impl Transposition {
    /// Over the whole stretches that `range` holds. `None` where nothing moves.
    pub fn new(range: Range<usize>, [outer, inner, unit]: [usize; 3]) -> Option<Self> {
        let stretch = outer.checked_mul(inner)?.checked_mul(unit)?;
        let end = range.start + range.len().checked_div(stretch)? * stretch;
        (outer > 1 && inner > 1 && end > range.start).then_some(Self { start: range.start, end, outer, inner, unit })
    }

    /// Where the original's index is stored.
    pub fn stored(self, index: usize) -> usize {
        let Self { start, end, outer, inner, unit } = self;
        if !(start..end).contains(&index) {
            return index;
        }
        let piece = (index - start) / unit % (outer * inner);
        index - piece * unit + (piece % inner * outer + piece / inner) * unit
    }

    /// The stored places of some of the original's indices, in runs.
    pub fn runs(order: Option<Self>, mut indices: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        std::iter::from_fn(move || {
            let first = indices.clone().next()?;
            let (stored, end) = match order {
                Some(order) if first < order.start => (first, order.start),
                Some(order) if first < order.end => {
                    (order.stored(first), first + order.unit - (first - order.start) % order.unit)
                }
                _ => (first, indices.end),
            };
            indices.start = end.min(indices.end);
            Some(stored..stored + indices.start - first)
        })
    }
}

impl ValueChange {
    pub fn undo(self, stored: f32) -> f32 {
        match self {
            Self::PlusOne => stored - 1.0,
            Self::NegatedExp => (-stored).ln(),
        }
    }
}
