//! The front end, as its owner sees it.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Instant;

use plimsoll_request::Engine;
use serde::Serialize;
use serde_json::json;
use tokio::runtime::{Builder, Runtime};

use crate::generation::{End, Generation, warn_of_unread_calls};
use crate::http::{BodyRoom, Caller, Receipt, Upload};
use crate::parse::Api;
use crate::state::State;
use crate::{ApiError, Ports, ServeError, ServerConfig, Text, http};

#[derive(Clone, Debug, Serialize)]
pub struct Message {
    pub role: String,
    pub content: String,
}

/// Turns text requests into work for an engine, over HTTP or by direct call.
pub struct FrontEnd(Arc<State>);

impl FrontEnd {
    pub fn new(engine: Arc<dyn Engine>, text: Text, config: ServerConfig) -> Self {
        warn_of_unread_calls(&text, &config);
        Self(Arc::new(State::new(engine, text, config)))
    }

    /// Serves until SIGINT or SIGTERM, or until the engine stops, which is an error.
    pub fn serve(self, ports: Ports) -> Result<(), ServeError> {
        let runtime = runtime()?;
        let outcome = tokio::task::LocalSet::new().block_on(&runtime, http::serve(self.0, ports));
        runtime.shutdown_background();
        outcome
    }

    /// Answers a conversation as `/v1/chat/completions` would. `on_text` gets each piece, and may end the answer.
    /// Returns whether the context's length, or the model's `max_new_tokens`, cut it short.
    pub fn chat(
        &self,
        messages: &[Message],
        on_text: &mut dyn FnMut(&str) -> ControlFlow<()>,
    ) -> Result<bool, ApiError> {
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

/// One thread, since the cores belong to the kernels.
fn runtime() -> std::io::Result<Runtime> {
    Builder::new_current_thread().enable_all().build()
}

async fn relay(mut generation: Generation, on_text: &mut dyn FnMut(&str) -> ControlFlow<()>) -> Result<bool, ApiError> {
    // The caller gets the text as the model wrote it, without the special tokens that only a parser needs.
    generation.job.syntax = Arc::default();
    let mut stopped_by_length = false;
    while let Some(step) = generation.next().await? {
        stopped_by_length = step.end == Some(End::Length);
        if !step.text.is_empty() && on_text(&step.text).is_break() {
            break;
        }
    }
    Ok(stopped_by_length)
}
