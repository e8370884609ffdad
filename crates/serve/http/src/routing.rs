//! Which of the server's models a request is for.

use std::borrow::Cow;
use std::sync::Arc;

use serde::Deserialize;

use crate::ApiError;
use crate::http::Upload;
use crate::model::ServedModel;
use crate::parse::unknown_model;
use crate::state::State;

/// Looking through a larger body would hold up the thread that serves the connections.
const INLINE_BYTES: usize = 32 << 10;

#[derive(Deserialize)]
struct Named<'a> {
    #[serde(borrow)]
    model: Option<Cow<'a, str>>,
}

impl State {
    /// Without a name, it is the first that serves `route`.
    pub async fn route(self: &Arc<Self>, route: &str, upload: &Arc<Upload>) -> Result<Arc<ServedModel>, ApiError> {
        let named = match &self.models[..] {
            [only] => return Ok(only.clone()),
            _ if upload.bytes.len() <= INLINE_BYTES => self.named_in(&upload.bytes)?,
            _ => self.work_on(upload, Self::named_in).await?,
        };
        let serving = || self.models.iter().find(|model| model.text.service().routes.contains(&route));
        let model = named.unwrap_or_else(|| serving().unwrap_or(&self.models[0]).clone());
        model.config.limits.check_body_size(upload.bytes.len())?;
        Ok(model)
    }

    pub fn model_called(&self, name: &str) -> Result<&Arc<ServedModel>, ApiError> {
        let found = self.models.iter().find(|model| model.config.lookup(name).is_some());
        found.ok_or_else(|| unknown_model(name, self.models.iter().map(|model| &model.config)))
    }

    /// A body that is not valid names no model, and its route then says what is wrong with it.
    fn named_in(&self, body: &[u8]) -> Result<Option<Arc<ServedModel>>, ApiError> {
        let named = serde_json::from_slice::<Named>(body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body));
        let name = named.ok().and_then(|named| named.model).filter(|name| !name.is_empty());
        name.map(|name| self.model_called(&name).cloned()).transpose()
    }
}
