//! A recipe, as the front end and the families need it.

use std::collections::BTreeMap;

use plimsoll_graph::{Activation, PoolMode};

/// A recipe, with what only the graph and the loader need of it.
#[derive(Clone, Debug, PartialEq)]
pub struct PooledModel {
    /// It has no modes where the family's classifier decides.
    pub recipe: Recipe,
    pub head: PoolHead,
    /// In tokens. The model may have positions for more.
    pub longest_input: Option<usize>,
    /// Those with weights of their own, whose tensors are named as in `2_Dense/linear.weight`.
    pub weight_folders: Vec<String>,
}

/// What follows the pool.
#[derive(Clone, Debug, PartialEq)]
pub enum PoolHead {
    Layers(Vec<HeadLayer>),
    /// The family's own.
    Classifier {
        labels: usize,
    },
    /// A decoder's logits for these tokens.
    Tokens(Vec<usize>),
}

#[derive(Clone, Debug, PartialEq)]
pub enum HeadLayer {
    Dense { module: String, width: usize, bias: bool, activation: Option<Activation> },
    LayerNorm { module: String, bias: bool, eps: f32 },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Recipe {
    /// Their results stand side by side.
    pub modes: Vec<PoolMode>,
    /// If not, the tokens of a prompt, and those before it, are left out of the pool.
    pub pools_prompt: bool,
    pub output: PooledOutput,
    /// Whether texts are put in lower case before they are tokenised.
    pub lower_case: bool,
    /// Texts to put before an input, by name.
    pub prompts: BTreeMap<String, String>,
    /// The name of the one for a request that names none. It is among `prompts`.
    pub default_prompt: Option<String>,
}

/// What the head's row for an input stands for.
#[derive(Clone, Debug, PartialEq)]
pub enum PooledOutput {
    Embedding {
        /// Whether it is scaled to a length of 1, after it is cut.
        normalised: bool,
        /// What it is cut to, unless a request says.
        dimensions: Option<usize>,
    },
    /// A logit for each label.
    Classes { labels: Vec<String>, activation: ScoreActivation },
    /// A decoder's logit for a token such as "yes", less that for "no" if the row has a second value.
    Verdict { activation: ScoreActivation },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScoreActivation {
    Identity,
    Sigmoid,
    Softmax,
}

impl PooledModel {
    pub(crate) fn new(modes: Vec<PoolMode>, head: PoolHead, output: PooledOutput) -> Self {
        let prompts = BTreeMap::new();
        let recipe = Recipe { modes, pools_prompt: true, output, lower_case: false, prompts, default_prompt: None };
        Self { recipe, head, longest_input: None, weight_folders: Vec::new() }
    }
}

impl Recipe {
    /// A sentence for the operator. `width` is that of the head's row.
    pub fn describe(&self, width: usize) -> String {
        let mode = |mode: &PoolMode| match mode {
            PoolMode::First => "the first token",
            PoolMode::Last => "the last token",
            PoolMode::Max => "the maximum over the tokens",
            PoolMode::Mean => "the mean of the tokens",
            PoolMode::SqrtMean => "the scaled sum of the tokens",
            PoolMode::WeightedMean => "the weighted mean of the tokens",
        };
        let what = match &self.output {
            PooledOutput::Embedding { normalised, dimensions } => {
                let kind = if *normalised { "normalised embeddings" } else { "embeddings" };
                format!("{kind} of {} values", dimensions.unwrap_or(width))
            }
            PooledOutput::Classes { labels, .. } if labels.len() > 1 => format!("scores for {} labels", labels.len()),
            PooledOutput::Classes { .. } | PooledOutput::Verdict { .. } => "a score for each input or pair".into(),
        };
        format!("It gives {what}, from {}.", Vec::from_iter(self.modes.iter().map(mode)).join(" and "))
    }
}
