//! A packed row on the card: its codes, a scale for each group, any zeros, and in its last word an F32 factor.
//!
//! Scales are fractions of that factor, in BF16. FP4's have five bits of exponent and three of fraction, which hold
//! those of NVFP4 and of MXFP4 in the byte that they are published in.

use std::ops::Range;

use bytemuck::NoUninit;
use half::bf16;
use plimsoll_graph::{Code, Packed, PackedValues, Part, ReadWeights, Values, Weight, WeightType};

/// What `--quantization int4` makes.
const INT4: Packed = Packed { code: Code::Uint4, group: Some(64), zeros: true };
/// What a lane loads at once.
const PIECE_BYTES: usize = 16;
/// Rows pass through the heap, this many values at a time.
const READ_VALUES: usize = 1 << 18;
pub(crate) const HEAP_BYTES: u64 = 4 * READ_VALUES as u64;

#[derive(Clone, Copy, Debug)]
pub(crate) struct PackedRow {
    pub format: Packed,
    /// In codes, padding included.
    pub stride: usize,
}

/// `Lines` in `kernels/weights.cuh`.
#[derive(Clone, Copy, Default, NoUninit)]
#[repr(C)]
pub(crate) struct Lines {
    pub depth: u32,
    pub bytes: u32,
    pub groups: u32,
    pub zeros: u32,
    pub per_group: u32,
}

/// One row as it was read, with a byte for each code.
struct CodeRow<'a> {
    codes: &'a [u8],
    scales: &'a [f32],
    zeros: &'a [u8],
}

impl PackedRow {
    pub fn of(weight: &Weight) -> Option<Self> {
        let format = match weight.stored {
            WeightType::Packed(format) => format,
            WeightType::Int4 => INT4,
            WeightType::Bf16 | WeightType::F16 | WeightType::Int8 => return None,
        };
        Some(Self { format, stride: weight.columns.padded.next_multiple_of(PIECE_BYTES * 8 / format.code.bits()) })
    }

    pub fn bytes(self) -> usize {
        let group_bytes = self.scale_bytes() + usize::from(self.format.zeros);
        (self.code_bytes() + self.groups() * group_bytes + size_of::<u32>()).next_multiple_of(PIECE_BYTES)
    }

    pub fn for_kernels(self) -> Lines {
        Lines {
            depth: self.stride as u32,
            bytes: self.bytes() as u32,
            groups: self.groups() as u32,
            zeros: self.format.zeros.into(),
            per_group: self.format.group.map_or(0, |group| (1u32 << 31).div_ceil((group / Packed::GRANULE) as u32)),
        }
    }

    /// Fills `out` with the lines of some of a part's rows.
    pub fn read<E>(
        self,
        (weight, part): (&Weight, &Part),
        (expert, rows): (usize, Range<usize>),
        out: &mut [u8],
        read: &ReadWeights<E>,
    ) -> Result<(), E> {
        let (width, quantises) = (weight.columns.len, weight.stored == WeightType::Int4);
        let (group, groups) = (self.format.group.unwrap_or(width), self.format.groups(width));
        // Only neighbours in the checkpoint can be read together.
        let height = if part.row_step == 1 || quantises { (READ_VALUES / width).clamp(1, rows.len()) } else { 1 };
        let zeros_each = if self.format.zeros { groups } else { 0 };
        let (mut codes, mut plain) = (vec![0; height * width], vec![0; if quantises { height * width } else { 0 }]);
        let (mut scales, mut zeros) = (vec![0.0; height * groups], vec![0; height * zeros_each]);
        for (first, out) in rows.step_by(height).zip(out.chunks_mut(height * self.bytes())) {
            let count = out.len() / self.bytes();
            let place = (first..first + count, weight.columns.start..weight.columns.start + width);
            let (codes, scales) = (&mut codes[..count * width], &mut scales[..count * groups]);
            let zeros = &mut zeros[..count * zeros_each];
            let values = PackedValues { codes, group, scales, zeros };
            if quantises {
                part.read(expert, place, Values::Bf16(&mut plain[..count * width]), read)?;
                quantise(&plain[..count * width], width, values);
            } else {
                part.read(expert, place, Values::Packed(values), read)?;
            }
            for (row, out) in out.chunks_exact_mut(self.bytes()).enumerate() {
                let of = |each: usize| row * each..(row + 1) * each;
                self.write(
                    CodeRow { codes: &codes[of(width)], scales: &scales[of(groups)], zeros: &zeros[of(zeros_each)] },
                    out,
                );
            }
        }
        Ok(())
    }

