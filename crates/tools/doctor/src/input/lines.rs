//! Bytes in any usual encoding, as lines of bounded length.

use std::io::{self, BufRead, BufReader, ErrorKind, Read};

pub const LINE_BYTES_MAX: usize = 64 << 10;
/// The pieces of a longer line overlap by more than any message that decides a cause, so that one piece has it whole.
const OVERLAP_BYTES: usize = 2 << 10;
const SIGNATURE_BYTES_MAX: u64 = 8;
const COMPRESSED: &str = "compressed";
const UNMARKED: &str = "UTF-16 without a byte-order mark";

/// Calls `sink` with each line that is not empty. A carriage return ends a line too, as progress bars use it.
pub fn read(log: impl Read, mut sink: impl FnMut(&str)) -> io::Result<()> {
    let mut text = BufReader::with_capacity(LINE_BYTES_MAX, decoded(log)?);
    let mut line = Vec::new();
    let mut emit = |line: &[u8]| match str::from_utf8(line) {
        Ok("") => {}
        Ok(line) => sink(line),
        Err(_) => sink(&String::from_utf8_lossy(line)),
    };
    loop {
        let buffer = match text.fill_buf() {
            Ok([]) => break,
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            buffer => buffer?,
        };
        let buffer = &buffer[..buffer.len().min(LINE_BYTES_MAX - line.len())];
        let end = memchr::memchr2(b'\n', b'\r', buffer);
        line.extend_from_slice(&buffer[..end.unwrap_or(buffer.len())]);
        let taken = end.map_or(buffer.len(), |end| end + 1);
        text.consume(taken);
        if end.is_some() {
            emit(&line);
            line.clear();
        } else if line.len() == LINE_BYTES_MAX {
            emit(&line);
            line.drain(..LINE_BYTES_MAX - OVERLAP_BYTES);
        }
    }
    emit(&line);
    Ok(())
}

fn decoded(mut log: impl Read) -> io::Result<impl Read> {
    let mut start = Vec::new();
    log.by_ref().take(SIGNATURE_BYTES_MAX).read_to_end(&mut start)?;
    let (problem, command) = match start[..] {
        // Read as UTF-8, these would lose some of their figures without a word.
        [1..=255, 0, 1..=255, 0, ..] => (UNMARKED, "iconv -f UTF-16LE -t UTF-8"),
        [0, 1..=255, 0, 1..=255, ..] => (UNMARKED, "iconv -f UTF-16BE -t UTF-8"),
        [0x1f, 0x8b, 8, ..] => (COMPRESSED, "gzip -dc"),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => (COMPRESSED, "zstd -dc"),
        [0xfd, b'7', b'z', b'X', b'Z', ..] => (COMPRESSED, "xz -dc"),
        [b'P', b'K', 3, 4, ..] => (COMPRESSED, "unzip -p"),
        _ => return Ok(plimsoll_hub::decoded(io::Cursor::new(start).chain(log))),
    };
    Err(io::Error::new(ErrorKind::InvalidData, format!("it is {problem}; run `{command} FILE | plimsoll doctor`")))
}
