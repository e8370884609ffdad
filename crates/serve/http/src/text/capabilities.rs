//! What a chat template does with the less common parts of a conversation, found by trying each one.

use plimsoll_parsers::ReasoningFormat::Think;
use plimsoll_parsers::{ReasoningFormat, ToolFormat};
use serde_json::{Value, json};

/// The values of `reasoning_effort` that APIs define, from the least.
pub const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

const PROBE: &str = "plimsoll_probe";
const CALL_ID: &str = "123456789";

/// The template's prompt for these variables, unless it refuses them.
type Render<'a> = &'a dyn Fn(&Value) -> Option<String>;

#[derive(Clone, Copy, Debug, Default)]
pub struct Capabilities {
    pub tool_format: Option<ToolFormat>,
    pub reasoning_format: Option<ReasoningFormat>,
    /// The model opens its reasoning by itself, unless the prompt has closed it.
    pub opens_reasoning: bool,
    /// The member of a message that it takes reasoning from.
    pub reasoning_key: &'static str,
    /// Which of [`EFFORTS`] it knows.
    pub efforts: [bool; EFFORTS.len()],
    pub needs_parts: Roles,
    pub shows_tools: bool,
    pub shows_calls: bool,
    pub shows_results: bool,
    /// It shows a result that follows no call.
    pub shows_lone_results: bool,
    pub shows_first_system: bool,
    /// It shows the first system message only in the user's turn that ends a conversation.
    pub system_needs_last_user: bool,
    /// It shows the first system message, or the tools, only if some turn is the user's.
    pub system_needs_user: bool,
    pub tools_need_user: bool,
    pub shows_later_system: bool,
    pub shows_reasoning_without_calls: bool,
    pub shows_text_beside_calls: bool,
    /// It takes a turn of the assistant's text just before a turn of its calls.
    pub shows_text_before_calls: bool,
    /// It refuses a turn's second call, or drops it.
    pub takes_one_call: bool,
    /// It shows a call only if the arguments are JSON in a string.
    pub takes_arguments_as_text: bool,
    /// It refuses two turns of the user's in a row, or drops one.
    pub needs_alternation: bool,
    /// It shows a user's only message, but not each turn of several.
    pub drops_history: bool,
    /// It shows a reranker's roles, `query` and `document`.
    pub shows_pairs: bool,
    /// It writes something for an image among a user's parts, or a result's.
    pub shows_images: bool,
    pub shows_result_images: bool,
}

/// The roles whose content a template shows only if it is a list of parts.
#[derive(Clone, Copy, Debug, Default)]
pub struct Roles {
    pub system: bool,
    pub user: bool,
    pub assistant: bool,
    pub tool: bool,
    pub pair: bool,
}

