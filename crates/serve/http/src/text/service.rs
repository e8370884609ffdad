//! What a model is for, and the routes that run it.

use std::fmt::{self, Display, Formatter};

use plimsoll_recipe::PooledOutput;

use super::Text;

pub(crate) struct ModelService {
    /// Continues "this model".
    does: &'static str,
    pub routes: &'static [&'static str],
}

impl Text {
    pub(crate) fn service(&self) -> ModelService {
        let (does, routes): (_, &[_]) = match self.recipe.as_ref().map(|recipe| &recipe.output) {
            None if self.template.is_err() => ("generates text", &["/v1/completions"]),
            None => ("generates text", &["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"]),
            Some(PooledOutput::Embedding { .. }) => {
                ("gives embeddings", &["/v1/embeddings", "/v1/rerank", "/v1/score"])
            }
            Some(PooledOutput::Classes { labels, .. }) if labels.len() > 1 => ("classifies texts", &["/classify"]),
            Some(PooledOutput::Classes { .. }) => ("scores texts", &["/v1/rerank", "/v1/score", "/classify"]),
            Some(PooledOutput::Verdict { .. }) => ("scores documents for a query", &["/v1/rerank", "/v1/score"]),
        };
        ModelService { does, routes }
    }
}

impl Display for ModelService {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "{}, at {}", self.does, self.routes.join(", "))
    }
}
