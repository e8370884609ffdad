//! Integer products with stored codes: GGUF's types, AWQ, GPTQ, FP4 and `--quantization int4`.
//!
//! Activations are rounded to bytes in runs of 32, each with a unit of its own. A group's dot product is then an exact sum
//! of integers, which is scaled and added to the output's one chain of floats, from the first group to the last. A few
//! rows unpack the codes in registers. More rows share that work through scratch, and get the same bits.

mod input;
mod layout;

use std::hint::black_box;

use bytemuck::{Pod, Zeroable};
use plimsoll_graph::{Code, Offset};

pub(crate) use self::input::{InputRun, round_row};
pub(crate) use self::layout::GroupLayout;
use self::layout::{Cursor, Planes, Steps};
use super::int8::RUN_DEPTH;
use super::product::Sums;
use super::stream::Stream;
use crate::isa::{Isa, LANES, Vector};

/// Up to this many rows unpack the codes in registers, as they stream past.
const FEW_ROWS: usize = 24;
/// The scratch, which should stay in the first-level cache.
const UNPACKED_RUNS: usize = 32;
pub(crate) const UNPACKED_VALUES: usize = UNPACKED_RUNS * size_of::<Unpacked>() / size_of::<f32>();

/// One run of a strip, with a byte for each code. Where a run is one group, only the first of each pair is used.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Unpacked {
    lines: [[f32; LANES]; 8],
    scales: [[f32; LANES]; 2],
    minimums: [[f32; LANES]; 2],
}

/// Evaluates an expression for `I`, with `$planes` naming the [`Planes`] of a layout's code. It is compiled apart for each
/// kind of scales that checkpoints have with that code, and once more for all others.
macro_rules! specialised {
    ($layout:ident, $planes:ident => $body:expr) => {
        specialised!(@ $layout, $planes, $body,
            Uint2 <2, 0, false, false> [Nibbles Minimums true],
            Uint3 <2, 1, false, false> [Bytes Middle true],
            Uint4 <4, 0, false, false> [None Middle false, None Zeros false, Bytes Middle false, Bytes Minimums false],
            Uint5 <4, 1, false, false> [None Middle false, Bytes Middle false, Bytes Minimums false],
            Uint6 <4, 2, false, false> [Bytes Middle true],
            Uint8 <8, 0, false, true> [None Middle false],
            Nonlinear4 <4, 0, true, true> [Bytes Middle false],
            Fp4 <4, 0, true, false> [Floats Middle false, Floats Middle true])
    };
    (@ $layout:ident, $planes:ident, $body:expr,
        $($name:ident <$($parameter:literal),+> [$($steps:ident $offset:ident $halves:literal),+]),+) => {
        match $layout.format.code {
            $(Code::$name => {
                type $planes = layout::PlanesOf<$($parameter),+>;
                I::enter(
                    #[inline(always)]
                    || {
                        $(if let Some($layout) = &$layout.if_of_kind(Steps::$steps, Offset::$offset, $halves) {
                            return $body;
                        })+
                        $body
                    },
                )
            })+
            Code::Fp8 => unreachable!("FP8 has no whole numbers"),
        }
    };
}

/// Multiplies the rows of `left`, which lie end to end, by `strips`. `sums` has room for an even count of strips.
pub(crate) fn multiply<I: Isa>(
    layout: &GroupLayout,
    left: &[InputRun],
    strips: &[&[u8]],
    scratch: &mut [f32],
    sums: Sums,
) {
    if left.len() == layout.runs {
        specialised!(layout, P => lone_row::<I, P>(layout, left, strips, sums.values));
    } else if left.len() <= FEW_ROWS * layout.runs {
        specialised!(layout, P => few_rows::<I, P>(layout, left, strips, Sums { values: sums.values, ..sums }));
    } else if const { I::GROUP_TILE.1 == 2 } {
        many_rows::<I, 2>(layout, left, strips, bytemuck::cast_slice_mut(scratch), sums);
    } else {
        many_rows::<I, 1>(layout, left, strips, bytemuck::cast_slice_mut(scratch), sums);
    }
}

