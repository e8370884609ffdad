//! What adapters add to a layer. `shrink` multiplies rows by their adapter's A in a pass of its own, and `expand`
//! multiplies that by B inside each of the layer's tasks, while its sums are in the cache.
//!
//! Rows of one adapter go through the tiled product together, so each value is one chain whatever else the step has.

use std::ops::Range;

use plimsoll_graph::{AdapterSlots, Span};
use plimsoll_planner::SectionEntry;

use super::dot::paired_index;
use super::input_row::{InputRow, put};
use super::product::{CONSECUTIVE, Left, MOST_TILE_ROWS, Prefetch, RUN_BYTES, Right, Sums, left_len};
use super::rows::RmsNorm;
use crate::grid::{Grid, carve, carved_bytes};
use crate::isa::{Isa, LANES, Vector};
use crate::pool::ThreadPool;

/// The most rows, runs and strips that are multiplied at a time. The runs hold any rank.
const PIECE_ROWS: usize = MOST_TILE_ROWS;
const PIECE_RUNS: usize = 96;
const PIECE_STRIPS: usize = 16;
const SUMS_STRIDE: usize = (PIECE_STRIPS + 1) * LANES;

/// A row of a layer's output that has an adapter.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct AdaptedRow {
    pub slot: u16,
    pub row: u32,
}

/// The adapters of one layer in one step.
#[derive(Clone, Copy)]
pub(crate) struct AdapterKernel<'a> {
    /// All of them, end to end.
    pub slots: &'a [u8],
    pub slot_bytes: usize,
    pub first_section: usize,
    pub sections: usize,
    /// Sorted.
    pub rows: &'a [AdaptedRow],
    /// `A·x` for each of `rows`: its sections one after another, each in whole vectors.
    pub lows: Grid<'a>,
}

/// Rows of one adapter.
#[derive(Clone, Copy)]
struct RowGroup<'a> {
    /// Where they start in [`AdapterKernel::rows`].
    first: usize,
    rows: &'a [AdaptedRow],
    slot: &'a [u8],
    entries: &'a [SectionEntry],
}

/// Of [`AdapterKernel::lows`].
pub(crate) fn low_width(slots: &AdapterSlots, sections: Range<usize>) -> usize {
    slots.sections[sections].iter().map(|section| section.rank_max.next_multiple_of(LANES)).sum()
}

/// One thread's scratch.
pub(crate) fn thread_bytes() -> usize {
    scratch_lens().map(carved_bytes::<f32>).iter().sum()
}

fn scratch_lens() -> [usize; 2] {
    [left_len(PIECE_ROWS, PIECE_RUNS), PIECE_ROWS * SUMS_STRIDE]
}

