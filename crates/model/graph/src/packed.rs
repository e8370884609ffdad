//! The few formats that every quantised checkpoint is read into, whatever its own spelling.

use crate::span::gcd;

/// A value is `(its code's number − zero) × scale`, with a scale and a zero for each group of each row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packed {
    pub code: Code,
    /// The columns that share a scale, a multiple of [`Packed::GRANULE`]. `None` is the whole row.
    pub group: Option<usize>,
    /// Whether each group has a zero of its own, and not [`Code::middle`].
    pub zeros: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    Uint4,
    Uint8,
    /// E2M1.
    Fp4,
    /// E4M3.
    Fp8,
}

/// Room for a rectangle of a packed matrix, row by row. It starts where a group does, unless a group is a whole row.
pub struct PackedValues<'a> {
    /// A byte for each.
    pub codes: &'a mut [u8],
    /// The columns that each scale and zero stand for. It may be a fraction of the checkpoint's own group.
    pub group: usize,
    pub scales: &'a mut [f32],
    /// Empty where the format has none.
    pub zeros: &'a mut [u8],
}

impl Packed {
    pub const GRANULE: usize = 16;

    /// In a row of this many columns.
    pub fn groups(self, columns: usize) -> usize {
        self.group.map_or(1, |group| columns.div_ceil(group))
    }

    /// With groups that end wherever the columns are cut at a multiple of `unit`. Ranks that share one of the
    /// checkpoint's groups each keep its scale.
    pub(crate) fn cut_at(self, unit: usize) -> Self {
        Self { group: self.group.map(|group| gcd(group, unit)), ..self }
    }
}

impl Code {
    pub fn bits(self) -> usize {
        if matches!(self, Self::Uint4 | Self::Fp4) { 4 } else { 8 }
    }

    /// The zero of a symmetric format.
    pub fn middle(self) -> u8 {
        match self {
            Self::Uint4 => 8,
            Self::Uint8 => 128,
            Self::Fp4 | Self::Fp8 => 0,
        }
    }

    pub fn number(self, code: u8) -> f32 {
        let (fraction_bits, bias) = match self {
            Self::Uint4 | Self::Uint8 => return code.into(),
            Self::Fp4 => (1, 1),
            Self::Fp8 => (3, 7),
        };
        let sign_bit = 1 << (self.bits() - 1);
        let (exponent, fraction) = (i32::from((code % sign_bit) >> fraction_bits), code % (1 << fraction_bits));
        let units = fraction + (u8::from(exponent > 0) << fraction_bits);
        let size = f32::from(units) * 2f32.powi(exponent.max(1) - bias - fraction_bits);
        if code & sign_bit == 0 { size } else { -size }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn floats_have_their_standard_values() {
        assert_eq!(
            [0, 1, 2, 3, 4, 5, 6, 7, 9].map(|code| Code::Fp4.number(code)),
            [0., 0.5, 1., 1.5, 2., 3., 4., 6., -0.5]
        );
        assert_eq!([1, 8, 0x38, 0xfe].map(|code| Code::Fp8.number(code)), [1. / 512., 1. / 64., 1., -448.]);
    }
}
