//! A compiled grammar, and the parser that follows one choice through it.
//!
//! Errors continue a sentence that starts with the field's name.

use std::sync::Arc;

use llguidance::Logger;
use llguidance::api::{GrammarInit, ParserLimits, TopLevelGrammar};
use llguidance::earley::{BiasComputer, Parser};
use llguidance::toktrie::{INVALID_TOKEN, SimpleVob};
use plimsoll_parsers::ToolFormat;

use super::Shape;
use super::call_sets::CallSets;
use super::calls::{self, ANSWER, BARE, FIRST_OPENER};
use super::protocol::Recipe;
use super::rollback::ParserMark;
use super::source::to_lark;
use super::thinking::Meter;
use super::trigger::Trigger;
use super::unique::UniqueItems;
use super::vocabulary::Vocabulary;

/// Clones share a lexer, so what one output teaches it speeds up the others.
#[derive(Clone)]
pub struct Follower {
    rules: Arc<SpecialTokens>,
    stage: Mode,
    /// `None` where only the reasoning is limited.
    parser: Option<Parser>,
    /// Each starts a call, wherever the output is free.
    openers: Vec<Trigger>,
    meter: Option<Meter>,
    unique: Option<UniqueItems>,
    call_sets: Option<CallSets>,
}

struct SpecialTokens {
    bridge: Vec<u32>,
    stop_tokens: Vec<u32>,
    has_shape: bool,
    /// The grammar is one of `calls`.
    has_entrances: bool,
    may_call_bare: bool,
}

#[derive(Clone)]
enum Mode {
    /// Free, until this text.
    Waiting(Trigger),
    /// After this many tokens of the bridge.
    Bridge(usize),
    /// Free. So far the answer is blank, or not.
    Free {
        is_blank: bool,
    },
    Parsing,
}

impl Follower {
    /// Before the first token.
    pub fn compile(recipe: Recipe, vocabulary: &Vocabulary) -> Result<Self, String> {
        let Recipe { shape, calls, after, bridge, budget, stop_tokens } = recipe;
        let (has_shape, has_entrances) = (shape.is_some(), calls.is_some());
        let call_sets = match (&calls, &shape) {
            (Some(rules), _) => CallSets::of(&rules.functions, rules.format),
            (None, Some(Shape::Calls { functions, .. })) => CallSets::of(functions, ToolFormat::Granite),
            _ => None,
        };
        let unique = match &shape {
            Some(Shape::Json(json)) => serde_json::from_str(json).ok().and_then(UniqueItems::of),
            _ => None,
        };
        let answer = shape.map(to_lark).transpose()?;
        let (lark, openers) = match &calls {
            Some(rules) => {
                let answer = answer.as_deref().and_then(|lark| lark.strip_prefix("start: ")).map(str::to_owned);
                let (lark, openers) = calls::grammar(rules, answer, after.is_some(), vocabulary)?;
                (Some(lark), openers)
            }
            None => (answer, Vec::new()),
        };
        let mut parser = lark.map(|lark| parser(lark, vocabulary)).transpose()?;
        if let Some(parser) = parser.as_mut().filter(|_| !has_entrances) {
            allowed(parser, vocabulary, &stop_tokens)?;
        }
        let may_call_bare = calls.is_some_and(|rules| rules.format.may_be_bare());
        let mut follower = Self {
            rules: Arc::new(SpecialTokens { bridge, stop_tokens, has_shape, has_entrances, may_call_bare }),
            stage: Mode::Parsing,
            parser,
            openers: openers.into_iter().map(|opener| Trigger::new(opener.to_owned())).collect(),
            meter: budget.map(|(budget, closing)| Meter::new(budget, closing)),
            unique,
            call_sets,
        };
        match after {
            Some(text) => follower.stage = Mode::Waiting(Trigger::new(text)),
            None => follower.cross_bridge(0)?,
        }
        Ok(follower)
    }

