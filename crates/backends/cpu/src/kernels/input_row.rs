//! A row on its way into a product, with any norm applied as it is copied.

use std::ops::Range;

use super::dot::FloatDot;
use super::product::Left;
use super::rows::RmsNorm;
use crate::isa::{LANES, Vector};

/// A row of the input, as the product is to see it.
#[derive(Clone, Copy)]
pub(super) struct InputRow<'a> {
    pub values: &'a [f32],
    pub norm: Option<RmsNorm<'a>>,
    pub scale: f32,
}

impl InputRow<'_> {
    /// With zeros past its end.
    #[inline(always)]
    pub fn at<V: Vector>(self, column: usize) -> V {
        if column >= self.values.len() {
            return V::splat(0.0);
        }
        let values = V::load(&self.values[column..]);
        match self.norm {
            Some(norm) => norm.apply(values, self.scale, column),
            None => values,
        }
    }
}

/// Puts some runs of a row into the left operand.
#[inline(always)]
pub(super) fn put<D: FloatDot>(source: InputRow, mut left: Left<D>, row: usize, runs: &Range<usize>) {
    let (first, mut slots) = (runs.start * LANES, left.runs_of(row));
    let whole = source.values.get(first..).unwrap_or_default().as_chunks::<LANES>().0;
    let whole = &whole[..whole.len().min(runs.len())];
    match source.norm {
        None => {
            for (&values, slots) in whole.iter().zip(&mut slots) {
                D::put(Vector::from_array(values), slots);
            }
        }
        Some(norm) => {
            for ((run, &values), slots) in whole.iter().enumerate().zip(&mut slots) {
                D::put(norm.apply(Vector::from_array(values), source.scale, first + run * LANES), slots);
            }
        }
    }
    for (run, slots) in (runs.start + whole.len()..runs.end).zip(slots) {
        D::put(source.at(run * LANES), slots);
    }
}
