//! A `vllm serve` line as people paste it, and as they can paste it back.

use std::fmt;

use serde_json::Value;

use crate::args::{self, Args};
use crate::flag::{Flag, truth};
use crate::{Error, Version};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct VllmCommand {
    pub model: Option<String>,
    /// From the tag of a pasted Docker image.
    pub version: Option<Version>,
    pub(crate) environment: Vec<(String, String)>,
    pub(crate) flags: Vec<Flag>,
}

impl VllmCommand {
    /// From a model and flags, or from a whole line that starts vLLM: as separate words, or as one string.
    pub fn parse(words: &[impl AsRef<str>]) -> Result<Self, Error> {
        let mut split = Vec::new();
        for word in words.iter().map(AsRef::as_ref) {
            if is_whole_line(word) { split.extend(split_line(word)?) } else { split.push(word.to_owned()) }
        }
        let (launcher, arguments) = split.split_at(arguments_start(&split).unwrap_or(0));
        if let Some(flag) = launcher.first().filter(|word| word.starts_with('-')) {
            return Err(Error(format!("{flag:?} comes before the pasted line; put vLLM's flags after it")));
        }
        let mut command = Self::default();
        // Of the words for a launcher, such as Docker, only its variables and its image matter.
        for word in launcher {
            require_printable(word)?;
            if let Some((name, value)) = word.split_once('=').filter(|(name, _)| is_variable(name)) {
                command.environment.push((name.into(), value.into()));
            } else if let Some((_, tag)) = word.split_once("vllm-openai:") {
                command.version = tag.parse().ok();
            }
        }

        command.extend(arguments)?;
        command.args()?;
        Ok(command)
    }

    /// Whether these words hold a line that starts vLLM.
    pub fn is_pasted(words: &[impl AsRef<str>]) -> bool {
        arguments_start(words).is_some() || words.iter().any(|word| is_whole_line(word.as_ref()))
    }

    pub fn revision(&self) -> Option<String> {
        self.args().ok()?.revision
    }

    /// The draft model of speculative decoding, if it has a checkpoint of its own.
    pub fn drafter(&self) -> Option<String> {
        self.args().ok()?.speculation?.model
    }

    /// Lays `--hf-overrides` and `--rope-scaling` over the model's config.
    pub fn override_config(&self, config: &mut Value) {
        if let Ok(args) = self.args() {
            args::merge(config, Value::Object(args.overrides));
        }
    }

    /// The line to paste, for a page that others may read: each key or token in it is left to a shell's variable.
    pub fn without_secrets(&self) -> String {
        let variable = |name: &str| name.to_ascii_uppercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        let is_secret = |name: &str| {
            variable(name).split('_').any(|word| ["KEY", "TOKEN", "SECRET", "PASSWORD", "CREDENTIALS"].contains(&word))
        };
        let mut open = self.clone();
        let variables = open.environment.extract_if(.., |(name, _)| is_secret(name));
        let before: String = variables.map(|(name, _)| format!("{name}=\"${{{name}:?}}\" ")).collect();
        let flags = open.flags.extract_if(.., |flag| is_secret(&flag.name) && !flag.values.is_empty());
        let after: String = flags
            .map(|Flag { name, .. }| format!(" {} \"${{{}:?}}\"", quote(&format!("--{name}")), variable(&name)))
            .collect();
        format!("{before}{open}{after}")
    }

    pub(crate) fn args(&self) -> Result<Args, Error> {
        Args::read(&self.environment, &self.flags)
    }

    pub(crate) fn variable(&self, name: &str) -> Option<&str> {
        self.environment.iter().rev().find(|(known, _)| known == name).map(|(_, value)| value.as_str())
    }

