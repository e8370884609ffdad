//! What the operator has chosen for a front end.

use std::sync::Arc;
use std::time::Duration;

use plimsoll_fence::Footprint;
use plimsoll_parsers::{ReasoningFormat, ToolFormat};
use plimsoll_processor::Processor;
use plimsoll_request::Sleep;

use crate::{AdapterRegistry, Limits, MediaAccess};

/// Gives the body of `GET /memory`, from what is known of the helper processes.
pub type MemoryReport = Box<dyn Fn(&[Footprint]) -> serde_json::Value + Send + Sync>;

pub struct ModelConfig {
    /// The names that a request's `model` may have. Replies carry the first.
    pub served_names: Vec<String>,
    /// The Hub id or folder of the model, for `/v1/models`.
    pub root: String,
    /// Their names are models too.
    pub adapters: AdapterRegistry,
    pub limits: Limits,
    /// With the operator's options. It counts only if `limits` has images. The error is a sentence for a request that
    /// has one, such as "this model takes no images; send only text".
    pub processor: Result<Processor, String>,
    pub parsers: Parsers,
    /// Fixes the seeds that requests without one get, in their order of arrival.
    pub seed: Option<u64>,
    /// What it has when it holds the whole KV cache.
    pub kv_blocks: u32,
}

pub struct ServerConfig {
    pub access: Access,
    pub media: MediaAccess,
    /// How long open requests may go on after SIGTERM.
    pub drain_time: Duration,
    /// The prefix under which a proxy offers the routes. It is empty, or starts with a slash and does not end with one.
    pub root_path: String,
    /// Between two status lines. With none, there are no such lines.
    pub status_period: Option<Duration>,
    /// Without it, the routes for sleep are off.
    pub sleep: Option<Arc<dyn Sleep>>,
    pub memory: MemoryReport,
}

/// How answers are read. What is not chosen here is picked from the chat template.
#[derive(Clone, Copy, Debug, Default)]
pub struct Parsers {
    pub tool_calls: Option<ToolFormat>,
    pub reasoning: Option<ReasoningFormat>,
}

/// Who may use the server. It is not `Debug`, since it holds the keys.
#[derive(Default)]
pub struct Access {
    /// With none, everybody may.
    pub api_keys: Vec<String>,
    /// The only key for the routes that change the server, where there is one.
    pub operator_key: Option<String>,
    /// The sites whose pages may call the server, or `*`.
    pub allowed_origins: Vec<String>,
    /// Requests get no line in the log.
    pub quiet: bool,
}
