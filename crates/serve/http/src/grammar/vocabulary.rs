//! The model's tokens as a trie, which a parser walks to find those that it would take.

use std::sync::Arc;

use llguidance::earley::{BiasComputer, Parser, ParserRecognizer};
use llguidance::toktrie::{ApproximateTokEnv, INVALID_TOKEN, SimpleVob, TokEnv, TokRxInfo, TokTrie};

use super::footprint;
use crate::pool::Pool;
use crate::{Limits, Text};

/// Nearly every token is a short run of characters that a JSON string holds unescaped.
const PLAIN_CHARACTERS: usize = 16;
/// The lexer's fuel for proving that it takes any such run.
const PROOF_FUEL: u64 = 1000;
/// Stands for the bytes that a mask's tokens must start with, of which a real mask has none.
const NO_MASK: &[u8] = b"-";

/// Built at the first request that needs it.
pub struct Vocabulary {
    tokens: TokEnv,
    /// Inside a string these are all allowed at once, and only `others` is walked. llguidance's own slicer does the
    /// same, but keeps four whole tries to this one.
    plain: SimpleVob,
    others: TokTrie,
    /// For guides that outgrow what their requests have reserved.
    pub(super) reserve: Pool,
}

impl Vocabulary {
    pub(super) fn new(text: &Text, limits: &Limits) -> Self {
        let words: Vec<_> = (0..limits.vocab as u32).map(|token| word(text, token)).collect();
        // Which tokens end an output is up to each request.
        let trie = TokTrie::from(&TokRxInfo::new(limits.vocab as u32, INVALID_TOKEN), &words);
        let mut plain = trie.alloc_token_set();
        words.into_iter().enumerate().for_each(|(token, word)| plain.set(token, is_plain(&word)));
        // Both are built with room to spare, which their copies lack.
        let (others, trie) = (trie.filter(&plain.negated()).clone(), trie.clone());
        let reserve = Pool::new(footprint::reserve_bytes(limits));
        Self { tokens: Arc::new(ApproximateTokEnv::new(trie)), plain, others, reserve }
    }

    pub(super) fn tokens(&self) -> TokEnv {
        self.tokens.clone()
    }

    /// What every grammar must be compiled with: the plain runs, as lexeme 0.
    pub(super) fn extra_lexemes() -> Vec<String> {
        vec![format!(r#"[^"\\\x00-\x1F\x7F]{{1,{PLAIN_CHARACTERS}}}"#)]
    }

    /// The tokens whose spellings pass a test.
    pub(super) fn select(&self, passes: impl Fn(&[u8]) -> bool) -> SimpleVob {
        let mut tokens = self.trie().alloc_token_set();
        (0..tokens.len()).for_each(|token| tokens.set(token, passes(self.spelling(token as u32))));
        tokens
    }

    /// Only a mask gives a lexer new fuel, so this asks for one that tries no token and is not cached.
    pub(super) fn refuel(&self, parser: &mut Parser) {
        parser.compute_bias(self, NO_MASK);
    }

    /// The text of any token, special or not.
    pub(super) fn spelling(&self, token: u32) -> &[u8] {
        let word = self.trie().token(token);
        word.strip_prefix(&[TokTrie::SPECIAL_TOKEN_MARKER]).unwrap_or(word)
    }
}

impl BiasComputer for Vocabulary {
    fn compute_bias(&self, parser: &mut ParserRecognizer<'_>, start: &[u8]) -> SimpleVob {
        if start == NO_MASK {
            return self.trie().alloc_token_set();
        }
        let (state, lexer) = (parser.lexer_state(), parser.lexer_mut());
        let takes_plain =
            lexer.subsume_possible(state) && lexer.check_subsume(state, 0, PROOF_FUEL, None).unwrap_or(false);
        let (mut allowed, rest) =
            if takes_plain { (self.plain.clone(), &self.others) } else { (self.trie().alloc_token_set(), self.trie()) };
        rest.add_bias(parser, &mut allowed, &[]);
        allowed
    }

    fn trie(&self) -> &TokTrie {
        self.tokens.tok_trie()
    }
}

/// A marker keeps a special token from passing for its spelling. An empty word is never allowed.
fn word(text: &Text, token: u32) -> Vec<u8> {
    match text.spellings.bytes(token) {
        [] | [TokTrie::SPECIAL_TOKEN_MARKER, ..] => Vec::new(),
        bytes if text.spellings.is_special(token) || text.eos_tokens.contains(&token) => {
            [&[TokTrie::SPECIAL_TOKEN_MARKER], bytes].concat()
        }
        bytes => bytes.to_vec(),
    }
}

fn is_plain(word: &[u8]) -> bool {
    let escaped = |letter: char| letter.is_ascii_control() || matches!(letter, '"' | '\\');
    str::from_utf8(word)
        .is_ok_and(|word| (1..=PLAIN_CHARACTERS).contains(&word.chars().count()) && !word.contains(escaped))
}
