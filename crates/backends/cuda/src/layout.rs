//! Where values lie in weights, in the cache and in scratch.

use plimsoll_cuda_driver::DeviceSpan;
use plimsoll_graph::{Attention, CacheType, Element, Form, Weight, WeightType};
use plimsoll_quantiser::BLOCK;
use plimsoll_scheduler::BLOCK_TOKENS;

use crate::packed::{Lines, PackedRow};

pub(crate) const BF16: usize = 2;
pub(crate) const WORD: usize = 4;
/// What cuBLASLt asks of its workspace, and what its fastest kernels want of a matrix.
pub(crate) const ALIGNMENT: usize = 256;
/// The depth of one product on tensor cores.
const DEPTH_STEP: usize = 16;
/// The sizes of head that attention's kernels are built for. Others are padded with zeros.
const STORED_DIMS: [usize; 5] = [32, 64, 96, 128, 256];
/// A wide head is padded to whole slabs, and has at most this many dimensions.
pub(crate) const SLAB: usize = 32;
pub(crate) const LARGEST_DIM: usize = 1024;

/// A weight on the card, as lines of `stride` values that end in zeros. A matrix has a line for each row, one expert
/// after another, and if it is int8 then a scale for each. The other forms have a line for each column.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WeightLayout {
    pub lines: usize,
    pub stride: usize,
    pub value_bytes: usize,
    /// Such a line has its own scales after its values.
    pub packed: Option<PackedRow>,
    /// Under `--quantization`, the columns that were rotated, as the activations then must be.
    pub rotated: Option<usize>,
}

/// Deals out an operator's scratch, in the order of the sizes that [`scratch_bytes`] was given.
pub(crate) struct Scratch(pub DeviceSpan);

impl WeightLayout {
    pub fn of(weight: &Weight) -> Self {
        let (rows, columns) = (weight.experts * weight.rows(), weight.columns.padded);
        let (lines, width, value_bytes) = match (weight.form, weight.stored) {
            (Form::Vector, _) => (columns, rows, BF16),
            (Form::Table | Form::Taps, _) => (columns, rows, WORD),
            (Form::Matrix | Form::GatedMatrix, WeightType::Bf16 | WeightType::F16) => (rows, columns, BF16),
            (Form::Matrix | Form::GatedMatrix, _) => (rows, columns, 1),
        };
        let packed = PackedRow::of(weight);
        let is_rotated = matches!(weight.stored, WeightType::Int8 | WeightType::Int4);
        let rotated = is_rotated.then(|| width.next_multiple_of(BLOCK));
        let stride = packed.map(|line| line.stride).or(rotated).unwrap_or(padded_depth(width));
        Self { lines, stride, value_bytes, packed, rotated }
    }

    /// Whether its values have fewer than 16 bits.
    pub fn is_narrow(self) -> bool {
        self.value_bytes == 1
    }

    pub fn is_int8(self) -> bool {
        self.is_narrow() && self.packed.is_none()
    }

    pub fn line_bytes(self) -> usize {
        self.packed.map_or(self.stride * self.value_bytes, PackedRow::bytes)
    }

    pub fn for_kernels(self) -> Lines {
        let plain = Lines { depth: self.stride as u32, bytes: self.line_bytes() as u32, ..Lines::default() };
        self.packed.map_or(plain, PackedRow::for_kernels)
    }

    pub fn bytes(self) -> usize {
        self.lines * (self.line_bytes() + if self.is_int8() { WORD } else { 0 })
    }

    /// The values and any scales, in the weight's region.
    pub fn split(self, region: DeviceSpan) -> (DeviceSpan, Option<DeviceSpan>) {
        let values = region.first(self.lines * self.line_bytes());
        (values, self.is_int8().then(|| region.part(values.bytes(), self.lines * WORD)))
    }
}

impl Scratch {
    pub fn take(&mut self, bytes: usize) -> DeviceSpan {
        let rest = self.rest();
        self.0 = rest.skip(bytes);
        rest.first(bytes)
    }

    pub fn rest(&self) -> DeviceSpan {
        self.0.aligned(ALIGNMENT)
    }
}

/// With room to align each part.
pub(crate) fn scratch_bytes(parts: &[usize]) -> usize {
    let bytes: usize = parts.iter().map(|part| part.next_multiple_of(ALIGNMENT)).sum();
    if bytes == 0 { 0 } else { bytes + ALIGNMENT }
}

pub(crate) fn padded_depth(width: usize) -> usize {
    width.next_multiple_of(DEPTH_STEP)
}

/// Whether a block's warps divide each head among them, as `kernels/wide.cu` has them do.
pub(crate) fn is_wide(attention: Attention) -> bool {
    attention.latent().is_some() || attention.head_dim > STORED_DIMS[STORED_DIMS.len() - 1]
}

pub(crate) fn stored_dim(attention: Attention) -> usize {
    let built = STORED_DIMS.into_iter().find(|&dim| dim >= attention.head_dim && !is_wide(attention));
    built.unwrap_or(attention.head_dim.next_multiple_of(SLAB))
}

pub(crate) fn head_block_bytes(attention: Attention) -> usize {
    let vectors = if attention.latent().is_some() { 1 } else { 2 };
    vectors * BLOCK_TOKENS * stored_dim(attention) * if attention.cache == CacheType::Fp8 { 1 } else { BF16 }
}

pub(crate) fn element_bytes(element: Element) -> usize {
    if element == Element::Activation { BF16 } else { WORD }
}
