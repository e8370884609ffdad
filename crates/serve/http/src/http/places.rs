//! The limited places for requests that have buffers, and the queue of those that wait in their sockets.
//!
//! A large upload takes room for its body first, and then a place. Any other request takes a place, and then room. One that
//! has been put back takes its seat or room for its reply before either.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use hyper::StatusCode;
use tokio::sync::{Notify, Semaphore, SemaphorePermit};
use tokio::time::{sleep, timeout};

use super::arrival::BodyKind;
use crate::budget::{QUEUE_BYTES, QUEUED_BYTES, SMALL_BODY_BYTES, SPARE_PLACES, WHOLE_BODIES_BYTES};
use crate::pool::{Counted, Lease, Pool};
use crate::{ApiError, ServerLimits};

/// An upload that pauses for longer gives way to one that waits for its room.
pub const PAUSE: Duration = Duration::from_secs(1);
/// A reply in a spare place is ready at once, so one that has not left after this long is not being read.
const SPARE_TIME: Duration = Duration::from_millis(250);
/// Each holds a place.
const LARGE_UPLOADS_MAX: usize = 32;

pub struct Places {
    limits: ServerLimits,
    places: Semaphore,
    /// For requests that are answered at once, so that a full server still answers `/health`, and says 429.
    spare: Semaphore,
    /// What the sockets hold of requests that wait for a place, and of uploads that wait for room.
    queue: Pool,
    upload_queue: Pool,
    whole_bodies: Pool,
    uploads: Pool,
    /// Room for one more upload, which goes to the newest. So it does not wait for each stalled one to be found out.
    express: Pool,
    express_freed: Arc<Notify>,
    /// For large bodies with images. Other uploads never wait for these.
    large_uploads: Pool,
    open: AtomicUsize,
    waiting: AtomicUsize,
    waiting_uploads: AtomicUsize,
    waiting_large_uploads: AtomicUsize,
    waiting_for_spare: AtomicUsize,
}

/// Held until the reply has left.
pub struct Place<'a> {
    _permit: SemaphorePermit<'a>,
    /// `None` in a spare place.
    open: Option<Counted<'a>>,
}

/// Pays for a body, until it has been parsed.
#[derive(Default)]
pub struct BodyRoom {
    pub bytes: usize,
    /// It is among those for bodies with images.
    pub is_large: bool,
    /// What the request has waited for since it was put back.
    pub awaited: Option<Lease>,
    lease: Option<Lease>,
    freed: Option<Arc<Notify>>,
}

impl Places {
    pub fn new(limits: ServerLimits) -> Self {
        let body_bytes = limits.roomiest.upload_bytes();
        Self {
            limits,
            places: Semaphore::new(limits.places),
            spare: Semaphore::new(SPARE_PLACES),
            queue: Pool::new(QUEUE_BYTES),
            upload_queue: Pool::new(QUEUE_BYTES),
            whole_bodies: Pool::new(WHOLE_BODIES_BYTES),
            uploads: Pool::new(limits.uploads_bytes - body_bytes),
            express: Pool::new(body_bytes),
            express_freed: Arc::default(),
            large_uploads: Pool::new(limits.images.map_or(0, |images| images.bodies_bytes())),
            open: AtomicUsize::new(0),
            waiting: AtomicUsize::new(0),
            waiting_uploads: AtomicUsize::new(0),
            waiting_large_uploads: AtomicUsize::new(0),
            waiting_for_spare: AtomicUsize::new(0),
        }
    }

    /// Waits for a request's turn. One that is refused gets a place too, in which to be told.
    pub async fn take(
        &self,
        body: BodyKind,
        awaited: Option<Pin<&mut impl Future<Output = Lease>>>,
    ) -> (Place<'_>, Result<BodyRoom, ApiError>) {
        let room = match body {
            BodyKind::Unwanted => Ok(BodyRoom::default()),
            BodyKind::Late => Err(self.late()),
            _ => match self.take_with_room(body, awaited).await {
                Ok((place, room)) => return (place, Ok(room)),
                Err(refusal) => Err(refusal),
            },
        };
        (self.take_spare().await, room)
    }

