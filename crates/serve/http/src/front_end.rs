//! The front end, as its owner sees it.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Instant;

use base64::display::Base64Display;
use base64::engine::general_purpose::STANDARD;
use serde::{Serialize, Serializer};
use tokio::runtime::{Builder, Runtime};

use crate::generation::{Edit, End, Generation, SectionKind, warn_of_unread_calls};
use crate::http::{BodyRoom, Caller, Receipt, Upload};
use crate::images::NO_IMAGES;
use crate::model::ServedModel;
use crate::parse::Api;
use crate::state::State;
use crate::{ApiError, LoadError, ModelParts, Ports, ServeError, ServerConfig, http};

#[derive(Clone)]
pub struct Message {
    pub role: String,
    pub content: String,
    /// Their files. They come before the text.
    pub images: Vec<Vec<u8>>,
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
        Ok(Self(Arc::new(State::new(ServedModel::all(models)?, config)?)))
    }

    /// Serves until SIGINT or SIGTERM, or until the engine stops, which is an error.
    pub fn serve(self, ports: Ports) -> Result<(), ServeError> {
        let runtime = runtime()?;
        let outcome = tokio::task::LocalSet::new().block_on(&runtime, http::serve(self.0, ports));
        runtime.shutdown_background();
        outcome
    }

    /// The most that the files of a conversation's images may have. The error says why the first model takes none.
    pub fn image_bytes(&self) -> Result<usize, &str> {
        let config = &self.0.models[0].config;
        let shares = config.processor.as_ref().map_err(String::as_str).map(|_| self.0.limits.images)?;
        shares.map(|shares| shares.request_bytes()).ok_or(NO_IMAGES)
    }

    /// Answers a conversation as the first model would at `/v1/chat/completions`. `on_piece` may end the answer. With `catches_sigint`, so
    /// does that signal, which from then on no longer ends the process.
    pub fn chat(
        &self,
        messages: &[&Message],
        catches_sigint: bool,
        on_piece: &mut dyn FnMut(ChatPiece) -> ControlFlow<()>,
    ) -> Result<ChatEnd, ApiError> {
        let (state, model, receipt) = (&self.0, &self.0.models[0], Receipt::default());
        let image_bytes = messages.iter().flat_map(|message| &message.images).map(|file| file.len().div_ceil(3) * 4);
        state.limits.check_body_size(image_bytes.sum())?;
        let bytes = body_of(messages);
        state.limits.check_body_size(bytes.len())?;
        let caller = Caller { arrived: Instant::now(), tenant: 0 };
        let upload = Upload { bytes, room: BodyRoom::default(), caller, images: None };
        let answer = async {
            let upload = state.take_images(model.config.limits, upload, &receipt).await?;
            relay(state.admit(model, Api::Chat, upload, &receipt).await?, on_piece).await
        };
        runtime().map_err(ApiError::internal)?.block_on(async {
            // The runtime passes on a signal from before this answer while nobody listens.
            tokio::task::yield_now().await;
            tokio::select! {
                Ok(()) = tokio::signal::ctrl_c(), if catches_sigint => Ok(ChatEnd::Interrupted),
                end = answer => end,
                stopped = self.0.engine_stopped() => Err(stopped.into()),
            }
        })
    }
}

/// Each file is encoded straight into the body, which is its only copy.
fn body_of(messages: &[&Message]) -> Vec<u8> {
    #[derive(Serialize)]
    #[serde(untagged)]
    enum Part<'a> {
        Image {
            #[serde(serialize_with = "data_url")]
            image_url: &'a [u8],
        },
        Text(&'a str),
    }
    #[derive(Serialize)]
    struct Turn<'a> {
        role: &'a str,
        content: Vec<Part<'a>>,
    }
    fn data_url<S: Serializer>(file: &&[u8], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("data:;base64,{}", Base64Display::new(file, &STANDARD)))
    }
    let turns = messages.iter().map(|Message { role, content, images }| {
        let images = images.iter().map(|file| Part::Image { image_url: file });
        Turn { role, content: images.chain([Part::Text(content)]).collect() }
    });
    serde_json::to_vec(&BTreeMap::from([("messages", Vec::from_iter(turns))])).expect("texts can be written")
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
