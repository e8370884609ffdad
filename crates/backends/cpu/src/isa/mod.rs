//! Instruction sets, behind one vector of 16 lanes. Kernels are written once over [`Isa`].
//!
//! An [`Isa`]'s methods are safe to call only because [`with_isa`] is the one place that names an implementation, and
//! a [`Path`] exists only for what this CPU can run.

#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx512;
#[cfg(target_arch = "aarch64")]
pub(crate) mod neon;
pub(crate) mod portable;
mod vector;

pub(crate) use self::vector::{LANES, Vector, first, operators};
use crate::kernels::dot::{CacheDot, Dot, FloatDot};
use crate::kernels::fp8_lines::Fp8Dot;
use crate::kernels::product::RegisterTile;

/// A set of kernels that this CPU can run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Path(pub(crate) InstructionSet);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum InstructionSet {
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16,
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "aarch64")]
    NeonBf16,
    #[cfg(target_arch = "aarch64")]
    NeonDot,
    #[cfg(target_arch = "aarch64")]
    Neon,
    Portable,
    PortableBf16,
}

impl Path {
    /// Fastest first. The last is the arithmetic of the BF16 and VNNI instructions in plain code, so that every machine tests
    /// the kernels that use them.
    pub fn available() -> Vec<Self> {
        let mut kinds = Vec::new();
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::is_x86_feature_detected as has;
            let avx2 = has!("avx2") && has!("fma") && has!("f16c");
            let avx512 = avx2 && has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl");
            let vnni = avx512 && has!("avx512vnni");
            kinds.extend((vnni && has!("avx512bf16") && has!("avx512vbmi")).then_some(InstructionSet::Avx512Bf16));
            kinds.extend(vnni.then_some(InstructionSet::Avx512Vnni));
            kinds.extend(avx512.then_some(InstructionSet::Avx512));
            kinds.extend(avx2.then_some(InstructionSet::Avx2));
        }
        #[cfg(target_arch = "aarch64")]
        {
            use std::arch::is_aarch64_feature_detected as has;
            kinds.extend((has!("dotprod") && has!("bf16")).then_some(InstructionSet::NeonBf16));
            kinds.extend(has!("dotprod").then_some(InstructionSet::NeonDot));
            // `bfdot` costs precision, and is known to repay that on Arm's own cores, but not on Apple's.
            if cfg!(target_vendor = "apple") {
                kinds.reverse();
            }
            kinds.extend(has!("neon").then_some(InstructionSet::Neon));
        }
        kinds.extend([InstructionSet::Portable, InstructionSet::PortableBf16]);
        kinds.into_iter().map(Self).collect()
    }

    pub fn best() -> Self {
        Self::available()[0]
    }

    pub fn name(self) -> &'static str {
        with_isa!(self, I => I::NAME)
    }

    /// The format of the 16-bit cache.
    pub fn half(self) -> plimsoll_conformance::Half {
        with_isa!(self, I => <I as Isa>::Cache::HALF)
    }

    /// Whether activations are rounded to BF16 on their way into a product.
    pub fn rounds_activations(self) -> bool {
        with_isa!(self, I => <<I as Isa>::Weights as Dot>::SLOTS < LANES)
    }

    pub(crate) fn widens_fp8_to_bf16(self) -> bool {
        with_isa!(self, I => <<I as Isa>::Fp8 as Dot>::SLOTS < LANES)
    }
}

