//! AVX-512: a vector is one of 32 registers.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::{Isa, LANES, Vector, detected, features, operators, tile_shapes};
use crate::kernels::dot::{Halves, Paired, Quads, Widened, Words};

pub(crate) struct Avx512;

pub(crate) struct Avx512Vnni;

pub(crate) struct Avx512Bf16;

#[derive(Clone, Copy)]
pub(crate) struct Zmm(__m512);

/// At most 24 registers hold sums.
macro_rules! shapes {
    () => {
        const GROUP_TILE: (usize, usize) = (6, 2);

        tile_shapes! {
            1 => [4, 2, 1], 2 => [4, 2, 1], 3 => [4, 2, 1], 4 => [4, 2, 1], 5 => [4, 2, 1], 6 => [2, 1],
            7 => [2, 1], 8 => [2, 1], 9 => [2, 1], 10 => [2, 1], 11 => [2, 1], 12 => [2, 1],
        }
    };
}

impl Isa for Avx512 {
    type V = Zmm;
    type Weights = Widened<Self>;
    type F16 = Halves<Avx512>;
    type Fp8 = Halves<Avx512>;
    type Cache = Halves<Self>;
    type Bytes = Quads<Self>;
    type Words = Words<Self>;

    const NAME: &'static str = "avx512";
    const SUMS_CODES_IN_16_BITS: bool = true;
    const PREFERS_WORDS: bool = true;

    shapes!();
    features!("avx512f,avx512bw,avx512dq,avx512vl");

    /// `maddubs` takes one side unsigned and saturates, so the weights' signs move to the other side.
    #[inline(always)]
    fn dot_quads(sum: Zmm, a: Zmm, weights: Zmm) -> Zmm {
        detected!({
            let (a, weights) = (a.whole(), weights.whole());
            let signed = _mm512_mask_sub_epi8(a, _mm512_movepi8_mask(weights), _mm512_setzero_si512(), a);
            let pairs = _mm512_maddubs_epi16(_mm512_abs_epi8(weights), signed);
            Zmm::from_whole(_mm512_add_epi32(sum.whole(), _mm512_madd_epi16(pairs, _mm512_set1_epi16(1))))
        })
    }

    #[inline(always)]
    fn dot_words(sum: Zmm, a: Zmm, b: Zmm) -> Zmm {
        Zmm::from_whole(detected!(_mm512_add_epi32(sum.whole(), _mm512_madd_epi16(a.whole(), b.whole()))))
    }

    #[inline(always)]
    fn dot_codes(sum: Zmm, a: Zmm, codes: Zmm) -> Zmm {
        Zmm::from_whole(detected!(_mm512_add_epi16(sum.whole(), _mm512_maddubs_epi16(codes.whole(), a.whole()))))
    }

    #[inline(always)]
    fn total_of_codes(sum: Zmm) -> Zmm {
        Zmm::from_whole(detected!(_mm512_madd_epi16(sum.whole(), _mm512_set1_epi16(1))))
    }
}

impl Isa for Avx512Vnni {
    type V = Zmm;
    type Weights = Widened<Avx512>;
    type F16 = Halves<Avx512>;
    type Fp8 = Halves<Avx512>;
    type Cache = Halves<Avx512>;
    type Bytes = Quads<Self>;
    type Words = Words<Self>;

    const NAME: &'static str = "avx512-vnni";
    const BIASED_BYTES: bool = true;
    const PREFERS_WORDS: bool = true;

    shapes!();
    features!("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni");

    #[inline(always)]
    fn dot_quads(sum: Zmm, a: Zmm, weights: Zmm) -> Zmm {
        Zmm::from_whole(detected!(_mm512_dpbusd_epi32(sum.whole(), weights.whole(), a.whole())))
    }

    #[inline(always)]
    fn dot_words(sum: Zmm, a: Zmm, b: Zmm) -> Zmm {
        Zmm::from_whole(detected!(_mm512_dpwssd_epi32(sum.whole(), a.whole(), b.whole())))
    }
}

impl Isa for Avx512Bf16 {
    type V = Zmm;
    type Weights = Paired<Self>;
    type F16 = Halves<Avx512>;
    type Fp8 = Paired<Self>;
    type Cache = Paired<Self>;
    type Bytes = Quads<Avx512Vnni>;
    type Words = Words<Avx512Vnni>;

    const NAME: &'static str = "avx512-bf16";

    shapes!();
    features!("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512bf16,avx512vbmi");

    #[inline(always)]
    fn dot_pairs(sum: Zmm, a: Zmm, b: Zmm) -> Zmm {
        Zmm(detected!(_mm512_dpbf16_ps(sum.0, transmute::<__m512, __m512bh>(a.0), transmute::<__m512, __m512bh>(b.0))))
    }

