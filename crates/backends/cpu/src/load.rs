//! Reads a rank's slices of a checkpoint, a piece at a time, straight into their packed places.

#![allow(unsafe_code)]

mod escapes;

use std::ops::Range;
use std::sync::OnceLock;

use plimsoll_graph::{Form, Packed, PackedValues, Part, ReadWeights, Values, Weight, stacked};
use plimsoll_quantiser::{BLOCK, Unit};

pub(crate) use self::escapes::EscapePool;
use crate::grid::Grid;
use crate::isa::{Isa, LANES, Vector};
use crate::kernels::dot::Dot;
use crate::kernels::lossless::{self, Escape};
use crate::kernels::matrix::{Layout, Packing};
use crate::kernels::product::LINE_BYTES;
use crate::kernels::{int8, int16};
use crate::pool::ThreadPool;

/// Values read at a time, into a buffer on the stack.
const PIECE_VALUES: usize = 32 << 10;

/// `place` is zeroed, and padding stays so.
pub(crate) fn load<I: Isa, E: Send + Sync>(
    pool: &ThreadPool,
    weight: &Weight,
    place: &mut [u8],
    escapes: &EscapePool,
    read: &ReadWeights<E>,
) -> Result<(), E> {
    if matches!(weight.form, Form::Matrix | Form::GatedMatrix) {
        return load_matrix::<I, E>(pool, weight, place, escapes, read);
    }
    let (height, width) = (weight.rows(), weight.columns.len);
    for (expert, (first, part)) in (0..weight.experts).flat_map(|it| stacked(&weight.parts).map(move |part| (it, part)))
    {
        let (first, all) = (expert * height + first, (0..part.rows.len, 0..width));
        let values = first * width..(first + part.rows.len) * width;
        match weight.form {
            Form::Vector => {
                part.read(expert, all, weight.values(&mut bytemuck::cast_slice_mut(place)[values]), read)?
            }
            Form::Table => part.read(expert, all, Values::F32(&mut bytemuck::cast_slice_mut(place)[values]), read)?,
            _ => {
                let (rows, out) = (shift(all.0, part.row_of(0, 0)), &mut bytemuck::cast_slice_mut(place)[first..]);
                load_taps(&part.tensor, rows, width, out, height, read)?;
            }
        }
    }
    Ok(())
}

/// Transposes, so that each tap is a row of `stride` channels.
fn load_taps<E>(
    tensor: &str,
    rows: Range<usize>,
    taps: usize,
    out: &mut [f32],
    stride: usize,
    read: &ReadWeights<E>,
) -> Result<(), E> {
    let mut buffer = [0.0; PIECE_VALUES / 2];
    for (piece, _) in pieces(rows.clone(), taps, buffer.len()) {
        let values = &mut buffer[..piece.len() * taps];
        read(tensor, piece.clone(), 0..taps, Values::F32(values))?;
        for (index, &value) in values.iter().enumerate() {
            out[index % taps * stride + piece.start - rows.start + index / taps] = value;
        }
    }
    Ok(())
}

fn load_matrix<I: Isa, E: Send + Sync>(
    pool: &ThreadPool,
    weight: &Weight,
    place: &mut [u8],
    escapes: &EscapePool,
    read: &ReadWeights<E>,
) -> Result<(), E> {
    let (packing, failure) = (Packing::of(weight).on::<I>(), OnceLock::new());
    let strips = Grid::new(place, packing.strip_bytes());
    pool.run(weight.experts * packing.strips, &|tasks| {
        let (mut buffer, mut scratch) = ([0; PIECE_VALUES], LosslessScratch::default());
        for task in tasks.take_while(|_| failure.get().is_none()) {
            // SAFETY: the strip is this task's alone.
            let bytes = unsafe { strips.row_mut(task) };
            let strip = Strip { weight, expert: task / packing.strips, index: task % packing.strips, read };
            let packed = match packing.layout {
                Layout::Bf16 => strip.pack(&mut buffer, bytes),
                Layout::F16 => strip.pack_f16(&mut buffer, bytes),
                Layout::Int16 => strip.pack(&mut buffer, bytes).map(|()| int16::convert::<I>(bytes, weight.is_f16())),
                Layout::Lossless => strip.shrink::<I>(&mut buffer, &mut scratch, escapes, bytes),
                Layout::Int8 => strip.quantise::<I>(&mut buffer, bytes),
                Layout::Fp8(layout) => strip.repack(layout.format, bytes, |values, row, strip, lane| {
                    layout.store_row::<I::Fp8>(values, row, strip, lane)
                }),
                Layout::Groups(layout) => strip.repack(layout.format, bytes, |values, row, strip, lane| {
                    layout.store_row::<<I::Bytes as Dot>::Isa>(values, row, strip, lane)
                }),
            };
            if let Err(error) = packed {
                failure.get_or_init(|| error);
            }
        }
    });
    failure.into_inner().map_or(Ok(()), Err)
}

