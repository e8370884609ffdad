//! Tools and reasoning in all three APIs. The parrot says `script`, which these templates put first.

use serde_json::{Value, json};

use crate::fixture::{Server, events, receive, text};

pub const CHAT: &str = "POST /v1/chat/completions";
pub const RESPONSES: &str = "POST /v1/responses";
pub const MESSAGES: &str = "POST /v1/messages";

/// Knows tools and reasoning, and takes a system message only at the start.
const RICH: &str = r#"{{ script }}</s>{# <think> <tool_call> "arguments" #}
{%- for tool in tools or [] %}{{ tool.function | tojson }}{% endfor %}
{%- for m in messages %}
    {%- if m.role == "system" and not loop.first %}{{ raise_exception("too late") }}{% endif %}
    {{- "[" ~ m.role ~ "]" ~ m.reasoning_content ~ m.content }}
    {%- for call in m.tool_calls %}{{ call.function.name }}={{ call.function.arguments.p }}{% endfor %}
{%- endfor %}"#;
const PLAIN: &str = "{{ script }}</s>{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}";
const SCRIPT: &str =
    r#"<think>why</think>So "안" <tool_call>{"name":"f","arguments":{"p":1}}</tool_call><tool_call>{"name":"g"}"#;

pub fn start(template: &str) -> Server {
    let mut text = text(false);
    text.set_template(template).unwrap();
    Server::start(text)
}

pub fn merged(mut base: Value, more: Value) -> Value {
    base.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    base
}

/// A request of any of the three APIs, with one tool.
pub fn request(target: &str, more: Value) -> Value {
    let turns = json!([{"role": "user", "content": "q"}]);
    let own = match target {
        CHAT => {
            json!({"messages": turns, "tools": [{"type": "function", "function": {"name": "f"}}] })
        }
        RESPONSES => json!({"input": "q", "tools": [{"type": "function", "name": "f"}]}),
        _ => {
            json!({"messages": turns, "max_tokens": 9999, "tools": [{"name": "f"}]})
        }
    };
    merged(merged(own, json!({"chat_template_kwargs": {"script": SCRIPT}})), more)
}

pub fn prompt(server: &Server, target: &str, more: Value) -> String {
    let (status, reply) = server.json(target, merged(request(target, more), json!({"chat_template_kwargs": {}})));
    assert_eq!(status, 200, "{reply}");
    let tokens = server.engine.last.lock().unwrap().take().unwrap().prompt;
    server.json("POST /detokenize", json!({"tokens": tokens[1..]})).1["prompt"].as_str().unwrap().to_owned()
}

pub fn named_events(server: &Server, target: &str, more: Value) -> Vec<Value> {
    let body = receive(server.send(target, request(target, merged(more, json!({"stream": true}))))).1;
    let read = |event: &str| {
        let (name, data) = event.split_once("\ndata: ").unwrap();
        let data: Value = serde_json::from_str(data).unwrap();
        assert_eq!(name.strip_prefix("event: "), data["type"].as_str());
        data
    };
    body.split_terminator("\n\n").map(read).collect()
}

pub fn gather(values: &[Value], pointer: &str) -> Value {
    values.iter().filter_map(|value| value.pointer(pointer)).cloned().collect()
}

pub fn join(values: &[Value], pointer: &str) -> String {
    values.iter().filter_map(|value| value.pointer(pointer)?.as_str()).collect()
}

