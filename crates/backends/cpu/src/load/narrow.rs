//! Strips in fewer than 8 bits, and those of quantised checkpoints.

use plimsoll_graph::{Packed, PackedValues, Values};
use plimsoll_quantiser::{BLOCK, RUN, Unit};

use super::{Strip, measure, mixed, pieces, shift};
use crate::isa::{Isa, LANES};
use crate::kernels::int4;
use crate::kernels::packed::StripLayout;
use crate::kernels::product::LINE_BYTES;

impl<E> Strip<'_, E> {
    pub(super) fn quantise_to_nibbles<I: Isa>(
        &self,
        runs: usize,
        buffer: &mut [u16],
        bytes: &mut [u8],
    ) -> Result<(), E> {
        let (strip, scales) = bytes.split_at_mut(bytes.len() - LINE_BYTES);
        let mut largest = self.largest_of_long_rows::<I>(buffer)?;
        self.each_piece(buffer, |lane, depth, values| {
            largest[lane] = largest[lane].max(measure::<I>(values));
            I::enter(
                #[inline(always)]
                || {
                    let unit = Unit::int4(largest[lane]);
                    for (first, block) in (depth / RUN..).step_by(BLOCK / RUN).zip(values.chunks(BLOCK)) {
                        for (index, run) in (first..).zip(&unit.runs(&mixed::<I::V>(block).0)) {
                            int4::store(run, strip, (index, runs), lane);
                        }
                    }
                },
            );
        })?;
        scales.copy_from_slice(bytemuck::bytes_of(&largest.map(|largest| Unit::int4(largest).scale())));
        Ok(())
    }

    pub(super) fn repack(&self, format: Packed, runs: usize, buffer: &mut [u16], bytes: &mut [u8]) -> Result<(), E> {
        let (&Self { weight, expert, read, .. }, layout) = (self, StripLayout::new(format, runs));
        let (strip, row_scales) = bytes.split_at_mut(bytes.len() - LINE_BYTES);
        let row_scales: &mut [f32] = bytemuck::cast_slice_mut(row_scales);
        // Half of the buffer is for codes. The rest is ample for their scales and zeros.
        let (codes, rest) = bytemuck::cast_slice_mut::<_, u8>(buffer).split_at_mut(super::PIECE_VALUES);
        let (_, scales, _) = bytemuck::pod_align_to_mut::<_, f32>(rest);
        let (scales, zeros) = scales.split_at_mut(scales.len() / 2);
        let (zeros, width) = (bytemuck::cast_slice_mut::<_, u8>(zeros), weight.columns.len);
        let room = format.group.map_or(codes.len(), |group| codes.len() / group * group).min(LANES * width);
        for (part, rows, first_lane) in self.parts() {
            for (some, depths) in pieces(rows.clone(), width, if part.row_step == 1 { room } else { room.min(width) }) {
                let (group, groups) = (format.group.unwrap_or(depths.len()), format.groups(depths.len()));
                let out = PackedValues {
                    codes: &mut codes[..some.len() * depths.len()],
                    group,
                    scales: &mut scales[..some.len() * groups],
                    zeros: &mut zeros[..if format.zeros { some.len() * groups } else { 0 }],
                };
                part.read(
                    expert,
                    (some.clone(), shift(depths.clone(), weight.columns.start)),
                    Values::Packed(out),
                    read,
                )?;
                for row in 0..some.len() {
                    let (lane, scales) =
                        (first_lane + some.start - rows.start + row, &scales[row * groups..][..groups]);
                    if row_scales[lane] == 0.0 {
                        row_scales[lane] = scales.iter().fold(0.0, |largest, scale| scale.abs().max(largest));
                    }
                    layout.store_codes(strip, lane, depths.start, &codes[row * depths.len()..][..depths.len()]);
                    let first_group = format.group.map_or(0, |group| depths.start / group);
                    for (index, scale) in scales.iter().enumerate() {
                        let share = scale / row_scales[lane].max(f32::MIN_POSITIVE);
                        let zero = format.zeros.then(|| zeros[row * groups + index]);
                        layout.store_group(strip, lane, first_group + index, share, zero);
                    }
                }
            }
        }
        Ok(())
    }
}
