//! Calls that the model chooses to make, and the limit on its reasoning.

use plimsoll_parsers::{
    Calls, Ending, Parser, Piece, Syntax, Tool, ToolFormat, deepseek, gemma, harmony, kimi, markers, python, tags,
};

use super::*;

const MARKERS: &[&str] = &[
    markers::TOOL_CALL,
    markers::TOOL_CALL_END,
    markers::MISTRAL_CALLS,
    markers::MISTRAL_ARGUMENTS,
    markers::GRANITE_CALLS,
    markers::INKLING_CALL,
    markers::INKLING_END,
    gemma::CALL,
    gemma::CALL_END,
    gemma::QUOTE,
    deepseek::CALLS,
    deepseek::CALL,
    deepseek::SEPARATOR,
    deepseek::CALL_END,
    deepseek::CALLS_END,
    harmony::CHANNEL,
    harmony::MESSAGE,
    kimi::CALLS,
    kimi::CALL,
    kimi::ARGUMENTS,
    kimi::CALL_END,
    kimi::CALLS_END,
    python::LFM2_CALLS,
    tags::GLM.parameter,
    tags::GLM_KEY_END,
    tags::GLM_VALUE,
    tags::GLM.parameter_end,
    tags::MINIMAX.call,
    tags::MINIMAX.call_end,
];

/// The bytes, the end of a text, two words, and the markers as special tokens or as plain ones.
pub fn marked_vocabulary(are_special: bool) -> Vocabulary {
    let bytes = Vec::from_iter(0..=255);
    let words =
        [("</s>", true), ("{\"", false), ("[a", false)].into_iter().chain(MARKERS.iter().map(|&it| (it, are_special)));
    Vocabulary::new(
        bytes.chunks(1).map(|byte| (byte, false)).chain(words.map(|(it, special)| (it.as_bytes(), special))).collect(),
    )
}

fn parameters() -> Value {
    json!({"type": "object", "required": ["cents", "to"], "additionalProperties": false,
        "$defs": {"Speed": {"enum": ["slow", "fast"], "type": "string"}},
        "properties": {
            "cents": {"type": "integer", "minimum": 0, "maximum": 999},
            "speed": {"anyOf": [{"$ref": "#/$defs/Speed"}, {"type": "null"}]},
            "tags": {"type": "array", "items": {"$ref": "#/$defs/Speed"}, "maxItems": 1},
            "to": {"type": "string", "pattern": "^[a-z<]+$", "maxLength": 5}}})
}

pub fn walker(vocabulary: &Vocabulary, format: ToolFormat, shape: Option<Shape>, with_loose: bool) -> Walker<'_> {
    let strict = FunctionRule { name: "pay".into(), schema: Some(parameters().to_string()) };
    let loose = with_loose.then(|| FunctionRule { name: "pay_later".into(), schema: None });
    let calls = Some(CallRules { format, functions: [strict].into_iter().chain(loose).collect(), parallel: true });
    let follower = Follower::compile(Recipe { shape, calls, ..recipe(grammar(""), None) }, vocabulary);
    Walker(follower.unwrap_or_else(|complaint| panic!("{format:?}: {complaint}")), vocabulary)
}

/// With a token for each marker. A stop token ends Harmony's call.
pub fn marked_tokens(output: &str) -> Vec<u32> {
    let (mut tokens, mut rest) = (Vec::new(), output.trim_end_matches("<|call|>").as_bytes());
    while let Some(&byte) = rest.first() {
        let marker = (END + 3..).zip(MARKERS).find(|(_, marker)| rest.starts_with(marker.as_bytes()));
        let (token, length) = marker.map_or((byte.into(), 1), |(token, marker)| (token, marker.len()));
        tokens.push(token);
        rest = &rest[length..];
    }
    tokens
}

/// As [`Walker::takes`], with [`marked_tokens`].
fn takes(start: &Walker, output: &str) -> bool {
    let mut walker = start.clone();
    for token in marked_tokens(output) {
        if !walker.mask().is_allowed(token) {
            return false;
        }
        walker.read(token).unwrap();
    }
    walker.mask().is_allowed(END)
}

