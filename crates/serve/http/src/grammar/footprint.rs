//! The memory of structured outputs.
//!
//! The ledger has one term, for what all requests share. Compiling borrows the worker's scratch. A grammar and its
//! guides are part of their request's reservation, so a request waits until there is room for them.

use llguidance::api::ParserLimits;
use llguidance::earley::{Parser, ParserStats};

use crate::Limits;

/// For each token of the vocabulary: what the tries keep, and the peak while they are built.
pub const TRIE_BYTES: u64 = 64;
pub const TRIE_BUILD_BYTES: u64 = 192;

/// The lexer's work for one mask, and the most that a unit of it allocates. A guide is weighed after each mask, and
/// only one is at work, so the ledger has this once.
const MASK_FUEL: u64 = 96 << 10;
const FUEL_BYTES: u64 = 20;
pub const MASK_WORK_BYTES: u64 = MASK_FUEL * FUEL_BYTES;

/// What a request reserves for each guide's lexer to grow by, and for each token that it may read.
pub const GROWTH_BYTES: usize = 128 << 10;
const TOKEN_BYTES: usize = 256;
/// `max_tokens` defaults to the rest of the context, and that much for a long one would not fit among the replies.
const RESERVED_TOKENS: usize = 16 << 10;
/// A parser's fixed parts.
const PARSER_BYTES: usize = 32 << 10;

/// The term of the ledger's `front_end` line.
pub fn ledger_bytes(limits: &Limits) -> u64 {
    let vocab = limits.vocab as u64;
    // A cancelled request's masks live on in the step that runs, in one that a slower rank is leaving, and in the
    // message to remote ranks, whose words take up to five bytes.
    let masks = (limits.max_num_seqs as u64).saturating_mul(vocab.div_ceil(32) * (4 + 4 + 5));
    let serving = (TRIE_BYTES * vocab + MASK_WORK_BYTES + reserve_bytes(limits)).saturating_add(masks);
    serving.max((TRIE_BUILD_BYTES * vocab).saturating_sub(compile_bytes(limits)))
}

/// For guides that outgrow their reservations.
pub fn reserve_bytes(limits: &Limits) -> u64 {
    (768 << 10) + (8 << 10) * limits.max_num_seqs as u64
}

/// The peak of compiling one grammar. Time goes with it, so it stops growing with the worker's scratch.
pub fn compile_bytes(limits: &Limits) -> u64 {
    (limits.scratch_bytes() as u64).min(32 << 20)
}

/// The share of [`compile_bytes`] that a source may cost. The rest is the lexer's.
pub fn source_bytes(limits: &Limits) -> u64 {
    compile_bytes(limits) / 4 * 3
}

pub fn parser_limits(limits: &Limits) -> ParserLimits {
    ParserLimits {
        initial_lexer_fuel: (compile_bytes(limits) - source_bytes(limits)) / FUEL_BYTES,
        step_lexer_fuel: MASK_FUEL,
        // A grammar that goes letter by letter makes a few items at each node of the trie.
        step_max_items: 50_000 + 16 * limits.vocab,
        precompute_large_lexemes: false,
        ..ParserLimits::default()
    }
}

/// A grammar whose source cost `source_bytes`, with its first parser.
pub fn grammar_bytes(source_bytes: u64) -> usize {
    source_bytes as usize / 2
}

/// All but the lexer and the chart: lists that go with the grammar's size, and the last mask, twice.
pub fn fixed_bytes(source_bytes: u64, vocab: usize) -> usize {
    PARSER_BYTES + source_bytes as usize / 8 + vocab / 4
}

/// What a guide's lexer and chart may grow by before it must borrow.
pub fn allowance_bytes(max_tokens: usize) -> usize {
    GROWTH_BYTES + max_tokens.min(RESERVED_TOKENS) * TOKEN_BYTES
}

pub fn lexer_bytes(parser: &Parser) -> usize {
    parser.lexer_stats().num_bytes / 4 * 5
}

/// What is kept of a token of `bytes` that took the parser the work in `read`, in lists that may have just doubled.
pub fn chart_bytes(read: &ParserStats, bytes: usize) -> usize {
    2 * (18 * bytes + 8 * read.all_items + 112 * read.rows)
}