    /// The tokens that may come next.
    pub fn mask(&mut self, vocabulary: &Vocabulary) -> Result<SimpleVob, String> {
        let (trie, rules) = (vocabulary.trie(), self.rules.clone());
        let mut tokens = match (&self.stage, self.meter.as_ref().and_then(Meter::forced_token)) {
            (&Mode::Bridge(crossed), _) => return Ok(trie.singleton_token_set(rules.bridge[crossed])),
            (Mode::Waiting(_) | Mode::Free { .. }, Some(token)) => return Ok(trie.singleton_token_set(token)),
            (Mode::Waiting(_) | Mode::Free { .. }, None) => self.free_tokens(vocabulary),
            (Mode::Parsing, _) => allowed(self.parser(), vocabulary, &rules.stop_tokens)?,
        };
        let in_call = self.call_sets.as_ref().and_then(CallSets::json);
        if let Some(unique) = in_call.or(self.unique.as_ref()).filter(|unique| unique.is_in_set()) {
            for token in tokens.clone().iter().filter(|&token| unique.rules_out(vocabulary.spelling(token))) {
                tokens.disallow_token(token);
            }
            if tokens.is_zero() {
                return Err("has `uniqueItems`, and the list can go on only with an item that it has already".into());
            }
        }
        Ok(tokens)
    }

    /// [`Self::mask`], and the mask after each token of `draft`, for as long as those are allowed and `has_time`. It
    /// does not move past the draft. After an error it is of no more use.
    pub fn masks(
        &mut self,
        draft: &[u32],
        mut has_time: impl FnMut() -> bool,
        vocabulary: &Vocabulary,
    ) -> Result<Vec<SimpleVob>, String> {
        let mut masks = vec![self.mask(vocabulary)?];
        let mut goes_on = |follower: &Self, mask: &SimpleVob, token: u32| {
            let is_allowed = (token as usize) < mask.len() && mask.is_allowed(token);
            is_allowed && !follower.rules.stop_tokens.contains(&token) && has_time()
        };
        let can_return = self.parser.as_ref().is_none_or(ParserMark::is_supported);
        if !(can_return && draft.first().is_some_and(|&token| goes_on(self, &masks[0], token))) {
            return Ok(masks);
        }
        // The parser grows with the output, so it is lent and rolled back. The rest is small, and is copied.
        let mut parser = self.parser.take();
        let mark = parser.as_mut().map(|parser| ParserMark::new(parser, vocabulary));
        let mut trial = Self { parser, ..self.clone() };
        for (index, &token) in draft.iter().enumerate() {
            if index > 0 && !goes_on(self, &masks[index], token) {
                break;
            }
            trial.read(token, vocabulary)?;
            // A dead end is a fault only if the output gets there.
            let Ok(mask) = trial.mask(vocabulary) else { break };
            masks.push(mask);
        }
        self.parser = trial.parser;
        if let Some(mark) = mark {
            mark.restore(self.parser())?;
        }
        masks.shrink_to_fit();
        Ok(masks)
    }

    pub fn read(&mut self, token: u32, vocabulary: &Vocabulary) -> Result<(), String> {
        let spelling = vocabulary.spelling(token);
        if let Some(meter) = &mut self.meter {
            meter.read(token, spelling);
        }
        match self.stage {
            Mode::Parsing => {
                self.read_sets(spelling);
                self.parse(&vocabulary.trie().decode_raw(&[token]), token)
            }
            Mode::Bridge(crossed) => self.cross_bridge(crossed + 1),
            Mode::Waiting(_) | Mode::Free { .. } => self.read_free(spelling),
        }
    }

    /// A token that ends the free text and goes on must go on as the grammar allows.
    fn free_tokens(&self, vocabulary: &Vocabulary) -> SimpleVob {
        let waited = if let Mode::Waiting(trigger) = &self.stage { Some(trigger) } else { None };
        let under_way = Vec::from_iter(self.openers.iter().chain(waited).filter(|trigger| trigger.is_under_way()));
        let may_be_bare = self.rules.may_call_bare && matches!(self.stage, Mode::Free { is_blank: true });
        let goes_on = |token: &[u8]| {
            (may_be_bare && starts_bare_call(token)) || under_way.iter().any(|trigger| trigger.is_overshot_by(token))
        };
        let mut tokens = match may_be_bare || !under_way.is_empty() {
            true => vocabulary.select(|token| !goes_on(token) || self.takes_overshoot(token)),
            false => SimpleVob::alloc_ones(vocabulary.trie().vocab_size()),
        };
        // An output that ended here would have no answer.
        if self.rules.has_shape {
            for &token in &self.rules.stop_tokens {
                tokens.disallow_token(token);
            }
        }
        tokens
    }

