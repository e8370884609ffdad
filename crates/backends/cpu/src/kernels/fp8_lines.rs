//! How a line of FP8 codes, four for each lane, is stored and widened to two lines of 16-bit values.

use super::dot::{FloatDot, Halves, Paired};
use super::stream::WORD_BYTES;
use crate::isa::{Isa, LANES, Vector};

pub(crate) trait Fp8Dot: FloatDot {
    /// What a widened code is too small by.
    const GAIN: f32;

    fn store(codes: [u8; 4], line: &mut [u8], lane: usize);

    fn widen(line: Self::V) -> [Self::V; 2];

    /// One lane's values in a widened run.
    fn lane(run: [Self::V; 8], lane: usize) -> Self::V;
}

/// A 16-bit word holds two codes. One has its bits where F16 has them, and the other fills the gaps.
impl<I: Isa> Fp8Dot for Halves<I> {
    /// F16's exponent has a larger bias.
    const GAIN: f32 = 256.0;

    fn store(codes: [u8; 4], line: &mut [u8], lane: usize) {
        let [a, b, c, d] = codes.map(u16::from);
        for (word, (plain, split)) in line.chunks_exact_mut(WORD_BYTES).zip([(a, c), (b, d)]) {
            let bits = (plain & 0x80) << 8 | (plain & 0x7f) << 7 | (split & 0x80) << 7 | split & 0x7f;
            word[2 * lane..][..2].copy_from_slice(&bits.to_le_bytes());
        }
    }

    #[inline(always)]
    fn widen(words: I::V) -> [I::V; 2] {
        let sizes = words.shift_left(7).and(I::V::bits(0x3f80_3f80));
        [words.and(I::V::bits(0xbf80_bf80)), sizes.or(words.shift_left(1).and(I::V::bits(0x8000_8000)))]
    }

    #[inline(always)]
    fn lane(run: [I::V; 8], lane: usize) -> I::V {
        let depths: [[u16; LANES]; LANES] = bytemuck::cast(run.map(Vector::to_array));
        I::V::from_f16(depths.map(|depth| depth[lane]))
    }
}

/// For each size of a code, the low byte of its BF16, and then the high one. A shift would not do: it would leave the smallest
/// codes subnormal, and BF16's instructions take those for zero.
static BF16_BYTES: [[u8; 128]; 2] = {
    let (mut tables, mut size) = ([[0; 128]; 2], 0);
    while size < 128 {
        let bits = if size < 8 { (size as f32 / 512.0).to_bits() >> 16 } else { size as u32 * 16 + 0x3c00 };
        (tables[0][size], tables[1][size]) = (bits as u8, (bits >> 8) as u8);
        size += 1;
    }
    tables
};

/// The codes are as they come, in the order that [`Vector::interleave`] undoes.
impl<I: Isa> Fp8Dot for Paired<I> {
    const GAIN: f32 = 1.0;

    fn store(codes: [u8; 4], line: &mut [u8], lane: usize) {
        for (depth, code) in codes.into_iter().enumerate() {
            line[lane / 4 * 16 + depth / 2 * 8 + lane % 4 * 2 + depth % 2] = code;
        }
    }

    #[inline(always)]
    fn widen(codes: I::V) -> [I::V; 2] {
        let highs = I::look_up_wide(codes, &BF16_BYTES[1]).or(codes.and(I::V::bits(0x8080_8080)));
        I::look_up_wide(codes, &BF16_BYTES[0]).interleave(highs)
    }

    #[inline(always)]
    fn lane(run: [I::V; 8], lane: usize) -> I::V {
        I::V::widen(bytemuck::cast_slice(&run.map(|line| line.to_array()[lane])))
    }
}
