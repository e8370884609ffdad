//! Linear layers and the head: cuBLASLt for BF16 weights and for widened ones, and our own kernels for the other types
//! and for whatever cuBLASLt refuses.

use plimsoll_cuda_driver::{DeviceSpan, Error, Matmul, Number, Result};
use plimsoll_graph::{Element, Linear, Weight, WeightId, WeightType};

use super::product::{Height, MatrixProduct, SPLIT_BYTES};
use super::{Operand, Runner, widen};
use crate::layout::{ALIGNMENT, BF16, Scratch, WeightLayout};
use crate::warm_up::warmed_rows;

/// A copy of the input, if its rows are `picked`, rotated or end short of the weight's; then cuBLASLt's workspace,
/// or the parts of split sums.
pub(crate) fn scratch(weight: &Weight, rows: usize, picked: bool, workspace: usize) -> [usize; 2] {
    [copy_bytes(weight, rows, picked), if WeightLayout::of(weight).is_narrow() { SPLIT_BYTES } else { workspace }]
}

pub(super) fn copy_bytes(weight: &Weight, rows: usize, picked: bool) -> usize {
    let WeightLayout { stride, rotated, .. } = WeightLayout::of(weight);
    if picked || rotated.is_some() || stride > weight.columns.padded { rows * stride * BF16 } else { 0 }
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
        let [bytes, warmed_bytes] =
            [rows, warmed_rows(rows, self.plan.limits)].map(|rows| copy_bytes(weight, rows, picked.is_some()));
        let x = self.operand(x, picked, room.take(warmed_bytes).first(bytes), packing)?;
        let (bias, added) = (op.bias, added.map(|added| added.span));
        assert!(!precise || added.is_none(), "no tensor is added to logits");
        let (weight, outputs, out) = (op.weight, out.width, out.span);
        let product =
            MatrixProduct { x, rows, weight, gate: None, bias, added, out, stride: outputs, precise, sorted: None };
        if self.suits_library(op, rows, precise) {
            match self.multiply_by_library(product, Scratch(room.rest())) {
                Err(Error::Refused) => {}
                done => return done,
            }
        }
        // A router has few outputs, so small blocks suit it.
        if precise && bias.is_some() && !packing.is_narrow() {
            return self.multiply(product, Height::Few, 1);
        }
        self.multiply_dense(product, room.rest())
    }

    /// Whether a step of this many rows offers the product to cuBLASLt, which wants a bias in the type of its output.
    pub fn suits_library(&self, op: Linear, rows: usize, precise: bool) -> bool {
        let is_bf16 = self.plan.graph[op.weight].stored == WeightType::Bf16;
        let is_widened = !precise && self.widened_bytes(op.weight, rows) > 0;
        (is_bf16 || is_widened) && op.bias.is_none_or(|bias| !precise && !self.is_f16(bias))
    }

    fn widened_bytes(&self, weight: WeightId, rows: usize) -> usize {
        let (rows, capability) = (warmed_rows(rows, self.plan.limits), self.device.properties().capability);
        widen::scratch(&self.plan.graph[weight], rows, capability)
    }

    /// It takes as many rows as were warmed up. Each tensor has room for the longest step, and nothing reads what the
    /// rows past this step's come to.
    fn multiply_by_library(&self, product: MatrixProduct, mut room: Scratch) -> Result<()> {
        let (rows, arena) = (warmed_rows(product.rows, self.plan.limits), self.arenas.activations);
        let taller = |span: DeviceSpan| {
            arena.part((span.address() - arena.address()) as usize, span.bytes() / product.rows * rows)
        };
        let weight = match self.widened_bytes(product.weight, rows) {
            0 => self.weight(product.weight),
            // Cards of two kinds share one plan, which may be for a kind that widens nothing.
            bytes if bytes + ALIGNMENT > room.rest().bytes() => return Err(Error::Refused),
            bytes => {
                let widened = room.take(bytes);
                self.widen(product.weight, widened).map(|()| widened)?
            }
        };
        self.device.matmul(&Matmul {
            rows,
            inputs: WeightLayout::of(&self.plan.graph[product.weight]).stride,
            outputs: product.stride,
            x: taller(product.x),
            weight,
            bias: product.bias.map(|bias| self.weight(bias)),
            added: product.added.map(taller),
            out: taller(product.out),
            number: if product.precise { Number::F32 } else { Number::Bf16 },
            workspace: room.rest(),
        })
    }

    /// `x` itself, unless [`copy_bytes`] has made room for a copy.
    pub(super) fn operand(
        &self,
        x: Operand,
        picked: Option<DeviceSpan>,
        copy: DeviceSpan,
        weight: WeightLayout,
    ) -> Result<DeviceSpan> {
        match weight.rotated {
            _ if copy.bytes() == 0 => Ok(x.span),
            Some(_) => self.rotate(x, picked, copy, weight).map(|()| copy),
            None => self.pad_rows(x, picked, copy, weight.stride).map(|()| copy),
        }
    }
}
