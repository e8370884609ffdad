//! Products in 16-bit integers, for a tower's matrices. x86 multiplies twice as many of those at once as of F32.
//!
//! Each row of weights and of activations gets one scale, which makes its Euclidean length nearly the root of 2³¹. No dot
//! product is larger than the product of two lengths, so each is one exact sum in an `i32`. In a row of 768 values, rounding
//! changes the row by 0.02% of its length, which is a tenth of what rounding to BF16 does.

use std::ops::Range;

use half::f16;

use super::dot::Dot;
use super::input_row::InputRow;
use super::int8::ROUNDER;
use super::product::{LINE_BYTES, Left};
use crate::isa::{Isa, LANES, Vector};

/// A little under the root of 2³¹, since a length is summed in F32.
const LENGTH_MAX: f32 = 46_000.0;
/// Smaller values would vanish from a sum of squares.
const UNIT_MIN: f32 = 1e-18;

/// What one unit stands for, in a row of `count` values with this sum of squares and this largest magnitude.
#[inline(always)]
fn unit(squares: f32, largest: f32, count: usize) -> f32 {
    // Rounding may add half a unit to each value.
    let length = LENGTH_MAX - 0.5 * (count as f32).sqrt();
    // Integers cannot hold a NaN or an infinity, so the unit passes it on.
    if squares.is_finite() {
        (squares.sqrt() / length).max(largest / f32::from(i16::MAX - 1)).max(UNIT_MIN)
    } else {
        f32::NAN
    }
}

#[inline(always)]
fn round(value: f32, per_unit: f32) -> u16 {
    (value * per_unit + ROUNDER).to_bits() as u16
}

#[inline(always)]
pub(super) fn unit_of_row<V: Vector>(source: InputRow) -> f32 {
    let [mut squares, mut largest] = [V::splat(0.0); 2];
    for column in (0..source.values.len()).step_by(LANES) {
        let values = source.at::<V>(column);
        (squares, largest) = (values.mul_add(values, squares), largest.max(values.and(V::bits(u32::MAX >> 1))));
    }
    unit(squares.sum(), largest.largest(), source.values.len())
}

/// Puts some runs of a row into the left operand.
#[inline(always)]
pub(super) fn put<D: Dot>(source: InputRow, unit: f32, mut left: Left<D>, row: usize, runs: &Range<usize>) {
    let per_unit = unit.recip();
    for (run, slots) in runs.clone().zip(left.runs_of(row)) {
        let (values, mut words) = (source.at::<D::V>(run * LANES).to_array(), [0; LANES]);
        for lane in 0..LANES {
            words[lane] = round(values[lane], per_unit);
        }
        bytemuck::cast_slice_mut(slots).copy_from_slice(&words);
    }
}

/// Converts a strip of pairs of BF16 or F16 in place, and writes its scales.
pub(crate) fn convert<I: Isa>(strip: &mut [u8], is_f16: bool) {
    I::enter(
        #[inline(always)]
        || match is_f16 {
            true => convert_from(strip, |bits| f16::from_bits(bits).to_f32()),
            false => convert_from(strip, |bits| f32::from_bits(u32::from(bits) << 16)),
        },
    );
}

#[inline(always)]
fn convert_from(strip: &mut [u8], widen: impl Fn(u16) -> f32) {
    let (lines, scales) = strip.split_at_mut(strip.len() - LINE_BYTES);
    let lines: &mut [[u16; 2 * LANES]] = bytemuck::cast_slice_mut(lines);
    let [mut squares, mut largest] = [[0f32; 2 * LANES]; 2];
    for line in &*lines {
        for at in 0..2 * LANES {
            let value = widen(line[at]);
            (squares[at], largest[at]) = (squares[at] + value * value, largest[at].max(value.abs()));
        }
    }
    let units: [f32; LANES] = std::array::from_fn(|lane| {
        let (even, odd) = (2 * lane, 2 * lane + 1);
        unit(squares[even] + squares[odd], largest[even].max(largest[odd]), 2 * lines.len())
    });
    let per_unit: [f32; 2 * LANES] = std::array::from_fn(|at| units[at / 2].recip());
    for line in lines {
        for at in 0..2 * LANES {
            line[at] = round(widen(line[at]), per_unit[at]);
        }
    }
    scales.copy_from_slice(bytemuck::bytes_of(&units));
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The largest sum comes from a row and itself.
    #[test]
    fn no_sum_overflows_and_no_value_wraps() {
        let mut rng = fastrand::Rng::with_seed(0);
        for _ in 0..300 {
            let (count, size, spread) = (1 << rng.u32(..15), 10f32.powi(rng.i32(-30..12)), rng.i32(0..40));
            let row = Vec::from_iter((0..count).map(|_| size * rng.f32().powi(spread)));
            let (squares, largest) = (row.iter().map(|it| it * it).sum(), row.iter().copied().fold(0.0, f32::max));
            let unit = unit(squares, largest, count);
            let words = Vec::from_iter(row.iter().map(|&value| round(value, unit.recip()).cast_signed()));
            assert!(words.iter().map(|&word| i64::from(word).pow(2)).sum::<i64>() <= i32::MAX.into());
            assert!(words.iter().zip(&row).all(|(&word, value)| (f32::from(word) - value / unit).abs() < 0.51));
        }
        assert!(unit(f32::INFINITY, 1.0, 4).is_nan() && unit(f32::NAN, 1.0, 4).is_nan());
    }
}
