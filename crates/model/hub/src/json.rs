//! JSON files as Python and Windows editors leave them.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::de::DeserializeOwned;

use crate::Error;
use crate::error::cached_blob;

/// What Python writes for floats that JSON lacks, and the nearest that JSON has.
const PYTHON_WORDS: [(&str, &str); 2] = [("Infinity", "1e308"), ("NaN", "null")];
const LFS_POINTER: &[u8] = b"version https://git-lfs";

pub(crate) fn read<T: DeserializeOwned>(path: &Path, bytes_max: u64) -> Result<T, Error> {
    let mut bytes = Vec::new();
    File::open(path).and_then(|file| file.take(bytes_max + 1).read_to_end(&mut bytes)).map_err(Error::reading(path))?;
    if bytes.len() as u64 > bytes_max {
        return Err(invalid(path, format!("is over {} MiB, too large to describe a model", bytes_max >> 20)));
    }
    refuse_lfs_pointer(path, &bytes)?;
    let text = decode(&bytes).ok_or_else(|| invalid(path, "is neither UTF-8 nor UTF-16 text".into()))?;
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

fn decode(bytes: &[u8]) -> Option<String> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        char::decode_utf16(bytes.as_chunks().0.iter().copied().map(unit)).collect::<Result<_, _>>().ok()
    };
    match bytes {
        [0xFF, 0xFE, text @ ..] => utf16(text, u16::from_le_bytes),
        [0xFE, 0xFF, text @ ..] => utf16(text, u16::from_be_bytes),
        [0xEF, 0xBB, 0xBF, text @ ..] | text => String::from_utf8(text.to_vec()).ok(),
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