impl Capabilities {
    pub fn of(render: Render, source: &str) -> Self {
        let shows = |messages: &[&Value], description| shows(render, messages, description);
        let needs_parts = |shows_with: &dyn Fn(bool) -> bool| !shows_with(false) && shows_with(true);
        let user_parts = needs_parts(&|parts| shows(&[&says("user", PROBE, parts)], ""));
        let (user, probing_user) = (says("user", "a", user_parts), says("user", PROBE, user_parts));
        let system_parts = needs_parts(&|parts| shows(&[&says("system", PROBE, parts), &user], ""));
        let (system, other_system) = (says("system", PROBE, system_parts), says("system", "s", system_parts));
        let assistant_parts = needs_parts(&|parts| shows(&[&user, &says("assistant", PROBE, parts), &user], ""));
        let answers = |text| says("assistant", text, assistant_parts);
        let assistant = answers("b");

        let spelled_calls = |text, values: &[&str], as_text: bool| {
            let call = |value| {
                let arguments = json!({"p": value});
                let arguments = if as_text { arguments.to_string().into() } else { arguments };
                json!({"id": CALL_ID, "type": "function", "function": {"name": "f", "arguments": arguments}})
            };
            with(answers(text), "tool_calls", values.iter().map(call).collect())
        };
        let result_as = |text, parts| with(says("tool", text, parts), "tool_call_id", CALL_ID.into());
        let shows_result =
            |parts, as_text| shows(&[&user, &spelled_calls("", &["v"], as_text), &result_as(PROBE, parts)], "d");
        let tool_parts = needs_parts(&|parts| shows_result(parts, false) || shows_result(parts, true));
        let result = result_as("r", tool_parts);
        let shows_call = |as_text| shows(&[&user, &spelled_calls("", &[PROBE], as_text), &result], "d");
        let takes_arguments_as_text = !shows_call(false) && shows_call(true);
        let calls = |text, values| spelled_calls(text, values, takes_arguments_as_text);
        let (shows_tools, shows_calls) = (shows(&[&user], PROBE), shows_call(takes_arguments_as_text));

        let shows_pair = |parts| {
            let pair = |query, document| shows(&[&says("query", query, parts), &says("document", document, parts)], "");
            pair(PROBE, "d") && pair("q", PROBE)
        };
        let pair = needs_parts(&shows_pair);

        let shows_first_system = shows(&[&system, &user], "");
        let shows_thought = |key: &str| shows(&[&user, &with(answers("b"), key, PROBE.into())], "");
        let shows_thought_with_call =
            |key: &str| shows(&[&user, &with(calls("", &["v"]), key, PROBE.into()), &result], "d");
        let keys = ["reasoning_content", "reasoning", "thinking"];
        let reasoning_key = keys.into_iter().find(|key| shows_thought(key) || shows_thought_with_call(key));
        let reasoning_key = reasoning_key.or(keys.into_iter().find(|key| source.contains(key))).unwrap_or(keys[0]);
        let (tool_format, reasoning_format) = (ToolFormat::of_template(source), ReasoningFormat::of_template(source));
        let is_deepseek = matches!(tool_format, Some(ToolFormat::DeepSeek { .. }));
        let [opens, closes] = [Think.opener(), Think.closer()].map(|tag| source.contains(tag));
        Self {
            tool_format,
            reasoning_format,
            // Some of R1's templates only cut earlier thoughts off.
            opens_reasoning: source.contains("enable_thinking") || (is_deepseek && closes && !opens),
            reasoning_key,
            efforts: match reasoning_format {
                // Its template prints any effort, but gpt-oss was trained on three.
                Some(ReasoningFormat::Harmony) => EFFORTS.map(|effort| matches!(effort, "low" | "medium" | "high")),
                _ => efforts(render, source, &user),
            },
            needs_parts: Roles {
                system: system_parts,
                user: user_parts,
                assistant: assistant_parts,
                tool: tool_parts,
                pair,
            },
            shows_pairs: pair || shows_pair(false),
            shows_images: shows_images(render, &[], &user),
            shows_result_images: shows_images(render, &[&user, &calls("", &["v"])], &result),
            shows_tools,
            shows_calls,
            // Simple templates print any role, even one that the model has never seen.
            shows_results: (shows_tools || shows_calls || is_deepseek)
                && shows_result(tool_parts, takes_arguments_as_text),
            shows_lone_results: shows(&[&user, &assistant, &result_as(PROBE, tool_parts)], "d"),
            shows_first_system,
            system_needs_last_user: !shows(&[&system, &user, &assistant], ""),
            system_needs_user: !shows(&[&system], ""),
            tools_need_user: shows_tools && !shows(&[&other_system], PROBE),
            // Some templates keep only the last.
            shows_later_system: shows(&[&user, &assistant, &system, &user], "")
                && (!shows_first_system || shows(&[&system, &user, &assistant, &other_system, &user], "")),
            shows_reasoning_without_calls: shows_thought(reasoning_key),
            // R1's template shows it only in the first turn of calls.
            shows_text_beside_calls: shows(&[&user, &calls("", &["v"]), &result, &calls(PROBE, &["v"]), &result], "d"),
            shows_text_before_calls: shows(
                &[&user, &answers(PROBE), &calls("", &["v"]), &result, &assistant, &user],
                "d",
            ),
            takes_one_call: shows_calls && !shows(&[&user, &calls("", &["v", PROBE]), &result, &result], "d"),
            takes_arguments_as_text,
            needs_alternation: !shows(&[&probing_user, &user], ""),
            drops_history: shows(&[&probing_user], "")
                && !(shows(&[&probing_user, &assistant, &user], "") && shows(&[&user, &answers(PROBE), &user], "")),
        }
    }

