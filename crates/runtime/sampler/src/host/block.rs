//! Few of a row's tokens matter to most passes. So a pass tests a block of logits without a branch, which the compiler
//! turns into vector code, and looks closer only at the blocks that pass.

use std::num::NonZero;

pub const BLOCK: usize = 64;

#[inline(always)]
pub fn any(block: &[f32], test: impl Fn(f32) -> bool) -> bool {
    let mut found = false;
    for &logit in block {
        found |= test(logit);
    }
    found
}

/// The places in a block at which a flag is set, lowest first.
pub struct SetBits(u64);

impl SetBits {
    #[inline(always)]
    pub fn total(&self) -> usize {
        self.0.count_ones() as usize
    }

    #[inline(always)]
    pub fn new(flags: &[bool; BLOCK]) -> Self {
        // The product gathers the lowest bit of each of eight bytes in its top byte.
        let pack = |eight: [bool; 8]| u64::from_le_bytes(eight.map(u8::from)).wrapping_mul(0x0102_0408_1020_4080) >> 56;
        Self(flags.as_chunks().0.iter().rev().fold(0, |bits, &eight| bits << 8 | pack(eight)))
    }
}

impl Iterator for SetBits {
    type Item = usize;

    #[inline(always)]
    fn next(&mut self) -> Option<usize> {
        let lane = NonZero::new(self.0)?.trailing_zeros();
        self.0 &= self.0 - 1;
        Some(lane as usize)
    }
}
