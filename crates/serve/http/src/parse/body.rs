//! A request's body, and the allowance of values that bounds the memory of reading it.
//!
//! Typed fields cost little more than their JSON. What costs more is an item of a list, or a node of a JSON tree, so
//! those are counted before they are built. serde's `flatten` and tagged enums build trees of their own, uncounted:
//! request types use neither, and a body is read once for each group of fields instead.

use std::cell::Cell;
use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use super::field::{Name, invalid};
use super::images::BodyImages;
use crate::images::NO_IMAGES;
use crate::{ApiError, Limits};

/// Of the body, or of a message.
const MEMBERS_MAX: usize = 512;
/// Text that the server adds to a request is copied a few times on its way into the prompt.
const TEXT_BYTES_FOR_A_VALUE: usize = 32;

pub type Members<'a> = BTreeMap<String, &'a RawValue>;

pub struct Body<'a> {
    json: &'a str,
    members: Members<'a>,
    /// The strings, lists and objects in its lists.
    pub items: usize,
    /// What is left of the allowance, as bytes of text.
    text_room: Cell<usize>,
    limits: &'a Limits,
    pub images: BodyImages<'a>,
}

impl<'a> Body<'a> {
    pub fn new(bytes: &'a [u8], limits: &'a Limits) -> Result<Self, ApiError> {
        let json = str::from_utf8(bytes).map_err(not_an_object)?.trim_start_matches('\u{feff}');
        let ValueCount { items, depth, outer_bytes, .. } = ValueCount::of(json);
        limits.check_portion("the request, apart from its lists,", outer_bytes)?;
        let values_left = limits.json_values().checked_sub(items).ok_or_else(|| too_many_values(limits))?;
        let text_room = Cell::new(values_left * TEXT_BYTES_FOR_A_VALUE);
        if depth > limits.caps.json_depth {
            let depth_max = limits.caps.json_depth;
            let message = format!("the body is nested over {depth_max} levels deep (--max-json-depth); flatten it");
            return Err(ApiError::bad_request(message));
        }
        Ok(Self { json, members: members(json)?, items, text_room, limits, images: BodyImages::refused(NO_IMAGES) })
    }

    /// A group of the body's fields.
    pub fn read<T: Deserialize<'a>>(&self) -> Result<T, ApiError> {
        serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(self.json)).map_err(|error| {
            let path = error.path().to_string();
            match path.split(['.', '[']).next().filter(|name| !name.is_empty()) {
                Some(name) if name == path => invalid(name, error.inner(), ""),
                Some(name) => invalid(name, error.inner(), format_args!(", at `{path}`")),
                None => ApiError::bad_request(format_args!("the body is not valid: {}", error.inner())),
            }
        })
    }

    /// A field's JSON, unless it is absent or null.
    pub fn raw(&self, name: Name) -> Option<&'a RawValue> {
        self.members.get(name).copied().filter(|json| json.get() != "null")
    }

    /// Refuses the first of these fields that asks for anything.
    pub fn refuse(&self, names: &[Name], complaint: &str) -> Result<(), ApiError> {
        match names.iter().find(|name| self.raw(name).is_some_and(is_set)) {
            Some(name) => Err(ApiError::field(name, complaint)),
            None => Ok(()),
        }
    }

    /// Takes values from the allowance, for something that is kept until the prompt is made.
    pub fn spend(&self, values: usize) -> Result<(), ApiError> {
        self.spend_on_text(values * TEXT_BYTES_FOR_A_VALUE)
    }

    pub fn spend_on_text(&self, bytes: usize) -> Result<(), ApiError> {
        self.text_room.set(self.text_room().checked_sub(bytes).ok_or_else(|| too_many_values(self.limits))?);
        Ok(())
    }

    pub fn text_room(&self) -> usize {
        self.text_room.get()
    }

    /// Free-form JSON as a tree, which must be dropped before the next one is built.
    pub fn tree<T: DeserializeOwned>(&self, name: Name, json: &str) -> Result<T, ApiError> {
        self.try_tree(json)?.map_err(|error| invalid(name, &error, ""))
    }

    /// Tells JSON that is too large, in the outer error, from JSON that is not valid.
    pub fn try_tree<T: DeserializeOwned>(&self, json: &str) -> Result<serde_json::Result<T>, ApiError> {
        let fits = ValueCount::of(json).nodes * TEXT_BYTES_FOR_A_VALUE <= self.text_room();
        fits.then(|| serde_json::from_str(json)).ok_or_else(|| too_many_values(self.limits))
    }

    /// A tree that lives on beside others.
    pub fn kept_tree<T: DeserializeOwned>(&self, name: Name, json: &str) -> Result<T, ApiError> {
        let tree = self.tree(name, json)?;
        self.spend(ValueCount::of(json).nodes).map(|()| tree)
    }

    /// A tree as JSON again, in the place of `replaced_bytes` of the body.
    pub fn keep(&self, tree: &impl Serialize, replaced_bytes: usize) -> Result<Box<RawValue>, ApiError> {
        let json = to_raw_value(tree).map_err(ApiError::internal)?;
        self.spend_on_text(json.get().len().saturating_sub(replaced_bytes)).map(|()| json)
    }
}

