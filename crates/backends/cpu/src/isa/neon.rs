//! Arm's NEON: a vector is four of 32 registers. What stable Rust has no intrinsic for is one line of assembly.

use std::arch::aarch64::*;
use std::arch::asm;
use std::mem::transmute;

use super::{Isa, LANES, Vector, detected, features, operators, tile_shapes};
use crate::kernels::dot::{Halves, Paired, Quads, Widened, Words};

pub(crate) struct Neon;

pub(crate) struct NeonDot;

pub(crate) struct NeonBf16;

#[derive(Clone, Copy)]
pub(crate) struct Quarters([float32x4_t; 4]);

/// At most 16 registers hold sums. With a fifth row, the compiler keeps them on the stack.
macro_rules! shapes {
    () => {
        const GROUP_TILE: (usize, usize) = (3, 1);

        tile_shapes! { 1 => [4, 2, 1], 2 => [2, 1], 3 => [1], 4 => [1] }
    };
}

/// Applies an expression to each quarter of the named vectors.
macro_rules! quarters {
    ($($name:ident = $vector:expr),+ => $body:expr) => {
        Quarters([
            { $(let $name = $vector.0[0];)+ detected!($body) },
            { $(let $name = $vector.0[1];)+ detected!($body) },
            { $(let $name = $vector.0[2];)+ detected!($body) },
            { $(let $name = $vector.0[3];)+ detected!($body) },
        ])
    };
}

/// The same with each quarter as another type of vector.
macro_rules! quarters_as {
    ($type:ty, $($name:ident = $vector:expr),+ => $body:expr) => {
        quarters!($($name = $vector),+ => {
            $(let $name = transmute::<float32x4_t, $type>($name);)+
            transmute::<$type, float32x4_t>($body)
        })
    };
}

impl Isa for Neon {
    type V = Quarters;
    type Weights = Widened<Self>;
    type F16 = Halves<Neon>;
    type Fp8 = Halves<Neon>;
    type Cache = Halves<Self>;
    type Bytes = Quads<Self>;
    type Words = Words<Neon>;

    const NAME: &'static str = "neon";

    shapes!();
    features!("neon");

    /// With no byte of `a` at −128, a pair of products fits 16 bits.
    #[inline(always)]
    fn dot_quads(sum: Quarters, a: Quarters, weights: Quarters) -> Quarters {
        quarters!(sum = sum, a = a, weights = weights => {
            let (a, weights) = (vreinterpretq_s8_f32(a), vreinterpretq_s8_f32(weights));
            let pairs = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(weights)), vmull_high_s8(a, weights));
            vreinterpretq_f32_s32(vpadalq_s16(vreinterpretq_s32_f32(sum), pairs))
        })
    }
}

impl Isa for NeonDot {
    type V = Quarters;
    type Weights = Widened<Neon>;
    type F16 = Halves<Neon>;
    type Fp8 = Halves<Neon>;
    type Cache = Halves<Neon>;
    type Bytes = Quads<Self>;
    type Words = Words<Neon>;

    const NAME: &'static str = "neon-dot";

    shapes!();
    features!("neon,dotprod");

    #[inline(always)]
    fn dot_quads(sum: Quarters, a: Quarters, weights: Quarters) -> Quarters {
        quarters!(sum = sum, a = a, weights = weights => sdot(sum, a, weights))
    }
}

impl Isa for NeonBf16 {
    type V = Quarters;
    type Weights = Paired<Self>;
    type F16 = Halves<Neon>;
    type Fp8 = Halves<Neon>;
    type Cache = Paired<Self>;
    type Bytes = Quads<NeonDot>;
    type Words = Words<Neon>;

    const NAME: &'static str = "neon-bf16";

    shapes!();
    features!("neon,dotprod,bf16");

    /// `bfdot` rounds to odd, but each lane is still a function of its own operands, so company changes no bit.
    #[inline(always)]
    fn dot_pairs(sum: Quarters, a: Quarters, b: Quarters) -> Quarters {
        quarters!(sum = sum, a = a, b = b => bfdot(sum, a, b))
    }
}

operators!(Quarters, |a, b| {
    Add add => quarters!(a = a, b = b => vaddq_f32(a, b)),
    Sub sub => quarters!(a = a, b = b => vsubq_f32(a, b)),
    Mul mul => quarters!(a = a, b = b => vmulq_f32(a, b)),
    Div div => quarters!(a = a, b = b => vdivq_f32(a, b)),
});

