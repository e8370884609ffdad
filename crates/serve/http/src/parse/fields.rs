//! A request's fields, each parsed only when it is asked for, and straight into its type.

use std::collections::HashMap;
use std::fmt::Display;
use std::ops::RangeInclusive;

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::{ApiError, Limits};

pub struct Fields<'a> {
    raw: HashMap<String, &'a RawValue>,
    values_max: usize,
}

impl<'a> Fields<'a> {
    /// Values cost far more in memory than in JSON, so they are counted before anything is built.
    pub fn parse(body: &'a [u8], limits: &Limits) -> Result<Self, ApiError> {
        let (values_max, depth_max) = (limits.json_values(), limits.caps.json_depth);
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        if count_marks(body, b"\"[{") > values_max {
            let message =
                format!("the body has over {values_max} strings, lists and objects (--max-json-values); send fewer");
            return Err(ApiError::bad_request(message));
        }
        if depth(body) > depth_max {
            let message = format!("the body is nested over {depth_max} levels deep (--max-json-depth); flatten it");
            return Err(ApiError::bad_request(message));
        }
        let raw = serde_json::from_slice(body)
            .map_err(|error| ApiError::bad_request(format_args!("the body is not a JSON object: {error}")))?;
        Ok(Self { raw, values_max })
    }

    /// With these fields in the place of any that have their names.
    pub fn with(mut self, fields: impl Iterator<Item = (&'static str, &'a RawValue)>) -> Self {
        self.raw.extend(fields.map(|(name, json)| (name.to_owned(), json)));
        self
    }

    pub fn values_max(&self) -> usize {
        self.values_max
    }

    /// No fewer than the values in JSON that came inside a string, where they were not counted.
    pub fn values_in(json: &str) -> usize {
        count_marks(json.as_bytes(), b",[{")
    }

    /// The field's JSON, unless it is absent or null. A number such as `40.0` loses its fraction, and so is an integer too.
    pub fn raw(&self, name: &str) -> Option<&'a str> {
        self.raw
            .get(name)
            .map(|raw| raw.get())
            .filter(|&json| json != "null")
            .map(|json| json.strip_suffix(".0").unwrap_or(json))
    }

    /// Whether the field asks for anything: `false` and empty values do not.
    pub fn is_set(&self, name: &str) -> bool {
        self.raw(name).is_some_and(|json| {
            let empty = json.starts_with(['[', '{']) && json[1..json.len() - 1].trim().is_empty();
            !(empty || json == "false" || json == "\"\"")
        })
    }

    pub fn get<T: Deserialize<'a>>(&self, name: &'static str) -> Result<Option<T>, ApiError> {
        let parsed = self.raw(name).map(serde_json::from_str).transpose();
        parsed.map_err(|error| {
            let reason = error.to_string();
            // The position would be within the field, which only misleads.
            let reason = reason.rsplit_once(" at line ").map_or(&*reason, |(reason, _)| reason);
            ApiError::field(name, format_args!("is not valid: {reason}"))
        })
    }

    /// A field of free form, where even a number takes a whole node.
    pub fn tree<T: Deserialize<'a>>(&self, name: &'static str) -> Result<Option<T>, ApiError> {
        if self.raw(name).is_some_and(|json| count_marks(json.as_bytes(), b",") > self.values_max) {
            return Err(ApiError::field(name, format_args!("has over {} values; send fewer", self.values_max)));
        }
        self.get(name)
    }

    pub fn flag(&self, name: &'static str, default: bool) -> Result<bool, ApiError> {
        Ok(self.get(name)?.unwrap_or(default))
    }

    pub fn within<T>(&self, name: &'static str, range: RangeInclusive<T>) -> Result<Option<T>, ApiError>
    where
        T: Deserialize<'a> + PartialOrd + Display,
    {
        match self.get(name)? {
            Some(value) if !range.contains(&value) => {
                let (low, high) = range.into_inner();
                Err(ApiError::field(name, format_args!("must be from {low} to {high}, not {value}")))
            }
            value => Ok(value),
        }
    }

    pub fn count(&self, name: &'static str, low: u32, high: usize) -> Result<Option<u32>, ApiError> {
        let high = high.min(u32::MAX as usize) as i64;
        Ok(self.within(name, i64::from(low)..=high)?.map(|count| count as u32))
    }

    /// A string or a list of strings.
    pub fn strings(&self, name: &'static str) -> Result<Vec<String>, ApiError> {
        if self.raw(name).is_some_and(|json| json.starts_with('"')) {
            return Ok(self.get(name)?.into_iter().collect());
        }
        Ok(self.get(name)?.unwrap_or_default())
    }
}

fn count_marks(json: &[u8], marks: &[u8]) -> usize {
    outside_strings(json).filter(|byte| marks.contains(byte)).count()
}

fn depth(json: &[u8]) -> usize {
    let depths = outside_strings(json).scan(0usize, |depth, byte| {
        *depth = (*depth + usize::from(b"[{".contains(byte))).saturating_sub(usize::from(b"]}".contains(byte)));
        Some(*depth)
    });
    depths.max().unwrap_or(0)
}

/// A string's opening quote is outside it.
fn outside_strings(json: &[u8]) -> impl Iterator<Item = &u8> {
    let (mut in_string, mut escaped) = (false, false);
    json.iter().filter(move |&&byte| {
        let is_outside = !in_string;
        in_string ^= byte == b'"' && !escaped;
        escaped = in_string && byte == b'\\' && !escaped;
        is_outside
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marks_inside_strings_are_not_counted() {
        assert_eq!(count_marks(br#"{"a[\"{": ["\\", {}]}"#, b"\"[{"), 5);
        assert_eq!(depth(br#"{"[[[[": [[], {}], "a": []}"#), 3);
    }
}
