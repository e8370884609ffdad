//! A line of `--log-format json`. `tracing-subscriber`'s own has no bound on its length, and a line that the queue cut would
//! not be JSON.

use std::fmt::Debug;

use serde_json::{Map, Value};
use tracing::field::{Field, Visit};
use tracing::{Event, Level};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};

/// JSON spells a control character in six bytes, and the queue takes lines of 64 KiB.
const TEXT_BYTES: usize = 8 << 10;

struct JsonLine(Map<String, Value>);

pub fn of_event(event: &Event) -> String {
    let mut line = JsonLine::new(*event.metadata().level());
    event.record(&mut line);
    line.finish()
}

pub fn of_message(level: Level, message: &str) -> String {
    let mut line = JsonLine::new(level);
    line.add_text("message", message.trim_end());
    line.finish()
}

impl JsonLine {
    fn new(level: Level) -> Self {
        let (mut line, mut time) = (Self(Map::new()), String::new());
        let _ = SystemTime.format_time(&mut Writer::new(&mut time));
        for (name, text) in [("timestamp", &*time), ("level", level.as_str()), ("logger", "plimsoll")] {
            line.add_text(name, text);
        }
        line
    }

    fn add_text(&mut self, name: &str, text: &str) {
        self.0.insert(name.into(), text[..text.floor_char_boundary(TEXT_BYTES)].into());
    }

    fn finish(self) -> String {
        format!("{}\n", Value::Object(self.0))
    }
}

impl Visit for JsonLine {
    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.add_text(field.name(), &format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.add_text(field.name(), value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.0.insert(field.name().into(), value.into());
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.0.insert(field.name().into(), value.into());
    }
}

#[test]
fn the_longest_message_is_one_line_that_the_queue_takes_whole() {
    let line = of_message(Level::ERROR, &format!("a\n{}", "\u{1}".repeat(100_000)));
    assert!(line.len() < super::QUEUE_BYTES / 2 && line.lines().count() == 1);
    assert!(serde_json::from_str::<Value>(&line).unwrap()["message"].as_str().unwrap().starts_with("a\n\u{1}"));
}
