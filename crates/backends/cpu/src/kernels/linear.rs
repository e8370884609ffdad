//! A linear layer, with the norm before it and the bias, activation and residual after it in the same pass.
//!
//! A task is a block of rows by a few strips. Its thread copies the rows into tile order once, normalising them on the
//! way, and keeps them for its next task. Every thread does that for itself, which is cheaper than a barrier.

use std::marker::PhantomData;
use std::ops::Range;

use plimsoll_graph::Activation;

use super::adapters::{self, AdapterKernel};
use super::dot::Dot;
use super::fp8_weights::{MOST_GROUP_RUNS, PARTIAL_STRIDE};
use super::groups::{self, InputRun, UNPACKED_VALUES};
use super::input_row::{InputRow, put};
use super::matrix::{Layout, Matrix, Packing, WeightVector};
use super::narrow::WIDE_VALUES;
use super::product::{
    CONSECUTIVE, Left, MOST_RUNS, MOST_TILE_ROWS, Prefetch, RUN_BYTES, Right, Sums, left_len, prefetch,
};
use super::rows::{RmsNorm, activate_all, gated};
use super::{int8, int16, lossless};
use crate::grid::{Grid, carve, carved_bytes};
use crate::isa::{Isa, LANES, Vector};
use crate::pool::ThreadPool;

/// A block's rows should stay in the second-level cache, beside the strips that stream past them.
const BLOCK_SLOTS: usize = 96 * 1536;
const LEAST_BLOCK_ROWS: usize = 8 * MOST_TILE_ROWS;
const MOST_BLOCK_ROWS: usize = 16 * MOST_TILE_ROWS;
const RUN_SLOTS: usize = size_of::<InputRun>() / size_of::<f32>();
/// How far ahead the rows of an output are fetched.
const ROWS_AHEAD: usize = 3;
const TASK_STRIPS: usize = 16;
/// One vector more than a task's width, so that a tile's rows fall in different cache sets.
const SUMS_STRIDE: usize = (TASK_STRIPS + 1) * LANES;

#[derive(Clone, Copy)]
pub(crate) struct LinearKernel<'a> {
    pub x: Grid<'a>,
    /// The rows of `x` to take, where not all of them in order.
    pub picked: Option<&'a [u32]>,
    pub norm: Option<RmsNorm<'a>>,
    pub matrix: Matrix<'a>,
    pub bias: Option<WeightVector<'a>>,
    pub adapters: Option<AdapterKernel<'a>>,
    pub gate: Option<Activation>,
    pub activation: Option<Activation>,
    pub residual: Option<Grid<'a>>,
    pub scatter: Option<Scatter<'a>>,
    /// It may be `residual`, and overlaps nothing else.
    pub out: Grid<'a>,
}

/// Each result is weighted and added to a row of the output. No row is named twice.
#[derive(Clone, Copy)]
pub(crate) struct Scatter<'a> {
    pub rows: &'a [u32],
    pub weights: &'a [f32],
}

/// How a product is cut up. None of it changes a bit of the result.
#[derive(Clone, Copy)]
struct Blocking {
    block_rows: usize,
    blocks: usize,
    /// Runs that are copied and multiplied at a time.
    depth: usize,
}

/// What copying learns of a row.
#[derive(Clone, Copy, Default)]
struct Copied {
    norm_scale: f32,
    /// In integers: what one unit of the row stands for and, in 8 bits, the sum of its units so far.
    unit: f32,
    units: i32,
}

/// One thread's scratch, for steps of up to `rows` rows.
pub(crate) fn scratch_bytes(packing: Packing, rows: usize) -> usize {
    scratch_lens(packing, rows).map(carved_bytes::<f32>).iter().sum()
}

