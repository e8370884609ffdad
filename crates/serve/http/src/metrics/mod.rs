//! `GET /metrics`, with vLLM's series under vLLM's names, and the status line.
//!
//! `model` has what belongs to one model, and `server` the rest.

mod adapters;
mod exposition;
mod families;
mod model;
mod page;
mod requests;
mod server;
mod status;

pub use self::exposition::Exposition;
pub use self::model::{FinishReason, ModelMetrics, ModelReading};
pub use self::page::page;
pub use self::server::ServerMetrics;
pub use self::status::log_status;