/// One lane's values, before its row's scale.
pub(crate) fn read_row<I: Isa>(layout: &GroupLayout, strip: &[u8], lane: usize, out: &mut [f32]) {
    let (mut cursor, mut run, bias) = (Cursor::new(strip, 1), [Unpacked::zeroed()], layout.bias::<I>());
    for out in out.chunks_mut(RUN_DEPTH) {
        unpack::<I>(layout, &mut cursor, &mut run, 1);
        for (depth, out) in out.iter_mut().enumerate() {
            let byte = run[0].lines[depth / 4][lane].to_le_bytes()[depth % 4];
            let half = if layout.halves { depth / 16 } else { 0 };
            let number = f32::from(byte.wrapping_sub(bias).cast_signed());
            *out = number * run[0].scales[half][lane] + run[0].minimums[half][lane];
        }
    }
}

/// It uses each line as soon as that is unpacked, which is a tenth faster than going through a [`CodeRun`].
#[inline(always)]
fn lone_row<I: Isa, P: Planes>(layout: &GroupLayout, left: &[InputRun], strips: &[&[u8]], out: &mut [f32]) {
    let table = layout.table::<I>();
    // One stream, from the first strip to the last, is what memory serves best.
    for (strip, out) in strips.iter().zip(out.chunks_exact_mut(LANES)) {
        let (mut cursor, mut sum) = (Cursor::new(strip, 1), I::V::splat(0.0));
        cursor.stream.is_alone = true;
        for input in left {
            let run = cursor.next::<P>(layout);
            let mut whole = I::V::splat(input.starts[0]);
            for line in 0..4 {
                whole = add::<I>(P::WIDE, whole, input.quads[line], P::line(run.codes, line, table));
            }
            if layout.halves {
                sum = scaled::<I>(P::WIDE, sum, whole, input, 0, run.scales(layout, 0));
                whole = I::V::splat(input.starts[1]);
            }
            for line in 4..8 {
                whole = add::<I>(P::WIDE, whole, input.quads[line], P::line(run.codes, line, table));
            }
            let half = usize::from(layout.halves);
            sum = scaled::<I>(P::WIDE, sum, whole, input, half, run.scales(layout, half));
        }
        sum.store(out);
    }
}

/// The rows take turns with each run, and their sums wait in memory.
#[inline(always)]
fn few_rows<I: Isa, P: Planes>(layout: &GroupLayout, left: &[InputRun], strips: &[&[u8]], out: Sums) {
    let (table, rows) = (layout.table::<I>(), left.len() / layout.runs);
    for (index, strip) in strips.iter().enumerate() {
        let (mut cursor, mut sums) = (Cursor::new(strip, 1), [I::V::splat(0.0); FEW_ROWS]);
        for at in 0..layout.runs {
            let run = CodeRun::<I>::next::<P>(layout, &mut cursor, table);
            for row in 0..rows.min(FEW_ROWS) {
                sums[row] = run.add(sums[row], &left[row * layout.runs + at]);
            }
        }
        for (row, sum) in sums[..rows].iter().enumerate() {
            sum.store(&mut out.values[row * out.stride + index * LANES..][..LANES]);
        }
    }
}

/// One run of a strip, in registers.
struct CodeRun<I: Isa> {
    lines: [I::V; 8],
    /// With any minimums, of each half.
    scales: [(I::V, Option<I::V>); 2],
    halves: bool,
    wide: bool,
}

impl<I: Isa> CodeRun<I> {
    #[inline(always)]
    fn next<P: Planes>(layout: &GroupLayout, cursor: &mut Cursor, table: [u8; 16]) -> Self {
        let (run, mut lines) = (cursor.next::<P>(layout), [I::V::splat(0.0); 8]);
        for line in 0..8 {
            lines[line] = P::line(run.codes, line, table);
        }
        let scales = [run.scales(layout, 0), run.scales(layout, usize::from(layout.halves))];
        Self { lines, scales, halves: layout.halves, wide: P::WIDE }
    }

