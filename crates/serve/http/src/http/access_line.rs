//! A request's line in the log. It holds nothing of the body or the query, nor an error's message, which may quote them.

use std::cell::RefCell;
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use hyper::{Request, StatusCode};
use tracing::Level;

use super::Receipt;
use crate::ApiError;
use crate::error::Interruption;
use crate::metrics::{FinishReason, ModelMetrics};
use crate::state::State;

pub const REQUEST_ID: &str = "x-request-id";
/// Of each text that the client has chosen.
const WORD_BYTES: usize = 128;

/// Shared by a request's connection, handler and reply. When the last of them lets go, the line is written, and a request
/// that did not finish is counted. So that happens once, however the request ends.
pub struct AccessLine {
    state: Arc<State>,
    client: IpAddr,
    arrived: Instant,
    receipt: Receipt,
    notes: RefCell<LineNotes>,
}

/// What a model has done for a request.
#[derive(Clone, Copy)]
pub struct TokenTally {
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub completion_tokens: usize,
    pub first_token: Option<Instant>,
    pub open_choices: usize,
    /// Of the choices that have ended. If they differ, it is `length`.
    pub finish_reason: Option<FinishReason>,
}

#[derive(Default)]
struct LineNotes {
    id: Option<String>,
    method: Option<String>,
    path: Option<String>,
    forwarded_for: Option<String>,
    status: Option<StatusCode>,
    code: Option<&'static str>,
    is_routine: bool,
    /// Where the route asks a model to work.
    model: Option<Arc<ModelMetrics>>,
    tally: Option<TokenTally>,
    /// The first that was noted.
    interruption: Option<Interruption>,
    is_delivered: bool,
}

impl AccessLine {
    pub fn new(state: &Arc<State>, client: IpAddr, arrived: Instant, receipt: Receipt) -> Rc<Self> {
        Rc::new(Self { state: state.clone(), client, arrived, receipt, notes: RefCell::default() })
    }

    pub fn note_head<B>(&self, request: &Request<B>) {
        let header = |name| request.headers().get(name).and_then(|value| value.to_str().ok());
        let given = header(REQUEST_ID).filter(|id| (1..=WORD_BYTES).contains(&id.len()));
        let mut notes = self.notes.borrow_mut();
        notes.id = Some(given.map_or_else(|| format!("{:032x}", fastrand::u128(..)), str::to_owned));
        notes.method = Some(word(request.method().as_str()));
        notes.path = Some(word(request.uri().path()));
        notes.forwarded_for = header("x-forwarded-for").map(word);
    }

    pub fn id(&self) -> Option<String> {
        self.notes.borrow().id.clone()
    }

    /// Probes, polls and scrapes would drown the rest, so one that succeeds has its line only at the level `debug`.
    pub fn note_routine(&self) {
        self.notes.borrow_mut().is_routine = true;
    }

    pub fn note_model(&self, model: &Arc<ModelMetrics>) {
        self.notes.borrow_mut().model = Some(model.clone());
    }

    pub fn note_tally(&self, tally: TokenTally) {
        self.notes.borrow_mut().tally = Some(tally);
    }

    pub fn note_status(&self, status: StatusCode) {
        self.notes.borrow_mut().status = Some(status);
        self.state.metrics.answered(status.as_u16());
    }

    pub fn note_error(&self, error: &ApiError) {
        self.notes.borrow_mut().code = error.code;
        if let Some(interruption) = error.interruption {
            self.note_interruption(interruption);
        }
    }

    pub fn note_interruption(&self, interruption: Interruption) {
        self.notes.borrow_mut().interruption.get_or_insert(interruption);
    }

    /// The reply's body has been written to its end.
    pub fn note_delivery(&self) {
        self.notes.borrow_mut().is_delivered = true;
    }

    fn write(&self, notes: &LineNotes, cause: Option<Interruption>) {
        let LineNotes { id, method, path, forwarded_for, status, code, model, tally, .. } = notes;
        let status = status.unwrap_or(ApiError::CLIENT_LEFT).as_u16();
        let finish_reason = cause.map(FinishReason::from).or(tally.and_then(|tally| tally.finish_reason));
        let first_token = tally.and_then(|tally| tally.first_token);
        // A level must be a constant.
        macro_rules! write_at {
            ($level:expr) => {
                tracing::event!(
                    $level,
                    id = id.as_deref(),
                    method = method.as_deref(),
                    path = path.as_deref(),
                    status,
                    ms = self.arrived.elapsed().as_millis() as u64,
                    client = %self.client,
                    forwarded_for = forwarded_for.as_deref(),
                    model = model.as_ref().filter(|_| tally.is_some()).map(|model| model.name.as_str()),
                    prompt_tokens = tally.map(|tally| tally.prompt_tokens),
                    cached_tokens = tally.map(|tally| tally.cached_tokens),
                    completion_tokens = tally.map(|tally| tally.completion_tokens),
                    first_token_ms = first_token.map(|time| (time - self.arrived).as_millis() as u64),
                    finish_reason = finish_reason.map(FinishReason::name),
                    cause = cause.map(Interruption::name),
                    code = *code,
                    "request"
                )
            };
        }
        match (finish_reason, status) {
            (Some(FinishReason::Error), _) | (_, 500..) => write_at!(Level::WARN),
            (_, 200 | 304) if notes.is_routine => write_at!(Level::DEBUG),
            _ => write_at!(Level::INFO),
        }
    }
}

impl Drop for AccessLine {
    fn drop(&mut self) {
        let notes = self.notes.take();
        // One that was put back is read again later, and one that never came to be read is no request.
        if self.receipt.wanted().is_some() || (notes.id.is_none() && notes.status.is_none()) {
            return;
        }
        let is_refused = notes.status.is_some_and(|status| !status.is_success());
        let unexplained = || self.state.closing_cause().unwrap_or(Interruption::ClientLeft);
        let cause = notes.interruption.or_else(|| (!notes.is_delivered && !is_refused).then(unexplained));
        let cause = cause.filter(|_| notes.model.is_some());
        if let Some((model, cause)) = notes.model.as_ref().zip(cause) {
            model.interrupted(cause, notes.tally.map_or(1, |tally| tally.open_choices));
        }
        if !self.state.config.access.quiet {
            self.write(&notes, cause);
        }
    }
}

fn word(text: &str) -> String {
    text[..text.floor_char_boundary(WORD_BYTES)].to_owned() + if text.len() > WORD_BYTES { "…" } else { "" }
}
