//! `uniqueItems`, which no grammar can express. This reads the JSON as it is written, and rules out the tokens that
//! would repeat an item.

use std::collections::HashSet;
use std::sync::Arc;

use serde_json::Value;

use super::schema::{for_each_object, listed_values, referred};

/// A range of integers up to this size counts as a list of them.
const RANGE_MAX: i64 = 1000;

#[derive(Clone)]
pub struct UniqueItems {
    schema: Arc<Value>,
    /// The open lists and objects, outermost first.
    frames: Vec<Frame>,
    in_string: bool,
    is_escaped: bool,
}

#[derive(Clone)]
enum Frame {
    /// `key` is the member's, with its quotes.
    Object {
        key: Vec<u8>,
        in_value: bool,
    },
    List {
        index: usize,
        set: Option<Set>,
    },
}

/// A list that must not repeat. Items are compared as they are spelled, less the blanks between their parts.
#[derive(Clone, Default)]
struct Set {
    seen: Arc<HashSet<Vec<u8>>>,
    /// All that an item may be, if that is known. Without it, only a whole item can be found to repeat, and by then
    /// the schema may allow nothing else.
    possible: Option<Arc<[Vec<u8>]>>,
    item: Vec<u8>,
}

impl UniqueItems {
    pub fn new(schema: Value) -> Self {
        Self { schema: schema.into(), frames: Vec::new(), in_string: false, is_escaped: false }
    }

    /// `None` if no list in the schema must be unique.
    pub fn of(mut schema: Value) -> Option<Self> {
        let mut has_set = false;
        for_each_object(&mut schema, &mut |object| has_set |= object.get("uniqueItems") == Some(&true.into()));
        has_set.then(|| Self::new(schema))
    }

    pub fn is_closed(&self) -> bool {
        self.frames.is_empty()
    }

    pub fn is_in_set(&self) -> bool {
        self.sets().next().is_some()
    }

    /// Whether these bytes would repeat an item, or leave no way not to.
    pub fn rules_out(&self, bytes: &[u8]) -> bool {
        let may_end_item = bytes.iter().any(|byte| b",]}\" \n\t".contains(byte));
        let is_listed = self.sets().any(|set| set.possible.is_some());
        // Inside a string, most tokens have a space and end nothing.
        let stays_in_string = self.in_string && !bytes.contains(&b'"');
        (is_listed || (may_end_item && !stays_in_string)) && !self.clone().read(bytes)
    }

    /// Returns whether every set is still sound, and stops where one is not.
    pub fn read(&mut self, bytes: &[u8]) -> bool {
        bytes.iter().all(|&byte| self.push(byte))
    }

    fn push(&mut self, byte: u8) -> bool {
        let (is_text, is_escaped) = (self.in_string, self.is_escaped);
        self.is_escaped = is_text && !is_escaped && byte == b'\\';
        self.in_string ^= byte == b'"' && !is_escaped;
        if !is_text && byte.is_ascii_whitespace() {
            // It ends a number.
            return self.innermost_set().is_none_or(|set| set.item.is_empty() || set.is_new());
        }
        let mut is_sound = true;
        match (is_text, byte) {
            (false, b']' | b'}') => {
                is_sound = self.innermost_set().is_none_or(|set| set.item.is_empty() || set.is_new());
                self.frames.pop();
            }
            (false, b',') => match self.frames.last_mut() {
                Some(Frame::Object { key, in_value }) => (*key, *in_value) = (Vec::new(), false),
                Some(Frame::List { index, .. }) => *index += 1,
                None => {}
            },
            _ => {
                if let Some(Frame::Object { key, in_value: in_value @ false }) = self.frames.last_mut() {
                    if !is_text && byte == b':' { *in_value = true } else { key.push(byte) }
                }
            }
        }
        let ends_value = if is_text { !self.in_string } else { matches!(byte, b']' | b'}') };
        let depth = self.frames.len();
        for (level, frame) in (1..).zip(&mut self.frames) {
            let Frame::List { set: Some(set), .. } = frame else { continue };
            if level == depth && !is_text && byte == b',' {
                is_sound &= set.is_new();
                Arc::make_mut(&mut set.seen).insert(std::mem::take(&mut set.item));
            } else {
                set.item.push(byte);
                is_sound &= !(level == depth && ends_value) || set.is_new();
            }
            is_sound &= set.can_go_on();
        }
        match (is_text, byte) {
            (false, b'{') => self.frames.push(Frame::Object { key: Vec::new(), in_value: false }),
            (false, b'[') => self.frames.push(Frame::List { index: 0, set: self.set_here() }),
            _ => {}
        }
        is_sound
    }