    pub async fn take_spare(&self) -> Place<'_> {
        let _waiting = Counted::new(&self.waiting_for_spare);
        Place { _permit: self.spare.acquire().await.expect("it is never closed"), open: None }
    }

    /// Ends when a spare place must be given up, because its reply is stuck and another request waits for it.
    pub async fn reclaim(&self, place: &Place<'_>) {
        if place.open.is_some() {
            return std::future::pending().await;
        }
        sleep(SPARE_TIME).await;
        while self.waiting_for_spare.load(Relaxed) == 0 {
            sleep(SPARE_TIME).await;
        }
    }

    /// Requests with a body, from their arrival to the end of their replies.
    pub fn open(&self) -> usize {
        self.open.load(Relaxed)
    }

    pub fn waiting(&self) -> usize {
        self.waiting.load(Relaxed)
    }

    /// Whether an upload that has fallen behind keeps another out.
    pub fn is_upload_waiting(&self, room: &BodyRoom) -> bool {
        if room.is_large { &self.waiting_large_uploads } else { &self.waiting_uploads }.load(Relaxed) > 0
    }

    /// For a body of unknown length that turns out to be large. It holds a place, which those that have the room may be
    /// waiting for, so it soon gives up.
    pub async fn enlarge(&self, room: &mut BodyRoom) -> Result<(), ApiError> {
        if !room.is_large && self.limits.body_bytes() > self.limits.roomiest.body_bytes() {
            let mut large = BodyRoom::new(self.limits.body_bytes(), true);
            timeout(2 * PAUSE, self.make_room(&mut large)).await.map_err(|_| self.busy())?;
            *room = large;
        }
        Ok(())
    }

    pub fn late(&self) -> ApiError {
        let time = self.limits.caps.client_time;
        ApiError::new(StatusCode::REQUEST_TIMEOUT, format!("the body did not arrive within {time:?}"))
    }

    async fn take_with_room(
        &self,
        body: BodyKind,
        awaited: Option<Pin<&mut impl Future<Output = Lease>>>,
    ) -> Result<(Place<'_>, BodyRoom), ApiError> {
        let bytes = match body {
            BodyKind::Streamed(Some(bytes)) | BodyKind::Pictured(bytes) => {
                self.limits.check_body_size(bytes).map(|()| bytes)?
            }
            BodyKind::Whole(bytes) => bytes,
            _ => self.limits.roomiest.body_bytes(),
        };
        if self.limits.caps.queued_requests.is_some_and(|queued| self.open() >= self.limits.sequences + queued) {
            return Err(self.busy());
        }
        let is_large = match body {
            BodyKind::Whole(_) => false,
            // A long context allows text as large as a photo, and photos wait long for their files' room.
            BodyKind::Pictured(_) if self.limits.images.is_some_and(|images| bytes <= images.body_bytes()) => true,
            _ => bytes > self.limits.roomiest.body_bytes(),
        };
        let (open, mut room) = (Counted::new(&self.open), BodyRoom::new(bytes, is_large));
        if let Some(awaited) = awaited {
            room.awaited = Some(self.in_queue(&self.queue, bytes, Duration::ZERO, awaited).await?);
        }
        let _waiting = Counted::new(&self.waiting);
        if !matches!(body, BodyKind::Whole(_)) {
            // The queue may be full of stalled uploads, and then the express room is free again after a pause.
            self.in_queue(&self.upload_queue, bytes, 2 * PAUSE, pin!(self.make_room(&mut room))).await?;
        }
        let permit = self.in_queue(&self.queue, bytes, Duration::ZERO, pin!(self.places.acquire())).await?;
        let permit = permit.expect("it is never closed");
        if room.lease.is_none() && bytes > SMALL_BODY_BYTES {
            room.lease = Some(self.whole_bodies.lease(bytes).await);
        }
        Ok((Place { _permit: permit, open: Some(open) }, room))
    }

    /// A full queue refuses a request whose turn has not come within `grace`. The operator's count, where there is one,
    /// takes the place of the limit in bytes.
    async fn in_queue<T>(
        &self,
        queue: &Pool,
        bytes: usize,
        grace: Duration,
        turn: Pin<&mut impl Future<Output = T>>,
    ) -> Result<T, ApiError> {
        let lease = queue.try_lease(bytes.clamp(*QUEUED_BYTES.start(), *QUEUED_BYTES.end()));
        let may_wait = lease.is_some() || self.limits.caps.queued_requests.is_some();
        tokio::select! {
            biased;
            turn = turn => Ok(turn),
            () = sleep(grace), if !may_wait => Err(self.busy()),
        }
    }

    async fn make_room(&self, room: &mut BodyRoom) {
        if room.is_large {
            let _waiting = Counted::new(&self.waiting_large_uploads);
            let bytes = room.bytes.max(self.large_uploads.total_bytes() / LARGE_UPLOADS_MAX);
            room.lease = Some(self.large_uploads.lease(bytes).await);
            return;
        }
        let _waiting = Counted::new(&self.waiting_uploads);
        let express = async {
            loop {
                match self.express.try_lease(self.express.total_bytes()) {
                    Some(lease) => return lease,
                    None => self.express_freed.notified().await,
                }
            }
        };
        // However small they are, uploads hold only a few of the places.
        let bytes = room.bytes.max(self.limits.roomiest.body_bytes() / 4);
        (room.lease, room.freed) = tokio::select! {
            biased;
            lease = self.uploads.lease(bytes) => (Some(lease), None),
            lease = express => (Some(lease), Some(self.express_freed.clone())),
        };
    }

    fn busy(&self) -> ApiError {
        let message = format!("{} requests are open already; try again soon", self.open());
        ApiError::new(StatusCode::TOO_MANY_REQUESTS, message)
    }
}

impl BodyRoom {
    fn new(bytes: usize, is_large: bool) -> Self {
        Self { bytes, is_large, awaited: None, lease: None, freed: None }
    }

    /// A large room gives back what its body does not fill.
    pub fn shrink(&mut self, bytes: usize) {
        if let Some(lease) = self.lease.as_mut().filter(|_| self.is_large) {
            lease.shrink(bytes);
        }
    }
}

impl Drop for BodyRoom {
    fn drop(&mut self) {
        self.lease = None;
        if let Some(freed) = &self.freed {
            freed.notify_last();
        }
    }
}
