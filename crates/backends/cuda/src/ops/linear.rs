//! Linear layers and the head: cuBLASLt for BF16 weights, and our own kernels for the other types.

use plimsoll_cuda_driver::{DeviceSpan, Matmul, Number, Result};
use plimsoll_graph::{Element, Linear, Weight};

use super::product::{Height, MANY_WEIGHT_ROWS, MatrixProduct};
use super::{Operand, Runner};
use crate::layout::{BF16, Scratch, WORD, WeightLayout};

/// Sums are split only as far as this many thread blocks, and this little depth.
const MOST_SPLIT_BLOCKS: usize = 256;
const LEAST_SPLIT_DEPTH: usize = 256;

/// A copy of the input, if its rows are `picked` or end short of the weight's; then cuBLASLt's workspace, or the parts
/// of split sums.
pub(crate) fn scratch(weight: &Weight, rows: usize, picked: bool, workspace: usize) -> [usize; 2] {
    let parts = MOST_SPLIT_BLOCKS * Height::Many as usize * MANY_WEIGHT_ROWS * WORD;
    [copy_bytes(weight, rows, picked), if WeightLayout::of(weight).is_narrow() { parts } else { workspace }]
}

pub(super) fn copy_bytes(weight: &Weight, rows: usize, picked: bool) -> usize {
    let stride = WeightLayout::of(weight).stride;
    if picked || stride > weight.columns.padded { rows * stride * BF16 } else { 0 }
}

impl Runner<'_> {
    pub(super) fn linear(
        &self,
        op: Linear,
        (x, picked): (Operand, Option<DeviceSpan>),
        added: Option<Operand>,
        (out, element): (Operand, Element),
        mut room: Scratch,
    ) -> Result<()> {
        let (weight, precise) = (&self.plan.graph[op.weight], element == Element::F32);
        let (packing, rows) = (WeightLayout::of(weight), out.rows);
        let x = self.operand(x, picked, room.take(copy_bytes(weight, rows, picked.is_some())), packing)?;
        let (bias, added) = (op.bias, added.map(|added| added.span));
        assert!(!precise || added.is_none(), "no tensor is added to logits");
        let (weight, outputs, out) = (op.weight, out.width, out.span);
        let product =
            MatrixProduct { x, rows, weight, gate: None, bias, added, out, stride: outputs, precise, sorted: None };
        if packing.is_narrow() || self.is_f16(weight) || bias.is_some_and(|bias| self.is_f16(bias)) {
            return self.multiply_converting(product, packing, room.rest());
        }
        // cuBLASLt wants a bias in the type of its output. A router has few outputs, so small blocks suit it.
        if precise && bias.is_some() {
            return self.multiply(product, Height::Few, 1);
        }
        let (weight, inputs, workspace) = (self.weight(weight), packing.stride, room.rest());
        let bias = bias.map(|bias| self.weight(bias));
        let number = if precise { Number::F32 } else { Number::Bf16 };
        self.device.matmul(&Matmul { rows, inputs, outputs, x, weight, bias, added, out, number, workspace })
    }

    /// `x` itself, unless [`copy_bytes`] has made room for a copy.
    pub(super) fn operand(
        &self,
        x: Operand,
        picked: Option<DeviceSpan>,
        copy: DeviceSpan,
        weight: WeightLayout,
    ) -> Result<DeviceSpan> {
        if copy.bytes() == 0 { Ok(x.span) } else { self.pad_rows(x, picked, copy, weight.stride).map(|()| copy) }
    }

    fn multiply_converting(&self, product: MatrixProduct, packing: WeightLayout, room: DeviceSpan) -> Result<()> {
        let blocks =
            |height: Height| product.rows.div_ceil(height as usize) * product.stride.div_ceil(MANY_WEIGHT_ROWS);
        // Each multiprocessor holds at least two blocks.
        let wanted = 2 * self.inputs.multiprocessors;
        let splits = (wanted.min(MOST_SPLIT_BLOCKS) / blocks(Height::Many)).min(packing.stride / LEAST_SPLIT_DEPTH);
        // F16 has only the room that was planned for cuBLASLt.
        let splits = splits.min(room.bytes() / (product.rows * product.stride * WORD));
        if product.rows <= Height::Few as usize {
            self.multiply(product, Height::Few, 1)
        } else if packing.is_int8() && product.rows > Height::Many as usize && blocks(Height::Most) >= wanted {
            self.multiply(product, Height::Most, 1)
        } else if splits > 1 {
            self.multiply_in_splits(product, splits, room)
        } else {
            self.multiply(product, Height::Many, 1)
        }
    }
}
