//! The bodies that load and unload adapters.

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::Deserialize;

use super::body::Body;
use crate::{ApiError, Limits};

/// Room for the longest name and path.
const BODY_BYTES_MAX: usize = 4096;

#[derive(Clone, Copy)]
pub enum AdapterRoute {
    Load,
    Unload,
}

pub struct AdapterChange {
    pub name: String,
    /// `None` unloads it.
    pub path: Option<String>,
    pub base: Option<String>,
    pub may_replace: bool,
}

#[derive(Deserialize, JsonSchema)]
struct LoadFields {
    lora_name: String,
    /// A folder on the server, or an id on the Hub.
    lora_path: String,
    /// The model that it is for, where several have slots.
    base_model_name: Option<String>,
    /// Whether it may replace an adapter of the same name.
    load_inplace: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
struct UnloadFields {
    lora_name: String,
}

impl AdapterRoute {
    /// On the thread that serves the connections, so only a small body will do.
    pub fn read(self, body: &[u8], limits: &Limits) -> Result<AdapterChange, ApiError> {
        if body.len() > BODY_BYTES_MAX {
            return Err(ApiError::bad_request(format!("this route takes a body of at most {BODY_BYTES_MAX} bytes")));
        }
        let body = Body::new(body, limits)?;
        Ok(match self {
            Self::Load => {
                let LoadFields { lora_name, lora_path, base_model_name: base, load_inplace } = body.read()?;
                AdapterChange { name: lora_name, path: Some(lora_path), base, may_replace: load_inplace == Some(true) }
            }
            Self::Unload => AdapterChange {
                name: body.read::<UnloadFields>()?.lora_name,
                path: None,
                base: None,
                may_replace: false,
            },
        })
    }

    pub fn body_schema(self, generator: &mut SchemaGenerator) -> Schema {
        match self {
            Self::Load => generator.subschema_for::<LoadFields>(),
            Self::Unload => generator.subschema_for::<UnloadFields>(),
        }
    }
}
