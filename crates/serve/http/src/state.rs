//! What all requests share.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use hyper::StatusCode;
use hyper::body::Bytes;
use plimsoll_fence::Fence;
use plimsoll_request::Wakefulness;
use tokio::sync::{Mutex, Semaphore, watch};

use crate::error::Interruption;
use crate::http::{Places, SLEEP_ORDERS_MAX, Wanted};
use crate::images::ImageStore;
use crate::metrics::{ModelReading, ServerMetrics};
use crate::model::ServedModel;
use crate::pool::{Lease, Seats, TieredPool};
use crate::{ApiError, ServerConfig, ServerLimits};

const HEALTH_PERIOD: Duration = Duration::from_millis(100);

pub(crate) struct State {
    /// At least one. They have one engine between them, and share the helpers.
    pub models: Vec<Arc<ServedModel>>,
    pub config: ServerConfig,
    pub limits: ServerLimits,
    pub started_unix_s: u64,
    pub metrics: ServerMetrics,
    pub places: Places,
    /// Each model's share of those.
    pub seats: Vec<Seats>,
    /// The OpenAPI document, once it has been asked for.
    pub openapi: OnceLock<Bytes>,
    pub sleep_orders: Semaphore,
    /// Held through the load of an adapter: the ledger has room for one at a time, and names must not clash.
    pub adapter_turn: Arc<Mutex<()>>,
    draining: watch::Sender<bool>,
    pub replies: TieredPool,
    /// Unless no model takes images.
    pub images: Option<Arc<ImageStore>>,
    closing: watch::Sender<Option<ApiError>>,
}

impl State {
    pub fn new(models: Vec<Arc<ServedModel>>, config: ServerConfig) -> std::io::Result<Self> {
        let each = Vec::from_iter(models.iter().map(|model| model.config.limits));
        let (limits, images) = (ServerLimits::of(&each), ImageStore::start(&each, &config.media)?);
        let seats = |model: &Arc<ServedModel>| Seats::new(model.config.limits.running_places() + limits.extra_seats);
        Ok(Self {
            seats: models.iter().map(seats).collect(),
            models,
            config,
            limits,
            sleep_orders: Semaphore::new(SLEEP_ORDERS_MAX),
            adapter_turn: Arc::default(),
            metrics: ServerMetrics::default(),
            places: Places::new(limits),
            openapi: OnceLock::new(),
            draining: watch::Sender::new(false),
            started_unix_s: unix_seconds(),
            replies: TieredPool::new(limits.replies_bytes, limits.small_replies_bytes),
            images,
            closing: watch::Sender::new(None),
        })
    }

    /// For the metrics and the status line. Requests that have not been read count as the first model's.
    pub fn model_readings(&self) -> Vec<ModelReading<'_>> {
        let deferred = self.replies.waiting() + self.images.as_ref().map_or(0, |images| images.files.waiting());
        let reading = |(index, model): (usize, _)| {
            let ServedModel { metrics, engine, config, .. } = Arc::as_ref(model);
            let [unread, deferred] = [self.places.waiting(), deferred].map(|all| if index == 0 { all } else { 0 });
            let unread = unread + self.seats[index].waiting();
            let (adapters, kv_blocks) = (&config.adapters, config.kv_blocks);
            ModelReading { metrics, adapters, stats: engine.stats(), kv_blocks, unread, deferred }
        };
        self.models.iter().enumerate().map(reading).collect()
    }

    /// Before a stream begins, so that the refusal has its status.
    pub fn refuse_if_asleep(&self) -> Result<(), ApiError> {
        let is_asleep = self.config.sleep.as_ref().is_some_and(|engine| engine.wakefulness() == Wakefulness::Asleep);
        if is_asleep { Err(ApiError::unavailable(Wakefulness::REFUSAL)) } else { Ok(()) }
    }

    /// An error while any part that requests need is gone or stuck.
    pub fn health(&self) -> Result<(), ApiError> {
        self.models[0].engine.health()?;
        let failure = self.fences().try_for_each(Fence::health);
        failure.map_err(|reason| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, reason))
    }

    pub fn memory(&self) -> serde_json::Value {
        let mut body = (self.config.memory)(&Vec::from_iter(self.fences().map(Fence::footprint)));
        let (models, measured) = (self.model_readings(), &mut body["measured"]);
        let sum = |count: fn(&ModelReading) -> u64| models.iter().map(count).sum::<u64>();
        // Models have blocks of different sizes, so these two are in those of the first that has any.
        let blocks = models.iter().map(|model| model.kv_blocks).find(|&blocks| blocks > 0).unwrap_or(0);
        let used =
            models.iter().map(|it| (it.stats.kv_blocks_used * u64::from(blocks)).div_ceil(it.kv_blocks.max(1).into()));
        measured["kv_blocks"] = blocks.into();
        measured["kv_blocks_used"] = used.sum::<u64>().min(blocks.into()).into();
        measured["requests_running"] = sum(|model| model.stats.running).into();
        measured["requests_waiting"] = sum(|model| model.waiting()).into();
        measured["prompt_tokens"] = sum(|model| model.stats.prompt_tokens).into();
        measured["generated_tokens"] = sum(|model| model.stats.generated_tokens).into();
        body
    }

    /// Its lanes are also the workers that parse and tokenise.
    pub fn text_fence(&self) -> &Fence {
        &self.models[0].text.fence
    }

    pub fn fences(&self) -> impl Iterator<Item = &Fence> {
        let grammars = self.models.iter().find_map(|model| model.grammars.as_ref());
        let images = self.images.as_ref().map(|images| &*images.fence);
        [self.text_fence()].into_iter().chain(grammars.map(|grammars| &*grammars.fence)).chain(images)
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
            match self.models[0].engine.health() {
                Ok(()) => tokio::time::sleep(HEALTH_PERIOD).await,
                Err(stopped) => return stopped,
            }
        }
    }

    pub async fn lease(&self, wanted: Wanted) -> Lease {
        match wanted {
            Wanted::Seat(model) => self.seats[model].take().await,
            Wanted::ReplyBytes(bytes) => self.replies.lease(bytes).await,
        }
    }
}

pub(crate) fn unix_seconds() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs())
}