    /// Whether the first system message and the tools both show, in a conversation of these other turns.
    pub fn takes_first_system(&self, has_tools: bool, has_user: bool, ends_with_user: bool) -> bool {
        let needs_user = self.system_needs_user || (has_tools && self.tools_need_user);
        self.shows_first_system && (has_user || !needs_user) && (ends_with_user || !self.system_needs_last_user)
    }

    /// The messages of a query and a document, for a template that shows pairs.
    pub fn pair_messages(&self, system: Option<&str>, query: &str, document: &str) -> Value {
        let turns = system.map(|text| ("system", text)).into_iter().chain([("query", query), ("document", document)]);
        turns.map(|(role, text)| says(role, text, self.needs_parts.pair)).collect()
    }

    /// For a role that is none of the usual four.
    pub fn shows_role(&self, render: Render, role: &str) -> bool {
        let Roles { user: parts, assistant, .. } = self.needs_parts;
        let (user, assistant, other) =
            (says("user", "a", parts), says("assistant", "b", assistant), says(role, PROBE, parts));
        shows(render, &[&user, &assistant, &other], "") || shows(render, &[&user, &other, &user], "")
    }
}

fn says(role: &str, text: &str, in_parts: bool) -> Value {
    json!({"role": role, "content": if in_parts { json!([{"type": "text", "text": text}]) } else { json!(text) }})
}

fn with(mut object: Value, key: &str, value: Value) -> Value {
    object[key] = value;
    object
}

/// With a tool that has this description, unless it is empty.
fn shows(render: Render, messages: &[&Value], description: &str) -> bool {
    let parameters = json!({"type": "object", "properties": {"p": {"type": "string", "description": "d"}}});
    let function = json!({"name": "f", "description": description, "parameters": parameters});
    let tools = (!description.is_empty()).then(|| [json!({"type": "function", "function": function})]);
    let variables = json!({"messages": messages, "tools": tools, "add_generation_prompt": true});
    render(&variables).is_some_and(|prompt| prompt.contains(PROBE))
}

/// One that expects a string refuses a list, or prints it as Python or JSON would.
fn shows_images(render: Render, earlier: &[&Value], last: &Value) -> bool {
    let prompt = |parts: Value| {
        let last = with(last.clone(), "content", parts);
        render(&json!({"messages": ([earlier, &[&last]].concat()), "tools": null}))
    };
    let text = json!({"type": "text", "text": PROBE});
    let (with_image, without) = (prompt(json!([text, {"type": "image"}])), prompt(json!([text])));
    let is_printed = |prompt: &str| prompt.contains("'text'") || prompt.contains("\"text\"");
    with_image != without && with_image.is_some_and(|prompt| prompt.contains(PROBE) && !is_printed(&prompt))
}

/// A template lacks an effort if it refuses it, or treats it like nonsense. What it does then counts as `medium`.
fn efforts(render: Render, source: &str, user: &Value) -> [bool; EFFORTS.len()] {
    let prompt = |effort: &str, thinks: bool| {
        let variables = json!({"messages": [user], "tools": null, "add_generation_prompt": true,
            "reasoning_effort": effort, "enable_thinking": thinks});
        render(&variables)
    };
    EFFORTS.map(|effort| {
        let is_named = effort == "medium" || source.split(['"', '\'']).any(|literal| literal == effort);
        let thinks = effort != "none";
        source.contains("reasoning_effort")
            && prompt(effort, thinks).is_some_and(|own| is_named || Some(own) != prompt(PROBE, thinks))
    })
}
