//! Launches the products of `kernels/product.cu`.

use bytemuck::NoUninit;
use plimsoll_cuda_driver::{Arg, DeviceSpan, Result, args};
use plimsoll_graph::{Activation, WeightId};

use super::rows::activation_code;
use super::{Runner, WARP, over_runs};
use crate::layout::{WORD, WeightLayout};
use crate::packed::Lines;

/// The rows of `x` that a block takes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Height {
    Few = 16,
    Many = 64,
    /// Only for int8, and with no gate.
    Most = 128,
}

/// The rows of weights that a block takes.
const FEW_WEIGHT_ROWS: usize = 32;
pub(super) const MANY_WEIGHT_ROWS: usize = 128;
/// With few rows, a block has a warp for each of these in a row of weights, as far as it may.
const FEW_WARP_BYTES: usize = 256;
const FEW_MOST_WARPS: usize = 8;

/// `out = x · weightᵀ + bias + added`, where `x` has the weight's stride.
#[derive(Clone, Copy)]
pub(super) struct MatrixProduct {
    pub x: DeviceSpan,
    pub rows: usize,
    pub weight: WeightId,
    pub gate: Option<Activation>,
    pub bias: Option<WeightId>,
    pub added: Option<DeviceSpan>,
    pub out: DeviceSpan,
    pub stride: usize,
    pub precise: bool,
    pub sorted: Option<Sorted>,
}

/// Rows that each have their own expert.
#[derive(Clone, Copy)]
pub(super) struct Sorted {
    pub groups: DeviceSpan,
    /// For each sorted row, the pick whose token it reads, and the row that it writes.
    pub sources: Option<DeviceSpan>,
    pub targets: Option<DeviceSpan>,
    pub picks: usize,
}

/// `Group` in `kernels/experts.cuh`.
pub(super) const GROUP_BYTES: usize = 3 * WORD;

/// `Product` in `kernels/product.cu`.
#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct ProductArgs {
    lines: Lines,
    rows: u32,
    outputs: u32,
    stride: u32,
    activation: u32,
    precise: u32,
    picks: u32,
    f16_bias: u32,
}

impl Runner<'_> {
    /// With several `splits`, `out` is as many matrices, which add up to the product.
    pub(super) fn multiply(&self, product: MatrixProduct, height: Height, splits: usize) -> Result<()> {
        let MatrixProduct { x, rows, weight, bias, added, out, sorted, .. } = product;
        let (packing, (weights, scales)) = (WeightLayout::of(&self.plan.graph[weight]), self.matrix(weight));
        let groups = sorted.map_or(rows.div_ceil(height as usize), |sorted| sorted.groups.bytes() / GROUP_BYTES);
        // The blocks cover the zeros that end each row of `out` too.
        let covered = product.stride * if product.gate.is_some() { 2 } else { 1 };
        let grid = |weight_rows| [groups, covered.div_ceil(weight_rows), splits];
        let bias = bias.map(|bias| self.weight(bias));
        let kind = match packing.packed {
            Some(line) => 3 + line.format.code as usize,
            None if packing.is_int8() => 2,
            None => self.is_f16(weight).into(),
        };
        let launch = match height {
            Height::Few => {
                let warps = packing.line_bytes().div_ceil(FEW_WARP_BYTES).min(FEW_MOST_WARPS);
                let sums = warps * Height::Few as usize * (FEW_WEIGHT_ROWS + 4) * WORD;
                self.kernels.skinny_gemm[kind].over(grid(FEW_WEIGHT_ROWS), warps * WARP).shared(sums)
            }
            Height::Many => self.kernels.tiled_gemm[kind].over(grid(MANY_WEIGHT_ROWS), 4 * WARP),
            Height::Most => self.kernels.tall_int8_gemm.over(grid(MANY_WEIGHT_ROWS), 4 * WARP),
        };
        let (groups, shape) = (sorted.map(|sorted| sorted.groups), self.product_shape(product));
        let (sources, targets) = sorted.map_or((None, None), |sorted| (sorted.sources, sorted.targets));
        self.device
            .launch(launch, args![x, weights, scales, bias, added, out, groups, sources, targets, Arg::of(&shape)])
    }

    /// Cuts the sums, so that a product with few outputs still fills the card. Its parts wait in `room`.
    pub(super) fn multiply_in_splits(&self, product: MatrixProduct, splits: usize, room: DeviceSpan) -> Result<()> {
        let parts = room.first(splits * product.rows * product.stride * WORD);
        self.multiply(
            MatrixProduct { bias: None, added: None, out: parts, precise: true, ..product },
            Height::Many,
            splits,
        )?;
        let bias = product.bias.map(|bias| self.weight(bias));
        self.device.launch(
            over_runs(self.kernels.add_splits, product.rows, product.stride),
            args![parts, bias, product.added, product.out, Arg::of(&self.product_shape(product)), splits],
        )
    }

    fn product_shape(&self, product: MatrixProduct) -> ProductArgs {
        let weight = &self.plan.graph[product.weight];
        ProductArgs {
            lines: WeightLayout::of(weight).for_kernels(),
            rows: product.rows as u32,
            outputs: (weight.rows() / if product.gate.is_some() { 2 } else { 1 }) as u32,
            stride: product.stride as u32,
            activation: activation_code(product.gate),
            precise: product.precise.into(),
            picks: product.sorted.map_or(1, |sorted| sorted.picks as u32),
            f16_bias: product.bias.is_some_and(|bias| self.is_f16(bias)).into(),
        }
    }
}
