//! The recipe that `modules.json` and the files beside it describe.

use plimsoll_graph::{Activation, PoolMode};
use serde_json::Value;

use crate::files::{DenseFile, FeatureNames, LogitScoreFile, ModuleEntry, PoolingFile, SentenceFiles};
use crate::files::{MODULES, TOKENIZER, TRANSFORMER, TransformerFile, WHOLE_MODEL, WholeModelFile, class_name};
use crate::{Error, HeadLayer, PoolHead, PooledModel, PooledOutput, scores};

/// Each with its name, and its switch in the older form. That form puts the results in this order.
const MODES: [(PoolMode, &str, &str); 6] = [
    (PoolMode::First, "cls", "pooling_mode_cls_token"),
    (PoolMode::Max, "max", "pooling_mode_max_tokens"),
    (PoolMode::Mean, "mean", "pooling_mode_mean_tokens"),
    (PoolMode::SqrtMean, "mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"),
    (PoolMode::WeightedMean, "weightedmean", "pooling_mode_weightedmean_tokens"),
    (PoolMode::Last, "lasttoken", "pooling_mode_lasttoken"),
];
/// Settings of the transformer that would change its tokens or its config.
const LACKING_SETTINGS: [&str; 9] = [
    "query_length",
    "document_length",
    "query_expansion",
    "processing_kwargs",
    "processor_kwargs",
    "tokenizer_args",
    "config_args",
    "config_kwargs",
    "tokenizer_name_or_path",
];
const WIDTH_MAX: usize = 1 << 17;
const POOLED: &str = "sentence_embedding";
const ORDERS: &str =
    "a Transformer may be followed by LogitScore, or by Pooling, then Dense and LayerNorm, then Normalize";
const OTHER_MODEL: &str = "use another model";

/// `None` for a model without `modules.json`.
pub(crate) fn read(config: &Value, files: SentenceFiles) -> Result<Option<PooledModel>, Error> {
    let Some(modules) = files.optional::<Vec<ModuleEntry>>(MODULES)? else { return Ok(None) };
    let whole: WholeModelFile = files.optional(WHOLE_MODEL)?.unwrap_or_default();
    let transformer: TransformerFile = files.optional(TRANSFORMER)?.unwrap_or_default();
    let Some((first, later)) = modules.split_first() else { return Err(Error::invalid(MODULES, "it is empty")) };
    if first.kind() != "Transformer" {
        return Err(misplaced(first));
    } else if !first.path.is_empty() {
        let cure = "move that folder's files up beside modules.json, and empty its path";
        return Err(Error::unsupported(MODULES, format!("a transformer in the folder {:?}", first.path), cure));
    }
    let stated = whole.activation_fn.as_deref();
    let mut model = match (later, transformer.transformer_task.as_deref()) {
        ([], Some("sequence-classification")) => scores::classifier(config, stated)?,
        ([], _) => return Err(Error::unsupported(MODULES, "a vector for each token".into(), ORDERS)),
        ([score], _) if score.kind() == "LogitScore" => {
            let LogitScoreFile { true_token_id, false_token_id } = files.required(&score.config_file())?;
            scores::verdict(config, stated, [true_token_id].into_iter().chain(false_token_id).collect())?
        }
        ([pooling, later @ ..], None | Some("feature-extraction")) => pooled(config, files, &whole, pooling, later)?,
        (_, Some(task)) => return Err(Error::unsupported(TRANSFORMER, format!("the task {task:?}"), OTHER_MODEL)),
    };
    refuse_settings(&transformer, &model)?;

    let tokenizer_length = files.0.get(TOKENIZER).and_then(|file| file["model_max_length"].as_u64());
    model.longest_input = transformer.max_seq_length.or(tokenizer_length.map(|length| length as usize));
    if model.longest_input == Some(0) {
        return Err(Error::invalid(TRANSFORMER, "the longest input has 0 tokens"));
    }
    let recipe = &mut model.recipe;
    recipe.lower_case = transformer.do_lower_case.unwrap_or(false);
    recipe.prompts = whole.prompts.into_iter().flatten().map(|(name, text)| (name, text.unwrap_or_default())).collect();
    if let Some(name) = whole.default_prompt_name.as_ref().filter(|name| !recipe.prompts.contains_key(*name)) {
        return Err(Error::invalid(WHOLE_MODEL, format!("`default_prompt_name` is {name:?}, which `prompts` lacks")));
    }
    recipe.default_prompt = whole.default_prompt_name;
    Ok(Some(model))
}

