//! The operators for images. Their kernels are in `kernels/tower.cu`.

use bytemuck::NoUninit;
use plimsoll_cuda_driver::{Arg, Device, DeviceSpan, Kernel, Result, args};
use plimsoll_graph::{AddPlace, Media, Merge, PatchLayout, PatchMean, PlaceTable, Tower, WeightId};

use super::rows::{over_rows, over_table};
use super::{Operand, Runner, over_runs};
use crate::kernels::TOWER;
use crate::layout::{BF16, WeightLayout};

pub(crate) struct TowerKernels {
    patches: Kernel,
    add_place: Kernel,
    mean_of_patches: Kernel,
    clamp: Kernel,
    put_media: Kernel,
}

/// As in `kernels/tower.cu`.
#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct Patching {
    side: u32,
    frames: u32,
    width: u32,
    factors: [f32; 3],
    offsets: [f32; 3],
}

/// [`plimsoll_graph::Op::Patches`] finds the step's pixels in its scratch.
pub(crate) fn pixel_bytes(tower: Tower, patches: usize) -> usize {
    patches * PatchLayout::Interleaved.width(tower.patch_size)
}

impl TowerKernels {
    pub fn load(device: &dyn Device) -> Result<Self> {
        let kernel = |name| device.kernel(&TOWER, name);
        Ok(Self {
            patches: kernel("patches")?,
            add_place: kernel("add_place")?,
            mean_of_patches: kernel("mean_of_patches")?,
            clamp: kernel("clamp")?,
            put_media: kernel("put_media")?,
        })
    }
}

impl Runner<'_> {
    /// Where a node of patches reads them.
    pub fn pixels(&self, node: usize) -> DeviceSpan {
        self.scratch(node).take(pixel_bytes(self.tower().0, self.inputs.tokens))
    }

    pub(super) fn patches(&self, node: usize, layout: PatchLayout, out: Operand) -> Result<()> {
        let ((tower, kernels), inputs) = (self.tower(), self.inputs);
        let shape = Patching {
            side: tower.patch_size as u32,
            frames: if let PatchLayout::Planar { frames } = layout { frames as u32 } else { 0 },
            width: out.width as u32,
            factors: tower.pixels.factors,
            offsets: tower.pixels.offsets,
        };
        self.device.launch(
            over_runs(kernels.patches, out.rows, out.width),
            args![self.pixels(node), inputs.rows, inputs.image_rows, inputs.grids, out.span, Arg::of(&shape)],
        )
    }

    pub(super) fn add_place(&self, op: AddPlace, x: Operand, out: Operand) -> Result<()> {
        let (table, stride) = (self.weight(op.table), WeightLayout::of(&self.plan.graph[op.table]).stride);
        let (side, by_axes) = match op.by {
            PlaceTable::Grid { side } => (side, false),
            PlaceTable::Axes { len } => (len, true),
        };
        let [rows, places, grids] = [self.inputs.rows, self.inputs.image_rows, self.inputs.grids];
        self.device.launch(
            over_table(self.tower().1.add_place, out),
            args![x.span, table, rows, places, grids, out.span, out.rows, out.width, stride, side, by_axes],
        )
    }

    pub(super) fn merge(&self, op: Merge, x: Operand, out: Operand) -> Result<()> {
        let Merge::Mean(PatchMean { factor, standardise, norm }) = op else { return self.bring(x, out) };
        let [bias, scale] = [0, 1].map(|role| standardise.map(|tables| self.weight(tables[role])));
        self.device.launch(
            over_rows(self.tower().1.mean_of_patches, out),
            args![x.span, bias, scale, out.span, out.width, x.rows / out.rows, factor, norm.unwrap_or(0.0)],
        )
    }

    pub(super) fn clamp(&self, bounds: [WeightId; 2], x: Operand, out: Operand) -> Result<()> {
        let [least, most] = bounds.map(|table| self.weight(table));
        let launch = over_runs(self.tower().1.clamp, out.rows, out.width);
        self.device.launch(launch, args![x.span, least, most, out.span, out.width])
    }

    pub(super) fn put_media(&self, op: Media, x: Operand, out: Operand) -> Result<()> {
        let ((tower, kernels), media) = (self.tower(), self.arenas.media.skip(op.first_column * BF16));
        self.device.launch(
            over_runs(kernels.put_media, out.rows, out.width),
            args![x.span, media, self.inputs.image_rows, out.span, out.width, tower.width, op.adds],
        )
    }

    pub(super) fn tower(&self) -> (Tower, &TowerKernels) {
        self.plan.graph.tower.zip(self.kernels.tower.as_ref()).expect("the graph has a tower")
    }
}