pub fn formats() -> impl Iterator<Item = ToolFormat> {
    let mut formats = Vec::from_iter(ToolFormat::NAMES.iter().map(|&(_, format)| format));
    formats.dedup();
    formats.into_iter()
}

#[test]
fn a_strict_call_is_held_to_its_schema_in_every_format_and_other_text_is_free() {
    for vocabulary in [true, false].map(marked_vocabulary) {
        for format in formats() {
            let walker = walker(&vocabulary, format, None, true);
            let takes_call = |name, arguments| takes(&walker, &format.spell(&[(name, &arguments)]));
            assert!(takes_call("pay", json!({"cents": 7, "speed": "fast", "to": "a<b"})), "{format:?}");
            assert!(takes_call("pay_later", json!({"any": "thing", "n": [1]})), "{format:?}");
            assert!(takes(&walker, "") && takes(&walker, "No <tool> is {needed}."), "{format:?}");
            let broken = [
                json!({"cents": "lots", "to": "a"}),
                json!({"cents": 7}),
                json!({"cents": 7, "to": "toolong"}),
                json!({"cents": 7, "speed": "now", "to": "a"}),
                json!({"cents": 7, "to": "a", "why": 1}),
            ];
            broken.into_iter().for_each(|it| assert!(!takes_call("pay", it.clone()), "{format:?} takes {it}"));
            assert!(!takes_call("steal", json!({})), "{format:?}");
        }
    }
}

