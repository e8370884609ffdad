//! Slices of tensors, read straight from their files. Nothing is mapped, since mapped pages count as resident.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{File, Metadata};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::SystemTime;

use bytemuck::{Pod, cast_slice_mut};
use half::{bf16, f16};
use plimsoll_gguf::{Gguf, Rearrangement, Transposition};

use crate::Error;
use crate::header::{self, HeaderEntry, SafetensorsHeader};

/// Values that change their type pass through the stack, this many at a time.
const CONVERTED_VALUES: usize = 8192;

/// The tensors of a checkpoint, with every header validated. Any number of threads may read at once.
///
/// A GGUF file's tensors keep their names, and read as the original had them, with its order of rows and columns.
#[derive(Debug)]
pub struct Weights {
    shards: Vec<Shard>,
    tensors: BTreeMap<String, ShardEntry>,
}

/// The types that `Weights` can read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dtype {
    Bf16,
    F16,
    F32,
}

#[derive(Debug)]
struct Shard {
    file: File,
    path: PathBuf,
    data_start: u64,
    /// When it was opened.
    version: (u64, SystemTime),
}

#[derive(Debug)]
struct ShardEntry {
    shard: usize,
    entry: HeaderEntry,
    rearranged: Rearrangement,
}

impl Weights {
    /// In alphabetical order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    /// Closes the files that have no wanted tensor.
    pub fn keeping(mut self, is_wanted: impl Fn(&str) -> bool) -> Self {
        self.tensors.retain(|name, _| is_wanted(name));
        let used = BTreeSet::from_iter(self.tensors.values().map(|tensor| tensor.shard));
        self.tensors.values_mut().for_each(|tensor| tensor.shard = used.range(..tensor.shard).count());
        let shards = self.shards.into_iter().enumerate().filter(|(index, _)| used.contains(index));
        Self { shards: shards.map(|(_, shard)| shard).collect(), ..self }
    }

