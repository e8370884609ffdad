//! The reference's operators for images.

use plimsoll_graph::{AddPlace, Media, Merge, PatchLayout, PlaceTable, Tower};

use crate::ScriptedCrop;
use crate::reference::{ExactRows, Interpreter, dot, zip};

impl Interpreter<'_> {
    /// Each row's time, row and column.
    pub fn positions(&self, has_axes: bool) -> Vec<[u32; 3]> {
        match self.crop {
            Some(_) => self.places().into_iter().map(|[row, column]| [0, row as u32, column as u32]).collect(),
            None if has_axes => self.input.rotary(),
            None => (0..self.input.tokens.len() as u32).map(|index| [index; 3]).collect(),
        }
    }

    pub fn patches(&self, layout: PatchLayout) -> ExactRows {
        let (Tower { patch_size: side, pixels: scale, .. }, crop) = self.tower();
        let patch = |[row, column]: [usize; 2]| {
            let value = |channel: usize, nth: usize| {
                let (y, x) = (row * side + nth / side, column * side + nth % side);
                let byte = crop.pixels.0[3 * (y * self.grid()[1] * side + x) + channel];
                f64::from(byte) * f64::from(scale.factors[channel]) + f64::from(scale.offsets[channel])
            };
            let at = |index: usize| match layout {
                PatchLayout::Planar { frames } => value(index / (frames * side * side), index % (side * side)),
                PatchLayout::Interleaved => value(index % 3, index / 3),
            };
            (0..layout.width(side)).map(at).collect()
        };
        self.places().into_iter().map(patch).collect()
    }

    pub fn add_place(&self, op: AddPlace, x: &ExactRows) -> ExactRows {
        let (table, grid) = (self.rows(op.table), self.grid());
        let added = |(x, place): (&Vec<f64>, [usize; 2])| {
            let weight = |index: usize| match op.by {
                PlaceTable::Axes { len } => f64::from(index % len == place[1 - index / len].min(len - 1)),
                PlaceTable::Grid { side } => {
                    let at = |axis: usize| (place[axis] * (side - 1)) as f64 / (grid[axis] - 1).max(1) as f64;
                    let tent = |axis: usize, knot: usize| (1.0 - (at(axis) - knot as f64).abs()).max(0.0);
                    tent(0, index / side) * tent(1, index % side)
                }
            };
            table.iter().enumerate().fold(x.clone(), |sum, (index, row)| zip(&sum, row, |a, b| a + weight(index) * b))
        };
        x.iter().zip(self.places()).map(added).collect()
    }

    pub fn merge(&self, op: Merge, x: &ExactRows) -> ExactRows {
        let tokens = x.chunks(self.tower().0.token_patches());
        let Merge::Mean(op) = op else { return tokens.map(<[_]>::concat).collect() };
        let tables = op.standardise.map(|ids| ids.map(|id| self.rows(id).concat()));
        let mean = |patches: &[Vec<f64>]| {
            let value = |at: usize| {
                let mean = f64::from(op.factor) * patches.iter().map(|it| it[at]).sum::<f64>() / patches.len() as f64;
                tables.as_ref().map_or(mean, |[bias, scale]| (mean - bias[at]) * scale[at])
            };
            let row = Vec::from_iter((0..x[0].len()).map(value));
            let root = op.norm.map_or(1.0, |eps| (dot(&row, &row) / row.len() as f64 + f64::from(eps)).sqrt());
            row.into_iter().map(|value| value / root).collect()
        };
        tokens.map(mean).collect()
    }

    pub fn put_media(&self, op: Media, x: &ExactRows) -> ExactRows {
        let mut out = x.clone();
        for (token, media) in self.input.crops.iter().flat_map(ScriptedCrop::tokens).zip(&self.media) {
            out[token] =
                zip(&x[token], &media[op.first_column..], |own, media| if op.adds { own + media } else { media });
        }
        out
    }

    fn tower(&self) -> (Tower, &ScriptedCrop) {
        self.graph.tower.zip(self.crop).expect("the tower is running")
    }

    /// The crop's rows and columns of patches.
    fn grid(&self) -> [usize; 2] {
        let (tower, crop) = self.tower();
        [crop.rows, crop.columns].map(|tokens| tokens * tower.merge_size)
    }

    /// The row and the column of each patch.
    fn places(&self) -> Vec<[usize; 2]> {
        let ([rows, columns], side) = (self.grid(), self.tower().0.merge_size);
        let mut places = Vec::from_iter((0..rows * columns).map(|index| [index / columns, index % columns]));
        places.sort_by_key(|&[row, column]| (row / side, column / side));
        places
    }
}
