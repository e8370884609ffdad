//! What gpt-oss, Gemma 4 and DeepSeek need of the server, on small templates that have their habits.

use serde_json::{Value, json};

use crate::fixture::{LIMITS, Server, events, text_with};
use crate::tools::{CHAT, MESSAGES, RESPONSES, gather, join, merged, prompt, request, start};

/// Shows a turn's first call, and needs every tool to have a description.
const HARMONY: &str = r#"{{ script }}</s>{# <|channel|>analysis<|message|> <|call|> #}{{ reasoning_effort }}
{%- for tool in tools or [] %}{{ "" + tool.function.description }}{% endfor %}
{%- for m in messages %}[{{ m.thinking }}|{{ m.content }}
    {%- if m.tool_calls %}={{ m.tool_calls[0].function.arguments.p }}{% endif %}
{%- endfor %}<|start|>assistant"#;
const GEMMA: &str = r#"{{ script }}</s>{# <|tool_call> <channel|> #}{{ "<|think|>" if enable_thinking }}
{%- for tool in tools or [] %}{{ tool.function.description }}{% endfor %}
{%- for m in messages %}[{{ m.reasoning }}|
    {%- for call in m.tool_calls %}={{ call.function.arguments.p }}{% endfor %}{{ m.content }}
{%- endfor %}"#;
/// Takes arguments as a string.
const DEEPSEEK: &str = r#"{{ script }}</s>{# <｜tool▁call▁begin｜> #}
{%- for tool in tools or [] %}{{ tool.function.description }}{% endfor %}
{%- for m in messages %}[{{ m.content }}{% for call in m.tool_calls %}{{ "=" + call.function.arguments }}{% endfor %}
{%- endfor %}{{ "<think>" if thinking else "</think>" }}"#;

#[test]
fn special_tokens_reach_the_parsers_and_end_the_turn_in_every_api() {
    let cases: [(_, &[_], _); 3] = [
        (
            HARMONY,
            &["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>"],
            r#"<|channel|>analysis<|message|>why<|end|><|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"p": "안"}<|call|>never"#,
        ),
        (
            GEMMA,
            &["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|\"|>", "<|tool_response>"],
            "<|channel>thought\nwhy\n<channel|><|tool_call>call:f{p:<|\"|>안<|\"|>}<tool_call|><|tool_response>never",
        ),
        (
            DEEPSEEK,
            &["<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"],
            r#"<think>why</think><｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{"p": "안"}<｜tool▁call▁end｜>"#,
        ),
    ];
    for (template, special_tokens, script) in cases {
        let mut text = text_with(false, special_tokens);
        text.set_template(template).unwrap();
        let server = Server::start(text);
        let body = |target| request(target, json!({"chat_template_kwargs": {"script": script}}));
        let function = json!({"name": "f", "arguments": r#"{"p": "안"}"#});

        let message = server.json(CHAT, body(CHAT)).1["choices"][0]["message"].take();
        assert_eq!((&message["reasoning"], &message["content"]), (&json!("why"), &Value::Null), "{script}");
        assert_eq!(message["tool_calls"][0]["function"], function);
        let chunks = events(server.send(CHAT, merged(body(CHAT), json!({"stream": true}))));
        assert_eq!(join(&chunks, "/choices/0/delta/reasoning") + &join(&chunks, "/choices/0/delta/content"), "why");
        assert_eq!(join(&chunks, "/choices/0/delta/tool_calls/0/function/arguments"), function["arguments"]);

        let items = server.json(RESPONSES, body(RESPONSES)).1["output"].take();
        assert_eq!(gather(items.as_array().unwrap(), "/type"), json!(["reasoning", "function_call"]));
        let blocks = server.json(MESSAGES, body(MESSAGES)).1["content"].take();
        assert_eq!((&blocks[0]["thinking"], &blocks[1]["input"]), (&json!("why"), &json!({"p": "안"})));
    }
}

#[test]
fn no_call_text_or_thought_of_a_history_is_lost_or_misplaced() {
    let call = |id: &str| json!({"id": id, "function": {"name": "f", "arguments": format!("{{\"p\":{id}}}")}});
    let result = |id: &str| json!({"role": "tool", "tool_call_id": id, "content": format!("r{id}")});
    let turn = json!({"role": "assistant", "reasoning": "hm", "content": "So", "tool_calls": [call("1"), call("2")]});
    let history = json!({"messages": [{"role": "user", "content": "q"}, turn, result("2"), result("1")]});
    let cases = [
        (HARMONY, "[|q[|hm\n\nSo=1[|r1[|=2[|r2<|start|>assistant"),
        (GEMMA, "[|q[hm|So[|=1=2[|r2[|r1"),
        (DEEPSEEK, r#"[q[So={"p": 1}={"p": 2}[r2[r1</think>"#),
    ];
    for (template, expected) in cases {
        assert_eq!(prompt(&start(template), CHAT, history.clone()), expected);
    }
}

#[test]
fn an_effort_and_a_constraint_steer_each_familys_thinking() {
    let (named, required) = (json!({"function": {"name": "f"}}), json!("required"));
    let (role, analysis) = ("<|start|>assistant", "<|channel|>analysis<|message|>");
    let skipped = format!("low[|q{role}{analysis}<|end|>{role}");
    let cases = [
        (HARMONY, "xhigh", json!("auto"), format!("high[|q{role}")),
        (HARMONY, "medium", required.clone(), format!("medium[|q{role}{analysis}")),
        (HARMONY, "none", json!("auto"), skipped.clone()),
        (HARMONY, "none", required.clone(), format!("{skipped}<|channel|>final<|message|>")),
        (HARMONY, "none", named, format!("{skipped}<|channel|>commentary to=functions.f <|constrain|>json<|message|>")),
        (GEMMA, "low", required.clone(), "<|think|>[|q<|channel>thought\n".into()),
        (GEMMA, "none", required, "[|q".into()),
        (DEEPSEEK, "low", json!("auto"), "[q<think>".into()),
        (DEEPSEEK, "none", json!("auto"), "[q</think>".into()),
    ];
    for (template, effort, choice, expected) in cases {
        let more = json!({"reasoning_effort": effort, "tool_choice": choice});
        assert_eq!(prompt(&start(template), CHAT, more), expected);
    }
    let (status, reply) = start(HARMONY).json(RESPONSES, request(RESPONSES, json!({"reasoning": {"effort": "x"}})));
    assert!(
        status == 400 && reply["error"]["message"].as_str().unwrap().contains("`reasoning.effort` must"),
        "{reply}"
    );
}

#[test]
fn harmonys_answer_gets_its_header_between_the_thoughts_and_the_constraint() {
    let server = start(HARMONY);
    let more = json!({"chat_template_kwargs": {}, "structured_outputs": {"choice": ["yes"]}});
    assert_eq!(server.json(CHAT, request(CHAT, more)).0, 200);
    let (thought, rest) = ("why<|end|>", "<|start|>assistant<|channel|>final<|message|>yes");
    let output: Vec<_> = thought.bytes().chain(rest.bytes()).map(u32::from).chain([256]).collect();
    for (length, &token) in output.iter().enumerate() {
        let mask = crate::fixture::mask_after(&server, output[..length].iter().copied()).unwrap();
        let allowed = Vec::from_iter((0..LIMITS.vocab as u32).filter(|&it| mask.allows(it)));
        assert!(if length < thought.len() { !mask.allows(256) } else { allowed == [token] }, "after {length}");
    }
}
