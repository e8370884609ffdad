//! The flags of the HTTP server: who may use it, and how much they may ask for.

use std::time::Duration;

use clap::{ArgAction, Args};
use plimsoll_http::{Access, Caps};
use plimsoll_planner::Bytes;
use plimsoll_request::limits::TOP_LOGPROBS;

use super::count;

#[derive(Debug, Args)]
#[command(next_help_heading = "Server")]
pub struct ServerFlags {
    /// Keys, one of which every request but /health must carry
    #[arg(long, value_name = "KEY", num_args = 1.., action = ArgAction::Set, value_parser = key)]
    api_key: Vec<String>,
    /// The sites whose pages may call the server, or *; as words, or as one JSON list [default: none]
    #[arg(long, value_name = "ORIGIN", num_args = 1.., action = ArgAction::Set, value_parser = origins)]
    allowed_origins: Vec<Origins>,
    /// Seconds that open requests get to finish after SIGTERM
    #[arg(long, value_name = "N", default_value_t = 25)]
    shutdown_timeout: u32,
    /// Log no line for each request
    #[arg(long, aliases = ["disable-uvicorn-access-log", "disable-log-requests"])]
    disable_access_log: bool,
    #[command(flatten)]
    pub limits: LimitFlags,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Limits (L is --max-model-len, and S is --max-num-seqs)")]
pub struct LimitFlags {
    /// Requests that may be open beyond S, before the next gets a 429 [default: 128 + S]
    #[arg(long, value_name = "N", value_parser = within::<0, 1_000_000>)]
    max_queued_requests: Option<usize>,
    /// Open connections; more wait to be accepted [default: 1024 more than the open requests]
    #[arg(long, value_name = "N", value_parser = count::<2_000_000>)]
    max_connections: Option<usize>,
    /// The headers of a request
    #[arg(long, value_name = "SIZE", default_value_t = Caps::DEFAULT.header_bytes)]
    #[arg(value_parser = within::<8192, { 1 << 20 }>)]
    max_header_bytes: usize,
    /// The body of a request; the text of a prompt may be half as long [default: 256KiB + 32 L]
    #[arg(long, value_name = "SIZE", value_parser = count::<{ 1 << 30 }>)]
    max_body_bytes: Option<usize>,
    /// Messages, parts, tools and other list items in a body [default: 8192 + L / 4]
    #[arg(long, value_name = "N", value_parser = count::<{ 1 << 24 }>)]
    max_json_values: Option<usize>,
    /// Lists and objects inside each other
    #[arg(long, value_name = "N", default_value_t = Caps::DEFAULT.json_depth, value_parser = count::<127>)]
    max_json_depth: usize,
    /// The tokens and logprobs of all admitted requests [default: 6MiB + 192 L + S × (8KiB + 8 L)]
    #[arg(long, value_name = "SIZE", value_parser = within::<{ 1 << 20 }, { 1 << 40 }>)]
    reply_memory: Option<usize>,
    /// Choices of a request: its prompts times `n`
    #[arg(long, value_name = "N", default_value_t = Caps::DEFAULT.choices, value_parser = count::<1024>)]
    max_n: usize,
    /// Stop strings of a request
    #[arg(long, value_name = "N", default_value_t = Caps::DEFAULT.stop_strings, value_parser = within::<0, 1024>)]
    max_stop_strings: usize,
    /// Alternatives for each position in logprobs
    #[arg(long, value_name = "N", default_value_t = Caps::DEFAULT.logprobs, value_parser = within::<0, TOP_LOGPROBS>)]
    #[arg(allow_negative_numbers = true)]
    max_logprobs: usize,
    /// How long a client may idle, take over its headers or its body, or leave a reply unread
    #[arg(long, value_name = "N", default_value_t = Caps::DEFAULT.client_time.as_secs() as usize)]
    #[arg(value_parser = count::<86_400>)]
    client_timeout_seconds: usize,
}

#[derive(Clone, Debug)]
struct Origins(Vec<String>);

impl ServerFlags {
    /// `variable` is `VLLM_API_KEY`, which counts where no flag gives a key.
    pub fn access(&self, variable: Option<String>) -> Access {
        let from_variable = variable.filter(|key| !key.is_empty() && self.api_key.is_empty());
        Access {
            api_keys: self.api_key.iter().chain(&from_variable).map(|key| key.trim().to_owned()).collect(),
            allowed_origins: self.allowed_origins.iter().flat_map(|origins| origins.0.clone()).collect(),
            quiet: self.disable_access_log,
        }
    }

    pub fn drain_time(&self) -> Duration {
        Duration::from_secs(self.shutdown_timeout.into())
    }
}

impl LimitFlags {
    pub fn caps(&self) -> Caps {
        Caps {
            connections: self.max_connections,
            queued_requests: self.max_queued_requests,
            header_bytes: self.max_header_bytes,
            body_bytes: self.max_body_bytes,
            json_values: self.max_json_values,
            json_depth: self.max_json_depth,
            replies_bytes: self.reply_memory.map(|bytes| bytes as u64),
            choices: self.max_n,
            stop_strings: self.max_stop_strings,
            logprobs: self.max_logprobs,
            client_time: Duration::from_secs(self.client_timeout_seconds as u64),
        }
    }
}

fn within<const LEAST: usize, const MOST: usize>(text: &str) -> Result<usize, String> {
    let number = text.parse::<Bytes>().ok().map(|number| number.0 as usize);
    number.filter(|it| (LEAST..=MOST).contains(it)).ok_or(format!("write a whole number from {LEAST} to {MOST}"))
}

/// An empty key usually comes from a variable that was never set.
fn key(text: &str) -> Result<String, &'static str> {
    if text.trim().is_empty() { Err("a key must not be empty") } else { Ok(text.to_owned()) }
}

fn origins(text: &str) -> Result<Origins, String> {
    let list: Vec<String> = match text.starts_with('[') {
        true => serde_json::from_str(text).map_err(|error| format!("write a JSON list of strings ({error})"))?,
        false => vec![text.to_owned()],
    };
    let origin = |text: String| match text == "*" || text.contains("://") {
        true => Ok(text.trim_end_matches('/').to_owned()),
        false => Err("write * or an origin with its scheme, such as https://example.com".to_owned()),
    };
    list.into_iter().map(origin).collect::<Result<_, _>>().map(Origins)
}
