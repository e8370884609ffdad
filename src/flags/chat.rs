//! The flags that say how a conversation is written, and how its answer is read.

use std::path::Path;

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use plimsoll_http::{Object, Parsers, Text};
use plimsoll_parsers::{ReasoningFormat, ToolFormat};

use super::overrides::object;
use crate::failure::Failure;

const TEMPLATE_BYTES_MAX: u64 = 16 << 20;

#[derive(Debug, Args)]
pub struct ChatFlags {
    /// A Jinja file, or the template itself, to use instead of the model's
    #[arg(long, value_name = "FILE", value_parser = template, help_heading = "Chat")]
    chat_template: Option<String>,
    /// Variables of the template, such as enable_thinking, for requests that do not set them
    #[arg(long, value_name = "JSON", value_parser = object, help_heading = "Chat")]
    default_chat_template_kwargs: Vec<Object>,
    /// Let the model decide whether to call a tool (always on)
    #[arg(long, help_heading = "Chat")]
    enable_auto_tool_choice: bool,
    /// How the model writes tool calls [default: as its chat template does]
    #[arg(long, value_name = "NAME", value_parser = named(ToolFormat::NAMES), help_heading = "Chat")]
    tool_call_parser: Option<ToolFormat>,
    /// How the model marks its reasoning [default: as its chat template does]
    #[arg(long, value_name = "NAME", value_parser = named(ReasoningFormat::NAMES), help_heading = "Chat")]
    reasoning_parser: Option<ReasoningFormat>,
}

impl ChatFlags {
    pub fn apply(&self, text: &mut Text) -> Result<(), Failure> {
        text.template_defaults = self.default_chat_template_kwargs.clone().into_iter().flatten().collect();
        let outcome = self.chat_template.as_ref().map_or(Ok(()), |source| text.set_template(source));
        outcome.map_err(|error| Failure::bad_input(format!("--chat-template does not compile ({error}); correct it")))
    }

    pub fn parsers(&self) -> Parsers {
        Parsers { tool_calls: self.tool_call_parser, reasoning: self.reasoning_parser }
    }
}

fn named<T: Copy + Send + Sync + 'static>(names: &'static [(&str, T)]) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(names.iter().map(|&(name, _)| name))
        .try_map(|given| names.iter().find(|(name, _)| *name == given).map(|&(_, value)| value).ok_or("unknown name"))
}

fn template(given: &str) -> Result<String, String> {
    if !Path::new(given).exists() && (given.contains("{{") || given.contains("{%")) {
        return Ok(given.to_owned());
    }
    plimsoll_hub::read_text(Path::new(given), TEMPLATE_BYTES_MAX)
        .map_err(|error| format!("{error}; give the path of a Jinja file"))
}
