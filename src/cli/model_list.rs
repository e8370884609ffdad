//! Several models on one line or in one file, and which flags each of them may have.

use std::ffi::OsString;

use clap::{Arg, Command};
use serde_json::{Map, Value};

use super::config_file::MODELS;
use super::spelling::find;
use crate::flags::EngineFlags;

const SERVERS_HEADINGS: [&str; 5] = ["Server", "Ranks", "GPU", "Logs", "Limits"];
const SERVERS_FLAGS: [&str; 8] = [
    "device",
    "threads",
    "memory-limit",
    "kv-cache-memory-bytes",
    "preallocate",
    "no-preallocate",
    "allowed-media-domains",
    "allowed-local-media-path",
];

/// The lines of each entry under `models:`, with its `model` among them.
pub fn entries(command: &Command, list: Value) -> Result<Vec<Map<String, Value>>, String> {
    let Value::Array(list) = list else {
        return Err(format!("`{MODELS}` must be a list, with a name or a mapping of flags for each model"));
    };
    let entry = |entry: Value| {
        let flags = if let Value::Object(flags) = entry { flags } else { Map::from_iter([("model".into(), entry)]) };
        if !flags.get("model").is_some_and(Value::is_string) {
            return Err(format!("each entry under `{MODELS}` needs a `model`, such as `- model: owner/name`"));
        }
        let is_servers = |name: &&String| {
            let name = name.trim_start_matches('-').replace('_', "-");
            find(command, &name).or_else(|| find(command, name.strip_prefix("no-")?)).is_some_and(belongs_to_server)
        };
        match flags.keys().find(is_servers) {
            Some(name) => Err(format!("{name:?} is for the whole server; move it out of `{MODELS}`")),
            None => Ok(flags),
        }
    };
    list.into_iter().map(entry).collect()
}

/// A word that stands apart may be a flag's value, even a key, which must not be sent to the Hub as a model's name.
pub fn require_first(models: usize, given: &[OsString]) -> Result<(), String> {
    let leading = given.iter().take_while(|word| !word.as_encoded_bytes().starts_with(b"-")).count();
    if leading != models {
        return Err("the line has a word that belongs to no flag; name all the models first, and then the flags".into());
    }
    Ok(())
}

pub fn refuse_shared(flags: &EngineFlags) -> Result<(), String> {
    let given = [
        ("served-model-name", !flags.served_model_name.is_empty()),
        ("tokenizer", flags.files.tokenizer.is_some()),
        ("lora-modules", flags.adapters.names().next().is_some()),
    ];
    match given.into_iter().find(|&(_, is_given)| is_given) {
        Some((name, _)) => Err(format!(
            "--{name} describes one model, and there are several; give it to that one under `{MODELS}:` in a --config file"
        )),
        None => Ok(()),
    }
}

fn belongs_to_server(flag: &Arg) -> bool {
    let (name, heading) = (flag.get_long().unwrap_or_default(), flag.get_help_heading().unwrap_or_default());
    let is_under_heading = SERVERS_HEADINGS.iter().any(|start| heading.starts_with(start));
    SERVERS_FLAGS.contains(&name) || (is_under_heading && name != "served-model-name")
}
