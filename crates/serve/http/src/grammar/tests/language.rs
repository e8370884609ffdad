//! What each shape of constraint allows.

use super::*;

/// Whether the bytes of `output`, as a token each, are allowed and may end it.
fn takes(compiled: &Compiled, output: &str) -> bool {
    follow(compiled, output).is_some_and(|mut guide| guide.mask().unwrap().is_none_or(|mask| mask.allows(END)))
}

fn follow(compiled: &Compiled, output: &str) -> Option<Box<dyn Guide>> {
    let mut guide = compiled.guide(100);
    for token in output.bytes().map(u32::from) {
        guide.mask().unwrap().is_none_or(|mask| mask.allows(token)).then(|| guide.accept(token).unwrap())?;
    }
    Some(guide)
}

#[test]
fn each_shape_takes_its_own_language() {
    let schema = json!({"type": "array", "items": {"type": "integer"}, "x-guidance": {"whitespace_pattern": " *"}});
    let nested =
        "# Lists\nroot ::= \"(\" Item_1* \")\"\nItem_1 ::= root\n  | (\"a\" | \"ab\") \"bc\" # greedy would fail";
    let cases: [(Shape, &[&str], &[&str]); 10] = [
        (Shape::Json(schema.clone()), &["[]", "[1, 2]", "[\n  1\n]"], &["[1,  2]", "[\n\n1]", "[1", "[] ", "[1.5]"]),
        (Shape::Json(schema.to_string().into()), &["[7]"], &["7"]),
        (Shape::Regex(r"\d{2}/[a-c]".into()), &["12/c"], &["12/", "١٢/c", "12/cc"]),
        (Shape::Regex(String::new()), &[""], &["a"]),
        (
            Shape::Choice(["예", "a\"\n\x7f|", "", "%json"].map(Into::into).into()),
            &["예", "a\"\n\x7f|", "", "%json"],
            &["a"],
        ),
        (grammar(format!("start: \"%json\" x // %json\nx: %json {schema}")), &["%json[ 1]"], &["%json[  1]"]),
        (
            grammar(r#"root ::= [a-z]+ "x" [^\]&&a-]? "\u00e9"{1, 2}"#),
            &["axxé", "axbéé"],
            &["xé", "ax&é", "ax-é", "axéééé"],
        ),
        (grammar("root ::= \"a\"* | . \"\""), &["", "aa", "\n"], &["ab"]),
        (grammar(nested), &["()", "(abc(abbc))"], &["(ab)", "(()"]),
        (grammar("root ::= | \"ab\" root"), &["", "abab"], &["aba"]),
    ];
    let text = text(false);
    for (index, (shape, good, bad)) in cases.into_iter().enumerate() {
        let compiled = compiled(&text, shape, None).unwrap();
        good.iter().for_each(|output| assert!(takes(&compiled, output), "case {index} refuses {output:?}"));
        bad.iter().for_each(|output| assert!(!takes(&compiled, output), "case {index} takes {output:?}"));
    }
}

#[test]
fn any_walk_through_the_masks_meets_the_schema() {
    let schema = json!({"type": "object", "required": ["name", "tags"], "additionalProperties": false, "properties": {
        "name": {"type": "string", "maxLength": 40},
        "tags": {"type": "array", "items": {"enum": ["예", " hi"]}, "minItems": 1, "maxItems": 3}}});
    for text in [false, true].map(text) {
        let compiled = compiled(&text, Shape::Json(schema.clone()), None).unwrap();
        for seed in 0..20 {
            let (mut guide, mut rng) = (compiled.guide(500), fastrand::Rng::with_seed(seed));
            let tokens = std::iter::repeat_with(|| draw(&mut *guide, &mut rng, false).unwrap());
            let tokens: Vec<_> = tokens.take_while(|&token| token != END).collect();
            assert!(tokens.iter().all(|&token| token != CALL && (token as usize) < KNOWN), "seed {seed}");
            let bytes: Vec<u8> = tokens.iter().flat_map(|&token| text.spellings.bytes(token)).copied().collect();
            let value: Value = serde_json::from_slice(&bytes).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
            assert!(value["name"].as_str().unwrap().chars().count() <= 40, "seed {seed}");
            assert!(value["tags"].as_array().unwrap().iter().all(|tag| tag == "예" || tag == " hi"), "seed {seed}");
        }
    }
}

#[test]
fn a_mask_inside_a_string_has_just_the_tokens_that_the_parser_takes() {
    let text = text(true);
    let compiled = compiled(&text, Shape::Json(json!({"type": "string", "maxLength": 18})), None).unwrap();
    for output in ["\"", "\"0123456789abcd"] {
        let mask = follow(&compiled, output).unwrap().mask().unwrap().unwrap();
        for token in (0..400).filter(|&token| token != 0xff) {
            let mut guide = compiled.guide(100);
            output.bytes().for_each(|byte| guide.accept(byte.into()).unwrap());
            assert_eq!(mask.allows(token), guide.accept(token).is_ok(), "token {token} after {output}");
        }
    }
}

#[test]
fn a_grammar_may_name_a_special_token_or_wait_for_a_text() {
    let text = text(false);
    let mut guide = compiled(&text, grammar("start: <call> \"a\""), None).unwrap().guide(9);
    let rng = &mut fastrand::Rng::with_seed(0);
    assert_eq!([(); 3].map(|()| draw(&mut *guide, rng, false).unwrap()), [CALL, 97, END]);

    let waiting = |after| compiled(&text, Shape::Json(json!({"const": {}})), Some(after)).unwrap();
    let thinker = waiting("</think>");
    assert!(takes(&thinker, "so </thin </think>{}") && !takes(&thinker, "so </think>no"));
    assert!(["", "so", "so </thin", "so </think>"].iter().all(|output| !takes(&thinker, output)));
    let word = |word| CALL + 1 + WORDS.iter().position(|&known| known == word).unwrap() as u32;
    let mask = follow(&thinker, "</think").unwrap().mask().unwrap().unwrap();
    assert!(mask.allows(word(" hi")) && !mask.allows(word(">{")));

    for (after, token, next) in [("<call>", CALL, b'{'), (">", word(">{"), b'}')] {
        let mut guide = waiting(after).guide(9);
        guide.accept(token).unwrap();
        assert!(guide.mask().unwrap().is_some_and(|mask| mask.allows(next.into()) && !mask.allows(97)), "{after}");
    }
}

#[test]
fn a_bad_constraint_is_refused_with_its_cause() {
    let cases = [
        (Shape::Json(json!({"type": "array", "uniqueItems": true})), "uniqueItems"),
        (Shape::Json(json!({"$ref": "#/$defs/gone"})), "/$defs/gone"),
        (Shape::Json(json!({"type": "integer", "minimum": 2, "maximum": 1})), "Unsatisfiable"),
        (Shape::Json(json!(7)), "JSON object"),
        (Shape::Json(json!("{")), "not JSON"),
        (Shape::Regex("(a".into()), "unclosed group"),
        (Shape::Choice(Vec::new()), "at least one"),
        (grammar("start: lost"), "lost"),
        (grammar("start: %json"), "without a schema"),
        (grammar("root ::= lost"), "no rule `lost`"),
        (grammar("root ::= \"a\"\n  [b"), "line 2"),
    ];
    let text = text(false);
    for (shape, cause) in cases {
        let complaint = compiled(&text, shape, None).unwrap_err();
        assert!(complaint.contains(cause) && !complaint.contains("x-guidance"), "{complaint}");
    }
}
