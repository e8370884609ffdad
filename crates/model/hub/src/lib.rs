//! Model folders, the Hugging Face Hub, and safetensors files.

mod error;
mod header;
mod hub;
mod json;
mod names;
mod source;
mod weights;

pub use error::Error;
pub use hub::HubSettings;
pub use source::Source;
pub use weights::{Dtype, Weights};

const CONFIG: &str = "config.json";