    #[inline(always)]
    fn look_up_wide(bytes: Zmm, table: &[u8; 128]) -> Zmm {
        let [first, second]: [[f32; LANES]; 2] = bytemuck::cast(*table);
        Zmm::from_whole(detected!(_mm512_permutex2var_epi8(
            Zmm::from_array(first).whole(),
            bytes.whole(),
            Zmm::from_array(second).whole()
        )))
    }

    #[inline(always)]
    fn narrow(values: Zmm) -> [u16; LANES] {
        detected!(transmute::<__m256bh, [u16; LANES]>(_mm512_cvtneps_pbh(values.0)))
    }
}

impl Zmm {
    #[inline(always)]
    fn whole(self) -> __m512i {
        detected!(_mm512_castps_si512(self.0))
    }

    #[inline(always)]
    fn from_whole(bits: __m512i) -> Self {
        Self(detected!(_mm512_castsi512_ps(bits)))
    }
}

operators!(Zmm, |a, b| {
    Add add => Zmm(detected!(_mm512_add_ps(a.0, b.0))),
    Sub sub => Zmm(detected!(_mm512_sub_ps(a.0, b.0))),
    Mul mul => Zmm(detected!(_mm512_mul_ps(a.0, b.0))),
    Div div => Zmm(detected!(_mm512_div_ps(a.0, b.0))),
});

impl Vector for Zmm {
    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self(detected!(_mm512_set1_ps(value)))
    }

    #[inline(always)]
    fn from_array(values: [f32; LANES]) -> Self {
        Self(detected!(transmute::<[f32; LANES], __m512>(values)))
    }

    #[inline(always)]
    fn to_array(self) -> [f32; LANES] {
        detected!(transmute::<__m512, [f32; LANES]>(self.0))
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(detected!(_mm512_fmadd_ps(self.0, factor.0, addend.0)))
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        Self(detected!(_mm512_max_ps(self.0, other.0)))
    }

    #[inline(always)]
    fn min(self, other: Self) -> Self {
        Self(detected!(_mm512_min_ps(self.0, other.0)))
    }

    #[inline(always)]
    fn zero_below(self, key: Self, limit: Self) -> Self {
        Self(detected!(_mm512_maskz_mov_ps(_mm512_cmp_ps_mask::<_CMP_NLT_UQ>(key.0, limit.0), self.0)))
    }

    #[inline(always)]
    fn and(self, other: Self) -> Self {
        Self::from_whole(detected!(_mm512_and_si512(self.whole(), other.whole())))
    }

    #[inline(always)]
    fn or(self, other: Self) -> Self {
        Self::from_whole(detected!(_mm512_or_si512(self.whole(), other.whole())))
    }

    #[inline(always)]
    fn shift_left(self, bits: usize) -> Self {
        Self::from_whole(detected!(_mm512_sll_epi32(self.whole(), _mm_cvtsi32_si128(bits as i32))))
    }

    #[inline(always)]
    fn shift_right(self, bits: usize) -> Self {
        Self::from_whole(detected!(_mm512_srl_epi32(self.whole(), _mm_cvtsi32_si128(bits as i32))))
    }

    #[inline(always)]
    fn add_whole(self, other: Self) -> Self {
        Self::from_whole(detected!(_mm512_add_epi32(self.whole(), other.whole())))
    }

    #[inline(always)]
    fn whole_to_float(self) -> Self {
        Self(detected!(_mm512_cvtepi32_ps(self.whole())))
    }

    #[inline(always)]
    fn from_signed_bytes(bytes: &[u8; LANES]) -> Self {
        Self::from_whole(detected!(_mm512_cvtepi8_epi32(_mm_loadu_si128(bytes.as_ptr().cast()))))
    }

    #[inline(always)]
    fn look_up(self, table: [u8; 16]) -> Self {
        Self::from_whole(detected!(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(bytemuck::cast(table)), self.whole())))
    }

    #[inline(always)]
    fn interleave(self, other: Self) -> [Self; 2] {
        let (a, b) = (self.whole(), other.whole());
        [
            Self::from_whole(detected!(_mm512_unpacklo_epi8(a, b))),
            Self::from_whole(detected!(_mm512_unpackhi_epi8(a, b))),
        ]
    }

    #[inline(always)]
    fn swap_lanes<const DISTANCE: usize>(self) -> Self {
        Self(detected!(match DISTANCE {
            1 => _mm512_permute_ps::<0b10_11_00_01>(self.0),
            2 => _mm512_permute_ps::<0b01_00_11_10>(self.0),
            4 => _mm512_shuffle_f32x4::<0b10_11_00_01>(self.0, self.0),
            _ => _mm512_shuffle_f32x4::<0b01_00_11_10>(self.0, self.0),
        }))
    }

    #[inline(always)]
    fn from_f16(halves: [u16; LANES]) -> Self {
        Self(detected!(_mm512_cvtph_ps(transmute::<[u16; LANES], __m256i>(halves))))
    }

    #[inline(always)]
    fn to_f16(self) -> [u16; LANES] {
        detected!(transmute::<__m256i, [u16; LANES]>(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0)))
    }
}
