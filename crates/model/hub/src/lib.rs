//! Model folders, the Hugging Face Hub, and files of weights.

mod adapter;
mod address;
mod downloads;
mod error;
mod gguf;
mod header;
mod hub;
mod json;
mod location;
mod mistral;
mod names;
mod opening;
mod processor;
mod ranked;
mod sentence;
mod source;
mod text;
mod tokens;
mod weights;

pub use adapter::{SavedAdapter, adapter_folder};
pub use address::plain_name;
pub use downloads::{Download, DownloadState, downloads};
pub use error::Error;
pub use hub::{HubSettings, WebClient, WebError, WebFile};
pub use json::read_object;
pub use names::is_hub_id;
pub use source::{Source, TextFile, TextFiles};
pub use text::{decoded, read_text, text_of};
pub use weights::{Dtype, Weights};

const CONFIG: &str = "config.json";
const ADAPTER_CONFIG: &str = "adapter_config.json";
