//! Whether a model pools, and by which recipe. The flags come first, then sentence-transformers' files, then the config.

use plimsoll_graph::PoolMode;
use serde::Deserialize;
use serde_json::Value;

use crate::files::SentenceFiles;
use crate::inputs::PoolingType;
use crate::{CONFIG_KEY, Conversion, Error, PoolHead, PooledModel, PooledOutput, PoolerConfig, RecipeInputs, Runner};
use crate::{ScoreActivation, VERDICT_TOKENS, modules, scores};

/// Heads whose work an embedding would silently leave out.
const OTHER_HEADS: [&str; 3] = ["ForTokenClassification", "ForQuestionAnswering", "ForMultipleChoice"];

/// `None` where the model is to generate.
pub fn read(config: &Value, is_encoder: bool) -> Result<Option<PooledModel>, Error> {
    let inputs = config.get(CONFIG_KEY).map(RecipeInputs::deserialize).transpose();
    let inputs = inputs.map_err(|cause| Error::invalid(CONFIG_KEY, cause))?.unwrap_or_default();
    let chosen = match (inputs.runner, inputs.conversion) {
        (Some(Runner::Generate), None) => None,
        (Some(Runner::Generate), Some(_)) => {
            return Err(Error::Flags("--convert makes a model pool, so leave out --runner generate".into()));
        }
        _ => choose(config, &inputs, is_encoder)?,
    };
    match chosen {
        Some(model) => adjusted(model, &inputs.pooler).map(Some),
        None if inputs.pooler == PoolerConfig::default() => Ok(None),
        None => Err(Error::Flags("--pooler-config is for a model that pools; add --runner pooling".into())),
    }
}

fn choose(config: &Value, inputs: &RecipeInputs, is_encoder: bool) -> Result<Option<PooledModel>, Error> {
    let architectures = || config["architectures"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let (wanted, saved) =
        (inputs.conversion.or(inputs.pooler.task), modules::read(config, SentenceFiles(&inputs.files))?);
    if !config[VERDICT_TOKENS].is_null() && wanted != Some(Conversion::Embed) {
        let named = scores::named_verdict(config, &inputs.token_ids)?;
        return Ok(Some(PooledModel { longest_input: saved.and_then(|saved| saved.longest_input), ..named }));
    }
    let embeds = |model: &PooledModel| matches!(model.recipe.output, PooledOutput::Embedding { .. });
    if let Some(saved) = saved.filter(|saved| wanted.is_none_or(|it| (it == Conversion::Embed) == embeds(saved))) {
        return Ok(Some(saved));
    }
    let classifies = architectures().any(|name| name.ends_with("ForSequenceClassification"));
    match wanted {
        Some(Conversion::Classify) => return scores::classifier(config, None).map(Some),
        Some(Conversion::Embed) => {}
        None if classifies => return scores::classifier(config, None).map(Some),
        None if !is_encoder && inputs.runner.is_none() => return Ok(None),
        None => {
            if let Some(name) = architectures().find(|name| OTHER_HEADS.iter().any(|head| name.ends_with(head))) {
                let cure = "--convert embed serves its embeddings without that head";
                return Err(Error::unsupported("config.json", format!("the architecture {name:?}"), cure));
            }
        }
    }
    let mode = if is_encoder { PoolMode::Mean } else { PoolMode::Last };
    let output = PooledOutput::Embedding { normalised: true, dimensions: None };
    Ok(Some(PooledModel::new(vec![mode], PoolHead::Layers(Vec::new()), output)))
}

fn adjusted(mut model: PooledModel, pooler: &PoolerConfig) -> Result<PooledModel, Error> {
    if let Some(kind) = pooler.pooling_type {
        model.recipe.modes = vec![match kind {
            PoolingType::Cls => PoolMode::First,
            PoolingType::Last => PoolMode::Last,
            PoolingType::Mean => PoolMode::Mean,
        }];
    }
    match &mut model.recipe.output {
        PooledOutput::Embedding { normalised, dimensions } => {
            *normalised = pooler.normalize.or(pooler.use_activation).unwrap_or(*normalised);
            *dimensions = pooler.dimensions.or(*dimensions);
        }
        _ if pooler.dimensions.is_some() || pooler.normalize == Some(true) => {
            let cause = "this model gives scores, so leave \"dimensions\" and \"normalize\" out of --pooler-config";
            return Err(Error::Flags(cause.into()));
        }
        PooledOutput::Classes { activation, .. } | PooledOutput::Verdict { activation } => {
            if pooler.use_activation == Some(false) {
                *activation = ScoreActivation::Identity;
            }
        }
    }
    Ok(model)
}