    pub(crate) fn extend(&mut self, words: &[impl AsRef<str>]) -> Result<(), Error> {
        let mut open: Option<Flag> = None;
        for word in words.iter().map(|word| word.as_ref().trim()) {
            require_printable(word)?;
            if let Some(flag) = Flag::parse(word) {
                open.replace(flag).into_iter().for_each(|flag| self.push(flag));
                continue;
            }
            let has_model = self.model.is_some() || open.as_ref().is_some_and(|flag| flag.name == "model");
            match open.as_mut().filter(|flag| !flag.is_switch() || truth(word).is_some()) {
                Some(flag) if flag.values.is_empty() || has_model => flag.values.push(word.into()),
                _ if !has_model => self.model = Some(word.into()),
                _ => {
                    return Err(Error(format!(
                        "{word:?} is neither the model nor a flag's value; remove it, or quote the value that it belongs to"
                    )));
                }
            }
        }
        open.into_iter().for_each(|flag| self.push(flag));
        Ok(())
    }

    fn push(&mut self, mut flag: Flag) {
        if flag.name == "model" && flag.values.len() == 1 {
            self.model = flag.values.pop();
            return;
        }
        self.flags.retain(|earlier| earlier.name.trim_start_matches("no-") != flag.name.trim_start_matches("no-"));
        self.flags.push(flag);
    }
}

/// The line to paste into a shell.
impl fmt::Display for VllmCommand {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.environment.iter().try_for_each(|(name, value)| write!(f, "{name}={} ", quote(value)))?;
        write!(f, "vllm serve {}", quote(self.model.as_deref().unwrap_or("MODEL")))?;
        for Flag { name, values } in &self.flags {
            write!(f, " {}", quote(&format!("--{name}")))?;
            values.iter().try_for_each(|value| write!(f, " {}", quote(value)))?;
        }
        Ok(())
    }
}

/// One word for a POSIX shell.
pub fn quote(word: &str) -> String {
    // Recipes spread a flag's JSON over several lines.
    let json =
        serde_json::from_str(word).ok().filter(|json: &Value| json.is_object() && word.contains(char::is_control));
    let word = json.map_or(word.into(), |json| json.to_string());
    shlex::Quoter::new().allow_nul(true).quote(&word).expect("only a NUL is refused").into_owned()
}

/// Words for a POSIX shell, on one line.
pub fn shell_words(words: &[String]) -> String {
    Vec::from_iter(words.iter().map(|word| quote(word))).join(" ")
}

/// Where vLLM's own arguments begin.
fn arguments_start(words: &[impl AsRef<str>]) -> Option<usize> {
    let word = |index: usize| words.get(index).map_or("", AsRef::as_ref);
    let is_serve = |at| word(at).rsplit('/').next() == Some("vllm") && word(at + 1) == "serve";
    let is_server = |at| word(at).starts_with("vllm.entrypoints.") || word(at).contains("vllm/vllm-openai");
    let serve = (0..words.len()).find(|&at| is_serve(at)).map(|at| at + 2);
    serve.or((0..words.len()).rfind(|&at| is_server(at)).map(|at| at + 1))
}

fn is_whole_line(word: &str) -> bool {
    let words: Vec<&str> = word.split_whitespace().filter(|&word| word != "\\").collect();
    words.len() > 1 && arguments_start(&words).is_some()
}

/// Splits as a shell would, expands nothing, and stops at a pipe or a redirection.
fn split_line(line: &str) -> Result<Vec<String>, Error> {
    let lines: Vec<&str> = line.lines().map(|line| line.trim_end().trim_end_matches('\\')).collect();
    let words = shlex::split(&lines.join("\n").replace(" \\ ", " "));
    let mut words =
        words.ok_or_else(|| Error("the pasted line has a quote that is never closed; paste all of it".into()))?;
    let is_operator = |word: &String| word.trim_start_matches(['1', '2']).starts_with(['>', '|', '&', ';']);
    let start = arguments_start(&words).unwrap_or(0);
    words.truncate(words[start..].iter().position(is_operator).map_or(words.len(), |end| start + end));
    Ok(words)
}

fn is_variable(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_uppercase()) && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

/// Quoting keeps text from a shell, but not from a terminal.
fn require_printable(word: &str) -> Result<(), Error> {
    match word.chars().any(|c| c.is_control() && !matches!(c, '\n' | '\t')) {
        true => Err(Error(format!("{word:?} holds a control character; remove it"))),
        false => Ok(()),
    }
}
