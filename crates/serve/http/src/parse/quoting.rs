//! The texts of a conversation that come from outside, in which a control token is only text.
//!
//! System messages and the assistant's turns are the client's own, and keep their control tokens. But those of an image
//! are text in every message, since there is no image behind them.

use serde_json::Value;
use serde_json::value::RawValue;

use super::body::Body;
use super::field::Name;
use super::request::{ChatMessage, Role};
use super::tools::Function;
use crate::ApiError;
use crate::text::{ControlTokens, MARK_BYTES};

/// Marks texts, and pays for the marks from the body's allowance.
pub struct Quoter<'a> {
    pub control: &'a ControlTokens,
    pub body: &'a Body<'a>,
    pub image_tokens: Vec<String>,
}

impl Quoter<'_> {
    pub fn message(&self, name: Name, message: &mut ChatMessage) -> Result<(), ApiError> {
        if matches!(message.role, Role::System | Role::Assistant) {
            return self.image_tokens.iter().try_for_each(|token| self.image_token(token, message));
        }
        // The ends come first, since a mark would hide what they spell.
        let unmarked_bytes = message.content.len();
        self.control.mark_ends(&mut message.content);
        self.body.spend_on_text(message.content.len() - unmarked_bytes)?;
        let role = if let Role::Other(role) = &mut message.role { Some(role) } else { None };
        let texts = [Some(&mut message.content), message.reasoning.as_mut(), message.call_id.as_mut(), role];
        texts.into_iter().flatten().try_for_each(|text| self.text(text))?;
        message.others.iter_mut().try_for_each(|others| self.json(name, others))
    }

    fn image_token(&self, token: &str, message: &mut ChatMessage) -> Result<(), ApiError> {
        let mark = |text: &mut String| {
            self.body.spend_on_text(MARK_BYTES * text.matches(token).count())?;
            ControlTokens::mark_token(text, token);
            Ok::<_, ApiError>(())
        };
        message.reasoning.iter_mut().chain([&mut message.content]).try_for_each(mark)?;
        for call in message.calls.iter_mut().filter(|call| call.arguments.get().contains(token)) {
            let mut json = call.arguments.get().to_owned();
            mark(&mut json)?;
            call.arguments = RawValue::from_string(json).map_err(ApiError::bad_request)?;
        }
        Ok(())
    }

    /// A tool's description is often a third party's, such as an MCP server's.
    pub fn function(&self, function: &mut Function) -> Result<(), ApiError> {
        function.description.iter_mut().chain([&mut function.name]).try_for_each(|text| self.text(text))?;
        function.parameters.iter_mut().try_for_each(|parameters| self.json("tools", parameters))
    }

    pub fn tree(&self, tree: &mut Value) -> Result<(), ApiError> {
        match tree {
            Value::String(text) => self.text(text)?,
            Value::Array(items) => items.iter_mut().try_for_each(|item| self.tree(item))?,
            Value::Object(members) => {
                if members.keys().any(|key| self.control.places(key).next().is_some()) {
                    for (mut key, member) in std::mem::take(members) {
                        self.text(&mut key)?;
                        members.insert(key, member);
                    }
                }
                members.values_mut().try_for_each(|member| self.tree(member))?;
            }
            _ => {}
        }
        Ok(())
    }

    fn text(&self, text: &mut String) -> Result<(), ApiError> {
        self.body.spend_on_text(MARK_BYTES * self.control.places(text).count())?;
        self.control.mark(text);
        Ok(())
    }

    fn json(&self, name: Name, json: &mut Box<RawValue>) -> Result<(), ApiError> {
        let mut tree = self.body.tree(name, json.get())?;
        let unmarked_room = self.body.text_room();
        self.tree(&mut tree)?;
        *json = self.body.keep(&tree, json.get().len() + unmarked_room - self.body.text_room())?;
        Ok(())
    }
}