    fn takes_overshoot(&self, spelling: &[u8]) -> bool {
        let mut trial = self.clone();
        trial.read_free(spelling).is_ok() && !matches!(trial.stage, Mode::Bridge(_))
    }

    fn read_free(&mut self, spelling: &[u8]) -> Result<(), String> {
        let fired = (FIRST_OPENER..).zip(&mut self.openers).filter_map(|(digit, it)| Some((digit, it.push(spelling)?)));
        if let Some((digit, rest)) = fired.max_by_key(|(_, rest)| rest.len()) {
            let opener = self.openers[usize::from(digit - FIRST_OPENER)].text();
            self.call_sets.iter_mut().for_each(|sets| sets.read(opener));
            return self.enter(digit, rest);
        }
        match &mut self.stage {
            Mode::Waiting(trigger) => {
                let Some(rest) = trigger.push(spelling) else { return Ok(()) };
                self.cross_bridge(0)?;
                match self.stage {
                    Mode::Parsing if !rest.is_empty() => {
                        self.read_sets(rest);
                        self.parse(rest, INVALID_TOKEN)
                    }
                    _ => Ok(()),
                }
            }
            Mode::Free { is_blank: true } if self.rules.may_call_bare && starts_bare_call(spelling) => {
                self.enter(BARE, spelling)
            }
            Mode::Free { is_blank } => {
                *is_blank &= spelling.trim_ascii().is_empty();
                Ok(())
            }
            Mode::Bridge(_) | Mode::Parsing => unreachable!("the output is free"),
        }
    }

    /// Stands after that many tokens of the bridge, and at its end starts the answer.
    fn cross_bridge(&mut self, crossed: usize) -> Result<(), String> {
        self.stage = match *self.rules {
            _ if crossed < self.rules.bridge.len() => Mode::Bridge(crossed),
            SpecialTokens { has_shape: false, .. } => Mode::Free { is_blank: true },
            SpecialTokens { has_entrances: false, .. } => Mode::Parsing,
            _ => return self.enter(ANSWER, &[]),
        };
        Ok(())
    }

    fn enter(&mut self, entrance: u8, rest: &[u8]) -> Result<(), String> {
        self.stage = Mode::Parsing;
        self.unique.take_if(|_| entrance != ANSWER);
        self.read_sets(rest);
        self.parse(&[&[entrance], rest].concat(), INVALID_TOKEN)
    }

    fn read_sets(&mut self, spelling: &[u8]) {
        if let Some(unique) = &mut self.unique {
            unique.read(spelling);
        }
        if let Some(sets) = &mut self.call_sets {
            sets.read(spelling);
        }
    }

    fn parse(&mut self, bytes: &[u8], token: u32) -> Result<(), String> {
        match self.parser().apply_token(bytes, token) {
            Ok(0) => Ok(()),
            Ok(_) => Err("has a rule with `stop=`, which would take back text; use `suffix=`".to_owned()),
            Err(error) => Err(format!("cannot be followed: {error}")),
        }
    }

    fn parser(&mut self) -> &mut Parser {
        self.parser.as_mut().expect("only a shape or a call leads to parsing")
    }
}

fn parser(lark: String, vocabulary: &Vocabulary) -> Result<Parser, String> {
    // llguidance's own limits count the work that its caches have not saved, so they would make an output depend on its
    // company. The fence bounds the work instead.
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
    let tokens = vocabulary.tokens.clone();
    GrammarInit::Serialized(TopLevelGrammar::from_lark(lark))
        .to_cgrammar(Some(tokens.clone()), &mut Logger::new(0, 0), limits.clone(), Vocabulary::extra_lexemes())
        .and_then(|grammar| Parser::new(tokens, grammar, limits, Arc::default()))
        .map_err(|error| format!("cannot be compiled: {}", cause(&format!("{error:#}"))))
}

/// In formats whose calls need no opener, any answer that starts like JSON is read as one.
fn starts_bare_call(token: &[u8]) -> bool {
    matches!(token.trim_ascii_start().first(), Some(b'{' | b'['))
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