    /// For reading the weights again later. A file that another has replaced would still read as it was, to the surprise
    /// of whoever replaced it.
    pub fn check_unchanged(&self) -> Result<(), Error> {
        for Shard { path, version, .. } in &self.shards {
            if !path.exists() {
                return Err(Error::BadInput(format!("{} is gone; put it back", path.display())));
            } else if path.metadata().and_then(Shard::version).map_err(Error::reading(path))? != *version {
                let cure = "restart the server to serve the new weights";
                return Err(Error::BadInput(format!("{} has changed since it was opened; {cure}", path.display())));
            }
        }
        Ok(())
    }

    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        Some(&self.tensors.get(name)?.entry.shape)
    }

    /// `None` if the tensor is missing, or of a type that cannot be read.
    pub fn dtype(&self, name: &str) -> Option<Dtype> {
        self.readable(name).ok().map(|(_, dtype)| dtype)
    }

    /// Proves that the tensor exists, can be read, and has the shape that the model's config implies.
    pub fn check(&self, name: &str, shape: &[usize]) -> Result<(), Error> {
        let (tensor, _) = self.readable(name)?;
        if tensor.entry.shape != shape {
            return Err(self.misshapen(name, tensor, format!("{shape:?}")));
        }
        Ok(())
    }

    /// As safetensors spells it.
    pub fn type_name(&self, name: &str) -> Option<&str> {
        Some(&self.tensors.get(name)?.entry.dtype)
    }

    /// The check for a tensor that is read as bytes, whose dimensions of one do not count. Gives an element's bytes.
    pub fn check_stored(&self, name: &str, types: &[&str], shape: &[usize]) -> Result<usize, Error> {
        let tensor = self.typed(name, types)?;
        let real = |size: &&usize| **size != 1;
        if tensor.entry.shape.iter().filter(real).ne(shape.iter().filter(real)) {
            return Err(self.misshapen(name, tensor, format!("{shape:?}")));
        }
        Ok(tensor.entry.element_bits / 8)
    }

    /// Fills `out` with the same bytes of each of some lines, from a checked tensor viewed as lines of `line_bytes`.
    pub fn read_bytes(
        &self,
        name: &str,
        line_bytes: usize,
        lines: Range<usize>,
        bytes: Range<usize>,
        out: &mut [u8],
    ) -> Result<(), Error> {
        let tensor = self.find(name)?;
        let (shard, [start, end]) = (&self.shards[tensor.shard], tensor.entry.data_offsets);
        assert!(out.len() == lines.len() * bytes.len() && bytes.end <= line_bytes);
        assert!((lines.end * line_bytes) as u64 <= end - start, "a read leaves {name}");
        // Only the caller knows where in a block a column is.
        let element_bytes = tensor.entry.element_bits / 8;
        let order = [tensor.rearranged.rows, tensor.rearranged.columns.filter(|_| element_bytes > 0)];
        let unit = if order[1].is_some() { element_bytes } else { 1 };
        let slice = [lines, bytes.start / unit..bytes.end / unit];
        let fill = |first: usize, run: Range<usize>| {
            let out = &mut out[run.start * unit..run.end * unit];
            shard.file.read_exact_at(out, shard.data_start + start + (first * unit) as u64)
        };
        each_run(slice, line_bytes / unit, order, fill).map_err(|cause| shard.fault(cause))
    }

    /// How a tensor of blocks has its columns, which [`Weights::read_bytes`] leaves as they are.
    pub fn column_order(&self, name: &str) -> Option<Transposition> {
        self.tensors.get(name)?.rearranged.columns
    }

    /// Whether its bytes are its values.
    pub fn is_as_stored(&self, name: &str) -> bool {
        self.tensors.get(name).is_some_and(|tensor| tensor.rearranged.values.is_none())
    }

    /// The refusal of a tensor whose content is wrong.
    pub fn damaged(&self, name: &str, content: &str) -> Error {
        self.find(name).map_or_else(
            |absent| absent,
            |tensor| Error::damaged(&self.shards[tensor.shard].path, format!("is corrupt: {name:?} holds {content}")),
        )
    }

    /// Fills `out`, which is `rows` × `columns`, from the tensor viewed as [all leading dimensions, last dimension].
    /// F16 and F32 are rounded to nearest even. It reads no byte outside the slice.
    pub fn read_bf16(
        &self,
        name: &str,
        rows: Range<usize>,
        columns: Range<usize>,
        out: &mut [u16],
    ) -> Result<(), Error> {
        if !self.is_as_stored(name) {
            let mut values = vec![0.0; out.len()];
            self.read_f32(name, rows, columns, &mut values)?;
            out.iter_mut().zip(values).for_each(|(out, value)| *out = bf16::from_f32(value).to_bits());
            return Ok(());
        }
        self.read(name, rows, columns, out, |file, dtype, offset, out| match dtype {
            Dtype::Bf16 => file.read_exact_at(cast_slice_mut(out), offset),
            Dtype::F16 => convert(file, offset, out, |bits| bf16::from_f32(f16::from_bits(bits).to_f32()).to_bits()),
            Dtype::F32 => convert(file, offset, out, |value| bf16::from_f32(value).to_bits()),
        })
    }

    /// The same, with nothing rounded.
    pub fn read_f32(
        &self,
        name: &str,
        rows: Range<usize>,
        columns: Range<usize>,
        out: &mut [f32],
    ) -> Result<(), Error> {
        self.read(name, rows, columns, out, |file, dtype, offset, out| match dtype {
            Dtype::Bf16 => convert(file, offset, out, |bits| bf16::from_bits(bits).to_f32()),
            Dtype::F16 => convert(file, offset, out, |bits| f16::from_bits(bits).to_f32()),
            Dtype::F32 => file.read_exact_at(cast_slice_mut(out), offset),
        })?;
        if let Some(change) = self.find(name)?.rearranged.values {
            out.iter_mut().for_each(|value| *value = change.undo(*value));
        }
        Ok(())
    }

    /// Calls `fill` for each run of the slice that is contiguous in its file, with the run's offset there.
    fn read<T>(
        &self,
        name: &str,
        rows: Range<usize>,
        columns: Range<usize>,
        out: &mut [T],
        fill: impl Fn(&File, Dtype, u64, &mut [T]) -> io::Result<()>,
    ) -> Result<(), Error> {
        assert_eq!(out.len(), rows.len() * columns.len());
        let (tensor, dtype) = self.readable(name)?;
        if out.is_empty() {
            return Ok(());
        }
        let (&width, leading) = tensor.entry.shape.split_last().unwrap_or((&1, &[]));
        if rows.end > leading.iter().product() || columns.end > width {
            return Err(self.misshapen(name, tensor, format!("at least {} rows of {}", rows.end, columns.end)));
        }
        let shard = &self.shards[tensor.shard];
        let start = shard.data_start + tensor.entry.data_offsets[0];
        let offset = |first: usize| start + first as u64 * if dtype == Dtype::F32 { 4 } else { 2 };
        let order = [tensor.rearranged.rows, tensor.rearranged.columns];
        each_run([rows, columns], width, order, |first, run| fill(&shard.file, dtype, offset(first), &mut out[run]))
            .map_err(|cause| shard.fault(cause))
    }

    pub(crate) fn open(paths: Vec<PathBuf>) -> Result<Weights, Error> {
        let mut weights = Weights { shards: Vec::new(), tensors: BTreeMap::new() };
        paths.into_iter().try_for_each(|path| weights.add(path, ""))?;
        Ok(weights)
    }

    pub(crate) fn of_file(file: File, path: PathBuf, header: SafetensorsHeader) -> Result<Weights, Error> {
        let mut weights = Weights { shards: Vec::new(), tensors: BTreeMap::new() };
        weights.add_opened(file, path, header, "").map(|()| weights)
    }

    /// A file's tensors, with `prefix` before their names.
    pub(crate) fn add(&mut self, path: PathBuf, prefix: &str) -> Result<(), Error> {
        let (header, file) = header::open(&path)?;
        self.add_opened(file, path, header, prefix)
    }

    fn add_opened(&mut self, file: File, path: PathBuf, header: SafetensorsHeader, prefix: &str) -> Result<(), Error> {
        let shard = self.shards.len();
        self.shards.push(Shard::new(file, path, header.data_start)?);
        for (mut name, entry) in header.entries {
            name.insert_str(0, prefix);
            if let Some(earlier) = self.tensors.get(&name) {
                let [first, second] = [earlier.shard, shard].map(|shard| self.shards[shard].path.display());
                return Err(Error::BadInput(format!(
                    "tensor {name:?} occurs twice, in {first} and in {second}; \
                     copy all the weights and their index from one save of the model"
                )));
            }
            self.tensors.insert(name, ShardEntry { shard, entry, rearranged: Rearrangement::default() });
        }
        Ok(())
    }

    pub(crate) fn of_gguf(paths: Vec<PathBuf>, headers: &Gguf) -> Result<Weights, Error> {
        let mut weights = Weights { shards: Vec::new(), tensors: BTreeMap::new() };
        for path in paths {
            weights.shards.push(Shard::new(File::open(&path).map_err(Error::reading(&path))?, path, 0)?);
        }
        for record in headers.tensors() {
            let entry = HeaderEntry {
                dtype: record.block.name.into(),
                element_bits: if record.block.values == 1 { 8 * record.block.bytes } else { 0 },
                shape: record.shape.clone(),
                data_offsets: [record.bytes.start, record.bytes.end],
            };
            // Making the config proved it for each tensor that is read.
            let rearranged = headers.rearrangement(record).unwrap_or_default();
            weights.tensors.insert(record.name.clone(), ShardEntry { shard: record.part, entry, rearranged });
        }
        Ok(weights)
    }

    /// `restate` takes a tensor's name and shape, and gives its new name and how its rows are stored.
    pub(crate) fn restated(
        mut self,
        restate: impl Fn(&str, &[usize]) -> (String, Option<Transposition>),
    ) -> Result<Self, Error> {
        for (name, mut tensor) in std::mem::take(&mut self.tensors) {
            let (name, rows) = restate(&name, &tensor.entry.shape);
            tensor.rearranged.rows = rows;
            if let Some(earlier) = self.tensors.insert(name.clone(), tensor) {
                return Err(Error::damaged(&self.shards[earlier.shard].path, format!("has {name:?} under two names")));
            }
        }
        Ok(self)
    }

    fn find(&self, name: &str) -> Result<&ShardEntry, Error> {
        self.tensors.get(name).ok_or_else(|| {
            Error::BadInput(format!(
                "the checkpoint has no tensor {name:?}, which its config.json implies; \
                 use a whole checkpoint with the config.json that was saved with it"
            ))
        })
    }

    fn typed(&self, name: &str, types: &[&str]) -> Result<&ShardEntry, Error> {
        let tensor = self.find(name)?;
        if types.contains(&tensor.entry.dtype.as_str()) {
            return Ok(tensor);
        }
        Err(Error::BadInput(format!(
            "tensor {name:?} in {} has type {:?}, but config.json implies {}; \
             use the config.json that was saved with these weights",
            self.shards[tensor.shard].path.display(),
            tensor.entry.dtype,
            types.join(" or ")
        )))
    }

    fn readable(&self, name: &str) -> Result<(&ShardEntry, Dtype), Error> {
        let tensor = self.find(name)?;
        match tensor.entry.dtype.as_str() {
            "BF16" => Ok((tensor, Dtype::Bf16)),
            "F16" => Ok((tensor, Dtype::F16)),
            "F32" => Ok((tensor, Dtype::F32)),
            other => Err(Error::BadInput(format!(
                "tensor {name:?} in {} has type {other:?}; use a checkpoint in BF16, F16 or F32, or one whose \
                 config.json says how it is quantised",
                self.shards[tensor.shard].path.display()
            ))),
        }
    }

    fn misshapen(&self, name: &str, tensor: &ShardEntry, implied: String) -> Error {
        Error::BadInput(format!(
            "tensor {name:?} in {} has shape {:?}, but config.json implies {implied}; \
             use the config.json that was saved with these weights",
            self.shards[tensor.shard].path.display(),
            tensor.entry.shape
        ))
    }
}

