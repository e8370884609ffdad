//! A compiled grammar, and the parser that follows one choice through it.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use llguidance::earley::{BiasComputer, Parser};
use llguidance::toktrie::{INVALID_TOKEN, SimpleVob};
use plimsoll_request::{Grammar, Guide, Mask, Sampling};

use super::Vocabulary;
use super::footprint::{self, GROWTH_BYTES, lexer_bytes};
use super::trigger::Trigger;
use crate::pool::Lease;

/// Fuel misses some of the work of an ambiguous grammar, whose masks get slower with each token.
const MASK_TIME: Duration = Duration::from_secs(2);

/// All that the choices of a job share.
pub struct Start {
    /// Before the first token.
    pub parser: Parser,
    pub trigger: Option<Trigger>,
    /// The tokens between the trigger and the grammar.
    pub bridge: Vec<u32>,
    pub vocabulary: Arc<Vocabulary>,
    pub sampling: Arc<Sampling>,
    /// What the source cost to compile.
    pub source_bytes: u64,
}

pub struct Compiled(Arc<Start>);

struct Follower {
    start: Arc<Start>,
    place: Place,
    output: Vec<u32>,
    /// For the lexer and the chart: the request's reservation, and the loans.
    allowance_bytes: usize,
    loans: Vec<Lease>,
}

/// Where an output has got to.
struct Place {
    parser: Parser,
    /// Until it fires.
    trigger: Option<Trigger>,
    /// Tokens of the bridge so far.
    bridged: usize,
    chart_bytes: usize,
}

impl Compiled {
    /// Works out the first mask, which each guide then finds in its parser's cache.
    pub fn new(mut start: Start) -> Result<Self, String> {
        allowed(&mut start.parser, &start.vocabulary, &start.sampling)?;
        Ok(Self(Arc::new(start)))
    }
}

impl Grammar for Compiled {
    fn guide(&self, max_tokens: usize) -> Box<dyn Guide> {
        Box::new(Follower {
            start: self.0.clone(),
            place: Place::new(&self.0),
            output: Vec::with_capacity(max_tokens),
            allowance_bytes: lexer_bytes(&self.0.parser) + footprint::allowance_bytes(max_tokens),
            loans: Vec::new(),
        })
    }

    fn heap_bytes(&self, choices: usize, max_tokens: usize) -> usize {
        let Start { parser, bridge, vocabulary, source_bytes, .. } = &*self.0;
        let parser_bytes = footprint::fixed_bytes(*source_bytes, vocabulary.trie().vocab_size()) + lexer_bytes(parser);
        let guide_bytes = parser_bytes + footprint::allowance_bytes(max_tokens) + max_tokens * size_of::<u32>();
        footprint::grammar_bytes(*source_bytes)
            + parser_bytes
            + bridge.capacity() * size_of::<u32>()
            + choices * guide_bytes
    }
}

impl fmt::Debug for Compiled {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Compiled").finish_non_exhaustive()
    }
}

impl Guide for Follower {
    fn mask(&mut self) -> Result<Option<Mask>, String> {
        let (Start { bridge, vocabulary, sampling, .. }, began) = (&*self.start, Instant::now());
        let tokens = match (&self.place.trigger, bridge.get(self.place.bridged)) {
            (Some(trigger), _) => while_waiting(trigger, vocabulary, sampling),
            (None, Some(&token)) => vocabulary.trie().singleton_token_set(token),
            (None, None) => allowed(&mut self.place.parser, vocabulary, sampling)?,
        };
        if self.place.bytes() > self.allowance_bytes {
            self.make_room()?;
        }
        if began.elapsed() > MASK_TIME {
            return Err(format!("one token takes over {MASK_TIME:?}; make it less ambiguous"));
        }
        Ok(Some(Mask(tokens.as_slice().into())))
    }

    fn accept(&mut self, token: u32) -> Result<(), String> {
        self.output.push(token);
        self.place.read(token, &self.start)
    }
}

impl Follower {
    /// A lexer keeps the states of every token that it has tried. Reading the output again leaves only those of the
    /// tokens that were drawn. What still does not fit is borrowed, with enough to spare for a while.
    fn make_room(&mut self) -> Result<(), String> {
        let vocabulary = &self.start.vocabulary;
        self.place = Place::new(&self.start);
        for &token in &self.output {
            vocabulary.refuel(&mut self.place.parser);
            self.place.read(token, &self.start)?;
        }
        let wanted_bytes = self.place.bytes() / 4 * 5 + GROWTH_BYTES / 2;
        if wanted_bytes > self.allowance_bytes {
            let loan_bytes = (wanted_bytes - self.allowance_bytes).next_multiple_of(GROWTH_BYTES);
            self.loans.push(vocabulary.reserve.try_lease(loan_bytes).ok_or_else(|| {
                let limit = self.allowance_bytes;
                format!("it has outgrown its {limit} bytes; simplify it, or raise `max_tokens` to reserve more")
            })?);
            self.allowance_bytes += loan_bytes;
        }
        Ok(())
    }
}

impl Place {
    fn new(start: &Start) -> Self {
        Self { parser: start.parser.deep_clone(), trigger: start.trigger.clone(), bridged: 0, chart_bytes: 0 }
    }

    fn bytes(&self) -> usize {
        lexer_bytes(&self.parser) + self.chart_bytes
    }

    fn read(&mut self, token: u32, start: &Start) -> Result<(), String> {
        let Start { bridge, vocabulary, .. } = start;
        let Some(trigger) = &mut self.trigger else {
            if self.bridged < bridge.len() {
                self.bridged += 1;
                return Ok(());
            }
            return self.parse(&vocabulary.trie().decode_raw(&[token]), token);
        };
        let Some(rest) = trigger.push(vocabulary.spelling(token)) else { return Ok(()) };
        self.trigger = None;
        if rest.is_empty() || !bridge.is_empty() { Ok(()) } else { self.parse(rest, INVALID_TOKEN) }
    }

    fn parse(&mut self, bytes: &[u8], token: u32) -> Result<(), String> {
        let before = self.parser.stats().clone();
        let backtrack = self.parser.apply_token(bytes, token).map_err(|error| error.to_string())?;
        self.chart_bytes += footprint::chart_bytes(&self.parser.stats().delta(&before), bytes.len());
        if backtrack > 0 { Err("a rule with `stop=` would take back text; use `suffix=`".to_owned()) } else { Ok(()) }
    }
}

/// An output that ended here would have no answer.
fn while_waiting(trigger: &Trigger, vocabulary: &Vocabulary, sampling: &Sampling) -> SimpleVob {
    let mut tokens = match trigger.is_under_way() {
        true => vocabulary.select(|token| !trigger.is_overshot_by(token)),
        false => SimpleVob::alloc_ones(vocabulary.trie().vocab_size()),
    };
    sampling.stop_tokens.iter().for_each(|&token| tokens.disallow_token(token));
    tokens
}

fn allowed(parser: &mut Parser, vocabulary: &Vocabulary, sampling: &Sampling) -> Result<SimpleVob, String> {
    let mut tokens = parser.compute_bias(vocabulary, &[]);
    if let Some(error) = parser.get_error() {
        return Err(format!("one token takes more work than the limit ({}); simplify it", error.message()));
    }
    // A stop token ends the choice, even one that is ordinary text.
    let may_end = parser.is_accepting();
    sampling.stop_tokens.iter().for_each(|&token| tokens.set(token as usize, may_end));
    if tokens.is_zero() { Err("it allows no token".to_owned()) } else { Ok(tokens) }
}
