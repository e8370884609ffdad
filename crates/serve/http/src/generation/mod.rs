//! A job while the engine works on it. Choices are numbered through all its prompts.

mod cursor;
mod log;
mod replay;
mod stops;

use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use plimsoll_request::{Logprobs, Ticket};

use self::cursor::TextRules;
pub use self::cursor::{Advance, Change, ChoiceCursor, Edit, End, SectionKind};
use self::log::EventLog;
pub use self::replay::Section;
use self::stops::StopSet;
use crate::http::{AccessLine, Caller, TokenTally};
use crate::metrics::FinishReason;
use crate::model::ServedModel;
use crate::parse::{Api, Job, Prompt};
use crate::pool::Lease;
use crate::state::State;
use crate::text::Spellings;
use crate::{ApiError, ModelConfig, Text};

/// The structures and small allocations that come with a job, with each prompt, and with each choice.
const JOB_BYTES: usize = 1024;
const PROMPT_BYTES: usize = 896;
const CHOICE_BYTES: usize = 256;
/// What takes a custom tool's input out of its arguments.
const INPUT_BYTES: usize = 1024;

/// Dropping it cancels the work.
pub struct Generation {
    pub job: Job,
    pub model: Arc<ServedModel>,
    state: Arc<State>,
    /// Where the request came over HTTP.
    pub line: Option<Rc<AccessLine>>,
    first_token: Option<Instant>,
    tickets: Vec<Box<dyn Ticket>>,
    cursors: Vec<ChoiceCursor>,
    raw_stops: StopSet,
    content_stops: StopSet,
    /// The choice to look at first, so that all get their turn.
    turn: usize,
    log: Arc<EventLog>,
}

pub struct Usage {
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub completion_tokens: usize,
    pub reasoning_tokens: usize,
}

/// The most memory that a job takes, in the engine and here, until its reply has been sent.
pub fn reserved_bytes(job: &Job, spellings: &Spellings) -> usize {
    let Job { stops, syntax, format, .. } = job;
    let [raw, content] = StopSet::split(stops, syntax).map(|set| set.longest_bytes(stops));
    let text = spellings.longest_bytes + raw;
    let input = if format.settings.has_custom_tools() { INPUT_BYTES } else { 0 };
    let cursor = size_of::<ChoiceCursor>() + syntax.parser_bytes(text) + input + 2 * (raw + content);
    // A reply reads one choice again at a time. The cursor that finds its sections takes the place of the choice's own,
    // which has ended, and another reads a section. A response reads each several times, so it also keeps their start.
    let replay = match format.route {
        Api::Responses => 2 * cursor,
        _ if format.stream => 0,
        _ => cursor,
    };
    let prompts = job.prompts.iter().map(|Prompt { request, text }| {
        let echo = text.as_ref().map_or(0, String::capacity);
        PROMPT_BYTES + request.engine_bytes() + EventLog::array_bytes(request) + echo + job.n * (CHOICE_BYTES + cursor)
    });
    let strings = stops.strings.iter().map(|stop| 64 + stop.len()).sum::<usize>();
    let kept = strings + syntax.heap_bytes() + format.settings.heap_bytes();
    JOB_BYTES + kept + replay + syntax.pieces_bytes(text) + prompts.sum::<usize>()
}

/// A template that teaches calls in a format which no parser reads would have them come back as content.
pub fn warn_of_unread_calls(text: &Text, config: &ModelConfig) {
    if let Ok(template) = text.template_for(true)
        && (template.capabilities.shows_tools || template.capabilities.shows_calls)
        && config.parsers.tool_calls.or(template.capabilities.tool_format).is_none()
    {
        tracing::warn!(
            "the chat template's format of tool calls is unknown, so calls under `tool_choice: auto` may come back as \
             content; name the format with --tool-call-parser, or send `tool_choice: required`"
        );
    }
}

impl Generation {
    /// What replies call the model.
    pub fn model_name(&self) -> &str {
        self.job.prompts[0].request.adapter.as_ref().map_or(self.model.name(), |adapter| &adapter.name)
    }

