//! The front end's state, and the admission of a request.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use hyper::StatusCode;
use plimsoll_fence::Fence;
use plimsoll_request::Engine;
use serde::Serialize;
use serde_json::json;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::{Notify, watch};

use crate::budget::Limits;
use crate::generation::{End, Generation, reserved_bytes, warn_of_unread_calls};
use crate::http::{BodyRoom, Places, Receipt};
use crate::metrics::Metrics;
use crate::parse::{Api, Found, Job, Lookup, Parsers, look_up, parse};
use crate::pool::{Lease, Replies};
use crate::worker::on_lane;
use crate::{Access, ApiError, ServeError, Text, http};

/// About what reading and tokenising a body takes for each of its bytes.
const TIME_PER_BYTE: Duration = Duration::from_nanos(500);
const HEALTH_PERIOD: Duration = Duration::from_millis(100);

/// Gives the body of `GET /memory`, from the ids of the helper processes.
pub type MemoryReport = Box<dyn Fn(&[u32]) -> serde_json::Value + Send + Sync>;

pub struct ServerConfig {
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
    pub memory: MemoryReport,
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
    pub fn new(engine: Arc<dyn Engine>, text: Text, config: ServerConfig) -> Self {
        warn_of_unread_calls(&text, &config);
        let limits = config.limits;
        Self(Arc::new(State {
            engine,
            text,
            seeds: Mutex::new(config.seed.map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed)),
            config,
            metrics: Metrics::new(),
            places: Places::new(limits),
            crowded: Notify::new(),
            draining: AtomicBool::new(false),
            started_unix_s: unix_seconds(),
            replies: Replies::new(&limits),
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
        self.0.config.limits.check_body_size(bytes.len())?;
        let upload = Upload { bytes, room: BodyRoom::default(), caller: Caller { arrived: Instant::now(), tenant: 0 } };
        runtime().map_err(ApiError::internal)?.block_on(async {
            tokio::select! {
                end = async { relay(self.0.admit(Api::Chat, upload, &Receipt::default()).await?, on_text).await } => end,
                stopped = self.0.engine_stopped() => Err(stopped.into()),
            }
        })
    }
}

/// What all requests share.
pub(crate) struct State {
    pub engine: Arc<dyn Engine>,
    pub text: Text,
    pub config: ServerConfig,
    pub started_unix_s: u64,
    pub metrics: Metrics,
    pub places: Places,
    /// Tells the connection that has been idle for longest to close.
    pub crowded: Notify,
    seeds: Mutex<fastrand::Rng>,
    draining: AtomicBool,
    pub replies: Replies,
    closing: watch::Sender<Option<ApiError>>,
}

/// Who has sent a request, and when.
#[derive(Clone, Copy)]
pub(crate) struct Caller {
    pub arrived: Instant,
    /// Which API key the request has, from 1; or 0. Tenants share no cached prefix.
    pub tenant: u64,
}

/// A request's body, with the room that pays for it.
pub(crate) struct Upload {
    pub bytes: Vec<u8>,
    pub room: BodyRoom,
    pub caller: Caller,
}

enum Attempt {
    Granted(Box<Job>, Lease),
    Short { bytes: usize },
}

impl State {
    pub fn model_name(&self) -> &str {
        self.config.served_names.first().unwrap_or(&self.config.root)
    }

    /// An error while any part that requests need is gone or stuck.
    pub fn health(&self) -> Result<(), ApiError> {
        self.engine.health()?;
        let failure = self.fences().into_iter().try_for_each(Fence::health);
        failure.map_err(|reason| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, reason))
    }

    pub fn memory(&self) -> serde_json::Value {
        (self.config.memory)(&Vec::from_iter(self.fences().into_iter().filter_map(Fence::process_id)))
    }

    pub fn fences(&self) -> [&Fence; 2] {
        [&self.text.fence, &self.text.grammars.fence]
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

    /// Checks a request, waits for room for its largest possible reply, and hands it to the engine.
    ///
    /// A parsed request can be several times its body's size, so one that must wait is dropped and parsed again.
    pub async fn admit(
        self: &Arc<Self>,
        route: Api,
        mut upload: Upload,
        receipt: &Receipt,
    ) -> Result<Generation, ApiError> {
        let (caller, mut held, upload) = (upload.caller, upload.room.reply.take(), Arc::new(upload));
        let (mut job, lease) = loop {
            match self.work_on(&upload, move |state, body| state.try_admit(route, body, &mut held)).await? {
                Attempt::Granted(job, lease) => break (*job, lease),
                Attempt::Short { bytes } => {
                    receipt.put_back(bytes).await;
                    held = Some(self.reply_room(bytes).await?);
                }
            }
        };
        receipt.take();
        drop(upload);
        if let Some(source) = job.grammar.take() {
            let salt = job.prompts[0].request.cache_salt ^ caller.tenant;
            let grammar = self.text.grammars.compile(source, salt).await?;
            for prompt in &mut job.prompts {
                prompt.request.grammar = Some(grammar.clone());
            }
        }
        Generation::start(self.clone(), job, lease, caller)
    }

    /// Finds tokens on a worker. The lease pays for them.
    pub async fn look_up(
        self: &Arc<Self>,
        lookup: Lookup,
        mut upload: Upload,
        receipt: &Receipt,
    ) -> Result<(Found, Lease), ApiError> {
        let bytes = self.replies.total_bytes().min(size_of::<u32>() * self.config.limits.max_model_len);
        let lease = match upload.room.reply.take().or_else(|| self.replies.try_lease(bytes)) {
            Some(lease) => lease,
            None => {
                receipt.put_back(bytes).await;
                self.reply_room(bytes).await?
            }
        };
        receipt.take();
        let find = move |state: &Self, body: &[u8]| look_up(lookup, body, &state.text, &state.config);
        Ok((self.work_on(&Arc::new(upload), find).await?, lease))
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

    pub async fn reply_room(&self, bytes: usize) -> Result<Lease, ApiError> {
        tokio::select! {
            lease = self.replies.lease(bytes) => Ok(lease),
            error = self.closed() => Err(error),
        }
    }

    /// The workers are the text helper's lanes, so large bodies and slow templates wait only for their own kind.
    async fn work_on<T: Send + 'static>(
        self: &Arc<Self>,
        upload: &Arc<Upload>,
        mut work: impl FnMut(&Self, &[u8]) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let (state, upload) = (self.clone(), upload.clone());
        on_lane(&self.text.fence, TIME_PER_BYTE * upload.bytes.len() as u32, move || work(&state, &upload.bytes))
            .await?
    }

    fn try_admit(&self, route: Api, body: &[u8], held: &mut Option<Lease>) -> Result<Attempt, ApiError> {
        let job = parse(route, body, &self.text, &self.config)?;
        let requests = job.prompts.iter().map(|prompt| &prompt.request);
        let guides = job.grammar.as_ref().map_or(0, |source| source.reserved_bytes(requests, self.config.limits.vocab));
        let (bytes, total) = (reserved_bytes(&job, &self.text.spellings) + guides, self.replies.total_bytes());
        if bytes > total {
            return Err(ApiError::bad_request(format!(
                "the reply could take {bytes} bytes, and the server has {total} for all replies (--reply-memory); \
                 lower `max_tokens`, `n`, the number of logprobs or the number of prompts"
            )));
        }
        let lease = held.take().filter(|lease| lease.covers(bytes)).or_else(|| self.replies.try_lease(bytes));
        Ok(lease.map_or(Attempt::Short { bytes }, |lease| Attempt::Granted(job.into(), lease)))
    }
}

pub(crate) fn unix_seconds() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs())
}

/// One thread, since the cores belong to the kernels.
fn runtime() -> std::io::Result<Runtime> {
    Builder::new_current_thread().enable_all().build()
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
