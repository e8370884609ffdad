//! The fields of vLLM's pooling routes.

use schemars::JsonSchema;
use serde::Deserialize;

use crate::parse::field::{Integer, Lazy, TextOr};

/// How texts become tokens, on every route.
#[derive(Deserialize, JsonSchema)]
pub struct CutFields {
    /// Cut each input to this many tokens, or with -1 to the model's length
    pub truncate_prompt_tokens: Option<Integer>,
    pub truncation_side: Option<TruncationSide>,
    pub add_special_tokens: Option<bool>,
    /// One of the model's prompts, to put before each text or query
    pub prompt_name: Option<String>,
    /// Whether a vector is normalised, or a logit gets the model's activation
    pub use_activation: Option<bool>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum TruncationSide {
    Left,
    #[default]
    Right,
}

#[derive(Deserialize, JsonSchema)]
pub struct InputFields<'a> {
    /// A text, a list of token ids, or a list of either
    #[serde(borrow)]
    pub input: Option<Lazy<'a, TextOr<Vec<serde_json::Value>>>>,
}

#[derive(Deserialize, JsonSchema)]
pub struct VectorFields {
    pub dimensions: Option<Integer>,
    pub encoding_format: Option<EncodingFormat>,
    pub embed_dtype: Option<EmbedDtype>,
    pub endianness: Option<Endianness>,
}

#[derive(PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum EncodingFormat {
    Float,
    Base64,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum EmbedDtype {
    #[default]
    Float32,
    Float16,
    Bfloat16,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Endianness {
    Native,
    Little,
    Big,
}

/// A document in Cohere's first API.
#[derive(Deserialize, JsonSchema)]
pub struct DocumentParam {
    pub text: String,
}

pub type PairTexts<'a> = Option<Lazy<'a, TextOr<Vec<TextOr<DocumentParam>>>>>;

#[derive(Deserialize, JsonSchema)]
pub struct RerankFields<'a> {
    #[serde(borrow)]
    #[schemars(required)]
    pub query: Option<Lazy<'a, String>>,
    #[schemars(required)]
    pub documents: PairTexts<'a>,
    /// 0 gives all
    pub top_n: Option<Integer>,
    pub return_documents: Option<bool>,
}

/// `queries` with `documents` or `items`, `text_1` with `text_2`, or `data_1` with `data_2`.
#[derive(Deserialize, JsonSchema)]
pub struct ScoreFields<'a> {
    #[serde(borrow)]
    pub queries: PairTexts<'a>,
    pub text_1: PairTexts<'a>,
    pub data_1: PairTexts<'a>,
    pub documents: PairTexts<'a>,
    pub items: PairTexts<'a>,
    pub text_2: PairTexts<'a>,
    pub data_2: PairTexts<'a>,
}

#[derive(Deserialize, JsonSchema)]
pub struct PairFields {
    /// For a reranker with a template
    pub instruction: Option<String>,
    /// 0 sets no limit
    pub max_tokens_per_query: Option<Integer>,
    pub max_tokens_per_doc: Option<Integer>,
}
