//! The bytes of a quantised weight that stays in its checkpoint's format, as it does in vLLM. Plimsoll repacks its own.

use plimsoll_families::{Scheme, Spelling};

/// A block of this many columns is the whole row.
const ROW: u64 = u64::MAX;

/// Small values, and a scale for each block of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QuantFormat {
    pub bits: u64,
    pub block_rows: u64,
    pub block_columns: u64,
    /// With the zero point, if there is one.
    pub scale_bits: u64,
}

/// One rank's share of a weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ShareShape {
    pub experts: u64,
    pub rows: u64,
    pub columns: u64,
}

impl ShareShape {
    pub fn values(self) -> u64 {
        self.experts * self.rows * self.columns
    }
}

impl QuantFormat {
    /// Two bytes that stay two bytes, whatever type the engine computes in.
    pub const STORED: Self = Self::grouped(16, ROW, 0);
    /// FP8 or INT8, with a scale for each output.
    pub const BYTE: Self = Self::grouped(8, ROW, 32);
    pub const MXFP4: Self = Self::grouped(4, 32, 8);
    pub const MXFP8: Self = Self::grouped(8, 32, 8);
    /// bitsandbytes' four-bit types.
    pub const NF4: Self = Self::grouped(4, 64, 32);

    pub const fn grouped(bits: u64, columns: u64, scale_bits: u64) -> Self {
        Self { bits, block_rows: 1, block_columns: columns, scale_bits }
    }

    pub(super) fn of(scheme: Scheme) -> Self {
        let (bits, group) = (scheme.bits as u64, scheme.group.map(|group| group as u64));
        match (scheme.rows, group) {
            _ if scheme.spelling == Spelling::BitsAndBytes => Self::NF4,
            (Some(rows @ 2..), Some(block_columns)) => Self { block_rows: rows as u64, block_columns, ..Self::BYTE },
            (_, Some(group)) if scheme.float => Self::grouped(bits, group, 8),
            (_, None) if bits == 8 && scheme.spelling == Spelling::Beside => Self::BYTE,
            // Integers as AWQ, GPTQ and compressed-tensors pack them. Without a group, a row has one scale.
            _ => Self::grouped(bits, group.unwrap_or(ROW), if scheme.zeros { 16 + bits } else { 16 }),
        }
    }

    pub fn value_bytes(self, shape: ShareShape) -> u64 {
        (shape.values() * self.bits).div_ceil(8)
    }

    pub fn scale_bytes(self, shape: ShareShape) -> u64 {
        let blocks = shape.experts * shape.rows.div_ceil(self.block_rows) * shape.columns.div_ceil(self.block_columns);
        (blocks * self.scale_bits).div_ceil(8)
    }
}