    pub fn start(
        state: Arc<State>,
        model: Arc<ServedModel>,
        mut job: Job,
        lease: Lease,
        caller: Caller,
    ) -> Result<Self, ApiError> {
        let log = EventLog::new(job.prompts.iter().map(|prompt| &prompt.request), lease);
        let mut tickets = Vec::with_capacity(job.prompts.len());
        for (index, Prompt { request, .. }) in job.prompts.iter_mut().enumerate() {
            if !job.seeded {
                Arc::make_mut(&mut request.sampling).seed = model.next_seed();
            }
            // The client's own salt is a secret hash, so no choice of it lands on another tenant's.
            request.cache_salt ^= caller.tenant;
            let sink = model.metrics.requests.watch(request, caller.arrived, log.sink(index));
            tickets.push(model.engine.submit(request.clone(), sink)?);
        }
        let cursors = (0..job.prompts.len() * job.n).map(|choice| ChoiceCursor::new(choice, &job)).collect();
        let [raw_stops, content_stops] = StopSet::split(&job.stops, &job.syntax);
        Ok(Self {
            job,
            model,
            state,
            line: None,
            first_token: None,
            tickets,
            cursors,
            raw_stops,
            content_stops,
            turn: 0,
            log,
        })
    }

    /// The next step of any choice, or `None` once all have ended.
    pub async fn next(&mut self) -> Result<Option<Advance>, ApiError> {
        // The log may be far ahead, and all connections share this thread.
        tokio::task::coop::consume_budget().await;
        while self.cursors.iter().any(|cursor| cursor.end.is_none()) {
            if let Some(step) = self.ready().map_err(|error| self.noted(error))? {
                return Ok(Some(step));
            }
            tokio::select! {
                biased;
                () = self.log.changed.notified() => {}
                error = self.state.closed() => return Err(self.noted(error)),
            }
        }
        Ok(None)
    }

    pub fn choices(&self) -> usize {
        self.cursors.len()
    }

    pub fn cursor(&self, choice: usize) -> &ChoiceCursor {
        &self.cursors[choice]
    }

    pub fn prompt(&self, choice: usize) -> &Prompt {
        &self.job.prompts[choice / self.job.n]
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
            completion_tokens: self.cursors.iter().map(|cursor| cursor.tally.tokens).sum(),
            reasoning_tokens: self.cursors.iter().map(|cursor| cursor.tally.reasoning_tokens).sum(),
        }
    }

    /// A stream's status says nothing of how it ends.
    fn noted(&self, error: ApiError) -> ApiError {
        if let Some(line) = &self.line {
            line.note_error(&error);
        }
        error
    }

    fn ready(&mut self) -> Result<Option<Advance>, ApiError> {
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

    fn advance(&mut self, choice: usize) -> Result<Option<Advance>, ApiError> {
        let Some(token) = self.token_for(&self.cursors[choice])? else { return Ok(None) };
        self.first_token = self.first_token.or_else(|| token.map(|_| Instant::now()));
        let mut cursors = std::mem::take(&mut self.cursors);
        let step = cursors[choice].push(token, self.rules(choice));
        if let Some(end) = step.end {
            let stop_tokens = &self.prompt(choice).request.sampling.stop_tokens;
            if end != End::Length && token.is_some_and(|token| !stop_tokens.contains(&token)) {
                self.tickets[choice / self.job.n].stop((choice % self.job.n) as u32);
            }
            self.model.metrics.finished(finish_reason(end), 1);
        }
        self.cursors = cursors;
        Ok(Some(step))
    }

    /// What the cursor takes next, if the engine has got that far: a token, or the end of the choice.
    fn token_for(&self, cursor: &ChoiceCursor) -> Result<Option<Option<u32>>, ApiError> {
        let record = self.log.record(cursor.choice / self.job.n);
        let output = &record.outputs[cursor.choice % self.job.n];
        match (output.tokens.get(cursor.position()), &record.failure) {
            (token, _) if token.is_some() || output.finished => Ok(Some(token.copied())),
            (_, Some(failure)) => Err(failure.into()),
            _ => Ok(None),
        }
    }

    fn rules(&self, choice: usize) -> TextRules<'_> {
        TextRules {
            job: &self.job,
            request: &self.prompt(choice).request,
            raw_stops: &self.raw_stops,
            content_stops: &self.content_stops,
            spellings: &self.model.text.spellings,
        }
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        for choices in self.cursors.chunks(self.job.n) {
            let longest = choices.iter().map(|cursor| cursor.tally.tokens).max();
            self.model.metrics.requests.longest_choice(longest.unwrap_or(0));
        }
        if let Some(line) = &self.line {
            let Usage { prompt_tokens, cached_tokens, completion_tokens, .. } = self.usage();
            let ends = self.cursors.iter().filter_map(|cursor| cursor.end);
            line.note_tally(TokenTally {
                prompt_tokens,
                cached_tokens,
                completion_tokens,
                first_token: self.first_token,
                open_choices: self.choices() - ends.clone().count(),
                finish_reason: ends.map(finish_reason).max(),
            });
        }
    }
}

fn finish_reason(end: End) -> FinishReason {
    if end == End::Length { FinishReason::Length } else { FinishReason::Stop }
}
