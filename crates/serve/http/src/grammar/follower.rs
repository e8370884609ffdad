//! A compiled grammar, and the parser that follows one choice through it.
//!
//! Errors continue a sentence that starts with the field's name.

use std::sync::Arc;

use llguidance::Logger;
use llguidance::api::{GrammarInit, ParserLimits, TopLevelGrammar};
use llguidance::earley::{BiasComputer, Parser};
use llguidance::toktrie::{INVALID_TOKEN, SimpleVob};

use super::protocol::Recipe;
use super::source::to_lark;
use super::trigger::Trigger;
use super::vocabulary::Vocabulary;

/// Clones share a lexer, so what one output teaches it speeds up the others.
#[derive(Clone)]
pub struct Follower {
    parser: Parser,
    /// Until it fires.
    trigger: Option<Trigger>,
    bridge: Arc<[u32]>,
    /// Tokens of the bridge so far.
    bridged: usize,
    stop_tokens: Arc<[u32]>,
}

impl Follower {
    /// Before the first token.
    pub fn compile(
        Recipe { shape, after, bridge, stop_tokens }: Recipe,
        vocabulary: &Vocabulary,
    ) -> Result<Self, String> {
        // llguidance's own limits count the work that its caches have not saved, so they would make an output depend on
        // its company. The fence bounds the work instead.
        let unlimited = u32::MAX as usize;
        let limits = ParserLimits {
            max_items_in_row: unlimited,
            initial_lexer_fuel: unlimited as u64,
            step_lexer_fuel: unlimited as u64,
            step_max_items: unlimited,
            max_lexer_states: unlimited,
            max_grammar_size: unlimited,
            precompute_large_lexemes: false,
            verbose_errors: false,
        };
        let tokens = vocabulary.tokens();
        let mut parser = GrammarInit::Serialized(TopLevelGrammar::from_lark(to_lark(shape)?))
            .to_cgrammar(Some(tokens.clone()), &mut Logger::new(0, 0), limits.clone(), Vocabulary::extra_lexemes())
            .and_then(|grammar| Parser::new(tokens, grammar, limits, Arc::default()))
            .map_err(|error| format!("cannot be compiled: {}", cause(&format!("{error:#}"))))?;
        allowed(&mut parser, vocabulary, &stop_tokens)?;
        let (bridge, stop_tokens) = (bridge.into(), stop_tokens.into());
        Ok(Self { parser, trigger: after.map(Trigger::new), bridge, bridged: 0, stop_tokens })
    }

    /// The tokens that may come next.
    pub fn mask(&mut self, vocabulary: &Vocabulary) -> Result<SimpleVob, String> {
        match (&self.trigger, self.bridge.get(self.bridged)) {
            (Some(trigger), _) => Ok(while_waiting(trigger, vocabulary, &self.stop_tokens)),
            (None, Some(&token)) => Ok(vocabulary.trie().singleton_token_set(token)),
            (None, None) => allowed(&mut self.parser, vocabulary, &self.stop_tokens),
        }
    }

    pub fn read(&mut self, token: u32, vocabulary: &Vocabulary) -> Result<(), String> {
        let Some(trigger) = &mut self.trigger else {
            if self.bridged < self.bridge.len() {
                self.bridged += 1;
                return Ok(());
            }
            return self.parse(&vocabulary.trie().decode_raw(&[token]), token);
        };
        let Some(rest) = trigger.push(vocabulary.spelling(token)) else { return Ok(()) };
        self.trigger = None;
        if rest.is_empty() || !self.bridge.is_empty() { Ok(()) } else { self.parse(rest, INVALID_TOKEN) }
    }

    fn parse(&mut self, bytes: &[u8], token: u32) -> Result<(), String> {
        match self.parser.apply_token(bytes, token) {
            Ok(0) => Ok(()),
            Ok(_) => Err("has a rule with `stop=`, which would take back text; use `suffix=`".to_owned()),
            Err(error) => Err(format!("cannot be followed: {error}")),
        }
    }
}

/// An output that ended here would have no answer.
fn while_waiting(trigger: &Trigger, vocabulary: &Vocabulary, stop_tokens: &[u32]) -> SimpleVob {
    let mut tokens = match trigger.is_under_way() {
        true => vocabulary.select(|token| !trigger.is_overshot_by(token)),
        false => SimpleVob::alloc_ones(vocabulary.trie().vocab_size()),
    };
    for &token in stop_tokens {
        tokens.disallow_token(token);
    }
    tokens
}

fn allowed(parser: &mut Parser, vocabulary: &Vocabulary, stop_tokens: &[u32]) -> Result<SimpleVob, String> {
    let mut tokens = parser.compute_bias(vocabulary, &[]);
    if let Some(error) = parser.get_error() {
        return Err(format!("cannot be followed: {}", error.message()));
    }
    // A stop token ends the choice, even one that is ordinary text.
    let may_end = parser.is_accepting();
    for &token in stop_tokens {
        tokens.set(token as usize, may_end);
    }
    if tokens.is_zero() { Err("allows no token at this point of the output".to_owned()) } else { Ok(tokens) }
}

/// Without the lines that llguidance quotes, which are of our Lark and not of what the user sent.
fn cause(error: &str) -> String {
    let is_quoted =
        |line: &str| line.trim_start().trim_start_matches(|it: char| it.is_ascii_digit()).trim_start().starts_with('|');
    error.lines().filter(|line| !is_quoted(line)).map(str::trim).collect::<Vec<_>>().join(" ")
}
