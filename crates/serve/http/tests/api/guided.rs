//! Which grammar a request's fields come to.

use serde_json::{Value, json};

use crate::fixture::{Server, mask_after, text};

const END: u32 = 256;
const CALL: &str = "<tool_call>\n{\"name\": \"pay\", \"arguments\": {\"cents\": 7}}\n</tool_call>";

fn start() -> Server {
    let mut text = text(false);
    text.set_template("{# <tool_call> \"arguments <think> #}{{ messages[-1].content }}").unwrap();
    Server::start(text)
}

fn ask(server: &Server, route: &str, mut body: Value) {
    body["messages"] = json!([{"role": "user", "content": "a"}]);
    body["max_tokens"] = json!(9);
    let (status, reply) = server.json(&format!("POST /v1/{route}"), body);
    assert_eq!(status, 200, "{reply}");
}

fn takes(server: &Server, output: &str) -> bool {
    mask_after(server, output.bytes().map(u32::from)).is_some_and(|mask| mask.allows(END))
}

fn is_free(server: &Server) -> bool {
    server.engine.last.lock().unwrap().as_ref().unwrap().grammar.is_none()
}

fn tools(strict: bool) -> Value {
    let parameters = json!({"properties": {"cents": {"type": "integer"}}, "required": ["cents"]});
    json!([{"type": "function", "function": {"name": "pay", "parameters": parameters, "strict": strict}}])
}

#[test]
fn only_a_strict_function_is_held_to_its_schema_under_auto() {
    let server = start();
    ask(&server, "chat/completions", json!({"tools": tools(false)}));
    assert!(is_free(&server));
    ask(&server, "chat/completions", json!({"tools": tools(true)}));
    assert!(takes(&server, "No.") && takes(&server, &format!("Yes. {CALL}")));
    assert!(!takes(&server, &CALL.replace('7', "\"lots\"")));
}

#[test]
fn a_custom_tool_is_held_to_its_regex() {
    let (server, format) = (start(), json!({"type": "grammar", "grammar": {"syntax": "regex", "definition": "a|b+"}}));
    let tools = json!([{"type": "custom", "custom": {"name": "pay", "format": format}}]);
    ask(&server, "chat/completions", json!({"tools": tools}));
    let call = |input: &str| CALL.replace("\"cents\": 7", &format!("\"input\": {input:?}"));
    assert!(takes(&server, &call("bb")) && !takes(&server, &call("ab")));
}

#[test]
fn a_shell_call_is_held_to_the_members_that_its_item_has() {
    let server = start();
    ask(&server, "responses", json!({"input": "a", "tools": [{"type": "shell"}]}));
    let takes_call = |arguments| takes(&server, &CALL.replace("pay", "shell").replace("\"cents\": 7", arguments));
    assert!(takes_call(r#""commands": ["ls"]"#));
    assert!(!takes_call(r#""command": ["ls"]"#) && !takes_call(r#""commands": "ls""#));
}

#[test]
fn a_response_format_allows_a_call_and_a_structured_output_does_not() {
    let server = start();
    ask(&server, "chat/completions", json!({"tools": tools(false), "response_format": {"type": "json_object"}}));
    assert!(takes(&server, "{}") && takes(&server, CALL) && !takes(&server, "No."));
    ask(&server, "chat/completions", json!({"tools": tools(true), "structured_outputs": {"json_object": true}}));
    assert!(takes(&server, "{}") && !takes(&server, CALL));
}

#[test]
fn a_thinking_budget_is_kept_in_either_api() {
    let server = start();
    let anthropic = json!({"thinking": {"type": "enabled", "budget_tokens": 2}});
    for (route, body) in [("chat/completions", json!({"thinking_token_budget": 2})), ("messages", anthropic)] {
        ask(&server, route, body);
        assert!(takes(&server, "<think>ab</think>yes") && !takes(&server, "<think>abc</think>yes"), "{route}");
        assert!(takes(&server, "<think>a</think>A <think> tag") && takes(&server, "A <think> tag"), "{route}");
    }
    ask(&server, "chat/completions", json!({"thinking_token_budget": 9}));
    assert!(is_free(&server));
}