/// The block, its sums, what a format needs besides, and narrow weights once they are widened.
fn scratch_lens(packing: Packing, rows: usize) -> [usize; 4] {
    let (rows, runs) = (rows.min(MOST_BLOCK_ROWS), packing.runs.min(MOST_RUNS));
    let left = left_len(rows, runs).min(BLOCK_SLOTS + left_len(0, runs));
    let (left, spare, wide) = match packing.layout {
        Layout::Bf16 | Layout::F16 | Layout::Int16 => (left, 0, 0),
        Layout::Lossless => (left, 0, WIDE_VALUES),
        Layout::Fp8(_) => (left, rows * PARTIAL_STRIDE, WIDE_VALUES),
        Layout::Int8 => (left, packing.runs * int8::RUN_DEPTH, 0),
        Layout::Groups(_) => (rows.min(whole_rows(packing)) * packing.runs * RUN_SLOTS, 0, UNPACKED_VALUES),
    };
    [left, rows * SUMS_STRIDE, spare, wide]
}

/// The rows in a block of rounded activations. It takes them whole, since rounding them again for each task would cost more
/// than reading the few bits of the weights again.
fn whole_rows(packing: Packing) -> usize {
    (BLOCK_SLOTS / (packing.runs * RUN_SLOTS) / MOST_TILE_ROWS)
        .max(2)
        .saturating_mul(MOST_TILE_ROWS)
        .min(MOST_BLOCK_ROWS)
}

/// Into how many bands to cut a matrix's strips, so that `threads` can share them equally.
pub(crate) fn bands(packing: Packing, threads: usize) -> usize {
    packing.strips.div_ceil(TASK_STRIPS).next_multiple_of(threads).min(packing.strips.div_ceil(2))
}

/// Strips go in twos, which keeps a gate with its partner.
fn band_strips(packing: Packing, bands: usize, band: usize) -> Range<usize> {
    let edge = |band: usize| packing.strips.min(2 * (packing.strips.div_ceil(2) * band / bands));
    edge(band)..edge(band + 1)
}

/// The columns that some bands of a matrix with no gate write.
pub(crate) fn band_columns(packing: Packing, bands: usize, some: &Range<usize>, width: usize) -> Range<usize> {
    let edge = |band| width.min(band_strips(packing, bands, band).start * LANES);
    edge(some.start)..edge(some.end)
}

impl Blocking {
    fn new<I: Isa>(packing: Packing, rows: usize) -> Self {
        let slots = match packing.layout {
            Layout::Bf16 | Layout::Lossless => I::Weights::SLOTS,
            Layout::F16 => I::F16::SLOTS,
            Layout::Fp8(_) => I::Fp8::SLOTS,
            Layout::Int8 => I::Bytes::SLOTS,
            Layout::Int16 => I::Words::SLOTS,
            Layout::Groups(_) => return Self::of_rows(rows, whole_rows(packing), MOST_TILE_ROWS, packing.runs),
        };
        let fitting = BLOCK_SLOTS / (packing.runs * slots) / MOST_TILE_ROWS * MOST_TILE_ROWS;
        let this = Self::of_rows(rows, fitting.clamp(LEAST_BLOCK_ROWS, MOST_BLOCK_ROWS), I::ROWS, packing.runs);
        match (BLOCK_SLOTS / (this.block_rows * slots)).min(MOST_RUNS) {
            most if most >= packing.runs => this,
            most => {
                let passes = packing.runs.div_ceil(most / MOST_GROUP_RUNS * MOST_GROUP_RUNS);
                Self { depth: packing.runs.div_ceil(passes).next_multiple_of(MOST_GROUP_RUNS), ..this }
            }
        }
    }

    fn of_rows(rows: usize, most: usize, tile_rows: usize, depth: usize) -> Self {
        // With three, two threads would both copy the middle one, and would swap its rows at every layer.
        let blocks = Some(rows.div_ceil(most)).filter(|&blocks| blocks != 3).unwrap_or(4);
        let block_rows = rows.div_ceil(blocks).next_multiple_of(tile_rows).min(most).min(rows);
        Self { block_rows, blocks: rows.div_ceil(block_rows), depth }
    }
}

