//! What a server's models share of the `front_end` line: each pool is as large as the neediest of them asks.

use crate::budget::{
    CONNECTION_BYTES, FIXED_BYTES, QUEUE_BYTES, QUEUED_BYTES, SPARE_PLACES, TEXT_LANES, WHOLE_BODIES_BYTES,
};
use crate::images::ImageShares;
use crate::{ApiError, Caps, Limits, tokenizer_bytes};

/// Places beyond `max_num_seqs`, for requests that are being prepared or are next in line.
const EXTRA_PLACES: usize = 64;
/// Connections beyond those of open requests. When there are more, idle ones are closed.
const IDLE_CONNECTIONS: usize = 384;
/// Bodies of the largest size that may be read at once. Beside a chat model, a model that pools gets fewer of its far
/// larger ones.
const UPLOADS: u64 = 4;
const MIXED_POOLING_UPLOADS: u64 = 2;

#[derive(Clone, Copy, Debug)]
pub struct ServerLimits {
    pub connections: usize,
    /// In the steps of all the models.
    pub(crate) sequences: usize,
    /// Requests that have been read, and so have buffers.
    pub(crate) places: usize,
    /// How many of them a model's requests may hold beyond those in its steps.
    pub(crate) extra_seats: usize,
    /// Those of the model that takes the largest bodies. They hold until a request's model is known.
    pub(crate) roomiest: Limits,
    pub(crate) uploads_bytes: u64,
    pub(crate) replies_bytes: u64,
    pub(crate) small_replies_bytes: u64,
    pub(crate) images: Option<ImageShares>,
    pub(crate) caps: Caps,
}

impl ServerLimits {
    /// There is at least one model, and all have the same caps.
    pub fn of(models: &[Limits]) -> Self {
        let roomiest = *models.iter().max_by_key(|model| model.body_bytes()).expect("a server has a model");
        let (caps, is_mixed) = (roomiest.caps, !models.iter().all(Limits::pools));
        let queued = caps.queued_requests.unwrap_or(EXTRA_PLACES + QUEUE_BYTES as usize / QUEUED_BYTES.start());
        let sequences: usize = models.iter().map(|model| model.max_num_seqs).sum();
        let uploads = |model: &Limits| if model.pools() && is_mixed { MIXED_POOLING_UPLOADS } else { UPLOADS };
        Self {
            connections: caps.connections.unwrap_or(sequences + queued + IDLE_CONNECTIONS),
            places: models.iter().map(Limits::running_places).sum::<usize>() + queued.min(EXTRA_PLACES),
            extra_seats: queued.min(EXTRA_PLACES) / models.len(),
            uploads_bytes: most(models, |model| uploads(model) * model.upload_bytes()),
            replies_bytes: most(models, Limits::replies_bytes),
            small_replies_bytes: most(models, Limits::small_replies_bytes),
            images: ImageShares::of(models),
            sequences,
            roomiest,
            caps,
        }
    }

    /// The largest body that is read at all.
    pub(crate) fn body_bytes(&self) -> usize {
        self.images.map_or(0, |images| images.body_bytes()).max(self.roomiest.body_bytes())
    }

    pub(crate) fn check_body_size(&self, bytes: usize) -> Result<(), ApiError> {
        match self.images.map(|images| images.body_bytes()) {
            Some(most) if most > self.roomiest.body_bytes() && bytes > most => {
                let fault = format_args!(
                    "the request is over the {most} bytes allowed with images (1/8 of --image-memory); send fewer \
                     or smaller ones"
                );
                Err(ApiError::too_large(fault))
            }
            Some(most) if bytes <= most => Ok(()),
            _ => self.roomiest.check_body_size(bytes),
        }
    }
}

/// The most memory that the front end takes, whatever its clients do.
pub fn front_end_bytes(models: &[Limits]) -> u64 {
    let server = ServerLimits::of(models);
    let connections = server.connections as u64 * CONNECTION_BYTES;
    let places = ((server.places + SPARE_PLACES) as u64).saturating_mul(server.roomiest.place_bytes());
    let bodies = WHOLE_BODIES_BYTES + server.uploads_bytes;
    let workers = TEXT_LANES as u64 * most(models, Limits::worker_bytes) + most(models, Limits::inline_bytes);
    let replies = server.replies_bytes.saturating_add(server.small_replies_bytes);
    let stages = [connections, places, bodies, workers, replies, most(models, Limits::grammar_traffic_bytes)];
    let each = models.iter().map(|model| tokenizer_bytes(model.vocab).saturating_add(model.own_grammar_bytes()));
    stages.into_iter().chain(each).fold(FIXED_BYTES, u64::saturating_add)
}

pub(crate) fn most(models: &[Limits], bytes: impl Fn(&Limits) -> u64) -> u64 {
    models.iter().map(bytes).max().unwrap_or(0)
}
