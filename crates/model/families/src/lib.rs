//! From `config.json` to a graph: a file for each family, over shared blocks. It knows no device and no rank.

mod blocks;
mod config;
mod decoder;
mod families;
mod quantization;
mod rope;

use std::borrow::Cow;
use std::collections::HashSet;

use plimsoll_graph::Graph;
use serde_json::Value;

use crate::config::Config;
use crate::families::FAMILIES;
pub use crate::quantization::{Quantization, Scheme, Spelling};

/// The longest context that is planned for, whatever a config claims.
pub const MAX_CONTEXT: usize = 1 << 24;

#[derive(Clone, Debug)]
pub struct Model {
    /// Whole and unfused.
    pub graph: Graph,
    /// The longest context that the model is made for.
    pub max_context: usize,
    /// The towers for images and sound, which are not served.
    pub skipped_towers: Vec<&'static str>,
    pub quantization: Option<Quantization>,
    /// Tensors that a checkpoint may hold and the graph does not read, by a part of their names.
    skipped: Vec<&'static str>,
    /// The same, by how their names start.
    skipped_modules: Vec<String>,
}

/// What is known only after planning. It picks among spellings and constants, and never changes a size.
#[derive(Clone, Copy)]
pub struct Hints<'a> {
    /// Whether the checkpoint has a tensor of this name.
    pub has: &'a dyn Fn(&str) -> bool,
    pub context: usize,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("config.json has no `model_type`, so it does not describe a transformers model; check the model's name")]
    NoFamily,
    #[error("the architecture {0:?} is not supported; choose a model whose `model_type` is one of: {names}", names = families())]
    UnknownFamily(String),
    #[error("config.json: `{key}` is {found}, but must be {expected}; correct it, or download the model again")]
    Invalid { key: String, found: String, expected: String },
    #[error("config.json: `{key}` is {found}, which Plimsoll does not implement; {cure}")]
    Unsupported { key: String, found: String, cure: String },
    #[error(
        "the checkpoint has {count} tensors that its config.json does not account for, such as {first:?}; ignoring them \
         would give wrong answers, so check that the config and the weights belong together"
    )]
    Unused { first: String, count: usize },
    #[error(
        "{ranks} ranks would cut {tensor:?} inside the 16 columns that are the least to share a scale; use \
         --tensor-parallel-size {works}"
    )]
    Cut { tensor: String, ranks: usize, works: usize },
}

impl Model {
    /// Reads a config as transformers does, with its defaults for missing keys. That is enough to plan.
    pub fn from_config(config: &Value) -> Result<Self, Error> {
        Self::for_checkpoint(config, Hints { has: &|_| false, context: 0 })
    }

    /// The same model, ready to load.
    pub fn for_checkpoint(config: &Value, hints: Hints) -> Result<Self, Error> {
        let name = config.get("model_type").and_then(Value::as_str).ok_or(Error::NoFamily)?;
        let (_, build) =
            FAMILIES.iter().find(|(family, _)| *family == name).ok_or_else(|| Error::UnknownFamily(name.into()))?;
        let mut model = Self { quantization: Quantization::read(config)?, ..build(&Config::new(config), hints)? };
        model.quantization.iter().try_for_each(|quantization| quantization.mark(&mut model.graph))?;
        Ok(model)
    }

    /// The name and shape of every tensor that the graph reads from a checkpoint.
    pub fn tensors(&self) -> impl Iterator<Item = (Cow<'_, str>, &[usize])> {
        self.graph.weights.iter().flat_map(|weight| weight.tensors())
    }

    /// Fails if any of a checkpoint's tensors is neither read nor known to be needless.
    pub fn check_unused<'a>(&self, names: impl Iterator<Item = &'a str>) -> Result<(), Error> {
        let read: HashSet<Cow<str>> = self.tensors().map(|(name, _)| name).collect();
        let needless = |name: &str| {
            self.skipped.iter().any(|part| name.contains(part))
                || self.skipped_modules.iter().any(|start| name.starts_with(start))
        };
        let unused: Vec<&str> = names.filter(|&name| !read.contains(name) && !needless(name)).collect();
        unused.iter().min().map_or(Ok(()), |first| Err(Error::Unused { first: first.to_string(), count: unused.len() }))
    }

    fn new(graph: Graph, max_context: usize) -> Self {
        // Old checkpoints store their frequencies, and some keep a copy of a tied head.
        Self {
            graph,
            max_context,
            skipped_towers: Vec::new(),
            quantization: None,
            skipped_modules: Vec::new(),
            skipped: vec!["rotary_emb.inv_freq", "lm_head.weight"],
        }
    }

    fn without(mut self, tower: &'static str, tensors: &[&'static str]) -> Self {
        self.skipped_towers.push(tower);
        self.skipped.extend(tensors);
        self
    }
}

fn families() -> String {
    FAMILIES.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ")
}
