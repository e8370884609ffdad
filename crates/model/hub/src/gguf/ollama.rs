//! Finds a model in Ollama's store, which is only read.

use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::{Error, json, names};

const MANIFEST_BYTES_MAX: u64 = 1 << 20;
const LAYER: &str = "application/vnd.ollama.image.";

#[derive(Deserialize)]
struct Manifest {
    layers: Option<Vec<ManifestLayer>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ManifestLayer {
    media_type: String,
    digest: String,
}

/// Each as [`find`] takes it, and as short as Ollama shows it.
pub(crate) fn names_in(store: &Path) -> Vec<String> {
    let manifests = store.join("manifests");
    let inside = |outer: String| names::entries(&manifests.join(&outer)).map(move |name| format!("{outer}/{name}"));
    let paths = names::entries(&manifests).flat_map(inside).flat_map(inside).flat_map(inside);
    let name_of = |path: String| {
        let (name, tag) = path.rsplit_once('/').filter(|(_, tag)| !tag.starts_with('.'))?;
        let short = name.strip_prefix("registry.ollama.ai/").map(|name| name.strip_prefix("library/").unwrap_or(name));
        Some(format!("{}:{tag}", short.unwrap_or(name)))
    };
    paths.filter_map(name_of).collect()
}

/// The GGUF file of `[HOST/][OWNER/]NAME[:TAG]`, from the first of the `stores` that has it.
pub(crate) fn find(model: &str, stores: &[PathBuf]) -> Result<PathBuf, Error> {
    let refuse = |cause: &str| Error::BadInput(format!("ollama:{} {cause}", model.escape_debug()));
    let (name, tag) = model.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((model, "latest"));
    let path = match name.matches('/').count() {
        0 => format!("registry.ollama.ai/library/{name}/{tag}"),
        1 => format!("registry.ollama.ai/{name}/{tag}"),
        _ => format!("{name}/{tag}"),
    };
    if !names::is_contained(&path) {
        return Err(refuse("is no name of a model; write ollama:NAME:TAG, as `ollama list` shows them"));
    }
    let manifest = |store: &Path| store.join("manifests").join(&path);
    // A store that may not be searched is reported as that, unless another has the model.
    let found = stores.iter().find(|store| manifest(store).is_file());
    let Some(store) = found.or_else(|| stores.iter().find(|store| manifest(store).try_exists().is_err())) else {
        let stores = Vec::from_iter(stores.iter().map(|store| store.display().to_string())).join(" or ");
        return Err(refuse(&format!(
            "is not in {stores}; check it against `ollama list`, or set OLLAMA_MODELS to Ollama's folder of models"
        )));
    };
    let layers = json::read::<Manifest>(&manifest(store), MANIFEST_BYTES_MAX)?.layers.unwrap_or_default();
    let of_kind = |kind| Vec::from_iter(layers.iter().filter(|it| it.media_type.strip_prefix(LAYER) == Some(kind)));
    if !of_kind("adapter").is_empty() {
        return Err(refuse("has an adapter, which Plimsoll does not apply; merge it into its base model first"));
    }
    let [layer] = of_kind("model")[..] else {
        return Err(refuse(
            "is not one GGUF file, and may run only in Ollama; use another tag, or a file from the Hub",
        ));
    };
    let hash = layer.digest.strip_prefix("sha256:").filter(|hash| names::is_hex(hash));
    let blob = hash.map(|hash| store.join(format!("blobs/sha256-{hash}"))).filter(|blob| blob.is_file());
    blob.ok_or_else(|| refuse("has lost its weights; fetch them again with `ollama pull`"))
}
