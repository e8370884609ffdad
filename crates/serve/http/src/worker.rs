//! Work that runs on a lane of a fence, for a request that waits for it.

use std::sync::Arc;
use std::time::Duration;

use hyper::StatusCode;
use parking_lot::Mutex;
use plimsoll_fence::{Breach, Fence, Flow, Stage};
use plimsoll_request::EngineError;
use tokio::sync::oneshot;

use crate::ApiError;
use crate::error::Interruption;

/// Runs `work`, from its start again if one of its calls is interrupted. If the request leaves before a lane is free,
/// `work` is dropped with it.
pub async fn on_lane<T: Send + 'static>(
    fence: &Fence,
    expected: Duration,
    work: impl FnMut() -> T + Send + 'static,
) -> Result<T, ApiError> {
    let (work, (sender, outcome)) = (Arc::new(Mutex::new(work)), oneshot::channel());
    let (lent, mut sender) = (Arc::downgrade(&work), Some(sender));
    fence.spawn(Stage::New, expected, move |fence| {
        let Some(work) = lent.upgrade() else { return Flow::Done };
        let outcome = work.lock()();
        if fence.is_interrupted() {
            return Flow::Again(expected);
        }
        drop(work);
        sender.take().map(|sender| sender.send(outcome));
        Flow::Done
    });
    outcome.await.map_err(|_| ApiError::internal("the request's worker has failed"))
}

impl From<&EngineError> for ApiError {
    fn from(failure: &EngineError) -> Self {
        match failure {
            EngineError::Request(reason) => Self::bad_request(reason).caused_by(Interruption::Grammar),
            EngineError::Server(reason) => Self::engine_failed(reason),
            EngineError::Unavailable(reason) => Self::unavailable(reason),
        }
    }
}

/// What a request hears when a call about its `field` has no reply.
pub fn refusal(field: &'static str, breach: &Breach) -> ApiError {
    match breach {
        Breach::Memory(_) | Breach::Time(_) | Breach::Crash => ApiError::field(field, breach),
        Breach::Busy | Breach::Interrupted => ApiError::new(StatusCode::TOO_MANY_REQUESTS, breach),
        Breach::Unavailable(_) => ApiError::new(StatusCode::SERVICE_UNAVAILABLE, breach),
    }
}
