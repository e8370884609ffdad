//! From the ways in which vLLM's flags may be written to the one that clap reads.

use std::ffi::OsString;
use std::path::Path;
use std::vec::IntoIter;

use clap::{Arg, Command, Id};
use serde_json::{Map, Value, json};

use super::config_file;
use crate::flags::KEY_FLAG;

/// clap takes one letter after a single dash.
const SHORT_FORMS: &[(&str, &str)] = &[
    ("-tp", "--tensor-parallel-size"),
    ("-pp", "--pipeline-parallel-size"),
    ("-dp", "--data-parallel-size"),
    ("-ep", "--enable-expert-parallel"),
    ("-dcp", "--decode-context-parallel-size"),
    ("-pcp", "--prefill-context-parallel-size"),
    ("-q", "--quantization"),
    ("-cc", "--compilation-config"),
    ("-sc", "--speculative-config"),
    ("-ac", "--attention-config"),
    ("-asc", "--api-server-count"),
    ("-dc", "--diffusion-config"),
    ("-n", "--nnodes"),
    ("-r", "--node-rank"),
    ("-dpa", "--data-parallel-address"),
    ("-dpb", "--data-parallel-backend"),
    ("-dpe", "--data-parallel-external-lb"),
    ("-dph", "--data-parallel-hybrid-lb"),
    ("-dpl", "--data-parallel-size-local"),
    ("-dpm", "--data-parallel-multi-port-external-lb"),
    ("-dpn", "--data-parallel-rank"),
    ("-dpp", "--data-parallel-rpc-port"),
    ("-dpr", "--data-parallel-start-rank"),
    ("-O", "--optimization-level"),
];

const SPECULATION: &str = "speculative-config";
/// vLLM's flags that stand for one key of [`SPECULATION`].
const SPECULATION_KEYS: &[(&str, &str)] = &[
    ("spec-method", "method"),
    ("spec-model", "model"),
    ("spec-tokens", "num_speculative_tokens"),
    ("speculative-model", "model"),
    ("num-speculative-tokens", "num_speculative_tokens"),
    ("ngram-prompt-lookup-min", "prompt_lookup_min"),
    ("ngram-prompt-lookup-max", "prompt_lookup_max"),
];

/// The words of a subcommand, in clap's spelling.
#[derive(Default)]
pub struct Words {
    pub words: Vec<OsString>,
    /// From `--model`, which a positional model overrides.
    pub model: Option<String>,
    /// Whether that `--model` stands on the command line, and not in a file.
    pub is_model_typed: bool,
    /// The values of a config file's list flags, by the flag's id. As words they would swallow the word after them.
    pub lists: Vec<(Id, Vec<String>)>,
    configs: Vec<String>,
}

/// The lines of a config file or of one of its models, with the file's path.
pub type SavedFlags = (String, Map<String, Value>);

impl Words {
    /// Reads the files that `--config` names.
    pub fn saved(command: &Command, given: &[OsString]) -> Result<Vec<SavedFlags>, String> {
        let mut typed = Self::default();
        typed.take(command, given.into())?;
        typed.configs.into_iter().map(|path| config_file::read(Path::new(&path)).map(|flags| (path, flags))).collect()
    }

    /// Saved flags come first, so that later ones and the command line override them.
    pub fn read(command: &Command, saved: &[SavedFlags], given: Vec<OsString>) -> Result<Self, String> {
        let mut typed = Self::default();
        typed.take(command, given.clone())?;
        let mut all = Self { is_model_typed: typed.model.is_some(), ..Self::default() };
        for (path, flags) in saved {
            for (name, value) in flags {
                let taken = all.take_entry(command, name, value);
                taken.map_err(|fault| format!("--config {path:?}: {name:?} {fault}"))?;
            }
        }
        all.take(command, given).map(|()| all)
    }

    /// One line of a config file.
    fn take_entry(&mut self, command: &Command, name: &str, value: &Value) -> Result<(), String> {
        let name = name.trim_start_matches('-').replace('_', "-");
        let flag =
            find(command, speculation_key(&name).map_or(&name, |_| SPECULATION)).or_else(|| negated(command, &name));
        let flag = flag.filter(|_| name != "config").ok_or("is not a flag; correct it, or remove it")?;
        let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        if name == KEY_FLAG && (items.is_empty() || !items.iter().all(Value::is_string)) {
            return Err("must not be empty; write a key or a list of keys in quotes, or remove the line".into());
        }
        let word = match value {
            _ if value.is_null() || items.is_empty() => return Ok(()),
            _ if is_list(flag) => {
                self.lists.push((flag.get_id().clone(), items.iter().map(text).collect()));
                return Ok(());
            }
            // vLLM reads YAML 1.1, which has more words for truth.
            _ if is_switch(flag) => match text(value).to_lowercase().as_str() {
                "true" | "yes" | "on" => format!("--{name}"),
                "false" | "no" | "off" => {
                    name.strip_prefix("no-").map_or(format!("--no-{name}"), |name| format!("--{name}"))
                }
                _ => return Err("is a switch; write true or false".into()),
            },
            _ if items.len() == 1 => format!("--{name}={}", text(&items[0])),
            _ => format!("--{name}={value}"),
        };
        self.take(command, vec![word.into()])
    }