impl<'a> LinearKernel<'a> {
    pub fn new(x: Grid<'a>, matrix: Matrix<'a>, out: Grid<'a>) -> Self {
        Self {
            x,
            picked: None,
            norm: None,
            matrix,
            bias: None,
            adapters: None,
            gate: None,
            activation: None,
            residual: None,
            scatter: None,
            out,
        }
    }

    pub fn run<I: Isa>(mut self, pool: &ThreadPool, scratch: &mut [u8]) {
        self.matrix.packing = self.matrix.packing.on::<I>();
        let (packing, rows) = (self.matrix.packing, self.rows());
        let (blocks, bands) = (Blocking::new::<I>(packing, rows).blocks, bands(packing, pool.threads()));
        if let Some(adapters) = self.adapters {
            // SAFETY: the output does not overlap `x`, so nothing writes it.
            let input = |row: usize| unsafe { self.x.part(self.source_of(row), 0..packing.columns) };
            adapters.shrink::<I>(pool, &input, self.norm, self.x.width, scratch);
        }
        let bytes = scratch_bytes(packing, rows) + self.adapters.map_or(0, |_| adapters::thread_bytes());
        pool.run_with(blocks * bands, scratch, bytes, |tasks, scratch| {
            let mut worker = Worker::<I>::new(self, bands, scratch);
            tasks.for_each(|task| worker.run(task / bands, task % bands));
        });
    }

    fn rows(&self) -> usize {
        self.picked.map_or(self.x.rows, <[u32]>::len)
    }

    #[inline(always)]
    fn source_of(&self, row: usize) -> usize {
        self.picked.map_or(row, |picked| picked[row] as usize)
    }
}

/// One thread's work on one layer.
pub(crate) struct Worker<'a, I> {
    linear: LinearKernel<'a>,
    blocking: Blocking,
    bands: usize,
    left: &'a mut [f32],
    sums: &'a mut [f32],
    /// One row as it is mixed for 8-bit weights, or a group's sums for FP8.
    spare: &'a mut [f32],
    wide: &'a mut [f32],
    for_adapters: &'a mut [u8],
    /// The block that `rows` describes, and the first run that `left` has of it.
    holds: Option<(usize, usize)>,
    rows: [Copied; MOST_BLOCK_ROWS],
    isa: PhantomData<I>,
}

impl<'a, I: Isa> Worker<'a, I> {
    pub fn new(linear: LinearKernel<'a>, bands: usize, mut scratch: &'a mut [u8]) -> Self {
        let (packing, rows) = (linear.matrix.packing, linear.rows());
        let [left, sums, spare, wide] = scratch_lens(packing, rows).map(|len| carve(&mut scratch, len));
        let (blocking, rows) = (Blocking::new::<I>(packing, rows), [Copied::default(); MOST_BLOCK_ROWS]);
        Self {
            linear,
            blocking,
            bands,
            left,
            sums,
            spare,
            wide,
            for_adapters: scratch,
            holds: None,
            rows,
            isa: PhantomData,
        }
    }

    /// Some bands of every block. No other thread may run the same bands.
    pub fn run_bands(&mut self, bands: Range<usize>) {
        for block in 0..self.blocking.blocks {
            bands.clone().for_each(|band| self.run(block, band));
        }
    }

    fn run(&mut self, block: usize, band: usize) {
        I::enter(
            #[inline(always)]
            || match matches!(self.linear.matrix.packing.layout, Layout::Int8 | Layout::Int16) {
                true => self.multiply::<true>(block, band),
                false => self.multiply::<false>(block, band),
            },
        );
    }