fn pooled(
    config: &Value,
    files: SentenceFiles,
    whole: &WholeModelFile,
    pooling: &ModuleEntry,
    later: &[ModuleEntry],
) -> Result<PooledModel, Error> {
    if pooling.kind() != "Pooling" {
        return Err(misplaced(pooling));
    }
    let gives_scores = match whole.model_type.as_deref() {
        None | Some("SentenceTransformer") => false,
        Some("CrossEncoder") => true,
        Some(other) => return Err(Error::unsupported(WHOLE_MODEL, format!("a model of type {other:?}"), OTHER_MODEL)),
    };
    let (mut layers, mut normalised) = (Vec::new(), false);
    for (index, module) in later.iter().enumerate() {
        match module.kind() {
            "Dense" if !normalised => layers.push(dense(files, module)?),
            "LayerNorm" if !normalised => {
                layers.push(HeadLayer::LayerNorm { module: format!("{}/norm", module.path), bias: true, eps: 1e-5 })
            }
            "Normalize" if !gives_scores => normalised = true,
            _ => return Err(misplaced(module)),
        }
        let file = module.config_file();
        let names: FeatureNames = files.optional(&file)?.unwrap_or_default();
        let output = if gives_scores && index + 1 == later.len() { "scores" } else { POOLED };
        for (name, usual) in [(names.module_input_name, POOLED), (names.module_output_name, output)] {
            if let Some(name) = name.filter(|name| name != usual) {
                return Err(Error::unsupported(&file, format!("a module on {name:?}"), OTHER_MODEL));
            }
        }
    }
    let output = match (gives_scores, layers.last()) {
        (false, _) => PooledOutput::Embedding { normalised, dimensions: whole.truncate_dim },
        (true, Some(&HeadLayer::Dense { width, .. })) => {
            scores::classes(config, whole.activation_fn.as_deref(), Some(width))?
        }
        (true, _) => return Err(Error::invalid(MODULES, "a cross-encoder that pools must end in Dense")),
    };
    let file = pooling.config_file();
    let settings: PoolingFile = files.required(&file)?;
    let mut model = PooledModel::new(modes(&file, &settings)?, PoolHead::Layers(layers), output);
    model.recipe.pools_prompt = settings.include_prompt.unwrap_or(true);
    model.weight_folders = later.iter().filter(|it| it.kind() != "Normalize").map(|it| it.path.clone()).collect();
    Ok(model)
}

fn modes(file: &str, settings: &PoolingFile) -> Result<Vec<PoolMode>, Error> {
    let unknown = |name: &dyn std::fmt::Display| {
        let cure = "the modes that work are cls, max, mean, mean_sqrt_len_tokens, weightedmean and lasttoken";
        Error::unsupported(file, format!("the pooling mode {name}"), cure)
    };
    if let Some(named) = &settings.pooling_mode {
        let names = named.as_array().map_or(std::slice::from_ref(named), Vec::as_slice);
        if !(1..=MODES.len()).contains(&names.len()) {
            return Err(Error::invalid(file, format!("`pooling_mode` must list from 1 to {} modes", MODES.len())));
        }
        let mode = |name: &Value| MODES.iter().find(|it| name == it.1).map(|it| it.0).ok_or_else(|| unknown(name));
        return names.iter().map(mode).collect();
    }
    for (key, value) in settings.others.iter().filter(|(key, _)| key.starts_with("pooling_mode")) {
        if !(value.is_boolean() || value.is_null()) {
            return Err(Error::invalid(file, format!("{key:?} is {value}, but must be true or false")));
        } else if value == true && MODES.iter().all(|it| it.2 != key) {
            return Err(unknown(&format!("{key:?}")));
        }
    }
    let is_on = |switch: &str| settings.others.get(switch).is_some_and(|value| value == true);
    let modes = Vec::from_iter(MODES.iter().filter(|it| is_on(it.2)).map(|it| it.0));
    Ok(if modes.is_empty() { vec![PoolMode::Mean] } else { modes })
}

fn dense(files: SentenceFiles, module: &ModuleEntry) -> Result<HeadLayer, Error> {
    let file = module.config_file();
    let DenseFile { out_features: width, bias, activation_function, use_residual } = files.required(&file)?;
    if use_residual == Some(true) {
        return Err(Error::unsupported(&file, "`use_residual`".into(), OTHER_MODEL));
    } else if !(1..=WIDTH_MAX).contains(&width) {
        return Err(Error::invalid(&file, format!("`out_features` is {width}, but must be from 1 to {WIDTH_MAX}")));
    }
    let activation = match activation_function.as_deref().map_or("Tanh", class_name) {
        "Identity" => None,
        "Tanh" => Some(Activation::Tanh),
        "ReLU" => Some(Activation::Relu),
        "GELU" => Some(Activation::Gelu),
        "SiLU" => Some(Activation::Silu),
        other => {
            let cure = "those that work are Identity, Tanh, ReLU, GELU and SiLU";
            return Err(Error::unsupported(&file, format!("the activation {other:?}"), cure));
        }
    };
    Ok(HeadLayer::Dense { module: format!("{}/linear", module.path), width, bias: bias.unwrap_or(true), activation })
}

fn refuse_settings(transformer: &TransformerFile, model: &PooledModel) -> Result<(), Error> {
    let setting = |key: &str| transformer.others.get(key).unwrap_or(&Value::Null);
    let is_set = |key: &&str| !setting(key).is_null() && setting(key).as_object().is_none_or(|it| !it.is_empty());
    let modalities = setting("modality_config");
    let output = modalities["text"]["method_output_name"].as_str();
    let what = if let Some(key) = LACKING_SETTINGS.into_iter().find(is_set) {
        format!("`{key}`")
    } else if let Some(output) = output.filter(|name| !["last_hidden_state", "logits"].contains(name)) {
        format!("the output {output:?}")
    } else if modalities.get("message").is_some() && matches!(model.recipe.output, PooledOutput::Embedding { .. }) {
        "a chat template around each text, with `message` in `modality_config`".into()
    } else {
        return Ok(());
    };
    Err(Error::unsupported(TRANSFORMER, what, "use another model, or remove the key if it changes nothing"))
}

fn misplaced(module: &ModuleEntry) -> Error {
    Error::unsupported(MODULES, format!("the module {:?} in that place", module.kind()), ORDERS)
}
