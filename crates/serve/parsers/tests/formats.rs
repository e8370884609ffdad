//! Every format on composed answers, whole, in pieces, and damaged.

use std::sync::Arc;

use plimsoll_parsers::ToolFormat::{DeepSeek, Gemma, Granite, Harmony, Hermes, Inkling, Llama3, Mistral, QwenXml};
use plimsoll_parsers::{Calls, Parser, Piece, ReasoningFormat, Syntax, Tool, ToolFormat, harmony};
use serde_json::{Value, json};

const CALL_BYTES: usize = 400;

/// Answers, and their pieces as [`read`] spells them.
const CASES: &[(Calls, &str, &str)] = &[
    (Calls::Free(Hermes), "a < b\n", "a < b\n"),
    (
        Calls::Free(Hermes),
        "<think>\nwhy <tool_call>\n</think>\n\nSo:\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"s\": \"}</tool_call>\\\"안\"}}\n</tool_call>\n<tool_call>{\"name\": \"g\"}",
        r#"(why <tool_call>)|So:|f{"s": "}</tool_call>\"안"}|g{}"#,
    ),
    (
        Calls::Free(Hermes),
        r#"<tool_call>{"arguments": "{\"n\":1}", "name": "f"}</tool_call> {"name": "f"}"#,
        r#"f{"n":1}|{"name": "f"}"#,
    ),
    (
        Calls::Free(Hermes),
        r#"<tool_call>{"name": "f"</tool_call><tool_call>{"name": "g"}"#,
        r#"<tool_call>{"name": "f"</tool_call>|g{}"#,
    ),
    (Calls::Free(Hermes), r#"<tool_call>{"name": "f"}<tool_call>{"name": "g"}"#, "f{}|g{}"),
    (Calls::Free(Hermes), "Write <think> and </think>.", "Write <think> and </think>."),
    (Calls::Free(Hermes), "<think>cut </thi", "(cut </thi)"),
    (
        Calls::Free(QwenXml),
        "<tool_call>\n<function=f>\n<parameter=s>\n 12</function></parameter>!\n\n</parameter>\n<parameter=n>\n12\n</parameter>\n<parameter=b>\nTrue\n</parameter>\n<parameter=o>\nNone\n</parameter>\n</function>\n</tool_call>\n<function=g>\n</function>",
        r#"f{"s": " 12</function></parameter>!\n", "n": 12, "b": true, "o": null}|g{}"#,
    ),
    (Calls::Free(QwenXml), "<function=f><parameter=n>many</parameter></function>", r#"f{"n": "many"}"#),
    (
        Calls::Free(Llama3),
        r#" {"name": "f", "parameters": {"n": 1}}; {"name": "f", "parameters": {}}"#,
        r#"f{"n": 1}|f{}"#,
    ),
    (Calls::Free(Llama3), r#"<|python_tag|>{"name": "g", "parameters": {}}"#, "g{}"),
    (Calls::Free(Llama3), r#"{"name": "Ada", "parameters": {}}"#, r#"{"name": "Ada", "parameters": {}}"#),
    (Calls::Free(Mistral), r#"[TOOL_CALLS] [{"name": "f", "arguments": {}, "id": "x"}, {"name": "g"}]"#, "f{}|g{}"),
    (Calls::Free(Mistral), r#"Hm[TOOL_CALLS]f[ARGS]{"n": 1}[TOOL_CALLS]g[CALL_ID]a1[ARGS]{}"#, r#"Hm|f{"n": 1}|g{}"#),
    (Calls::Free(Mistral), "[TOOL_CALLS]f[TOOL_CALLS]g{}", "[TOOL_CALLS]f|g{}"),
    (
        Calls::Free(Granite),
        r#"<|tool_call|>[{"name": "f", "arguments": {"n": [1]}}, {"name": "g"#,
        r#"f{"n": [1]}| {"name": "g"#,
    ),
    (Calls::Free(Granite), "[1] is a list", "[1] is a list"),
    (
        Calls::Free(Inkling),
        r#"<|content_thinking|>why <|end_message|><|message_model|><|content_text|>So<|end_message|><|message_model|>f<|content_invoke_tool_json|>{"name":"f","args":{"n":1}}<|end_message|><|message_model|><|content_thinking|>more<|content_model_end_sampling|>"#,
        r#"(why )|So|f{"n":1}|(more)"#,
    ),
    (
        Calls::Free(Harmony),
        r#"<|channel|>analysis<|message|>why to=me <|end|><|start|>assistant<|channel|>commentary<|message|>So<|end|><|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"n": 1}"#,
        r#"(why to=me )|So|f{"n": 1}"#,
    ),
    (
        Calls::Free(Harmony),
        r#" to=functions.g<|channel|>commentary json<|message|>{}<|call|><|start|>assistant<|channel|>analysis to=f<|channel|>commentary<|message|> {}<|end|><|channel|>final<|message|>So<|return|>"#,
        "g{}|f{}|So",
    ),
    (
        Calls::Free(Harmony),
        "<|channel|>??<|end|><|start|>assistant<|channel|>analysis to=python code<|message|>1<|channel|>final to=user<|message|> a\n",
        "(1)| a\n",
    ),
    (Calls::Free(Harmony), "<|channel|>analysis<|message|>cut<|end|><|start|>assistant<|channel|>fin", "(cut)"),
    (Calls::Free(Harmony), " to go on, to=", " to go on, to="),
    (
        Calls::Free(Harmony),
        r#"<|channel|>commentary to=functions.f json<|message|>{"n": one}"#,
        r#"<|channel|>commentary to=functions.f<|message|>{"n": one}"#,
    ),
    (
        Calls::Free(Gemma),
        "<|channel>thought\nwhy\n<channel|>So <|tool_call>call:f{a b:[1e-05,{1:true},[]],o:None,s:<|\"|>}<tool_call|>\\\"안\n<|\"|>}<tool_call|><|tool_call>call:n.g{}<tool_call|>",
        r#"(why)|So|f{"a b": [1e-05, {"1": true}, []], "o": null, "s": "}<tool_call|>\\\"안\n"}|n.g{}"#,
    ),
    (
        Calls::Free(Gemma),
        r#"<|tool_call>call:f{ "s": "a,\"b", <|"|>t<|"|> : word }"#,
        r#"f{"s": "a,\"b", "t": "word"}"#,
    ),
    (
        Calls::Free(Gemma),
        "<|tool_call>call:f{n:{<tool_call|><|tool_call>call:f{n}<tool_call|><|tool_call>call:g{}",
        "<|tool_call>call:f{n:{<tool_call|><|tool_call>call:f{n}<tool_call|>|g{}",
    ),
    (Calls::Free(Gemma), "<|channel>thought\n<channel|><channel|>a <|channel>thought\nhm<channel|>b", "a|(hm)| b"),
    (
        Calls::Free(DeepSeek { fenced: true }),
        "<think>why</think>So<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n{\"s\": \"```\"}\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>g\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>```",
        r#"(why)|So|f{"s": "```"}|g{}|```"#,
    ),
    (
        Calls::Free(DeepSeek { fenced: false }),
        "<｜tool▁calls▁begin｜>\n<｜tool▁call▁begin｜>f<｜tool▁sep｜>{\"n\": 1}<｜tool▁call▁end｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>{}",
        r#"f{"n": 1}|function{}"#,
    ),
    (
        Calls::Free(DeepSeek { fenced: false }),
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁call▁begin｜>g<｜tool▁sep｜>{}",
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f|g{}",
    ),
    (Calls::List, r#"<think></think>[{"name": "f", "arguments": {}}, {"name": "f", "arguments": {}}]"#, "f{}|f{}"),
    (Calls::Arguments, r#" {"name": "x"}"#, r#"f{"name": "x"}"#),
    (Calls::Arguments, r#"{"s": "cut"#, r#"{"s": "cut"#),
];

fn syntax(calls: Calls) -> Syntax {
    let properties = json!({"s": {"type": "string"}, "n": {"type": "integer"}, "b": {"type": "boolean"},
        "o": {"anyOf": [{"type": "string"}, {"type": "null"}]}});
    let reasoning = match calls {
        Calls::Free(Gemma) => Some(ReasoningFormat::Gemma),
        Calls::Free(format) => format.reasoning(),
        _ => None,
    };
    Syntax {
        reasoning: reasoning.or(Some(ReasoningFormat::Think)),
        starts_in_reasoning: false,
        calls: Some(calls),
        tools: vec![Tool::new("f", &json!({"properties": properties}))],
        call_bytes_max: CALL_BYTES,
    }
}

fn parse(syntax: Syntax, mut text: &str, mut piece_bytes: impl FnMut() -> usize) -> Vec<Piece> {
    let (mut parser, mut pieces) = (Parser::new(Arc::new(syntax)), Vec::new());
    while !text.is_empty() {
        let part;
        (part, text) = text.split_at(text.ceil_char_boundary(piece_bytes()));
        for piece in parser.push(part, text.is_empty()) {
            match (pieces.last_mut(), piece) {
                (Some(Piece::Content(last)), Piece::Content(more))
                | (Some(Piece::Reasoning(last)), Piece::Reasoning(more)) => last.push_str(&more),
                (_, piece) => pieces.push(piece),
            }
        }
    }
    pieces
}

fn read(syntax: Syntax, text: &str) -> String {
    let spell = |piece| match piece {
        Piece::Reasoning(text) => format!("({text})"),
        Piece::Content(text) => text,
        Piece::Call(call) => call.name + &call.arguments,
    };
    parse(syntax, text, || 1).into_iter().map(spell).collect::<Vec<_>>().join("|")
}

#[test]
fn each_format_is_read() {
    for &(calls, text, expected) in CASES {
        assert_eq!(read(syntax(calls), text), expected, "{calls:?}");
    }
}

#[test]
fn each_format_reads_what_it_spells() {
    let arguments = json!({"s": "7\n\"안\"", "n": [7], "o": null});
    for &(name, format) in ToolFormat::NAMES {
        let pieces = parse(syntax(Calls::Free(format)), &format.spell(&[("f", &arguments); 2]), || 3);
        let pieces = Vec::from_iter(pieces.into_iter().filter(|piece| piece.text() != "\n"));
        let [Piece::Call(call), Piece::Call(second)] = &pieces[..] else { panic!("{name}: {pieces:?}") };
        assert_eq!(call, second);
        assert_eq!((&*call.name, &serde_json::from_str::<Value>(&call.arguments).unwrap()), ("f", &arguments));
    }
}

#[test]
fn a_prompt_may_open_the_reasoning() {
    let syntax = Syntax { reasoning: Some(ReasoningFormat::Mistral), starts_in_reasoning: true, ..Syntax::default() };
    assert_eq!(read(syntax, "why[/THINK] so"), "(why)|so");
}

#[test]
fn a_forced_call_is_read_under_harmonys_header() {
    let headers = [(Calls::Arguments, Some("f"), "{}"), (Calls::List, None, r#"[{"name": "f", "arguments": {}}]"#)];
    for (calls, function, body) in headers {
        let syntax = Syntax { reasoning: Some(ReasoningFormat::Harmony), starts_in_reasoning: true, ..syntax(calls) };
        let text = format!("why<|end|>{}{}{body}", harmony::ROLE, harmony::header(function));
        assert_eq!(read(syntax, &text), "(why)|f{}");
    }
}

#[test]
fn no_more_than_the_limit_is_held() {
    let openings = [
        "<tool_call>{\"",
        "<tool_call>",
        "<function=f>",
        "[TOOL_CALLS]",
        "{",
        "<think",
        "",
        "<|channel|>",
        "to=",
        "<|channel|>commentary to=functions.f<|message|>{\"",
        "<|tool_call>",
        "<|tool_call>call:f{s:<|\"|>",
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>",
    ];
    let mut kinds = Vec::from_iter(CASES.iter().map(|case| case.0));
    kinds.dedup();
    for (calls, opening) in kinds.into_iter().flat_map(|calls| openings.map(|opening| (calls, opening))) {
        for filler in ["a", " ", "{"] {
            let text = opening.to_owned() + &filler.repeat(3 * CALL_BYTES);
            let pieces = Parser::new(Arc::new(syntax(calls))).push(&text, false);
            let [Piece::Content(content)] = &pieces[..] else { panic!("{calls:?} {opening}: {pieces:?}") };
            assert!(text.starts_with(content) && text.len() - content.len() <= CALL_BYTES, "{calls:?} {opening}");
        }
    }
}

#[test]
fn damaged_answers_read_alike_in_any_pieces_and_lose_nothing() {
    for seed in 0..5000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (calls, text, _) = CASES[rng.usize(..CASES.len())];
        let mut text: Vec<char> = text.chars().collect();
        for _ in 0..rng.usize(1..4) {
            let donor = CASES[rng.usize(..CASES.len())].1.chars();
            let graft: Vec<_> = donor.skip(rng.usize(..2) * rng.usize(..120)).take(rng.usize(..30)).collect();
            let start = rng.usize(..=text.len());
            text.splice(start..text.len().min(start + rng.usize(..6)), graft);
        }
        let text = String::from_iter(text);
        let whole = parse(syntax(calls), &text, || usize::MAX);
        assert_eq!(parse(syntax(calls), &text, || rng.usize(1..9)), whole, "seed {seed}");

        match &parse(Syntax { reasoning: None, ..syntax(calls) }, &text, || 7)[..] {
            [Piece::Content(content)] => assert_eq!(content, &text, "seed {seed}"),
            pieces => assert!(text.is_empty() || pieces.iter().any(|it| matches!(it, Piece::Call(_))), "seed {seed}"),
        }
        for piece in whole {
            if let Piece::Call(call) = piece {
                assert!(serde_json::from_str::<Value>(&call.arguments).is_ok_and(|it| it.is_object()), "seed {seed}");
            }
        }
    }
}

#[test]
fn a_template_gives_its_formats_away() {
    let cases = [
        (r#"{{ "<tool_call>{\"arguments\": " }}<think>"#, Some(Hermes), Some(ReasoningFormat::Think)),
        ("<tool_call><function=f><parameter=p>", Some(QwenXml), None),
        ("<|start_header_id|>ipython", Some(Llama3), None),
        ("[TOOL_CALLS][THINK]", Some(Mistral), Some(ReasoningFormat::Mistral)),
        ("<|tool_call|>", Some(Granite), None),
        ("<|content_invoke_tool_json|><|content_thinking|>", Some(Inkling), Some(ReasoningFormat::Inkling)),
        ("<|channel|>analysis<|message|><|call|>", Some(Harmony), Some(ReasoningFormat::Harmony)),
        ("<|tool_call><channel|>", Some(Gemma), Some(ReasoningFormat::Gemma)),
        ("<｜tool▁call▁begin｜>```json</think>", Some(DeepSeek { fenced: true }), Some(ReasoningFormat::Think)),
        ("<｜tool▁call▁begin｜>", Some(DeepSeek { fenced: false }), None),
        ("<|start_header_id|>", None, None),
    ];
    for (source, tools, reasoning) in cases {
        assert_eq!((ToolFormat::of_template(source), ReasoningFormat::of_template(source)), (tools, reasoning));
    }
}
