//! The flags of the HTTP server: how it stops, and how much a client may ask for.

use std::time::Duration;

use clap::Args;
use plimsoll_http::Caps;
use plimsoll_request::limits::TOP_LOGPROBS;

use super::logs::LogFlags;
use super::numbers::{count, within};

#[derive(Debug, Args)]
#[command(next_help_heading = "Server")]
pub struct ServerFlags {
    /// Seconds that open requests get to finish after SIGTERM
    #[arg(long, value_name = "N", default_value_t = 25)]
    pub shutdown_timeout: u32,
    /// The prefix under which a proxy offers the server, such as /llm; routes answer with it and without it
    #[arg(long, value_name = "PATH", value_parser = root_path)]
    pub root_path: Option<String>,
    /// A second port, with only /metrics, /health and /ping, which needs no key
    #[arg(long, value_name = "PORT")]
    pub metrics_port: Option<u16>,
    /// The address of that port [default: --host]
    #[arg(long, value_name = "HOST", requires = "metrics_port")]
    pub metrics_host: Option<String>,
    #[command(flatten)]
    pub logs: LogFlags,
    #[command(flatten)]
    pub limits: LimitFlags,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Limits (L is --max-model-len, and S is --max-num-seqs)")]
pub struct LimitFlags {
    /// Requests that may be open beyond S, before the next gets a 429 [default: 64, and 32MiB more that wait unread]
    #[arg(long, value_name = "N", value_parser = within::<0, 1_000_000>)]
    max_queued_requests: Option<usize>,
    /// Open connections; past this, idle ones are closed [default: 384 more than the requests that may be open]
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
    /// The tokens and logprobs of all admitted requests [default: 6MiB + 192 L + S × (8KiB + 12 L) and more]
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
    /// What rendering one chat template, or compiling one grammar, may take [default: from 4MiB and 7MiB, with L]
    #[arg(long, value_name = "SIZE", value_parser = within::<{ 1 << 20 }, { 1 << 34 }>)]
    fence_memory: Option<usize>,
    /// How long each of those, or one token's mask, may take
    #[arg(long, value_name = "N", default_value_t = Caps::DEFAULT.fence_time.as_secs() as usize)]
    #[arg(value_parser = count::<3600>)]
    fence_timeout_seconds: usize,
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
            fence_bytes: self.fence_memory.map(|bytes| bytes as u64),
            fence_time: Duration::from_secs(self.fence_timeout_seconds as u64),
        }
    }
}

/// With one slash before it and none after it, or else empty. A browser would take two slashes for another site.
fn root_path(text: &str) -> Result<String, String> {
    let path = text.trim_matches('/');
    let is_plain = |part: &str| {
        !matches!(part, "" | "." | "..") && part.chars().all(|c| c.is_ascii_alphanumeric() || "-._~%@:+=".contains(c))
    };
    match path {
        "" => Ok(String::new()),
        _ if path.split('/').all(is_plain) => Ok(format!("/{path}")),
        _ => Err("write only a URL's path, such as /llm, and percent-encode unusual characters".into()),
    }
}
