//! Rectangles of one quantised matrix, as codes or as plain values.

use std::ops::Range;

use half::{bf16, f16};
use plimsoll_families::Scheme;
use plimsoll_graph::{Code, Packed, PackedValues, Values};
use plimsoll_hub::Error;

use crate::grid::{BAND_BYTES, BitGrid, Files, KEPT_BYTES, LEAST_BAND_ROWS, band_rows};

/// The most that this many threads hold while they read quantised matrices. Each may have a band that is not kept, which
/// rounding can double, and lists of its columns.
pub fn reading_bytes(threads: usize) -> u64 {
    (KEPT_BYTES + threads * 3 * BAND_BYTES) as u64
}

pub(crate) struct QuantisedMatrix {
    pub scheme: Scheme,
    /// Of one expert, and of all that share its tensors.
    pub rows: usize,
    pub all_rows: usize,
    pub columns: usize,
    pub codes: IntegerGrid,
    pub scales: FloatGrid,
    pub zeros: Option<IntegerGrid>,
    /// One for each expert, and whether the scales are divided by it.
    pub global: Option<(FloatGrid, bool)>,
    /// Tensors that were checked and need no reading.
    pub others: Vec<String>,
}

pub(crate) struct IntegerGrid {
    pub grid: BitGrid,
    /// What a stored number is short of its code.
    pub offset: u8,
}

pub(crate) struct FloatGrid {
    pub grid: BitGrid,
    pub kind: Float,
}

#[derive(Clone, Copy)]
pub(crate) enum Float {
    F32,
    F16,
    Bf16,
    E4m3,
    /// A power of two.
    E8m0,
}

impl QuantisedMatrix {
    pub fn tensors(&self) -> impl Iterator<Item = &str> {
        let optional = [self.zeros.as_ref().map(|zeros| &zeros.grid), self.global.as_ref().map(|(it, _)| &it.grid)];
        let grids = [&self.codes.grid, &self.scales.grid].into_iter().chain(optional.into_iter().flatten());
        grids.map(|grid| &grid.tensor).chain(&self.others).map(String::as_str)
    }

    pub fn read(&self, files: &Files, rows: Range<usize>, columns: Range<usize>, out: Values) -> Result<(), Error> {
        assert!(rows.end <= self.all_rows && columns.end <= self.columns, "a read leaves {}", self.codes.grid.tensor);
        match out {
            _ if rows.is_empty() || columns.is_empty() => Ok(()),
            Values::Packed(out) => self.read_packed(files, rows, columns, out),
            Values::Bf16(out) => self.widen(files, rows, columns, out, |value| bf16::from_f32(value).to_bits()),
            Values::F16(out) => self.widen(files, rows, columns, out, |value| f16::from_f32(value).to_bits()),
            Values::F32(out) => self.widen(files, rows, columns, out, |value| value),
        }
    }

    fn read_packed(
        &self,
        files: &Files,
        rows: Range<usize>,
        columns: Range<usize>,
        out: &mut PackedValues,
    ) -> Result<(), Error> {
        let height = band_rows(self.columns * self.scheme.bits);
        let group_of = |column| self.scheme.group.map_or(0, |group| column / group);
        let groups: Vec<usize> =
            columns.clone().step_by(out.format.group.unwrap_or(columns.len())).map(group_of).collect();
        let (columns, mask) = (Vec::from_iter(columns), u8::MAX >> (8 - self.scheme.bits));
        for start in (rows.start / height * height..rows.end).step_by(height) {
            let band = start..self.all_rows.min(start + height);
            let here = Vec::from_iter(rows.start.max(band.start)..rows.end.min(band.end));
            let place = |width: usize| (here[0] - rows.start) * width..(here[0] - rows.start + here.len()) * width;
            let blocks: Vec<usize> = here.iter().map(|&row| self.block_of(row)).collect();
            let codes = &mut out.codes[place(columns.len())];
            self.codes.read(files, band.clone(), [&here, &columns], mask, codes)?;
            if let Some(zeros) = self.zeros.as_ref().filter(|_| !out.zeros.is_empty()) {
                zeros.read(files, band.clone(), [&blocks, &groups], mask, &mut out.zeros[place(groups.len())])?;
            }
            let scales = &mut out.scales[place(groups.len())];
            self.scales.read(files, band.clone(), [&blocks, &groups], scales)?;
            if let Some((global, divides)) = &self.global {
                let experts: Vec<usize> = here.iter().map(|row| row / self.rows).collect();
                let mut factors = vec![0.0; here.len()];
                global.read(files, band, [&experts, &[0]], &mut factors)?;
                for (scales, factor) in scales.chunks_exact_mut(groups.len()).zip(factors) {
                    scales
                        .iter_mut()
                        .for_each(|scale| *scale = if *divides { *scale / factor } else { *scale * factor });
                }
            }
            self.check(scales, codes)?;
        }
        Ok(())
    }

