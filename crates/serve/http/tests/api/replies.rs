//! Calls, stops and required members in the replies of all three APIs. The parrot says `script`.

use plimsoll_http::{Caps, Limits};
use serde_json::{Value, json};

use crate::fixture::{LIMITS, Server, config, events, receive, text, wait_until};
use crate::tools::{CHAT, MESSAGES, RESPONSES, gather, join, merged, named_events, request, start};

/// Shows tools only to the probe at start, which keeps the prompts short.
const TEMPLATE: &str = r#"{{ script }}</s>{# <think> <tool_call> "arguments" #}
    {{- tools[0].function.description if tools and not script }}"#;

fn says(script: &str, more: Value) -> Value {
    merged(json!({"chat_template_kwargs": {"script": script}}), more)
}

fn whole(server: &Server, target: &str, more: &Value) -> Value {
    let (status, reply) = server.json(target, request(target, more.clone()));
    assert_eq!(status, 200, "{reply}");
    reply
}

fn chunks(server: &Server, more: &Value) -> Vec<Value> {
    events(server.send(CHAT, request(CHAT, merged(more.clone(), json!({"stream": true})))))
}

fn of_type(events: &[Value], name: &str) -> Vec<Value> {
    events.iter().filter(|event| event["type"] == name).cloned().collect()
}

