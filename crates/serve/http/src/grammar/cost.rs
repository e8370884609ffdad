//! What compiling will take, in bytes, judged from the source.
//!
//! llguidance counts its work only once it has read a grammar, and a few lines can make it copy a schema thousands of
//! times before that. The rates are its measured peaks, rounded up; `tests` holds it to them.

use std::collections::HashMap;

use serde_json::{Number, Value};

use super::source::is_in_name;

const NODE_BYTES: u64 = 12 << 10;
/// Ends a walk whose references multiply or go round. It is more nodes than any limit has room for.
const VISITS: u32 = 4096;

/// Keywords that constrain nothing.
const NOTES: &[&str] = &["$comment", "$id", "$schema", "default", "description", "examples", "title", "x-guidance"];
const DEFINITIONS: &[&str] = &["$defs", "definitions"];

/// Of Lark without its schemas.
pub fn lark_bytes(lark: &str) -> u64 {
    let mut lexemes = Lexemes::default();
    let mut defined = None;
    for line in lark.lines() {
        if let Some((head, _)) = line.split_once(':').filter(|(head, _)| !head.contains(['|', '"', '/', '#'])) {
            defined = names(head).next().filter(|name| !name.contains(char::is_lowercase));
        }
        defined.into_iter().for_each(|name| lexemes.lines.entry(name).or_default().push(line));
    }
    let all: Vec<_> = lexemes.lines.keys().copied().collect();
    all.into_iter().map(|name| lexemes.length(name).saturating_mul(16)).fold(text_bytes(lark), u64::saturating_add)
}

pub fn schema_bytes(schema: &Value) -> u64 {
    Walk { root: schema, visits: 0 }.cost(schema, false).bytes
}

/// Of Lark, a regex or a literal.
fn text_bytes(text: &str) -> u64 {
    let marks = text.bytes().map(|byte| match byte {
        b'(' | b'[' | b'\n' | b'{' | b'~' => 3072,
        b'?' | b'*' | b'+' => 2048,
        b' ' | b'/' | b'.' | b'<' => 384,
        _ => 64,
    });
    let classes = text.as_bytes().windows(2).filter(|pair| matches!(pair, [b'\\', b'p' | b'P' | b'w' | b'W']));
    // A lexer may be at any of a run of parts that can be empty, and each has all the later ones to follow it.
    let optional = text.bytes().filter(|byte| b"?*{(".contains(byte)).count() as u64;
    marks.sum::<u64>() + (16 << 10) * classes.count() as u64 + 12 * optional * optional
}

/// A lexeme has a copy of each one that it names.
#[derive(Default)]
struct Lexemes<'a> {
    lines: HashMap<&'a str, Vec<&'a str>>,
    lengths: HashMap<&'a str, u64>,
}

impl<'a> Lexemes<'a> {
    /// A lexeme's lines are taken out as it is entered, so that a cycle ends.
    fn length(&mut self, name: &'a str) -> u64 {
        let Some(lines) = self.lines.remove(name) else { return self.lengths.get(name).copied().unwrap_or(0) };
        let own = lines.iter().map(|line| line.len() as u64).sum();
        let length = lines.into_iter().flat_map(names).map(|used| self.length(used)).fold(own, u64::saturating_add);
        self.lengths.insert(name, length);
        length
    }
}

fn names(lark: &str) -> impl Iterator<Item = &str> {
    lark.split(|letter| !is_in_name(letter)).filter(|name| !name.is_empty())
}

/// A schema, once it has been spelled out as a list of alternatives.
#[derive(Clone, Copy)]
struct Cost {
    alternatives: u64,
    bytes: u64,
}

impl Cost {
    const TOO_MUCH: Self = Self { alternatives: 1, bytes: u64::MAX };

    fn or(self, other: Self) -> Self {
        let alternatives = self.alternatives.saturating_add(other.alternatives);
        Self { alternatives, bytes: self.bytes.saturating_add(other.bytes) }
    }

    /// Each alternative of one is merged with each of the other.
    fn and(self, other: Self) -> Self {
        let copies = |of: Self, by: Self| of.bytes.saturating_mul(by.alternatives.max(1));
        let alternatives = self.alternatives.saturating_mul(other.alternatives).max(1);
        Self { alternatives, bytes: copies(self, other).saturating_add(copies(other, self)) }
    }
}

