//! AVX2 with FMA: a vector is two of 16 registers. It gives the same bits as AVX-512.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;

use super::{Isa, LANES, Vector, detected, features, operators, tile_shapes};
use crate::kernels::dot::{Halves, Quads, Widened, Words};

pub(crate) struct Avx2;

#[derive(Clone, Copy)]
pub(crate) struct YmmPair([__m256; 2]);

/// Applies an expression to each half of the named vectors.
macro_rules! halves {
    ($($name:ident = $vector:expr),+ => $body:expr) => {
        YmmPair([
            { $(let $name = $vector.0[0];)+ detected!($body) },
            { $(let $name = $vector.0[1];)+ detected!($body) },
        ])
    };
}

/// The same with each half as whole numbers.
macro_rules! whole_halves {
    ($($name:ident = $vector:expr),+ => $body:expr) => {
        halves!($($name = $vector),+ => {
            $(let $name = _mm256_castps_si256($name);)+
            _mm256_castsi256_ps($body)
        })
    };
}

impl Isa for Avx2 {
    type V = YmmPair;
    type Weights = Widened<Self>;
    type F16 = Halves<Avx2>;
    type Fp8 = Halves<Avx2>;
    type Cache = Halves<Self>;
    type Bytes = Quads<Self>;
    type Words = Words<Self>;

    const NAME: &'static str = "avx2";
    const SUMS_CODES_IN_16_BITS: bool = true;
    const PREFERS_WORDS: bool = true;
    const GROUP_TILE: (usize, usize) = (4, 1);

    tile_shapes! { 1 => [4, 2, 1], 2 => [2, 1], 3 => [1], 4 => [1], 5 => [1] }
    features!("avx2,fma,f16c");

    /// `maddubs` takes one side unsigned and saturates, so the weights' signs move to the other side.
    #[inline(always)]
    fn dot_quads(sum: YmmPair, a: YmmPair, weights: YmmPair) -> YmmPair {
        whole_halves!(sum = sum, a = a, weights = weights => {
            let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(a, weights));
            _mm256_add_epi32(sum, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)))
        })
    }

    #[inline(always)]
    fn dot_words(sum: YmmPair, a: YmmPair, b: YmmPair) -> YmmPair {
        whole_halves!(sum = sum, a = a, b = b => add_word_products(sum, a, b))
    }

    #[inline(always)]
    fn dot_codes(sum: YmmPair, a: YmmPair, codes: YmmPair) -> YmmPair {
        whole_halves!(sum = sum, a = a, codes = codes => _mm256_add_epi16(sum, _mm256_maddubs_epi16(codes, a)))
    }

    #[inline(always)]
    fn total_of_codes(sum: YmmPair) -> YmmPair {
        whole_halves!(sum = sum => _mm256_madd_epi16(sum, _mm256_set1_epi16(1)))
    }
}

