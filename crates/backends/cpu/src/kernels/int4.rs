//! Weights in 4 bits, made while loading.
//!
//! They are mixed and multiplied as in [`super::int8`]. Each run of a row has a whole number as its *step*, and a code
//! stands for the byte `code × step − 15 × step / 2`; so a dot product is still a single sum of integers. A strip is its
//! codes, two quads to a line, and then a byte for each lane of each run.

use std::marker::PhantomData;

use super::dot::Dot;
use super::int8::{BIAS, RUN_DEPTH, byte_bias};
use super::narrow::Narrow;
use super::product::LINE_BYTES;
use crate::isa::{Isa, LANES, Vector};

pub(crate) const CODE_BYTES: usize = RUN_DEPTH * LANES / 2;
/// The byte that the largest code stands for at the largest step.
pub(crate) const MOST: f32 = 120.0;
const MOST_STEP: u8 = 16;

pub(crate) struct Int4<I> {
    runs: usize,
    isa: PhantomData<I>,
}

impl<I> Int4<I> {
    pub fn new(runs: usize) -> Self {
        Self { runs, isa: PhantomData }
    }
}

impl<I> Clone for Int4<I> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<I> Copy for Int4<I> {}

impl<I: Isa> Narrow for Int4<I> {
    type Dot = I::Bytes;
    /// The step in each half of a lane, and the byte for code 0 in each quarter.
    type Scales = (I::V, I::V);

    const CODE_BYTES: usize = CODE_BYTES;

    #[inline(always)]
    fn scales_at(self, run: usize) -> usize {
        self.runs * CODE_BYTES + run * LANES
    }

    #[inline(always)]
    fn scales(self, bytes: &[u8]) -> Self::Scales {
        let (mut steps, mut least) = ([0; LANES], [0; LANES]);
        for (lane, &step) in bytes[..LANES].iter().enumerate() {
            steps[lane] = u32::from(step) << 16 | u32::from(step);
        }
        let halves: [u16; 2 * LANES] = bytemuck::cast(steps);
        for (least, step) in bytemuck::cast_mut::<[u32; LANES], [u16; 2 * LANES]>(&mut least).iter_mut().zip(halves) {
            *least = u16::from(BIAS).wrapping_sub(step.wrapping_mul(15) / 2).wrapping_mul(0x0101);
        }
        (I::V::from_array(bytemuck::cast(steps)), I::V::from_array(bytemuck::cast(least)))
    }

    /// Two bytes at a time: with the bias, neither can carry into the other.
    #[inline(always)]
    fn widen(codes: &[u8], (steps, least): Self::Scales, slot: usize) -> I::V {
        let mut pairs = nibbles(codes, slot);
        let [steps, least]: [[u16; 2 * LANES]; 2] =
            [bytemuck::cast(steps.to_array()), bytemuck::cast(least.to_array())];
        let unbias = u16::from(BIAS ^ byte_bias::<I>()) * 0x0101;
        for index in 0..2 * LANES {
            pairs[index] = pairs[index].wrapping_mul(steps[index]).wrapping_add(least[index]) ^ unbias;
        }
        I::V::from_array(bytemuck::cast(pairs))
    }

    /// Integers add up alike in any order, so the step is applied once, to the codes' whole product.
    #[inline(always)]
    fn add_run<const S: usize>(self, sums: &mut [I::V; S], left: &[f32], strips: [(&[u8], &[u8]); S]) {
        let bytes: &[i8] = bytemuck::cast_slice(&left[..RUN_DEPTH / 4]);
        let total = i32::from(bytes.iter().fold(0, |total: i16, &byte| total.wrapping_add(byte.into())));
        for (sum, (codes, steps)) in sums.iter_mut().zip(strips) {
            let products = <I::Bytes as Dot>::Isa::dot_nibbles(
                #[inline(always)]
                |slot| (I::V::splat(left[slot]), I::V::from_array(bytemuck::cast(nibbles(codes, slot)))),
            );
            let [mut lanes, products]: [[i32; LANES]; 2] =
                [bytemuck::cast(sum.to_array()), bytemuck::cast(products.to_array())];
            for (lane, &step) in steps[..LANES].iter().enumerate() {
                let least = i32::from(byte_bias::<I>()) - 15 * i32::from(step) / 2;
                let added = products[lane].wrapping_mul(step.into()).wrapping_add(least.wrapping_mul(total));
                lanes[lane] = lanes[lane].wrapping_add(added);
            }
            *sum = I::V::from_array(bytemuck::cast(lanes));
        }
    }
}

/// One slot's codes, a byte for each.
#[inline(always)]
fn nibbles(codes: &[u8], slot: usize) -> [u16; 2 * LANES] {
    let mut pairs: [u16; 2 * LANES] = bytemuck::pod_read_unaligned(&codes[slot / 2 * LINE_BYTES..][..LINE_BYTES]);
    for pair in &mut pairs {
        *pair = *pair >> (slot % 2 * 4) & 0x0f0f;
    }
    pairs
}

/// Stores one run of one row, whose values are in units.
#[inline(always)]
pub(crate) fn store<V: Vector>(values: [V; 2], strip: &mut [u8], (run, runs): (usize, usize), lane: usize) {
    let [low, high] = values;
    let largest = low.max(high).max(V::splat(0.0) - low.min(high)).largest();
    let covering = ((largest / 7.5).ceil() as u8).clamp(1, MOST_STEP);
    // A finer step clips the largest values, and may still be nearer on the whole.
    let mut best = (f32::INFINITY, covering, values);
    for step in covering.saturating_sub(2).max(1)..=covering {
        let [(low, low_error), (high, high_error)] = [rounded(low, step), rounded(high, step)];
        let error = (low_error * low_error + high_error * high_error).sum();
        if error < best.0 {
            best = (error, step, [low, high]);
        }
    }
    let codes: [f32; RUN_DEPTH] = bytemuck::cast([best.2[0].to_array(), best.2[1].to_array()]);
    for (line, codes) in codes.chunks_exact(8).enumerate() {
        let quad = &mut strip[run * CODE_BYTES + line * LINE_BYTES + 4 * lane..][..4];
        for byte in 0..4 {
            quad[byte] = (codes[byte].to_bits() & 15 | (codes[4 + byte].to_bits() & 15) << 4) as u8;
        }
    }
    strip[runs * CODE_BYTES + run * LANES + lane] = best.1;
}

/// The nearest codes, in the low bits of each lane, and how far off they are.
#[inline(always)]
fn rounded<V: Vector>(values: V, step: u8) -> (V, V) {
    let (above_least, step) = (values + V::splat((15 * step / 2).into()), f32::from(step));
    let rounder = V::splat(super::int8::ROUNDER);
    let codes = (above_least * V::splat(step.recip())).max(V::splat(0.0)).min(V::splat(15.0)) + rounder;
    (codes, (codes - rounder) * V::splat(step) - above_least)
}