impl<'a> AdapterKernel<'a> {
    /// Fills `lows`. `input` gives the values that a row of the output is made from, and `depth` counts their padding too.
    pub fn shrink<I: Isa>(
        self,
        pool: &ThreadPool,
        input: &(dyn Fn(usize) -> &'a [f32] + Sync),
        norm: Option<RmsNorm>,
        depth: usize,
        scratch: &mut [u8],
    ) {
        let (runs, groups) = (depth.div_ceil(LANES), self.groups(0..usize::MAX).count());
        // A few rows of a high rank are still worth every thread.
        let bands = pool.threads().div_ceil(groups.max(1)).min(self.lows.width / LANES);
        pool.run_with(groups * bands, scratch, thread_bytes(), |tasks, mut scratch| {
            let [left, sums] = scratch_lens().map(|len| carve(&mut scratch, len));
            for task in tasks {
                let group = self.groups(0..usize::MAX).nth(task / bands).expect("they were counted");
                let strips: usize = group.entries.iter().map(rank_runs).sum();
                let edge = |band: usize| strips * band / bands;
                for strips in cut(edge(task % bands)..edge(task % bands + 1), PIECE_STRIPS) {
                    I::enter(
                        #[inline(always)]
                        || self.shrink_strips::<I>(group, input, norm, (strips, runs), [left, sums]),
                    );
                }
            }
        });
    }

    /// The A of a layer's sections lie end to end, and so are one matrix.
    #[inline(always)]
    fn shrink_strips<I: Isa>(
        self,
        group: RowGroup,
        input: &dyn Fn(usize) -> &'a [f32],
        norm: Option<RmsNorm>,
        (strips, all_runs): (Range<usize>, usize),
        [left, sums]: [&mut [f32]; 2],
    ) {
        let (matrix, mut scales) = (&group.slot[group.entries[0].offsets[0] as usize..], [0.0; PIECE_ROWS]);
        for runs in cut(0..all_runs, PIECE_RUNS) {
            for (index, row) in group.rows.iter().enumerate() {
                let values = input(row.row as usize);
                if let Some(norm) = norm.filter(|_| runs.start == 0) {
                    scales[index] = norm.scale::<I::V>(values);
                }
                let source = InputRow { values, norm, scale: scales[index] };
                put::<I::Weights>(source, Left::new(left, group.rows.len(), runs.len()), index, &runs);
            }
            multiply::<I>(Left::new(left, group.rows.len(), runs.len()), (matrix, all_runs), &strips, runs, sums);
        }
        for (index, sums) in sums.chunks(SUMS_STRIDE).take(group.rows.len()).enumerate() {
            // SAFETY: these strips of these rows are this task's alone.
            let low = unsafe { self.lows.part_mut(group.first + index, strips.start * LANES..strips.end * LANES) };
            low.copy_from_slice(&sums[..low.len()]);
        }
    }

    /// Adds to the embedded `tokens`, of which this rank has those in `own`. There `A·x` is a column of A.
    pub fn embed<I: Isa>(self, pool: &ThreadPool, own: Span, tokens: &[u32], out: Grid, scratch: &mut [u8]) {
        let strip_len = own.padded.next_multiple_of(LANES) * LANES;
        pool.run_with(self.groups(0..usize::MAX).count(), scratch, thread_bytes(), |tasks, mut scratch| {
            let [left, sums] = scratch_lens().map(|len| carve(&mut scratch, len));
            for group in tasks.filter_map(|task| self.groups(0..usize::MAX).nth(task)) {
                let matrix: &[u16] = bytemuck::cast_slice(&group.slot[group.entries[0].offsets[0] as usize..]);
                for (index, row) in group.rows.iter().enumerate() {
                    let column = (tokens[row.row as usize] as usize).checked_sub(own.start).filter(|&it| it < own.len);
                    // SAFETY: the row is this task's alone.
                    let low =
                        unsafe { self.lows.part_mut(group.first + index, 0..rank_runs(&group.entries[0]) * LANES) };
                    for (at, low) in low.iter_mut().enumerate() {
                        let bits = column.map_or(0, |it| matrix[at / LANES * strip_len + paired_index(at % LANES, it)]);
                        *low = f32::from_bits(u32::from(bits) << 16);
                    }
                }
                I::enter(
                    #[inline(always)]
                    // SAFETY: so are its rows of the output.
                    || unsafe { self.expand_group::<I>(group, (0, 0..out.width), false, out, [left, sums]) },
                );
            }
        });
    }

    /// Adds to `out`, which has the layer's sums for some `rows` and `columns`. If it `is_gated`, each of two sections
    /// has those columns, and their vectors alternate.
    pub fn expand<I: Isa>(
        self,
        (rows, columns): (Range<usize>, Range<usize>),
        is_gated: bool,
        (out, stride): (&mut [f32], usize),
        mut scratch: &mut [u8],
    ) {
        let ([left, sums], out) = (scratch_lens().map(|len| carve(&mut scratch, len)), Grid::new(out, stride));
        for group in self.groups(rows.clone()) {
            let corner = (rows.start, columns.clone());
            I::enter(
                #[inline(always)]
                // SAFETY: `out` is borrowed for this call.
                || unsafe { self.expand_group::<I>(group, corner, is_gated, out, [left, sums]) },
            );
        }
    }

    /// # Safety
    /// No other thread uses the group's rows of `out`, or writes its rows of `lows`.
    #[inline(always)]
    unsafe fn expand_group<I: Isa>(
        self,
        group: RowGroup,
        (first_row, columns): (usize, Range<usize>),
        is_gated: bool,
        out: Grid,
        [left, sums]: [&mut [f32]; 2],
    ) {
        let (mut next_low, mut next_column, count) = (0, 0, group.rows.len());
        for (section, entry) in group.entries.iter().enumerate() {
            let (runs, first_low, first_column) = (rank_runs(entry), next_low, next_column);
            next_low += runs * LANES;
            next_column += if is_gated { 0 } else { entry.width as usize };
            let local = |column: usize| column.saturating_sub(first_column).min(entry.outputs as usize);
            let own = local(columns.start)..local(columns.end);
            if runs == 0 || own.is_empty() {
                continue;
            }
            for index in 0..count {
                // SAFETY: the caller rules out writes.
                let values = unsafe { self.lows.part(group.first + index, first_low..next_low) };
                put::<I::Weights>(
                    InputRow { values, norm: None, scale: 1.0 },
                    Left::new(left, count, runs),
                    index,
                    &(0..runs),
                );
            }
            let (matrix, scale) = (&group.slot[entry.offsets[1] as usize..], I::V::splat(entry.scale));
            for strips in cut(own.start / LANES..own.end.div_ceil(LANES), PIECE_STRIPS) {
                multiply::<I>(Left::new(left, count, runs), (matrix, runs), &strips, 0..runs, sums);
                let start = strips.start * LANES;
                let made = own.start.max(start)..own.end.min(strips.end * LANES);
                let place = first_column + made.start - columns.start;
                let (place, step) = if is_gated { (2 * place + section * LANES, 2 * LANES) } else { (place, LANES) };
                for (row, sums) in group.rows.iter().zip(sums.chunks(SUMS_STRIDE)) {
                    // SAFETY: the caller rules out other access.
                    let out = unsafe { out.part_mut(row.row as usize - first_row, place..out.width) };
                    add_scaled(&sums[made.start - start..made.end - start], scale, out, step);
                }
            }
        }
    }

    /// Those among some rows of the output, each small enough for one piece.
    fn groups(self, among: Range<usize>) -> impl Iterator<Item = RowGroup<'a>> {
        let mut next = 0;
        self.rows.chunk_by(|a, b| a.slot == b.slot).flat_map(move |all| {
            let first = next;
            next += all.len();
            let slot = &self.slots[usize::from(all[0].slot) * self.slot_bytes..][..self.slot_bytes];
            let table = &slot[..(self.first_section + self.sections) * size_of::<SectionEntry>()];
            let entries = &bytemuck::cast_slice(table)[self.first_section..];
            let [start, end] = [among.start, among.end].map(|edge| all.partition_point(|it| (it.row as usize) < edge));
            let end = if entries.iter().any(|entry: &SectionEntry| entry.rank > 0) { end } else { start };
            cut(start..end, PIECE_ROWS).map(move |some| RowGroup {
                first: first + some.start,
                rows: &all[some],
                slot,
                entries,
            })
        })
    }
}

