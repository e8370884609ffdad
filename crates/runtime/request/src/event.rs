use serde::{Deserialize, Serialize};

/// What happens to a request, in order within each choice.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// The request has reached the model. `cached_tokens` of its prompt came from the prefix cache.
    Started { cached_tokens: u32 },
    /// The next prompt token's logprobs, from the second token on. They are sent once for all choices, and all of
    /// them come before the first `Token` or `Finished` of any choice.
    Prompt(Logprobs),
    /// A generated token. A stop token is sent too, before its `Finished`.
    Token { choice: u32, token: u32, logprobs: Option<Logprobs> },
    /// The row that the head gives for the next input of a [`crate::PoolRequest`]. After the last, choice 0 is finished.
    Pooled(Vec<f32>),
    /// After a stop token or `max_tokens`. The front end, which also knows stop strings and calls, says why.
    Finished { choice: u32 },
    /// The whole request has failed, and nothing follows.
    Failed(EngineError),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum EngineError {
    /// The same request would fail again.
    Request(String),
    Server(String),
    /// The model is asleep, or could not be loaded.
    Unavailable(String),
}

/// The model's own distribution at one position, before masks, penalties and temperature.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Logprobs {
    /// Of the token that stands at this position.
    pub logprob: f32,
    /// That token's place in the distribution: 1 and the count of likelier tokens. Prompt tokens only; otherwise 0.
    pub rank: u32,
    /// The likeliest tokens, best first, and the lower id first among equals.
    pub top: Vec<Candidate>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Candidate {
    pub token: u32,
    pub logprob: f32,
}
