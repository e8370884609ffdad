//! Small numbers by row and column, wherever in a tensor a format puts their bits.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use plimsoll_hub::{Error, Weights};

/// About what the codes of a band of rows take in a file. Its height is a multiple of the least.
pub(crate) const BAND_BYTES: usize = 1 << 20;
pub(crate) const LEAST_BAND_ROWS: usize = 32;
/// The most that the kept bands take, together.
pub(crate) const KEPT_BYTES: usize = 32 << 20;
const KEPT_BANDS: usize = 1024;
/// Where in a word AWQ puts each of eight neighbours.
const AWQ_PLACES: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

/// A transposed tensor has a few bytes of each row in each of its lines. So it is read in bands of many rows, and the
/// latest bands are kept for the rows that follow.
pub(crate) struct Files {
    pub weights: Weights,
    bands: Mutex<Bands>,
}

/// By tensor and first row.
type BandName = (String, usize);

#[derive(Default)]
struct Bands {
    kept: HashMap<BandName, Arc<ByteRectangle>>,
    oldest_first: VecDeque<BandName>,
    bytes: usize,
}

/// A rectangle of a tensor's bytes.
struct ByteRectangle {
    first_line: usize,
    span: Range<usize>,
    bytes: Vec<u8>,
}

pub(crate) struct BitGrid {
    pub tensor: String,
    pub bits: usize,
    /// The tensor, as lines of bytes.
    pub lines: usize,
    pub line_bytes: usize,
    pub order: PackingOrder,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PackingOrder {
    /// A line for each row.
    Rows,
    /// A word has the numbers of neighbouring rows, and a line has a word for each column.
    RowWords,
    /// The transposes of those two.
    Columns,
    ColumnWords,
    /// A line for each column, shuffled within its words.
    Awq,
    /// For each expert in turn, a line for each column. The numbers are whole bytes.
    ExpertColumns,
}

pub(crate) fn band_rows(row_bits: usize) -> usize {
    (BAND_BYTES * 8 / row_bits + 1).next_multiple_of(LEAST_BAND_ROWS)
}

impl BitGrid {
    /// Fills `out` with a number for each of `rows` and `columns`, which never fall and are not empty. The rows lie in
    /// `band`. `decode` takes the bytes from a number's first on, and the bit at which it starts.
    pub fn read<T>(
        &self,
        files: &Files,
        band: Range<usize>,
        [rows, columns]: [&[usize]; 2],
        out: &mut [T],
        decode: impl Fn(&[u8], usize) -> T,
    ) -> Result<(), Error> {
        if self.order == PackingOrder::ExpertColumns {
            return self.read_experts(files, [rows, columns], out, decode);
        }
        let window = if self.is_transposed() {
            files.band((self.tensor.clone(), band.start), || self.window(files, 0..self.lines, band.clone()))?
        } else {
            let lines = self.line(rows[0]).0..self.line(rows[rows.len() - 1]).0 + 1;
            Arc::new(self.window(files, lines, columns[0]..columns[columns.len() - 1] + 1)?)
        };
        // A number's bit in the window is a term for its row plus one for its column.
        let down = |index| {
            let (line, bit) = self.line(index);
            (line - window.first_line) * window.span.len() * 8 + bit
        };
        let along = |index| self.bit(index) - window.span.start * 8;
        let term = |index, is_line| if is_line { down(index) } else { along(index) };
        let terms: Vec<usize> = columns.iter().map(|&column| term(column, self.is_transposed())).collect();
        for (&row, out) in rows.iter().zip(out.chunks_exact_mut(terms.len())) {
            let first = term(row, !self.is_transposed());
            for (out, term) in out.iter_mut().zip(&terms) {
                *out = decode(&window.bytes[(first + term) / 8..], (first + term) % 8);
            }
        }
        Ok(())
    }

    /// It has bands of its own, each within one expert.
    fn read_experts<T>(
        &self,
        files: &Files,
        [rows, columns]: [&[usize]; 2],
        out: &mut [T],
        decode: impl Fn(&[u8], usize) -> T,
    ) -> Result<(), Error> {
        let (expert_rows, height) = (self.line_bytes * 8 / self.bits, band_rows(self.lines * self.bits));
        let (band_of, mut out) = (|row: usize| row - row % expert_rows % height, out.chunks_exact_mut(columns.len()));
        for rows in rows.chunk_by(|&a, &b| band_of(a) == band_of(b)) {
            let band = band_of(rows[0]);
            let (line, first) = (band / expert_rows * self.lines, band % expert_rows);
            let read = || self.window(files, line..line + self.lines, first..expert_rows.min(first + height));
            let window = files.band((self.tensor.clone(), band), read)?;
            for (&row, out) in rows.iter().zip(&mut out) {
                let along = self.bit(row % expert_rows) / 8 - window.span.start;
                for (out, column) in out.iter_mut().zip(columns) {
                    *out = decode(&window.bytes[column * window.span.len() + along..], 0);
                }
            }
        }
        Ok(())
    }

    fn is_transposed(&self) -> bool {
        !matches!(self.order, PackingOrder::Rows | PackingOrder::RowWords)
    }

    /// For an index that runs across lines: its line, and its bit in a word.
    fn line(&self, index: usize) -> (usize, usize) {
        match self.order {
            PackingOrder::RowWords | PackingOrder::ColumnWords => (index * self.bits / 32, index * self.bits % 32),
            _ => (index, 0),
        }
    }

    /// For an index that runs along a line.
    fn bit(&self, index: usize) -> usize {
        match self.order {
            PackingOrder::RowWords | PackingOrder::ColumnWords => index * 32,
            PackingOrder::Awq => index / 8 * 32 + AWQ_PLACES[index % 8] * 4,
            PackingOrder::Rows | PackingOrder::Columns | PackingOrder::ExpertColumns => index * self.bits,
        }
    }

    /// The whole words that hold these indices of each line.
    fn window(&self, files: &Files, lines: Range<usize>, along: Range<usize>) -> Result<ByteRectangle, Error> {
        let span = self.bit(along.start) / 32 * 4..self.line_bytes.min(self.bit(along.end - 1) / 32 * 4 + 4);
        let mut bytes = vec![0; lines.len() * span.len()];
        files.weights.read_bytes(&self.tensor, self.line_bytes, lines.clone(), span.clone(), &mut bytes)?;
        Ok(ByteRectangle { first_line: lines.start, span, bytes })
    }
}

impl Files {
    pub fn new(weights: Weights) -> Self {
        Self { weights, bands: Mutex::default() }
    }

    fn band(
        &self,
        name: BandName,
        read: impl FnOnce() -> Result<ByteRectangle, Error>,
    ) -> Result<Arc<ByteRectangle>, Error> {
        let lock = || self.bands.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(window) = lock().kept.get(&name) {
            return Ok(window.clone());
        }
        let (window, mut bands) = (Arc::new(read()?), lock());
        // Another thread may have read it meanwhile.
        if bands.kept.insert(name.clone(), window.clone()).is_none() {
            bands.bytes += window.bytes.len();
            bands.oldest_first.push_back(name);
        }
        while (bands.bytes > KEPT_BYTES || bands.kept.len() > KEPT_BANDS)
            && let Some(oldest) = bands.oldest_first.pop_front()
        {
            bands.bytes -= bands.kept.remove(&oldest).map_or(0, |window| window.bytes.len());
        }
        Ok(window)
    }
}