/// The strips of its A, and the runs of its B.
fn rank_runs(entry: &SectionEntry) -> usize {
    (entry.rank as usize).div_ceil(LANES)
}

fn cut(whole: Range<usize>, most: usize) -> impl Iterator<Item = Range<usize>> {
    whole.clone().step_by(most).map(move |start| start..whole.end.min(start + most))
}

/// By some strips and runs of a BF16 matrix that has `all_runs`. The sums go on from those of any earlier runs.
#[inline(always)]
fn multiply<I: Isa>(
    left: Left<I::Weights>,
    (matrix, all_runs): (&[u8], usize),
    strips: &Range<usize>,
    runs: Range<usize>,
    sums: &mut [f32],
) {
    let (strip_bytes, mut starts) = (all_runs * RUN_BYTES, [std::ptr::null(); PIECE_STRIPS]);
    for (start, strip) in starts.iter_mut().zip(strips.clone()) {
        *start = matrix[strip * strip_bytes..][runs.start * RUN_BYTES..runs.end * RUN_BYTES].as_ptr();
    }
    let prefetch = Prefetch::NextStrips(strip_bytes);
    let right = Right { strips: &starts[..strips.len()], runs: &CONSECUTIVE[..runs.len()], prefetch };
    // SAFETY: the runs end inside their strips, which are borrowed from the slot.
    unsafe { left.multiply(0..left.rows(), right, Sums { values: sums, stride: SUMS_STRIDE, resume: runs.start > 0 }) };
}

/// The vectors of `out` start `step` apart.
#[inline(always)]
fn add_scaled<V: Vector>(values: &[f32], scale: V, out: &mut [f32], step: usize) {
    let (whole, rest) = values.as_chunks::<LANES>();
    for (index, &values) in whole.iter().enumerate() {
        let out = &mut out[index * step..][..LANES];
        V::from_array(values).mul_add(scale, V::load(out)).store(out);
    }
    if !rest.is_empty() {
        let out = &mut out[whole.len() * step..][..rest.len()];
        V::load(rest).mul_add(scale, V::load(out)).store(out);
    }
}
