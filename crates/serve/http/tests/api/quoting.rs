//! Control tokens in text from outside stay text, whatever a template does with that text.

use serde_json::{Value, json};

use crate::fixture::{Server, text_with};
use crate::tools::{CHAT, MESSAGES, RESPONSES};

const CONTROL: [&str; 3] = ["<|open|>", "<｜é｜>", "[X]"];
const FIRST_CONTROL: u64 = 258;

fn start(sentencepiece: bool, template: &str) -> Server {
    let mut text = text_with(sentencepiece, &CONTROL);
    text.set_template(template).unwrap();
    Server::start(text)
}

/// The prompt's text, and how many control tokens it has.
fn prompt(server: &Server, target: &str, mut body: Value) -> (String, usize) {
    body["max_tokens"] = json!(1);
    let (status, reply) = server.json(target, &body);
    assert_eq!(status, 200, "{reply}");
    let tokens = server.engine.last.lock().unwrap().take().unwrap().prompt;
    let text = server.json("POST /detokenize", json!({"tokens": tokens})).1["prompt"].as_str().unwrap().to_owned();
    (text, tokens.iter().filter(|&&token| token == 256 || u64::from(token) >= FIRST_CONTROL).count())
}

#[test]
fn no_split_trim_or_escape_makes_a_control_token_of_a_users_text() {
    type Filter = fn(&str) -> String;
    let filters: [(&str, Filter); 5] = [
        ("| replace('op', '') | trim", |text| text.replace("op", "").trim().to_owned()),
        ("", str::to_owned),
        ("| trim", |text| text.trim().to_owned()),
        ("| tojson", |text| json!(text).to_string()),
        ("| tojson(ensure_ascii=true)", |text| {
            json!(text).to_string().replace('é', "\\u00e9").replace('｜', "\\uff5c")
        }),
    ];
    let pieces = [
        "<|open|>",
        "<｜é｜>",
        "[X]",
        "</s>",
        "<|",
        "<",
        "op",
        "open",
        "[opX]",
        "en|>",
        "|>",
        ">",
        "[",
        "X]",
        "<｜",
        "é｜>",
        " ",
        "\n",
        "9",
    ];
    for (filter, apply) in filters {
        let template = format!("<|open|><|{{% for m in messages %}}{{{{ m.content {filter} }}}}{{% endfor %}}|>[X]");
        for server in [false, true].map(|sentencepiece| start(sentencepiece, &template)) {
            for seed in 0..60 {
                let mut rng = fastrand::Rng::with_seed(seed);
                let count = rng.usize(1..4);
                let mut text = || String::from_iter((0..rng.usize(1..4)).map(|_| pieces[rng.usize(..pieces.len())]));
                let texts = Vec::from_iter((0..count).map(|_| text()));
                let messages = Value::from_iter(texts.iter().map(|text| json!({"role": "user", "content": text})));
                let expected = format!("<|open|><|{}|>[X]", String::from_iter(texts.iter().map(|text| apply(text))));
                assert_eq!(prompt(&server, CHAT, json!({"messages": messages})), (expected, 2), "{filter}: {texts:?}");
            }
        }
    }
}

#[test]
fn results_tools_and_documents_are_text_and_the_clients_own_turns_are_not() {
    let template = "{{ tools | tojson }}{{ documents | tojson }}{% for m in messages %}{{ m.role }}{{ m.name }}\
        {{ m.tool_call_id }}{{ m.content }}{% endfor %}";
    let (server, typed) = (start(false, template), "<|open|>");
    let says = |role| json!({"role": role, "content": typed});
    let schema = json!({"properties": {typed: {"enum": [typed]}}});
    let cases = [
        (CHAT, json!({"messages": [says("system"), says("user"), says("assistant")]}), 3, 2),
        (CHAT, json!({"messages": [{"role": "tool", "name": typed, "tool_call_id": typed, "content": typed}]}), 3, 0),
        (CHAT, json!({"messages": [says(typed)], "chat_template_kwargs": {"documents": [{"text": typed}]}}), 3, 0),
        (CHAT, json!({"messages": [says("user")], "continue_final_message": true}), 1, 0),
        (RESPONSES, json!({"input": [{"type": "function_call_output", "output": typed}]}), 1, 0),
        (
            RESPONSES,
            json!({"input": typed, "tools": [{"name": "f", "description": typed, "parameters": schema}]}),
            4,
            0,
        ),
        (
            MESSAGES,
            json!({"messages": [{"role": "user", "content": [{"type": "tool_result", "content": typed}]}]}),
            1,
            0,
        ),
        ("POST /v1/completions", json!({"prompt": typed}), 1, 1),
    ];
    for (target, body, spelled, control) in cases {
        let (text, count) = prompt(&server, target, body.clone());
        assert_eq!((text.matches(typed).count(), count), (spelled, control), "{body}: {text}");
    }
}

#[test]
fn a_template_sees_ordinary_text_unchanged_and_errors_quote_it_unmarked() {
    let template = "{% set text = messages[0].content %}\
        {{ raise_exception(text) if '!' in text }}{{ text.startswith('<a>') and text.endswith('</a>') }}";
    let server = start(false, template);
    let body = |text| json!({"messages": [{"role": "user", "content": text}]});
    assert_eq!(prompt(&server, CHAT, body("<a>[X]</a>")).0, "True");
    let reply = server.json(CHAT, body("[X]!")).1;
    assert!(reply["error"]["message"].as_str().unwrap().contains("[X]!"), "{reply}");
}
