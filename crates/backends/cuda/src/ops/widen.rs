//! In a long step, a quantised matrix is written out in BF16 and multiplied by cuBLASLt. That moves five bytes for
//! each weight instead of one, so it pays only where cuBLASLt's arithmetic is much faster than that of our kernels.

use plimsoll_cuda_driver::{Arg, DeviceSpan, Result, args};
use plimsoll_graph::{Weight, WeightId};

use super::product::{FIRST_NARROW, WEIGHTS};
use super::{MOST_THREADS, Runner, WARP};
use crate::layout::{BF16, WeightLayout};

/// The shortest step that widens on such a card, if any does. These are estimates, from the cards' rated bandwidth and
/// arithmetic.
pub fn least_widened_rows(capability: (u8, u8)) -> Option<usize> {
    match capability {
        // Hopper's and Blackwell's fastest instructions are ones that our kernels lack.
        (9..=11, _) => Some(512),
        (8, 0) => Some(1536),
        // The other cards have too little bandwidth, and no such instructions.
        _ => None,
    }
}

/// The room for a widened copy, or zero where a step of this many rows makes none.
pub(crate) fn scratch(weight: &Weight, rows: usize, capability: (u8, u8)) -> usize {
    let (layout, is_long) =
        (WeightLayout::of(weight), least_widened_rows(capability).is_some_and(|least| rows >= least));
    if layout.is_narrow() && is_long { layout.lines * layout.stride * BF16 } else { 0 }
}

impl Runner<'_> {
    pub(super) fn widen(&self, weight: WeightId, to: DeviceSpan) -> Result<()> {
        let (layout, (values, scales)) = (WeightLayout::of(&self.plan.graph[weight]), self.matrix(weight));
        let kind = self.kind_of(weight);
        let pieces = layout.stride * WEIGHTS[kind].1 / u128::BITS as usize;
        let threads = pieces.next_multiple_of(WARP).min(MOST_THREADS);
        let kernel = self.kernels.widen[kind - FIRST_NARROW];
        let launch = kernel.over([layout.lines, pieces.div_ceil(threads), 1], threads);
        self.device.launch(launch, args![values, scales, to, Arg::of(&layout.for_kernels())])
    }
}
