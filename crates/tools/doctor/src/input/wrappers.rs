//! Takes off what terminals and log collectors put around a line.

use std::borrow::Cow;

use serde_json::Value;

use crate::pattern::Pattern;

/// Terminal sequences, and colours as they look once something has escaped or dropped their first byte.
static ESCAPES: Pattern = Pattern::new(concat!(
    r"\x1b\[[0-?]*[\x20-/]*[@-~]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)",
    r"|(?:\\u001[bB]|\\x1[bB]|\\033|#033|\^\[|\xef\xbf\xbd|\xe2\x90\x9b)?\[\d{1,2}(?:;\d{1,3}){0,4}m",
));

/// Each takes one space with it, since the rest of a wrapped line may begin with another.
static PREFIXES: Pattern = Pattern::new(concat!(
    "^(?:(?:",
    r"[\w.-]*\s*\|",                                   // Compose
    r"|\[pod/[^\]]*\]",                                // kubectl
    r"|\[\s*[a-z\d][\w.-]*\]",                         // a name, a rank, a port or the kernel's clock
    r"|[A-Z][a-z][a-z]\s+\d+\s[\d:.]+\s\S+\s[^\s:]+:", // journald and syslog
    // Time stamps, then CRI's or journald's fields. SGLang's own stamp stays, as it shows where a message begins.
    r"|(?:\d{4}[-/]\d\d[-/]\d\d[T\s][\d:.,]+(?:Z|[+-][\d:]+)?|\[\d{4}-\d\d-\d\d(?:T[\d:]+|[T\s][\d:]+[.,Z+-][\d:.,Z+-]*)\])",
    r"(?:\sstd(?:out|err)\s[FP]|\s\S+\s[^\s:]+\[\d+\]:)?",
    r"|>+", // a quotation
    r")(?:\s|$))+|^```\w*",
    r"|^\[[\w@.-]+,\d+\]<std(?:out|err)>:", // Open MPI
));

/// Where Docker, journald, cloud consoles and vLLM's own JSON format keep the text.
const TEXT_KEYS: [&str; 9] =
    ["log", "message", "MESSAGE", "msg", "textPayload", "line", "exc_info", "exception", "stack_trace"];
/// A collector's JSON may hold Docker's, which holds vLLM's.
const JSON_DEPTH_MAX: usize = 3;

/// Calls `sink` with each line of the engine's that `saved` holds, and with the width that it had with its prefixes.
pub fn unwrap(saved: &str, sink: &mut impl FnMut(&str, usize)) {
    unwrap_nested(saved, JSON_DEPTH_MAX, sink);
}

/// Without the characters that move a terminal's cursor or reorder its text.
pub fn printable(text: &str) -> Cow<'_, str> {
    let is_hidden = |c: char| {
        c.is_control()
            || matches!(c, '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{feff}')
    };
    if text.bytes().fold(true, |all, byte| all & matches!(byte, b' '..=b'~')) {
        return text.into();
    }
    // Text copied from a web page has no-break spaces.
    text.chars().map(|c| if matches!(c, '\t' | '\u{a0}') { ' ' } else { c }).filter(|&c| !is_hidden(c)).collect()
}

fn unwrap_nested(saved: &str, depth: usize, sink: &mut impl FnMut(&str, usize)) {
    // Colours inside JSON are removed with the rest, before it is parsed.
    let plain = ESCAPES.regex().replace_all(saved.as_bytes(), b"");
    let plain = str::from_utf8(&plain).map_or_else(|_| String::from_utf8_lossy(&plain), Cow::from);
    let plain = printable(&plain);
    let line = PREFIXES.find(&plain).and_then(|prefixes| plain.get(prefixes.end()..)).unwrap_or(&plain);
    match json_text(line).filter(|_| depth > 0) {
        Some(text) => {
            text.split(['\n', '\r'])
                .filter(|line| !line.is_empty())
                .for_each(|line| unwrap_nested(line, depth - 1, sink));
        }
        None => sink(line, saved.len()),
    }
}

fn json_text(line: &str) -> Option<String> {
    let object = Some(line.trim().trim_end_matches(',')).filter(|line| line.starts_with('{'))?;
    let object: Value = serde_json::from_str(object).ok()?;
    if object["logger"] == "plimsoll" {
        return own_text(&object);
    }
    let texts: Vec<_> = TEXT_KEYS.iter().filter_map(|key| text(&object[key])).collect();
    if texts.is_empty() {
        return None;
    }
    // The fields of vLLM's JSON format become the prefix that its plain format has.
    let process = object["process"].as_u64().map(|pid| format!("(Process pid={pid}) ")).unwrap_or_default();
    let level =
        object["levelname"].as_str().map(|level| format!("{level} 01-01 00:00:00 [json:0] ")).unwrap_or_default();
    let prefix = String::from_iter(format!("{process}{level}").chars().take(80));
    Some(texts.iter().flat_map(|text| text.lines()).flat_map(|line| [&prefix, line, "\n"]).collect())
}

/// A line of `--log-format json`, as the text format has it. There a ledger has no level, and a failure has its own word.
fn own_text(object: &Value) -> Option<String> {
    let (level, message) = (object["level"].as_str()?, object["message"].as_str()?);
    let fields = object.as_object()?.iter().filter(|(name, _)| matches!(name.as_str(), "method" | "status"));
    let fields = String::from_iter(fields.map(|(name, value)| format!(" {name}={value}")));
    Some(match level {
        "ERROR" => format!("error: {message}"),
        _ if message.contains('\n') => message.to_owned(),
        _ => format!("{level} {message}{fields}"),
    })
}

fn text(value: &Value) -> Option<Cow<'_, str>> {
    match value {
        Value::String(text) => Some(text.into()),
        // journald writes a message that has colours as an array of bytes.
        Value::Array(items) => {
            let bytes: Option<Vec<u8>> = items.iter().map(|item| item.as_u64()?.try_into().ok()).collect();
            Some(String::from_utf8_lossy(&bytes?).into_owned().into())
        }
        _ => None,
    }
}