/// Sixteen rows of one expert's matrix.
struct Strip<'a, E> {
    weight: &'a Weight,
    expert: usize,
    index: usize,
    read: &'a ReadWeights<'a, E>,
}

/// What one thread keeps between lossless strips.
#[derive(Default)]
struct LosslessScratch {
    plain: Vec<u16>,
    escapes: Vec<Escape>,
}

impl<E> Strip<'_, E> {
    fn pack(&self, buffer: &mut [u16], bytes: &mut [u8]) -> Result<(), E> {
        let lines: &mut [[[u16; 2]; LANES]] = bytemuck::cast_slice_mut(bytes);
        self.each_piece(buffer, |lane, depth, values| {
            let ((pairs, odd), lines) = (values.as_chunks(), &mut lines[depth / 2..]);
            lines.iter_mut().zip(pairs).for_each(|(line, &pair)| line[lane] = pair);
            odd.iter().for_each(|&last| lines[pairs.len()][lane][0] = last);
        })
    }

    fn pack_f16(&self, buffer: &mut [u16], bytes: &mut [u8]) -> Result<(), E> {
        let columns: &mut [[u16; LANES]] = bytemuck::cast_slice_mut(bytes);
        self.each_piece(buffer, |lane, depth, values| {
            for (column, &value) in columns[depth..].iter_mut().zip(values) {
                column[lane] = value;
            }
        })
    }

    fn quantise<I: Isa>(&self, buffer: &mut [u16], bytes: &mut [u8]) -> Result<(), E> {
        let (runs, scales) = bytes.split_at_mut(bytes.len() - LINE_BYTES);
        let (mut largest, bias) = (self.largest_of_long_rows::<I>(buffer)?, int8::byte_bias::<I>());
        runs.fill(bias);
        self.each_piece(buffer, |lane, depth, values| {
            largest[lane] = largest[lane].max(measure::<I>(values));
            let lines = bytemuck::cast_slice_mut(&mut runs[int8::index(0, depth)..]);
            I::enter(
                #[inline(always)]
                || round_row::<I::V>(values, Unit::int8(largest[lane]), bias, lane, lines),
            );
        })?;
        scales.copy_from_slice(bytemuck::bytes_of(&largest.map(|largest| Unit::int8(largest).scale())));
        Ok(())
    }

    /// A row that comes in one piece is measured as it comes. A longer one has to be read twice.
    fn largest_of_long_rows<I: Isa>(&self, buffer: &mut [u16]) -> Result<[f32; LANES], E> {
        let mut largest = [0f32; LANES];
        if self.weight.columns.len > buffer.len() {
            self.each_piece(buffer, |lane, _, values| largest[lane] = largest[lane].max(measure::<I>(values)))?;
        }
        Ok(largest)
    }

    /// `store` puts a row in a lane, and gives the row's scale.
    fn repack(
        &self,
        format: Packed,
        bytes: &mut [u8],
        store: impl Fn(&PackedValues, usize, &mut [u8], usize) -> f32,
    ) -> Result<(), E> {
        let Self { weight, expert, read, .. } = *self;
        let (strip, row_scales) = bytes.split_at_mut(bytes.len() - LINE_BYTES);
        let row_scales: &mut [f32] = bytemuck::cast_slice_mut(row_scales);
        let (width, mut values) = (weight.columns.len, PackedValues::new(format, 0, 0));
        for (part, rows, first_lane) in self.parts() {
            let room = if part.reads_packed_rows_together() { width.max(4 * PIECE_VALUES) } else { width };
            for (some, columns) in pieces(rows.clone(), width, room) {
                values.resize(some.len(), width);
                part.read(
                    expert,
                    (some.clone(), shift(columns, weight.columns.start)),
                    Values::Packed(&mut values),
                    read,
                )?;
                for (row, lane) in (0..some.len()).zip(first_lane + some.start - rows.start..) {
                    row_scales[lane] = store(&values, row, strip, lane);
                }
            }
        }
        Ok(())
    }

    fn shrink<I: Isa>(
        &self,
        buffer: &mut [u16],
        LosslessScratch { plain, escapes }: &mut LosslessScratch,
        pool: &EscapePool,
        bytes: &mut [u8],
    ) -> Result<(), E> {
        plain.clear();
        plain.resize(self.weight.columns.padded.next_multiple_of(LANES) * LANES, 0);
        self.pack(buffer, bytemuck::cast_slice_mut(plain))?;
        I::enter(
            #[inline(always)]
            || lossless::store(plain, self.weight.columns.len, bytes, escapes, |escapes| pool.keep(escapes)),
        );
        Ok(())
    }

    /// Each part that has rows in the strip: those rows of the part, and the lane of the first.
    fn parts(&self) -> impl Iterator<Item = (&Part, Range<usize>, usize)> {
        let (parts, first_row) = match self.weight.form {
            Form::GatedMatrix => (&self.weight.parts[self.index % 2..][..1], self.index / 2 * LANES),
            _ => (&self.weight.parts[..], self.index * LANES),
        };
        stacked(parts).filter_map(move |(first, part)| {
            let rows = first.max(first_row)..(first + part.rows.len).min(first_row + LANES);
            (!rows.is_empty()).then(|| (part, rows.start - first..rows.end - first, rows.start - first_row))
        })
    }

    /// Calls `each` with a lane, a depth, and the values of that lane's row from there on.
    fn each_piece(&self, buffer: &mut [u16], mut each: impl FnMut(usize, usize, &[u16])) -> Result<(), E> {
        let Self { weight, expert, read, .. } = *self;
        for (part, rows, first_lane) in self.parts() {
            for (some, depths) in pieces(rows.clone(), weight.columns.len, buffer.len()) {
                let piece = &mut buffer[..some.len() * depths.len()];
                part.read(
                    expert,
                    (some.clone(), shift(depths.clone(), weight.columns.start)),
                    weight.values(piece),
                    read,
                )?;
                let lanes = first_lane + some.start - rows.start..;
                lanes.zip(piece.chunks_exact(depths.len())).for_each(|(lane, values)| each(lane, depths.start, values));
            }
        }
        Ok(())
    }
}

