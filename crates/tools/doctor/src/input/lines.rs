//! Bytes in any usual encoding, as lines of bounded length.

use std::io::{self, BufRead, BufReader, ErrorKind, Read};

pub const LINE_BYTES_MAX: usize = 64 << 10;
/// The pieces of a longer line overlap by more than any message that decides a cause, so that one piece has it whole.
const OVERLAP_BYTES: usize = 2 << 10;
const SIGNATURE_BYTES_MAX: u64 = 8;

/// Signatures, and the command that gives the text.
const ARCHIVES: [(&[u8], &str); 4] = [
    (b"\x1f\x8b\x08", "gzip -dc"),
    (b"\x28\xb5\x2f\xfd", "zstd -dc"),
    (b"\xfd7zXZ", "xz -dc"),
    (b"PK\x03\x04", "unzip -p"),
];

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
    if let Some((_, command)) = ARCHIVES.iter().find(|(signature, _)| start.starts_with(signature)) {
        let message = format!("it is compressed; run `{command} FILE | plimsoll doctor`");
        return Err(io::Error::new(ErrorKind::InvalidData, message));
    }
    Ok(plimsoll_hub::decoded(io::Cursor::new(start).chain(log)))
}
