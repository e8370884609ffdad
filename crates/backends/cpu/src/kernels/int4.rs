//! Weights in 4 bits, made while loading.
//!
//! They are mixed and multiplied as in [`super::int8`]. Each run of a row has a whole number as its *step*, and a code
//! stands for the byte `code × step − 15 × step / 2`; so a dot product is still a single sum of integers. A strip is its
//! codes, two quads to a line, and then a byte for each lane of each run.

use std::marker::PhantomData;

use plimsoll_quantiser::Run;

use super::dot::Dot;
use super::int8::{BIAS, RUN_DEPTH, byte_bias};
use super::narrow::Narrow;
use super::product::LINE_BYTES;
use crate::isa::{Isa, LANES, Vector};

pub(crate) const CODE_BYTES: usize = RUN_DEPTH * LANES / 2;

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

#[inline(always)]
pub(crate) fn store(Run { codes, step }: &Run, strip: &mut [u8], (run, runs): (usize, usize), lane: usize) {
    for (line, codes) in codes.as_chunks().0.iter().enumerate() {
        let codes = u64::from_le_bytes(*codes);
        let quad = (codes | codes >> 28) as u32;
        strip[run * CODE_BYTES + line * LINE_BYTES + 4 * lane..][..4].copy_from_slice(&quad.to_le_bytes());
    }
    strip[runs * CODE_BYTES + run * LANES + lane] = *step;
}