    #[inline(always)]
    fn multiply<const INTEGERS: bool>(&mut self, block: usize, band: usize) {
        let (matrix, Blocking { block_rows, depth, .. }) = (self.linear.matrix, self.blocking);
        let rows = block * block_rows..self.linear.rows().min((block + 1) * block_rows);
        let strips = band_strips(matrix.packing, self.bands, band);
        for first_run in (0..matrix.packing.runs).step_by(depth) {
            let runs = first_run..matrix.packing.runs.min(first_run + depth);
            if self.holds != Some((block, first_run)) {
                self.copy::<INTEGERS>(rows.clone(), runs.clone(), self.holds.is_none_or(|(other, _)| other != block));
                self.holds = Some((block, first_run));
            }
            let mut all = [&[][..]; TASK_STRIPS];
            all.iter_mut().zip(strips.clone()).for_each(|(bytes, strip)| *bytes = matrix.strip(strip));
            let (count, depth, strips) = (rows.len(), runs.len(), &all[..strips.len()]);
            let sums = Sums { values: self.sums, stride: SUMS_STRIDE, resume: first_run > 0 };
            match matrix.packing.layout {
                Layout::Bf16 => product(Left::<I::Weights>::new(self.left, count, depth), (strips, runs), sums),
                Layout::F16 => product(Left::<I::F16>::new(self.left, count, depth), (strips, runs), sums),
                Layout::Int8 => product(Left::<I::Bytes>::new(self.left, count, depth), (strips, runs), sums),
                Layout::Int16 => product(Left::<I::Words>::new(self.left, count, depth), (strips, runs), sums),
                Layout::Lossless => {
                    let left = Left::<I::Weights>::new(self.left, count, depth);
                    lossless::multiply(left, (strips, runs), (matrix.packing.runs, matrix.escapes), self.wide, sums);
                }
                Layout::Fp8(layout) => {
                    let left = Left::<I::Fp8>::new(self.left, count, depth);
                    layout.multiply(left, (strips, runs), [self.wide, self.spare], sums);
                }
                Layout::Groups(layout) => {
                    let left = bytemuck::cast_slice(&self.left[..count * depth * RUN_SLOTS]);
                    groups::multiply::<<I::Bytes as Dot>::Isa>(&layout, left, strips, self.wide, sums);
                }
            }
        }
        self.finish::<INTEGERS>(rows, strips);
    }

    #[inline(always)]
    fn copy<const INTEGERS: bool>(&mut self, rows: Range<usize>, runs: Range<usize>, new_block: bool) {
        let LinearKernel { x, norm, matrix, .. } = self.linear;
        for (index, row) in rows.clone().enumerate() {
            // SAFETY: the output does not overlap `x`, so nothing writes it.
            let values = unsafe { x.row(self.linear.source_of(row)) };
            let copied = &mut self.rows[index];
            if let Some(norm) = norm.filter(|_| new_block) {
                copied.norm_scale = norm.scale::<I::V>(values);
            }
            // A head that is only padding may have left any values beyond these.
            let source = InputRow { values: &values[..matrix.packing.columns], norm, scale: copied.norm_scale };
            let (count, depth) = (rows.len(), runs.len());
            match matrix.packing.layout {
                Layout::Int16 if INTEGERS => {
                    if new_block {
                        copied.unit = int16::unit_of_row::<I::V>(source);
                    }
                    int16::put(source, copied.unit, Left::<I::Words>::new(self.left, count, depth), index, &runs);
                }
                _ if INTEGERS => {
                    let left = Left::<I::Bytes>::new(self.left, count, depth);
                    quantise(source, self.spare, copied, left, index, runs.clone());
                }
                Layout::Groups(layout) => groups::round_row::<<I::Bytes as Dot>::Isa>(
                    &layout,
                    #[inline(always)]
                    |column| source.at(column),
                    bytemuck::cast_slice_mut(&mut self.left[index * depth * RUN_SLOTS..][..depth * RUN_SLOTS]),
                ),
                Layout::F16 => put::<I::F16>(source, Left::new(self.left, count, depth), index, &runs),
                Layout::Fp8(_) => put::<I::Fp8>(source, Left::new(self.left, count, depth), index, &runs),
                _ => put::<I::Weights>(source, Left::new(self.left, count, depth), index, &runs),
            }
        }
    }

