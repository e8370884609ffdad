//! What each shape of constraint allows.

use super::*;

#[test]
fn each_shape_takes_its_own_language() {
    let schema = json!({"type": "array", "items": {"type": "integer"}, "x-guidance": {"whitespace_pattern": " *"}});
    let nested =
        "# Lists\nroot ::= \"(\" Item_1* \")\"\nItem_1 ::= root\n  | (\"a\" | \"ab\") \"bc\" # greedy would fail";
    let cases: [(Shape, &[&str], &[&str]); 10] = [
        (
            Shape::Json(schema.to_string()),
            &["[]", "[1, 2]", "[\n  1\n]"],
            &["[1,  2]", "[\n\n1]", "[1", "[] ", "[1.5]"],
        ),
        (Shape::Json(schema.to_string()), &["[7]"], &["7"]),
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
    let vocabulary = vocabulary();
    for (index, (shape, good, bad)) in cases.into_iter().enumerate() {
        let compiled = Walker::new(&vocabulary, shape, None).unwrap();
        good.iter().for_each(|output| assert!(compiled.takes(output), "case {index} refuses {output:?}"));
        bad.iter().for_each(|output| assert!(!compiled.takes(output), "case {index} takes {output:?}"));
    }
}

#[test]
fn any_walk_through_the_masks_meets_the_schema() {
    let schema = json!({"type": "object", "required": ["name", "tags"], "additionalProperties": false, "properties": {
        "name": {"type": "string", "maxLength": 40},
        "tags": {"type": "array", "items": {"enum": ["예", " hi"]}, "minItems": 1, "maxItems": 3}}});
    let vocabulary = vocabulary();
    let compiled = Walker::new(&vocabulary, super::schema(schema), None).unwrap();
    for seed in 0..20 {
        let (mut guide, mut rng) = (compiled.clone(), fastrand::Rng::with_seed(seed));
        let tokens = std::iter::repeat_with(|| guide.draw(&mut rng));
        let tokens: Vec<_> = tokens.take_while(|&token| token != END).collect();
        assert!(tokens.iter().all(|&token| token != CALL && (token as usize) < KNOWN), "seed {seed}");
        let bytes: Vec<u8> = tokens.iter().flat_map(|&token| vocabulary.spelling(token)).copied().collect();
        let value: Value = serde_json::from_slice(&bytes).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
        assert!(value["name"].as_str().unwrap().chars().count() <= 40, "seed {seed}");
        assert!(value["tags"].as_array().unwrap().iter().all(|tag| tag == "예" || tag == " hi"), "seed {seed}");
    }
}

#[test]
fn a_mask_inside_a_string_has_just_the_tokens_that_the_parser_takes() {
    let vocabulary = vocabulary();
    let compiled = Walker::new(&vocabulary, super::schema(json!({"type": "string", "maxLength": 18})), None).unwrap();
    for output in ["\"", "\"0123456789abcd"] {
        let mask = compiled.follow(output).unwrap().mask();
        for token in (0..400).filter(|&token| token != 0xff) {
            let mut guide = compiled.clone();
            output.bytes().for_each(|byte| guide.read(byte.into()).unwrap());
            assert_eq!(mask.is_allowed(token), guide.read(token).is_ok(), "token {token} after {output}");
        }
    }
}

#[test]
fn a_grammar_may_name_a_special_token_or_wait_for_a_text() {
    let vocabulary = vocabulary();
    let mut guide = Walker::new(&vocabulary, grammar("start: <call> \"a\""), None).unwrap();
    let rng = &mut fastrand::Rng::with_seed(0);
    assert_eq!([(); 3].map(|()| guide.draw(rng)), [CALL, 97, END]);

    let waiting = |after| Walker::new(&vocabulary, super::schema(json!({"const": {}})), Some(after)).unwrap();
    let thinker = waiting("</think>");
    assert!(thinker.takes("so </thin </think>{}") && !thinker.takes("so </think>no"));
    assert!(["", "so", "so </thin", "so </think>"].iter().all(|output| !thinker.takes(output)));
    let word = |word| CALL + 1 + WORDS.iter().position(|&known| known == word).unwrap() as u32;
    let mask = thinker.follow("</think").unwrap().mask();
    assert!(mask.is_allowed(word(" hi")) && mask.is_allowed(word(">{")));
    let number = Walker::new(&vocabulary, super::schema(json!({"const": 1})), Some("</think>")).unwrap();
    assert!(!number.follow("</think").unwrap().mask().is_allowed(word(">{")));

    for (after, token, next) in [("<call>", CALL, b'{'), (">", word(">{"), b'}')] {
        let mut guide = waiting(after);
        guide.read(token).unwrap();
        assert!(guide.mask().is_allowed(next.into()) && !guide.mask().is_allowed(97), "{after}");
    }
}

#[test]
fn a_bad_constraint_is_refused_with_its_cause() {
    let cases = [
        (super::schema(json!({"type": "array", "contains": {}})), "contains"),
        (super::schema(json!({"$ref": "#/$defs/gone"})), "/$defs/gone"),
        (super::schema(json!({"type": "integer", "minimum": 2, "maximum": 1})), "Unsatisfiable"),
        (super::schema(json!(7)), "JSON object"),
        (Shape::Json("{".into()), "not JSON"),
        (Shape::Regex("(a".into()), "unclosed group"),
        (Shape::Choice(Vec::new()), "at least one"),
        (grammar("start: lost"), "lost"),
        (grammar("start: %json"), "without a schema"),
        (grammar("root ::= lost"), "no rule `lost`"),
        (grammar("root ::= \"a\"\n  [b"), "line 2"),
    ];
    let vocabulary = vocabulary();
    for (shape, cause) in cases {
        let complaint = Walker::new(&vocabulary, shape, None).err().unwrap();
        assert!(complaint.contains(cause) && !complaint.contains("x-guidance"), "{complaint}");
    }
}
