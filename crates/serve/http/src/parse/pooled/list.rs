//! A field's inputs. They stay in the body until their turns come.

use std::ops::Range;

use serde_json::value::RawValue;

use super::fields::DocumentParam;
use crate::budget::POOLED_INPUTS;
use crate::parse::field::{Lazy, Name, TextOr, invalid};
use crate::{ApiError, Limits};

pub struct InputList {
    pub name: Name,
    /// Where each input's JSON is in the body. There is at least one.
    spans: Vec<Range<usize>>,
    is_list: bool,
    /// The model's, to put before each text.
    pub prompt: String,
    /// A text's further tokens are dropped.
    pub tokens_max: usize,
}

impl InputList {
    /// `json` is a part of `body`.
    pub fn new(name: Name, json: Option<&RawValue>, body: &[u8], limits: &Limits) -> Result<Self, ApiError> {
        let json = json.ok_or_else(|| ApiError::field(name, "is required"))?.get();
        let span = |part: &str| {
            let start = part.as_ptr().addr() - body.as_ptr().addr();
            start..start + part.len()
        };
        // A list of numbers is one input.
        let is_list = json.strip_prefix('[').is_some_and(|rest| rest.trim_start().starts_with(['"', '[', '{', ']']));
        let spans = if is_list {
            let items: Vec<Lazy<()>> = serde_json::from_str(json).map_err(|error| invalid(name, &error, ""))?;
            Vec::from_iter(items.iter().map(|item| span(item.json.get())))
        } else {
            Vec::from([span(json)])
        };
        let list = Self { name, spans, is_list, prompt: String::new(), tokens_max: usize::MAX };
        match list.len() {
            0 => return Err(ApiError::field(name, "is an empty list; send at least one text")),
            1..=POOLED_INPUTS => {}
            count => {
                let complaint =
                    format!("has {count} items, and a request may have {POOLED_INPUTS}; send them in parts");
                return Err(ApiError::field(name, complaint));
            }
        }
        if let Some(index) = list.spans.iter().position(|span| span.len() > limits.portion_bytes()) {
            limits.check_portion(format_args!("`{}`", list.label(index)), list.spans[index].len())?;
        }
        Ok(list)
    }

    pub fn len(&self) -> usize {
        self.spans.len()
    }

    /// No less than its texts have.
    pub fn json_bytes(&self) -> usize {
        self.spans.iter().map(Range::len).sum()
    }

    /// What an error calls an input.
    pub fn label(&self, index: usize) -> String {
        if self.is_list { format!("{}[{index}]", self.name) } else { self.name.to_owned() }
    }

    pub fn ids(&self, index: usize, body: &[u8]) -> Option<Result<Vec<u32>, ApiError>> {
        let json = &body[self.spans[index].clone()];
        let read = || serde_json::from_slice(json).map_err(|error| invalid(&self.label(index), &error, ""));
        json.starts_with(b"[").then(read)
    }

    pub fn text(&self, index: usize, body: &[u8]) -> Result<String, ApiError> {
        let json = &body[self.spans[index].clone()];
        if json.starts_with(b"[") {
            return Err(ApiError::field(&self.label(index), "must be a text"));
        }
        let read = serde_json::from_slice(json).map_err(|error| invalid(&self.label(index), &error, ""));
        let (TextOr::Text(text) | TextOr::Other(DocumentParam { text })) = read?;
        Ok(text)
    }
}
