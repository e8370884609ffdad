//! The two helper processes behind the fence, and the `fence` line of the ledger.

use std::io;
use std::sync::Arc;

use plimsoll_fence::{Allowance, Fence};

use crate::Limits;
use crate::budget::{GRAMMAR_LANES, KIB, MIB, TEXT_LANES};

pub(crate) const TEXT: &str = "plimsoll-text";
pub(crate) const GRAMMAR: &str = "plimsoll-grammar";

const STACK_BYTES: u64 = 512 * KIB;

/// For each token of the vocabulary: what the tries keep, and the peak while they are built.
const TRIE_BYTES: u64 = 64;
const TRIE_BUILD_BYTES: u64 = 224;
/// What a parser typically keeps for each token that it has read.
const CHART_BYTES: u64 = 128;

/// The most memory that the helpers take together.
pub fn fence_bytes(limits: &Limits) -> u64 {
    let grammars = if limits.pools() { 0 } else { grammar_allowance(limits).resident_bytes() };
    text_allowance(limits).resident_bytes().saturating_add(grammars)
}

pub(crate) fn start_text(limits: &Limits) -> io::Result<Arc<Fence>> {
    Fence::new(TEXT, text_allowance(limits), Vec::new()).map(Arc::new)
}

pub(crate) fn start_grammar(limits: &Limits, setup: Vec<u8>) -> io::Result<Arc<Fence>> {
    Fence::new(GRAMMAR, grammar_allowance(limits), setup).map(Arc::new)
}

/// For compiled grammars and their parsers. What does not fit is made again when it is needed.
pub(crate) fn grammar_cache_bytes(limits: &Limits) -> u64 {
    let running = (limits.max_num_seqs as u64).saturating_mul(16 * KIB).saturating_add(limits.kv_tokens * CHART_BYTES);
    (grammar_call_bytes(limits) / 2).saturating_add(running)
}

fn text_allowance(limits: &Limits) -> Allowance {
    let call_bytes = limits.caps.fence_bytes.unwrap_or(2 * MIB + 6 * limits.portion_bytes() as u64);
    let (heap_bytes, call_time) = (with_slack(call_bytes), limits.caps.fence_time);
    Allowance { heap_bytes, call_bytes, call_time, lanes: TEXT_LANES, stack_bytes: STACK_BYTES }
}

fn grammar_allowance(limits: &Limits) -> Allowance {
    let (call_bytes, vocab) = (grammar_call_bytes(limits), limits.vocab as u64);
    let serving = with_slack(call_bytes)
        .saturating_add(grammar_cache_bytes(limits))
        .saturating_add(TRIE_BYTES * vocab + limits.draft_replies_bytes());
    let (heap_bytes, call_time) = (serving.max(with_slack(TRIE_BUILD_BYTES * vocab)), limits.caps.fence_time);
    // llguidance recurses as deep as a grammar's rules refer to each other.
    let stack_bytes = (call_bytes / 16).max(STACK_BYTES);
    Allowance { heap_bytes, call_bytes, call_time, lanes: GRAMMAR_LANES, stack_bytes }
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
