//! What all requests share.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use hyper::StatusCode;
use hyper::body::Bytes;
use parking_lot::Mutex;
use plimsoll_fence::Fence;
use plimsoll_request::{Engine, Stats};
use tokio::sync::watch;

use crate::error::Interruption;
use crate::http::Places;
use crate::metrics::{ModelMetrics, ModelReading, ServerMetrics};
use crate::pool::{Lease, Replies};
use crate::{ApiError, ServerConfig, Text};

const HEALTH_PERIOD: Duration = Duration::from_millis(100);

pub(crate) struct State {
    pub engine: Arc<dyn Engine>,
    pub text: Text,
    pub model_metrics: Arc<ModelMetrics>,
    pub config: ServerConfig,
    pub started_unix_s: u64,
    pub metrics: ServerMetrics,
    pub places: Places,
    /// The OpenAPI document, once it has been asked for.
    pub openapi: OnceLock<Bytes>,
    seeds: Mutex<fastrand::Rng>,
    draining: watch::Sender<bool>,
    pub replies: Replies,
    closing: watch::Sender<Option<ApiError>>,
}

impl State {
    pub fn new(engine: Arc<dyn Engine>, text: Text, config: ServerConfig) -> Self {
        let (limits, name) = (config.limits, config.served_names.first().unwrap_or(&config.root));
        Self {
            engine,
            text,
            model_metrics: Arc::new(ModelMetrics::new(name, limits.max_model_len)),
            seeds: Mutex::new(config.seed.map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed)),
            config,
            metrics: ServerMetrics::default(),
            places: Places::new(limits),
            openapi: OnceLock::new(),
            draining: watch::Sender::new(false),
            started_unix_s: unix_seconds(),
            replies: Replies::new(&limits),
            closing: watch::Sender::new(None),
        }
    }

    pub fn model_name(&self) -> &str {
        &self.model_metrics.name
    }

    /// For the metrics and the status line.
    pub fn model_readings(&self) -> Vec<ModelReading<'_>> {
        vec![ModelReading {
            adapters: &self.config.adapters,
            metrics: &self.model_metrics,
            stats: self.engine.stats(),
            kv_blocks: self.config.kv_blocks,
            unread: self.places.waiting(),
            deferred: self.replies.waiting(),
            helper_exits: self.fences().map(Fence::endings).sum(),
        }]
    }

    /// An error while any part that requests need is gone or stuck.
    pub fn health(&self) -> Result<(), ApiError> {
        self.engine.health()?;
        let failure = self.fences().try_for_each(Fence::health);
        failure.map_err(|reason| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, reason))
    }

    pub fn memory(&self) -> serde_json::Value {
        let mut body = (self.config.memory)(&Vec::from_iter(self.fences().filter_map(Fence::process_id)));
        let (stats, measured) = (self.engine.stats(), &mut body["measured"]);
        measured["kv_blocks"] = self.config.kv_blocks.into();
        measured["requests_running"] = stats.running.into();
        measured["requests_waiting"] = self.waiting(&stats).into();
        measured["prompt_tokens"] = stats.prompt_tokens.into();
        measured["generated_tokens"] = stats.generated_tokens.into();
        body
    }

    /// In the engine, for reply memory, or in their sockets.
    pub fn waiting(&self, stats: &Stats) -> u64 {
        stats.waiting + (self.replies.waiting() + self.places.waiting()) as u64
    }

    pub fn fences(&self) -> impl Iterator<Item = &Fence> {
        [&*self.text.fence].into_iter().chain(self.text.grammars.as_ref().map(|grammars| &*grammars.fence))
    }

    pub fn next_seed(&self) -> u64 {
        self.seeds.lock().u64(..)
    }

    pub fn start_draining(&self) {
        self.draining.send_replace(true);
    }

    pub fn is_draining(&self) -> bool {
        *self.draining.borrow()
    }

    pub async fn draining(&self) {
        self.draining.subscribe().wait_for(|&draining| draining).await.expect("the sender outlives this borrow");
    }

    /// Ends every open request with `error`.
    pub fn close(&self, error: ApiError) {
        self.start_draining();
        self.closing.send_replace(Some(error));
    }

    pub fn closing_cause(&self) -> Option<Interruption> {
        self.closing.borrow().as_ref()?.interruption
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
}

pub(crate) fn unix_seconds() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs())
}
