//! Taking a draft's tokens back from a parser.

use llguidance::earley::{BiasComputer, Parser, ParserRecognizer};
use llguidance::toktrie::{SimpleVob, TokTrie};

use super::vocabulary::Vocabulary;

/// A place in an output, to which its parser can return.
pub struct ParserMark<'a> {
    bytes: usize,
    /// The parser's mask there, unless it had read nothing yet.
    mask: Option<KnownMask<'a>>,
}

struct KnownMask<'a> {
    tokens: SimpleVob,
    trie: &'a TokTrie,
}

impl<'a> ParserMark<'a> {
    /// It is not for a Lark grammar with `stop=` or `max_tokens=`.
    pub fn is_supported(parser: &Parser) -> bool {
        parser.grammar().lexer_spec().can_rollback()
    }

    /// A parser that has read anything must have just computed its mask, which it then remembers.
    pub fn new(parser: &mut Parser, vocabulary: &'a Vocabulary) -> Self {
        let (bytes, trie) = (parser.get_bytes().len(), vocabulary.trie());
        Self { bytes, mask: (bytes > 0).then(|| KnownMask { tokens: parser.compute_bias(vocabulary, &[]), trie }) }
    }

    pub fn restore(self, parser: &mut Parser) -> Result<(), String> {
        if let Some(error) = parser.get_error() {
            return Err(format!("cannot be followed: {}", error.message()));
        }
        let drafted = parser.get_bytes().len() - self.bytes;
        parser.rollback(drafted).map_err(|error| format!("cannot take back a draft: {error}"))?;
        // The parser remembers its last mask by the number of its row, which another row may now get. It is given back
        // the mask that it had, so that a long string still costs one walk of the vocabulary.
        parser.invalidate_bias_cache();
        if let Some(mask) = self.mask {
            parser.compute_bias(&mask, &[]);
        }
        Ok(())
    }
}

impl BiasComputer for KnownMask<'_> {
    fn compute_bias(&self, _parser: &mut ParserRecognizer<'_>, _start: &[u8]) -> SimpleVob {
        self.tokens.clone()
    }

    fn trie(&self) -> &TokTrie {
        self.trie
    }
}
