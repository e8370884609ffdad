//! What a chat template does with the less common parts of a conversation, found by trying each one.

use plimsoll_parsers::ReasoningFormat::Think;
use plimsoll_parsers::{ReasoningFormat, ToolFormat};
use serde_json::{Value, json};

use super::Template;

const PROBE: &str = "plimsoll_probe";
const RENDERED_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Debug, Default)]
pub struct Habits {
    pub tool_format: Option<ToolFormat>,
    pub reasoning_format: Option<ReasoningFormat>,
    /// The model opens its reasoning by itself, unless the prompt has closed it.
    pub opens_reasoning: bool,
    pub shows_tools: bool,
    pub shows_calls: bool,
    pub shows_results: bool,
    pub shows_first_system: bool,
    pub shows_later_system: bool,
    pub shows_reasoning_without_calls: bool,
    /// It refuses a turn's second call, or drops it.
    pub takes_one_call: bool,
    /// It shows a call only if the arguments are JSON in a string.
    pub takes_arguments_as_text: bool,
    /// It refuses two turns of the user's in a row, or drops one.
    pub needs_alternation: bool,
}

impl Habits {
    pub fn of(template: &Template, source: &str) -> Self {
        let shows = |messages: &[&Value], description: &str| {
            let parameters = json!({"type": "object", "properties": {"p": {"type": "string", "description": "d"}}});
            let function = json!({"name": "f", "description": description, "parameters": parameters});
            let tools = (!description.is_empty()).then(|| [json!({"type": "function", "function": function})]);
            let variables =
                [("messages", json!(messages)), ("tools", json!(tools)), ("add_generation_prompt", json!(true))];
            let variables = variables.into_iter().map(|(name, value)| (name.to_owned(), value)).collect();
            template.render(&variables, RENDERED_BYTES).is_ok_and(|prompt| prompt.contains(PROBE))
        };
        let says = |role, content| json!({"role": role, "content": content});
        let (user, assistant, system) = (says("user", "a"), says("assistant", "b"), says("system", PROBE));
        let id = "123456789";
        let spelled_calls = |values: &[&str], as_text: bool| {
            let call = |value| {
                let arguments = json!({"p": value});
                let arguments = if as_text { arguments.to_string().into() } else { arguments };
                json!({"id": id, "type": "function", "function": {"name": "f", "arguments": arguments}})
            };
            json!({"role": "assistant", "content": "", "tool_calls": Value::from_iter(values.iter().map(call))})
        };
        let result = |content| json!({"role": "tool", "tool_call_id": id, "content": content});
        let shows_call = |as_text| shows(&[&user, &spelled_calls(&[PROBE], as_text), &result("r")], "d");
        let takes_arguments_as_text = !shows_call(false) && shows_call(true);
        let calls = |values| spelled_calls(values, takes_arguments_as_text);
        let (shows_tools, shows_calls) = (shows(&[&user], PROBE), shows_call(takes_arguments_as_text));
        let (shows_first_system, other_system) = (shows(&[&system, &user], ""), says("system", "s"));
        let thought = json!({"role": "assistant", "content": "b", "reasoning": PROBE, "reasoning_content": PROBE});
        let tool_format = ToolFormat::of_template(source);
        let is_deepseek = matches!(tool_format, Some(ToolFormat::DeepSeek { .. }));
        let [opens, closes] = [Think.opener(), Think.closer()].map(|tag| source.contains(tag));
        Self {
            tool_format,
            reasoning_format: ReasoningFormat::of_template(source),
            // Some of R1's templates only cut earlier thoughts off.
            opens_reasoning: source.contains("enable_thinking") || (is_deepseek && closes && !opens),
            shows_tools,
            shows_calls,
            // Simple templates print any role, even one that the model has never seen.
            shows_results: (shows_tools || shows_calls || is_deepseek)
                && shows(&[&user, &calls(&["v"]), &result(PROBE)], "d"),
            shows_first_system,
            // Some templates keep only the last.
            shows_later_system: shows(&[&user, &assistant, &system, &user], "")
                && (!shows_first_system || shows(&[&system, &user, &assistant, &other_system, &user], "")),
            needs_alternation: !shows(&[&says("user", PROBE), &user], ""),
            shows_reasoning_without_calls: shows(&[&user, &thought], ""),
            takes_one_call: shows_calls && !shows(&[&user, &calls(&["v", PROBE]), &result("r"), &result("r")], "d"),
            takes_arguments_as_text,
        }
    }
}
