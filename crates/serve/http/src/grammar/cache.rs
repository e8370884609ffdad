//! The grammar helper: compiled grammars and their parsers, of which the least recently used are dropped.

use std::collections::{HashMap, VecDeque};
use std::time::Instant;

use llguidance::toktrie::SimpleVob;
use parking_lot::Mutex;
use plimsoll_fence::helper::growth_bytes;

use super::follower::Follower;
use super::protocol::{GrammarQuery, GrammarSetup, OutputTail, Ruling, encode};
use super::vocabulary::Vocabulary;

const COMPLAINT_BYTES: usize = 1024;

struct GrammarCache {
    vocabularies: Vec<Vocabulary>,
    capacity_bytes: isize,
    /// The most recently used is last. One that a lane is working on is not here.
    entries: Mutex<VecDeque<CachedGrammar>>,
}

/// One grammar. The server asks about it on one lane at a time.
struct CachedGrammar {
    key: u128,
    start: Follower,
    slots: HashMap<usize, Slot>,
    /// What the calls that used it have left allocated.
    bytes: isize,
}

struct Slot {
    choice: u64,
    tokens: usize,
    follower: Follower,
}

/// The function that answers each [`GrammarQuery`].
pub fn service(setup: Vec<u8>) -> impl Fn(Vec<u8>) -> Vec<u8> {
    let GrammarSetup { cache_bytes, vocabularies } = postcard::from_bytes(&setup).expect("the server sends a setup");
    let build = |tokens| Vocabulary::new(postcard::from_bytes(tokens).expect("the server sends vocabularies"));
    let (vocabularies, capacity_bytes) = (vocabularies.into_iter().map(build).collect(), cache_bytes.try_into());
    let cache =
        GrammarCache { vocabularies, capacity_bytes: capacity_bytes.unwrap_or(isize::MAX), entries: Mutex::default() };
    move |question| match cache.masks(&question) {
        Ok(Some(masks)) => encode_masks(&masks),
        Ok(None) => encode(&Ruling::Unknown),
        Err(complaint) => encode(&Ruling::Complaint(&complaint[..complaint.floor_char_boundary(COMPLAINT_BYTES)])),
    }
}

/// At its final size, since a list that doubles would take more than the plan has for it.
fn encode_masks(masks: &[SimpleVob]) -> Vec<u8> {
    const FRAMING_BYTES: usize = 8;
    let masks = Vec::from_iter(masks.iter().map(|mask| bytemuck::cast_slice::<_, u8>(mask.as_slice())));
    let message = Vec::with_capacity(masks.iter().map(|mask| FRAMING_BYTES + mask.len()).sum());
    postcard::to_extend(&Ruling::Masks(masks), message).expect("a list takes any bytes")
}

impl GrammarCache {
    /// After a complaint the entry is dropped, since its lexer may be in a state of error.
    fn masks(&self, question: &[u8]) -> Result<Option<Vec<SimpleVob>>, String> {
        let before = growth_bytes();
        let GrammarQuery { vocabulary, key, recipe, output } =
            postcard::from_bytes(question).expect("the server sends questions");
        let vocabulary = &self.vocabularies[vocabulary];
        let mut entry = match (self.take(key), recipe) {
            (Some(entry), _) => entry,
            (None, None) => return Ok(None),
            (None, Some(recipe)) => {
                let recipe = postcard::from_bytes(recipe).expect("the server sends recipes");
                CachedGrammar { key, start: Follower::compile(recipe, vocabulary)?, slots: HashMap::new(), bytes: 0 }
            }
        };
        let masks = match output {
            Some(output) => entry.follow(output, vocabulary)?,
            None => Some(vec![entry.start.mask(vocabulary)?]),
        };
        let leaving: usize = masks.iter().flatten().map(|mask| size_of_val(mask) + size_of_val(mask.as_slice())).sum();
        entry.bytes += growth_bytes() - before - leaving as isize;
        self.keep(entry);
        Ok(masks)
    }

    fn take(&self, key: u128) -> Option<CachedGrammar> {
        let mut entries = self.entries.lock();
        let index = entries.iter().rposition(|entry| entry.key == key)?;
        entries.remove(index)
    }

    fn keep(&self, entry: CachedGrammar) {
        if entry.bytes > self.capacity_bytes {
            return;
        }
        let mut entries = self.entries.lock();
        entries.push_back(entry);
        let mut bytes: isize = entries.iter().map(|entry| entry.bytes).sum();
        while bytes > self.capacity_bytes
            && let Some(oldest) = entries.pop_front()
        {
            bytes -= oldest.bytes;
        }
    }
}

impl CachedGrammar {
    fn follow(&mut self, output: OutputTail, vocabulary: &Vocabulary) -> Result<Option<Vec<SimpleVob>>, String> {
        let OutputTail { slot, choice, known, tokens, draft } = output;
        let began = Instant::now();
        if known == 0 {
            self.slots.insert(slot, Slot { choice, tokens: 0, follower: self.start.clone() });
        }
        let Some(slot) = self.slots.get_mut(&slot).filter(|slot| (slot.choice, slot.tokens) == (choice, known)) else {
            return Ok(None);
        };
        slot.tokens += tokens.len();
        for token in tokens {
            slot.follower.read(token, vocabulary)?;
        }
        // The next mask is expected to take as long as the last.
        let mut last = began;
        let has_time = || {
            let now = Instant::now();
            (now - began) + (now - std::mem::replace(&mut last, now)) < draft.time
        };
        slot.follower.masks(&draft.tokens, has_time, vocabulary).map(Some)
    }
}
