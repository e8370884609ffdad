//! The files that transformers saves for a model's image processor. They are only gathered here, and not understood.

use serde_json::{Map, Value};

use crate::{Error, Source, json};

const NESTED: &str = "image_processor";

impl Source {
    /// Adds the image processor's keys to the config of a model with a vision tower. A model can serve text without
    /// them, so a failure is left there as a string, for whoever needs them.
    pub(crate) fn add_image_processor(&self, config: &mut Value) {
        if config["vision_config"].is_object() {
            match self.image_processor() {
                Ok(None) => {}
                Ok(Some(keys)) => config[NESTED] = keys.into(),
                Err(error) => config[NESTED] = error.to_string().into(),
            }
        }
    }

    /// Newer releases of transformers nest it in the processor's file, and read that first.
    fn image_processor(&self) -> Result<Option<Map<String, Value>>, Error> {
        let read = |name| self.optional_file(name)?.map(|path| json::read_object(&path)).transpose();
        match read("processor_config.json")?.and_then(|mut whole| whole.remove(NESTED)) {
            Some(Value::Object(keys)) => Ok(Some(keys)),
            _ => read("preprocessor_config.json"),
        }
    }
}