    /// Adds its product with one row's run to that row's chain.
    #[inline(always)]
    fn add(&self, mut sum: I::V, input: &InputRun) -> I::V {
        let mut whole = I::V::splat(input.starts[0]);
        for line in 0..4 {
            whole = add::<I>(self.wide, whole, input.quads[line], self.lines[line]);
        }
        if self.halves {
            sum = scaled::<I>(self.wide, sum, whole, input, 0, self.scales[0]);
            whole = I::V::splat(input.starts[1]);
        }
        for line in 4..8 {
            whole = add::<I>(self.wide, whole, input.quads[line], self.lines[line]);
        }
        scaled::<I>(self.wide, sum, whole, input, usize::from(self.halves), self.scales[1])
    }
}

fn many_rows<I: Isa, const S: usize>(
    layout: &GroupLayout,
    left: &[InputRun],
    strips: &[&[u8]],
    unpacked: &mut [Unpacked],
    sums: Sums,
) {
    let rows = left.len() / layout.runs;
    let height = rows.div_ceil(rows.div_ceil(I::GROUP_TILE.0));
    for (index, strips) in strips.chunks(S).enumerate() {
        let mut cursors: [_; S] = std::array::from_fn(|at| Cursor::new(strips[at.min(strips.len() - 1)], S));
        for first in (0..layout.runs).step_by(UNPACKED_RUNS / S) {
            let unpacked = &mut unpacked[..UNPACKED_RUNS.min(S * (layout.runs - first))];
            for (strip, cursor) in cursors.iter_mut().enumerate() {
                unpack::<I>(layout, cursor, &mut unpacked[strip..], S);
            }
            for row in (0..rows).step_by(height) {
                let values = &mut sums.values[row * sums.stride + index * S * LANES..];
                let tile = GroupTile::<S> {
                    left: &left[row * layout.runs + first..],
                    left_stride: layout.runs,
                    right: unpacked.as_chunks().0,
                    sums: Sums { values, stride: sums.stride, resume: first > 0 },
                    ahead: (row == 0).then(|| (cursors.map(|cursor| cursor.stream), layout.run_bytes())),
                };
                tile.dispatch::<I>(layout, height.min(rows - row));
            }
        }
    }
}

/// Fills every `step`th of `out` with the cursor's next runs.
fn unpack<I: Isa>(layout: &GroupLayout, cursor: &mut Cursor, out: &mut [Unpacked], step: usize) {
    specialised!(layout, P => unpack_planes::<I, P>(layout, cursor, out, step));
}

#[inline(always)]
fn unpack_planes<I: Isa, P: Planes>(layout: &GroupLayout, cursor: &mut Cursor, out: &mut [Unpacked], step: usize) {
    let (table, mut here) = (layout.table::<I>(), *cursor);
    for out in out.iter_mut().step_by(step) {
        let run = here.next::<P>(layout);
        for line in 0..8 {
            out.lines[line] = P::line::<I::V>(run.codes, line, table).to_array();
        }
        for half in 0..1 + usize::from(layout.halves) {
            let (scale, minimum) = run.scales::<I::V>(layout, half);
            out.scales[half] = scale.to_array();
            if let Some(minimum) = minimum {
                out.minimums[half] = minimum.to_array();
            }
        }
    }
    *cursor = here;
}

