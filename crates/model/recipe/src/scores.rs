//! The recipes of classifiers and rerankers, as far as `config.json` has them.

use std::collections::BTreeMap;

use plimsoll_graph::PoolMode;
use serde_json::Value;

use crate::files::{WHOLE_MODEL, class_name};
use crate::{Error, PoolHead, PooledModel, PooledOutput, ScoreActivation};

const CONFIG: &str = "config.json";
/// vLLM's key for the tokens whose logits make a decoder a reranker.
pub const VERDICT_TOKENS: &str = "classifier_from_token";
/// Those of `config.json` that a recipe may depend on.
pub const READ_KEYS: [&str; 9] = [
    "architectures",
    "id2label",
    "num_labels",
    "problem_type",
    "sentence_transformers",
    "sbert_ce_default_activation_function",
    "is_original_qwen3_reranker",
    "method",
    VERDICT_TOKENS,
];
const LABELS_MAX: u64 = 1 << 17;

/// `stated` is the activation in sentence-transformers' own file.
pub(crate) fn classifier(config: &Value, stated: Option<&str>) -> Result<PooledModel, Error> {
    let head = PoolHead::Classifier { labels: count_labels(config)? };
    Ok(PooledModel::new(Vec::new(), head, classes(config, stated, None)?))
}

pub(crate) fn verdict(config: &Value, stated: Option<&str>, tokens: Vec<usize>) -> Result<PooledModel, Error> {
    let output = PooledOutput::Verdict { activation: activation(config, stated, 1)? };
    Ok(PooledModel::new(vec![PoolMode::Last], PoolHead::Tokens(tokens), output))
}

/// From [`VERDICT_TOKENS`], which has the token for "no" first.
pub(crate) fn named_verdict(config: &Value, ids: &BTreeMap<String, usize>) -> Result<PooledModel, Error> {
    let is_pair = config["is_original_qwen3_reranker"] == true || config["method"] == "from_2_way_softmax";
    let names = config[VERDICT_TOKENS].as_array().map_or(&[][..], Vec::as_slice);
    if !(if is_pair { names.len() == 2 } else { names.len() == 1 && config["method"] == "no_post_processing" }) {
        let cure = "name two tokens with `is_original_qwen3_reranker` or the `method` from_2_way_softmax, or one with \
                    the `method` no_post_processing";
        return Err(Error::unsupported(CONFIG, format!("this use of `{VERDICT_TOKENS}`"), cure));
    }
    let id = |name: &Value| {
        name.as_str().and_then(|name| ids.get(name).copied()).ok_or_else(|| {
            Error::Flags(format!("`{VERDICT_TOKENS}` has {name}, which is no token; spell it as tokenizer.json does"))
        })
    };
    verdict(config, None, names.iter().rev().map(id).collect::<Result<_, _>>()?)
}

/// `width` is that of a head which is not the config's own.
pub(crate) fn classes(config: &Value, stated: Option<&str>, width: Option<usize>) -> Result<PooledOutput, Error> {
    let count = width.map_or_else(|| count_labels(config), Ok)?;
    let name = |index: usize| config["id2label"][index.to_string()].as_str().map(String::from);
    let labels = (0..count).map(|index| name(index).unwrap_or_else(|| format!("LABEL_{index}"))).collect();
    Ok(PooledOutput::Classes { labels, activation: activation(config, stated, count)? })
}

fn count_labels(config: &Value) -> Result<usize, Error> {
    let count = match (&config["num_labels"], &config["id2label"]) {
        (Value::Null, Value::Null) => Some(2),
        (Value::Null, names) => names.as_object().map(|names| names.len() as u64),
        (count, _) => count.as_u64(),
    };
    let fault = || Error::invalid(CONFIG, format!("`num_labels` or `id2label` must give 1 to {LABELS_MAX} labels"));
    count.filter(|count| (1..=LABELS_MAX).contains(count)).map(|count| count as usize).ok_or_else(fault)
}

fn activation(config: &Value, stated: Option<&str>, labels: usize) -> Result<ScoreActivation, Error> {
    let own = [&config["sentence_transformers"]["activation_fn"], &config["sbert_ce_default_activation_function"]];
    let named = stated.or_else(|| own.into_iter().find_map(Value::as_str));
    Ok(match (named.map(class_name), config["problem_type"].as_str()) {
        (Some("Identity"), _) => ScoreActivation::Identity,
        (Some("Sigmoid"), _) => ScoreActivation::Sigmoid,
        (Some("Softmax"), _) => ScoreActivation::Softmax,
        (Some(other), _) => {
            let file = if stated.is_some() { WHOLE_MODEL } else { CONFIG };
            let cure = "those that work are Identity, Sigmoid and Softmax";
            return Err(Error::unsupported(file, format!("the activation {other:?}"), cure));
        }
        (None, _) if labels == 1 => ScoreActivation::Sigmoid,
        (None, Some("regression")) => ScoreActivation::Identity,
        (None, Some("multi_label_classification")) => ScoreActivation::Sigmoid,
        (None, _) => ScoreActivation::Softmax,
    })
}
