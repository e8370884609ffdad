//! The formulas of `cost` and `footprint`, against the heap that llguidance really takes.

use allocation_counter::{AllocationInfo, measure};

use super::*;
use crate::grammar::footprint::{MASK_WORK_BYTES, TRIE_BUILD_BYTES, TRIE_BYTES, compile_bytes, reserve_bytes};

/// Families of sources that grow with a number, each in a way that is costly to compile.
const FAMILIES: [fn(usize) -> Shape; 14] = [
    |size| Shape::Json(json!({"type": "object", "properties": named(size, |_| json!({}))})),
    |size| Shape::Json(json!({"properties": named(size, |index| json!({"minimum": -1.234567e12 - index as f64}))})),
    |size| Shape::Json(json!({"properties": named(size, |index| json!({"maxItems": 4_000_000_000 + index as u64}))})),
    |size| {
        Shape::Json(json!({"type": "string", "enum": Vec::from_iter((0..size).map(|it| format!("v{}", it * 7919)))}))
    },
    |size| {
        Shape::Json(
            json!({"allOf": Vec::from_iter((0..size).map(|it| json!({"anyOf": [needs("a", it), needs("b", it)]})))}),
        )
    },
    |size| {
        let next = |index: usize| json!({"$ref": format!("#/$defs/k{}", index + 1), "minLength": 1});
        let link = |index| if index == size { json!({}) } else { json!({"anyOf": [next(index), next(index)]}) };
        Shape::Json(json!({"$defs": named(size + 1, link), "$ref": "#/$defs/k0"}))
    },
    |size| Shape::Choice((0..size).map(|index| (index * 7919).to_string()).collect()),
    |size| Shape::Regex(r"\pL".repeat(size)),
    |size| Shape::Regex("a?".repeat(size)),
    |size| Shape::Regex("abcdefghij".repeat(size)),
    |size| grammar(format!("start: {}\na: \"x\"", "a ".repeat(size))),
    |size| grammar(chain(size, "start: a0", |index| format!("a{index}: a{}", index + 1), format!("a{size}: \"x\""))),
    |size| {
        grammar(chain(size, "start: A0", |index| format!("A{index}: A{0} A{0}", index + 1), format!("A{size}: \"x\"")))
    },
    |size| {
        grammar(chain(
            size,
            "root ::= a0",
            |index| format!("a{index} ::= \"abc\" a{}", index + 1),
            format!("a{size} ::= root?"),
        ))
    },
];

#[test]
fn the_tries_stay_inside_their_term() {
    let text = text(false);
    let (_vocabulary, heap) = measured(|| Vocabulary::new(&text, &LIMITS));
    assert!(heap.bytes_current as u64 <= TRIE_BYTES * LIMITS.vocab as u64, "{heap:?}");
    assert!(heap.bytes_max <= TRIE_BUILD_BYTES * LIMITS.vocab as u64, "{heap:?}");
    assert!(ledger_bytes(&Limits { vocab: 49152, ..LIMITS }) <= 15 << 19);
}

#[test]
fn the_largest_source_of_each_family_compiles_inside_the_workers_share() {
    let text = ready_text();
    for (index, family) in FAMILIES.into_iter().enumerate() {
        let weigh = |size| Source::new(family(size), footprint::source_bytes(&LIMITS));
        let refused = (0..).map(|power| 1 << power).find(|&size| weigh(size).is_err()).unwrap();
        assert!(weigh(refused).err().unwrap().contains("limit of"), "family {index}");
        let size = Vec::from_iter(1..refused).partition_point(|&size| weigh(size).is_ok());
        let shape = family(size);
        let (result, heap) = on_deep_stack(|| measured(|| compiled(&text, shape, None))).unwrap();
        assert!(heap.bytes_max <= compile_bytes(&LIMITS), "family {index} at {size}: {heap:?}");
        if let Ok(compiled) = result {
            let (reserved, kept) = (compiled.heap_bytes(0, 0), measured(|| drop(compiled)).1.bytes_current);
            assert!(-kept <= reserved as i64, "family {index} at {size} keeps {kept} of {reserved}");
        }
    }
}

#[test]
fn a_guide_stays_inside_its_reservation_and_its_loans() {
    let text = ready_text();
    let shapes = [
        Shape::Json(json!({"type": "string", "minLength": 500, "maxLength": 600})),
        Shape::Json(json!({"type": "array", "items": {"type": "boolean"}, "minItems": 999})),
        Shape::Json(json!({"type": "array", "items": {"type": "string", "format": "date-time"}, "minItems": 99})),
        Shape::Regex("[ab]*a[ab]{40}".into()),
        grammar("root ::= [0-9(] root"),
    ];
    for (index, shape) in shapes.into_iter().enumerate() {
        let compiled = compiled(&text, shape, None).unwrap();
        let reserved = (compiled.heap_bytes(1, 300) - compiled.heap_bytes(0, 0)) as i64;
        let ((mut guide, first), mut rng) = (measured(|| compiled.guide(300)), fastrand::Rng::with_seed(1));
        let mut held = first.bytes_current;
        for _ in 0..300 {
            let (token, heap) = measured(|| draw(&mut *guide, &mut rng, true).unwrap());
            held += heap.bytes_current;
            assert!(held <= reserved + lent_bytes(&text), "shape {index} holds {held} of {reserved}");
            assert!(heap.bytes_max <= MASK_WORK_BYTES && token != END, "shape {index}: {heap:?}");
        }
    }
}

#[test]
fn a_guide_that_can_borrow_no_more_fails_and_repays() {
    let text = ready_text();
    let mut guide = compiled(&text, grammar("start: /[a-z]/+"), None).unwrap().guide(0);
    let mut rng = fastrand::Rng::with_seed(1);
    let error = (0..100_000).find_map(|_| draw(&mut *guide, &mut rng, false).err()).unwrap();
    assert!(error.contains("outgrown") && lent_bytes(&text) > 0, "{error}");
    drop(guide);
    assert_eq!(lent_bytes(&text), 0);
}

fn measured<T>(work: impl FnOnce() -> T) -> (T, AllocationInfo) {
    let mut result = None;
    let heap = measure(|| result = Some(work()));
    (result.unwrap(), heap)
}

/// With its tries built.
fn ready_text() -> Text {
    let text = text(false);
    compiled(&text, Shape::Regex("a".into()), None).unwrap();
    text
}

fn lent_bytes(text: &Text) -> i64 {
    let reserve = &text.vocabulary.get().unwrap().reserve;
    let free: Vec<_> = std::iter::from_fn(|| reserve.try_lease(32 << 10)).collect();
    reserve_bytes(&LIMITS) as i64 - (free.len() << 15) as i64
}

fn named(count: usize, schema: impl Fn(usize) -> Value) -> Value {
    (0..count).map(|index| (format!("k{index}"), schema(index))).collect()
}

fn needs(prefix: &str, index: usize) -> Value {
    json!({"required": [format!("{prefix}{index}")]})
}

fn chain(links: usize, first: &str, link: impl Fn(usize) -> String, last: String) -> String {
    Vec::from_iter([first.to_owned()].into_iter().chain((0..links).map(link)).chain([last])).join("\n")
}
