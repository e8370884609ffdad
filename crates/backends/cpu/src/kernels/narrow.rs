//! Products with strips that are read in order, and may be stored narrower than their [`Dot`] reads them.
//!
//! A few rows widen them in registers, as they stream past. For more, some runs are widened into scratch, and the usual
//! tiles run on that. Both add in the same order, so they give the same bits.

use std::ops::Range;

use super::dot::Dot;
use super::product::{CONSECUTIVE, Left, MOST_TILE_ROWS, Prefetch, RUN_BYTES, Right, Sums};
use crate::isa::{Isa, LANES, Vector};

/// The scratch, in values. A smaller one would fit the first-level cache, but tiles lose more by resuming their sums.
pub(crate) const WIDE_VALUES: usize = 16 << 10;
/// Read side by side. One would wait for its own sum.
pub(crate) const STRIPS: usize = 2;
const RUN_VALUES: usize = RUN_BYTES / size_of::<f32>();

/// A place in a strip.
pub(crate) trait Narrow {
    type Dot: Dot;

    /// The lines of the next run.
    fn next(&mut self) -> [Wide<Self>; 8];

    /// The same, into memory.
    #[inline(always)]
    fn store_next(&mut self, out: &mut [f32]) {
        store(self.next(), out);
    }

    /// The address that is fetched once this many more runs have been read.
    fn upcoming(&self, runs: usize) -> usize;
}

pub(crate) type Wide<N> = <<N as Narrow>::Dot as Dot>::V;

/// Multiplies some runs of all the rows of `left` by the next runs of `strips`.
#[inline(always)]
pub(crate) fn multiply<N: Narrow>(
    left: &Left<N::Dot>,
    runs: Range<usize>,
    strips: &mut [N; STRIPS],
    wide: &mut [f32],
    sums: Sums,
) {
    // Where the product must widen the lines again, each row would have to, or they would not fit the registers.
    let few = if N::Dot::SLOTS < LANES { <N::Dot as Dot>::Isa::ROWS } else { 1 };
    match left.rows() {
        1 => lone_row(left.lone_tile(runs), strips, sums),
        rows if rows <= few => few_rows(left, runs, strips, sums),
        _ => through_scratch(left, runs, strips, wide, sums),
    }
}

#[inline(always)]
pub(crate) fn store<V: Vector>(lines: [V; 8], out: &mut [f32]) {
    for line in 0..8 {
        lines[line].store(&mut out[line * LANES..][..LANES]);
    }
}

#[inline(always)]
fn lone_row<N: Narrow>(row: &[f32], strips: &mut [N; STRIPS], out: Sums) {
    let mut sums = [[[Wide::<N>::splat(0.0)]]; STRIPS];
    for strip in (0..STRIPS).filter(|_| out.resume) {
        sums[strip] = [[Vector::load(&out.values[strip * LANES..][..LANES])]];
    }
    for left in row.chunks_exact(N::Dot::SLOTS) {
        // Unrolled by hand, since the compiler would keep a loop of this size, and the sums in memory.
        macro_rules! each_strip {
            ($($strip:literal)+) => {$(
                if let (Some(strip), Some(sums)) = (strips.get_mut($strip), sums.get_mut($strip)) {
                    let lines = strip.next();
                    for line in 0..8 {
                        let values = lines[line].to_array();
                        // SAFETY: `left` is a run of one row, and `values` is a line.
                        unsafe { N::Dot::add_line::<1, 1>(sums, left.as_ptr(), line, [values.as_ptr().cast()]) };
                    }
                }
            )+};
        }
        each_strip!(0 1);
    }
    for strip in 0..STRIPS {
        sums[strip][0][0].store(&mut out.values[strip * LANES..][..LANES]);
    }
}

/// The rows take turns with each run, and their sums wait in memory.
#[inline(always)]
fn few_rows<N: Narrow>(left: &Left<N::Dot>, runs: Range<usize>, strips: &mut [N; STRIPS], out: Sums) {
    let (rows, mut sums) = (left.rows().min(MOST_TILE_ROWS), [[[Wide::<N>::splat(0.0); STRIPS]]; MOST_TILE_ROWS]);
    for row in (0..rows).filter(|_| out.resume) {
        for strip in 0..STRIPS {
            sums[row][0][strip] = Vector::load(&out.values[row * out.stride + strip * LANES..][..LANES]);
        }
    }
    for left in left.lone_tile(runs).chunks_exact(rows * N::Dot::SLOTS) {
        let mut lines = [[[0.0; LANES]; 8]; STRIPS];
        store(strips[0].next(), lines[0].as_flattened_mut());
        store(strips[1].next(), lines[1].as_flattened_mut());
        for row in 0..rows {
            let (left, mut own) = (&left[row * N::Dot::SLOTS..][..N::Dot::SLOTS], sums[row]);
            for line in 0..8 {
                let mut starts = [std::ptr::null(); STRIPS];
                for strip in 0..STRIPS {
                    starts[strip] = lines[strip][line].as_ptr().cast();
                }
                // SAFETY: `left` is a run of one row, and each start is that of a line.
                unsafe { N::Dot::add_line::<1, STRIPS>(&mut own, left.as_ptr(), line, starts) };
            }
            sums[row] = own;
        }
    }
    for row in 0..rows {
        for strip in 0..STRIPS {
            sums[row][0][strip].store(&mut out.values[row * out.stride + strip * LANES..][..LANES]);
        }
    }
}

#[inline(always)]
fn through_scratch<N: Narrow>(
    left: &Left<N::Dot>,
    runs: Range<usize>,
    strips: &mut [N; STRIPS],
    wide: &mut [f32],
    sums: Sums,
) {
    let most = WIDE_VALUES / STRIPS / RUN_VALUES;
    for first in runs.clone().step_by(most) {
        let count = most.min(runs.end - first);
        for (strip, wide) in strips.iter_mut().zip(wide.chunks_exact_mut(WIDE_VALUES / STRIPS)) {
            for wide in wide.chunks_exact_mut(RUN_VALUES).take(count) {
                strip.store_next(wide);
            }
        }
        let starts: [_; STRIPS] = std::array::from_fn(|strip| wide[strip * WIDE_VALUES / STRIPS..].as_ptr().cast());
        // The tiles fetch the next runs bit by bit, or else widening them would wait for memory.
        let upcoming = &mut [0; WIDE_VALUES / RUN_VALUES][..count * STRIPS];
        for (at, address) in upcoming.iter_mut().enumerate() {
            *address = strips[at % STRIPS].upcoming(at / STRIPS);
        }
        let right = Right { strips: &starts, runs: &CONSECUTIVE[..count], prefetch: Prefetch::Listed(upcoming) };
        let sums = Sums { values: sums.values, stride: sums.stride, resume: sums.resume || first > runs.start };
        // SAFETY: the runs lie inside the scratch, which this thread alone has.
        unsafe { left.multiply_from(first, 0..left.rows(), right, sums) };
    }
}