impl Shard {
    fn new(file: File, path: PathBuf, data_start: u64) -> Result<Self, Error> {
        Ok(Self {
            version: file.metadata().and_then(Self::version).map_err(Error::reading(&path))?,
            file,
            path,
            data_start,
        })
    }

    fn version(metadata: Metadata) -> io::Result<(u64, SystemTime)> {
        Ok((metadata.len(), metadata.modified()?))
    }

    fn fault(&self, cause: io::Error) -> Error {
        match cause.kind() {
            ErrorKind::UnexpectedEof => Error::damaged(&self.path, "was cut short while it was being read"),
            _ => Error::reading(&self.path)(cause),
        }
    }
}

/// Calls `each` for every run of a slice that is contiguous in its tensor, whose rows have `width` elements. It gets
/// the run's first element there, and its place in the slice.
fn each_run(
    [rows, columns]: [Range<usize>; 2],
    width: usize,
    [row_order, column_order]: [Option<Transposition>; 2],
    mut each: impl FnMut(usize, Range<usize>) -> io::Result<()>,
) -> io::Result<()> {
    let mut done = 0;
    let mut run = |first: usize, count: usize| {
        done += count;
        each(first, done - count..done)
    };
    for rows in Transposition::runs(row_order, rows) {
        if columns.len() == width && column_order.is_none() {
            run(rows.start * width, rows.len() * width)?;
            continue;
        }
        for row in rows {
            Transposition::runs(column_order, columns.clone())
                .try_for_each(|it| run(row * width + it.start, it.len()))?;
        }
    }
    Ok(())
}

fn convert<S: Pod, T>(file: &File, offset: u64, out: &mut [T], change: impl Fn(S) -> T) -> io::Result<()> {
    let mut buffer = [S::zeroed(); CONVERTED_VALUES];
    for (offset, out) in (offset..).step_by(size_of_val(&buffer)).zip(out.chunks_mut(CONVERTED_VALUES)) {
        file.read_exact_at(cast_slice_mut(&mut buffer[..out.len()]), offset)?;
        out.iter_mut().zip(&buffer).for_each(|(out, &value)| *out = change(value));
    }
    Ok(())
}
