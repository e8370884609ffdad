//! The two helper processes behind the fence, and the `fence` line of the ledger.

use std::io;
use std::sync::Arc;

use plimsoll_fence::{Allowance, Fence};

use crate::budget::{GRAMMAR_LANES, KIB, MIB, TEXT_LANES};
use crate::shares::most;
use crate::{Limits, LoadError};

pub(crate) const TEXT: &str = "plimsoll-text";
pub(crate) const GRAMMAR: &str = "plimsoll-grammar";
/// It is on the `media` line, and starts only for a model that takes images.
pub(crate) const IMAGE: &str = "plimsoll-image";

const STACK_BYTES: u64 = 512 * KIB;

/// For each token of the vocabulary: what the tries keep, and the peak while they are built.
const TRIE_BYTES: u64 = 64;
const TRIE_BUILD_BYTES: u64 = 224;
/// What a parser typically keeps for each token that it has read.
const CHART_BYTES: u64 = 128;

/// The most memory that the helpers take together. All of a server's models share them.
pub fn fence_bytes(models: &[Limits]) -> u64 {
    let grammars = grammar_allowance(models).map_or(0, |allowance| allowance.resident_bytes());
    text_allowance(models).resident_bytes().saturating_add(grammars)
}

/// Renders every model's templates.
pub struct TextHelper(pub(crate) Arc<Fence>);

impl TextHelper {
    pub fn start(models: &[Limits]) -> Result<Self, LoadError> {
        Ok(Self(Arc::new(Fence::new(TEXT, text_allowance(models), Vec::new())?)))
    }
}

/// Models that pool need none.
pub(crate) fn start_grammar(models: &[Limits], setup: Vec<u8>) -> io::Result<Option<Arc<Fence>>> {
    grammar_allowance(models).map(|allowance| Fence::new(GRAMMAR, allowance, setup).map(Arc::new)).transpose()
}

/// For compiled grammars and their parsers. What does not fit is made again when it is needed.
pub(crate) fn grammar_cache_bytes(models: &[Limits]) -> u64 {
    let models = generating(models);
    let sequences: u64 = models.iter().map(|model| model.max_num_seqs as u64).sum();
    let running = sequences.saturating_mul(16 * KIB).saturating_add(most(&models, |it| it.kv_tokens) * CHART_BYTES);
    (most(&models, grammar_call_bytes) / 2).saturating_add(running)
}

fn generating(models: &[Limits]) -> Vec<Limits> {
    models.iter().filter(|model| !model.pools()).copied().collect()
}

fn text_allowance(models: &[Limits]) -> Allowance {
    let (caps, portion_bytes) = (models[0].caps, most(models, |model| model.portion_bytes() as u64));
    let call_bytes = caps.fence_bytes.unwrap_or(2 * MIB + 6 * portion_bytes);
    let (heap_bytes, call_time) = (with_slack(call_bytes), caps.fence_time);
    Allowance { heap_bytes, call_bytes, call_time, lanes: TEXT_LANES, stack_bytes: STACK_BYTES }
}

fn grammar_allowance(models: &[Limits]) -> Option<Allowance> {
    let models = generating(models);
    let (call_time, call_bytes) = (models.first()?.caps.fence_time, most(&models, grammar_call_bytes));
    let (all, largest) = (models.iter().map(|it| it.vocab as u64).sum::<u64>(), most(&models, |it| it.vocab as u64));
    let serving = with_slack(call_bytes)
        .saturating_add(grammar_cache_bytes(&models))
        .saturating_add(TRIE_BYTES * all + most(&models, Limits::draft_replies_bytes));
    // The tries are built one after another.
    let heap_bytes = serving.max(with_slack(TRIE_BUILD_BYTES * largest + TRIE_BYTES * (all - largest)));
    // llguidance recurses as deep as a grammar's rules refer to each other.
    let stack_bytes = (call_bytes / 16).max(STACK_BYTES);
    Some(Allowance { heap_bytes, call_bytes, call_time, lanes: GRAMMAR_LANES, stack_bytes })
}

/// Reading a whole output again is one call. A large model's server has room to match.
fn grammar_call_bytes(limits: &Limits) -> u64 {
    let default = 6 * MIB + 2 * CHART_BYTES * limits.max_model_len as u64 + limits.weight_bytes / 256;
    limits.caps.fence_bytes.unwrap_or(default)
}

/// For the gaps between blocks, and for small calls on the other lanes.
fn with_slack(bytes: u64) -> u64 {
    bytes.saturating_add(bytes / 8)
}