/// One register tile's work.
struct GroupTile<'a, const S: usize> {
    left: &'a [InputRun],
    left_stride: usize,
    right: &'a [[Unpacked; S]],
    sums: Sums<'a>,
    /// The first tile keeps memory busy: it has the strips from their next runs on, and the bytes of a run.
    ahead: Option<([Stream<'a>; S], usize)>,
}

impl<const S: usize> GroupTile<'_, S> {
    fn dispatch<I: Isa>(self, layout: &GroupLayout, rows: usize) {
        if const { I::SUMS_CODES_IN_16_BITS } && !layout.is_wide() {
            self.of_groups::<I, false>(layout, rows);
        } else {
            self.of_groups::<I, true>(layout, rows);
        }
    }

    fn of_groups<I: Isa, const WIDE: bool>(self, layout: &GroupLayout, rows: usize) {
        match (layout.halves, layout.has_minimums()) {
            (false, false) => self.of_height::<I, WIDE, 1, false>(rows),
            (false, true) => self.of_height::<I, WIDE, 1, true>(rows),
            (true, false) => self.of_height::<I, WIDE, 2, false>(rows),
            (true, true) => self.of_height::<I, WIDE, 2, true>(rows),
        }
    }

    fn of_height<I: Isa, const WIDE: bool, const GROUPS: usize, const MINIMUMS: bool>(self, rows: usize) {
        macro_rules! heights {
            ($($rows:literal)+) => {$(
                if const { $rows <= I::GROUP_TILE.0 } {
                    if rows == $rows {
                        return I::enter(#[inline(always)] || self.run::<I, WIDE, GROUPS, MINIMUMS, $rows>());
                    }
                }
            )+};
        }
        heights!(6 5 4 3 2 1);
        unreachable!("no tile of {rows} rows")
    }

    #[inline(always)]
    fn run<I: Isa, const WIDE: bool, const GROUPS: usize, const MINIMUMS: bool, const R: usize>(self) {
        let Self { left, left_stride, right, sums: Sums { values, stride, resume }, mut ahead } = self;
        // With sums in 16 bits, the compiler would reorder an unrolled loop until they no longer fit the registers.
        let lines = if I::SUMS_CODES_IN_16_BITS { black_box(8 / GROUPS) } else { 8 / GROUPS };
        let (mut rows, mut sums) = ([left; R], [[I::V::splat(0.0); S]; R]);
        for row in 0..R {
            rows[row] = &left[row * left_stride..][..right.len()];
            for strip in (0..S).filter(|_| resume) {
                sums[row][strip] = I::V::load(&values[row * stride + strip * LANES..][..LANES]);
            }
        }
        for (run, right) in right.iter().enumerate() {
            if let Some((streams, bytes)) = &mut ahead {
                for stream in streams {
                    stream.pass(*bytes);
                }
            }
            for half in 0..GROUPS {
                let mut wholes = [[I::V::splat(0.0); S]; R];
                for row in 0..R {
                    wholes[row] = [I::V::splat(rows[row][run].starts[half]); S];
                }
                for line in half * 8 / GROUPS..(half * 8 / GROUPS + lines).min(8) {
                    for row in 0..R {
                        for strip in 0..S {
                            let codes = I::V::from_array(right[strip].lines[line]);
                            wholes[row][strip] = add::<I>(WIDE, wholes[row][strip], rows[row][run].quads[line], codes);
                        }
                    }
                }
                for row in 0..R {
                    for strip in 0..S {
                        let minimum = if MINIMUMS { Some(I::V::from_array(right[strip].minimums[half])) } else { None };
                        let scales = (I::V::from_array(right[strip].scales[half]), minimum);
                        sums[row][strip] =
                            scaled::<I>(WIDE, sums[row][strip], wholes[row][strip], &rows[row][run], half, scales);
                    }
                }
            }
        }
        for row in 0..R {
            for strip in 0..S {
                sums[row][strip].store(&mut values[row * stride + strip * LANES..][..LANES]);
            }
        }
    }
}

#[inline(always)]
fn add<I: Isa>(wide: bool, whole: I::V, quad: f32, codes: I::V) -> I::V {
    if wide { I::dot_quads(whole, I::V::splat(quad), codes) } else { I::dot_codes(whole, I::V::splat(quad), codes) }
}

/// Adds a group's whole numbers to the chain.
#[inline(always)]
fn scaled<I: Isa>(
    wide: bool,
    sum: I::V,
    whole: I::V,
    input: &InputRun,
    half: usize,
    (scale, minimum): (I::V, Option<I::V>),
) -> I::V {
    let whole = if wide { whole } else { I::total_of_codes(whole) };
    let sum = (whole.whole_to_float() * scale).mul_add(I::V::splat(input.unit), sum);
    match minimum {
        Some(minimum) => minimum.mul_add(I::V::splat(input.sums[half]), sum),
        None => sum,
    }
}