    fn take(&mut self, command: &Command, given: Vec<OsString>) -> Result<(), String> {
        let mut given = given.into_iter();
        while let Some(argument) = given.next() {
            match argument.to_str().filter(|text| text.starts_with('-')) {
                Some("--") => self.words.extend([argument].into_iter().chain(&mut given)),
                Some("-p" | "--prompt") => self.words.extend([argument].into_iter().chain(given.next())),
                Some(flag) => self.take_flag(command, flag, &mut given)?,
                None => self.words.push(argument),
            }
        }
        Ok(())
    }

    fn take_flag(&mut self, command: &Command, flag: &str, rest: &mut IntoIter<OsString>) -> Result<(), String> {
        let (head, attached) = match flag.split_once('=') {
            None if flag.len() == 3 && flag.starts_with("-O") => ("-O", Some(&flag[2..])),
            parts => parts.map_or((flag, None), |(head, value)| (head, Some(value))),
        };
        let (head, keys) = head.split_once('.').map_or((head, None), |(head, keys)| (head, Some(keys)));
        let long = SHORT_FORMS.iter().find(|(short, _)| *short == head).map_or(head, |(_, long)| long);
        let Some(name) = long.strip_prefix("--").map(|name| name.replace('_', "-")) else {
            self.words.push(flag.into());
            return Ok(());
        };
        let (name, keys) = speculation_key(&name).map_or((name, keys), |key| (SPECULATION.into(), Some(key)));
        let mut value = || {
            let next = attached.map(str::to_owned).or_else(|| rest.next()?.into_string().ok());
            next.filter(|value| !value.starts_with("--")).ok_or(format!("--{name} needs a value"))
        };
        match (name.as_str(), keys, negated(command, &name)) {
            ("model", None, _) => self.model = Some(value()?),
            ("config", None, _) => self.configs.push(value()?),
            (_, Some(keys), _) => {
                let value = value()?;
                // As a string, Python's `False` would be true to a template.
                let leaf = match value.as_str() {
                    "True" | "False" => Value::Bool(value == "True"),
                    "None" => Value::Null,
                    _ => serde_json::from_str(&value).unwrap_or(Value::String(value)),
                };
                let tree = keys.rsplit('.').fold(leaf, |tree, key| json!({key: tree}));
                self.words.push(format!("--{name}={tree}").into());
            }
            (_, None, Some(_)) => self.words.retain(|word| *word != *name.replacen("no-", "--", 1)),
            _ => self.words.push(attached.map_or(format!("--{name}"), |value| format!("--{name}={value}")).into()),
        }
        Ok(())
    }
}

/// Whether `word` is one of the command's flags, in any spelling, and with any value attached.
pub fn is_known(command: &Command, word: &str) -> bool {
    let head = word.split(['=', '.']).next().unwrap_or_default();
    let Some(name) = head.strip_prefix("--").map(|name| name.replace('_', "-")) else {
        return SHORT_FORMS.iter().any(|(short, _)| *short == head);
    };
    let is_start = |flag: &Arg| flag.get_long().is_some_and(|long| long.starts_with(&name));
    let is_whole = find(command, &name).or_else(|| negated(command, &name)).is_some();
    is_whole || speculation_key(&name).is_some() || command.get_arguments().any(is_start)
}

fn speculation_key(flag: &str) -> Option<&'static str> {
    SPECULATION_KEYS.iter().find(|(name, _)| *name == flag).map(|&(_, key)| key)
}

/// The switch that `name` turns off, where that has no flag of its own.
fn negated<'a>(command: &'a Command, name: &str) -> Option<&'a Arg> {
    find(command, name.strip_prefix("no-")?).filter(|flag| is_switch(flag) && find(command, name).is_none())
}

pub fn find<'a>(command: &'a Command, name: &str) -> Option<&'a Arg> {
    let is_named = |flag: &&Arg| {
        flag.get_long().into_iter().chain(flag.get_all_aliases().unwrap_or_default()).any(|it| it == name)
    };
    command.get_arguments().find(is_named)
}

pub fn is_list(flag: &Arg) -> bool {
    !flag.is_positional() && flag.get_num_args().is_some_and(|count| count.max_values() > 1)
}

fn is_switch(flag: &Arg) -> bool {
    !flag.get_action().takes_values()
}

/// A value as it would stand on a command line.
fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}