struct Walk<'a> {
    root: &'a Value,
    visits: u32,
}

impl Walk<'_> {
    /// A reference is copied into its place if it is `merged` with another schema, and costs nothing otherwise.
    fn cost(&mut self, schema: &Value, merged: bool) -> Cost {
        self.visits += 1;
        let Some(keywords) = schema.as_object().filter(|_| self.visits <= VISITS) else {
            return if self.visits > VISITS { Cost::TOO_MUCH } else { Cost { alternatives: 1, bytes: NODE_BYTES } };
        };
        let constrains = |key: &&String| !NOTES.contains(&key.as_str()) && !DEFINITIONS.contains(&key.as_str());
        let merged = merged || keywords.keys().filter(constrains).count() > 1;
        let (mut cost, mut once_bytes) = (Cost { alternatives: 1, bytes: 0 }, NODE_BYTES);
        for (key, value) in keywords {
            if constrains(&key) {
                cost = cost.and(self.keyword(key, value, merged));
            } else if NOTES.contains(&key.as_str()) {
                once_bytes = once_bytes.saturating_add(16 * value.to_string().len() as u64);
            } else {
                once_bytes = once_bytes.saturating_add(self.named_bytes(value));
            }
        }
        Cost { bytes: cost.bytes.saturating_add(once_bytes), ..cost }
    }

    fn keyword(&mut self, key: &str, value: &Value, merged: bool) -> Cost {
        let none = Cost { alternatives: 0, bytes: 0 };
        let bytes = match (key, value) {
            ("$ref", Value::String(target)) if merged => {
                let target = target.strip_prefix('#').and_then(|pointer| self.root.pointer(pointer));
                return target.map_or(Cost::TOO_MUCH, |target| self.cost(target, true));
            }
            ("anyOf" | "oneOf", Value::Array(parts)) => {
                return parts.iter().map(|part| self.cost(part, merged)).fold(none, Cost::or);
            }
            ("allOf", Value::Array(parts)) => {
                let merged = merged || parts.len() > 1;
                return parts.iter().map(|part| self.cost(part, merged)).reduce(Cost::and).unwrap_or(none);
            }
            ("enum", Value::Array(values)) => {
                let cost = |value| Cost { alternatives: 1, bytes: value_bytes(value) };
                return values.iter().map(cost).fold(none, Cost::or);
            }
            ("properties" | "patternProperties", _) => self.named_bytes(value),
            ("items" | "prefixItems", Value::Array(items)) => {
                items.iter().map(|item| self.cost(item, false)).fold(none, Cost::or).bytes
            }
            ("items" | "additionalItems" | "additionalProperties", _) => self.cost(value, false).bytes,
            ("format", _) => 2 * NODE_BYTES,
            // A bound is spelled out digit by digit: in rules for a count of values, and in a regex for the others.
            ("minItems" | "maxItems" | "minProperties" | "maxProperties", Value::Number(bound)) => {
                2 * NODE_BYTES * digits(bound)
            }
            (_, Value::Number(bound)) => digits(bound) * (256 + 8 * digits(bound)),
            _ => value_bytes(value),
        };
        Cost { alternatives: 1, bytes }
    }

    fn named_bytes(&mut self, schemas: &Value) -> u64 {
        let named = schemas.as_object().into_iter().flatten();
        named
            .map(|(name, it)| self.cost(it, false).bytes.saturating_add(2 * text_bytes(name)))
            .fold(0, u64::saturating_add)
    }
}

fn value_bytes(value: &Value) -> u64 {
    match value {
        Value::String(text) => text_bytes(text) + 48 * text.len() as u64,
        Value::Array(items) => 2048 + items.iter().map(|item| 2048 + value_bytes(item)).sum::<u64>(),
        Value::Object(fields) => fields.iter().map(|(key, it)| NODE_BYTES + text_bytes(key) + value_bytes(it)).sum(),
        _ => 4096,
    }
}

/// Before and after the point, twice over at the most.
fn digits(number: &Number) -> u64 {
    let size = number.as_f64().filter(|number| number.is_normal()).map_or(0.0, |number| number.abs().log10().abs());
    size as u64 + number.to_string().len() as u64
}
