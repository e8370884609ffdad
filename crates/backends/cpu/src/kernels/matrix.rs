//! A weight matrix in strips, as [`super::product`] reads it. A strip's 16 columns are 16 of the weight's rows.
//!
//! In 16-bit floats a strip is just its runs. One of integers or of fewer bits ends with a line that has the scale of each of its rows.

use plimsoll_graph::{Code, Form, Weight, WeightType};

use super::dot::{Dot, f16_index, paired_index};
use super::fp8_weights::Fp8Layout;
use super::groups::{self, GroupLayout};
use super::int8;
use super::lossless::{self, Escape};
use super::product::{LINE_BYTES, RUN_BYTES};
use crate::isa::{Isa, LANES, Vector, first};

/// The shape of a packed matrix. Whatever rounding adds has no effect.
#[derive(Clone, Copy)]
pub(crate) struct Packing {
    pub strips: usize,
    pub runs: usize,
    /// Those that are not padding.
    pub columns: usize,
    pub layout: Layout,
    /// Whether it is in [`Layout::Int16`] on the instruction sets that prefer that. It has room for the scales on all.
    may_be_int16: bool,
}

#[derive(Clone, Copy)]
pub(crate) enum Layout {
    Bf16,
    F16,
    Lossless,
    Fp8(Fp8Layout),
    Int8,
    Int16,
    Groups(GroupLayout),
}

#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a> {
    pub packing: Packing,
    strip_bytes: usize,
    bytes: &'a [u8],
    /// The rank's whole pool.
    pub escapes: &'a [Escape],
}

/// A norm's weights, or a bias.
#[derive(Clone, Copy)]
pub(crate) struct WeightVector<'a> {
    pub bits: &'a [u16],
    pub is_f16: bool,
}

impl WeightVector<'_> {
    /// The 16 values from `start` on, with zeros past the end.
    #[inline(always)]
    pub fn load<V: Vector>(self, start: usize) -> V {
        let bits = &self.bits[start..];
        if self.is_f16 { V::from_f16(first(bits)) } else { V::widen(bits) }
    }
}

impl Packing {
    /// A gated matrix alternates strips of its two parts, so that one tile has both factors of an output.
    pub fn of(weight: &Weight) -> Self {
        let strips = match weight.form {
            Form::GatedMatrix => 2 * (weight.rows() / 2).div_ceil(LANES),
            _ => weight.rows().div_ceil(LANES),
        };
        let depth = weight.columns.padded;
        let layout = match weight.stored {
            WeightType::Bf16 => Layout::Bf16,
            WeightType::F16 => Layout::F16,
            WeightType::Lossless => Layout::Lossless,
            WeightType::Int8 => Layout::Int8,
            WeightType::Packed(format) if format.code == Code::Fp8 => {
                Layout::Fp8(Fp8Layout::new(format, depth.div_ceil(LANES)))
            }
            WeightType::Packed(format) => Layout::Groups(GroupLayout::new(format, depth)),
            WeightType::Int4 => unreachable!("`with_precision` makes packed weights of it"),
        };
        let runs = match layout {
            Layout::Int8 => depth.next_multiple_of(int8::BLOCK) / int8::RUN_DEPTH,
            Layout::Groups(layout) => layout.runs,
            _ => depth.div_ceil(LANES),
        };
        let may_be_int16 = weight.is_in_tower && weight.stored.has_16_bits();
        Self { strips, runs, columns: weight.columns.len, layout, may_be_int16 }
    }

    /// It has the same size.
    pub fn on<I: Isa>(self) -> Self {
        if self.may_be_int16 && I::PREFERS_WORDS { Self { layout: Layout::Int16, ..self } } else { self }
    }

    pub fn strip_bytes(self) -> usize {
        let bytes = match self.layout {
            Layout::Bf16 | Layout::F16 if !self.may_be_int16 => return self.runs * RUN_BYTES,
            Layout::Lossless => return lossless::strip_bytes(self.runs),
            Layout::Bf16 | Layout::F16 | Layout::Int8 | Layout::Int16 => self.runs * RUN_BYTES,
            Layout::Fp8(layout) => layout.bytes(),
            Layout::Groups(layout) => layout.bytes(),
        };
        bytes.next_multiple_of(LINE_BYTES) + LINE_BYTES
    }

    pub fn bytes(self) -> usize {
        self.strips * self.strip_bytes()
    }
}

impl<'a> Matrix<'a> {
    pub fn new(weight: &Weight, bytes: &'a [u8], escapes: &'a [Escape]) -> Self {
        let packing = Packing::of(weight);
        Self { packing, strip_bytes: packing.strip_bytes(), bytes, escapes }
    }

    /// Experts' matrices lie end to end.
    pub fn expert(self, expert: usize) -> Self {
        Self { bytes: &self.bytes[expert * self.packing.strips * self.strip_bytes..], ..self }
    }

    #[inline(always)]
    pub fn strip(self, strip: usize) -> &'a [u8] {
        &self.bytes[strip * self.strip_bytes..][..self.strip_bytes]
    }

    /// Of a strip that has them.
    #[inline(always)]
    pub fn scales(self, strip: usize) -> &'a [f32] {
        bytemuck::cast_slice(&self.strip(strip)[self.strip_bytes - LINE_BYTES..])
    }

    /// One row of an embedding.
    #[inline(always)]
    pub fn read_row<I: Isa>(self, row: usize, out: &mut [f32]) {
        let (strip, lane) = (self.strip(row / LANES), row % LANES);
        match self.packing.layout {
            Layout::Bf16 => {
                let strip: &[u16] = bytemuck::cast_slice(strip);
                for (depth, out) in out.iter_mut().enumerate() {
                    *out = f32::from_bits(u32::from(strip[paired_index(lane, depth)]) << 16);
                }
                return;
            }
            Layout::F16 => {
                let strip: &[u16] = bytemuck::cast_slice(strip);
                for (start, out) in (0..).step_by(LANES).zip(out.chunks_mut(LANES)) {
                    I::V::from_f16(std::array::from_fn(|at| strip[f16_index(lane, start + at)])).store(out);
                }
                return;
            }
            Layout::Lossless => {
                return lossless::read_row::<I::Weights>(strip, (self.packing.runs, self.escapes), lane, out);
            }
            Layout::Int16 => unreachable!("a tower embeds no token"),
            Layout::Fp8(layout) => layout.read_row::<I::Fp8>(strip, lane, out),
            Layout::Groups(layout) => groups::read_row::<<I::Bytes as Dot>::Isa>(&layout, strip, lane, out),
            Layout::Int8 => {
                for (start, out) in (0..).step_by(int8::BLOCK).zip(out.chunks_mut(int8::BLOCK)) {
                    let mut block = [0.0; int8::BLOCK];
                    for (depth, value) in (start..).zip(&mut block) {
                        *value = f32::from(strip[int8::index(lane, depth)].wrapping_sub(int8::byte_bias::<I>()) as i8);
                    }
                    int8::mix::<I::V>(&mut block);
                    out.copy_from_slice(&block[..out.len()]);
                }
            }
        }
        let scale = self.scales(row / LANES)[lane];
        out.iter_mut().for_each(|value| *value *= scale);
    }
}
