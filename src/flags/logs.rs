//! The flags and variables that shape the log.

use std::ffi::OsString;
use std::time::Duration;

use clap::{Args, ValueEnum};
use plimsoll_http::Object;
use serde_json::Value;
use tracing::Level;

use super::overrides::{combine, object};
use crate::log;

const LEVEL_VARIABLE: &str = "VLLM_LOGGING_LEVEL";
const PERIOD_VARIABLE: &str = "VLLM_LOG_STATS_INTERVAL";
const STATUS_PERIOD: Duration = Duration::from_secs(10);

#[derive(Debug, Args)]
#[command(next_help_heading = "Logs")]
pub struct LogFlags {
    /// With json, every line on standard error is one JSON object [default: text]
    #[arg(long, value_enum, value_name = "FORMAT")]
    log_format: Option<LogFormat>,
    /// debug, info, warning or error; also --uvicorn-log-level [default: $VLLM_LOGGING_LEVEL, or info]
    #[arg(long, alias = "uvicorn-log-level", value_name = "LEVEL", value_parser = level)]
    log_level: Option<Level>,
    /// vLLM's way to give those two, as its keys `formatter` and `log_level`
    #[arg(long, value_name = "JSON", value_parser = object)]
    logging_config: Vec<Object>,
    /// Log no status line; one comes every $VLLM_LOG_STATS_INTERVAL seconds (10) while there is work
    #[arg(long)]
    disable_log_stats: bool,
    #[arg(skip)]
    pub status_period: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

impl LogFlags {
    /// Takes the format from words that have not been parsed, so that a mistake among them is told in it.
    pub fn foresee_format(words: &[OsString]) {
        let words = Vec::from_iter(words.iter().map(|word| word.to_string_lossy().replace('_', "-")));
        let parts = Vec::from_iter(words.iter().flat_map(|word| word.splitn(2, '=')));
        let is_format = |pair: &&[&str]| matches!(pair[0], "--log-format" | "--logging-config.formatter");
        if let Some(pair) = parts.windows(2).rfind(is_format) {
            log::set_json(pair[1] == "json");
        }
    }

    /// Sets the log up. A flag comes before `--logging-config`, and that before a variable. Returns a warning.
    pub fn settle(&mut self, variable: impl Fn(&str) -> Option<String>) -> Result<Option<String>, String> {
        let variable = |name| variable(name).map(|text| text.trim().to_owned()).filter(|text| !text.is_empty());
        let mut config = combine(&self.logging_config);
        let format = take(&mut config, "formatter", format)?;
        log::set_json(self.log_format.or(format) == Some(LogFormat::Json));

        let chosen = self.log_level.or(take(&mut config, "log_level", level)?).map(Ok);
        let inherited = || Some(level(&variable(LEVEL_VARIABLE)?).map_err(|cure| format!("{LEVEL_VARIABLE}: {cure}")));
        log::set_level(chosen.or_else(inherited).unwrap_or(Ok(Level::INFO))?);

        if !self.disable_log_stats {
            self.status_period = Some(variable(PERIOD_VARIABLE).map_or(Ok(STATUS_PERIOD), |text| period(&text))?);
        }
        let unused = Vec::from_iter(config.keys());
        Ok((!unused.is_empty()).then(|| format!("the keys {unused:?} of --logging-config are ignored")))
    }
}

fn take<T>(config: &mut Object, key: &str, read: fn(&str) -> Result<T, String>) -> Result<Option<T>, String> {
    let value = config.shift_remove(key).filter(|value| !value.is_null());
    let read = |value: Value| read(value.as_str().unwrap_or_default());
    value.map(read).transpose().map_err(|cure| format!("{key:?} of --logging-config: {cure}"))
}

fn format(text: &str) -> Result<LogFormat, String> {
    LogFormat::from_str(text, true).map_err(|_| "write text or json".into())
}

/// Python's names and uvicorn's. The error that ends the program is never left out.
fn level(text: &str) -> Result<Level, String> {
    match text.to_lowercase().as_str() {
        "trace" | "debug" | "notset" => Ok(Level::DEBUG),
        "info" => Ok(Level::INFO),
        "warn" | "warning" => Ok(Level::WARN),
        "error" | "critical" | "fatal" => Ok(Level::ERROR),
        _ => Err("write debug, info, warning or error".into()),
    }
}

fn period(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().filter(|seconds| (0.01..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or(format!("{PERIOD_VARIABLE}: write seconds, from 0.01 to 86400"))
}