/// The largest magnitude in a row, once it is mixed.
fn measure<I: Isa>(values: &[u16]) -> f32 {
    I::enter(
        #[inline(always)]
        || {
            let mut largest = 0f32;
            for values in values.chunks(BLOCK) {
                largest = largest.max(mixed::<I::V>(values).1);
            }
            largest
        },
    )
}

#[inline(always)]
fn round_row<V: Vector>(values: &[u16], unit: Unit, bias: u8, lane: usize, lines: &mut [[[u8; 4]; LANES]]) {
    for (block, lines) in values.chunks(BLOCK).zip(lines.chunks_exact_mut(BLOCK / 4)) {
        let mut bytes: [u8; BLOCK] = bytemuck::cast(unit.bytes(&mixed::<V>(block).0));
        bytes.iter_mut().for_each(|byte| *byte = byte.wrapping_add(bias));
        lines.iter_mut().zip(bytes.as_chunks().0).for_each(|(line, &quad)| line[lane] = quad);
    }
}

#[inline(always)]
fn mixed<V: Vector>(values: &[u16]) -> ([f32; BLOCK], f32) {
    let mut block = [0.0; BLOCK];
    for (out, values) in block.chunks_exact_mut(LANES).zip(values.chunks(LANES)) {
        V::widen(values).store(out);
    }
    let largest = int8::mix::<V>(&mut block);
    (block, largest)
}

/// Rectangles of at most `room` values, of whole rows where they can be.
fn pieces(rows: Range<usize>, columns: usize, room: usize) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
    let cut = |whole: Range<usize>, step: usize| {
        whole.clone().step_by(step.max(1)).map(move |at| at..whole.end.min(at + step.max(1)))
    };
    let height = room.checked_div(columns).unwrap_or(1);
    cut(rows, height).flat_map(move |rows| cut(0..columns, room).map(move |columns| (rows.clone(), columns)))
}

fn shift(range: Range<usize>, by: usize) -> Range<usize> {
    range.start + by..range.end + by
}
