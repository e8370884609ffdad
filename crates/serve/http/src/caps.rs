//! What one client, or all of them together, may ask for. `budget` turns these into bytes.

use std::time::Duration;

use plimsoll_request::limits::TOP_LOGPROBS;

/// The limits that an operator may set. Where one is `None`, it follows the context or the number of sequences.
#[derive(Clone, Copy, Debug)]
pub struct Caps {
    pub connections: Option<usize>,
    /// Requests that may be open beyond `max_num_seqs`. Without it, the queue is limited in bytes.
    pub queued_requests: Option<usize>,
    /// At least 8 KiB.
    pub header_bytes: usize,
    pub body_bytes: Option<usize>,
    /// The items of one body's lists, and the nodes of one of its schemas.
    pub json_values: Option<usize>,
    pub json_depth: usize,
    /// For all admitted requests together.
    pub replies_bytes: Option<u64>,
    /// Prompts times `n`.
    pub choices: usize,
    pub stop_strings: usize,
    /// At most [`TOP_LOGPROBS`].
    pub logprobs: usize,
    /// For a client to start a request, to send its headers, to send its body, and to take more of a reply.
    pub client_time: Duration,
    /// For one call behind the fence: rendering a template, compiling a grammar, or computing a mask.
    pub fence_bytes: Option<u64>,
    pub fence_time: Duration,
}

impl Caps {
    pub const DEFAULT: Self = Self {
        connections: None,
        queued_requests: None,
        header_bytes: 8 << 10,
        body_bytes: None,
        json_values: None,
        json_depth: 64,
        replies_bytes: None,
        choices: 1024,
        stop_strings: 64,
        logprobs: TOP_LOGPROBS,
        client_time: Duration::from_secs(30),
        fence_bytes: None,
        fence_time: Duration::from_secs(4),
    };
}