#[test]
fn a_set_in_a_strict_call_repeats_no_item_and_another_functions_list_may() {
    let function = |name: &str, is_set: bool| {
        let list = json!({"type": "array", "items": {"enum": ["a", "b"]}, "uniqueItems": is_set});
        let schema = json!({"$id": "urn:tool", "$defs": {"List": list}, "type": "object", "additionalProperties": false,
            "properties": {"note": {"type": "string"}, "tags": {"$ref": "#/$defs/List"}}});
        FunctionRule { name: name.into(), schema: Some(schema.to_string()) }
    };
    let functions = || vec![function("tag", true), function("tag_all", false)];
    let (vocabulary, twice) = (marked_vocabulary(true), json!({"tags": ["a", "a"]}));
    for format in formats() {
        let calls = Some(CallRules { format, functions: functions(), parallel: true });
        let follower = Follower::compile(Recipe { shape: None, calls, ..recipe(grammar(""), None) }, &vocabulary);
        let walker = Walker(follower.unwrap_or_else(|complaint| panic!("{format:?}: {complaint}")), &vocabulary);
        let takes_calls = |calls: &[(&str, &Value)]| {
            // Gemma's lists are held to JSON's own quotes.
            let text = format.spell(calls).replace(r#"<|"|>a<|"|>"#, r#""a""#).replace(r#"<|"|>b<|"|>"#, r#""b""#);
            takes(&walker, &text)
        };
        let sound = json!({"note": ",tags:[x", "tags": ["b", "a"]});
        assert!(takes_calls(&[("tag", &sound)]) && takes_calls(&[("tag_all", &twice)]), "{format:?}");
        assert!(
            !takes_calls(&[("tag", &twice)]) && !takes_calls(&[("tag_all", &sound), ("tag", &twice)]),
            "{format:?}"
        );
    }
    let forced = Walker::new(&vocabulary, Shape::Calls { functions: functions(), parallel: true }, None).unwrap();
    let list =
        |first, second| json!([{"name": first, "arguments": {}}, {"name": second, "arguments": twice}]).to_string();
    assert!(forced.takes(&list("tag", "tag_all")) && !forced.takes(&list("tag_all", "tag")));
}

#[test]
fn beside_a_format_the_answer_is_that_or_a_call() {
    let vocabulary = marked_vocabulary(true);
    for format in formats().filter(|&format| format != ToolFormat::Harmony) {
        let walker = walker(&vocabulary, format, Some(schema(json!({"const": {"a": 1}}))), true);
        assert!(
            takes(&walker, r#"{"a": 1}"#) && takes(&walker, &format.spell(&[("pay_later", &json!({}))])),
            "{format:?}"
        );
        assert!(["", "Hello", r#"{"a": 2}"#].iter().all(|output| !takes(&walker, output)), "{format:?}");
    }
    let walker = walker(&vocabulary, ToolFormat::Harmony, Some(schema(json!({"const": 1}))), true);
    assert!(
        takes(&walker, "final<|message|>1") && takes(&walker, "commentary to=functions.pay_later json<|message|>{}")
    );
}

#[test]
fn any_walk_through_a_strict_call_is_parsed_as_arguments_that_meet_the_schema() {
    let vocabulary = marked_vocabulary(true);
    for (format, seed) in
        formats().filter(|&it| it != ToolFormat::Harmony).flat_map(|it| (0..8).map(move |seed| (it, seed)))
    {
        // The walk avoids the one answer that is no call.
        let (mut walker, mut rng) =
            (walker(&vocabulary, format, Some(schema(json!({"const": 1}))), false), fastrand::Rng::with_seed(seed));
        let mut text = Vec::new();
        while text.is_empty() || !walker.mask().is_allowed(END) {
            let token = rng
                .choice(Vec::from_iter(walker.mask().iter().filter(|&it| !text.is_empty() || it != u32::from(b'1'))))
                .unwrap();
            walker.read(token).unwrap();
            text.extend(vocabulary.spelling(token));
        }
        let (calls, tools) = (Some(Calls::Free(format)), vec![Tool::new("pay", &parameters())]);
        let (text, syntax) = (
            String::from_utf8(text).unwrap(),
            Syntax { calls, tools, reasoning: format.reasoning(), ..Syntax::default() },
        );
        let pieces = Parser::new(&syntax).push(&text, Some(Ending::Finished), &syntax);
        let first = pieces
            .iter()
            .skip_while(|it| **it != Piece::Call("pay".into()))
            .take_while(|it| !matches!(it, Piece::CallEnd { .. }));
        let arguments: Value = serde_json::from_str(&String::from_iter(
            first.filter_map(|it| if let Piece::Arguments(json) = it { Some(&**json) } else { None }),
        ))
        .unwrap_or_else(|_| panic!("{text}"));
        let json = Walker::new(&vocabulary, schema(parameters()), None).unwrap();
        assert!(json.takes(&arguments.to_string()), "{format:?} gives {arguments} for {text}");
    }
}

#[test]
fn a_token_that_starts_a_bare_call_must_go_on_as_one() {
    let vocabulary = marked_vocabulary(true);
    let mut start = walker(&vocabulary, ToolFormat::Llama3, None, false);
    assert!(start.mask().is_allowed(END + 1) && !start.mask().is_allowed(END + 2));
    assert!(start.follow("So").unwrap().mask().is_allowed(END + 2));
}

#[test]
fn reasoning_is_closed_when_its_budget_is_spent() {
    let vocabulary = vocabulary();
    let walker = |shape: Option<Shape>, is_open: bool| {
        let budget =
            ThinkingBudget { tokens: 3, opener: "<t>".into(), closer: "</t>".into(), is_open, opens_anywhere: true };
        let (budget, after) = (Some((budget, "</t>".bytes().map(u32::from).collect())), is_open.then(|| "</t>".into()));
        Walker(
            Follower::compile(Recipe { shape, after, budget, ..recipe(grammar(""), None) }, &vocabulary).unwrap(),
            &vocabulary,
        )
    };
    let free = walker(None, false);
    assert!(["a long answer", "<t>abc</t>a long answer", "<t>ab"].iter().all(|output| free.takes(output)));
    assert!(["<t>abcd", "<t>abc", "<t>abc</t><t>a"].iter().all(|output| !free.takes(output)));
    assert!(free.takes("<t>a</t>the model's own closer is finished, not started again"));
    let shaped = walker(Some(schema(json!({"const": 1}))), true);
    assert!(shaped.takes("abc</t>1") && !shaped.takes("abcd</t>1") && !shaped.takes("abc</t>2"));
}
