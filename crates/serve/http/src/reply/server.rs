//! What the server says about itself.

use std::sync::Arc;

use plimsoll_request::Adapter;
use schemars::JsonSchema;
use serde::Serialize;

use super::Pieces;
use crate::model::ServedModel;
use crate::state::State;
use crate::{ApiError, Object};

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
    /// Of an adapter: the model that it changes.
    parent: Option<String>,
    max_model_len: usize,
    /// The most images in one request. It is zero for a model that takes none.
    max_images: usize,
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

/// A [`ModelList`], a card at a time, since there may be hundreds of adapters.
pub fn models(state: Arc<State>) -> Pieces {
    Pieces::new(move |out| async move {
        let state = &*state;
        let cards = state.models.iter().flat_map(|model| {
            let own = model.config.served_names.iter().map(|name| ModelCard::new(state, model, name));
            own.chain(model.config.adapters.all().map(|adapter| ModelCard::of_adapter(state, model, &adapter)))
        });
        out.raw(r#"{"object":"list","data":["#);
        for (index, card) in cards.enumerate() {
            out.raw(if index > 0 { "," } else { "" });
            out.json(|_| card).await;
        }
        out.raw("]}");
    })
}

impl ModelCard {
    pub fn called(state: &State, name: &str) -> Result<Self, ApiError> {
        let model = state.model_called(name)?;
        let of_adapter = model.config.adapters.get(name).map(|adapter| Self::of_adapter(state, model, &adapter));
        Ok(of_adapter.unwrap_or_else(|| Self::new(state, model, name)))
    }

    fn of_adapter(state: &State, model: &ServedModel, adapter: &Adapter) -> Self {
        Self { root: adapter.root.clone(), parent: Some(model.name().into()), ..Self::new(state, model, &adapter.name) }
    }

    fn new(state: &State, model: &ServedModel, name: &str) -> Self {
        Self {
            id: name.into(),
            object: "model",
            created: state.started_unix_s,
            owned_by: "plimsoll",
            root: model.config.root.clone(),
            parent: None,
            max_model_len: model.config.limits.max_model_len,
            max_images: model.config.limits.images.map_or(0, |images| images.per_prompt),
            routes: model.text.service().routes,
            default_sampling: model.text.default_sampling(),
        }
    }
}
