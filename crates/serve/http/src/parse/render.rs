//! A conversation as a prompt, and what that prompt leads us to expect of the answer.

use std::sync::Arc;

use plimsoll_parsers::{Syntax, ToolFormat};
use plimsoll_request::Image;

use super::body::Body;
use super::field::Name;
use super::images::PromptImages;
use super::quoting::Quoter;
use super::request::Conversation;
use super::thinking::{self, Outlook};
use super::tools::ToolChoice;
use super::variables::Variables;
use super::{guidance, history, prompt, quirks};
use crate::grammar::Constraint;
use crate::text::{ControlTokens, Reading, RenderError};
use crate::{ApiError, Limits, ModelConfig, Text};

/// Marks the end of a message that is to be continued. Its own text may also occur in the template's.
const UNFINISHED: &str = "plimsoll_unfinished_message";

pub struct WrittenPrompt<'a> {
    pub prompt: String,
    pub reading: Reading,
    syntax: Syntax,
    images: Option<PromptImages<'a>>,
}

pub struct ChatPrompt {
    pub tokens: Arc<[u32]>,
    pub images: Vec<Image>,
    pub syntax: Syntax,
}

/// The tokens of [`written`], and the images among them.
pub fn chat(
    conversation: Conversation,
    body: &Body,
    text: &Text,
    config: &ModelConfig,
    constraint: &mut Option<Constraint>,
) -> Result<ChatPrompt, ApiError> {
    let (name, limits) = (conversation.messages.name, &config.limits);
    let WrittenPrompt { prompt, reading, syntax, images } = written(conversation, body, text, config, constraint)?;
    let tokens = prompt::tokenize(name, &prompt, reading, text, limits)?;
    let (tokens, images) = match images {
        Some(images) => images.expand(&tokens, limits.max_model_len)?,
        None => (tokens, Vec::new()),
    };
    Ok(ChatPrompt { tokens: prompt::checked(name, tokens, limits)?, images, syntax })
}

/// `constraint` is what the request's other fields ask of the answer. A forced call takes its place, and either waits
/// for the end of the reasoning.
pub fn written<'a>(
    conversation: Conversation,
    body: &'a Body,
    text: &'a Text,
    config: &ModelConfig,
    constraint: &mut Option<Constraint>,
) -> Result<WrittenPrompt<'a>, ApiError> {
    let Conversation { messages, mut tools, mut variables, effort, continued_by, .. } = conversation;
    let (name, limits) = (messages.name, &config.limits);
    let template = text.template_for(!tools.declared.is_empty());
    let other_way = if limits.pools() { "send `input`" } else { "use /v1/completions" };
    let cure = format_args!("start with --chat-template or --tokenizer, or {other_way}");
    let template = template.map_err(|reason| ApiError::bad_request(format_args!("{reason}; {cure}")))?;
    let capabilities = &template.capabilities;
    let format = config.parsers.tool_calls.or(capabilities.tool_format).unwrap_or(ToolFormat::Hermes);
    let reasoning = config.parsers.reasoning.or(capabilities.reasoning_format).or(format.reasoning());
    let opens_answer = conversation.add_generation_prompt.unwrap_or(continued_by.is_none());
    if let Some(name) = continued_by.filter(|_| opens_answer) {
        return Err(ApiError::field(name, "needs `add_generation_prompt` to be false"));
    }

    // The reply has its own limit, so a model that makes several calls all the same has them all delivered.
    tools.parallel &= !capabilities.takes_one_call;
    guidance::add_calls(constraint, &tools, format, body)?;
    let is_forced_call = matches!(tools.choice, ToolChoice::Required | ToolChoice::Named(_));
    let (calls, callable) = (tools.calls(format), tools.callable(body)?);
    let function = tools.named().map(str::to_owned);

    let quoter = Quoter { control: &text.control, body, image_tokens: body.images.reserved_tokens(text) };
    let unmarked_room = body.text_room();
    tools.declared.iter_mut().try_for_each(|function| quoter.function(function))?;
    let mut messages = history::fit(messages, &tools, &quoter, template, format)?;
    let images = body.images.place(name, &mut messages, capabilities, text)?;
    quirks::fit_tools(&mut tools.declared, body, capabilities)?;
    if let Some(last) = messages.last_mut().filter(|_| continued_by.is_some()) {
        last.content.extend([UNFINISHED, " "]);
    }
    variables.get_mut("documents").map_or(Ok(()), |documents| quoter.tree(documents))?;
    let others = thinking::variables(variables, effort, &text.template_defaults, capabilities)?;
    let may_think = !thinking::is_off(&others);
    let variables = Variables {
        messages: &messages,
        tools: &tools.declared,
        add_generation_prompt: opens_answer,
        others: &others,
        capabilities,
    };
    // The marks do not count against the prompt's length.
    let marks_bytes = unmarked_room - body.text_room();
    let rendered = template.render(&variables, limits.prompt_bytes() + marks_bytes);
    let mut prompt = rendered.map_err(|error| refusal(name, error, limits))?;
    // The tokenizer needs the scratch that these took.
    drop((messages, tools, others));
    if let Some(name) = continued_by {
        reopen(name, &mut prompt)?;
    }
    let (mut prompt, gap) = resolve(name, prompt, text)?;
    if let Some(images) = &images {
        prompt = images.mark(&prompt)?;
    }

    let is_reasoning = |prompt: &str| reasoning.is_some_and(|format| prompt.trim_end().ends_with(format.opener()));
    if let Some(format) = reasoning {
        if !may_think {
            thinking::skip(&mut prompt, format);
        }
        match constraint {
            Some(constraint) if opens_answer && constraint.shape.is_some() => {
                let outlook =
                    Outlook { format, capabilities, may_think, is_forced_call, function: function.as_deref() };
                outlook.settle(&mut prompt, constraint);
            }
            Some(constraint) => constraint.after = is_reasoning(&prompt).then(|| format.closer().to_owned()),
            None => {}
        }
        if let Some(budget) = conversation.thinking_budget {
            guidance::add_budget(constraint, budget, format, is_reasoning(&prompt));
        }
    }
    let syntax = Syntax { reasoning, starts_in_reasoning: is_reasoning(&prompt), calls, tools: callable };
    let reading = Reading { add_special_tokens: conversation.add_special_tokens, gap: Some(gap) };
    Ok(WrittenPrompt { prompt, reading, syntax, images })
}

pub fn refusal(name: Name, error: RenderError, limits: &Limits) -> ApiError {
    match error {
        RenderError::TooLong => prompt::too_many_bytes(limits),
        RenderError::Fenced(breach) => crate::worker::refusal(name, &breach),
        RenderError::Failed(error) => {
            let error = ControlTokens::unmark(&error.to_string());
            ApiError::field(name, format_args!("cannot go into the model's template: {error}"))
        }
    }
}

/// A marked prompt without its marks, and its gap.
pub fn resolve(name: Name, prompt: String, text: &Text) -> Result<(String, char), ApiError> {
    let crowded = || ApiError::field(name, "has too many characters that Unicode does not define; send text");
    text.control.resolve(prompt).ok_or_else(crowded)
}

/// Takes off whatever the template put after the last message, so that the model goes on with it.
fn reopen(name: Name, prompt: &mut String) -> Result<(), ApiError> {
    let dropped = || ApiError::field(name, "needs a last message with text that the template keeps");
    let (before, after) = prompt.rsplit_once(UNFINISHED).ok_or_else(dropped)?;
    // The space after the mark is gone where the template trims its messages.
    prompt.truncate(if after.starts_with(' ') { before.len() } else { before.trim_end().len() });
    Ok(())
}
