//! Whatever a client sends reaches the prompt, or is refused by name.

use serde_json::{Value, json};

use crate::fixture::{LIMITS, Server, config, text, text_with_settings};
use crate::tools::{CHAT, MESSAGES, RESPONSES, merged};

/// Knows four roles, tools and calls.
const KNOWING: &str = r#"{% for tool in tools or [] %}{{ tool.function | tojson }}{% endfor %}
{%- for m in messages if m.role in ["system", "user", "assistant", "tool", "ipython"] %}
    {{- "[" ~ m.role ~ "]" ~ m.reasoning_content ~ m.content }}
    {%- for call in m.tool_calls %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}
{%- endfor %}"#;

fn start(template: &str) -> Server {
    let mut text = text(false);
    text.set_template(template).unwrap();
    Server::with(text, config(plimsoll_http::Limits { max_model_len: 4096, ..LIMITS }))
}

/// The prompt, or the refusal's message.
fn prompt(server: &Server, target: &str, body: Value) -> Result<String, String> {
    let question = json!({"messages": [says("user", "q")], "input": "q", "max_tokens": 1});
    let (status, reply) = server.json(target, merged(question, body));
    if status != 200 {
        assert_eq!(status, 400, "{reply}");
        return Err(reply["error"]["message"].as_str().unwrap().to_owned());
    }
    let tokens = server.engine.last.lock().unwrap().take().unwrap().prompt;
    Ok(server.json("POST /detokenize", json!({"tokens": tokens})).1["prompt"].as_str().unwrap().to_owned())
}

