//! Calls written as JSON. The arguments keep the model's own spelling.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use crate::Call;

/// Finds where an object ends, and gives up at the first character that JSON cannot have there.
#[derive(Clone, Copy)]
pub struct Nesting {
    depth: usize,
    in_string: bool,
    escaped: bool,
}

pub enum Progress {
    Open,
    Closed,
    Invalid,
}

impl Nesting {
    /// After the first brace.
    pub fn opened() -> Self {
        Self { depth: 1, in_string: false, escaped: false }
    }

    pub fn push(&mut self, c: char) -> Progress {
        match c {
            '\0'..' ' if self.in_string => return Progress::Invalid,
            _ if self.escaped => self.escaped = false,
            '"' => self.in_string = !self.in_string,
            _ if self.in_string => self.escaped = c == '\\',
            '{' => self.depth += 1,
            '}' => self.depth -= 1,
            _ if c.is_ascii_digit() || " \t\r\n[]:,+-.Etruefalsn".contains(c) => {}
            _ => return Progress::Invalid,
        }
        if self.depth == 0 { Progress::Closed } else { Progress::Open }
    }
}

/// An object with a name and arguments. Only after a marker may the arguments be left out.
pub fn call(object: &str, marked: bool) -> Option<Call> {
    #[derive(Deserialize)]
    struct Written<'a> {
        name: String,
        #[serde(borrow, alias = "parameters", alias = "args")]
        arguments: Option<&'a RawValue>,
    }
    let Written { name, arguments } = serde_json::from_str(object).ok()?;
    match arguments.map(RawValue::get) {
        Some(quoted) if quoted.starts_with('"') => named_call(&name, &serde_json::from_str::<String>(quoted).ok()?),
        Some(arguments) => named_call(&name, arguments),
        None => named_call(&name, "{}").filter(|_| marked),
    }
}

pub fn named_call(name: &str, arguments: &str) -> Option<Call> {
    let is_call = !name.is_empty() && arguments.starts_with('{') && is_valid(arguments);
    is_call.then(|| Call { name: name.into(), arguments: arguments.into() })
}

pub fn is_valid(json: &str) -> bool {
    serde_json::from_str::<IgnoredAny>(json).is_ok()
}
