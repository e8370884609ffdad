//! Grammars against a small vocabulary, in this process.

mod calls;
mod drafts;
mod language;
mod schemas;

use llguidance::toktrie::SimpleVob;
use serde_json::{Value, json};

use super::follower::Follower;
use super::vocabulary::Vocabulary;
use super::*;

/// After the 256 bytes: the end of a text, another special token, and then words.
const END: u32 = 256;
const CALL: u32 = 257;
const WORDS: [&str; 6] = [" hi", "\": \"", "예", "k>", ">{", "ab"];
/// The ids from here on pad the model's vocabulary.
const KNOWN: usize = 1990;
const VOCAB: usize = 2000;

fn words() -> Vec<Vec<u8>> {
    let named = ["</s>", "<call>"].into_iter().chain(WORDS).map(Vec::from);
    let mut words: Vec<_> = (0..=255).map(|byte| vec![byte]).chain(named).collect();
    let mut rng = fastrand::Rng::with_seed(0);
    while words.len() < KNOWN {
        let stem = String::from_iter((0..rng.usize(1..7)).map(|_| rng.char('a'..='f')));
        words.push(format!("{}{stem}{}", [" ", ""][rng.usize(..2)], rng.lowercase()).into());
    }
    words.resize(VOCAB, Vec::new());
    words
}

fn tokens(words: &[Vec<u8>]) -> Vec<(&[u8], bool)> {
    (0..).zip(words).map(|(token, word)| (word.as_slice(), token == END || token == CALL)).collect()
}

fn recipe(shape: Shape, after: Option<&str>) -> Recipe {
    Recipe {
        shape: Some(shape),
        calls: None,
        after: after.map(str::to_owned),
        bridge: Vec::new(),
        budget: None,
        stop_tokens: vec![END],
    }
}

#[derive(Clone)]
struct Walker<'a>(Follower, &'a Vocabulary);

impl<'a> Walker<'a> {
    fn new(vocabulary: &'a Vocabulary, shape: Shape, after: Option<&str>) -> Result<Self, String> {
        Ok(Self(Follower::compile(recipe(shape, after), vocabulary)?, vocabulary))
    }

    fn mask(&mut self) -> SimpleVob {
        self.0.mask(self.1).unwrap()
    }

    fn read(&mut self, token: u32) -> Result<(), String> {
        self.0.read(token, self.1)
    }

    /// After the bytes of `output`, as a token each, if they are allowed.
    fn follow(&self, output: &str) -> Option<Self> {
        let mut walker = self.clone();
        for token in output.bytes().map(u32::from) {
            walker.mask().is_allowed(token).then(|| walker.read(token).unwrap())?;
        }
        Some(walker)
    }

    /// Whether `output` may end there too.
    fn takes(&self, output: &str) -> bool {
        self.follow(output).is_some_and(|mut walker| walker.mask().is_allowed(END))
    }

    /// Any allowed token, `END` only where there is no other.
    fn draw(&mut self, rng: &mut fastrand::Rng) -> u32 {
        let mask = self.mask();
        let Some(token) = rng.choice(Vec::from_iter(mask.iter().filter(|&token| token != END))) else { return END };
        self.read(token).unwrap();
        token
    }
}

fn vocabulary() -> Vocabulary {
    Vocabulary::new(tokens(&words()))
}

fn schema(schema: Value) -> Shape {
    Shape::Json(schema.to_string())
}

fn grammar(text: impl Into<String>) -> Shape {
    Shape::Grammar(text.into())
}