fn says(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

fn calling(content: &str, arguments: &str) -> Value {
    merged(
        says("assistant", content),
        json!({"tool_calls": [{"id": "1", "function": {"name": "f", "arguments": arguments}}]}),
    )
}

#[test]
fn a_role_is_shown_or_refused() {
    let server = start(KNOWING);
    let with_role = |role| prompt(&server, CHAT, json!({"messages": [says("user", "q"), says(role, "x")]}));
    for (role, shown) in [("function", "tool"), ("User", "user"), ("ipython", "ipython")] {
        assert_eq!(with_role(role).unwrap(), format!("[user]q[{shown}]x"));
    }
    assert!(with_role("critic").unwrap_err().starts_with("`messages` has the role \"critic\""));
    let refusal = prompt(&server, RESPONSES, json!({"input": [says("critic", "x")]})).unwrap_err();
    assert!(refusal.starts_with("`input` has the role"), "{refusal}");
}

#[test]
fn a_template_gets_each_message_in_a_form_that_it_shows() {
    let parts = "{% for m in messages %}[{% if m.role == 'system' %}{{ '' + m.content }}\
        {% else %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endif %}{{ m.name }}{% endfor %}";
    let calls_or_text = "{% for m in messages %}[{% for call in m.tool_calls %}{{ call.function.arguments.p }}\
        {% else %}{{ m.content }}{% endfor %}{% endfor %}";
    let alternating = "{% for m in messages %}{% if m.role == 'assistant' and loop.previtem.role == 'assistant' %}\
        {{ raise_exception('alternate') }}{% endif %}{% endfor %}"
        .to_owned()
        + calls_or_text;
    let named = merged(says("user", "q"), json!({"name": "Al"}));
    let refusing = json!({"role": "assistant", "refusal": "no"});
    let turn = json!([says("user", "q"), calling("So", r#"{"p": 7}"#), says("tool", "r")]);
    let cases = [
        (parts, json!([says("system", "s"), named, refusing, says("user", "r")]), "[s[qAl[no[r"),
        (calls_or_text, turn.clone(), "[q[So[7[r"),
        (&alternating, turn, "[q\n\nAssistant: So[7[r"),
    ];
    for (template, messages, expected) in cases {
        assert_eq!(prompt(&start(template), CHAT, json!({"messages": messages})).unwrap(), expected);
    }
    let forgetful = start("{{ messages[-1].content }}");
    assert_eq!(
        prompt(&forgetful, CHAT, json!({"messages": [says("system", "s"), says("user", "q")]})).unwrap(),
        "s\n\nq"
    );
    let history = json!({"messages": [says("user", "q"), says("assistant", "a"), says("user", "r")]});
    assert!(prompt(&forgetful, CHAT, history).unwrap_err().contains("has several turns"));
}

#[test]
fn no_order_of_turns_makes_a_template_drop_one() {
    let turns = |each: &str| {
        format!(
            "{{% for m in messages %}}{each}{{% for call in m.tool_calls %}}{{{{ call.function.arguments.p }}}}\
            {{% endfor %}}{{% endfor %}}"
        )
    };
    let system_in_last_turn = turns(
        "{{ messages[0].content if loop.last and m.role == 'user' and messages[0].role == 'system' }}\
        {{ '[' ~ m.content if m.role != 'system' }}",
    );
    let system_in_first_turn = turns(
        "{{ messages[0].content if loop.index == 2 and messages[0].role == 'system' }}\
        {{ '[' ~ m.content if m.role != 'system' }}",
    );
    let results_after_calls = turns("{{ '[' ~ m.content if m.role != 'tool' or loop.previtem.tool_calls }}");
    let text_in_first_call = turns("{{ '[' ~ m.content if not m.tool_calls or loop.index == 2 }}");
    let tools_before_user = turns("{{ tools[0].function.description if tools and m.role == 'user' }}[{{ m.content }}");
    let (system, user, result) = (says("system", "s"), says("user", "q"), says("tool", "r"));
    let (call, tools) = (calling("", r#"{"p": 7}"#), json!([{"function": {"name": "f", "description": "d"}}]));
    let cases = [
        (&system_in_last_turn, json!([system, user]), json!([]), "s[q"),
        (&system_in_last_turn, json!([system, user, call, result]), json!([]), "[s\n\nq[7[r"),
        (&system_in_first_turn, json!([system]), json!([]), "[s"),
        (&results_after_calls, json!([user, call, result]), json!([]), "[q[7[r"),
        (&results_after_calls, json!([user, result]), json!([]), "[q\n\n<tool_response>\nr\n</tool_response>"),
        (&text_in_first_call, json!([user, call, result, calling("So", "")]), json!([]), "[q[7[r[So"),
        (&tools_before_user, json!([system]), tools, "d[s"),
    ];
    for (template, messages, tools, expected) in cases {
        assert_eq!(prompt(&start(template), CHAT, json!({"messages": messages, "tools": tools})).unwrap(), expected);
    }
}

#[test]
fn tools_of_every_type_and_their_calls_are_shown_or_refused() {
    let server = start(KNOWING);
    let tool = |tool: Value| json!({"tools": [tool]});
    let item = |item: Value| json!({"input": [item]});
    let grammar = json!({"type": "grammar", "syntax": "regex", "definition": "a+b"});
    let namespace = json!({"type": "namespace", "name": "n", "description": "nautical", "tools": [{"name": "f"}]});
    let custom_call = json!({"role": "assistant", "tool_calls": [{"custom": {"name": "c", "input": "ab"}}]});
    let shown = [
        (MESSAGES, tool(json!({"type": "bash_20250124", "name": "bash"})), "\"restart\""),
        (MESSAGES, tool(json!({"type": "text_editor_20250728", "name": "edit"})), "\"old_str\""),
        (MESSAGES, tool(json!({"type": "memory_20250818", "name": "memory"})), "\"new_path\""),
        (MESSAGES, tool(json!({"name": "f", "input_examples": [{"p": "Oslo"}]})), "Oslo"),
        (MESSAGES, tool(json!({"type": "web_search_20250305", "name": "w"})), "not available here: web_search"),
        (RESPONSES, tool(json!({"type": "shell"})), "\"commands\""),
        (RESPONSES, tool(json!({"type": "local_shell"})), "\"working_directory\""),
        (RESPONSES, tool(json!({"type": "apply_patch"})), "\"update_file\""),
        (RESPONSES, tool(json!({"type": "custom", "name": "c", "format": grammar})), "a+b"),
        (RESPONSES, tool(namespace), "nautical"),
        (CHAT, tool(json!({"type": "custom", "custom": {"name": "c", "format": {"grammar": grammar}}})), "a+b"),
        (CHAT, json!({"messages": [custom_call]}), r#"c{"input": "ab"}"#),
        (RESPONSES, item(json!({"type": "custom_tool_call", "name": "c", "input": "ab"})), r#"c{"input": "ab"}"#),
        (
            RESPONSES,
            item(json!({"type": "shell_call", "action": {"commands": ["ls"]}})),
            r#"shell{"commands": ["ls"]}"#,
        ),
        (RESPONSES, item(json!({"type": "shell_call_output", "output": [{"stdout": "a.txt"}]})), "a.txt"),
        (
            RESPONSES,
            item(json!({"type": "apply_patch_call", "operation": {"path": "a"}})),
            r#"apply_patch{"path": "a"}"#,
        ),
        (RESPONSES, item(json!({"type": "apply_patch_call_output", "status": "failed", "output": "x"})), "failed: x"),
        (RESPONSES, item(json!({"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]})), "hm"),
    ];
    for (target, body, words) in shown {
        let prompt = prompt(&server, target, body).unwrap();
        assert!(prompt.contains(words), "{words}: {prompt}");
    }
    let block = |kind| json!({"messages": [{"role": "assistant", "content": [{"type": kind}]}]});
    let refused = [
        (MESSAGES, tool(json!({"type": "computer_20250124", "name": "c"})), "`tools` has a tool of type \"computer_"),
        (RESPONSES, tool(json!({"type": "mcp"})), "`tools` has a tool of type \"mcp\""),
        (CHAT, tool(json!({"type": "novel"})), "`tools` has a tool of type \"novel\""),
        (MESSAGES, block("server_tool_use"), "`messages` has a part of type \"server_tool_use\""),
        (RESPONSES, item(json!({"type": "web_search_call"})), "`input` has an item of type \"web_search_call\""),
        (CHAT, json!({"messages": [merged(calling("", ""), json!({"role": "user"}))]}), "`messages` has tool calls"),
    ];
    for (target, body, words) in refused {
        let refusal = prompt(&server, target, body).unwrap_err();
        assert!(refusal.starts_with(words), "{words}: {refusal}");
    }
}

#[test]
fn only_a_true_billing_header_is_left_out() {
    let (server, header) = (start(KNOWING), "x-anthropic-billing-header: cc_version=2.1; cch=a1;");
    let system = |text: &str| prompt(&server, MESSAGES, json!({"system": [{"type": "text", "text": text}]})).unwrap();
    assert_eq!(system(header), "[user]q");
    assert_eq!(system(&format!("{header}\nBe brief.")), "[system]Be brief.[user]q");
    assert!(system("x-anthropic-billing-header: is never to be shown").contains("never"));
    assert!(prompt(&server, MESSAGES, json!({"messages": [says("user", header)]})).unwrap().contains(header));
}

#[test]
fn llama_cpps_constraints_hold() {
    let server = start(KNOWING);
    let is_held = |body: Value| {
        assert_eq!(server.json(CHAT, merged(json!({"messages": [says("user", "q")], "max_tokens": 1}), body)).0, 200);
        server.engine.last.lock().unwrap().take().unwrap().grammar.is_some()
    };
    assert!(is_held(json!({"grammar": "root ::= \"a\""})) && is_held(json!({"json_schema": {"type": "integer"}})));
    assert!(!is_held(json!({"grammar": ""})));
    let impossible = json!({"response_format": {"type": "json_object", "schema": {"type": "no such type"}}});
    assert!(prompt(&server, CHAT, impossible).unwrap_err().starts_with("`response_format`"));
    let both = prompt(&server, CHAT, json!({"grammar": "root ::= \"a\"", "json_schema": {}})).unwrap_err();
    assert!(both.starts_with("`grammar` adds a constraint to the one in `json_schema`"), "{both}");
}

#[test]
fn tools_take_the_template_named_for_them() {
    let named = |name, template| json!({"name": name, "template": template});
    let templates = [named("tool_use", "{{ tools[0].function | tojson }}"), named("default", "plain")];
    let server = Server::start(text_with_settings(json!({"chat_template": templates})));
    assert_eq!(prompt(&server, CHAT, json!({"tools": []})).unwrap(), "plain");
    assert_eq!(prompt(&server, MESSAGES, json!({"tools": [{"name": "f"}]})).unwrap(), r#"{"name": "f"}"#);
}

#[test]
fn broken_arguments_stay_in_a_history_as_text() {
    let server = start(KNOWING);
    for arguments in [r#"{"line": "#, "[1]", r#"{"a": "\ud800"}"#] {
        let expected = format!(r#"[assistant]f{{"invalid_arguments": {}}}"#, json!(arguments.trim()));
        assert_eq!(prompt(&server, CHAT, json!({"messages": [calling("", arguments)]})).unwrap(), expected);
        let item = json!({"type": "function_call", "name": "f", "arguments": arguments});
        assert_eq!(prompt(&server, RESPONSES, json!({"input": [item]})).unwrap(), expected);
    }
}

#[test]
fn an_effort_that_the_template_lacks_becomes_the_nearest() {
    let refusing = "{{ raise_exception('no') if reasoning_effort is defined and reasoning_effort not in \
        ['low', 'medium', 'xhigh'] }}{{ reasoning_effort }}";
    let ignoring = "{{ {'high': 'long'}[reasoning_effort] | default('usual') }}";
    let cases = [
        (refusing, ["low", "low", "medium", "xhigh", "xhigh"]),
        (ignoring, ["usual", "usual", "usual", "long", "long"]),
        ("{{ reasoning_effort }}", ["none", "minimal", "medium", "high", "max"]),
    ];
    for (template, expected) in cases {
        let server = start(template);
        let shown = |effort| prompt(&server, MESSAGES, json!({"output_config": {"effort": effort}})).unwrap();
        assert_eq!(["none", "minimal", "medium", "high", "max"].map(shown), expected);
    }
}

#[test]
fn a_seed_of_minus_one_is_no_seed() {
    let server = start(KNOWING);
    let drawn = |seed: Value| {
        assert_eq!(server.json("POST /v1/completions", json!({"prompt": "a", "seed": seed})).0, 200);
        server.engine.last.lock().unwrap().take().unwrap().sampling.seed
    };
    assert_ne!(drawn(json!(-1)), drawn(json!(-1)));
    assert_ne!(drawn(json!(-1.0)), drawn(json!(-1.0)));
    assert_eq!(drawn(json!(-10)), drawn(json!(-10.0)));
}

#[test]
fn errors_name_the_field_in_the_dialects_own_word() {
    let server = start(KNOWING);
    let cases = [
        (CHAT, json!({"stream_options": {"include_usage": 1}}), "stream_options"),
        (CHAT, json!({"messages": [{"content": "q"}]}), "messages"),
        (CHAT, json!({"top_k": 1.5}), "top_k"),
        (CHAT, json!({"structured_outputs": {"whitespace_pattern": " "}}), "structured_outputs"),
        (RESPONSES, json!({"input": []}), "input"),
        (RESPONSES, json!({"text": {"format": {"type": "json_schema"}}}), "text.format"),
        (RESPONSES, json!({"text": {"format": {"type": "json_schema", "schema": 7}}}), "text.format"),
        (MESSAGES, json!({"system": [{"type": "image"}]}), "system"),
        (MESSAGES, json!({"stop_sequences": ["a".repeat(2000)]}), "stop_sequences"),
        (MESSAGES, json!({"thinking": {"type": "enabled", "budget_tokens": -2}}), "thinking.budget_tokens"),
    ];
    for (target, body, name) in cases {
        let refusal = prompt(&server, target, body).unwrap_err();
        assert!(refusal.starts_with(&format!("`{name}` ")), "{name}: {refusal}");
    }
}

#[test]
fn the_openapi_document_has_the_fields_and_every_schema_that_it_refers_to() {
    let document = start(KNOWING).json("GET /openapi.json", "").1;
    let json = document.to_string();
    for rest in json.split("\"$ref\":\"#").skip(1) {
        let pointer = rest.split('"').next().unwrap();
        assert!(document.pointer(pointer).is_some(), "{pointer}");
    }
    let schemas = &document["components"]["schemas"];
    assert!(schemas["CompletionUsage"]["required"].as_array().unwrap().contains(&json!("total_tokens")));
    assert_eq!(
        schemas["ModelCard"]["required"],
        json!([
            "id",
            "object",
            "created",
            "owned_by",
            "root",
            "parent",
            "max_model_len",
            "max_images",
            "routes",
            "default_sampling"
        ])
    );
    assert_eq!(schemas["ChatFields"]["required"], json!(["messages"]));
    assert_eq!(schemas["SamplingFields"]["properties"]["top_k"]["type"], json!(["integer", "null"]));
}
