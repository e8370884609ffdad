//! What the server and the grammar helper say to each other.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{CallRules, FunctionRule, ThinkingBudget};

/// The helper's first message.
#[derive(Serialize, Deserialize)]
pub struct GrammarSetup<'a> {
    pub cache_bytes: u64,
    /// For each model that generates, its encoded [`SpelledTokens`]. Only one at a time need be decoded.
    #[serde(borrow)]
    pub vocabularies: Vec<&'a [u8]>,
}

/// For each token, its bytes and whether it is special.
pub type SpelledTokens<'a> = Vec<(&'a [u8], bool)>;

/// All that a grammar's masks depend on.
#[derive(Serialize, Deserialize)]
pub struct Recipe {
    pub shape: Option<Shape>,
    pub calls: Option<CallRules>,
    pub after: Option<String>,
    /// The tokens between `after` and the shape.
    pub bridge: Vec<u32>,
    /// With the tokens of its closer.
    pub budget: Option<(ThinkingBudget, Vec<u32>)>,
    pub stop_tokens: Vec<u32>,
}

#[derive(Serialize, Deserialize)]
pub enum Shape {
    /// A JSON schema.
    Json(String),
    /// A JSON list of calls.
    Calls {
        functions: Vec<FunctionRule>,
        parallel: bool,
    },
    Regex(String),
    Choice(Vec<String>),
    /// llguidance's Lark, in which `%json {…}` embeds a schema and `<name>` is a special token. Or else GBNF.
    Grammar(String),
}

/// Asks for a mask. The server first sends only what is new, and everything if the answer is [`Ruling::Unknown`].
#[derive(Serialize, Deserialize)]
pub struct GrammarQuery<'a> {
    /// Its place in the setup.
    pub vocabulary: usize,
    /// Names the recipe.
    pub key: u128,
    #[serde(borrow)]
    pub recipe: Option<&'a [u8]>,
    /// `None` asks for the first mask.
    pub output: Option<OutputTail>,
}

/// The end of one choice's output.
#[derive(Serialize, Deserialize)]
pub struct OutputTail {
    /// Where the helper keeps its parser. A choice that has ended leaves its slot to a later one.
    pub slot: usize,
    pub choice: u64,
    /// Tokens before these, which the helper has been told.
    pub known: usize,
    pub tokens: Vec<u32>,
    pub draft: TimedDraft,
}

/// Tokens that may come next, or may not.
#[derive(Default, Serialize, Deserialize)]
pub struct TimedDraft {
    pub tokens: Vec<u32>,
    /// The helper leaves out the masks that it does not expect to have this long after the query.
    pub time: Duration,
}

#[derive(Serialize, Deserialize)]
pub enum Ruling<'a> {
    /// The next mask, and one after each of the draft's first tokens. Their words are in this machine's byte order.
    #[serde(borrow)]
    Masks(Vec<&'a [u8]>),
    Unknown,
    /// It continues a sentence that starts with the field's name.
    Complaint(&'a str),
}

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    postcard::to_allocvec(message).expect("these types have no part that can fail")
}
