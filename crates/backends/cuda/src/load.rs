//! Streams a rank's slices of a checkpoint to the card, a pinned buffer at a time.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use plimsoll_backend::Fault;
use plimsoll_cuda_driver::{DeviceSpan, args};
use plimsoll_graph::{Form, Part, ReadWeights, Values, Weight, WeightId, stacked};

use crate::fault;
use crate::layout::{BF16, WORD, WeightLayout};
use crate::ops::{Operand, Runner, WARP};
use crate::packed::PackedRow;
use crate::staging::Staging;

/// Rows that follow one another in a weight.
struct WeightRows<'a> {
    id: WeightId,
    part: &'a Part,
    expert: usize,
    /// Of the part, and the first one's place among all the weight's rows.
    rows: Range<usize>,
    first: usize,
}

/// Rows that need another layout wait in the activations' arena, which no step uses yet.
pub(crate) fn load<E, F>(runner: &Runner, staging: &mut Staging, read: &ReadWeights<E>) -> Result<(), F>
where
    F: From<E> + From<Fault>,
{
    runner.device.fill(runner.arenas.weights, 0).map_err(fault)?;
    let room = staging.bytes().min(runner.arenas.activations.bytes());
    for (id, weight) in runner.plan.graph.weights.iter().enumerate() {
        let row_bytes = row_bytes(weight);
        if row_bytes > room {
            let tensor = &weight.parts[0].tensor;
            return Err(Fault::Device(format!("the rows of {tensor} are too long for a GPU; use --device cpu")).into());
        }
        for piece in pieces(WeightId(id), weight, room.checked_div(row_bytes).unwrap_or(0)) {
            let buffer = &mut staging.buffer().map_err(fault)?[..piece.rows.len() * row_bytes];
            piece.read(weight, buffer, read)?;
            piece.place(runner, staging).map_err(fault)?;
        }
    }
    Ok(runner.device.finish().map_err(fault)?)
}

fn pieces(id: WeightId, weight: &Weight, height: usize) -> impl Iterator<Item = WeightRows<'_>> {
    // A rank's share may be all padding.
    let experts = if height == 0 { 0 } else { weight.experts };
    let parts = (0..experts).flat_map(|expert| stacked(&weight.parts).map(move |(first, part)| (expert, first, part)));
    parts.flat_map(move |(expert, first, part)| {
        (0..part.rows.len).step_by(height).map(move |start| {
            let (rows, first) = (start..part.rows.len.min(start + height), expert * weight.rows() + first + start);
            WeightRows { id, part, expert, rows, first }
        })
    })
}

fn is_f32(weight: &Weight) -> bool {
    matches!(weight.form, Form::Table | Form::Taps)
}

fn row_bytes(weight: &Weight) -> usize {
    match PackedRow::of(weight) {
        Some(line) if weight.columns.len > 0 => line.bytes(),
        _ => weight.columns.len * if is_f32(weight) { WORD } else { BF16 },
    }
}

impl WeightRows<'_> {
    fn read<E>(&self, weight: &Weight, buffer: &mut [u8], read: &ReadWeights<E>) -> Result<(), E> {
        if let Some(line) = PackedRow::of(weight) {
            return line.read((weight, self.part), (self.expert, self.rows.clone()), buffer, read);
        }
        let columns = weight.columns.start..weight.columns.start + weight.columns.len;
        let out =
            if is_f32(weight) { Values::F32(cast_slice_mut(buffer)) } else { weight.values(cast_slice_mut(buffer)) };
        self.part.read(self.expert, (self.rows.clone(), columns), out, read)
    }

    fn place(&self, runner: &Runner, staging: &mut Staging) -> plimsoll_cuda_driver::Result<()> {
        let weight = &runner.plan.graph[self.id];
        let (packing, rows, columns) = (WeightLayout::of(weight), self.rows.len(), weight.columns.len);
        let ((values, scales), bytes) = (runner.matrix(self.id), rows * row_bytes(weight));
        let lines = || values.part(self.first * packing.line_bytes(), rows * packing.line_bytes());
        let waiting: DeviceSpan = runner.arenas.activations.first(bytes);
        if weight.form == Form::Vector {
            staging.send(values.part(self.first * BF16, bytes))
        } else if is_f32(weight) {
            staging.send(waiting)?;
            let launch = runner.kernels.transpose.over([(rows * columns).div_ceil(8 * WARP), 1, 1], 8 * WARP);
            runner.device.launch(launch, args![waiting, values.skip(self.first * WORD), rows, columns, packing.stride])
        } else if let Some(scales) = scales {
            staging.send(waiting)?;
            let (launch, scales) = (runner.kernels.quantise.over([rows, 1, 1], WARP), scales.skip(self.first * WORD));
            runner.device.launch(launch, args![waiting, lines(), scales, columns, packing.stride])
        } else if columns < packing.stride && packing.packed.is_none() {
            staging.send(waiting)?;
            runner.pad_rows(Operand { span: waiting, rows, width: columns }, None, lines(), packing.stride)
        } else {
            staging.send(lines())
        }
    }
}
