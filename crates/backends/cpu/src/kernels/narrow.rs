//! Products with weights that are stored narrower than any [`Dot`] reads them.
//!
//! A lone row widens them in registers. Several rows share the work: a few runs are widened into scratch, and the usual
//! tiles run on that. Both widen alike and add in the same order, so they give the same bits.

use std::ops::Range;

use super::dot::Dot;
use super::product::{LINE_BYTES, Left, Prefetch, RUN_BYTES, Right, Sums, prefetch};
use crate::isa::{LANES, Vector};

/// The scratch, in values: enough for the widest tile, and small enough for the first-level cache.
pub(crate) const WIDE_VALUES: usize = 8 << 10;
const WIDE_STRIPS: usize = 2;
const AHEAD_BYTES: usize = 1024;

/// A way to store a strip. A run of it widens to a vector for each slot of its [`Dot`].
pub(crate) trait Narrow: Copy {
    type Dot: Dot;
    /// What is worked out once for a run: its scales.
    type Scales: Copy;

    /// The bytes of a run's codes. A strip starts with those of all its runs.
    const CODE_BYTES: usize;

    /// Where in a strip a run's scales are.
    fn scales_at(self, run: usize) -> usize;
    fn scales(self, bytes: &[u8]) -> Self::Scales;
    fn widen(codes: &[u8], scales: Self::Scales, slot: usize) -> Wide<Self>;
    /// Adds a run's products with one row's slots, to the same bits as its [`Dot`] would once they were widened.
    /// Each strip gives its codes and its scales.
    fn add_run<const S: usize>(self, sums: &mut [Wide<Self>; S], left: &[f32], strips: [(&[u8], &[u8]); S]);
}

pub(crate) type Wide<N> = <<N as Narrow>::Dot as Dot>::V;

/// Multiplies all of `left` by some runs of `strips`.
#[inline(always)]
pub(crate) fn multiply<N: Narrow>(
    format: N,
    left: Left<N::Dot>,
    (strips, runs): (&[&[u8]], Range<usize>),
    wide: &mut [f32],
    sums: Sums,
) {
    let Some(row) = left.lone_row() else { return through_scratch(format, left, (strips, runs), wide, sums) };
    let mut done = 0;
    while done < strips.len() {
        let (strips, out) = (&strips[done..], &mut sums.values[done * LANES..]);
        done += match strips.len() {
            4.. => in_registers::<N, 4>(format, row, strips, runs.start, out),
            2.. => in_registers::<N, 2>(format, row, strips, runs.start, out),
            _ => in_registers::<N, 1>(format, row, strips, runs.start, out),
        };
    }
}

/// Takes the first `S` strips, and gives that count.
#[inline(always)]
fn in_registers<N: Narrow, const S: usize>(
    format: N,
    row: &[f32],
    strips: &[&[u8]],
    first_run: usize,
    out: &mut [f32],
) -> usize {
    let mut sums = [Wide::<N>::splat(0.0); S];
    for strip in (0..S).filter(|_| first_run > 0) {
        sums[strip] = Vector::load(&out[strip * LANES..][..LANES]);
    }
    for (run, left) in (first_run..).zip(row.chunks_exact(N::Dot::SLOTS)) {
        let (at, mut opened) = (format.scales_at(run), [(&[][..], &[][..]); S]);
        for strip in 0..S {
            opened[strip] = open::<N>(strips[strip], run, at);
        }
        format.add_run(&mut sums, left, opened);
    }
    for strip in 0..S {
        sums[strip].store(&mut out[strip * LANES..][..LANES]);
    }
    S
}

#[inline(always)]
fn through_scratch<N: Narrow>(
    format: N,
    left: Left<N::Dot>,
    (strips, runs): (&[&[u8]], Range<usize>),
    wide: &mut [f32],
    sums: Sums,
) {
    const LINES: usize = RUN_BYTES / LINE_BYTES;
    let (run_values, parts) = (N::Dot::SLOTS * LANES, N::Dot::SLOTS / LINES);
    let strip_values = WIDE_VALUES / WIDE_STRIPS;
    let offsets: [usize; WIDE_VALUES / WIDE_STRIPS / (LINES * LANES)] =
        std::array::from_fn(|run| run * run_values * size_of::<f32>());
    for (index, strips) in strips.chunks(WIDE_STRIPS).enumerate() {
        for first in runs.clone().step_by(strip_values / run_values) {
            let some = first..runs.end.min(first + strip_values / run_values);
            for (strip, wide) in strips.iter().zip(wide.chunks_exact_mut(strip_values)) {
                for (run, wide) in some.clone().zip(wide.chunks_exact_mut(run_values)) {
                    let (codes, scales) = open::<N>(strip, run, format.scales_at(run));
                    let scales = format.scales(scales);
                    each_slot::<N>(
                        #[inline(always)]
                        |slot| {
                            let line = slot % parts * LINES + slot / parts;
                            N::widen(codes, scales, slot).store(&mut wide[line * LANES..][..LANES]);
                        },
                    );
                }
            }
            let starts: [_; WIDE_STRIPS] = std::array::from_fn(|strip| wide[strip * strip_values..].as_ptr().cast());
            let right = Right {
                strips: &starts[..strips.len()],
                runs: &offsets[..some.len()],
                prefetch: Prefetch::Listed(&[]),
            };
            let values = &mut sums.values[index * WIDE_STRIPS * LANES..];
            let sums = Sums { values, stride: sums.stride, resume: first > 0 };
            // SAFETY: the runs lie inside the scratch, which this thread alone has.
            unsafe { left.multiply_from(first - runs.start, 0..left.rows(), right, sums) };
        }
    }
}

/// A run's codes and scales. It asks for those of a later run too.
#[inline(always)]
fn open<N: Narrow>(strip: &[u8], run: usize, scales_at: usize) -> (&[u8], &[u8]) {
    let codes = &strip[run * N::CODE_BYTES..][..N::CODE_BYTES];
    for line in 0..N::CODE_BYTES / LINE_BYTES {
        prefetch(codes.as_ptr().wrapping_add(AHEAD_BYTES + line * LINE_BYTES));
    }
    prefetch(strip.as_ptr().wrapping_add(scales_at + 2 * LINE_BYTES));
    (codes, &strip[scales_at..])
}

/// Unrolled, so that each slot's shifts are constants.
#[inline(always)]
pub(crate) fn each_slot<N: Narrow>(mut body: impl FnMut(usize)) {
    macro_rules! unrolled {
        ($($slot:literal)+) => {$(
            if $slot < N::Dot::SLOTS {
                body($slot);
            }
        )+};
    }
    unrolled!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
}
