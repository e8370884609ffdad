//! Plain Rust, for the compiler to vectorise as it can.

use super::{Isa, LANES, Vector, operators, tile_shapes};
use crate::kernels::dot::{Halves, Paired, Quads, Widened, Words};

pub(crate) struct Portable;

pub(crate) struct PortableBf16;

#[derive(Clone, Copy)]
pub(crate) struct PortableVector([f32; LANES]);

macro_rules! portable {
    ($isa:ty, $name:literal, $dot:ident, $fp8:ty, $as_vnni:literal) => {
        impl Isa for $isa {
            type V = PortableVector;
            type Weights = $dot<Self>;
            type F16 = Halves<Portable>;
            type Fp8 = $fp8;
            // Half precision is slow to widen without an instruction for it.
            type Cache = $dot<Self>;
            type Bytes = Quads<Self>;
            type Words = Words<Portable>;

            const NAME: &'static str = $name;
            const BIASED_BYTES: bool = $as_vnni;
            const PREFERS_WORDS: bool = $as_vnni;
            const GROUP_TILE: (usize, usize) = (2, 1);

            tile_shapes! { 1 => [2, 1], 2 => [1] }

            #[inline(always)]
            fn enter<R>(body: impl FnOnce() -> R) -> R {
                body()
            }
        }
    };
}

portable!(Portable, "portable", Widened, Halves<Portable>, false);
portable!(PortableBf16, "portable-bf16", Paired, Paired<Self>, true);

impl PortableVector {
    #[inline(always)]
    fn zip(mut self, other: Self, combine: impl Fn(f32, f32) -> f32) -> Self {
        for lane in 0..LANES {
            self.0[lane] = combine(self.0[lane], other.0[lane]);
        }
        self
    }

    #[inline(always)]
    fn zip_bits(self, other: Self, combine: impl Fn(u32, u32) -> u32) -> Self {
        self.zip(other, |a, b| f32::from_bits(combine(a.to_bits(), b.to_bits())))
    }
}

operators!(PortableVector, |a, b| {
    Add add => a.zip(b, |a, b| a + b),
    Sub sub => a.zip(b, |a, b| a - b),
    Mul mul => a.zip(b, |a, b| a * b),
    Div div => a.zip(b, |a, b| a / b),
});

impl Vector for PortableVector {
    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self([value; LANES])
    }

    #[inline(always)]
    fn from_array(values: [f32; LANES]) -> Self {
        Self(values)
    }

    #[inline(always)]
    fn to_array(self) -> [f32; LANES] {
        self.0
    }

    /// Rounds twice: a CPU that takes this path may have no fused instruction, and the library's is very slow.
    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        self * factor + addend
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        self.zip(other, |a, b| if a > b { a } else { b })
    }

    #[inline(always)]
    fn min(self, other: Self) -> Self {
        self.zip(other, |a, b| if a < b { a } else { b })
    }

    #[inline(always)]
    fn zero_below(mut self, key: Self, limit: Self) -> Self {
        for lane in 0..LANES {
            self.0[lane] = if key.0[lane] < limit.0[lane] { 0.0 } else { self.0[lane] };
        }
        self
    }

    #[inline(always)]
    fn and(self, other: Self) -> Self {
        self.zip_bits(other, |a, b| a & b)
    }

    #[inline(always)]
    fn or(self, other: Self) -> Self {
        self.zip_bits(other, |a, b| a | b)
    }

    #[inline(always)]
    fn shift_left(self, bits: usize) -> Self {
        self.zip_bits(self, |a, _| a << bits)
    }

    #[inline(always)]
    fn shift_right(self, bits: usize) -> Self {
        self.zip_bits(self, |a, _| a >> bits)
    }

    #[inline(always)]
    fn add_whole(self, other: Self) -> Self {
        self.zip_bits(other, u32::wrapping_add)
    }

    #[inline(always)]
    fn whole_to_float(self) -> Self {
        self.zip(self, |a, _| a.to_bits().cast_signed() as f32)
    }

    #[inline(always)]
    fn from_signed_bytes(bytes: &[u8; LANES]) -> Self {
        Self(bytemuck::cast(bytes.map(|byte| i32::from(byte.cast_signed()))))
    }

    #[inline(always)]
    fn look_up(self, table: [u8; 16]) -> Self {
        Self(bytemuck::cast(bytemuck::cast::<_, [u8; 64]>(self.0).map(|byte| table[usize::from(byte % 16)])))
    }

    #[inline(always)]
    fn interleave(self, other: Self) -> [Self; 2] {
        let both: [[u8; 64]; 2] = bytemuck::cast([self.0, other.0]);
        [0, 8].map(|first| {
            Self(bytemuck::cast::<[u8; 64], _>(std::array::from_fn(|at| {
                both[at % 2][at / 16 * 16 + first + at % 16 / 2]
            })))
        })
    }

    #[inline(always)]
    fn swap_lanes<const DISTANCE: usize>(self) -> Self {
        Self(std::array::from_fn(|lane| self.0[lane ^ DISTANCE]))
    }
}
