//! Typed, range-checked reading of a config, which keeps track of the keys that it reads.
//!
//! As in Python, a null switch is off. Any other null counts as a missing key, unless a method says otherwise.

use std::cell::RefCell;
use std::rc::Rc;

use serde_json::Value;

use crate::Error;
use crate::keys::{KeyReading, ReadKeys};

/// Ceilings far above any real model, and low enough that no weight's size overflows.
pub(crate) mod most {
    pub const HIDDEN: usize = 1 << 17;
    pub const WIDTH: usize = 1 << 20;
    pub const VOCAB: usize = 1 << 22;
    pub const LAYERS: usize = 1 << 10;
    pub const HEADS: usize = 1 << 10;
    pub const HEAD_DIM: usize = 1 << 10;
    pub const EXPERTS: usize = 1 << 12;
    pub const PICKS: usize = 64;
    pub const TAPS: usize = 16;
    pub const POSITIONS: usize = 1 << 40;
}

/// One JSON object of a config.
#[derive(Clone)]
pub(crate) struct ModelConfig<'a> {
    value: &'a Value,
    /// The keys that lead to it, each followed by a dot.
    path: String,
    /// Shared by all of the config's objects.
    read_keys: Rc<RefCell<ReadKeys>>,
}

impl<'a> ModelConfig<'a> {
    pub fn new(value: &'a Value) -> Self {
        Self { value, path: String::new(), read_keys: Rc::default() }
    }

