//! The engine's events for one request, in arrays that are allocated whole before it starts.
//!
//! The engine therefore never waits for a reader, and a reader that stalls costs nothing more.

use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use plimsoll_request::{Candidate, EngineError, Event, Logprobs, Request, Sink};
use tokio::sync::Notify;

use crate::pool::Lease;

/// Fills the row of a position that came with fewer alternatives than were asked for.
const ABSENT: Candidate = Candidate { token: u32::MAX, logprob: f32::NEG_INFINITY };

pub struct EventLog {
    records: Vec<Mutex<PromptLog>>,
    pub changed: Notify,
    /// Held here so that it lasts until both the engine and the reader have let go.
    _lease: Lease,
}

/// What has happened to one prompt.
pub struct PromptLog {
    /// From the prompt's second token on.
    pub prompt_scores: Scores,
    pub outputs: Vec<ChoiceLog>,
    pub cached_tokens: u32,
    /// Why nothing more will come. It matters only to a choice that is not finished.
    pub failure: Option<EngineError>,
}

pub struct ChoiceLog {
    pub tokens: Vec<u32>,
    pub scores: Scores,
    pub finished: bool,
}

/// The [`Logprobs`] of a run of positions.
pub struct Scores {
    /// Logprob and rank.
    own: Vec<(f32, u32)>,
    top: Vec<Candidate>,
    width: usize,
}

impl EventLog {
    pub fn new<'a>(requests: impl Iterator<Item = &'a Request>, lease: Lease) -> Arc<Self> {
        let records = requests.map(|request| Mutex::new(PromptLog::new(request))).collect();
        Arc::new(Self { records, changed: Notify::new(), _lease: lease })
    }

    /// The arrays that [`EventLog::new`] allocates for one request.
    pub fn array_bytes(request: &Request) -> usize {
        let output_token = size_of::<u32>() + Scores::position_bytes(request.logprobs);
        request.prompt.len() * Scores::position_bytes(request.prompt_logprobs)
            + request.choices as usize * request.max_tokens as usize * output_token
    }

    pub fn record(&self, prompt: usize) -> MutexGuard<'_, PromptLog> {
        self.records[prompt].lock()
    }

    pub fn sink(self: &Arc<Self>, prompt: usize) -> Box<dyn Sink> {
        Box::new(Recorder { log: self.clone(), prompt })
    }
}

impl PromptLog {
    fn new(request: &Request) -> Self {
        let tokens = request.max_tokens as usize;
        let output = |_| ChoiceLog {
            tokens: Vec::with_capacity(tokens),
            scores: Scores::new(tokens, request.logprobs),
            finished: false,
        };
        Self {
            prompt_scores: Scores::new(request.prompt.len(), request.prompt_logprobs),
            outputs: (0..request.choices).map(output).collect(),
            cached_tokens: 0,
            failure: None,
        }
    }
}

impl Scores {
    pub fn get(&self, position: usize) -> Option<Logprobs> {
        let &(logprob, rank) = self.own.get(position)?;
        let row = &self.top[position * self.width..][..self.width];
        Some(Logprobs { logprob, rank, top: row.iter().copied().filter(|it| it.token != ABSENT.token).collect() })
    }

    fn new(positions: usize, alternatives: Option<u32>) -> Self {
        let (positions, width) = alternatives.map_or((0, 0), |width| (positions, width as usize));
        Self { own: Vec::with_capacity(positions), top: Vec::with_capacity(positions * width), width }
    }

    fn position_bytes(alternatives: Option<u32>) -> usize {
        alternatives.map_or(0, |width| size_of::<(f32, u32)>() + width as usize * size_of::<Candidate>())
    }

    fn push(&mut self, logprobs: Logprobs) {
        self.own.push((logprobs.logprob, logprobs.rank));
        self.top.extend(logprobs.top.into_iter().chain(std::iter::repeat(ABSENT)).take(self.width));
    }
}

struct Recorder {
    log: Arc<EventLog>,
    prompt: usize,
}

impl Sink for Recorder {
    fn send(&mut self, event: Event) {
        let mut record = self.log.record(self.prompt);
        match event {
            // The reader has no use for these two before a choice moves, so they do not wake it.
            Event::Started { cached_tokens } => return record.cached_tokens = cached_tokens,
            Event::Prompt(logprobs) => return record.prompt_scores.push(logprobs),
            Event::Token { choice, token, logprobs } => {
                let output = &mut record.outputs[choice as usize];
                output.tokens.push(token);
                if let Some(logprobs) = logprobs {
                    output.scores.push(logprobs);
                }
            }
            Event::Pooled(_) => return,
            Event::Finished { choice } => record.outputs[choice as usize].finished = true,
            Event::Failed(failure) => record.failure = Some(failure),
        }
        drop(record);
        self.log.changed.notify_one();
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.log
            .record(self.prompt)
            .failure
            .get_or_insert_with(|| EngineError::Server("the engine dropped the request".to_owned()));
        self.log.changed.notify_one();
    }
}