/// Evaluates an expression with `$isa` naming a path's [`Isa`].
macro_rules! with_isa {
    ($path:expr, $isa:ident => $body:expr) => {
        match $path.0 {
            #[cfg(target_arch = "x86_64")]
            $crate::isa::InstructionSet::Avx512Bf16 => with_isa!(@ $isa = $crate::isa::avx512::Avx512Bf16, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::isa::InstructionSet::Avx512Vnni => with_isa!(@ $isa = $crate::isa::avx512::Avx512Vnni, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::isa::InstructionSet::Avx512 => with_isa!(@ $isa = $crate::isa::avx512::Avx512, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::isa::InstructionSet::Avx2 => with_isa!(@ $isa = $crate::isa::avx2::Avx2, $body),
            #[cfg(target_arch = "aarch64")]
            $crate::isa::InstructionSet::NeonBf16 => with_isa!(@ $isa = $crate::isa::neon::NeonBf16, $body),
            #[cfg(target_arch = "aarch64")]
            $crate::isa::InstructionSet::NeonDot => with_isa!(@ $isa = $crate::isa::neon::NeonDot, $body),
            #[cfg(target_arch = "aarch64")]
            $crate::isa::InstructionSet::Neon => with_isa!(@ $isa = $crate::isa::neon::Neon, $body),
            $crate::isa::InstructionSet::Portable => with_isa!(@ $isa = $crate::isa::portable::Portable, $body),
            $crate::isa::InstructionSet::PortableBf16 => with_isa!(@ $isa = $crate::isa::portable::PortableBf16, $body),
        }
    };
    (@ $isa:ident = $type:ty, $body:expr) => {{
        type $isa = $type;
        $body
    }};
}
pub(crate) use with_isa;

pub(crate) trait Isa: Sized + 'static {
    type V: Vector;

    /// How it multiplies by BF16 weights, by F16 and FP8 ones, by the cache, and by 8-bit weights. Each may borrow the tiles of
    /// an instruction set that this one includes.
    type Weights: FloatDot<V = Self::V>;
    type F16: FloatDot<V = Self::V>;
    type Fp8: Fp8Dot<V = Self::V>;
    type Cache: CacheDot<V = Self::V>;
    type Bytes: Dot<V = Self::V>;
    /// By 16-bit integers. It is used only where [`Isa::PREFERS_WORDS`].
    type Words: Dot<V = Self::V>;

    const NAME: &'static str;

    /// Whether [`Isa::dot_quads`] takes its weights unsigned, with 128 added to each.
    const BIASED_BYTES: bool = false;

    const SUMS_CODES_IN_16_BITS: bool = false;

    /// Whether [`Isa::dot_words`] is faster than its product by BF16 weights.
    const PREFERS_WORDS: bool = false;

    /// The most rows in a register tile of stored codes, and its strips.
    const GROUP_TILE: (usize, usize);

    /// The most rows in any other register tile.
    const ROWS: usize;

    /// How many of the strips that are left go in one tile of this many rows.
    fn strips(rows: usize, left: usize) -> usize;

    /// # Safety
    /// As for [`RegisterTile::run`], with a shape that [`Isa::strips`] allows for these rows or more.
    unsafe fn tile<D: Dot<Isa = Self>>(rows: usize, tile: &RegisterTile);

    /// Runs `body` compiled for this instruction set. It must be marked `#[inline(always)]`, as must all that it calls.
    fn enter<R>(body: impl FnOnce() -> R) -> R;

    /// `sum` plus, in each lane, the dot product of the BF16 pairs in `a` and `b`.
    #[inline(always)]
    fn dot_pairs(sum: Self::V, a: Self::V, b: Self::V) -> Self::V {
        a.low_half().mul_add(b.low_half(), a.high_half().mul_add(b.high_half(), sum))
    }

    /// For each byte, the table's entry at its lower seven bits.
    #[inline(always)]
    fn look_up_wide(bytes: Self::V, table: &[u8; 128]) -> Self::V {
        let bytes: [u8; 4 * LANES] = bytemuck::cast(bytes.to_array());
        Self::V::from_bytes(&bytes.map(|byte| table[usize::from(byte & 0x7f)]))
    }

    /// As [`Vector::to_bf16`].
    #[inline(always)]
    fn narrow(values: Self::V) -> [u16; LANES] {
        values.to_bf16()
    }

    /// With each lane of `sum` as a wrapping `i32`: adds the dot product of the four bytes in `a` and in `weights`.
    /// No byte of `a` may be −128.
    #[inline(always)]
    fn dot_quads(sum: Self::V, a: Self::V, weights: Self::V) -> Self::V {
        let mut sums: [i32; LANES] = bytemuck::cast(sum.to_array());
        let [a, weights]: [[[i8; 4]; LANES]; 2] = bytemuck::cast([a.to_array(), weights.to_array()]);
        for lane in 0..LANES {
            for byte in 0..4 {
                let weight = weights[lane][byte];
                let weight = if Self::BIASED_BYTES { i32::from(weight as u8) } else { weight.into() };
                sums[lane] = sums[lane].wrapping_add(i32::from(a[lane][byte]) * weight);
            }
        }
        Self::V::from_array(bytemuck::cast(sums))
    }

    /// With each lane of `sum` as a wrapping `i32`: adds the dot product of the two `i16` in `a` and in `b`.
    #[inline(always)]
    fn dot_words(sum: Self::V, a: Self::V, b: Self::V) -> Self::V {
        let mut sums: [i32; LANES] = bytemuck::cast(sum.to_array());
        let [a, b]: [[[i16; 2]; LANES]; 2] = bytemuck::cast([a.to_array(), b.to_array()]);
        for lane in 0..LANES {
            for word in 0..2 {
                sums[lane] = sums[lane].wrapping_add(i32::from(a[lane][word]) * i32::from(b[lane][word]));
            }
        }
        Self::V::from_array(bytemuck::cast(sums))
    }

    /// As [`Isa::dot_quads`], for codes from 0 to 63 with no bias. Where [`Isa::SUMS_CODES_IN_16_BITS`], a lane is two
    /// wrapping sums: of its first two products, and of its last two.
    #[inline(always)]
    fn dot_codes(sum: Self::V, a: Self::V, codes: Self::V) -> Self::V {
        Self::dot_quads(sum, a, codes)
    }

    /// What [`Isa::dot_codes`] has summed, as an `i32` in each lane.
    #[inline(always)]
    fn total_of_codes(sum: Self::V) -> Self::V {
        sum
    }
}

/// Implements [`Isa::ROWS`], [`Isa::strips`] and [`Isa::tile`] from the shapes that fit an instruction set's
/// registers: for each count of rows in order, the counts of strips, widest first and ending with 1.
macro_rules! tile_shapes {
    ($($rows:literal => [$($strips:literal),+]),+ $(,)?) => {
        const ROWS: usize = [$($rows),+].len();

        #[inline(always)]
        fn strips(rows: usize, left: usize) -> usize {
            let widths: &[usize] = match rows {
                $($rows => &[$($strips),+],)+
                _ => &[],
            };
            widths.iter().copied().find(|&strips| strips <= left).unwrap_or(1)
        }

        unsafe fn tile<D: $crate::kernels::dot::Dot<Isa = Self>>(
            rows: usize,
            tile: &$crate::kernels::product::RegisterTile,
        ) {
            match (rows, tile.strips.len()) {
                // SAFETY: the caller's contract is that of `RegisterTile::run`.
                $($(($rows, $strips) => Self::enter(#[inline(always)] || unsafe { tile.run::<D, $rows, $strips>() }),)+)+
                shape => unreachable!("no tile of shape {shape:?}"),
            }
        }
    };
}
pub(crate) use tile_shapes;

/// Implements [`Isa::enter`].
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! features {
    ($features:literal) => {
        #[inline(always)]
        fn enter<R>(body: impl FnOnce() -> R) -> R {
            #[target_feature(enable = $features)]
            fn compiled<R>(body: impl FnOnce() -> R) -> R {
                body()
            }
            $crate::isa::detected!(compiled(body))
        }
    };
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(crate) use features;

/// Calls intrinsics of the instruction set that the surrounding type stands for.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! detected {
    ($body:expr) => {
        // SAFETY: only `with_isa` names this type, and only for a `Path`, which is made after detecting its features.
        unsafe { $body }
    };
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(crate) use detected;
