//! A request to a model that pools, while the engine works on it. The network thread is woken once, at its end.

use std::sync::Arc;
use std::time::Instant;

use plimsoll_request::{Event, Sink};
use tokio::sync::oneshot;

use crate::ApiError;
use crate::http::{AccessLine, TokenTally};
use crate::metrics::FinishReason;
use crate::model::ServedModel;
use crate::parse::{PoolShape, PoolWork};
use crate::pool::Lease;

/// All that a reply is made of.
pub struct PooledRows {
    /// The head's row for each input. Every value is finite.
    values: Vec<f32>,
    width: usize,
    pub shape: PoolShape,
    pub documents: Vec<Box<str>>,
    pub prompt_tokens: usize,
    _lease: Arc<Lease>,
}

struct RowCollector {
    values: Vec<f32>,
    width: usize,
    inputs: usize,
    done: Option<oneshot::Sender<Result<Vec<f32>, ApiError>>>,
    /// The engine holds the tokens until it drops this.
    _lease: Arc<Lease>,
}

/// Dropping the future cancels the work.
pub async fn run(
    model: &ServedModel,
    job: PoolWork,
    lease: Lease,
    arrived: Instant,
    line: &AccessLine,
) -> Result<PooledRows, ApiError> {
    let PoolWork { request, shape, documents, .. } = job;
    let width = model.config.limits.pooled_width.expect("only a model that pools admits inputs");
    let (inputs, prompt_tokens, lease) = (request.inputs.len(), request.tokens.len(), Arc::new(lease));
    let (values, (done, outcome)) = (Vec::with_capacity(inputs * width), oneshot::channel());
    let collector = RowCollector { values, width, inputs, done: Some(done), _lease: lease.clone() };
    let tally = TokenTally {
        prompt_tokens,
        cached_tokens: 0,
        completion_tokens: 0,
        first_token: None,
        open_choices: 1,
        finish_reason: None,
    };
    line.note_tally(tally);
    let sink = model.metrics.requests.watch_prompt(prompt_tokens, arrived, Box::new(collector));
    let _ticket = model.engine.pool(request, sink)?;
    let values = outcome.await.map_err(|_| ApiError::engine_failed("the engine dropped the request"))??;
    model.metrics.finished(FinishReason::Stop, 1);
    line.note_tally(TokenTally { open_choices: 0, finish_reason: Some(FinishReason::Stop), ..tally });
    Ok(PooledRows { values, width, shape, documents, prompt_tokens, _lease: lease })
}

impl PooledRows {
    pub fn rows(&self) -> std::slice::ChunksExact<'_, f32> {
        self.values.chunks_exact(self.width)
    }
}

impl Sink for RowCollector {
    fn send(&mut self, event: Event) {
        let outcome = match event {
            // Without an early exit, this is vectorised.
            Event::Pooled(row) if row.iter().fold(true, |all, value| all & value.is_finite()) => {
                return self.values.extend(row);
            }
            Event::Pooled(_) => Err(ApiError::engine_failed(format_args!(
                "the model gave NaN or infinity for input {}; its weights may be damaged, or too coarsely quantised",
                self.values.len() / self.width
            ))),
            Event::Finished { .. } if self.values.len() == self.inputs * self.width => {
                Ok(std::mem::take(&mut self.values))
            }
            Event::Finished { .. } => Err(ApiError::engine_failed("the engine gave no row for some inputs")),
            Event::Failed(failure) => Err((&failure).into()),
            _ => return,
        };
        self.done.take().map(|done| done.send(outcome));
    }
}
