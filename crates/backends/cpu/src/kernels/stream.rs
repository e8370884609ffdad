//! Reading a strip from its start to its end, and the F16 words in it.

use half::f16;

use super::product::{LINE_BYTES, prefetch};
use crate::isa::{LANES, Vector};

/// An F16 for each lane.
pub(crate) const WORD_BYTES: usize = 2 * LANES;

/// In all the streams that are read side by side: what hides the memory's latency.
const AHEAD_BYTES: usize = 8192;

/// What is left of a strip. It fetches what will be read soon, going on to the strip that will take its place.
#[derive(Clone, Copy)]
pub(crate) struct Stream<'a> {
    rest: &'a [u8],
    /// The bytes of the strips that are read beside this one.
    beside: usize,
    ahead: usize,
    /// One stream with little arithmetic is best fetched into the first-level cache. Any other is faster by way of the second,
    /// by up to a third on Zen 5.
    pub is_alone: bool,
}

impl<'a> Stream<'a> {
    /// For one of `together` neighbouring strips that are read side by side.
    #[inline(always)]
    pub fn new(strip: &'a [u8], together: usize) -> Self {
        Self { is_alone: false, rest: strip, beside: (together - 1) * strip.len(), ahead: AHEAD_BYTES / together }
    }

    /// Fetches what taking these bytes would, and passes over them.
    #[inline(always)]
    pub fn pass(&mut self, bytes: usize) {
        self.take(bytes.min(self.rest.len()), bytes.div_ceil(LINE_BYTES));
    }

    /// The address that is fetched once this many more bytes have been taken.
    #[inline(always)]
    pub fn upcoming(&self, bytes: usize) -> usize {
        let ahead = self.ahead + bytes;
        self.rest.as_ptr().addr() + ahead + if self.rest.len() > ahead { 0 } else { self.beside }
    }

    /// The next bytes, which take about this many lines.
    #[inline(always)]
    pub fn take(&mut self, bytes: usize, lines: usize) -> &'a [u8] {
        let ahead = self.upcoming(0);
        for address in (0..lines).map(|line| std::ptr::without_provenance(ahead + line * LINE_BYTES)) {
            if self.is_alone { prefetch::<true>(address) } else { prefetch::<false>(address) }
        }
        let taken;
        (taken, self.rest) = self.rest.split_at(bytes);
        taken
    }
}

#[inline(always)]
pub(crate) fn halves<V: Vector>(word: &[u8]) -> V {
    V::from_f16(bytemuck::pod_read_unaligned(&word[..WORD_BYTES]))
}

pub(crate) fn store_half(word: &mut [u8], lane: usize, value: f32) {
    word[2 * lane..][..2].copy_from_slice(&f16::from_f32(value).to_le_bytes());
}

/// What to divide a row's scales and minimums by, so that F16 keeps the most of them. With a power of two that brings the
/// largest just below 2^15, only the exponents change.
pub(crate) fn row_scale(scales: &[f32], minimums: &[f32]) -> f32 {
    match (scales, minimums) {
        ([only], []) => only.abs(),
        _ => {
            let largest = scales.iter().chain(minimums).fold(0f32, |largest, value| largest.max(value.abs()));
            f32::from_bits(largest.to_bits() & 0x7f80_0000) / 16384.0
        }
    }
}