    /// For a reader that does not keep track of its keys.
    pub fn json(&self) -> &'a Value {
        self.value
    }

    pub fn into_read_keys(self) -> ReadKeys {
        self.read_keys.take()
    }

    /// Whether the key has a value. Asking does not count as reading it.
    pub fn has(&self, key: &str) -> bool {
        self.value.get(key).is_some_and(|value| !is_blank(value))
    }

    /// Whether the key is there at all, if only as null.
    pub fn sets(&self, key: &str) -> bool {
        self.value.get(key).is_some()
    }

    pub fn is_empty(&self) -> bool {
        is_blank(self.value)
    }

    /// The first of a key's two names if that has a value, or else the second.
    pub fn spelling<'k>(&self, [first, second]: [&'k str; 2]) -> &'k str {
        if self.has(first) { first } else { second }
    }

    pub fn keys(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.value.as_object().into_iter().flat_map(|object| object.keys().map(String::as_str))
    }

    /// Counts keys as read that are known to change no answer.
    pub fn accept<'k>(&self, keys: impl IntoIterator<Item = &'k str>) {
        for key in keys {
            self.record(key, KeyReading::Whole);
        }
    }

    /// Fails if a key of this object, or of one inside it, has a value that nothing has read.
    pub fn refuse_unread(&self) -> Result<(), Error> {
        let unread = self.read_keys.borrow().unread(&self.path, self.value);
        let Some((path, value)) = unread.into_iter().find(|(_, value)| !is_blank(value)) else { return Ok(()) };
        Err(Error::Unsupported {
            key: path.escape_debug().to_string(),
            found: quote(value),
            cure:
                "skipping it could change the answers, so use another checkpoint, or remove the key if you know that \
                   it changes nothing"
                    .into(),
        })
    }

    pub fn object(&self, key: &str) -> Result<Option<Self>, Error> {
        let value = self.read(key, "an object", |value| value.is_object().then_some(value))?;
        self.record(key, KeyReading::KeyByKey);
        Ok(value.map(|value| self.inner(key, value)))
    }

    /// An object that is empty where the key is missing.
    pub fn section(&self, key: &str) -> Result<Self, Error> {
        Ok(self.object(key)?.unwrap_or_else(|| self.inner(key, &Value::Null)))
    }

    /// The objects inside one, by their keys.
    pub fn objects(&self, key: &str) -> Result<Vec<(&'a str, Self)>, Error> {
        let outer = self.section(key)?;
        outer.keys().map(|key| Ok((key, outer.section(key)?))).collect()
    }

    /// A string, or those in a list, or in a list of lists.
    pub fn names(&self, key: &str) -> Vec<&'a str> {
        let items = |value: &'a Value| value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        self.get(key).into_iter().flat_map(items).flat_map(items).filter_map(Value::as_str).collect()
    }

    /// `default` where the key is missing, but `None` where it is null.
    pub fn nullable_size(&self, key: &str, default: Option<usize>, most: usize) -> Result<Option<usize>, Error> {
        if self.sets(key) { self.optional_size(key, most) } else { Ok(default) }
    }

    pub fn window(&self, default: Option<usize>) -> Result<Option<usize>, Error> {
        self.nullable_size("sliding_window", default, most::POSITIONS)
    }

    pub fn index(&self, key: &str, default: usize) -> Result<usize, Error> {
        Ok(self.read(key, "a whole number", as_index)?.unwrap_or(default))
    }

    pub fn indices(&self, key: &str) -> Result<Option<Vec<usize>>, Error> {
        self.read(key, "a list of whole numbers", |value| value.as_array()?.iter().map(as_index).collect())
    }

    pub fn positives(&self, key: &str, count: usize) -> Result<Vec<f64>, Error> {
        let expected = format!("a list of {count} numbers above 0");
        let list =
            |value: &Value| value.as_array().filter(|list| list.len() == count)?.iter().map(as_positive).collect();
        self.read(key, &expected, list)?.ok_or_else(|| self.invalid(key, &expected))
    }

    /// For each layer, whether it is of the second of two kinds.
    pub fn layer_kinds(&self, key: &str, layers: usize, kinds: [&str; 2]) -> Result<Option<Vec<bool>>, Error> {
        let list = |value: &'a Value| value.as_array().filter(|list| list.len() == layers);
        let Some(list) = self.read(key, &format!("a list of {layers} names, one for each layer"), list)? else {
            return Ok(None);
        };
        let kind = |(layer, name): (usize, &Value)| match kinds.iter().position(|&kind| layer_type(name) == Some(kind))
        {
            Some(position) => Ok(position == 1),
            None => Err(Error::Unsupported {
                key: format!("{}{key}[{layer}]", self.path),
                found: quote(name),
                cure: format!("this family's layers are {} or {}", kinds[0], kinds[1]),
            }),
        };
        list.iter().enumerate().map(kind).collect::<Result<_, _>>().map(Some)
    }

    pub fn optional_size(&self, key: &str, most: usize) -> Result<Option<usize>, Error> {
        self.read(key, &format!("a whole number from 1 to {most}"), |value| {
            let number = value.as_f64().filter(|number| number.fract() == 0.0 && (1.0..=most as f64).contains(number));
            number.map(|number| number as usize)
        })
    }

    pub fn size(&self, key: &str, default: usize, most: usize) -> Result<usize, Error> {
        Ok(self.optional_size(key, most)?.unwrap_or(default))
    }

    pub fn optional_positive(&self, key: &str) -> Result<Option<f64>, Error> {
        self.read(key, "a number above 0", as_positive)
    }

    pub fn positive(&self, key: &str, default: f64) -> Result<f64, Error> {
        Ok(self.optional_positive(key)?.unwrap_or(default))
    }

    pub fn required_positive(&self, key: &str) -> Result<f64, Error> {
        self.optional_positive(key)?.ok_or_else(|| self.invalid(key, "a number above 0"))
    }

    pub fn number(&self, key: &str, default: f64) -> Result<f64, Error> {
        Ok(self.read(key, "a number", Value::as_f64)?.unwrap_or(default))
    }

    pub fn flag(&self, key: &str, default: bool) -> Result<bool, Error> {
        Ok(self.read(key, "true or false", Value::as_bool)?.unwrap_or(default && !self.sets(key)))
    }

    pub fn text(&self, key: &str) -> Result<Option<&'a str>, Error> {
        self.read(key, "a string", Value::as_str)
    }

    /// Fails where the key has a value.
    pub fn refuse(&self, key: &str, cure: &str) -> Result<(), Error> {
        self.accept([key]);
        if self.has(key) { Err(self.unsupported(key, cure)) } else { Ok(()) }
    }

    /// Fails where a switch is set, and not to `value`.
    pub fn require(&self, key: &str, value: bool, cure: &str) -> Result<(), Error> {
        if self.flag(key, value)? == value { Ok(()) } else { Err(self.unsupported(key, cure)) }
    }

    /// Fails where a name is set, and not to `value`.
    pub fn require_text(&self, key: &str, value: &str, cure: &str) -> Result<(), Error> {
        if self.text(key)?.is_none_or(|text| text == value) { Ok(()) } else { Err(self.unsupported(key, cure)) }
    }

    pub fn invalid(&self, key: &str, expected: &str) -> Error {
        Error::Invalid { key: format!("{}{key}", self.path), found: self.quote(key), expected: expected.into() }
    }

    pub fn unsupported(&self, key: &str, cure: &str) -> Error {
        Error::Unsupported { key: format!("{}{key}", self.path), found: self.quote(key), cure: cure.into() }
    }

    fn inner(&self, key: &str, value: &'a Value) -> Self {
        Self { value, path: format!("{}{key}.", self.path), read_keys: self.read_keys.clone() }
    }

    fn record(&self, key: &str, reading: KeyReading) {
        self.read_keys.borrow_mut().record(format!("{}{key}", self.path), reading);
    }

    fn get(&self, key: &str) -> Option<&'a Value> {
        self.record(key, KeyReading::Whole);
        self.value.get(key).filter(|value| !value.is_null())
    }

    fn read<T>(&self, key: &str, expected: &str, parse: impl Fn(&'a Value) -> Option<T>) -> Result<Option<T>, Error> {
        self.get(key).map(|value| parse(value).ok_or_else(|| self.invalid(key, expected))).transpose()
    }

    fn quote(&self, key: &str) -> String {
        self.value.get(key).map_or("missing".into(), quote)
    }
}

fn is_blank(value: &Value) -> bool {
    value.is_null() || value.as_object().is_some_and(|object| object.is_empty())
}

/// Older configs have other names for two kinds of layer.
fn layer_type(name: &Value) -> Option<&str> {
    Some(match name.as_str()? {
        "attention" => "full_attention",
        "mamba" => "linear_attention",
        name => name,
    })
}

fn as_index(value: &Value) -> Option<usize> {
    value.as_f64().filter(|&number| number >= 0.0 && number.fract() == 0.0).map(|number| number as usize)
}

fn as_positive(value: &Value) -> Option<f64> {
    value.as_f64().filter(|number| (1e-30..1e30).contains(number))
}

/// A value as JSON, which escapes control characters, and cut to fit a message.
fn quote(value: &Value) -> String {
    const LONGEST: usize = 60;
    let text = value.to_string();
    match text.char_indices().nth(LONGEST) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text,
    }
}
