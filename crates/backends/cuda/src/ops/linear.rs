//! Linear layers and the head: cuBLASLt for BF16 weights and for widened ones, and our own kernels for the other types
//! and for whatever cuBLASLt refuses. A model that pools has only ours, since cuBLASLt's order of sums, and so the bits of
//! a vector, would change with the height of the step.

use plimsoll_cuda_driver::{DeviceSpan, Error, Matmul, Number, Result};
use plimsoll_graph::{Element, Linear, Tensor, Weight, WeightType};

use super::product::{Height, MatrixProduct, SPLIT_BYTES};
use super::tuning::SLAB_WEIGHTS;
use super::{Operand, Runner, widen};
use crate::heights::{limits_for, warmed_rows};
use crate::layout::{ALIGNMENT, BF16, Scratch, WORD, WeightLayout, scratch_bytes};

/// It keeps every slab as well aligned as the first.
const SLAB_ROWS: usize = ALIGNMENT / WORD;

/// A copy of the input, if its rows are picked, rotated or end short of the weight's; then either the parts of split
/// sums, or any widened weights and cuBLASLt's workspace.
pub(crate) fn scratch(weight: &Weight, rows: usize, is_head: bool, capability: (u8, u8)) -> usize {
    let (layout, copy) = (WeightLayout::of(weight), copy_bytes(weight, rows, is_head));
    let lines = if is_head { slab_rows(layout, SLAB_WEIGHTS) } else { layout.lines };
    let widened = if widen::applies(layout, rows, is_head, capability) { lines * layout.stride * BF16 } else { 0 };
    let own = if layout.is_quantised() { scratch_bytes(&[copy, SPLIT_BYTES]) } else { 0 };
    let has_library = widened > 0 || !layout.is_quantised();
    own.max(if has_library { scratch_bytes(&[copy, widened, workspace_bytes(capability)]) } else { 0 })
}

/// How many products cuBLASLt makes of a head.
pub(super) fn slabs(layout: WeightLayout) -> usize {
    layout.lines.div_ceil(slab_rows(layout, SLAB_WEIGHTS))
}

fn slab_rows(layout: WeightLayout, most_weights: usize) -> usize {
    let slabs = (layout.lines * layout.stride).div_ceil(most_weights);
    layout.lines.div_ceil(slabs).next_multiple_of(SLAB_ROWS).min(layout.lines)
}

fn workspace_bytes(capability: (u8, u8)) -> usize {
    if capability >= (9, 0) { 32 << 20 } else { 4 << 20 }
}

pub(crate) fn copy_bytes(weight: &Weight, rows: usize, picked: bool) -> usize {
    let layout = WeightLayout::of(weight);
    if picked || layout.is_rotated() || layout.stride > weight.columns.padded { rows * layout.stride * BF16 } else { 0 }
}

impl Runner<'_> {
    pub(super) fn linear(
        &self,
        op: Linear,
        (x, picked): (Operand, Option<DeviceSpan>),
        added: Option<Operand>,
        (out, output): (Operand, &Tensor),
        mut room: Scratch,
    ) -> Result<()> {
        let (weight, precise) = (&self.plan.graph[op.weight], output.element == Element::F32);
        let warmed = warmed_rows(out.rows, limits_for(output.rows, self.plan.limits));
        let (packing, rows) = (WeightLayout::of(weight), out.rows);
        let [bytes, warmed_bytes] = [rows, warmed].map(|rows| copy_bytes(weight, rows, picked.is_some()));
        let x = self.operand(x, picked, room.take(warmed_bytes).first(bytes), packing)?;
        let (bias, added) = (op.bias, added.map(|added| added.span));
        assert!(!precise || added.is_none(), "no tensor is added to logits");
        let (weight, outputs, out) = (op.weight, out.width, out.span);
        let product =
            MatrixProduct { x, rows, weight, gate: None, bias, added, out, stride: outputs, precise, sorted: None };
        if self.suits_library(op, warmed, precise) {
            match self.multiply_by_library(product, warmed, picked.is_some(), Scratch(room.rest())) {
                Err(Error::Refused) => {}
                done => return done,
            }
        }
        if packing.is_quantised() {
            return self.multiply_dense(product, room.rest());
        }
        // A router has few outputs, so small blocks suit it.
        if precise && bias.is_some() {
            return self.multiply(product, Height::Few, 1);
        }
        self.multiply_dense(product, self.workspace(&room))
    }

    /// Whether a step that is warmed with this many rows offers the product to cuBLASLt, which wants a bias in the type of its output.
    pub fn suits_library(&self, op: Linear, rows: usize, precise: bool) -> bool {
        let weight = &self.plan.graph[op.weight];
        let suits = match weight.stored {
            WeightType::Bf16 | WeightType::Lossless => rows > self.kernels.launch.own_rows,
            _ => widen::applies(WeightLayout::of(weight), rows, precise, self.device.properties().capability),
        };
        suits && !self.plan.graph.pools && op.bias.is_none_or(|bias| !precise && !self.is_f16(bias))
    }

    /// Its size decides how sums are split, so lossless weights get no more of their larger scratch than BF16 has.
    fn workspace(&self, room: &Scratch) -> DeviceSpan {
        room.rest().first(workspace_bytes(self.device.properties().capability).min(room.rest().bytes()))
    }

    /// It takes as many `rows` as were warmed up. Each tensor has room for the longest step, and nothing reads what the
    /// rows past this step's come to.
    fn multiply_by_library(&self, product: MatrixProduct, rows: usize, is_head: bool, mut room: Scratch) -> Result<()> {
        let arena = self.arenas.activations;
        let taller = |span: DeviceSpan| {
            arena.part((span.address() - arena.address()) as usize, span.bytes() / product.rows * rows)
        };
        let layout = WeightLayout::of(&self.plan.graph[product.weight]);
        let (number, line_bytes) = (if product.precise { Number::F32 } else { Number::Bf16 }, layout.stride * BF16);
        let slab = if is_head { slab_rows(layout, self.kernels.launch.slab_weights) } else { layout.lines };
        let widened = match self.plan.graph[product.weight].stored {
            WeightType::Bf16 => None,
            // Cards of two kinds share one plan, which may be for a kind that widens nothing.
            _ if slab * line_bytes + ALIGNMENT > room.rest().bytes() => return Err(Error::Refused),
            _ => Some(room.take(slab * line_bytes)),
        };
        for first in (0..layout.lines).step_by(slab) {
            let outputs = slab.min(layout.lines - first);
            let weight = match widened {
                None => self.weight(product.weight).skip(first * line_bytes),
                Some(to) => self.widen(product.weight, first..first + outputs, to).map(|()| to)?,
            };
            self.device.matmul(&Matmul {
                rows,
                inputs: layout.stride,
                outputs,
                stride: product.stride,
                x: taller(product.x),
                weight,
                bias: product.bias.map(|bias| self.weight(bias).skip(first * BF16)),
                added: product.added.map(taller),
                out: taller(product.out).skip(first * number.bytes()),
                number,
                workspace: self.workspace(&room),
            })?;
        }
        Ok(())
    }

    /// `x` itself, unless [`copy_bytes`] has made room for a copy.
    pub(super) fn operand(
        &self,
        x: Operand,
        picked: Option<DeviceSpan>,
        copy: DeviceSpan,
        weight: WeightLayout,
    ) -> Result<DeviceSpan> {
        match weight.is_rotated() {
            _ if copy.bytes() == 0 => Ok(x.span),
            true => self.rotate(x, picked, copy, weight).map(|()| copy),
            false => self.pad_rows(x, picked, copy, weight.stride).map(|()| copy),
        }
    }
}
