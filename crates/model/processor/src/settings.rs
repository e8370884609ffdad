//! Checked access to the keys of a JSON object.

use std::ops::RangeInclusive;

use serde_json::Value;

use crate::Error;

#[derive(Clone, Copy)]
pub(crate) struct Settings<'a> {
    pub json: &'a Value,
    /// What an error puts before a key.
    pub owner: &'a str,
}

impl Settings<'_> {
    /// Dots in `key` lead into objects.
    pub fn get(&self, key: &str) -> &Value {
        key.split('.').fold(self.json, |json, key| &json[key])
    }

    pub fn invalid(&self, key: &str, expected: impl Into<String>) -> Error {
        let found = self.get(key).to_string().chars().take(60).collect();
        Error::Invalid { key: format!("{}{key}", self.owner), found, expected: expected.into() }
    }

    pub fn number(&self, key: &str, range: RangeInclusive<u32>) -> Result<Option<u32>, Error> {
        if self.get(key).is_null() {
            return Ok(None);
        }
        let (least, most) = (*range.start(), *range.end());
        match self.get(key).as_f64() {
            Some(number) if number.fract() == 0.0 && (least.into()..=most.into()).contains(&number) => {
                Ok(Some(number as u32))
            }
            _ => Err(self.invalid(key, format!("a whole number from {least} to {most}"))),
        }
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>, Error> {
        match self.get(key) {
            Value::Null => Ok(None),
            Value::Bool(flag) => Ok(Some(*flag)),
            _ => Err(self.invalid(key, "true or false")),
        }
    }

    /// For a key of which only one value is implemented.
    pub fn require(&self, key: &str, only: impl Into<Value>) -> Result<(), Error> {
        let (found, only) = (self.get(key), only.into());
        let same = *found == only || found.as_f64().is_some_and(|number| only.as_f64() == Some(number));
        if found.is_null() || same { Ok(()) } else { Err(self.invalid(key, only.to_string())) }
    }

    /// One number, or one for each channel.
    pub fn channels(&self, key: &str) -> Result<Option<[f64; 3]>, Error> {
        let each: Option<[f64; 3]> = match self.get(key) {
            Value::Null => return Ok(None),
            Value::Number(all) => all.as_f64().map(|all| [all; 3]),
            each => serde_json::from_value(each.clone()).ok(),
        };
        let finite = each.filter(|each| each.iter().all(|&number| (number as f32).is_finite()));
        finite.map(Some).ok_or_else(|| self.invalid(key, "three finite numbers"))
    }
}
