//! The front end, as its owner sees it.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Instant;

use serde::Serialize;
use serde_json::json;
use tokio::runtime::{Builder, Runtime};

use crate::generation::{Edit, End, Generation, SectionKind, warn_of_unread_calls};
use crate::http::{BodyRoom, Caller, Receipt, Upload};
use crate::model::ServedModel;
use crate::parse::Api;
use crate::state::State;
use crate::{ApiError, LoadError, ModelParts, Ports, ServeError, ServerConfig, http};

#[derive(Clone, Debug, Serialize)]
pub struct Message {
    pub role: String,
    pub content: String,
}

pub enum ChatPiece<'a> {
    Reasoning(&'a str),
    Answer(&'a str),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChatEnd {
    Done,
    /// The context's length, or `max_new_tokens`, cut it short.
    Length,
    Interrupted,
}

/// Turns text requests into work for an engine, over HTTP or by direct call.
pub struct FrontEnd(Arc<State>);

impl FrontEnd {
    pub fn new(models: Vec<ModelParts>, config: ServerConfig) -> Result<Self, LoadError> {
        models.iter().for_each(|model| warn_of_unread_calls(&model.text, &model.config));
        Ok(Self(Arc::new(State::new(ServedModel::all(models)?, config))))
    }

    /// Serves until SIGINT or SIGTERM, or until the engine stops, which is an error.
    pub fn serve(self, ports: Ports) -> Result<(), ServeError> {
        let runtime = runtime()?;
        let outcome = tokio::task::LocalSet::new().block_on(&runtime, http::serve(self.0, ports));
        runtime.shutdown_background();
        outcome
    }

    /// Answers a conversation as the first model would at `/v1/chat/completions`. `on_piece` may end the answer. With `catches_sigint`, so
    /// does that signal, which from then on no longer ends the process.
    pub fn chat(
        &self,
        messages: &[&Message],
        catches_sigint: bool,
        on_piece: &mut dyn FnMut(ChatPiece) -> ControlFlow<()>,
    ) -> Result<ChatEnd, ApiError> {
        let bytes = json!({"messages": messages}).to_string().into_bytes();
        let model = &self.0.models[0];
        model.config.limits.check_body_size(bytes.len())?;
        let upload = Upload { bytes, room: BodyRoom::default(), caller: Caller { arrived: Instant::now(), tenant: 0 } };
        runtime().map_err(ApiError::internal)?.block_on(async {
            // The runtime passes on a signal from before this answer while nobody listens.
            tokio::task::yield_now().await;
            tokio::select! {
                Ok(()) = tokio::signal::ctrl_c(), if catches_sigint => Ok(ChatEnd::Interrupted),
                end = async { relay(self.0.admit(model, Api::Chat, upload, &Receipt::default()).await?, on_piece).await } => end,
                stopped = self.0.engine_stopped() => Err(stopped.into()),
            }
        })
    }
}

/// One thread, since the cores belong to the kernels.
fn runtime() -> std::io::Result<Runtime> {
    Builder::new_current_thread().enable_all().build()
}

async fn relay(
    mut generation: Generation,
    on_piece: &mut dyn FnMut(ChatPiece) -> ControlFlow<()>,
) -> Result<ChatEnd, ApiError> {
    let mut end = ChatEnd::Done;
    while let Some(step) = generation.next().await? {
        end = if step.end == Some(End::Length) { ChatEnd::Length } else { ChatEnd::Done };
        for change in &step.changes {
            let piece = match &change.edit {
                Edit::Text(text) if change.kind == SectionKind::Reasoning => ChatPiece::Reasoning(text),
                Edit::Text(text) => ChatPiece::Answer(text),
                _ => continue,
            };
            if on_piece(piece).is_break() {
                return Ok(end);
            }
        }
    }
    Ok(end)
}
