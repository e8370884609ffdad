//! The files that sentence-transformers saves beside a model. They are only gathered here, and not understood.

use serde_json::{Map, Value};

use crate::{Error, Source, json};

const MODULES: &str = "modules.json";
const SETTINGS: [&str; 2] = ["sentence_bert_config.json", "config_sentence_transformers.json"];
const TOKENIZER: &str = "tokenizer_config.json";
const FILE_BYTES_MAX: u64 = 1 << 20;
/// Each costs a request to the Hub.
const MODULES_MAX: usize = 32;

impl Source {
    /// By their paths, and none for a model without `modules.json`. Unless they are `expected`, a Hub that does not
    /// answer counts as having none.
    pub fn sentence_files(&self, expected: bool) -> Result<Map<String, Value>, Error> {
        let mut files = Map::new();
        let Some(path) = self.hint_file(MODULES, expected)? else { return Ok(files) };
        let modules: Vec<Value> = json::read(&path, FILE_BYTES_MAX)?;
        if modules.len() > MODULES_MAX {
            return Err(Error::damaged(&path, format!("lists more than {MODULES_MAX} modules")));
        }
        let folders = modules.iter().filter_map(|module| module["path"].as_str()).filter(|path| !path.is_empty());
        for name in folders.map(|folder| format!("{folder}/config.json")).chain(SETTINGS.map(String::from)) {
            if let Some(path) = self.optional_file(&name)? {
                files.insert(name, Value::Object(json::read(&path, FILE_BYTES_MAX)?));
            }
        }
        // Newer releases keep the longest input only here.
        if let Some(path) = self.optional_file(TOKENIZER)? {
            let length = json::read_object(&path)?.remove("model_max_length");
            files.insert(TOKENIZER.into(), serde_json::json!({ "model_max_length": length }));
        }
        files.insert(MODULES.into(), modules.into());
        Ok(files)
    }
}