    /// The row of scales for a row of codes.
    fn block_of(&self, row: usize) -> usize {
        let height = self.scheme.rows.unwrap_or(self.rows);
        row / self.rows * self.rows.div_ceil(height) + row % self.rows / height
    }

    fn check(&self, scales: &[f32], codes: &[u8]) -> Result<(), Error> {
        let code = self.scheme.packed().code;
        let refuse = |grid: &BitGrid, what: String| {
            Err(Error::BadInput(format!(
                "tensor {:?} holds {what}, so the model's answers would be nonsense; download the model again, or \
                 use another checkpoint of it",
                grid.tensor
            )))
        };
        match scales.iter().find(|&&scale| !scale.is_finite() || (code == Code::Fp4 && scale < 0.0)) {
            Some(scale) => refuse(&self.scales.grid, format!("a scale that comes to {scale}")),
            None if code == Code::Fp8 && codes.iter().fold(false, |found, code| found | (code % 128 == 127)) => {
                refuse(&self.codes.grid, "NaN".into())
            }
            None => Ok(()),
        }
    }

    fn widen<T>(
        &self,
        files: &Files,
        rows: Range<usize>,
        columns: Range<usize>,
        out: &mut [T],
        convert: impl Fn(f32) -> T,
    ) -> Result<(), Error> {
        let format = Packed { group: Some(Packed::GRANULE), ..self.scheme.packed() };
        let wider = columns.start / Packed::GRANULE * Packed::GRANULE..columns.end;
        let mut packed = PackedValues::new(format, 0, 0);
        for (first, out) in rows.step_by(LEAST_BAND_ROWS).zip(out.chunks_mut(LEAST_BAND_ROWS * columns.len())) {
            let height = out.len() / columns.len();
            packed.resize(height, wider.len());
            self.read_packed(files, first..first + height, wider.clone(), &mut packed)?;
            let values = packed.values().zip(wider.clone().cycle()).filter(|(_, column)| *column >= columns.start);
            out.iter_mut().zip(values).for_each(|(out, (value, _))| *out = convert(value));
        }
        Ok(())
    }
}

impl IntegerGrid {
    fn read(
        &self,
        files: &Files,
        band: Range<usize>,
        at: [&[usize]; 2],
        mask: u8,
        out: &mut [u8],
    ) -> Result<(), Error> {
        self.grid.read(files, band, at, out, |bytes, bit| (bytes[0] >> bit).wrapping_add(self.offset) & mask)
    }
}

impl FloatGrid {
    fn read(&self, files: &Files, band: Range<usize>, at: [&[usize]; 2], out: &mut [f32]) -> Result<(), Error> {
        self.grid.read(files, band, at, out, |bytes, _| match self.kind {
            Float::F32 => f32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]),
            Float::F16 => f16::from_le_bytes([bytes[0], bytes[1]]).to_f32(),
            Float::Bf16 => bf16::from_le_bytes([bytes[0], bytes[1]]).to_f32(),
            Float::E4m3 if bytes[0] % 128 == 127 => f32::NAN,
            Float::E4m3 => Code::Fp8.number(bytes[0]),
            Float::E8m0 if bytes[0] == 0 => f32::MIN_POSITIVE / 2.0,
            Float::E8m0 => f32::from_bits(u32::from(bytes[0]) << 23),
        })
    }
}