pub fn members(json: &str) -> Result<Members<'_>, ApiError> {
    if ValueCount::of(json).members > MEMBERS_MAX {
        return Err(ApiError::bad_request(format!("the body has an object of over {MEMBERS_MAX} fields; send fewer")));
    }
    serde_json::from_str(json).map_err(not_an_object)
}

/// Whether a value asks for anything: null, `false` and empty values do not.
pub fn is_set(value: &RawValue) -> bool {
    let json = value.get();
    let is_empty = json.starts_with(['[', '{']) && json[1..json.len() - 1].trim().is_empty();
    !is_empty && !matches!(json, "null" | "false" | "\"\"")
}

fn not_an_object(error: impl std::fmt::Display) -> ApiError {
    ApiError::bad_request(format_args!("the body is not a JSON object: {error}"))
}

fn too_many_values(limits: &Limits) -> ApiError {
    ApiError::bad_request(format_args!(
        "the body's messages, parts, tools and schemas have over {} values (--max-json-values); send fewer",
        limits.json_values()
    ))
}

#[derive(Debug, Default, PartialEq)]
struct ValueCount {
    /// The strings, lists and objects that are items of a list.
    items: usize,
    /// No fewer than all keys and values but the outermost.
    nodes: usize,
    /// Of the outermost object.
    members: usize,
    /// Of its keys and its strings.
    outer_bytes: usize,
    depth: usize,
}

impl ValueCount {
    fn of(json: &str) -> Self {
        let (mut census, mut depth, mut in_string, mut escaped) = (Self::default(), 0usize, false, false);
        // A bit for each open list or object, with the innermost lowest. A deeper body is refused for its depth.
        let mut lists = 0u128;
        for byte in json.bytes() {
            if in_string {
                census.outer_bytes += usize::from(depth <= 1);
                (in_string, escaped) = (escaped || byte != b'"', !escaped && byte == b'\\');
                continue;
            }
            census.items += usize::from(lists & 1 == 1 && b"\"[{".contains(&byte));
            census.nodes += usize::from(b",:[{".contains(&byte));
            match byte {
                b'"' => in_string = true,
                b'[' | b'{' => (lists, depth) = (lists << 1 | u128::from(byte == b'['), depth + 1),
                b']' | b'}' => (lists, depth) = (lists >> 1, depth.saturating_sub(1)),
                b':' if depth == 1 => census.members += 1,
                _ => {}
            }
            census.depth = census.depth.max(depth);
        }
        census
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marks_inside_strings_are_not_counted() {
        let census = ValueCount::of(r#"{"a[\"{:": ["\\", {"b": "c"}, 7], "[[[[": [[]]}"#);
        assert_eq!(census, ValueCount { items: 3, nodes: 11, members: 2, outer_bytes: 12, depth: 3 });
    }
}