    /// The set that a list is which starts here. Where the schema has alternatives, it is one if any of them says so.
    fn set_here(&self) -> Option<Set> {
        let root = &*self.schema;
        let mut schemas = alternatives([root], root);
        for frame in &self.frames {
            schemas = alternatives(schemas.into_iter().flat_map(|schema| frame.inside(schema)), root);
        }
        schemas.iter().find(|schema| schema["uniqueItems"] == true)?;
        let lists = schemas.iter().filter(|schema| schema["type"] == "array" || schema.get("items").is_some());
        let items = lists.map(|list| list.get("prefixItems").map_or(&list["items"], |_| &Value::Null));
        let leaves = alternatives(items, root).into_iter().filter(|schema| branches(schema, root).next().is_none());
        let possible: Option<Vec<_>> = leaves.map(possible_values).collect();
        Some(Set { possible: possible.filter(|all| !all.is_empty()).map(|all| all.concat().into()), ..Set::default() })
    }

    fn sets(&self) -> impl Iterator<Item = &Set> {
        self.frames.iter().filter_map(Frame::set)
    }

    fn innermost_set(&self) -> Option<&Set> {
        self.frames.last()?.set()
    }
}

impl Frame {
    fn set(&self) -> Option<&Set> {
        if let Self::List { set, .. } = self { set.as_ref() } else { None }
    }

    /// The schemas of the value that is being written in it.
    fn inside<'a>(&self, schema: &'a Value) -> Vec<&'a Value> {
        match self {
            Self::List { index, .. } => vec![schema["prefixItems"].get(index).unwrap_or(&schema["items"])],
            Self::Object { key, .. } => {
                let named = serde_json::from_slice::<String>(key).ok().and_then(|key| schema["properties"].get(key));
                let patterned = schema["patternProperties"].as_object().into_iter().flat_map(|all| all.values());
                named.map_or_else(|| patterned.chain([&schema["additionalProperties"]]).collect(), |named| vec![named])
            }
        }
    }
}

impl Set {
    fn is_new(&self) -> bool {
        !self.seen.contains(&self.item)
    }

    /// An item that starts like no possible value is an escaped spelling of one, which would hide a repeat.
    fn can_go_on(&self) -> bool {
        let is_left = |value: &Vec<u8>| value.starts_with(&self.item) && !self.seen.contains(value);
        self.possible.as_ref().is_none_or(|possible| possible.iter().any(is_left))
    }
}

/// These schemas, and all that they refer to or combine.
fn alternatives<'a>(schemas: impl IntoIterator<Item = &'a Value>, root: &'a Value) -> Vec<&'a Value> {
    let (mut found, mut seen) = (Vec::new(), HashSet::new());
    let mut left = Vec::from_iter(schemas);
    while let Some(schema) = left.pop() {
        if seen.insert(std::ptr::from_ref(schema)) {
            found.push(schema);
            left.extend(branches(schema, root));
        }
    }
    found
}

fn branches<'a>(schema: &'a Value, root: &'a Value) -> impl Iterator<Item = &'a Value> {
    let combined = ["anyOf", "oneOf", "allOf"].into_iter().filter_map(|keyword| schema[keyword].as_array()).flatten();
    combined.chain(referred(schema, root))
}

fn possible_values(schema: &Value) -> Option<Vec<Vec<u8>>> {
    let bound = |inclusive: &str, exclusive: &str, step: i64| {
        schema[inclusive].as_i64().or_else(|| schema[exclusive].as_i64()?.checked_add(step))
    };
    let values = match (listed_values(schema), schema["type"].as_str()) {
        (Some(listed), _) => listed.to_vec(),
        (None, Some("boolean")) => vec![true.into(), false.into()],
        (None, Some("null")) => vec![Value::Null],
        (None, Some("integer")) if schema.get("multipleOf").is_none() => {
            let (least, most) = (bound("minimum", "exclusiveMinimum", 1)?, bound("maximum", "exclusiveMaximum", -1)?);
            (most.saturating_sub(least) < RANGE_MAX).then(|| (least..=most).map(Value::from).collect())?
        }
        _ => return None,
    };
    Some(values.iter().map(|value| value.to_string().into_bytes()).collect())
}
