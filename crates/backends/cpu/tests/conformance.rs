//! The kernels against the reference, and the bits that nothing may change.

use plimsoll_conformance::{KernelCase, Scale, StepScript, cases, error, packed_cases, random_graph, stored_cases};
use plimsoll_cpu::Path;
use plimsoll_cpu::selftest::{CpuHarness, LENGTHS, expected};
use plimsoll_graph::{Graph, Op, WeightType};

fn all_cases() -> impl Iterator<Item = KernelCase> {
    cases(Scale::Awkward).into_iter().chain(packed_cases(Scale::Awkward)).chain(stored_cases(Scale::Awkward))
}

fn bits(setup: CpuHarness, graph: &Graph, lengths: &[usize]) -> Vec<u32> {
    let logits = setup.logits(graph, &StepScript::sequences(lengths, graph.vocab)).unwrap().concat().concat();
    assert!(logits.iter().all(|logit| logit.is_finite()), "poison was read: {setup:?}");
    logits.into_iter().map(f32::to_bits).collect()
}

#[test]
fn every_kernel_agrees_with_the_reference_on_every_path() {
    for case in all_cases() {
        for path in Path::available() {
            let setup = CpuHarness::new(path, 2);
            let error = setup.error(&case.graph, &expected(&case.graph, path.half())).unwrap();
            assert!(error <= setup.tolerance(&case), "{} on {}: {error}", case.name, path.name());
        }
    }
}

#[test]
fn company_chunking_and_threads_change_no_bit_of_any_kernel() {
    for case in all_cases() {
        for path in Path::available() {
            let alone = bits(CpuHarness { step_tokens: 1, ..CpuHarness::new(path, 1) }, &case.graph, &LENGTHS);
            for (threads, step_tokens) in [(2, 37), (3, 400)] {
                let setup = CpuHarness { step_tokens, seed: threads as u64, ..CpuHarness::new(path, threads) };
                assert!(bits(setup, &case.graph, &LENGTHS) == alone, "{}: {setup:?}", case.name);
            }
        }
    }
}

#[test]
fn drafts_that_are_taken_back_change_no_bit() {
    for (seed, case) in (0..).zip(cases(Scale::Awkward)).filter(|(_, case)| !case.graph.states.is_empty()) {
        for (path, draft_tokens) in Path::available().into_iter().zip([20, 3, 1]) {
            let setup = CpuHarness { seed, ..CpuHarness::new(path, 2) };
            let drafting = case.graph.clone().with_drafts(draft_tokens);
            assert!(bits(setup, &drafting, &LENGTHS) == bits(setup, &case.graph, &LENGTHS), "{}: {setup:?}", case.name);
        }
    }
}

#[test]
fn a_draft_or_a_short_chunk_may_share_its_context_among_more_threads_than_heads() {
    let attends = |case: &KernelCase| case.graph.nodes.iter().any(|node| matches!(node.op, Op::Attention(_)));
    for (seed, case) in (0..).zip(cases(Scale::Awkward).into_iter().filter(attends)) {
        let path = Path::available()[0];
        let alone = bits(CpuHarness::new(path, 1), &case.graph, &[560]);
        let setup = CpuHarness { seed, step_tokens: 21, ..CpuHarness::new(path, 7) };
        assert!(bits(setup, &case.graph.clone().with_drafts(8), &[560]) == alone, "{}: {setup:?}", case.name);
    }
}

#[test]
fn reuse_and_fusion_change_no_bit_of_a_random_graph() {
    let paths = Path::available();
    for seed in 0..150 {
        let (graph, path) = (random_graph(seed), paths[seed as usize % paths.len()]);
        let setup = CpuHarness { ranks: 1 + seed as usize % 2, step_tokens: 24, seed, ..CpuHarness::new(path, 1) };
        let plain = bits(CpuHarness { fuse: false, in_place: false, ..setup }, &graph, &[3, 40]);
        for fuse in [false, true] {
            assert!(bits(CpuHarness { fuse, ..setup }, &graph, &[3, 40]) == plain, "seed {seed}, fused: {fuse}");
        }
    }
}

#[test]
fn any_count_of_ranks_agrees_with_the_reference() {
    let path = Path::available().into_iter().find(|path| !path.rounds_activations()).unwrap();
    for seed in 0..40 {
        let (graph, setup) =
            (random_graph(seed), CpuHarness { ranks: 1 + seed as usize % 8, seed, ..CpuHarness::new(path, 1) });
        let sequences = StepScript::sequences(&[40], graph.vocab);
        let got = setup.logits(&graph, &sequences).unwrap().concat();
        let error = error(&got, &plimsoll_conformance::reference(&graph, &sequences[0], path.half()));
        assert!(error <= 0.02, "seed {seed}: {error}");
    }
}

/// As in a GGUF file whose queries, keys and values differ in type.
#[test]
fn adapters_find_their_sections_in_a_layer_that_is_split_by_type() {
    let whole = cases(Scale::Awkward).into_iter().find(|case| case.name == "adapters").unwrap().graph;
    let slots = whole.adapters.as_ref().unwrap();
    let split = Graph { adapters: None, ..whole.clone() }
        .split_by_type(|_, part| if part.tensor.ends_with(".1") { WeightType::Lossless } else { WeightType::Bf16 })
        .with_adapters(slots.count, &whole, |_| slots.rank_max());
    assert!(split.nodes.iter().any(|node| node.op == Op::Join));
    let setup = CpuHarness { ranks: 2, ..CpuHarness::new(Path::best(), 1) };
    assert!(bits(setup, &split, &[3, 4, 5]) == bits(setup, &whole, &[3, 4, 5]));
}
