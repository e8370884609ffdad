//! Which of the server's models a request is for.

use std::sync::Arc;

use crate::ApiError;
use crate::budget::INLINE_SCAN_BYTES;
use crate::http::Upload;
use crate::images::scan;
use crate::model::ServedModel;
use crate::parse::unknown_model;
use crate::state::State;

/// A body with images is too large to copy from, and no model has a longer name.
const NAME_BYTES_MAX: usize = 32 << 10;

impl State {
    /// Without a name, it is the first that serves `route`.
    pub async fn route(self: &Arc<Self>, route: &str, upload: &Arc<Upload>) -> Result<Arc<ServedModel>, ApiError> {
        let named = match &self.models[..] {
            [only] => return Ok(only.clone()),
            _ if upload.bytes.len() <= INLINE_SCAN_BYTES => self.named_in(&upload.bytes)?,
            _ => self.work_on(upload, Self::named_in).await?,
        };
        let serving = || self.models.iter().find(|model| model.text.service().routes.contains(&route));
        Ok(named.unwrap_or_else(|| serving().unwrap_or(&self.models[0]).clone()))
    }

    pub fn model_called(&self, name: &str) -> Result<&Arc<ServedModel>, ApiError> {
        let found = self.models.iter().find(|model| model.config.lookup(name).is_some());
        found.ok_or_else(|| unknown_model(name, self.models.iter().map(|model| &model.config)))
    }

    /// A body that is not valid names no model, and its route then says what is wrong with it.
    fn named_in(&self, body: &[u8]) -> Result<Option<Arc<ServedModel>>, ApiError> {
        let text = scan(body, None).ok().map(|found| found.model).filter(|text| !text.is_empty());
        let name = text.and_then(|text| match text.len() {
            ..=NAME_BYTES_MAX => serde_json::from_slice::<String>(&body[text.start - 1..=text.end]).ok(),
            _ => None,
        });
        name.map(|name| self.model_called(&name).cloned()).transpose()
    }
}
