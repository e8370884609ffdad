//! A request stays in the kernel until it has arrived, so that a client that stalls holds only its socket.

use std::io::ErrorKind;

use httparse::Status;
use rustix::net::{RecvFlags, recv};
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout_at};

use super::sleep;
use crate::Limits;

/// Any system's socket holds this much unread. A longer request is read as it comes.
pub const WHOLE_BYTES: usize = 32 << 10;
/// As in hyper.
const HEADERS_MAX: usize = 100;
/// A shorter body with images goes with those of text, and so passes a queue of photos.
const PICTURED_BYTES_MIN: usize = 256 << 10;
/// Of a `data:` URL, and of Anthropic's `source`.
const IMAGE_SIGNS: [&str; 2] = [";base64,", "\"base64\""];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arrival {
    /// With its head. `None` is unknown, and then nothing can follow it on the connection.
    pub bytes: Option<usize>,
    pub body: BodyKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BodyKind {
    /// No route would read it.
    Unwanted,
    /// It is all here, in no more than these bytes.
    Whole(usize),
    /// It is still on its way, with this length if it has declared one.
    Streamed(Option<usize>),
    /// The same, when it is long and starts as one with images does.
    Pictured(usize),
    Late,
}

/// For a request that has begun. `None` if the client leaves, or sends no whole head in time.
pub async fn wait(stream: &TcpStream, limits: &Limits) -> Option<Arrival> {
    let patience = limits.caps.client_time;
    let (mut deadline, mut has_head) = (Instant::now() + patience, false);
    loop {
        let Ok(ready) = timeout_at(deadline, stream.ready(Interest::READABLE)).await else {
            return has_head.then_some(Arrival { bytes: None, body: BodyKind::Late });
        };
        let is_closed = ready.ok()?.is_read_closed();
        let look = || {
            let mut buffer = [0; WHOLE_BYTES];
            let (length, _) = recv(stream, &mut buffer, RecvFlags::PEEK)?;
            match read(&buffer[..length], limits) {
                SoFar::Arrived(arrival) => return Ok(arrival),
                SoFar::InBody if is_closed => return Ok(Arrival { bytes: None, body: BodyKind::Whole(length) }),
                SoFar::InBody if !has_head => (deadline, has_head) = (Instant::now() + patience, true),
                SoFar::InBody | SoFar::InHead => {}
            }
            Err(ErrorKind::WouldBlock.into())
        };
        match stream.try_io(Interest::READABLE, look) {
            Err(error) if error.kind() == ErrorKind::WouldBlock && !is_closed => {}
            outcome => return outcome.ok(),
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
enum SoFar {
    InHead,
    InBody,
    Arrived(Arrival),
}

/// What is malformed counts as arrived, and hyper refuses it.
fn read(start: &[u8], limits: &Limits) -> SoFar {
    let arrived = |bytes, body| SoFar::Arrived(Arrival { bytes, body });
    let is_full = start.len() == WHOLE_BYTES;
    let mut headers = [httparse::EMPTY_HEADER; HEADERS_MAX];
    let mut request = httparse::Request::new(&mut headers);
    let head = match request.parse(start) {
        Ok(Status::Complete(head)) => head,
        Ok(Status::Partial) if start.len() > limits.caps.header_bytes => return arrived(None, BodyKind::Unwanted),
        Ok(Status::Partial) if is_full => return arrived(None, BodyKind::Streamed(None)),
        Ok(Status::Partial) => return SoFar::InHead,
        Err(_) => return arrived(None, BodyKind::Unwanted),
    };
    if request.method != Some("POST") || request.path.is_some_and(sleep::is_order) {
        return arrived(Some(head), BodyKind::Unwanted);
    }
    let header = |name: &str| request.headers.iter().find(|it| it.name.eq_ignore_ascii_case(name)).map(|it| it.value);
    let length = match (header("transfer-encoding"), header("content-length")) {
        (Some(_), _) => chunked_bytes(&start[head..]),
        (None, None) => Some(0),
        (None, Some(text)) => match str::from_utf8(text).ok().and_then(|text| text.parse().ok()) {
            Some(length) => Some(length),
            None => return arrived(None, BodyKind::Streamed(None)),
        },
    };
    let bytes = length.map(|length: usize| length.saturating_add(head));
    let shows_image = || IMAGE_SIGNS.iter().any(|sign| memchr::memmem::find(&start[head..], sign.as_bytes()).is_some());
    match length {
        Some(length) if length >= PICTURED_BYTES_MIN && shows_image() => arrived(bytes, BodyKind::Pictured(length)),
        // It is told to go on, even if it has not waited for that, and after that it cannot go back to its socket.
        _ if header("expect").is_some() => arrived(bytes, BodyKind::Streamed(length)),
        Some(length) if length <= start.len() - head => arrived(bytes, BodyKind::Whole(length)),
        // The client may wait to be told that it is sending too much.
        _ if is_full || length > Some(limits.body_bytes()) => arrived(bytes, BodyKind::Streamed(length)),
        _ => SoFar::InBody,
    }
}

/// The length of a chunked body that is all there. One that is malformed ends where the bytes do.
fn chunked_bytes(body: &[u8]) -> Option<usize> {
    let mut at = 0;
    loop {
        match httparse::parse_chunk_size(body.get(at..)?) {
            Ok(Status::Complete((line, 0))) => {
                // Trailers may come before the blank line.
                let last_line_end = at + line - 2;
                return Some(last_line_end + body[last_line_end..].windows(4).position(|it| it == b"\r\n\r\n")? + 4);
            }
            Ok(Status::Complete((line, size))) => at = (at + line + 2).checked_add(size.try_into().ok()?)?,
            Ok(Status::Partial) => return None,
            Err(_) => return Some(body.len()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_arrives_with_its_last_byte_and_takes_nothing_of_the_next() {
        let limits = Limits::SMALL;
        let chunked = "POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n5\r\n0\r\n\r\n\r\n0\r\n";
        let requests = [
            "GET /health HTTP/1.1\r\n\r\n".to_owned(),
            "POST / HTTP/1.1\r\ncontent-LENGTH: 4\r\n\r\n\r\n\r\n".to_owned(),
            format!("{chunked}\r\n"),
            format!("{chunked}Trailer: a\r\n\r\n"),
        ];
        for request in requests {
            for end in 0..request.len() {
                assert!(!matches!(read(&request.as_bytes()[..end], &limits), SoFar::Arrived(_)), "{request} at {end}");
            }
            let SoFar::Arrived(arrival) = read(request.repeat(2).as_bytes(), &limits) else { panic!("{request}") };
            assert_eq!(arrival.bytes, Some(request.len()));
        }
    }
}