#[test]
fn arguments_stream_as_they_are_made_and_a_cut_call_stays_unclosed() {
    let server = start(TEMPLATE);
    let script = r#"<tool_call>{"arguments": {}, "name": "f", "arguments": {'n': 1, "s": "abcdef"}}"#;
    for (tokens, arguments) in [(200, r#"{"n": 1, "s": "abcdef"}"#), (script.len() - 6, r#"{"n": 1, "s": "abc"#)] {
        let is_cut = !arguments.ends_with('}');
        let more = says(script, json!({"max_tokens": tokens, "max_output_tokens": tokens}));
        let streams = [
            (chunks(&server, &more), "/choices/0/delta/tool_calls/0/function/arguments"),
            (named_events(&server, RESPONSES, more.clone()), "/delta"),
            (named_events(&server, MESSAGES, more.clone()), "/delta/partial_json"),
        ];
        for (events, pointer) in streams {
            assert_eq!(join(&events, pointer), arguments, "{pointer}");
            assert!(gather(&events, pointer).as_array().unwrap().contains(&json!("b")), "{pointer}");
        }
        let choice = &whole(&server, CHAT, &more)["choices"][0];
        assert_eq!(choice["message"]["tool_calls"][0]["function"]["arguments"], arguments);
        assert_eq!(choice["finish_reason"], if is_cut { "length" } else { "tool_calls" });
        let item = &whole(&server, RESPONSES, &more)["output"][0];
        assert_eq!([&item["arguments"], &item["status"]], [arguments, if is_cut { "incomplete" } else { "completed" }]);
        let input = &whole(&server, MESSAGES, &more)["content"][0]["input"];
        assert_eq!(*input, if is_cut { json!({"n": 1}) } else { json!({"n": 1, "s": "abcdef"}) });
    }
}

#[test]
fn looking_ahead_repeats_and_loses_no_token() {
    let script = r#"<think>hm <tool_call>{"arguments": {"n": 1}, "name": "f"}"#;
    let chunks = chunks(&start(TEMPLATE), &says(script, json!({"return_token_ids": true})));
    let ids = chunks.iter().flat_map(|chunk| chunk["choices"][0]["token_ids"].as_array().unwrap().clone());
    assert_eq!(Value::from_iter(ids), Value::from_iter(script.bytes().map(u32::from).chain([256])));
    assert_eq!(
        join(&chunks, "/choices/0/delta/reasoning") + &join(&chunks, "/choices/0/finish_reason"),
        "hmtool_calls"
    );
}

#[test]
fn a_stop_string_ends_the_content_and_never_a_thought_or_a_call() {
    let server = start(TEMPLATE);
    let script = r#"<think>Q: why</think>So<tool_call>{"name": "f", "arguments": {"s": "Q:"}}</tool_call>, then Q: no"#;
    let message =
        |stop: &str| whole(&server, CHAT, &says(script, json!({"stop": stop})))["choices"][0]["message"].take();
    let stopped = message("Q:");
    assert_eq!([&stopped["reasoning"], &stopped["content"]], ["Q: why", "So, then "]);
    assert_eq!(stopped["tool_calls"][0]["function"]["arguments"], r#"{"s": "Q:"}"#);
    assert_eq!(join(&chunks(&server, &says(script, json!({"stop": "Q:"}))), "/choices/0/delta/content"), "So, then ");

    let at_marker = message("</think>");
    assert_eq!((&at_marker["reasoning"], &at_marker["content"]), (&json!("Q: why"), &Value::Null));
    let reply = whole(&server, MESSAGES, &says("<think>Q:</think>a Q: b", json!({"stop_sequences": ["Q:"]})));
    assert_eq!([&reply["content"][1]["text"], &reply["stop_reason"]], ["a ", "stop_sequence"]);
}

#[test]
fn a_template_that_takes_one_call_a_turn_loses_no_second_call() {
    let server = start(
        r#"{{ script }}</s>{# <tool_call> "arguments" #}{{ tools[0].function.description if tools }}
        {%- for m in messages if m.tool_calls %}{{ m.tool_calls[0].function.arguments.p }}{% endfor %}"#,
    );
    let reply = whole(&server, CHAT, &says(r#"<tool_call>{"name": "f"}<tool_call>{"name": "g"}"#, json!({})));
    let calls = reply["choices"][0]["message"]["tool_calls"].as_array().unwrap();
    assert_eq!(gather(calls, "/function/name"), json!(["f", "g"]));
}

#[test]
fn the_clients_own_tools_are_called_in_their_own_shapes() {
    let server = start(TEMPLATE);
    let patch = json!({"type": "create_file", "path": "a", "diff": "+b"});
    let cases = [
        ("custom", json!({"input": "a\n\"b\""}), "custom_tool_call", "input", json!("a\n\"b\"")),
        (
            "shell",
            json!({"timeout_ms": 5, "commands": ["ls"]}),
            "shell_call",
            "action",
            json!({"commands": ["ls"], "timeout_ms": 5, "max_output_length": null}),
        ),
        (
            "local_shell",
            json!({"command": ["ls"]}),
            "local_shell_call",
            "action",
            json!({"type": "exec", "command": ["ls"], "env": {}, "timeout_ms": null, "working_directory": null}),
        ),
        ("apply_patch", patch.clone(), "apply_patch_call", "operation", patch),
    ];
    for (name, arguments, kind, key, expected) in cases {
        let script = format!("<tool_call>{}", json!({"name": name, "arguments": arguments}));
        let more = says(&script, json!({"tools": [{"type": name, "name": name}]}));
        let events = named_events(&server, RESPONSES, more.clone());
        assert_eq!(gather(&of_type(&events, "response.output_item.added"), "/item/type"), json!([kind]));
        let streamed = &of_type(&events, "response.output_item.done")[0]["item"];
        for item in [streamed, &whole(&server, RESPONSES, &more)["output"][0]] {
            assert_eq!((&item["type"], &item[key]), (&json!(kind), &expected));
        }
        let cut = whole(&server, RESPONSES, &merged(more, json!({"max_output_tokens": script.len() - 4})));
        assert_eq!(cut["output"][0]["status"], "incomplete");
        if name == "custom" {
            assert_eq!(join(&of_type(&events, "response.custom_tool_call_input.delta"), "/delta"), expected);
            let more = says(&script, json!({"tools": [{"type": "custom", "custom": {"name": name}}]}));
            let call = &whole(&server, CHAT, &more)["choices"][0]["message"]["tool_calls"][0];
            assert_eq!((&call["type"], &call["custom"]), (&json!(name), &json!({"name": name, "input": expected})));
            assert_eq!(join(&chunks(&server, &more), "/choices/0/delta/tool_calls/0/custom/input"), expected);
        }
    }
}

#[test]
fn members_that_the_apis_require_are_there_even_if_null() {
    let (server, more) = (start(TEMPLATE), says("So", json!({})));
    let chat = whole(&server, CHAT, &merged(more.clone(), json!({"logprobs": true})));
    let (response, message) = (whole(&server, RESPONSES, &more), whole(&server, MESSAGES, &more));
    let events = named_events(&server, RESPONSES, more.clone());
    let of_response = "error incomplete_details instructions metadata output temperature tool_choice tools top_p";
    let cases = [
        (&chat["choices"][0]["message"], "role content refusal"),
        (&chat["choices"][0]["logprobs"], "content refusal"),
        (&chunks(&server, &more)[0]["choices"][0], "index delta finish_reason"),
        (&response, of_response),
        (&events[0]["response"], of_response),
        (&response["tools"][0], "name parameters strict"),
        (&response["output"][0]["content"][0], "text annotations logprobs"),
        (&of_type(&events, "response.output_text.delta")[0], "item_id output_index content_index logprobs"),
        (&message, "stop_reason stop_sequence stop_details container"),
        (&message["content"][0], "citations"),
    ];
    for (object, keys) in cases {
        assert!(keys.split(' ').all(|key| object.get(key).is_some()), "{keys}: {object}");
    }
}

#[test]
fn chats_with_tools_run_beside_nearly_as_many_others_as_plain_ones() {
    let caps = Caps { replies_bytes: Some(1 << 20), ..Caps::DEFAULT };
    let limits = Limits { max_model_len: 8192, caps, ..LIMITS };
    let running = |target, more: Value| {
        let mut text = text(false);
        text.set_template(TEMPLATE).unwrap();
        let server = Server::with(text, config(limits));
        let body = request(target, says("~", merged(json!({"max_tokens": 8000}), more)));
        let _clients = Vec::from_iter((0..40).map(|_| server.send(target, &body)));
        let waiting = || {
            let page = receive(server.send("GET /metrics", "")).1;
            let line = page.lines().find(|line| line.starts_with("vllm:num_requests_waiting")).unwrap();
            line.rsplit(' ').next().unwrap().parse::<f64>().unwrap() as usize
        };
        wait_until(|| server.open_tickets() + waiting() == 40);
        server.open_tickets()
    };
    for target in [CHAT, RESPONSES, MESSAGES] {
        for stream in [false, true] {
            let plain = running(target, json!({"stream": stream, "tools": []}));
            let with_tools = running(target, json!({"stream": stream}));
            assert!(plain < 40 && 4 * with_tools >= 3 * plain, "{target}: {with_tools} beside {plain}");
        }
    }
}