#[test]
fn a_chat_has_the_same_calls_whole_and_streamed() {
    let server = start(RICH);
    let choice = |more| server.json(CHAT, request(CHAT, more)).1["choices"][0].take();
    let functions = json!([{"name": "f", "arguments": "{\"p\": 1}"}, {"name": "g", "arguments": "{}"}]);
    let whole = choice(json!({}));
    let message = &whole["message"];
    assert_eq!(
        [&message["reasoning"], &message["content"], &whole["finish_reason"]],
        ["why", "So \"안\"", "tool_calls"]
    );
    assert_eq!(gather(message["tool_calls"].as_array().unwrap(), "/function"), functions);

    let chunks = events(server.send(CHAT, request(CHAT, json!({"stream": true}))));
    for (key, text) in [("delta/reasoning", "why"), ("delta/content", "So \"안\""), ("finish_reason", "tool_calls")] {
        assert_eq!(join(&chunks, &format!("/choices/0/{key}")), text);
    }
    let deltas = gather(&chunks, "/choices/0/delta/tool_calls/0");
    for (index, function) in functions.as_array().unwrap().iter().enumerate() {
        let own = Vec::from_iter(deltas.as_array().unwrap().iter().filter(|delta| delta["index"] == index).cloned());
        let (name, arguments) = (join(&own, "/function/name"), join(&own, "/function/arguments"));
        assert_eq!(json!({"name": name, "arguments": arguments}), *function);
        assert_eq!(gather(&own, "/id"), json!([own[0]["id"]]));
    }

    let single = choice(json!({"parallel_tool_calls": false, "include_reasoning": false}))["message"].take();
    assert!(single["tool_calls"].as_array().unwrap().len() == 1 && single["reasoning"].is_null());
    assert_eq!(choice(json!({"tool_choice": "none"}))["message"]["content"], SCRIPT["<think>why</think>".len()..]);
    let cut = choice(json!({"max_tokens": 40}));
    assert_eq!([&cut["message"]["content"], &cut["finish_reason"]], ["So \"안\" <tool_call>{\"", "length"]);
}

