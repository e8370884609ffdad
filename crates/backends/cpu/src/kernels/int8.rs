//! Products in 8 bits.
//!
//! Each token's activations are mixed by the Hadamard transform that [`plimsoll_quantiser`] gives the weights, and get
//! one scale as a row of weights does. So a whole dot product is a single sum of integers, the same on every
//! instruction set.

pub(crate) use plimsoll_quantiser::BLOCK;

use super::dot::Dot;
use crate::isa::{Isa, LANES, Vector};

/// Eight lines, of four bytes for each lane.
pub(crate) const RUN_DEPTH: usize = 32;

/// Added to each weight where an instruction takes them unsigned.
pub(crate) const BIAS: u8 = 128;

/// What this instruction set's 8-bit weights have added to them.
#[inline(always)]
pub(crate) fn byte_bias<I: Isa>() -> u8 {
    if <I::Bytes as Dot>::Isa::BIASED_BYTES { BIAS } else { 0 }
}

const MOST: f32 = 127.0;
/// Adding this leaves the nearest integer in the low bits.
pub(super) const ROUNDER: f32 = 12_582_912.0;

/// Mixes whole blocks in place, and gives the largest magnitude that comes out.
#[inline(always)]
pub(crate) fn mix<V: Vector>(values: &mut [f32]) -> f32 {
    let (mut highest, mut lowest) = (V::splat(0.0), V::splat(0.0));
    for block in values.chunks_exact_mut(BLOCK) {
        let mut parts = [V::splat(0.0); BLOCK / LANES];
        for (part, values) in parts.iter_mut().zip(block.chunks_exact(LANES)) {
            *part = butterfly::<V, 8>(butterfly::<V, 4>(butterfly::<V, 2>(butterfly::<V, 1>(V::load(values)))));
        }
        let [a, b, c, d] = [parts[0] + parts[1], parts[0] - parts[1], parts[2] + parts[3], parts[2] - parts[3]];
        for (mixed, out) in [a + c, b + d, a - c, b - d].into_iter().zip(block.chunks_exact_mut(LANES)) {
            (highest, lowest) = (highest.max(mixed), lowest.min(mixed));
            mixed.store(out);
        }
    }
    highest.max(V::splat(0.0) - lowest).largest()
}

#[inline(always)]
fn butterfly<V: Vector, const DISTANCE: usize>(values: V) -> V {
    let mut signs = [1.0; LANES];
    for lane in 0..LANES {
        signs[lane] = if lane & DISTANCE == 0 { 1.0 } else { -1.0 };
    }
    values.mul_add(V::from_array(signs), values.swap_lanes::<DISTANCE>())
}

/// What one unit stands for, in a row with this largest magnitude.
#[inline(always)]
pub(crate) fn unit(largest: f32) -> f32 {
    (largest / MOST).max(1e-30)
}

/// Bytes cannot hold a NaN or an infinity. Either makes a NaN of the `total` of the rounded values, and the unit passes it on.
#[inline(always)]
pub(crate) fn unit_or_nan(unit: f32, total: f32) -> f32 {
    if total.is_nan() { f32::NAN } else { unit }
}

/// Rounds to units, as signed bytes and as the same numbers in lanes.
#[inline(always)]
pub(crate) fn round<V: Vector>(values: V, per_unit: V, bytes: &mut [u8]) -> V {
    let rounded = values * per_unit + V::splat(ROUNDER);
    for (byte, value) in bytes[..LANES].iter_mut().zip(rounded.to_array()) {
        *byte = value.to_bits() as u8;
    }
    rounded - V::splat(ROUNDER)
}

/// A whole number below 2^22.
#[inline(always)]
pub(crate) fn nearest(value: f32) -> i32 {
    (value + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()).cast_signed()
}

/// Sums from [`super::dot::Quads`] as numbers, less what biased weights added to them.
#[inline(always)]
pub(crate) fn to_float<V: Vector>(sums: &[f32], excess: i32) -> V {
    V::load(sums).add_whole(V::bits(excess.wrapping_neg().cast_unsigned())).whole_to_float()
}

/// Where in a strip a lane's byte at some depth is.
#[inline(always)]
pub(crate) fn index(lane: usize, depth: usize) -> usize {
    (depth / 4 * LANES + lane) * 4 + depth % 4
}
