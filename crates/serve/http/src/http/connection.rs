//! A connection rests as a bare socket, and has buffers only while a request is under way on it. So a thousand
//! clients can keep theirs alive, and none of them keeps another out.

use std::convert::Infallible;
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use hyper::Request;
use hyper::body::{Body, Bytes, Incoming};
use hyper::header::{CONNECTION, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use rustix::net::{RecvFlags, recv};
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::access;
use super::wire::{Phase, Reply, Turn, Wire};
use crate::front_end::State;

const PEEK_BYTES: usize = 8 << 10;

pub async fn converse(state: Arc<State>, mut stream: TcpStream) {
    let _ = stream.set_nodelay(true);
    let patience = state.config.limits.caps.client_time;
    loop {
        let has_spoken = tokio::select! {
            spoken = has_spoken(&stream, patience) => spoken,
            _ = state.closed() => false,
        };
        if !has_spoken {
            return;
        }
        let _buffers = state.exchanges.acquire().await;
        match Box::pin(exchanges(&state, &mut stream)).await {
            Ok(Next::Rest) => {}
            Err(error) if error.is_timeout() => return,
            _ => break,
        }
    }
    let _ = timeout(patience, linger(&mut stream)).await;
}

/// Leaves a request with the kernel until its head is whole, so that a slow sender holds no buffers.
async fn has_spoken(stream: &TcpStream, patience: Duration) -> bool {
    let look = || {
        let mut buffer = [0; PEEK_BYTES];
        let (len, _) = recv(stream, &mut buffer, RecvFlags::PEEK)?;
        let head = &buffer[..len];
        let has_ended = head.windows(2).any(|pair| pair == b"\n\n") || head.windows(3).any(|end| end == b"\n\r\n");
        // What is not HTTP, such as TLS, is refused at once.
        let is_partial = !has_ended && len < PEEK_BYTES && head.first().is_some_and(u8::is_ascii_alphabetic);
        if is_partial { Err(ErrorKind::WouldBlock.into()) } else { Ok(()) }
    };
    let head = async {
        loop {
            let is_closed = stream.ready(Interest::READABLE).await.map_or(true, |ready| ready.is_read_closed());
            match stream.try_io(Interest::READABLE, look) {
                Err(error) if error.kind() == ErrorKind::WouldBlock && !is_closed => {}
                outcome => return outcome.is_ok(),
            }
        }
    };
    matches!(timeout(patience, stream.peek(&mut [0])).await, Ok(Ok(1))) && timeout(patience, head).await == Ok(true)
}

enum Next {
    Rest,
    Close,
}

/// Answers requests until no part of another has arrived.
async fn exchanges(state: &Arc<State>, stream: &mut TcpStream) -> hyper::Result<Next> {
    let mut unread = Bytes::new();
    while let Some(rest) = exchange(state, stream, unread).await? {
        if rest.is_empty() {
            return Ok(Next::Rest);
        }
        unread = rest;
    }
    Ok(Next::Close)
}

/// Returns what was read beyond the request, unless the connection has ended.
/// When the client hangs up, hyper drops the handler or the body, and that cancels the generation.
async fn exchange(state: &Arc<State>, stream: &mut TcpStream, unread: Bytes) -> hyper::Result<Option<Bytes>> {
    let (caps, turn) = (&state.config.limits.caps, Turn::default());
    let service = service_fn(|request| {
        turn.set(Phase::Busy);
        answer(state, request, turn.clone())
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(caps.client_time).max_buf_size(caps.header_bytes);
    let wire = Wire::new(stream, unread, turn.clone(), caps.client_time);
    let mut connection = builder.serve_connection(TokioIo::new(wire), service);
    let rested = poll_fn(|context| match Pin::new(&mut connection).poll(context) {
        Poll::Pending if turn.get() == Phase::Sent => Poll::Ready(None),
        poll => poll.map(Some),
    });
    tokio::select! {
        ended = pin!(rested) => match ended {
            Some(outcome) => outcome.map(|()| None),
            None => {
                let parts = connection.into_parts();
                Ok(Some([parts.read_buf, parts.io.into_inner().into_unread()].concat().into()))
            }
        },
        _ = state.closed() => {
            Pin::new(&mut connection).graceful_shutdown();
            connection.await.map(|()| None)
        }
    }
}

/// The rest of a body must never be taken for a request, so a connection goes on only if there can be none.
async fn answer(
    state: &Arc<State>,
    request: Request<Incoming>,
    turn: Turn,
) -> Result<hyper::Response<Reply>, Infallible> {
    let (is_bodiless, is_post) = (request.body().is_end_stream(), request.method() == "POST");
    let (mut response, entry) = access::respond(state, request).await;
    if !(is_bodiless || is_post && response.status().is_success()) {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    let turn = Some(turn).filter(|_| !response.headers().contains_key(CONNECTION));
    Ok(response.map(|body| Reply { body, turn, _entry: entry }))
}

/// Closing a socket with unread input resets it, and a client that is still sending would lose our answer.
async fn linger(stream: &mut TcpStream) -> io::Result<()> {
    stream.shutdown().await?;
    loop {
        stream.readable().await?;
        match stream.try_read(&mut [0; 16 << 10]) {
            Ok(0) => return Ok(()),
            Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
            _ => {}
        }
        // `readable` never yields by itself while a client keeps sending.
        tokio::task::yield_now().await;
    }
}
