//! The front end's state, and the admission of a request.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use hyper::StatusCode;
use plimsoll_request::Engine;
use serde::Serialize;
use serde_json::json;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit, watch};

use crate::budget::{Limits, SMALL_BODY_BYTES};
use crate::generation::{End, Generation, reserved_bytes};
use crate::metrics::Metrics;
use crate::parse::{Found, Job, Lookup, Parsers, Route, look_up, parse};
use crate::pool::{Lease, Pool, Replies};
use crate::{Access, ApiError, ServeError, Text, http};

const HEALTH_PERIOD: Duration = Duration::from_millis(100);

pub struct Config {
    /// The names that a request's `model` may have. Replies carry the first.
    pub served_names: Vec<String>,
    /// The Hub id or folder of the model, for `/v1/models`.
    pub root: String,
    pub limits: Limits,
    pub parsers: Parsers,
    pub access: Access,
    /// How long open requests may go on after SIGTERM.
    pub drain_time: Duration,
    /// Fixes the seeds that requests without one get, in their order of arrival.
    pub seed: Option<u64>,
    /// The size of the engine's KV cache.
    pub kv_blocks: u32,
    /// The body of `GET /memory`.
    pub memory: Box<dyn Fn() -> serde_json::Value + Send + Sync>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Message {
    pub role: String,
    pub content: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ChatEnd {
    pub prompt_tokens: usize,
    pub completion_tokens: usize,
    /// The answer was cut short by the context's length, or by the model's `max_new_tokens`.
    pub stopped_by_length: bool,
}

/// Turns text requests into work for an engine, over HTTP or by direct call.
pub struct FrontEnd(Arc<State>);

impl FrontEnd {
    pub fn new(engine: Arc<dyn Engine>, text: Text, config: Config) -> Self {
        let limits = config.limits;
        Self(Arc::new(State {
            engine,
            text,
            seeds: Mutex::new(config.seed.map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed)),
            config,
            metrics: Metrics::new(),
            exchanges: Semaphore::new(limits.exchanges()),
            large_turn: Semaphore::new(1),
            draining: AtomicBool::new(false),
            started_unix_s: unix_seconds(),
            bodies: Pool::new(limits.bodies_bytes()),
            replies: Replies::new(&limits),
            places: Arc::new(Semaphore::new(limits.open_requests())),
            closing: watch::Sender::new(None),
        }))
    }

    /// Serves until SIGINT or SIGTERM, or until the engine stops, which is an error.
    pub fn serve(self, listener: std::net::TcpListener) -> Result<(), ServeError> {
        let runtime = runtime()?;
        let outcome = tokio::task::LocalSet::new().block_on(&runtime, http::serve(self.0, listener));
        runtime.shutdown_background();
        outcome
    }

    /// Answers a conversation as `/v1/chat/completions` would. `on_text` gets each piece, and may end the answer.
    pub fn chat(
        &self,
        messages: &[Message],
        on_text: &mut dyn FnMut(&str) -> ControlFlow<()>,
    ) -> Result<ChatEnd, ApiError> {
        let bytes = json!({"messages": messages}).to_string().into_bytes();
        self.0.check_body_size(bytes.len())?;
        let upload = Upload { bytes, _lease: None, place: self.0.take_place(0)? };
        runtime().map_err(ApiError::internal)?.block_on(async {
            tokio::select! {
                end = async { relay(self.0.admit(Route::Chat, upload).await?, on_text).await } => end,
                stopped = self.0.engine_stopped() => Err(stopped.into()),
            }
        })
    }
}

/// What all requests share.
pub(crate) struct State {
    pub engine: Arc<dyn Engine>,
    pub text: Text,
    pub config: Config,
    pub started_unix_s: u64,
    pub metrics: Metrics,
    pub exchanges: Semaphore,
    pub bodies: Pool,
    /// Large bodies queue for the worker one at a time, so a small one waits for at most one of them.
    large_turn: Semaphore,
    seeds: Mutex<fastrand::Rng>,
    draining: AtomicBool,
    pub replies: Replies,
    places: Arc<Semaphore>,
    closing: watch::Sender<Option<ApiError>>,
}

/// One of the limited places for open requests.
pub(crate) struct Place {
    _permit: OwnedSemaphorePermit,
    pub arrived: Instant,
    /// Which API key the request has, from 1; or 0. Tenants share no cached prefix.
    pub tenant: u64,
}

/// A request's body, with the claims that pay for it.
pub(crate) struct Upload {
    pub bytes: Vec<u8>,
    pub _lease: Option<Lease>,
    pub place: Place,
}

enum Admission {
    Granted(Job, Lease),
    Short { bytes: usize },
}

impl State {
    pub fn model_name(&self) -> &str {
        self.config.served_names.first().unwrap_or(&self.config.root)
    }

    pub fn take_place(&self, tenant: u64) -> Result<Place, ApiError> {
        let permit = self.places.clone().try_acquire_owned().map_err(|_| {
            let open = self.config.limits.open_requests();
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, format!("{open} requests are open already; try again soon"))
        })?;
        Ok(Place { _permit: permit, arrived: Instant::now(), tenant })
    }