    /// Each stage is a pass over one row's sums, which keeps the branches out of the loops.
    #[inline(always)]
    fn finish<const INTEGERS: bool>(&mut self, rows: Range<usize>, strips: Range<usize>) {
        let LinearKernel { matrix, bias, adapters, gate, activation, residual, scatter, out, .. } = self.linear;
        let together = if gate.is_some() { 2 } else { 1 };
        let columns = strips.start / together * LANES..out.width.min(strips.end / together * LANES);
        let target = |row: usize| scatter.map_or(row, |to| to.rows[row] as usize);
        let mut scales = [[1.0; LANES]; TASK_STRIPS];
        let has_scales = !matches!(matrix.packing.layout, Layout::Bf16 | Layout::F16 | Layout::Lossless);
        for (scales, strip) in scales.iter_mut().zip(strips.clone()).filter(|_| has_scales) {
            scales.copy_from_slice(matrix.scales(strip));
        }
        if let Some(adapters) = adapters {
            for (sums, copied) in
                self.sums.chunks_mut(SUMS_STRIDE).zip(&self.rows[..rows.len()]).take_while(|_| has_scales)
            {
                rescale::<I, INTEGERS>(&mut sums.as_chunks_mut().0[..strips.len()], &scales, copied);
            }
            adapters.expand::<I>(
                (rows.clone(), columns.clone()),
                gate.is_some(),
                (self.sums, SUMS_STRIDE),
                self.for_adapters,
            );
        }
        let [mut biases, mut room] = [[I::V::splat(0.0); TASK_STRIPS]; 2];
        let biases = &mut biases[..bias.map_or(0, |_| strips.len())];
        if let Some(bias) = bias {
            for (index, widened) in biases.iter_mut().enumerate() {
                *widened = bias.load(index % together * out.width + columns.start + index / together * LANES);
            }
        }
        for ((row, sums), copied) in rows.clone().zip(self.sums.chunks_mut(SUMS_STRIDE)).zip(&self.rows) {
            if row + ROWS_AHEAD < rows.end {
                let ahead = out.address(target(row + ROWS_AHEAD));
                columns.clone().step_by(LANES).for_each(|column| prefetch::<true>(ahead.wrapping_add(column).cast()));
            }
            let vectors = &mut sums.as_chunks_mut::<LANES>().0[..strips.len()];
            if has_scales && adapters.is_none() {
                rescale::<I, INTEGERS>(vectors, &scales, copied);
            }
            for (sums, &bias) in vectors.iter_mut().zip(&*biases) {
                *sums = (I::V::from_array(*sums) + bias).to_array();
            }
            if let Some(activation) = gate {
                for pair in 0..vectors.len() / 2 {
                    let (gate, up) = (I::V::from_array(vectors[2 * pair]), I::V::from_array(vectors[2 * pair + 1]));
                    vectors[pair] = gated(activation, gate, up).to_array();
                }
            }
            if let Some(activation) = activation {
                activate_all(activation, vectors, &mut room);
            }
            let results = &mut sums[..columns.len()];
            // SAFETY: these columns of this row belong to this task alone, in the residual too. That may be the output,
            // so its slice ends before the output's starts.
            unsafe {
                if let Some(residual) = residual {
                    combine::<I::V>(
                        results,
                        residual.part(target(row), columns.clone()),
                        #[inline(always)]
                        |a, b| a + b,
                    );
                }
                let out = out.part_mut(target(row), columns.clone());
                match scatter.map(|to| to.weights[row]) {
                    Some(weight) => combine::<I::V>(
                        out,
                        results,
                        #[inline(always)]
                        |sum, value| value.mul_add(I::V::splat(weight), sum),
                    ),
                    None => combine::<I::V>(
                        out,
                        results,
                        #[inline(always)]
                        |_, value| value,
                    ),
                }
            }
        }
    }
}

