//! What the server says about itself.

use schemars::JsonSchema;
use serde::Serialize;

use crate::Object;
use crate::state::State;

#[derive(Serialize, JsonSchema)]
pub struct ModelList {
    pub object: &'static str,
    pub data: Vec<ModelCard>,
}

#[derive(Serialize, JsonSchema)]
pub struct ModelCard {
    id: String,
    object: &'static str,
    created: u64,
    owned_by: &'static str,
    root: String,
    max_model_len: usize,
    /// The routes that run this model.
    routes: &'static [&'static str],
    /// What the model's files or the operator give for sampling fields that a request leaves out.
    default_sampling: Object,
}

#[derive(Serialize, JsonSchema)]
pub struct Health {
    pub status: &'static str,
}

#[derive(Serialize, JsonSchema)]
pub struct ServerLoad {
    /// Requests that are waiting or running.
    pub server_load: usize,
}

#[derive(Serialize, JsonSchema)]
pub struct ServerVersion {
    pub version: &'static str,
}

impl ModelCard {
    pub fn new(state: &State, name: &str) -> Self {
        Self {
            id: name.into(),
            object: "model",
            created: state.started_unix_s,
            owned_by: "plimsoll",
            root: state.config.root.clone(),
            max_model_len: state.config.limits.max_model_len,
            routes: state.text.service().routes,
            default_sampling: state.text.default_sampling(),
        }
    }
}
