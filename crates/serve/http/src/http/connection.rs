//! A connection rests as a bare socket, and has buffers only while a request is under way on it. So thousands of
//! clients can wait or keep theirs alive, and none of them keeps another out. That is why this is written by hand: a
//! framework gives every connection its buffers.

use std::convert::Infallible;
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use hyper::body::{Body as _, Incoming};
use hyper::header::{CONNECTION, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::arrival::{self, Arrival, BodyKind};
use super::intake::Intake;
use super::places::{BodyRoom, Place};
use super::wire::{Phase, Progress, Reply, Wire};
use super::{AccessLine, Receipt, Wanted, access};
use crate::ApiError;
use crate::state::State;

/// A request that crosses the closing of its connection is lost, so a draining server lets one rest this long first. A
/// proxy that keeps its own for less always closes first.
const DRAIN_IDLE_TIME: Duration = Duration::from_secs(2);
/// A connection that has been idle for this long is closed when the server has no room for another.
const IDLE_TIME: Duration = Duration::from_secs(1);
/// For the rest of a head that is too long to wait for in the socket.
const HEAD_TIME: Duration = Duration::from_secs(2);
/// How often a request that waits in its socket is checked for a client that has left.
const HANG_UP_TIME: Duration = Duration::from_millis(500);

/// What the connections of one port share.
pub struct Door {
    pub state: Arc<State>,
    pub is_for_metrics: bool,
    /// Tells the connection that has been idle for longest to close.
    pub crowded: Notify,
}

pub async fn converse(door: Rc<Door>, mut stream: TcpStream, client: IpAddr) {
    let _ = stream.set_nodelay(true);
    let state = &door.state;
    'requests: loop {
        let Some(Some(mut arrival)) = while_idle(&door, pin!(next_request(state, &stream))).await else { return };
        if door.is_for_metrics {
            arrival.body = BodyKind::Unwanted;
        }
        let (arrived, mut wanted, mut seat) = (Instant::now(), None, None);
        loop {
            let (place, mut room) = turn(state, &stream, arrival.body, wanted).await;
            if let (Some(Wanted::Seat(_)), Ok(room)) = (wanted, &mut room) {
                seat = room.awaited.take();
            }
            let is_whole = arrival.bytes.is_some() && matches!(arrival.body, BodyKind::Whole(_));
            let receipt = Receipt::new(is_whole, seat.take());
            let line = AccessLine::new(state, client, arrived, receipt.clone());
            let intake = Intake { arrived, room, receipt: receipt.clone(), line };
            let outcome = tokio::select! {
                biased;
                outcome = Box::pin(exchange(&door, &mut stream, client, arrival, intake)) => outcome,
                () = Box::pin(state.places.reclaim(&place)) => return,
            };
            match outcome {
                Ok(Next::Wait(next)) => (wanted, seat) = (Some(next), receipt.seat().take()),
                Ok(Next::Rest) => continue 'requests,
                Err(error) if error.is_timeout() => return,
                _ => break 'requests,
            }
        }
    }
    while_idle(&door, pin!(patiently(state, pin!(linger(&mut stream))))).await;
}

/// A request that has begun may take its time, even while the server drains.
async fn next_request(state: &State, stream: &TcpStream) -> Option<Arrival> {
    patiently(state, pin!(stream.peek(&mut [0]))).await?.ok().filter(|&bytes| bytes > 0)?;
    arrival::wait(stream, &state.limits.roomiest).await
}

/// For a client that owes the server nothing. `None` if it takes too long.
async fn patiently<T>(state: &State, wait: Pin<&mut impl Future<Output = T>>) -> Option<T> {
    let drained = pin!(async {
        state.draining().await;
        sleep(DRAIN_IDLE_TIME).await;
    });
    tokio::select! {
        biased;
        outcome = wait => Some(outcome),
        _ = timeout(state.limits.caps.client_time, drained) => None,
    }
}

/// A request whose wait ends otherwise is still read as far as its head, so that it is logged and counted.
async fn turn<'a>(
    state: &'a State,
    stream: &TcpStream,
    body: BodyKind,
    wanted: Option<Wanted>,
) -> (Place<'a>, Result<BodyRoom, ApiError>) {
    let awaited = pin!(wanted.map(|wanted| state.lease(wanted)));
    let end = tokio::select! {
        biased;
        turn = state.places.take(body, awaited.as_pin_mut()) => return turn,
        () = hang_up(stream) => ApiError::client_left(),
        error = state.closed() => error,
    };
    (state.places.take_spare().await, Err(end))
}

