//! The ways to multiply by one line of a strip: what the line's 64 bytes hold, and how the left operand is kept.

use std::marker::PhantomData;

use plimsoll_conformance::Half;

use crate::isa::{Isa, LANES, Vector};

pub(crate) trait Dot: Sized + 'static {
    /// The instruction set whose tiles run it.
    type Isa: Isa<V = Self::V>;
    type V: Vector;

    /// The `f32` slots that one row of the left operand takes in a run.
    const SLOTS: usize;

    /// Adds one line of each strip, times the values of each row that go with it.
    ///
    /// # Safety
    /// `left` points to a run of `R` rows, and each of `lines` to a line.
    unsafe fn add_line<const R: usize, const S: usize>(
        sums: &mut [[Self::V; S]; R],
        left: *const f32,
        line: usize,
        lines: [*const u8; S],
    );
}

/// A dot over 16-bit values, 16 deep in a run.
pub(crate) trait FloatDot: Dot {
    /// Fills one row's slots of a run.
    #[inline(always)]
    fn put(values: Self::V, slots: &mut [f32]) {
        values.store(slots);
    }
}

/// One that the cache can be kept for. The defaults are those of BF16 pairs.
pub(crate) trait CacheDot: FloatDot {
    const HALF: Half = Half::Bf16;

    /// [`CacheDot::from_fp8`] gives each value divided by this.
    const FP8_DIVISOR: f32 = 1.0;

    #[inline(always)]
    fn encode(values: Self::V) -> [u16; LANES] {
        values.to_bf16()
    }

    /// Where in a strip, counted in values, a lane's value at some depth is.
    #[inline(always)]
    fn index(lane: usize, depth: usize) -> usize {
        paired_index(lane, depth)
    }

    /// From E4M3. Its subnormals lie on steeper lines than its normal values, so the least of the lines is the right one.
    #[inline(always)]
    fn from_fp8(byte: u8) -> u16 {
        let size = u16::from(byte & 0x7f);
        let small = (size * 64 + 0x3b00).min(size * 128 + 0x3a80).min(size.min(2) * 0x3b00);
        u16::from(byte & 0x80) << 8 | (size * 16 + 0x3c00).min(size * 32 + 0x3b80).min(small)
    }
}

#[inline(always)]
pub(crate) fn paired_index(lane: usize, depth: usize) -> usize {
    (depth / 2 * LANES + lane) * 2 + depth % 2
}

/// Where [`Halves`] has the same value.
#[inline(always)]
pub(crate) fn f16_index(lane: usize, depth: usize) -> usize {
    depth * LANES + lane
}

/// Each lane is two BF16 values, which are widened; the left operand stays in F32.
pub(crate) struct Widened<I>(PhantomData<I>);

/// The same lines, multiplied by an instruction for pairs; the left operand is rounded to BF16.
pub(crate) struct Paired<I>(PhantomData<I>);

/// A line is two rows in half precision. They cost the same to widen as BF16, and have three more bits.
pub(crate) struct Halves<I>(PhantomData<I>);

/// Each lane is four bytes, and so is each slot on the left. The sums are `i32`.
pub(crate) struct Quads<I>(PhantomData<I>);

/// Each lane is two `i16`, and so is each slot on the left. The sums are `i32`.
pub(crate) struct Words<I>(PhantomData<I>);

/// Implements [`Dot`] from how to read one of the `$parts` of a line, and how to add its product to a sum.
macro_rules! dot {
    ($dot:ident, $parts:literal, |$line:ident, $part:ident| $read:expr, |$sum:ident, $a:ident, $b:ident| $add:expr) => {
        impl<I: Isa> Dot for $dot<I> {
            type Isa = I;
            type V = I::V;

            const SLOTS: usize = 8 * $parts;

            #[inline(always)]
            unsafe fn add_line<const R: usize, const S: usize>(
                sums: &mut [[I::V; S]; R],
                left: *const f32,
                line: usize,
                lines: [*const u8; S],
            ) {
                for $part in 0..$parts {
                    let mut right = [I::V::splat(0.0); S];
                    for (right, $line) in right.iter_mut().zip(lines) {
                        // SAFETY: it reads inside the line.
                        *right = unsafe { $read };
                    }
                    for row in 0..R {
                        // SAFETY: a row's run has a slot for each part of each line.
                        let $a = I::V::splat(unsafe { *left.add(row * Self::SLOTS + line * $parts + $part) });
                        for strip in 0..S {
                            let ($sum, $b) = (sums[row][strip], right[strip]);
                            sums[row][strip] = $add;
                        }
                    }
                }
            }
        }
    };
}

dot!(
    Widened,
    2,
    |line, part| if part == 0 {
        I::V::from_array(*line.cast()).low_half()
    } else {
        I::V::from_array(*line.cast()).high_half()
    },
    |sum, a, b| a.mul_add(b, sum)
);
dot!(Halves, 2, |line, part| I::V::from_f16(*line.cast::<[u16; LANES]>().add(part)), |sum, a, b| a.mul_add(b, sum));
dot!(Paired, 1, |line, part| I::V::from_array(*line.cast()), |sum, a, b| I::dot_pairs(sum, a, b));
dot!(Quads, 1, |line, part| I::V::from_array(*line.cast()), |sum, a, b| I::dot_quads(sum, a, b));
dot!(Words, 1, |line, part| I::V::from_array(*line.cast()), |sum, a, b| I::dot_words(sum, a, b));

impl<I: Isa> FloatDot for Widened<I> {}

impl<I: Isa> FloatDot for Halves<I> {}

impl<I: Isa> FloatDot for Paired<I> {
    #[inline(always)]
    fn put(values: I::V, slots: &mut [f32]) {
        bytemuck::cast_slice_mut(slots).copy_from_slice(&I::narrow(values));
    }
}

impl<I: Isa> CacheDot for Widened<I> {}

impl<I: Isa> CacheDot for Paired<I> {}

impl<I: Isa> CacheDot for Halves<I> {
    const HALF: Half = Half::F16;
    const FP8_DIVISOR: f32 = 256.0;

    /// It saturates, since an infinity would spoil every token that attends to it.
    #[inline(always)]
    fn encode(values: I::V) -> [u16; LANES] {
        let most = half::f16::MAX.to_f32_const();
        values.max(I::V::splat(-most)).min(I::V::splat(most)).to_f16()
    }

    #[inline(always)]
    fn index(lane: usize, depth: usize) -> usize {
        f16_index(lane, depth)
    }

    #[inline(always)]
    fn from_fp8(byte: u8) -> u16 {
        u16::from(byte & 0x80) << 8 | u16::from(byte & 0x7f) << 7
    }
}
