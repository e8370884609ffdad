//! JSON files as Python and Windows editors leave them.

use std::io::ErrorKind;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::cached_blob;
use crate::{Error, read_text};

/// What Python writes for floats that JSON lacks, and the nearest that JSON has.
const PYTHON_WORDS: [(&str, &str); 2] = [("Infinity", "1e308"), ("NaN", "null")];
const LFS_POINTER: &[u8] = b"version https://git-lfs";
const OBJECT_BYTES_MAX: u64 = 16 << 20;

/// A config of any kind. Python's `Infinity` reads as 1e308, and its `NaN` as null.
pub fn read_object(path: &Path) -> Result<Map<String, Value>, Error> {
    read(path, OBJECT_BYTES_MAX)
}

pub(crate) fn read<T: DeserializeOwned>(path: &Path, bytes_max: u64) -> Result<T, Error> {
    let text = read_text(path, bytes_max).map_err(|cause| match cause.kind() {
        ErrorKind::InvalidData => invalid(path, format!("cannot be read: {cause}")),
        _ => Error::reading(path)(cause),
    })?;
    refuse_lfs_pointer(path, text.as_bytes())?;
    serde_json::from_str(&without_python_words(&text))
        .map_err(|cause| invalid(path, format!("is not the JSON that it should be: {cause}")))
}

pub(crate) fn refuse_lfs_pointer(path: &Path, start: &[u8]) -> Result<(), Error> {
    if start.starts_with(LFS_POINTER) {
        let path = path.display();
        return Err(Error::BadInput(format!("{path} is only a Git LFS pointer; run `git lfs pull` in its folder")));
    }
    Ok(())
}

fn invalid(path: &Path, cause: String) -> Error {
    match cached_blob(path) {
        Some(_) => Error::damaged(path, cause),
        None => Error::BadInput(format!("{} {cause}; correct it, or copy it from the model again", path.display())),
    }
}

fn without_python_words(mut rest: &str) -> String {
    let mut json = String::with_capacity(rest.len());
    let (mut quoted, mut escaped) = (false, false);
    while let Some(character) = rest.chars().next() {
        if !quoted && let Some((word, substitute)) = PYTHON_WORDS.iter().find(|(word, _)| rest.starts_with(word)) {
            json.push_str(substitute);
            rest = &rest[word.len()..];
            continue;
        }
        quoted ^= character == '"' && !escaped;
        escaped = character == '\\' && !escaped;
        json.push(character);
        rest = &rest[character.len_utf8()..];
    }
    json
}
