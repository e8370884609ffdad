//! Slices of tensors, read straight from their files. Nothing is mapped, since mapped pages count as resident.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use bytemuck::{Pod, cast_slice_mut};
use half::{bf16, f16};

use crate::Error;
use crate::header::{self, HeaderEntry};

/// Values that change their type pass through the stack, this many at a time.
const CONVERTED_VALUES: usize = 8192;

/// The tensors of a checkpoint, with every header validated. Any number of threads may read at once.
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
}

#[derive(Debug)]
struct ShardEntry {
    shard: usize,
    entry: HeaderEntry,
}

impl Weights {
    /// In alphabetical order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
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
        let run = if bytes.len() == line_bytes { out.len() } else { bytes.len() };
        let offset = |line: usize| shard.data_start + start + (line * line_bytes + bytes.start) as u64;
        let mut runs = lines.zip(out.chunks_mut(run.max(1)));
        runs.try_for_each(|(line, out)| shard.file.read_exact_at(out, offset(line))).map_err(|cause| shard.fault(cause))
    }

    /// Fills `out`, which is `rows` × `columns`, from the tensor viewed as [all leading dimensions, last dimension].
    /// F16 and F32 are rounded to nearest even. It allocates nothing, and reads no byte outside the slice.
    pub fn read_bf16(
        &self,
        name: &str,
        rows: Range<usize>,
        columns: Range<usize>,
        out: &mut [u16],
    ) -> Result<(), Error> {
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
        })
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
        let run = if columns.len() == width { out.len() } else { columns.len() };
        let start = shard.data_start + tensor.entry.data_offsets[0];
        let offset =
            |row: usize| start + (row * width + columns.start) as u64 * if dtype == Dtype::F32 { 4 } else { 2 };
        let read = rows.zip(out.chunks_mut(run)).try_for_each(|(row, out)| fill(&shard.file, dtype, offset(row), out));
        read.map_err(|cause| shard.fault(cause))
    }

    pub(crate) fn open(paths: Vec<PathBuf>) -> Result<Weights, Error> {
        let mut weights = Weights { shards: Vec::new(), tensors: BTreeMap::new() };
        for (shard, path) in paths.into_iter().enumerate() {
            let (header, file) = header::open(&path)?;
            weights.shards.push(Shard { file, path, data_start: header.data_start });
            for (name, entry) in header.entries {
                if let Some(earlier) = weights.tensors.get(&name) {
                    let [first, second] = [earlier.shard, shard].map(|shard| weights.shards[shard].path.display());
                    return Err(Error::BadInput(format!(
                        "tensor {name:?} occurs twice, in {first} and in {second}; \
                         copy all the weights and their index from one save of the model"
                    )));
                }
                weights.tensors.insert(name, ShardEntry { shard, entry });
            }
        }
        Ok(weights)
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
    fn fault(&self, cause: io::Error) -> Error {
        match cause.kind() {
            ErrorKind::UnexpectedEof => Error::damaged(&self.path, "was cut short while it was being read"),
            _ => Error::reading(&self.path)(cause),
        }
    }
}

fn convert<S: Pod, T>(file: &File, offset: u64, out: &mut [T], change: impl Fn(S) -> T) -> io::Result<()> {
    let mut buffer = [S::zeroed(); CONVERTED_VALUES];
    for (offset, out) in (offset..).step_by(size_of_val(&buffer)).zip(out.chunks_mut(CONVERTED_VALUES)) {
        file.read_exact_at(cast_slice_mut(&mut buffer[..out.len()]), offset)?;
        out.iter_mut().zip(&buffer).for_each(|(out, &value)| *out = change(value));
    }
    Ok(())
}
