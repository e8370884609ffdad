//! Reading a request's body.

use std::error::Error as _;
use std::io::{self, ErrorKind};
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::StatusCode;
use hyper::body::Incoming;
use tokio::time::{Instant, timeout_at};

use super::intake::{Caller, Upload};
use super::places::{BodyRoom, PAUSE};
use crate::ApiError;
use crate::state::State;

/// An upload that is slower on average gives way too, like one that pauses.
const BYTES_PER_SECOND: f64 = 32e3;
const RECHECK_TIME: Duration = Duration::from_millis(100);

pub async fn receive(
    state: &State,
    mut body: Incoming,
    mut room: BodyRoom,
    caller: Caller,
) -> Result<Upload, ApiError> {
    let limits = &state.limits;
    let (deadline, mut due) = (Instant::now() + limits.caps.client_time, Instant::now() + PAUSE);
    let mut bytes = Vec::with_capacity(room.bytes);
    // So does one that cannot arrive in time.
    let timely = if room.is_large { room.bytes as f64 / limits.caps.client_time.as_secs_f64() } else { 0.0 };
    let bytes_per_second = BYTES_PER_SECOND.max(timely);
    loop {
        let frame = match timeout_at(due.max(Instant::now() + RECHECK_TIME).min(deadline), body.frame()).await {
            Ok(None) => {
                bytes.shrink_to_fit();
                room.shrink(bytes.len());
                return Ok(Upload { bytes, room, caller, images: None });
            }
            Ok(Some(frame)) => Some(frame.map_err(unreadable)?),
            Err(_) => None,
        };
        let data = frame.and_then(|frame| frame.into_data().ok()).unwrap_or_default();
        limits.check_body_size(bytes.len() + data.len())?;
        if bytes.len() + data.len() > room.bytes {
            state.places.enlarge(&mut room).await?;
            bytes.reserve_exact(room.bytes.saturating_sub(bytes.len()));
            due = Instant::now() + PAUSE;
        }
        bytes.extend_from_slice(&data);
        let now = Instant::now();
        due = (due + Duration::from_secs_f64(data.len() as f64 / bytes_per_second)).min(now + PAUSE);
        if now >= deadline {
            return Err(state.places.late());
        }
        if now >= due && state.places.is_upload_waiting(&room) {
            let message = "the body stalled while other uploads were waiting; send it again";
            return Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, message));
        }
    }
}

fn unreadable(error: hyper::Error) -> ApiError {
    match error.source().and_then(|cause| cause.downcast_ref::<io::Error>()).map(io::Error::kind) {
        Some(ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset) => ApiError::client_left(),
        _ => ApiError::bad_request(format_args!("cannot read the body: {error}")),
    }
}
