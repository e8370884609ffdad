//! vLLM's routes for sleep. They are answered from the spare places, since requests that wait for a wake may hold all
//! the others.

use hyper::StatusCode;
use plimsoll_request::{Sleep, SleepMode, SleepReply, Wakefulness};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use crate::ApiError;
use crate::state::State;

/// So that orders which take long leave spare places for `/health`.
pub const ORDERS_MAX: usize = 4;
const TAGS: [&str; 3] = ["weights", "kv_cache", "scheduling"];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SleepQuery {
    level: Option<u8>,
    mode: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct Slept {
    status: &'static str,
    level: u8,
}

#[derive(Serialize, JsonSchema)]
pub struct Woken {
    status: &'static str,
    tags: [&'static str; 3],
}

#[derive(Serialize, JsonSchema)]
pub struct SleepState {
    is_sleeping: bool,
}

/// Under any prefix, since the request has not been read yet.
pub fn is_order(target: &str) -> bool {
    let path = target.split('?').next().unwrap_or_default().trim_end_matches('/');
    path.ends_with("/sleep") || path.ends_with("/wake_up")
}

pub async fn sleep(state: &State, query: &str) -> Result<Slept, ApiError> {
    let engine = engine(state)?;
    let usage = |cause: &dyn std::fmt::Display| {
        ApiError::bad_request(format_args!("{cause}; /sleep takes level=0, 1 or 2, and mode=abort, wait or keep"))
    };
    let SleepQuery { level, mode } = serde_urlencoded::from_str(query).map_err(|error| usage(&error))?;
    let level = Some(level.unwrap_or(1)).filter(|&level| level <= 2).ok_or_else(|| usage(&"the level is unknown"))?;
    let mode = match mode.as_deref() {
        None | Some("abort") => SleepMode::Abort,
        Some("wait") => SleepMode::Wait,
        Some("keep") => SleepMode::Keep,
        Some(_) => return Err(usage(&"the mode is unknown")),
    };
    order(state, "go to sleep", |reply| engine.sleep(level > 0, mode, reply)).await?;
    Ok(Slept { status: "sleeping", level })
}

pub async fn wake(state: &State, query: &str) -> Result<Woken, ApiError> {
    let engine = engine(state)?;
    let pairs: Vec<(String, String)> = serde_urlencoded::from_str(query).map_err(ApiError::bad_request)?;
    if pairs.iter().any(|(name, tag)| name != "tags" || !TAGS.contains(&tag.as_str())) {
        return Err(ApiError::bad_request(format_args!("/wake_up takes only `tags`, each one of {TAGS:?}")));
    }
    order(state, "wake", |reply| engine.wake(reply)).await?;
    Ok(Woken { status: "awake", tags: TAGS })
}

pub fn state(state: &State) -> Result<SleepState, ApiError> {
    Ok(SleepState { is_sleeping: engine(state)?.wakefulness() != Wakefulness::Awake })
}

fn engine(state: &State) -> Result<&dyn Sleep, ApiError> {
    let off = || ApiError::new(StatusCode::NOT_FOUND, "this route is off; start the server with --enable-sleep-mode");
    state.config.sleep.as_deref().ok_or_else(off)
}

async fn order(state: &State, what: &str, give: impl FnOnce(SleepReply)) -> Result<(), ApiError> {
    let busy = |_| ApiError::new(StatusCode::TOO_MANY_REQUESTS, "earlier orders to sleep or to wake are still waiting");
    let (_turn, (sender, outcome)) = (state.sleep_orders.try_acquire().map_err(busy)?, oneshot::channel());
    give(Box::new(move |outcome| drop(sender.send(outcome))));
    let outcome = tokio::select! {
        Ok(outcome) = outcome => outcome,
        error = state.closed() => return Err(error),
    };
    outcome.map_err(|cause| {
        tracing::error!("the server cannot {what}: {cause}");
        ApiError::new(StatusCode::SERVICE_UNAVAILABLE, format_args!("the server cannot {what}: {cause}"))
    })
}