    fn write(self, row: CodeRow, line: &mut [u8]) {
        let (code, groups) = (self.format.code, self.groups());
        line.fill(0);
        let (codes, rest) = line.split_at_mut(self.code_bytes());
        let (scales, rest) = rest.split_at_mut(groups * self.scale_bytes());
        let zero = |group: usize| row.zeros.get(group).copied().unwrap_or(code.middle());
        // Padding has the code that comes to nothing.
        let padding = |column| zero(self.format.group.map_or(0, |group| column / group));
        let code_at = |column| row.codes.get(column).copied().unwrap_or_else(|| padding(column));
        // Each word holds what one lane gives to `mma`: from every eight columns, the same two.
        for (index, word) in codes.as_chunks_mut::<{ size_of::<u32>() }>().0.iter_mut().enumerate() {
            let pairs = 16 / code.bits();
            let pair = |pair: usize| {
                let column = (index / 4 * pairs + pair) * 8 + index % 4 * 2;
                let [first, second] = [code_at(column), code_at(column + 1)].map(u32::from);
                if code.bits() == 4 {
                    (first | second << 16) << (4 * pair)
                } else {
                    (first | second << 8) << (16 * pair)
                }
            };
            *word = (0..pairs).map(pair).sum::<u32>().to_le_bytes();
        }
        let largest = row.scales.iter().fold(0f32, |largest, scale| largest.max(scale.abs()));
        let factor = if code == Code::Fp4 { small_unit(row.scales, largest) } else { largest };
        for (scale, out) in row.scales.iter().zip(scales.chunks_exact_mut(self.scale_bytes())) {
            let share = if factor > 0.0 { scale / factor } else { 0.0 };
            match code {
                Code::Fp4 => out[0] = small_scale(share),
                Code::Fp8 => out.copy_from_slice(&bf16::from_f32(share * 2f32.powi(120)).to_le_bytes()),
                Code::Uint4 | Code::Uint8 => out.copy_from_slice(&bf16::from_f32(share).to_le_bytes()),
            }
        }
        if self.format.zeros {
            rest[..groups].iter_mut().enumerate().for_each(|(group, out)| *out = zero(group));
        }
        *rest.last_chunk_mut().expect("a line ends with its factor") = factor.to_le_bytes();
    }

    fn groups(self) -> usize {
        self.format.groups(self.stride)
    }

    fn code_bytes(self) -> usize {
        self.stride * self.format.code.bits() / 8
    }

    fn scale_bytes(self) -> usize {
        if self.format.code == Code::Fp4 { 1 } else { 2 }
    }
}

/// For a number below two. What is under 2^-31 counts as that.
fn small_scale(share: f32) -> u8 {
    ((share.to_bits() + (1 << 19)) >> 20).saturating_sub((127 - 31) << 3).min(255) as u8
}

/// The largest scale has one of eight fractions, and with the right one all the others come out even.
fn small_unit(scales: &[f32], largest: f32) -> f32 {
    let miss = |unit: f32| {
        let misses = scales.iter().map(|scale| ((scale / unit).to_bits() << 12) as i32);
        misses.map(|miss| u64::from(miss.unsigned_abs())).sum::<u64>()
    };
    (8..16).map(|eighths| largest / (eighths as f32 / 8.0)).min_by_key(|&unit| miss(unit)).unwrap_or(largest)
}

/// Each group's sixteen codes span its values and zero.
fn quantise(rows: &[u16], width: usize, out: PackedValues) {
    let groups = rows.chunks_exact(width).flat_map(|row| row.chunks(out.group));
    let codes = out.codes.chunks_exact_mut(width).flat_map(|row| row.chunks_mut(out.group));
    for ((group, codes), (scale, zero)) in groups.zip(codes).zip(out.scales.iter_mut().zip(out.zeros)) {
        let values = || group.iter().map(|&bits| bf16::from_bits(bits).to_f32());
        let (least, most) = values().fold((0f32, 0f32), |(least, most), value| (least.min(value), most.max(value)));
        *scale = ((most - least) / 15.0).max(1e-30);
        *zero = (0.5 - least / *scale) as u8;
        let (per_unit, offset) = (scale.recip(), f32::from(*zero) + 0.5);
        codes.iter_mut().zip(values()).for_each(|(code, value)| *code = ((value * per_unit + offset) as u8).min(15));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quantised_value_is_within_half_a_step() {
        let mut rng = fastrand::Rng::with_seed(1);
        let values: Vec<bf16> = (0..200).map(|at| bf16::from_f32(rng.f32() - at as f32 / 150.0)).collect();
        let (mut codes, mut scales, mut zeros) = ([0; 200], [0.0; 4], [0; 4]);
        let out = PackedValues { codes: &mut codes, group: 64, scales: &mut scales, zeros: &mut zeros };
        quantise(&Vec::from_iter(values.iter().map(|value| value.to_bits())), 100, out);
        for (at, value) in values.iter().enumerate() {
            let group = at / 100 * 2 + at % 100 / 64;
            let kept = (f32::from(codes[at]) - f32::from(zeros[group])) * scales[group];
            assert!(scales[group] < 0.1 && (kept - value.to_f32()).abs() < 0.501 * scales[group], "{value}: {kept}");
        }
    }

    #[test]
    fn the_scales_of_nvfp4_and_mxfp4_keep_their_values_in_a_byte() {
        let nvfp4 = |last: u8| (1..=last).map(|code| Code::Fp8.number(code) * 3.7e-4).collect::<Vec<_>>();
        for scales in (100..127).map(nvfp4).chain([(-40..-9).map(|power| 2f32.powi(power)).collect()]) {
            let unit = small_unit(&scales, scales[scales.len() - 1]);
            for scale in scales {
                let kept = f32::from_bits((u32::from(small_scale(scale / unit)) + ((127 - 31) << 3)) << 20) * unit;
                assert!((kept / scale - 1.0).abs() < 1e-6, "{scale} became {kept}");
            }
        }
    }
}