/// From a row's sums of codes to the values that they stand for.
#[inline(always)]
fn rescale<I: Isa, const INTEGERS: bool>(vectors: &mut [[f32; LANES]], scales: &[[f32; LANES]], copied: &Copied) {
    for (sums, &scales) in vectors.iter_mut().zip(scales) {
        let product = match INTEGERS {
            true => {
                let units: I::V = int8::to_float(sums, copied.units.wrapping_mul(int8::byte_bias::<I>().into()));
                units * I::V::splat(copied.unit)
            }
            false => I::V::from_array(*sums),
        };
        *sums = (product * I::V::from_array(scales)).to_array();
    }
}

/// Replaces each of `values` by a function of it and its partner.
#[inline(always)]
fn combine<V: Vector>(values: &mut [f32], others: &[f32], function: impl Fn(V, V) -> V) {
    let ((whole, rest), (whole_others, other_rest)) = (values.as_chunks_mut(), others.as_chunks());
    for (values, &others) in whole.iter_mut().zip(whole_others) {
        *values = function(V::from_array(*values), V::from_array(others)).to_array();
    }
    if !rest.is_empty() {
        function(V::load(rest), V::load(other_rest)).store(rest);
    }
}

/// Multiplies by some runs of strips whose lines the tiles read as they are.
#[inline(always)]
fn product<D: Dot>(left: Left<D>, (strips, runs): (&[&[u8]], Range<usize>), sums: Sums) {
    let mut starts = [std::ptr::null(); TASK_STRIPS];
    for (start, strip) in starts.iter_mut().zip(strips) {
        *start = strip[runs.start * RUN_BYTES..runs.end * RUN_BYTES].as_ptr();
    }
    let prefetch = Prefetch::NextStrips(strips[0].len());
    let right = Right { strips: &starts[..strips.len()], runs: &CONSECUTIVE[..runs.len()], prefetch };
    // SAFETY: the runs end inside their strips, which are borrowed from the weights.
    unsafe { left.multiply(0..left.rows(), right, sums) };
}

/// As [`put`], in bytes. The first runs need the whole row, for its unit; later ones only themselves.
#[inline(always)]
fn quantise<D: Dot>(
    source: InputRow,
    mixed: &mut [f32],
    copied: &mut Copied,
    mut left: Left<D>,
    row: usize,
    runs: Range<usize>,
) {
    let wanted = runs.start * int8::RUN_DEPTH..runs.end * int8::RUN_DEPTH;
    let needed = match runs.start {
        0 => 0..mixed.len(),
        _ => wanted.start / int8::BLOCK * int8::BLOCK..wanted.end.next_multiple_of(int8::BLOCK),
    };
    for (column, out) in needed.clone().step_by(LANES).zip(mixed[needed.clone()].chunks_exact_mut(LANES)) {
        source.at::<D::V>(column).store(out);
    }
    let largest = int8::mix::<D::V>(&mut mixed[needed]);
    if runs.start == 0 {
        (copied.unit, copied.units) = (int8::unit(largest), 0);
    }
    let (place, per_unit, mut units) = (left.place(row), D::V::splat(copied.unit.recip()), D::V::splat(0.0));
    for (run, values) in mixed[wanted].chunks_exact(int8::RUN_DEPTH).enumerate() {
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(left.slots(place, run));
        for (bytes, values) in bytes.chunks_exact_mut(LANES).zip(values.chunks_exact(LANES)) {
            units = units + int8::round(D::V::load(values), per_unit, bytes);
        }
    }
    let total = units.sum();
    copied.unit = int8::unit_or_nan(copied.unit, total);
    copied.units = copied.units.wrapping_add(total as i32);
}
