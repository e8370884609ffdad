//! vLLM's routes that load and unload adapters.

use std::sync::Arc;

use hyper::StatusCode;

use super::Upload;
use crate::adapters::ADAPTER_LOADING_VARIABLE;
use crate::parse::{AdapterChange, AdapterRoute};
use crate::{ApiError, ServerConfig};

/// Gives the reply's text.
pub async fn change(config: &ServerConfig, route: AdapterRoute, upload: Upload) -> Result<String, ApiError> {
    let AdapterChange { name, path, may_replace } = route.read(&upload.bytes, &config.limits)?;
    drop(upload);
    let registry = Arc::clone(&config.adapters);
    if !registry.limits.may_load {
        let message =
            format!("this route is off; start the server with --enable-lora and {ADAPTER_LOADING_VARIABLE}=1");
        return Err(ApiError::new(StatusCode::NOT_FOUND, message));
    }
    let Some(path) = path else {
        registry.unload(&name)?;
        tracing::info!("unloaded the adapter {name:?}");
        return Ok(format!("Success: LoRA adapter '{name}' removed successfully."));
    };
    if config.served_names.contains(&name) {
        return Err(ApiError::field("lora_name", "is a name of the model itself; choose another"));
    }
    let turn = Arc::clone(&registry.turn).lock_owned().await;
    let load = move || {
        // The load goes on if its client leaves, and so must its turn.
        let _turn = turn;
        registry.load(&name, &path, may_replace)?;
        tracing::info!("loaded the adapter {name:?} from {path:?}");
        Ok(format!("Success: LoRA adapter '{name}' added successfully."))
    };
    tokio::task::spawn_blocking(load).await.map_err(ApiError::internal)?
}
