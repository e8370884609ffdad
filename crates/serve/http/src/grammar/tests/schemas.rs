//! The schemas that pydantic writes.

use std::collections::HashSet;

use super::*;

#[test]
fn formats_and_the_keys_of_dictionaries_are_served_and_held_to() {
    let text = |format: &str| json!({"type": "string", "format": format, "writeOnly": true});
    let keyed = |names| {
        json!({"type": "object", "propertyNames": names, "additionalProperties": {"type": "integer"},
            "$defs": {"Key": {"enum": ["a", "b"], "type": "string"}}})
    };
    let id = r#""123e4567-e89b-42d3-a456-426614174000""#;
    let cases: [(Value, &str, &str); 9] = [
        (text("path"), r#""/a b""#, "7"),
        (text("binary"), r#""any""#, "7"),
        (text("uuid4"), id, &id.replace("-42d3", "-12d3")),
        (text("base64"), r#""YQ==""#, r#""YQ=""#),
        (text("date"), r#""2026-12-31""#, r#""2026-13-31""#),
        (keyed(json!({"$ref": "#/$defs/Key"})), r#"{"b": 1}"#, r#"{"c": 1}"#),
        (keyed(json!({"enum": [1, 2]})), r#"{"1": 1, "2": 1}"#, r#"{"1": "a"}"#),
        (keyed(text("uuid4")), &format!("{{{id}: 1}}"), r#"{"a": 1}"#),
        (
            json!({"properties": {"format": {"const": {"format": "path"}}}}),
            r#"{"format": {"format": "path"}}"#,
            r#"{"format": {}}"#,
        ),
    ];
    let vocabulary = vocabulary();
    for (case, good, bad) in cases {
        let walker = Walker::new(&vocabulary, schema(case.clone()), None).unwrap();
        assert!(walker.takes(good) && !walker.takes(bad), "{case}");
    }
}

#[test]
fn tagged_unions_and_decimals_are_served() {
    let union =
        json!({"discriminator": {"propertyName": "op"}, "oneOf": [{"$ref": "#/$defs/Not"}, {"$ref": "#/$defs/Is"}]});
    let decimal =
        json!({"anyOf": [{"type": "number"}, {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}]});
    let member = |tag: &str, of: &Value| json!({"type": "object", "properties": {"op": {"const": tag, "default": tag}, "of": of}});
    let case =
        json!({"$defs": {"Not": member("not", &union), "Is": member("is", &decimal)}, "properties": {"x": union}});
    let vocabulary = vocabulary();
    let walker = Walker::new(&vocabulary, schema(case), None).unwrap();
    assert!(walker.takes(r#"{"x": {"op": "not", "of": {"op": "is", "of": 1.5}}}"#));
    assert!(!walker.takes(r#"{"x": {"of": 1}}"#) && !walker.takes(r#"{"x": {"op": "is", "of": "."}}"#));
}

#[test]
fn a_set_repeats_no_item_and_a_list_beside_it_may() {
    let set = |items| json!({"type": "array", "items": items, "uniqueItems": true});
    let case = json!({"$defs": {"Tags": set(json!({"type": "string"}))}, "properties": {
        "tags": {"anyOf": [{"$ref": "#/$defs/Tags"}, {"type": "null"}]},
        "list": {"type": "array", "items": set(json!({"type": "integer"}))},
        "pairs": set(json!({"type": "array"}))}});
    let vocabulary = vocabulary();
    let walker = Walker::new(&vocabulary, schema(case), None).unwrap();
    for good in
        [r#"{"tags": ["a", "a\",", "ab"], "list": [[1, 11], [1, 11]], "pairs": [[1, 1], [1]]}"#, r#"{"tags": []}"#]
    {
        assert!(walker.takes(good), "{good}");
    }
    for bad in [
        r#"{"tags": ["a", "b", "a"]}"#,
        r#"{"list": [[1, 1]]}"#,
        r#"{"list": [[1, 1 , 2]]}"#,
        r#"{"pairs": [[1, 2], [1,2]]}"#,
    ] {
        assert!(!walker.takes(bad), "{bad}");
    }
}

#[test]
fn a_set_of_listed_values_never_reaches_a_dead_end() {
    let vocabulary = vocabulary();
    for items in [json!({"enum": ["a", "ab", "예"]}), json!({"type": "integer", "minimum": 9, "exclusiveMaximum": 12})]
    {
        let case = json!({"type": "array", "items": items, "uniqueItems": true, "minItems": 3});
        let start = Walker::new(&vocabulary, schema(case), None).unwrap();
        for seed in 0..20 {
            let (mut walker, mut rng) = (start.clone(), fastrand::Rng::with_seed(seed));
            let tokens = std::iter::repeat_with(|| walker.draw(&mut rng)).take_while(|&token| token != END);
            let text: Vec<u8> = tokens.flat_map(|token| vocabulary.spelling(token)).copied().collect();
            let items: Vec<Value> = serde_json::from_slice(&text).unwrap();
            assert_eq!((items.len(), HashSet::<_>::from_iter(&items).len()), (3, 3), "seed {seed}");
        }
    }
}
