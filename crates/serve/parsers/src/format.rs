//! The formats: their names, their markers, and how a chat template gives them away.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::markers::*;
use crate::{deepseek, gemma, harmony, xml};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToolFormat {
    /// `<tool_call>{"name": "f", "arguments": {}}</tool_call>`
    Hermes,
    /// `<tool_call><function=f><parameter=p>1</parameter></function></tool_call>`
    QwenXml,
    /// `{"name": "f", "parameters": {}}`, at the start or after `<|python_tag|>`
    Llama3,
    /// `[TOOL_CALLS][{"name": "f", "arguments": {}}]` or `[TOOL_CALLS]f[ARGS]{}`
    Mistral,
    /// `<|tool_call|>[{"name": "f", "arguments": {}}]`
    Granite,
    /// `<|content_invoke_tool_json|>{"name": "f", "args": {}}<|end_message|>`
    Inkling,
    /// `<|channel|>commentary to=functions.f<|message|>{}<|call|>`
    Harmony,
    /// `<|tool_call>call:f{p:<|"|>text<|"|>}<tool_call|>`
    Gemma,
    /// `<｜tool▁call▁begin｜>f<｜tool▁sep｜>{}<｜tool▁call▁end｜>`, or with the name and a code fence after the separator
    DeepSeek { fenced: bool },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReasoningFormat {
    /// `<think>…</think>`, before the answer
    Think,
    /// `[THINK]…[/THINK]`, before the answer
    Mistral,
    /// Blocks of thinking, text and calls, in any order
    Inkling,
    /// Messages on the channels `analysis`, `commentary` and `final`
    Harmony,
    /// `<|channel>thought…<channel|>`, anywhere
    Gemma,
}

/// How an answer holds calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Calls {
    /// Wherever the model likes, in its own format.
    Free(ToolFormat),
    /// The answer is a JSON list of calls.
    List,
    /// The answer is the arguments of the first tool.
    Arguments,
}

impl ToolFormat {
    /// vLLM's names.
    pub const NAMES: &[(&str, Self)] = &[
        ("hermes", Self::Hermes),
        ("qwen3_json", Self::Hermes),
        ("granite4", Self::Hermes),
        ("qwen3_xml", Self::QwenXml),
        ("qwen3_coder", Self::QwenXml),
        ("llama3_json", Self::Llama3),
        ("llama4_json", Self::Llama3),
        ("mistral", Self::Mistral),
        ("granite", Self::Granite),
        ("inkling", Self::Inkling),
        ("openai", Self::Harmony),
        ("gemma4", Self::Gemma),
        ("deepseek_v3", Self::DeepSeek { fenced: true }),
        ("deepseek_v31", Self::DeepSeek { fenced: false }),
    ];

    /// One turn's calls, by name and arguments, as a model would write them, for a template that cannot.
    pub fn spell(self, calls: &[(&str, &Value)]) -> String {
        match self {
            Self::DeepSeek { fenced } => deepseek::spell(calls, fenced),
            _ => Vec::from_iter(calls.iter().map(|(name, arguments)| self.spell_one(name, arguments))).join("\n"),
        }
    }

    fn spell_one(self, name: &str, arguments: &Value) -> String {
        let object = |key| format!(r#"{{"name": {}, "{key}": {arguments}}}"#, Value::from(name));
        match self {
            Self::Hermes => format!("{TOOL_CALL}\n{}\n{TOOL_CALL_END}", object("arguments")),
            Self::QwenXml => xml::spell(name, arguments),
            Self::Llama3 => object("parameters"),
            Self::Mistral => format!("[TOOL_CALLS][{}]", object("arguments")),
            Self::Granite => format!("<|tool_call|>[{}]", object("arguments")),
            Self::Inkling => format!("{INKLING_CALL}{}{INKLING_END}", object("args")),
            Self::Harmony => format!("{}{name}{}{arguments}{}", harmony::CALL, harmony::MESSAGE, harmony::CALL_END),
            Self::Gemma => gemma::spell(name, arguments),
            Self::DeepSeek { .. } => self.spell(&[(name, arguments)]),
        }
    }

    /// Whether JSON at the start of an answer may be a call, without any marker.
    pub fn may_be_bare(self) -> bool {
        matches!(self, Self::Llama3 | Self::Granite)
    }

    /// Tokens that end the model's turn, although some checkpoints do not list them.
    pub fn stop_tokens(self) -> &'static [&'static str] {
        match self {
            Self::Harmony => &[harmony::RETURN, harmony::CALL_END],
            Self::Gemma => &["<turn|>", "<|tool_response>"],
            _ => &[],
        }
    }

    /// The reasoning without which these calls cannot be read.
    pub fn reasoning(self) -> Option<ReasoningFormat> {
        match self {
            Self::Inkling => Some(ReasoningFormat::Inkling),
            Self::Harmony => Some(ReasoningFormat::Harmony),
            _ => None,
        }
    }

    /// The format that a chat template teaches.
    pub fn of_template(source: &str) -> Option<Self> {
        let signs: [(&[&str], Self); 10] = [
            (&[harmony::CHANNEL, harmony::CALL_END], Self::Harmony),
            (&[gemma::CALL], Self::Gemma),
            (&[deepseek::CALL, FENCE], Self::DeepSeek { fenced: true }),
            (&[deepseek::CALL], Self::DeepSeek { fenced: false }),
            (&[INKLING_CALL], Self::Inkling),
            (&[xml::FUNCTION, "<parameter="], Self::QwenXml),
            (&[MISTRAL_CALLS], Self::Mistral),
            (&[GRANITE_CALLS], Self::Granite),
            (&[TOOL_CALL, "\"arguments"], Self::Hermes),
            (&["<|start_header_id|>", "ipython"], Self::Llama3),
        ];
        let source = source.replace('\\', "");
        signs.into_iter().find(|(signs, _)| signs.iter().all(|sign| source.contains(sign))).map(|(_, format)| format)
    }
}