impl Vector for Quarters {
    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self([detected!(vdupq_n_f32(value)); 4])
    }

    #[inline(always)]
    fn from_array(values: [f32; LANES]) -> Self {
        Self(detected!(transmute::<[f32; LANES], [float32x4_t; 4]>(values)))
    }

    #[inline(always)]
    fn to_array(self) -> [f32; LANES] {
        detected!(transmute::<[float32x4_t; 4], [f32; LANES]>(self.0))
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        quarters!(a = self, b = factor, c = addend => vfmaq_f32(c, a, b))
    }

    /// Like the other instruction sets', and unlike `fmax`, it gives `other` where `self` is a NaN.
    #[inline(always)]
    fn max(self, other: Self) -> Self {
        quarters!(a = self, b = other => vbslq_f32(vcgtq_f32(a, b), a, b))
    }

    #[inline(always)]
    fn min(self, other: Self) -> Self {
        quarters!(a = self, b = other => vbslq_f32(vcltq_f32(a, b), a, b))
    }

    #[inline(always)]
    fn zero_below(self, key: Self, limit: Self) -> Self {
        quarters!(a = self, key = key, limit = limit => vbslq_f32(vcltq_f32(key, limit), vdupq_n_f32(0.0), a))
    }

    #[inline(always)]
    fn and(self, other: Self) -> Self {
        quarters_as!(uint32x4_t, a = self, b = other => vandq_u32(a, b))
    }

    #[inline(always)]
    fn or(self, other: Self) -> Self {
        quarters_as!(uint32x4_t, a = self, b = other => vorrq_u32(a, b))
    }

    #[inline(always)]
    fn shift_left(self, bits: usize) -> Self {
        quarters_as!(uint32x4_t, a = self => vshlq_u32(a, vdupq_n_s32(bits as i32)))
    }

    #[inline(always)]
    fn shift_right(self, bits: usize) -> Self {
        quarters_as!(uint32x4_t, a = self => vshlq_u32(a, vdupq_n_s32(-(bits as i32))))
    }

    #[inline(always)]
    fn add_whole(self, other: Self) -> Self {
        quarters_as!(uint32x4_t, a = self, b = other => vaddq_u32(a, b))
    }

    #[inline(always)]
    fn whole_to_float(self) -> Self {
        quarters!(a = self => vcvtq_f32_s32(vreinterpretq_s32_f32(a)))
    }

    #[inline(always)]
    fn from_signed_bytes(bytes: &[u8; LANES]) -> Self {
        Self::from_array(bytemuck::cast(bytes.map(|byte| i32::from(byte.cast_signed()))))
    }

    #[inline(always)]
    fn look_up(self, table: [u8; 16]) -> Self {
        quarters_as!(uint8x16_t, a = self => vqtbl1q_u8(vld1q_u8(table.as_ptr()), a))
    }

    #[inline(always)]
    fn interleave(self, other: Self) -> [Self; 2] {
        [
            quarters_as!(uint8x16_t, a = self, b = other => vzip1q_u8(a, b)),
            quarters_as!(uint8x16_t, a = self, b = other => vzip2q_u8(a, b)),
        ]
    }

    #[inline(always)]
    fn swap_lanes<const DISTANCE: usize>(self) -> Self {
        let [first, second, third, fourth] = self.0;
        match DISTANCE {
            1 => quarters!(a = self => vrev64q_f32(a)),
            2 => quarters!(a = self => vextq_f32::<2>(a, a)),
            4 => Self([second, first, fourth, third]),
            _ => Self([third, fourth, first, second]),
        }
    }

    #[inline(always)]
    fn from_f16(halves: [u16; LANES]) -> Self {
        detected!({
            let [a, b, c, d] = transmute::<[u16; LANES], [float16x4_t; 4]>(halves);
            Self([vcvt_f32_f16(a), vcvt_f32_f16(b), vcvt_f32_f16(c), vcvt_f32_f16(d)])
        })
    }

    #[inline(always)]
    fn to_f16(self) -> [u16; LANES] {
        let [a, b, c, d] = self.0;
        detected!({
            let halves = [vcvt_f16_f32(a), vcvt_f16_f32(b), vcvt_f16_f32(c), vcvt_f16_f32(d)];
            transmute::<[float16x4_t; 4], [u16; LANES]>(halves)
        })
    }
}

/// Into the second-level cache. Any address will do.
#[inline(always)]
pub(crate) fn prefetch(address: *const u8) {
    // SAFETY: a prefetch never faults, and changes neither memory nor a register.
    unsafe { asm!("prfm pldl2keep, [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags)) }
}

/// Defines the intrinsic for an instruction that adds to `sum` the products of the `$parts` of each lane.
macro_rules! dot_instruction {
    ($name:ident, $feature:literal, $parts:literal) => {
        #[inline]
        #[target_feature(enable = $feature)]
        fn $name(mut sum: float32x4_t, a: float32x4_t, b: float32x4_t) -> float32x4_t {
            // SAFETY: the function's feature is the instruction's, which touches only these registers.
            unsafe {
                asm!(
                    concat!(stringify!($name), " {0:v}.4s, {1:v}.", $parts, ", {2:v}.", $parts),
                    inout(vreg) sum, in(vreg) a, in(vreg) b,
                    options(pure, nomem, nostack, preserves_flags),
                );
            }
            sum
        }
    };
}

dot_instruction!(sdot, "dotprod", "16b");
dot_instruction!(bfdot, "bf16", "8h");
