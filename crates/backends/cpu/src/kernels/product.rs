//! The register-tiled product that linear layers and both halves of attention run on.
//!
//! The right operand is in *strips* of 16 columns. A strip is a sequence of lines of 64 bytes, each of which holds a few
//! of its rows as a [`Dot`] says, and eight lines make a *run*. Weights and the KV cache are both kept this way. Each
//! output is one chain of multiply-adds, from the first run to the last, whatever the tile's shape; so neither the count
//! of rows nor a break between runs changes a bit of it.

use std::marker::PhantomData;
use std::ops::Range;

use super::dot::Dot;
use crate::isa::{Isa, LANES, Vector};

pub(crate) const LINE_BYTES: usize = 64;
pub(crate) const RUN_BYTES: usize = 8 * LINE_BYTES;

/// A lone tile reads at the memory's pace. With four strips a short reach beats a long one, by about a sixth on Ice Lake and on
/// Zen 5. With fewer, it takes a long one to keep the memory busy.
fn streaming_ahead_bytes(strips: usize) -> usize {
    RUN_BYTES * if strips < 4 { 16 / strips } else { 2 }
}

/// The most runs in one product.
pub(crate) const MOST_RUNS: usize = 256;

/// The offsets of runs that lie end to end.
pub(crate) static CONSECUTIVE: [usize; MOST_RUNS] = {
    let (mut offsets, mut run) = ([0; MOST_RUNS], 0);
    while run < MOST_RUNS {
        offsets[run] = run * RUN_BYTES;
        run += 1;
    }
    offsets
};

/// The left operand, in the order in which tiles read it: by tile, then run, then row.
pub(crate) struct Left<'a, D> {
    values: &'a mut [f32],
    rows: usize,
    /// Rows in every tile but the last.
    height: usize,
    runs: usize,
    dot: PhantomData<D>,
}

/// The right operand: run `r` of strip `s` starts at `strips[s] + runs[r]`.
#[derive(Clone, Copy)]
pub(crate) struct Right<'a> {
    pub strips: &'a [*const u8],
    pub runs: &'a [usize],
    pub prefetch: Prefetch<'a>,
}

/// What to fetch into the cache while the product runs: at most a run for each run that it reads.
#[derive(Clone, Copy)]
pub(crate) enum Prefetch<'a> {
    /// The runs at these addresses, in order.
    Listed(&'a [usize]),
    /// Where strips lie this far apart: the next ones, while several tiles go over these.
    NextStrips(usize),
}

/// Where the sums go.
pub(crate) struct Sums<'a> {
    pub values: &'a mut [f32],
    pub stride: usize,
    /// Whether they continue from what is there.
    pub resume: bool,
}

/// One register tile's work.
pub(crate) struct RegisterTile<'a> {
    left: *const f32,
    /// From one run of the left operand to the next.
    left_stride: usize,
    pub strips: &'a [*const u8],
    runs: &'a [usize],
    sums: *mut f32,
    sums_stride: usize,
    resume: bool,
    listed: &'a [usize],
    ahead_bytes: usize,
    /// What to add to that from this run on, where it has passed the strips' end.
    beyond: (usize, usize),
    /// The tiles that read the same strips take turns to prefetch: the first run that is this one's, and how many
    /// runs lie between its turns.
    turns: (usize, usize),
}

/// Values that a [`Left`] needs, on any instruction set.
pub(crate) fn left_len(rows: usize, runs: usize) -> usize {
    (rows + MOST_TILE_ROWS - 1) * runs * LANES
}

pub(crate) const MOST_TILE_ROWS: usize = 12;

/// Rows in each tile but the last, as even as they can be.
fn tile_height<I: Isa>(rows: usize) -> usize {
    rows.div_ceil(rows.div_ceil(I::ROWS))
}

impl<'a, D: Dot> Left<'a, D> {
    #[inline(always)]
    pub fn new(values: &'a mut [f32], rows: usize, runs: usize) -> Self {
        let height = tile_height::<D::Isa>(rows);
        assert!(values.len() >= rows.next_multiple_of(height) * runs * D::SLOTS);
        Self { values, rows, height, runs, dot: PhantomData }
    }

    /// Where [`Left::slots`] finds a row.
    #[inline(always)]
    pub fn place(&self, row: usize) -> usize {
        (row / self.height * self.runs * self.height + row % self.height) * D::SLOTS
    }

    #[inline(always)]
    pub fn slots(&mut self, place: usize, run: usize) -> &mut [f32] {
        &mut self.values[place + run * self.height * D::SLOTS..][..D::SLOTS]
    }

    /// The slots of each of a row's runs, and then maybe of other rows.
    #[inline(always)]
    pub fn runs_of(&mut self, row: usize) -> impl Iterator<Item = &mut [f32]> {
        let place = self.place(row);
        self.values[place..].chunks_mut(self.height * D::SLOTS).map(|slots| &mut slots[..D::SLOTS])
    }

    #[inline(always)]
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The slots of some runs, where it has only one tile.
    #[inline(always)]
    pub fn lone_tile(&self, runs: Range<usize>) -> &[f32] {
        assert!(self.rows == self.height);
        &self.values[runs.start * self.rows * D::SLOTS..runs.end * self.rows * D::SLOTS]
    }

    /// The rows of each tile.
    #[inline(always)]
    pub fn tiles(&self) -> impl Iterator<Item = Range<usize>> + use<D> {
        let (rows, height) = (self.rows, self.height);
        (0..rows).step_by(height).map(move |first| first..rows.min(first + height))
    }

