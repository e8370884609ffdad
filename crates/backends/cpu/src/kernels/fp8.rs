//! E4M3, in which the cache can be kept: a sign, four bits of exponent and three of fraction, up to 448.

/// Rounds to the nearest, with ties to even, and saturates.
#[inline(always)]
pub(crate) fn encode(value: f32) -> u8 {
    const SMALLEST_NORMAL: f32 = 1.0 / 64.0;
    // Adding this leaves a subnormal's count of steps, each 2⁻⁹, in the low bits.
    const SUBNORMAL_ROUNDER: f32 = 16384.0;
    let size = value.abs().min(448.0);
    let bits = size.to_bits();
    let normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20).wrapping_sub((127 - 7) << 3);
    let code = if size < SMALLEST_NORMAL { (size + SUBNORMAL_ROUNDER).to_bits() } else { normal };
    (value.to_bits() >> 24 & 0x80 | code & 0x7f) as u8
}

#[cfg(test)]
mod tests {
    use half::{bf16, f16};

    use super::*;
    use crate::isa::portable::Portable;
    use crate::kernels::dot::{CacheDot, Halves, Widened};

    fn value(code: u8) -> f32 {
        let (exponent, fraction) = (i32::from(code >> 3 & 15), f32::from(code & 7) / 8.0);
        let size = if exponent == 0 { fraction / 64.0 } else { (1.0 + fraction) * 2f32.powi(exponent - 7) };
        if code & 0x80 == 0 { size } else { -size }
    }

    #[test]
    fn every_code_widens_to_its_value_and_back() {
        for code in (0..=255).filter(|code| code & 0x7f != 0x7f) {
            assert_eq!(bf16::from_bits(Widened::<Portable>::from_fp8(code)).to_f32(), value(code));
            assert_eq!(
                f16::from_bits(Halves::<Portable>::from_fp8(code)).to_f32() * Halves::<Portable>::FP8_DIVISOR,
                value(code)
            );
            assert_eq!(encode(value(code)), code);
        }
    }

    #[test]
    fn ties_go_to_the_even_code_and_large_values_saturate() {
        for code in 0..0x7e {
            assert_eq!(encode((value(code) + value(code + 1)) / 2.0), code + code % 2);
        }
        assert_eq!([1e9, f32::NEG_INFINITY, f32::NAN].map(encode), [0x7e, 0xfe, 0x7e]);
    }
}
