//! A job while the engine works on it. Choices are numbered through all its prompts.

mod cursor;
mod log;
mod reader;

use std::ops::Range;
use std::sync::Arc;

use plimsoll_parsers::Piece;
use plimsoll_request::{Logprobs, Ticket};

pub use self::cursor::{Cursor, End, Rules};
use self::log::Log;
use self::reader::Reader;
use crate::ApiError;
use crate::front_end::{Caller, State};
use crate::parse::{Job, Prompt, Route};
use crate::pool::Lease;
use crate::text::Spellings;

/// The structures and small allocations that come with a job, with each prompt, and with each choice.
const JOB_BYTES: usize = 1024;
const PROMPT_BYTES: usize = 896;
const CHOICE_BYTES: usize = 384;

/// Dropping it cancels the work.
pub struct Generation {
    pub job: Job,
    pub state: Arc<State>,
    tickets: Vec<Box<dyn Ticket>>,
    cursors: Vec<Cursor>,
    readers: Vec<Reader>,
    /// The choice to look at first, so that all get their turn.
    turn: usize,
    log: Arc<Log>,
}

/// A choice's progress by one token, or its end.
pub struct Step {
    pub choice: usize,
    /// Positions in the choice's output.
    pub tokens: Range<usize>,
    pub text: String,
    /// What the text so far has turned out to be.
    pub pieces: Vec<Piece>,
    pub end: Option<End>,
}

pub struct Usage {
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub completion_tokens: usize,
}

/// The most memory that a job takes, in the engine and here, until its reply has been sent.
pub fn reserved_bytes(job: &Job, spellings: &Spellings) -> usize {
    let stops = job.stops.strings.iter().map(String::len);
    // The Responses API reads a choice again while it is still being read.
    let readers = if job.format.route == Route::Responses { 2 } else { 1 };
    let reading = readers * (size_of::<Reader>() + job.syntax.parser_bytes());
    let choice = CHOICE_BYTES + reading + stops.clone().max().unwrap_or(0) + 2 * spellings.longest_bytes();
    let prompts = job.prompts.iter().map(|Prompt { request, text }| {
        let echo = text.as_ref().map_or(0, String::capacity);
        PROMPT_BYTES + request.engine_bytes() + Log::array_bytes(request) + echo + job.n * choice
    });
    let kept = job.syntax.heap_bytes() + job.format.settings.heap_bytes();
    JOB_BYTES + kept + stops.map(|bytes| 64 + bytes).sum::<usize>() + prompts.sum::<usize>()
}

impl Generation {
    pub fn start(state: Arc<State>, mut job: Job, lease: Lease, caller: Caller) -> Result<Self, ApiError> {
        let log = Log::new(job.prompts.iter().map(|prompt| &prompt.request), lease);
        let mut tickets = Vec::with_capacity(job.prompts.len());
        for (index, Prompt { request, .. }) in job.prompts.iter_mut().enumerate() {
            if !job.seeded {
                Arc::make_mut(&mut request.sampling).seed = state.next_seed();
            }
            // The client's own salt is a secret hash, so no choice of it lands on another tenant's.
            request.cache_salt ^= caller.tenant;
            let sink = state.metrics.requests.watch(request, caller.arrived, log.sink(index));
            tickets.push(state.engine.submit(request.clone(), sink)?);
        }
        let cursors = (0..job.prompts.len() * job.n).map(|_| Cursor::default()).collect();
        let readers = (0..job.prompts.len() * job.n).map(|_| Reader::new(&job)).collect();
        Ok(Self { job, state, tickets, cursors, readers, turn: 0, log })
    }

    /// The next step of any choice, or `None` once all have ended.
    pub async fn next(&mut self) -> Result<Option<Step>, ApiError> {
        while self.cursors.iter().any(|cursor| cursor.end.is_none()) {
            if let Some(step) = self.ready()? {
                return Ok(Some(step));
            }
            tokio::select! {
                biased;
                () = self.log.changed.notified() => {}
                error = self.state.closed() => return Err(error),
            }
        }
        Ok(None)
    }

    pub fn choices(&self) -> usize {
        self.cursors.len()
    }

    pub fn cursor(&self, choice: usize) -> &Cursor {
        &self.cursors[choice]
    }

    pub fn reader(&self, choice: usize) -> &Reader {
        &self.readers[choice]
    }

    pub fn prompt(&self, choice: usize) -> &Prompt {
        &self.job.prompts[choice / self.job.n]
    }

    pub fn rules(&self, choice: usize) -> Rules<'_> {
        Rules {
            request: &self.prompt(choice).request,
            stops: &self.job.stops,
            spellings: &self.state.text.spellings,
            syntax: &self.job.syntax,
        }
    }

    /// A token that the choice's cursor has passed.
    pub fn output_token(&self, choice: usize, position: usize) -> (u32, Option<Logprobs>) {
        let output = &self.log.record(choice / self.job.n).outputs[choice % self.job.n];
        (output.tokens[position], output.scores.get(position))
    }

    pub fn prompt_token(&self, choice: usize, position: usize) -> (u32, Option<Logprobs>) {
        let scores = &self.log.record(choice / self.job.n).prompt_scores;
        (self.prompt(choice).request.prompt[position], position.checked_sub(1).and_then(|index| scores.get(index)))
    }

    pub fn usage(&self) -> Usage {
        let prompts = &self.job.prompts;
        Usage {
            prompt_tokens: prompts.iter().map(|prompt| prompt.request.prompt.len()).sum(),
            cached_tokens: (0..prompts.len()).map(|index| self.log.record(index).cached_tokens as usize).sum(),
            completion_tokens: self.cursors.iter().map(|cursor| cursor.tokens).sum(),
        }
    }

    fn ready(&mut self) -> Result<Option<Step>, ApiError> {
        for choice in (self.turn..self.choices()).chain(0..self.turn) {
            if self.cursors[choice].end.is_none()
                && let Some(step) = self.advance(choice)?
            {
                self.turn = choice + 1;
                return Ok(Some(step));
            }
        }
        Ok(None)
    }

    fn advance(&mut self, choice: usize) -> Result<Option<Step>, ApiError> {
        let (prompt, own) = (choice / self.job.n, choice % self.job.n);
        let position = self.cursors[choice].tokens;
        let record = self.log.record(prompt);
        let token = record.outputs[own].tokens.get(position).copied();
        if token.is_none() && !record.outputs[own].finished {
            return record.failure.as_ref().map_or(Ok(None), |failure| Err(failure.into()));
        }
        drop(record);

        let mut cursor = std::mem::take(&mut self.cursors[choice]);
        let text = match token {
            Some(token) => cursor.push(token, self.rules(choice)),
            None => cursor.finish(),
        };
        if let Some(End::String(_)) = cursor.end {
            self.tickets[prompt].stop(own as u32);
        }
        cursor.end.into_iter().for_each(|end| self.state.metrics.finished(end));
        let pieces = self.readers[choice].push(&text, cursor.end.is_some(), &self.job);
        let step = Step { choice, tokens: position..cursor.tokens, text, pieces, end: cursor.end };
        self.cursors[choice] = cursor;
        Ok(Some(step))
    }
}