impl ReasoningFormat {
    /// vLLM's names.
    pub const NAMES: &[(&str, Self)] = &[
        ("deepseek_r1", Self::Think),
        ("deepseek_v3", Self::Think),
        ("qwen3", Self::Think),
        ("mistral", Self::Mistral),
        ("inkling", Self::Inkling),
        ("openai_gptoss", Self::Harmony),
        ("gemma4", Self::Gemma),
    ];

    /// The format that a chat template knows. Some only cut earlier reasoning off at its end.
    pub fn of_template(source: &str) -> Option<Self> {
        let signs = [
            (INKLING_THINKING, Self::Inkling),
            (harmony::ANALYSIS, Self::Harmony),
            (Self::Gemma.closer(), Self::Gemma),
            (Self::Mistral.opener(), Self::Mistral),
            (Self::Think.opener(), Self::Think),
            (Self::Think.closer(), Self::Think),
        ];
        signs.into_iter().find(|(sign, _)| source.contains(sign)).map(|(_, format)| format)
    }

    pub fn opener(self) -> &'static str {
        if self == Self::Harmony { harmony::ANALYSIS } else { self.markers()[0] }
    }

    /// The marker after which the answer starts, or in Harmony its header.
    pub fn closer(self) -> &'static str {
        if self == Self::Harmony { harmony::END } else { self.markers()[1] }
    }

    /// Whether a thought may also follow other text.
    pub fn opens_anywhere(self) -> bool {
        !matches!(self, Self::Think | Self::Mistral)
    }

    /// The marker that ends one thought. An answer need not come next.
    pub fn end_of_thought(self) -> &'static str {
        if self == Self::Inkling { INKLING_END } else { self.closer() }
    }

    pub(crate) fn markers(self) -> &'static [&'static str] {
        match self {
            Self::Think => &["<think>", "</think>"],
            Self::Mistral => &["[THINK]", "[/THINK]"],
            Self::Harmony => harmony::MARKERS,
            // The opener is a token and a word.
            Self::Gemma => &["<|channel>thought", "<channel|>", "<|channel>"],
            Self::Inkling => &[
                INKLING_THINKING,
                INKLING_TEXT,
                INKLING_CALL,
                INKLING_END,
                INKLING_MODEL,
                "<|content_model_end_sampling|>",
            ],
        }
    }
}

impl Calls {
    pub(crate) fn openers(self) -> &'static [&'static str] {
        match self {
            Self::Free(ToolFormat::Hermes) => &[TOOL_CALL],
            // These models sometimes forget the outer tag.
            Self::Free(ToolFormat::QwenXml) => &[TOOL_CALL, xml::FUNCTION],
            Self::Free(ToolFormat::Llama3) => &[PYTHON_TAG],
            Self::Free(ToolFormat::Mistral) => &[MISTRAL_CALLS],
            Self::Free(ToolFormat::Granite) => &[GRANITE_CALLS, TOOL_CALL],
            Self::Free(ToolFormat::Inkling) => &[INKLING_CALL],
            Self::Free(ToolFormat::Harmony) => &[harmony::CALL],
            Self::Free(ToolFormat::Gemma) => &[gemma::CALL],
            Self::Free(ToolFormat::DeepSeek { .. }) => &[deepseek::CALLS, deepseek::CALL],
            Self::List | Self::Arguments => &[],
        }
    }

    /// What may follow a call. The last one ends it, or ends its list.
    pub(crate) fn closers(self) -> &'static [&'static str] {
        match self {
            Self::Free(ToolFormat::Hermes | ToolFormat::QwenXml | ToolFormat::Granite) => {
                &[FENCE_END, xml::FUNCTION_END, TOOL_CALL_END]
            }
            Self::Free(ToolFormat::Inkling) => &[INKLING_END],
            Self::Free(ToolFormat::Harmony) => &[harmony::CALL_END],
            Self::Free(ToolFormat::Gemma) => &[gemma::CALL_END],
            Self::Free(ToolFormat::DeepSeek { .. }) => &[FENCE_END, deepseek::CALL_END, deepseek::CALLS_END],
            _ => &[],
        }
    }

    /// Whether a call may be an object that holds its own name, so that several can follow one marker.
    pub(crate) fn has_envelopes(self) -> bool {
        use ToolFormat::{DeepSeek, Gemma, Harmony};
        !matches!(self, Self::Free(Harmony | Gemma | DeepSeek { .. }) | Self::Arguments)
    }

    /// Whether JSON at the start of an answer may be a call, without any marker.
    pub(crate) fn may_be_bare(self) -> bool {
        if let Self::Free(format) = self { format.may_be_bare() } else { true }
    }

    pub(crate) fn markers(self) -> impl Iterator<Item = &'static str> {
        let inner: &[_] = match self {
            Self::Free(ToolFormat::Mistral) => &[MISTRAL_ARGUMENTS, MISTRAL_ID],
            Self::Free(ToolFormat::Gemma) => &[gemma::QUOTE],
            Self::Free(ToolFormat::DeepSeek { .. }) => &[deepseek::SEPARATOR],
            _ => &[],
        };
        // A code fence is ordinary text, too.
        self.openers().iter().chain(self.closers()).chain(inner).copied().filter(|&marker| marker != FENCE_END)
    }
}