    /// Multiplies whole tiles' `rows` by `right`. The first of them gives the first row of `sums`.
    ///
    /// # Safety
    /// Every run of every strip of `right` is readable, and nothing is writing it.
    pub unsafe fn multiply(&self, rows: Range<usize>, right: Right, sums: Sums) {
        assert!(right.runs.len() == self.runs);
        // SAFETY: the caller's contract is the same.
        unsafe { self.multiply_from(0, rows, right, sums) }
    }

    /// The same for as many runs as `right` has, from one of the left operand's.
    ///
    /// # Safety
    /// As for [`Left::multiply`].
    pub unsafe fn multiply_from(&self, first_run: usize, rows: Range<usize>, right: Right, sums: Sums) {
        let columns = right.strips.len() * LANES;
        assert!(
            first_run + right.runs.len() <= self.runs
                && rows.start.is_multiple_of(self.height)
                && rows.end <= self.rows
        );
        assert!(columns <= sums.stride && (rows.len() - 1) * sums.stride + columns <= sums.values.len());
        let tiles = rows.len().div_ceil(self.height);
        let mut strip = 0;
        while strip < right.strips.len() {
            let strips = &right.strips[strip..][..D::Isa::strips(self.height, right.strips.len() - strip)];
            let (listed, ahead_bytes, beyond) = match right.prefetch {
                Prefetch::Listed(runs) => (runs.get(strip * right.runs.len()..).unwrap_or_default(), 0, (0, 0)),
                Prefetch::NextStrips(bytes) if tiles == 1 => {
                    let ahead = streaming_ahead_bytes(strips.len()).min(right.runs.len() * RUN_BYTES);
                    let last_runs = right.runs.len() - ahead / RUN_BYTES;
                    (&[][..], ahead, (bytes * strips.len() - right.runs.len() * RUN_BYTES, last_runs))
                }
                Prefetch::NextStrips(bytes) => (&[][..], bytes * strips.len(), (0, 0)),
            };
            for (turn, first) in rows.clone().step_by(self.height).enumerate() {
                let tile = RegisterTile {
                    left: self.values[(first * self.runs + first_run * self.height) * D::SLOTS..].as_ptr(),
                    left_stride: self.height * D::SLOTS,
                    strips,
                    runs: right.runs,
                    sums: sums.values[(first - rows.start) * sums.stride + strip * LANES..].as_mut_ptr(),
                    sums_stride: sums.stride,
                    resume: sums.resume,
                    listed,
                    ahead_bytes,
                    beyond,
                    turns: (if ahead_bytes == 0 && listed.is_empty() { usize::MAX } else { turn }, tiles),
                };
                // SAFETY: the left operand and the sums are checked above, and the caller answers for the right.
                unsafe { D::Isa::tile::<D>(self.height.min(rows.end - first), &tile) };
            }
            strip += strips.len();
        }
    }
}

impl RegisterTile<'_> {
    /// # Safety
    /// The tile has `S` strips, and its three operands are valid for `R` rows, `S` strips and all of its runs.
    #[inline(always)]
    pub unsafe fn run<D: Dot, const R: usize, const S: usize>(&self) {
        let strips: [*const u8; S] = self.strips.try_into().expect("the tile's shape was chosen by its strips");
        let sum_at = |row: usize, strip: usize| {
            self.sums.wrapping_add(row * self.sums_stride + strip * LANES).cast::<[f32; LANES]>()
        };
        let mut sums = [[D::V::splat(0.0); S]; R];
        // SAFETY: every access is inside the rows, strips and runs that the caller vouches for.
        unsafe {
            if self.resume {
                for row in 0..R {
                    for strip in 0..S {
                        sums[row][strip] = D::V::from_array(*sum_at(row, strip));
                    }
                }
            }
            let (mut left, (mut turn, between)) = (self.left, self.turns);
            for (run, &offset) in self.runs.iter().enumerate() {
                if run == turn {
                    turn += between;
                    let ahead_bytes = self.ahead_bytes + if run >= self.beyond.1 { self.beyond.0 } else { 0 };
                    let mut ahead = strips;
                    for (strip, ahead) in ahead.iter_mut().enumerate() {
                        *ahead = match self.listed.get(run * S + strip) {
                            Some(&address) => std::ptr::without_provenance(address),
                            None => ahead.wrapping_add(offset + ahead_bytes),
                        };
                    }
                    for ahead in ahead {
                        for line in 0..RUN_BYTES / LINE_BYTES {
                            prefetch::<false>(ahead.wrapping_add(line * LINE_BYTES));
                        }
                    }
                }
                for line in 0..RUN_BYTES / LINE_BYTES {
                    let mut lines = strips;
                    for strip in 0..S {
                        lines[strip] = strips[strip].add(offset + line * LINE_BYTES);
                    }
                    D::add_line::<R, S>(&mut sums, left, line, lines);
                }
                left = left.add(self.left_stride);
            }
            for row in 0..R {
                for strip in 0..S {
                    *sum_at(row, strip) = sums[row][strip].to_array();
                }
            }
        }
    }
}

/// Into the first-level cache or the second. Any address will do.
#[inline(always)]
pub(crate) fn prefetch<const FIRST_LEVEL: bool>(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and SSE is part of x86-64.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
        if FIRST_LEVEL {
            _mm_prefetch::<_MM_HINT_T0>(address.cast())
        } else {
            _mm_prefetch::<_MM_HINT_T1>(address.cast())
        }
    }
    #[cfg(target_arch = "aarch64")]
    crate::isa::neon::prefetch(address);
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}
