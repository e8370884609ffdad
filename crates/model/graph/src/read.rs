//! Reads a part's values, however its tensor has them.

use std::ops::Range;

use crate::{Part, ReadWeights, Values};

/// A transposed tensor passes through a buffer on the stack, of this many of its rows by this many of its columns.
const TILE: [usize; 2] = [16, 256];

type Read<'a, T, E> = dyn Fn(Range<usize>, Range<usize>, &mut [T]) -> Result<(), E> + 'a;

impl Part {
    /// Fills `out` with some of this rank's rows of one expert. `columns` count from the whole matrix's first.
    pub fn read<E>(
        &self,
        expert: usize,
        (rows, columns): (Range<usize>, Range<usize>),
        out: Values,
        read: &ReadWeights<E>,
    ) -> Result<(), E> {
        let name = self.tensor_of(expert);
        match out {
            Values::Bf16(out) => {
                self.gather(expert, rows, columns, out, &|r, c, out| read(&name, r, c, Values::Bf16(out)))
            }
            Values::F16(out) => {
                self.gather(expert, rows, columns, out, &|r, c, out| read(&name, r, c, Values::F16(out)))
            }
            Values::Packed(out) if self.is_quantised_on_load => {
                let mut plain = vec![0.0; out.codes.len()];
                self.read(expert, (rows, columns), Values::F32(&mut plain), read)?;
                plain.chunks(out.columns).enumerate().for_each(|(row, values)| out.quantise_row(row, values));
                Ok(())
            }
            Values::Packed(_) => {
                assert!(
                    !self.transposed && (self.has_rows_in_order() || rows.len() == 1),
                    "packed rows are neighbours"
                );
                let first = self.row_of(expert, rows.start);
                read(&name, first..first + rows.len(), columns, out)
            }
            Values::F32(out) => {
                self.gather(expert, rows, columns, out, &|r, c, out| read(&name, r, c, Values::F32(out)))
            }
        }
    }

    fn gather<T: Copy + Default, E>(
        &self,
        expert: usize,
        rows: Range<usize>,
        columns: Range<usize>,
        out: &mut [T],
        read: &Read<T, E>,
    ) -> Result<(), E> {
        if out.is_empty() {
            return Ok(());
        } else if self.transposed {
            return self.transpose(expert, rows, columns, out, read);
        } else if self.shape.len() > 3 {
            return self.flatten(rows, columns, out, read);
        }
        // Rows that are not neighbours in the checkpoint are read one at a time.
        let height = if self.has_rows_in_order() { rows.len() } else { 1 };
        rows.step_by(height).zip(out.chunks_mut(height * columns.len())).try_for_each(|(row, out)| {
            let first = self.row_of(expert, row);
            match self.shape.len() {
                1 => read(0..1, first..first + height, out),
                _ => read(first..first + height, columns.clone(), out),
            }
        })
    }

    /// A checkpoint is read by lines of its last dimension, and a row of a kernel is several of those.
    fn flatten<T, E>(
        &self,
        rows: Range<usize>,
        columns: Range<usize>,
        mut out: &mut [T],
        read: &Read<T, E>,
    ) -> Result<(), E> {
        let (line, width) = (self.shape[self.shape.len() - 1], self.shape[1..].iter().product::<usize>());
        for start in rows.map(|row| self.row_of(0, row) * width) {
            let (mut at, end) = (start + columns.start, start + columns.end);
            while at < end {
                let (first, skipped) = (at / line, at % line);
                let len = (line - skipped).min(end - at);
                let lines = if len == line { (end - at) / line } else { 1 };
                let piece = out.split_off_mut(..lines * len).expect("there is room for the slice");
                read(first..first + lines, skipped..skipped + len, piece)?;
                at += lines * len;
            }
        }
        Ok(())
    }

    fn transpose<T: Copy + Default, E>(
        &self,
        expert: usize,
        rows: Range<usize>,
        columns: Range<usize>,
        out: &mut [T],
        read: &Read<T, E>,
    ) -> Result<(), E> {
        let (mut buffer, start) = ([T::default(); TILE[0] * TILE[1]], self.start_of(expert));
        let (height, column_of) = (TILE[1].div_ceil(self.row_step), |row| self.row_of(expert, row) - start);
        for (first, out) in rows.step_by(height).zip(out.chunks_mut(height * columns.len())) {
            let stretch = column_of(first)..column_of(first + out.len() / columns.len() - 1) + 1;
            for left in columns.clone().step_by(TILE[0]) {
                let count = TILE[0].min(columns.end - left);
                let tile = &mut buffer[..count * stretch.len()];
                read(start + left..start + left + count, stretch.clone(), tile)?;
                for (row, out) in (first..).zip(out.chunks_mut(columns.len())) {
                    let values = tile[column_of(row) - stretch.start..].iter().step_by(stretch.len());
                    out[left - columns.start..].iter_mut().zip(values).for_each(|(out, &value)| *out = value);
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Span;

    #[test]
    fn a_kernel_is_read_as_a_matrix_from_any_column() {
        let part = Part::new("w".into(), vec![4, 3, 2, 5], Span::replicated(4));
        let read = |_: &str, rows: Range<usize>, columns: Range<usize>, out: Values| {
            let Values::F32(out) = out else { return Err(()) };
            out.copy_from_slice(&Vec::from_iter(rows.flat_map(|r| columns.clone().map(move |c| (r * 5 + c) as f32))));
            Ok(())
        };
        for columns in [0..30, 3..22, 6..8] {
            let mut out = vec![0.0; 2 * columns.len()];
            part.read(0, (1..3, columns.clone()), Values::F32(&mut out), &read).unwrap();
            assert_eq!(
                out,
                Vec::from_iter((1..3).flat_map(|row| columns.clone().map(move |at| (row * 30 + at) as f32)))
            );
        }
    }

    #[test]
    fn a_transposed_part_has_its_rows_in_the_columns_of_its_expert() {
        let rows = Span { start: 5, ..Span::even(290) };
        let part =
            Part { first_row: 1, row_step: 2, transposed: true, ..Part::new("w".into(), vec![3, 40, 600], rows) };
        let read = |_: &str, rows: Range<usize>, columns: Range<usize>, out: Values| {
            let Values::F32(out) = out else { return Err(()) };
            out.copy_from_slice(&Vec::from_iter(rows.flat_map(|r| columns.clone().map(move |c| (r * 600 + c) as f32))));
            Ok(())
        };
        let mut out = vec![0.0; 280 * 35];
        part.read(2, (10..290, 3..38), Values::F32(&mut out), &read).unwrap();
        let expected = (10..290).flat_map(|row| (3..38).map(move |at| ((80 + at) * 600 + 1 + 2 * (5 + row)) as f32));
        assert_eq!(out, Vec::from_iter(expected));
    }
}
