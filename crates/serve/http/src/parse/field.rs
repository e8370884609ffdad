//! The kinds of field that every dialect has.

use std::fmt::{self, Display};
use std::marker::PhantomData;
use std::ops::RangeInclusive;

use schemars::JsonSchema;
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use crate::ApiError;

/// How much of an item an error quotes.
const EXCERPT_BYTES: usize = 80;

/// What the request's dialect calls a field.
pub type Name = &'static str;

/// A value whose field has another name in each dialect.
pub struct Named<T> {
    pub name: Name,
    pub value: T,
}

/// Some clients write every number as a float, so `40.0` is an integer too.
#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(try_from = "f64")]
#[schemars(inline, !try_from)]
pub struct Integer(pub i64);

impl TryFrom<f64> for Integer {
    type Error = String;

    fn try_from(number: f64) -> Result<Self, String> {
        if number.fract() == 0.0 { Ok(Self(number as i64)) } else { Err(format!("{number} is no integer")) }
    }
}

/// A string, or else a list or an object.
#[derive(JsonSchema)]
#[schemars(inline, untagged)]
pub enum TextOr<T> {
    Text(String),
    Other(T),
}

impl TextOr<Vec<String>> {
    pub fn into_list(self) -> Vec<String> {
        match self {
            Self::Text(text) => vec![text],
            Self::Other(list) => list,
        }
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for TextOr<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(TextOrVisitor(PhantomData))
    }
}

struct TextOrVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for TextOrVisitor<T> {
    type Value = TextOr<T>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a string, a list or an object")
    }

    fn visit_str<E>(self, text: &str) -> Result<Self::Value, E> {
        Ok(TextOr::Text(text.to_owned()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Self::Value, A::Error> {
        T::deserialize(SeqAccessDeserializer::new(list)).map(TextOr::Other)
    }

    fn visit_map<A: MapAccess<'de>>(self, object: A) -> Result<Self::Value, A::Error> {
        T::deserialize(MapAccessDeserializer::new(object)).map(TextOr::Other)
    }
}

/// A `T` that is read when its turn comes, so that a list of them holds one at a time.
#[derive(JsonSchema)]
#[schemars(inline, transparent)]
pub struct Lazy<'a, T> {
    #[schemars(with = "T")]
    pub json: &'a RawValue,
    #[schemars(skip)]
    kind: PhantomData<T>,
}

impl<'a, T: Deserialize<'a>> Lazy<'a, T> {
    /// `name` is the body's field that holds it.
    pub fn read(&self, name: Name) -> Result<T, ApiError> {
        let json = self.json.get();
        let excerpt = &json[..json.floor_char_boundary(EXCERPT_BYTES)];
        serde_json::from_str(json).map_err(|error| invalid(name, &error, format_args!(", in {excerpt}")))
    }
}

impl<'de: 'a, 'a, T> Deserialize<'de> for Lazy<'a, T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = <&RawValue>::deserialize(deserializer)?;
        // The allowance does not count other values, so a list of them must end at its first.
        if json.get().starts_with(['"', '[', '{']) {
            Ok(Self { json, kind: PhantomData })
        } else {
            Err(de::Error::custom(format_args!("{:.EXCERPT_BYTES$} is no string, list or object", json.get())))
        }
    }
}

pub fn invalid(name: &str, error: &serde_json::Error, place: impl Display) -> ApiError {
    let reason = error.to_string();
    // The position may be within the field, which only misleads.
    let reason = reason.rsplit_once(" at line ").map_or(&*reason, |(reason, _)| reason);
    ApiError::field(name, format_args!("is not valid: {reason}{place}"))
}

pub fn within<T>(name: Name, value: Option<T>, range: RangeInclusive<T>) -> Result<Option<T>, ApiError>
where
    T: PartialOrd + Display,
{
    match value {
        Some(value) if !range.contains(&value) => {
            let (low, high) = range.into_inner();
            Err(ApiError::field(name, format_args!("must be from {low} to {high}, not {value}")))
        }
        value => Ok(value),
    }
}

pub fn count(name: Name, value: Option<Integer>, low: u32, high: usize) -> Result<Option<u32>, ApiError> {
    let range = i64::from(low)..=high.min(u32::MAX as usize) as i64;
    Ok(within(name, value.map(|integer| integer.0), range)?.map(|count| count as u32))
}