    pub fn open_requests(&self) -> usize {
        self.config.limits.open_requests() - self.places.available_permits()
    }

    pub fn next_seed(&self) -> u64 {
        self.seeds.lock().unwrap_or_else(PoisonError::into_inner).u64(..)
    }

    pub fn start_draining(&self) {
        self.draining.store(true, Ordering::Relaxed);
    }

    pub fn is_draining(&self) -> bool {
        self.draining.load(Ordering::Relaxed)
    }

    pub fn check_body_size(&self, bytes: usize) -> Result<(), ApiError> {
        let limits = &self.config.limits;
        if bytes <= limits.body_bytes() {
            return Ok(());
        }
        let fault =
            format!("the request is over the {} bytes allowed (--max-body-bytes); send less", limits.body_bytes());
        Err(ApiError::too_long(limits.max_model_len, fault).with_status(StatusCode::PAYLOAD_TOO_LARGE))
    }

    /// Checks a request, waits for room for its largest possible reply, and hands it to the engine.
    ///
    /// A parsed request can be several times its body's size, so one that must wait is dropped and parsed again.
    pub async fn admit(self: &Arc<Self>, route: Route, mut upload: Upload) -> Result<Generation, ApiError> {
        let mut lease = None;
        loop {
            let turn = self.turn_for(&upload).await;
            let state = self.clone();
            let worker = tokio::task::spawn_blocking(move || (state.try_admit(route, &upload.bytes, lease), upload));
            let admission;
            (admission, upload) = worker.await.map_err(ApiError::internal)?;
            drop(turn);
            match admission? {
                Admission::Granted(job, lease) => return Generation::start(self.clone(), job, lease, upload.place),
                Admission::Short { bytes } => lease = Some(self.replies.lease(bytes).await),
            }
        }
    }

    /// Finds tokens on the worker. The lease pays for them.
    pub async fn look_up(
        self: &Arc<Self>,
        lookup: Lookup,
        upload: Upload,
    ) -> Result<(Found, (Lease, Place)), ApiError> {
        let bytes = size_of::<u32>() * self.config.limits.max_model_len;
        let lease = self.replies.lease(bytes.min(self.replies.total_bytes())).await;
        let _turn = self.turn_for(&upload).await;
        let state = self.clone();
        let worker =
            tokio::task::spawn_blocking(move || (look_up(lookup, &upload.bytes, &state.text, &state.config), upload));
        let (found, upload) = worker.await.map_err(ApiError::internal)?;
        Ok((found?, (lease, upload.place)))
    }

    /// Ends every open request with `error`.
    pub fn close(&self, error: ApiError) {
        self.closing.send_replace(Some(error));
    }

    pub async fn closed(&self) -> ApiError {
        let mut closing = self.closing.subscribe();
        let error = closing.wait_for(Option::is_some).await.ok().and_then(|error| error.clone());
        error.expect("the sender outlives this borrow")
    }

    pub async fn engine_stopped(&self) -> plimsoll_request::Stopped {
        loop {
            match self.engine.health() {
                Ok(()) => tokio::time::sleep(HEALTH_PERIOD).await,
                Err(stopped) => return stopped,
            }
        }
    }

    async fn turn_for(&self, upload: &Upload) -> Option<SemaphorePermit<'_>> {
        if upload.bytes.len() > SMALL_BODY_BYTES { self.large_turn.acquire().await.ok() } else { None }
    }

    fn try_admit(&self, route: Route, body: &[u8], held: Option<Lease>) -> Result<Admission, ApiError> {
        let job = parse(route, body, &self.text, &self.config)?;
        let (bytes, total) = (reserved_bytes(&job, &self.text.spellings), self.replies.total_bytes());
        if bytes > total {
            return Err(ApiError::bad_request(format!(
                "the reply could take {bytes} bytes, and the server has {total} for all replies (--reply-memory); \
                 lower `max_tokens`, `n`, the number of logprobs or the number of prompts"
            )));
        }
        let lease = held.filter(|lease| lease.covers(bytes)).or_else(|| self.replies.try_lease(bytes));
        Ok(lease.map_or(Admission::Short { bytes }, |lease| Admission::Granted(job, lease)))
    }
}

pub(crate) fn unix_seconds() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs())
}

/// The cores belong to the kernels, and the budget has room for one request being parsed at a time.
fn runtime() -> std::io::Result<Runtime> {
    Builder::new_current_thread().enable_all().max_blocking_threads(1).thread_name("plimsoll-text").build()
}

async fn relay(
    mut generation: Generation,
    on_text: &mut dyn FnMut(&str) -> ControlFlow<()>,
) -> Result<ChatEnd, ApiError> {
    // The caller gets the text as the model wrote it, without the special tokens that only a parser needs.
    generation.job.syntax = Arc::default();
    let mut stopped_by_length = false;
    while let Some(step) = generation.next().await? {
        stopped_by_length = step.end == Some(End::Length);
        if !step.text.is_empty() && on_text(&step.text).is_break() {
            break;
        }
    }
    let usage = generation.usage();
    Ok(ChatEnd { prompt_tokens: usage.prompt_tokens, completion_tokens: usage.completion_tokens, stopped_by_length })
}
