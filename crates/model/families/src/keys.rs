//! Which of a config's keys were read, so that no other is skipped unnoticed.

use std::collections::HashMap;

use serde_json::Value;

/// By their paths, such as `text_config.rope_parameters.factor`.
#[derive(Clone, Debug, Default)]
pub(crate) struct ReadKeys(HashMap<String, KeyReading>);

#[derive(Clone, Copy, Debug)]
pub(crate) enum KeyReading {
    Whole,
    /// An object whose keys are tracked one by one.
    KeyByKey,
}

impl ReadKeys {
    pub fn record(&mut self, path: String, reading: KeyReading) {
        self.0.insert(path, reading);
    }

    /// The path and value of each key that was not read, at any depth. `prefix` leads to `object`.
    pub fn unread<'a>(&self, prefix: &str, object: &'a Value) -> Vec<(String, &'a Value)> {
        let mut unread = Vec::new();
        for (key, value) in object.as_object().into_iter().flatten() {
            let path = format!("{prefix}{key}");
            match self.0.get(&path) {
                None => unread.push((path, value)),
                Some(KeyReading::KeyByKey) => unread.extend(self.unread(&format!("{path}."), value)),
                Some(KeyReading::Whole) => {}
            }
        }
        unread
    }
}
