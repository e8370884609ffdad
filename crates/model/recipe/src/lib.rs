//! How a model's hidden states become an embedding or scores, from sentence-transformers' files and its config.

use std::collections::BTreeMap;

use plimsoll_graph::PoolMode;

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
