//! The header of a safetensors file: eight bytes of length, then JSON that places each tensor in the rest.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use crate::Error;
use crate::json::refuse_lfs_pointer;

pub(crate) const LENGTH_BYTES: u64 = 8;
/// The format's own limit.
pub(crate) const HEADER_BYTES_MAX: u64 = 100_000_000;

pub(crate) struct Header {
    /// Where in the file the tensors' offsets count from.
    pub data_start: u64,
    pub entries: Vec<(String, Entry)>,
}

#[derive(Debug, Deserialize)]
pub(crate) struct Entry {
    pub dtype: String,
    pub shape: Vec<usize>,
    pub data_offsets: [u64; 2],
}

impl Header {
    /// Each tensor's name and bytes.
    pub fn sizes(self) -> impl Iterator<Item = (String, u64)> {
        self.entries.into_iter().map(|(name, Entry { data_offsets: [start, end], .. })| (name, end - start))
    }
}

/// Reads the header of a newly opened file, and proves that its tensors tile the rest of the file exactly.
pub(crate) fn read(file: &File, path: &Path) -> Result<Header, Error> {
    let file_bytes = file.metadata().map_err(Error::reading(path))?.len();
    read_from(file, file_bytes, path)
}

/// The same from the start of a file that may be elsewhere.
pub(crate) fn read_from(mut file: impl Read, file_bytes: u64, path: &Path) -> Result<Header, Error> {
    let mut bytes = Vec::new();
    file.by_ref().take(64).read_to_end(&mut bytes).map_err(Error::reading(path))?;
    refuse_lfs_pointer(path, &bytes)?;
    let cut = || Error::damaged(path, format!("is cut short inside its header, at {file_bytes} bytes"));
    let header_bytes = u64::from_le_bytes(*bytes.first_chunk().ok_or_else(cut)?);
    if header_bytes > HEADER_BYTES_MAX {
        let cause = format!("is not a safetensors file: it claims a header of {header_bytes} bytes");
        return Err(Error::damaged(path, cause));
    }
    let data_start = LENGTH_BYTES + header_bytes;
    let data_bytes = file_bytes.checked_sub(data_start).ok_or_else(cut)?;
    let unread = data_start.saturating_sub(bytes.len() as u64);
    file.take(unread).read_to_end(&mut bytes).map_err(Error::reading(path))?;
    let json = bytes.get(LENGTH_BYTES as usize..data_start as usize).ok_or_else(cut)?;
    let Entries(mut entries) =
        serde_json::from_slice(json).map_err(|cause| Error::damaged(path, format!("has a corrupt header: {cause}")))?;
    entries.sort_by_key(|(_, entry)| entry.data_offsets);
    validate(&entries, data_bytes).map_err(|cause| Error::damaged(path, cause))?;
    Ok(Header { data_start, entries })
}

fn validate(entries: &[(String, Entry)], data_bytes: u64) -> Result<(), String> {
    let mut covered = 0;
    for (name, Entry { dtype, shape, data_offsets: [start, end] }) in entries {
        if *start != covered {
            let fault = if *start < covered { "overlaps the tensor" } else { "leaves a gap" };
            return Err(format!("has a corrupt header: {name:?} {fault} before it"));
        }
        let elements = shape.iter().try_fold(1_usize, |product, &size| product.checked_mul(size));
        let sized = elements.zip(end.checked_sub(*start)).is_some_and(|(elements, bytes)| {
            element_bits(dtype).is_none_or(|bits| elements as u128 * bits == u128::from(bytes) * 8)
        });
        if !sized {
            return Err(format!(
                "has a corrupt header: {name:?} of shape {shape:?} cannot fill bytes {start} to {end}"
            ));
        }
        covered = *end;
    }
    if covered > data_bytes {
        return Err(format!("is cut short: its tensors take {covered} bytes, and it has {data_bytes}"));
    }
    if covered < data_bytes {
        return Err(format!("is corrupt: {} bytes follow its last tensor", data_bytes - covered));
    }
    Ok(())
}

/// A type's name gives its width as its first number, as in `BF16`, `U8` and `F8_E4M3`.
pub(crate) fn element_bits(dtype: &str) -> Option<u128> {
    let digits = dtype.split(|c: char| !c.is_ascii_digit()).find(|digits| !digits.is_empty())?;
    digits.parse::<u8>().ok().map(u128::from)
}

/// A list, since a map would hide a name that occurs twice.
struct Entries(Vec<(String, Entry)>);

impl<'de> Deserialize<'de> for Entries {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Entries(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Entries {
    type Value = Entries;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a table of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Entries, A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            if name == "__metadata__" {
                map.next_value::<IgnoredAny>()?;
            } else {
                self.0.push((name, map.next_value()?));
            }
        }
        Ok(self)
    }
}
