//! Quantised number formats, by what they take.

use crate::ShareShape;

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

impl QuantFormat {
    /// Two bytes that stay two bytes, whatever type the engine computes in.
    pub const STORED: Self = Self::grouped(16, ROW, 0);
    /// FP8 or INT8, with a scale for each output.
    pub const BYTE: Self = Self::grouped(8, ROW, 32);
    pub const MXFP4: Self = Self::grouped(4, 32, 8);
    pub const MXFP8: Self = Self::grouped(8, 32, 8);
    pub const NVFP4: Self = Self::grouped(4, 16, 8);
    /// bitsandbytes' four-bit types.
    pub const NF4: Self = Self::grouped(4, 64, 32);

    pub const fn grouped(bits: u64, columns: u64, scale_bits: u64) -> Self {
        Self { bits, block_rows: 1, block_columns: columns, scale_bits }
    }

    /// Integers as AWQ, GPTQ and compressed-tensors pack them. Without a group, a row has one scale.
    pub fn integer(bits: u64, group: Option<u64>, zero_point: bool) -> Self {
        Self::grouped(bits, group.unwrap_or(ROW), if zero_point { 16 + bits } else { 16 })
    }

    pub fn value_bytes(self, shape: ShareShape) -> u64 {
        (shape.values() * self.bits).div_ceil(8)
    }

    pub fn scale_bytes(self, shape: ShareShape) -> u64 {
        let blocks = shape.experts * shape.rows.div_ceil(self.block_rows) * shape.columns.div_ceil(self.block_columns);
        (blocks * self.scale_bits).div_ceil(8)
    }
}
