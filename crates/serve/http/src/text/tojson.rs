//! The `tojson` filter as Python's `json.dumps` spells it, since models were trained on those very spaces.

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind};
use serde_json::Value;

pub fn tojson(value: &minijinja::Value, options: Kwargs) -> Result<String, Error> {
    let indent: Option<usize> = options.get("indent")?;
    let (comma, colon) = match options.get::<Option<Vec<String>>>("separators")?.as_deref() {
        Some([comma, colon]) => (comma.clone(), colon.clone()),
        _ => (if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned()),
    };
    let mut value =
        serde_json::to_value(value).map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))?;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        value.sort_all_objects();
    }
    let mut json = String::new();
    Style { indent, comma, colon }.write(&value, 0, &mut json);
    Ok(if options.get::<Option<bool>>("ensure_ascii")? == Some(true) { escape_non_ascii(&json) } else { json })
}

/// With every option at its default.
pub fn dumps(value: &Value) -> String {
    let mut json = String::new();
    Style { indent: None, comma: ", ".into(), colon: ": ".into() }.write(value, 0, &mut json);
    json
}

struct Style {
    indent: Option<usize>,
    comma: String,
    colon: String,
}

impl Style {
    fn write(&self, value: &Value, depth: usize, json: &mut String) {
        let (open, close, members): (_, _, Vec<_>) = match value {
            Value::Array(items) => ('[', ']', items.iter().map(|item| (None, item)).collect()),
            Value::Object(entries) => ('{', '}', entries.iter().map(|(key, item)| (Some(key), item)).collect()),
            Value::Number(number) if number.is_f64() => return json.push_str(&float(number.as_f64().unwrap_or(0.0))),
            scalar => return json.push_str(&scalar.to_string()),
        };
        json.push(open);
        for (index, &(key, item)) in members.iter().enumerate() {
            if index > 0 {
                json.push_str(&self.comma);
            }
            self.break_line(depth + 1, json);
            if let Some(key) = key {
                json.push_str(&Value::from(key.as_str()).to_string());
                json.push_str(&self.colon);
            }
            self.write(item, depth + 1, json);
        }
        if !members.is_empty() {
            self.break_line(depth, json);
        }
        json.push(close);
    }

    fn break_line(&self, depth: usize, json: &mut String) {
        if let Some(indent) = self.indent {
            json.push('\n');
            json.extend(std::iter::repeat_n(' ', indent * depth));
        }
    }
}

/// Python takes to exponents where Rust does, but gives them a sign and two digits.
pub fn float(value: f64) -> String {
    let text = format!("{value:?}");
    let parts = text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?)));
    parts.map_or_else(|| text.clone(), |(digits, exponent)| format!("{digits}e{exponent:+03}"))
}

fn escape_non_ascii(json: &str) -> String {
    let mut escaped = String::new();
    for unit in json.encode_utf16() {
        match u8::try_from(unit) {
            Ok(byte @ ..0x7f) => escaped.push(byte.into()),
            _ => escaped.push_str(&format!("\\u{unit:04x}")),
        }
    }
    escaped
}