/// With intrinsics, the compiler reorders a tile's sums until they no longer fit its registers.
#[target_feature(enable = "avx2")]
#[inline]
fn add_word_products(mut sum: __m256i, a: __m256i, b: __m256i) -> __m256i {
    let _products: __m256i;
    // SAFETY: both instructions are of AVX2, and touch only their operands.
    unsafe {
        asm!(
            "vpmaddwd {products}, {a}, {b}",
            "vpaddd {sum}, {sum}, {products}",
            sum = inout(ymm_reg) sum, a = in(ymm_reg) a, b = in(ymm_reg) b, products = out(ymm_reg) _products,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}

operators!(YmmPair, |a, b| {
    Add add => halves!(a = a, b = b => _mm256_add_ps(a, b)),
    Sub sub => halves!(a = a, b = b => _mm256_sub_ps(a, b)),
    Mul mul => halves!(a = a, b = b => _mm256_mul_ps(a, b)),
    Div div => halves!(a = a, b = b => _mm256_div_ps(a, b)),
});

impl Vector for YmmPair {
    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self([detected!(_mm256_set1_ps(value)); 2])
    }

    #[inline(always)]
    fn from_array(values: [f32; LANES]) -> Self {
        Self(detected!(transmute::<[f32; LANES], [__m256; 2]>(values)))
    }

    #[inline(always)]
    fn to_array(self) -> [f32; LANES] {
        detected!(transmute::<[__m256; 2], [f32; LANES]>(self.0))
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        halves!(a = self, b = factor, c = addend => _mm256_fmadd_ps(a, b, c))
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        halves!(a = self, b = other => _mm256_max_ps(a, b))
    }

    #[inline(always)]
    fn min(self, other: Self) -> Self {
        halves!(a = self, b = other => _mm256_min_ps(a, b))
    }

    #[inline(always)]
    fn zero_below(self, key: Self, limit: Self) -> Self {
        halves!(a = self, key = key, limit = limit => _mm256_and_ps(a, _mm256_cmp_ps::<_CMP_NLT_UQ>(key, limit)))
    }

    #[inline(always)]
    fn and(self, other: Self) -> Self {
        whole_halves!(a = self, b = other => _mm256_and_si256(a, b))
    }

    #[inline(always)]
    fn or(self, other: Self) -> Self {
        whole_halves!(a = self, b = other => _mm256_or_si256(a, b))
    }

    #[inline(always)]
    fn shift_left(self, bits: usize) -> Self {
        whole_halves!(a = self => _mm256_sll_epi32(a, _mm_cvtsi32_si128(bits as i32)))
    }

    #[inline(always)]
    fn shift_right(self, bits: usize) -> Self {
        whole_halves!(a = self => _mm256_srl_epi32(a, _mm_cvtsi32_si128(bits as i32)))
    }

    #[inline(always)]
    fn add_whole(self, other: Self) -> Self {
        whole_halves!(a = self, b = other => _mm256_add_epi32(a, b))
    }

    #[inline(always)]
    fn whole_to_float(self) -> Self {
        halves!(a = self => _mm256_cvtepi32_ps(_mm256_castps_si256(a)))
    }

    #[inline(always)]
    fn from_signed_bytes(bytes: &[u8; LANES]) -> Self {
        detected!(Self([
            _mm256_castsi256_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(bytes.as_ptr().cast()))),
            _mm256_castsi256_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(bytes[8..].as_ptr().cast())))
        ]))
    }

    #[inline(always)]
    fn look_up(self, table: [u8; 16]) -> Self {
        whole_halves!(a = self => _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(bytemuck::cast(table)), a))
    }

    #[inline(always)]
    fn interleave(self, other: Self) -> [Self; 2] {
        [
            whole_halves!(a = self, b = other => _mm256_unpacklo_epi8(a, b)),
            whole_halves!(a = self, b = other => _mm256_unpackhi_epi8(a, b)),
        ]
    }

    #[inline(always)]
    fn swap_lanes<const DISTANCE: usize>(self) -> Self {
        match DISTANCE {
            1 => halves!(a = self => _mm256_permute_ps::<0b10_11_00_01>(a)),
            2 => halves!(a = self => _mm256_permute_ps::<0b01_00_11_10>(a)),
            4 => halves!(a = self => _mm256_permute2f128_ps::<1>(a, a)),
            _ => Self([self.0[1], self.0[0]]),
        }
    }

    #[inline(always)]
    fn from_f16(halves: [u16; LANES]) -> Self {
        detected!({
            let [low, high] = transmute::<[u16; LANES], [__m128i; 2]>(halves);
            Self([_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)])
        })
    }

    #[inline(always)]
    fn to_f16(self) -> [u16; LANES] {
        const NEAREST: i32 = _MM_FROUND_TO_NEAREST_INT;
        let [low, high] = self.0;
        detected!(transmute::<[__m128i; 2], [u16; LANES]>([
            _mm256_cvtps_ph::<NEAREST>(low),
            _mm256_cvtps_ph::<NEAREST>(high)
        ]))
    }
}