/// A socket with unread input is always readable, so its closing cannot be awaited.
async fn hang_up(stream: &TcpStream) {
    loop {
        sleep(HANG_UP_TIME).await;
        if stream.ready(Interest::READABLE).await.is_ok_and(|ready| ready.is_read_closed()) {
            return;
        }
    }
}

/// `None` if the connection must make way first. A future that is passed by value would take its room twice.
async fn while_idle<T>(door: &Door, wait: Pin<&mut impl Future<Output = T>>) -> Option<T> {
    let crowded = async {
        sleep(IDLE_TIME).await;
        door.crowded.notified().await;
    };
    tokio::select! {
        biased;
        outcome = wait => Some(outcome),
        () = crowded => None,
        _ = door.state.closed() => None,
    }
}

enum Next {
    /// The request is still in the socket.
    Wait(Wanted),
    Rest,
    Close,
}

/// Answers one request. When the client hangs up, hyper drops the handler or the body, and that cancels the generation.
async fn exchange(
    door: &Door,
    stream: &mut TcpStream,
    client: IpAddr,
    arrival: Arrival,
    intake: Intake,
) -> hyper::Result<Next> {
    let (caps, progress) = (&door.state.limits.caps, Progress::default());
    let (receipt, line) = (intake.receipt.clone(), intake.line.clone());
    let intake = std::cell::Cell::new(Some(intake));
    let service = service_fn(|request| {
        let progress = arrival.bytes.map(|_| progress.clone());
        let intake = intake.take().unwrap_or_else(|| Intake::unexpected(&door.state, client));
        // Here, because hyper may find the client gone before it first polls the answer.
        intake.line.note_head(&request);
        answer(door, request, intake, progress)
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(HEAD_TIME).max_buf_size(caps.header_bytes);
    let wire = Wire::new(stream, arrival.bytes, receipt.clone(), progress.clone(), &line, caps.client_time);
    let mut connection = builder.serve_connection(TokioIo::new(wire), service);
    let rested = poll_fn(|context| match Pin::new(&mut connection).poll(context) {
        Poll::Pending if progress.get() == Phase::Sent || receipt.wanted().is_some() => Poll::Ready(None),
        poll => poll.map(Some),
    });
    match rested.await {
        // hyper has answered these itself.
        Some(Err(error)) if error.is_parse() && line.id().is_none() => {
            let too_large = StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE;
            line.note_status(if error.is_parse_too_large() { too_large } else { StatusCode::BAD_REQUEST });
            Err(error)
        }
        Some(outcome) => outcome.map(|()| Next::Close),
        None => Ok(match receipt.wanted() {
            Some(wanted) => Next::Wait(wanted),
            None if connection.into_parts().read_buf.is_empty() => Next::Rest,
            None => Next::Close,
        }),
    }
}

/// The rest of a body must never be taken for a request, so a connection goes on only if there can be none.
async fn answer(
    door: &Door,
    request: Request<Incoming>,
    intake: Intake,
    progress: Option<Progress>,
) -> Result<hyper::Response<Reply>, Infallible> {
    let (is_bodiless, is_post) = (request.body().is_end_stream(), request.method() == "POST");
    let line = intake.line.clone();
    let mut response = access::respond(&door.state, door.is_for_metrics, request, intake).await;
    let is_read = is_bodiless || is_post && response.status().is_success();
    if progress.is_none() || !is_read || door.state.is_draining() {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    let progress = progress.filter(|_| !response.headers().contains_key(CONNECTION));
    Ok(response.map(|body| Reply { body, progress, line }))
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

#[test]
fn a_connection_that_rests_or_waits_fits_its_share_of_the_ledger() {
    /// The task's header, and its entries in the reactor and the set of tasks.
    const RUNTIME_BYTES: usize = 384;
    fn future_bytes<A, B, C, F>(_: fn(A, B, C) -> F) -> usize {
        size_of::<F>()
    }
    let bytes = (future_bytes(converse) + RUNTIME_BYTES) as u64;
    assert!(bytes <= crate::budget::CONNECTION_BYTES, "{bytes}");
}
