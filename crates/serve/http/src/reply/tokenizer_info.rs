//! `GET /tokenizer_info`, with which a client such as lm-evaluation-harness does without the model's files.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;

use super::body::Pieces;
use super::deferred::{Deferred, parts};
use crate::Object;
use crate::model::ServedModel;

/// The tokenizer's settings, with its named special tokens as texts.
#[derive(Serialize, JsonSchema)]
pub struct TokenizerInfo {
    #[serde(flatten)]
    settings: Object,
    tokenizer_class: String,
    /// The one in use, which a flag may have replaced.
    chat_template: Option<Deferred<String>>,
}

pub fn tokenizer_info(model: Arc<ServedModel>) -> Pieces {
    Pieces::new(|out| async move {
        let text = &model.text;
        let (mut settings, template) = (text.described.clone(), text.template_for(false).ok());
        let class = settings.shift_remove("tokenizer_class");
        let class = class.as_ref().and_then(|class| class.as_str()).unwrap_or("PreTrainedTokenizerFast");
        out.json(|holes| TokenizerInfo {
            settings,
            tokenizer_class: class.to_owned(),
            chat_template: template.map(|template| holes.text(parts(template.source()))),
        })
        .await;
    })
}
