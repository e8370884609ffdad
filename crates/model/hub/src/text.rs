//! From the bytes of a file that a person saved to its text.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;

/// UTF-8 without a byte-order mark, from UTF-8 or from UTF-16 with a mark. Invalid UTF-8 passes unchanged.
pub fn decoded(bytes: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes)
}

/// Every line ends in `\n`, as when Python reads the file, so that a template saved on Windows gives the same prompt.
pub fn read_text(path: &Path, bytes_max: u64) -> io::Result<String> {
    let file = File::open(path)?;
    let mut bytes = Vec::with_capacity(file.metadata()?.len().min(bytes_max) as usize);
    decoded(file).take(bytes_max + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > bytes_max {
        return Err(io::Error::new(ErrorKind::InvalidData, format!("it is over {} MiB", bytes_max >> 20)));
    }
    text_of(bytes)
}

/// The same for bytes that have been [`decoded`].
pub fn text_of(bytes: Vec<u8>) -> io::Result<String> {
    match String::from_utf8(bytes).ok().filter(|text| !text.contains('\0')) {
        Some(text) if text.contains('\r') => Ok(text.replace("\r\n", "\n").replace('\r', "\n")),
        Some(text) => Ok(text),
        None => {
            Err(io::Error::new(ErrorKind::InvalidData, "it is not text in UTF-8, nor in UTF-16 with a byte-order mark"))
        }
    }
}
