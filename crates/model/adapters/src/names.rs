//! How PEFT names tensors, and how a module is recognised under any wrapper.

/// What wrappers put before a text model's modules.
const WRAPPERS: [&str; 4] = ["model.", "language_model.", "text_model.", "llm."];
/// The modules for images and sound, on which no answer to text depends.
const TOWERS: [&str; 9] = [
    "vision_tower",
    "vision_model",
    "connector",
    "visual",
    "embed_vision",
    "multi_modal_projector",
    "audio_tower",
    "audio",
    "embed_audio",
];

/// The endings of A and B: in a linear layer, and in an embedding.
pub(crate) const LINEAR_PAIR: [&str; 2] = [".lora_A.weight", ".lora_B.weight"];
pub(crate) const EMBEDDING_PAIR: [&str; 2] = [".lora_embedding_A", ".lora_embedding_B"];

/// The name in the model that was trained, which is what a config's patterns match.
pub(crate) fn trained(name: &str) -> &str {
    name.strip_prefix("base_model.model.").unwrap_or(name)
}

/// The name inside the text model, such as `layers.0.mlp.up_proj`.
pub(crate) fn inner(name: &str) -> &str {
    let mut name = trained(name);
    while let Some(rest) = WRAPPERS.iter().find_map(|wrapper| name.strip_prefix(wrapper)) {
        name = rest;
    }
    name
}

pub(crate) fn is_in_tower(name: &str) -> bool {
    inner(name).split_once('.').is_some_and(|(first, _)| TOWERS.contains(&first))
}

pub(crate) fn layer_of(name: &str) -> Option<usize> {
    inner(name).strip_prefix("layers.")?.split_once('.')?.0.parse().ok()
}

/// Whether `ending` is the last of a name's parts.
pub fn ends_with(name: &str, ending: &str) -> bool {
    name.strip_suffix(ending).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}
