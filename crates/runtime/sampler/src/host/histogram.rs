//! The histogram of one row.

use super::block::{BLOCK, SetBits, any};
use crate::math::{from_key, key, to_mass};
use crate::passes::{BINS, Measure, Window};

/// Up to this many tokens are cheaper to weigh one by one than with the rest of their block.
const FEW: usize = 4;

#[inline(always)]
pub fn histogram(logits: &[f32], mut window: Window, bins: &mut [u64]) {
    let mut lanes = Lanes([[0; _]; BINS]);
    let (blocks, rest) = logits.as_chunks();
    let mut last = [f32::NAN; BLOCK];
    last[..rest.len()].copy_from_slice(rest);
    let (mut bounds, mut inside) = (Bounds::new(window), 0);
    'row: for block in blocks.iter().chain([&last]) {
        if !any(block, |logit| bounds.hold(logit)) {
            continue;
        }
        inside += lanes.add(block, window, bounds) as u64;
        // The window shrinks from below as its bins fill, so a narrow top-k soon passes over nearly every block.
        while matches!(window.measure, Measure::Count { enough } if inside > enough) {
            inside -= lanes.total(window.digit(window.low));
            let bin_end = window.low | ((1 << window.shift) - 1);
            if bin_end >= window.high.min(key(f32::MAX)) {
                break 'row;
            }
            window.low = bin_end + 1;
            bounds = Bounds::new(window);
        }
    }
    for (digit, bin) in (0..=u8::MAX).zip(bins) {
        *bin = lanes.total(digit);
    }
}

/// A window in terms of logits, which are cheaper to compare than to turn into keys.
#[derive(Clone, Copy)]
struct Bounds {
    lowest: f32,
    /// NaN where nothing is above the window, since +∞ ranks with the largest finite number.
    above: f32,
}

impl Bounds {
    #[inline(always)]
    fn new(Window { low, high, .. }: Window) -> Self {
        Self { lowest: from_key(low), above: if high < key(f32::MAX) { from_key(high + 1) } else { f32::NAN } }
    }

    #[inline(always)]
    fn hold(self, logit: f32) -> bool {
        let too_high = logit >= self.above;
        (logit >= self.lowest) & !too_high
    }
}

/// Neighbours often share a bin. With several lanes in it, an addition need not wait for the one before.
struct Lanes([[u64; 4]; BINS]);

impl Lanes {
    /// Returns the count of the block's tokens that are inside the window.
    #[inline(always)]
    fn add(&mut self, block: &[f32; BLOCK], window: Window, bounds: Bounds) -> usize {
        let (mut inside, mut digits) = ([false; BLOCK], [0; BLOCK]);
        for lane in 0..BLOCK {
            inside[lane] = bounds.hold(block[lane]);
        }
        let members = SetBits::new(&inside);
        let total = members.total();
        if total <= FEW {
            for logit in members.map(|lane| block[lane]) {
                self.0[usize::from(window.digit(key(logit)))][0] += match window.measure {
                    Measure::Count { .. } => 1,
                    Measure::Mass(softmax) => softmax.mass(logit),
                };
            }
            return total;
        }
        for lane in 0..BLOCK {
            digits[lane] = window.digit(key(block[lane]));
        }
        let mut amounts = [1; BLOCK];
        if let Measure::Mass(softmax) = window.measure {
            let mut weights = [0.0; BLOCK];
            for lane in 0..BLOCK {
                weights[lane] = softmax.weight(block[lane]);
            }
            for lane in 0..BLOCK {
                amounts[lane] = to_mass(weights[lane]);
            }
        }
        let add = |lane: usize| self.0[usize::from(digits[lane])][lane % 4] += amounts[lane];
        if total == BLOCK {
            (0..BLOCK).for_each(add)
        } else {
            members.for_each(add)
        }
        total
    }

    #[inline(always)]
    fn total(&self, digit: u8) -> u64 {
        self.0[usize::from(digit)].iter().sum()
    }
}