#[test]
fn a_code_fence_stops_the_content_and_neither_a_thought_nor_a_call() {
    let script = r#"<think>a ``` b</think><tool_call>{"name":"f","arguments":{"p":"```"}}</tool_call>c```d"#;
    let more = json!({"stop": "```", "chat_template_kwargs": {"script": script}});
    let message = start(RICH).json(CHAT, request(CHAT, more)).1["choices"][0]["message"].take();
    let arguments = &message["tool_calls"][0]["function"]["arguments"];
    assert_eq!([&message["reasoning"], arguments, &message["content"]], ["a ``` b", r#"{"p": "```"}"#, "c"]);
}

#[test]
fn a_response_ends_with_the_items_that_it_streamed() {
    let server = start(RICH);
    let events = named_events(&server, RESPONSES, json!({}));
    assert_eq!(gather(&events, "/sequence_number"), Value::from_iter(0..events.len()));
    let of_type = |name: &str| Vec::from_iter(events.iter().filter(|event| event["type"] == name).cloned());
    let output = &of_type("response.completed")[0]["response"]["output"];
    assert_eq!(&gather(&of_type("response.output_item.done"), "/item"), output);
    assert_eq!(join(&of_type("response.output_text.delta"), "/delta"), "So \"안\"");
    for output in [output, &server.json(RESPONSES, request(RESPONSES, json!({}))).1["output"]] {
        let items = output.as_array().unwrap();
        assert_eq!(gather(items, "/type"), json!(["reasoning", "message", "function_call", "function_call"]));
        assert_eq!(gather(items, "/content/0/text"), json!(["why", "So \"안\""]));
        assert_eq!(gather(items, "/arguments"), json!(["{\"p\": 1}", "{}"]));
    }
    let grouped = json!({"tools": [{"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "f"}]}],
        "chat_template_kwargs": {"script": r#"<tool_call>{"name":"n__f"}"#}});
    let call = &server.json(RESPONSES, request(RESPONSES, grouped)).1["output"][0];
    assert_eq!([&call["namespace"], &call["name"]], ["n", "f"]);
}

#[test]
fn a_message_has_the_same_blocks_whole_and_streamed() {
    let server = start(RICH);
    let (whole, events) =
        (server.json(MESSAGES, request(MESSAGES, json!({}))).1, named_events(&server, MESSAGES, json!({})));
    let blocks = whole["content"].as_array().unwrap();
    assert_eq!(gather(blocks, "/type"), json!(["thinking", "text", "tool_use", "tool_use"]));
    assert_eq!(gather(&events, "/content_block/type"), gather(blocks, "/type"));
    for key in ["/thinking", "/text"] {
        assert_eq!(join(&events, &format!("/delta{key}")), join(blocks, key));
    }
    assert_eq!(gather(blocks, "/input"), json!([{"p": 1}, {}]));
    assert_eq!(join(&events, "/delta/partial_json"), "{\"p\": 1}{}");
    assert_eq!((&*join(&events, "/delta/stop_reason"), &whole["stop_reason"]), ("tool_use", &json!("tool_use")));
    let count = server.json("POST /v1/messages/count_tokens", request(MESSAGES, json!({}))).1;
    assert_eq!(count["input_tokens"], whole["usage"]["input_tokens"]);
}

#[test]
fn one_history_gives_one_prompt_in_every_api_and_no_template_drops_any_of_it() {
    let says = |role, content| json!({"role": role, "content": content});
    let (question, late, last) = (says("user", "q"), says("system", "late"), says("user", "more"));
    let (name, arguments) = ("f", "{\"p\": 7}");
    let histories = [
        (
            CHAT,
            json!({"messages": [says("developer", "s"), question,
            {"role": "assistant", "reasoning": "hm", "content": null, "tool_calls": [{"id": "1", "function": {"name": name, "arguments": arguments}}]},
            {"role": "tool", "tool_call_id": "1", "content": "r"}, late, last]}),
        ),
        (
            RESPONSES,
            json!({"instructions": "s", "input": [question,
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "hm"}]},
            {"type": "function_call", "call_id": "1", "name": name, "arguments": arguments},
            {"type": "function_call_output", "call_id": "1", "output": "r"}, late, last]}),
        ),
        (
            MESSAGES,
            json!({"system": [{"type": "text", "text": "x-anthropic-billing-header: cch=1;"}, {"type": "text", "text": "s"}],
            "messages": [question,
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "hm"}, {"type": "tool_use", "id": "1", "name": name, "input": {"p": 7}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "r"}]}, late, last]}),
        ),
    ];
    let (rich, plain) = (start(RICH), start(PLAIN));
    for (target, history) in histories {
        let expected = "{\"name\": \"f\"}[system]s[user]q[assistant]hmf=7[tool]r\n\nlate[user]more";
        assert_eq!(prompt(&rich, target, history.clone()), expected, "{target}");
        let taught = prompt(&plain, target, history);
        let ending = "[assistant]<tool_call>\n{\"name\": \"f\", \"arguments\": {\"p\":7}}\n</tool_call>\
            [user]<tool_response>\nr\n</tool_response>[system]late[user]more";
        assert!(
            taught.starts_with("[system]s\n\n") && taught.contains("{\"name\":\"f\"}\n") && taught.ends_with(ending),
            "{taught}"
        );
    }
}

#[test]
fn a_last_message_is_continued_from_its_own_end() {
    for (filter, content, ending) in [("", "<", "<"), ("", "end", "end"), ("", "a ", "a "), ("| trim", "a ", "a")] {
        let server = start(&format!("</s>{{% for m in messages %}}[{{{{ m.content {filter} }}}}<end>{{% endfor %}}"));
        let messages = json!([{"role": "user", "content": "q"}, {"role": "assistant", "content": content}]);
        assert_eq!(prompt(&server, MESSAGES, json!({"messages": messages, "tools": []})), format!("[q<end>[{ending}"));
    }
}

#[test]
fn turns_are_joined_where_a_template_would_refuse_or_drop_one() {
    let alternating = r#"</s>{% for m in messages %}
        {%- if (m.role == "user") != (loop.index0 is even) %}{{ raise_exception("alternate") }}{% endif %}
        {{- "[" ~ m.content }}{% endfor %}"#;
    let forgetful = r#"</s>{{ (messages | selectattr("role", "eq", "system") | list)[-1:] | map(attribute="content") | join }}
        {%- for m in messages if m.role != "system" %}[{{ m.content }}{% endfor %}"#;
    let cases = [
        (alternating, ["user", "user", "assistant", "assistant"], "[0\n\n1[2\n\n3"),
        (forgetful, ["system", "user", "system", "user"], "0[1\n\n2\n\n3"),
    ];
    for (template, roles, expected) in cases {
        let messages = (0..).zip(roles).map(|(index, role)| json!({"role": role, "content": format!("{index}")}));
        let more = json!({"messages": Value::from_iter(messages), "tools": []});
        assert_eq!(prompt(&start(template), CHAT, more), expected);
    }
}

#[test]
fn the_servers_template_variables_give_way_to_a_requests() {
    let mut text = text(false);
    text.set_template("</s>{{ enable_thinking }} {{ reasoning_effort }}").unwrap();
    text.template_defaults.insert("enable_thinking".into(), false.into());
    let server = Server::start(text);
    assert_eq!(prompt(&server, CHAT, json!({})), "False ");
    assert_eq!(prompt(&server, CHAT, json!({"reasoning_effort": "low"})), "True low");
    assert_eq!(prompt(&server, MESSAGES, json!({"thinking": {"type": "disabled"}})), "False none");
}

#[test]
fn a_forced_call_never_waits_for_reasoning_that_may_not_come() {
    let cases = [
        ("</s>{# <think> #}", ""),
        ("</s><think> ", "<think> "),
        ("</s>{# enable_thinking <think> #}", "<think>"),
        ("</s>{# enable_thinking #}<think></think>", "<think></think>"),
        ("</s>{# <｜tool▁call▁begin｜> </think> #}", "<think>"),
        ("</s>{# <|content_thinking|> #}", "<|content_text|>"),
    ];
    for (template, ending) in cases {
        assert_eq!(prompt(&start(template), CHAT, json!({"tool_choice": "required"})), ending);
    }
    let begun = json!({"tool_choice": "required", "continue_final_message": true});
    assert!(prompt(&start("</s>{# enable_thinking <think> #}{{ messages[-1].content }}"), CHAT, begun).ends_with('q'));
}

#[test]
fn refusals_have_each_apis_shape_and_names() {
    let server = start(RICH);
    let image = json!([{"role": "user", "content": [{"type": "image"}]}]);
    let cases = [
        (CHAT, json!({"tool_choice": {"function": {"name": "h"}}}), "`tool_choice` names \"h\""),
        (CHAT, json!({"tool_choice": "required", "tools": [{"type": "web_search"}]}), "`tool_choice` requires"),
        (CHAT, json!({"tools": [7]}), "`tools` is not valid"),
        ("POST /v1/completions", json!({"prompt": "a"}), "`tools`"),
        (RESPONSES, json!({"previous_response_id": "r"}), "`previous_response_id` needs"),
        (RESPONSES, json!({"input": image}), "`input` has an image, but this model takes no images"),
        (RESPONSES, json!({"input": [7]}), "`input` is not valid"),
        (RESPONSES, json!({"max_output_tokens": 0}), "`max_output_tokens` must"),
        (MESSAGES, json!({"messages": image}), "`messages` has an image, but this model takes no images"),
        (MESSAGES, json!({"stop_sequences": 1}), "`stop_sequences`"),
        (MESSAGES, json!({"tool_choice": {"type": "auto", "name": 1}}), "`tool_choice` is not valid"),
        (MESSAGES, json!({"n": 2}), "`n` is not"),
        (MESSAGES, json!({"system": "a".repeat(600)}), "prompt is too long"),
    ];
    for (target, more, words) in cases {
        let (status, reply) = server.json(target, request(target, more));
        assert!(status == 400 && reply["error"]["message"].as_str().unwrap().contains(words), "{words}: {reply}");
        assert_eq!(reply["type"] == "error", target == MESSAGES, "{reply}");
    }
    assert_eq!(server.json(MESSAGES, json!({"model": "x"})).1["error"]["type"], "not_found_error");
}

#[test]
fn tokens_round_trip_and_every_documented_route_exists() {
    let server = start(PLAIN);
    let found = server.json("POST /tokenize", json!({"prompt": "a </s>", "return_token_strs": true})).1;
    assert_eq!((&found["tokens"], &found["token_strs"]), (&json!([97, 32, 256]), &json!(["a", "Ġ", "</s>"])));
    assert_eq!(server.json("POST /detokenize", found).1, json!({"prompt": "a </s>"}));
    assert_eq!(server.json("POST /detokenize", json!({"tokens": [300]})).0, 400);

    for (path, item) in server.json("GET /openapi.json", "").1["paths"].as_object().unwrap() {
        let (method, expected) = if item["post"].is_null() { ("GET", 200) } else { ("POST", 400) };
        let (status, reply) = receive(server.send(&format!("{method} {}", path.replace("{name}", "m")), ""));
        assert!(status == expected || reply.contains("--enable-sleep-mode"), "{path}: {reply}");
    }
}
