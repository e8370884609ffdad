//! vLLM's routes that load and unload adapters.

use std::sync::Arc;

use hyper::StatusCode;

use super::Upload;
use crate::ApiError;
use crate::adapters::ADAPTER_LOADING_VARIABLE;
use crate::model::ServedModel;
use crate::parse::{AdapterChange, AdapterRoute};
use crate::state::State;

/// Gives the reply's text.
pub async fn change(state: &State, route: AdapterRoute, upload: Upload) -> Result<String, ApiError> {
    let AdapterChange { name, path, base, may_replace } = route.read(&upload.bytes, &state.models[0].config.limits)?;
    drop(upload);
    if !state.models.iter().any(|model| model.config.adapters.limits.may_load) {
        let message =
            format!("this route is off; start the server with --enable-lora and {ADAPTER_LOADING_VARIABLE}=1");
        return Err(ApiError::new(StatusCode::NOT_FOUND, message));
    }
    let Some(path) = path else {
        state.model_called(&name).unwrap_or(&state.models[0]).config.adapters.unload(&name)?;
        tracing::info!("unloaded the adapter {name:?}");
        return Ok(format!("Success: LoRA adapter '{name}' removed successfully."));
    };
    let turn = Arc::clone(&state.adapter_turn).lock_owned().await;
    let model = Arc::clone(base_of(state, &name, base.as_deref())?);
    let load = move || {
        // The load goes on if its client leaves, and so must its turn.
        let _turn = turn;
        model.config.adapters.load(&name, &path, may_replace)?;
        tracing::info!("loaded the adapter {name:?} from {path:?}");
        Ok(format!("Success: LoRA adapter '{name}' added successfully."))
    };
    tokio::task::spawn_blocking(load).await.map_err(ApiError::internal)?
}

/// The model that is to have an adapter called `name`. Nothing is guessed where several could.
fn base_of<'a>(state: &'a State, name: &str, base: Option<&str>) -> Result<&'a Arc<ServedModel>, ApiError> {
    let owner = state.model_called(name).ok();
    if owner.is_some_and(|owner| owner.config.served_names.iter().any(|it| it == name)) {
        return Err(ApiError::field("lora_name", "is a name of a model itself; choose another"));
    }
    let with_slots = Vec::from_iter(state.models.iter().filter(|model| model.config.adapters.limits.may_load));
    let model = match (base, owner, &with_slots[..]) {
        (Some(base), ..) if state.models.len() > 1 => state.model_called(base)?,
        (_, Some(model), _) | (_, _, &[model]) => model,
        _ => {
            let names = Vec::from_iter(with_slots.iter().map(|model| model.name()));
            return Err(ApiError::field("base_model_name", format_args!("must say which of {names:?} it is for")));
        }
    };
    match owner.filter(|owner| !Arc::ptr_eq(owner, model)) {
        Some(owner) => Err(ApiError::field(
            "lora_name",
            format_args!("is taken by an adapter of {:?}; choose another", owner.name()),
        )),
        None => Ok(model),
    }
}
