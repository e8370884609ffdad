//! A chat template, as the server holds it. The text helper renders it, in `jinja`.

use std::sync::Arc;

use plimsoll_fence::{Breach, Fence};
use serde::{Deserialize, Serialize};

use super::Capabilities;
use crate::Object;

const TRIAL_BYTES: usize = 64 << 10;

pub struct Template {
    fence: Arc<Fence>,
    source: String,
    /// As JSON.
    globals: String,
    pub capabilities: Capabilities,
}

#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
pub enum RenderError {
    #[error("its output is too long")]
    TooLong,
    #[error("{0}")]
    Failed(String),
    #[error("it {0}")]
    #[serde(skip)]
    Fenced(Breach),
}

/// The start of a message to the helper. The variables follow as JSON; without them, the source is only compiled.
#[derive(Serialize, Deserialize)]
pub struct Rendering<'a> {
    pub source: &'a str,
    pub globals: &'a str,
    pub bytes_max: usize,
}

impl Template {
    pub fn compile(fence: Arc<Fence>, source: &str, globals: Object) -> Result<Self, RenderError> {
        let (source, globals) = (source.to_owned(), serde_json::Value::from(globals).to_string());
        let template = Self { fence, source, globals, capabilities: Capabilities::default() };
        template.call(template.message(0))?;
        Ok(Self {
            capabilities: Capabilities::of(&|it| template.render(it, TRIAL_BYTES).ok(), &template.source),
            ..template
        })
    }

    pub fn render(&self, variables: &impl Serialize, bytes_max: usize) -> Result<String, RenderError> {
        let mut message = self.message(bytes_max);
        serde_json::to_writer(&mut message, variables).map_err(|error| RenderError::Failed(error.to_string()))?;
        self.call(message)
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    pub fn shows_role(&self, role: &str) -> bool {
        self.capabilities.shows_role(&|it| self.render(it, TRIAL_BYTES).ok(), role)
    }

    fn message(&self, bytes_max: usize) -> Vec<u8> {
        let rendering = Rendering { source: &self.source, globals: &self.globals, bytes_max };
        postcard::to_allocvec(&rendering).expect("texts and a number can be written")
    }

    fn call(&self, message: Vec<u8>) -> Result<String, RenderError> {
        let reply = self.fence.call(&message).map_err(RenderError::Fenced)?;
        drop(message);
        postcard::from_bytes(&reply).expect("the helper sends a result")
    }
}
