//! Model folders, the Hugging Face Hub, and safetensors files.

mod error;
mod header;
mod hub;
mod json;
mod names;
mod source;
mod text;
mod weights;

pub use error::Error;
pub use hub::HubSettings;
pub use json::read_object;
pub use names::is_hub_id;
pub use source::Source;
pub use text::{decoded, read_text};
pub use weights::{Dtype, Weights};

const CONFIG: &str = "config.json";
