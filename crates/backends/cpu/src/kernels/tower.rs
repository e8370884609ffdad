//! The row operators of vision towers, and the one that brings their output into the decoder.

use plimsoll_backend::TowerCrop;
use plimsoll_graph::{Media, PatchLayout, PatchMean, PlaceTable, Tower};
use plimsoll_scheduler::Input;

use super::rows::{each_row, norm_scale};
use crate::grid::Grid;
use crate::isa::{Isa, LANES, Vector};
use crate::pool::ThreadPool;

/// Those of a tower's step.
#[derive(Clone, Copy)]
pub(crate) struct Crops<'a> {
    pub tower: &'a Tower,
    pub crops: &'a [TowerCrop],
}

struct Patch<'a> {
    pixels: &'a [u8],
    /// Its row and its column, and how many of each its crop has.
    place: [usize; 2],
    grid: [usize; 2],
}

impl<'a> Crops<'a> {
    pub fn tokens(self) -> usize {
        self.crops.iter().map(|crop| crop.tokens() as usize).sum()
    }

    /// Time, row and column.
    pub fn positions(self, row: usize) -> [u32; 3] {
        let [down, across] = self.patch(row).place;
        [0, down as u32, across as u32]
    }

    #[inline(always)]
    fn patch(self, mut row: usize) -> Patch<'a> {
        for crop in self.crops {
            let grid = [crop.rows, crop.columns].map(|tokens| tokens as usize * self.tower.merge_size);
            if row < grid[0] * grid[1] {
                return Patch { pixels: &crop.pixels.0, place: self.tower.place(row, grid[1]), grid };
            }
            row -= grid[0] * grid[1];
        }
        unreachable!("the row is below the count of patches")
    }
}

pub(crate) fn patches<I: Isa>(pool: &ThreadPool, crops: Crops, layout: PatchLayout, out: Grid) {
    let (side, scale) = (crops.tower.patch_size, crops.tower.pixels);
    let (pixel_step, channel_step, frames) = match layout {
        PatchLayout::Planar { frames } => (1, frames * side * side, frames),
        PatchLayout::Interleaved => (3, 1, 1),
    };
    each_row::<I>(pool, out, |row| {
        // SAFETY: the row is this task's alone.
        let (Patch { pixels, place: [down, across], grid }, out) = (crops.patch(row), unsafe { out.row_mut(row) });
        for line in 0..side {
            let first = ((down * side + line) * grid[1] + across) * side;
            for (nth, pixel) in (line * side..).zip(&pixels.as_chunks::<3>().0[first..first + side]) {
                for (channel, &byte) in pixel.iter().enumerate() {
                    let value = f32::from(byte) * scale.factors[channel] + scale.offsets[channel];
                    for frame in 0..frames {
                        out[nth * pixel_step + channel * channel_step + frame * side * side] = value;
                    }
                }
            }
        }
    });
}

pub(crate) fn add_place<I: Isa>(
    pool: &ThreadPool,
    crops: Crops,
    (table, by): (&[f32], PlaceTable),
    x: Grid,
    out: Grid,
) {
    each_row::<I>(
        pool,
        out,
        #[inline(always)]
        |row| {
            let taps = table_taps(by, &crops.patch(row));
            for column in (0..out.width).step_by(LANES) {
                let mut added = I::V::splat(0.0);
                for &(at, weight) in taps.iter().filter(|(_, weight)| *weight > 0.0) {
                    added = I::V::load(&table[at * out.width..][column..out.width]).mul_add(I::V::splat(weight), added);
                }
                // SAFETY: the row is this task's alone, in the input too.
                unsafe { out.store(row, column, x.load::<I::V>(row, column) + added) };
            }
        },
    );
}

/// The rows of the table that a patch adds, each with its weight.
#[inline(always)]
fn table_taps(by: PlaceTable, &Patch { place, grid, .. }: &Patch) -> [(usize, f32); 4] {
    match by {
        PlaceTable::Axes { len } => {
            [(place[1].min(len - 1), 1.0), (len + place[0].min(len - 1), 1.0), (0, 0.0), (0, 0.0)]
        }
        PlaceTable::Grid { side } => {
            let [rows, columns] = [0, 1].map(|axis| {
                let (stretched, gaps) = (place[axis] * (side - 1), (grid[axis] - 1).max(1));
                let (before, share) = (stretched / gaps, (stretched % gaps) as f32 / gaps as f32);
                [(before, 1.0 - share), ((before + 1).min(side - 1), share)]
            });
            std::array::from_fn(|corner| {
                let (row, column) = (rows[corner / 2], columns[corner % 2]);
                (row.0 * side + column.0, row.1 * column.1)
            })
        }
    }
}

pub(crate) fn mean<I: Isa>(pool: &ThreadPool, op: PatchMean, standardise: Option<[&[f32]; 2]>, x: Grid, out: Grid) {
    let patches = x.rows / out.rows;
    each_row::<I>(
        pool,
        out,
        #[inline(always)]
        |token| {
            // SAFETY: the row is this task's alone.
            let row = unsafe { out.row_mut(token) };
            for (column, values) in (0..).step_by(LANES).zip(row.chunks_mut(LANES)) {
                let mut sum = I::V::splat(0.0);
                for patch in token * patches..(token + 1) * patches {
                    // SAFETY: nothing writes the input.
                    sum = sum + unsafe { x.load(patch, column) };
                }
                let mut mean = sum * I::V::splat(op.factor / patches as f32);
                if let Some([bias, scale]) = standardise {
                    mean = (mean - I::V::load(&bias[column..])) * I::V::load(&scale[column..]);
                }
                mean.store(values);
            }
            if let Some(eps) = op.norm {
                let scale = norm_scale::<I::V>(row, eps);
                row.iter_mut().for_each(|value| *value *= scale);
            }
        },
    );
}

/// It works in place. `rows` are all the media rows, each of `width` values.
pub(crate) fn media<I: Isa>(pool: &ThreadPool, op: Media, inputs: &[Input], (rows, width): (&[f32], usize), x: Grid) {
    each_row::<I>(
        pool,
        x,
        #[inline(always)]
        |token| {
            let Input::Media { row } = inputs[token] else { return };
            // SAFETY: the row is this task's alone.
            let (values, out) =
                (&rows[row as usize * width + op.first_column..][..x.width], unsafe { x.row_mut(token) });
            if op.adds {
                out.iter_mut().zip(values).for_each(|(out, value)| *out += value);
            } else {
                out.copy_from_slice(values);
            }
        },
    );
}
