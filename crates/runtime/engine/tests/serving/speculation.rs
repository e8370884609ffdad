//! Drafts change no output, and each kind of drafter is given what it needs.

use std::sync::Arc;

use fastrand::Rng;
use plimsoll_engine::{DraftOptions, EngineOptions, Handle};
use plimsoll_request::{Engine, Request, Sampling};
use plimsoll_scheduler::DrafterKind::{Assistant, Features, Lagging, Tokens};
use plimsoll_scheduler::{Config, DraftLimits, DrafterKind, GroupKind};

use crate::client::{call, ranks};
use crate::fake::engine::{generation, start_drafting};
use crate::fake::{Drafting, VOCAB, request};
use crate::outputs::{config, serve, traffic};

const KINDS: [Option<DrafterKind>; 5] = [None, Some(Lagging), Some(Tokens), Some(Features), Some(Assistant)];

/// Random limits, with a drafter of the seed's kind.
pub fn drafting_config(seed: u64, rng: &mut Rng) -> Config {
    let drafter = KINDS[seed as usize % KINDS.len()];
    let suits = |config: &Config| match drafter {
        Some(Lagging) => config.groups == [GroupKind::Full],
        Some(Assistant) => !config.groups.contains(&GroupKind::State),
        _ => true,
    };
    let config = std::iter::repeat_with(|| config(rng)).find(suits).unwrap();
    Config { speculation: DraftLimits { draft_tokens: rng.u32(1..8), draws: rng.u32(4..33), drafter }, ..config }
}

pub fn engine(config: &Config, drafting: Drafting, adapts: bool) -> Handle {
    let drafts = DraftOptions { adapts, ..DraftOptions::default() };
    let ranks = ranks(config, 2, |_, fake| fake.drafting = drafting);
    start_drafting(generation(config.clone()), ranks, drafts, EngineOptions::default())
}

/// The tokens that were drafted, and those of them that were accepted.
pub fn counts(engine: &Handle) -> [u64; 2] {
    let drafts = engine.stats().drafts;
    [drafts.drafted, drafts.accepted].map(|counts| counts.iter().sum())
}

#[test]
fn outputs_match_the_reference_whatever_is_drafted() {
    let (mut totals, mut preemptions) = ([[0; 2]; KINDS.len()], 0);
    for seed in 0..80 {
        println!("seed {seed}");
        let rng = &mut Rng::with_seed(seed);
        let config = drafting_config(seed, rng);
        let (engine, requests) = (engine(&config, Drafting::Erring, seed % 4 == 0), traffic(rng, &config));
        // Its blocks are given to others while the drafter may still be filling them.
        let cancelled = call(&engine, &Request { choices: 2, ..request(requests[0].prompt.to_vec(), 30) });
        cancelled.events.iter().take(seed as usize % 7).for_each(drop);
        drop(cancelled.ticket);
        serve(&engine, &config, &requests);
        cancelled.events.iter().for_each(drop);
        let stats = engine.stats();
        assert_eq!((stats.running, stats.waiting, stats.kv_blocks_used), (0, 0, 0));
        preemptions += stats.preemptions;
        totals[seed as usize % KINDS.len()].iter_mut().zip(counts(&engine)).for_each(|(total, count)| *total += count);
        engine.shutdown();
    }
    assert!(totals.iter().all(|&[drafted, accepted]| accepted > 0 && drafted > accepted + 100), "{totals:?}");
    assert!(preemptions > 100, "{preemptions} preemptions");
}

/// The fake drafter is right only if it gets the right tokens, features, positions, blocks and noise.
#[test]
fn a_drafter_that_knows_the_model_has_every_token_accepted() {
    let mut totals = [0; KINDS.len()];
    for seed in (0..80).filter(|seed| seed % KINDS.len() as u64 > 0) {
        let rng = &mut Rng::with_seed(seed);
        let config = drafting_config(seed, rng);
        let unruled = |request: Request| {
            let sampling = Sampling { presence_penalty: 0.0, ..Sampling::clone(&request.sampling) };
            Request { sampling: Arc::new(sampling), ..request }
        };
        let requests = Vec::from_iter(traffic(rng, &config).into_iter().map(unruled));
        let engine = engine(&config, Drafting::Exact, false);
        serve(&engine, &config, &requests);
        let [drafted, accepted] = counts(&engine);
        assert_eq!(drafted, accepted, "seed {seed}: {config:?}");
        totals[seed as usize % KINDS.len()] += accepted;
        engine.shutdown();
    }
    assert!(totals[1..].iter().all(|&accepted| accepted > 500), "{totals:?}");
}

#[test]
fn a_drafter_with_its_own_ids_is_translated() {
    let speculation = DraftLimits { draft_tokens: 3, draws: 32, drafter: Some(Features) };
    let config = Config { speculation, max_num_batched_tokens: 64, ..config(&mut Rng::with_seed(1)) };
    let token_map = Some((0..VOCAB as u32).rev().collect());
    let drafts = DraftOptions { adapts: false, token_map, ..DraftOptions::default() };
    let ranks = ranks(&config, 1, |_, fake| fake.drafting = Drafting::Reversed);
    let engine = start_drafting(generation(config.clone()), ranks, drafts, EngineOptions::default());
    serve(&engine, &config, &[request(0..5, 41)]);
    assert_eq!(counts(&engine), [30, 30]);
}
