//! The kernels against the reference, on the simulated device.

#![cfg(feature = "cuda-sim")]

use std::sync::Arc;

use plimsoll_conformance::{
    KernelCase, LENGTHS, Logits, Scale, StepScript, aligned_cases, cases, error, packed_cases, random_graph, reference,
    reference_in_bf16, stored_cases,
};
use plimsoll_cuda::check;
use plimsoll_cuda::selftest::{CudaHarness, HALF, TimedStep};
use plimsoll_cuda_driver::Platform;
use plimsoll_graph::{Code, Graph, Offset, Op, Packed, Precision, Weight, WeightType};
use plimsoll_planner::{ExpertsCall, KernelCall};
use plimsoll_scheduler::{BlockCopy, Step};

/// Against a reference that rounds its activations and its weights too. An FP8 cache keeps to it as well.
const TOLERANCE: f32 = 0.075;

fn platform(seed: u64) -> Arc<dyn Platform> {
    plimsoll_cuda_driver::simulated(3, 1 << 30, seed)
}

fn case(name: &str) -> KernelCase {
    cases(Scale::Awkward).into_iter().chain(aligned_cases()).find(|case| case.name == name).unwrap()
}

fn expected(graph: &Graph, sequences: &[Vec<u32>]) -> Logits {
    sequences.iter().flat_map(|tokens| reference_in_bf16(graph, tokens)).collect()
}

fn agree(cases: Vec<KernelCase>, lengths: &[usize]) {
    for (seed, case) in (0..).zip(cases) {
        let (graph, platform) = (case.shardable(), platform(seed));
        let sequences = StepScript::sequences(lengths, graph.vocab);
        let expected = expected(&graph, &sequences);
        // A rank quantises its own columns, and the reference whole rows. In 4 bits that shows.
        let is_quantised = |weight: &Weight| weight.parts.iter().any(|part| part.is_quantised_on_load);
        let differs = graph.weights.iter().any(|weight| is_quantised(weight) && weight.splits_columns());
        for (ranks, graphs) in [(1, seed % 2 == 0), (2, seed % 2 == 1)].into_iter().take(if differs { 1 } else { 2 }) {
            let setup = CudaHarness { ranks, graphs, seed: ranks as u64, ..CudaHarness::new(&*platform) };
            let error = error(&setup.logits(&graph, &sequences).unwrap().concat(), &expected);
            assert!(error <= TOLERANCE, "{} on {ranks} ranks: {error}", case.name);
        }
    }
}

#[test]
fn every_kernel_agrees_with_the_reference_at_awkward_sizes() {
    let attends = |case: &KernelCase| case.graph.nodes.iter().any(|node| matches!(node.op, Op::Attention(_)));
    let (long, short) = cases(Scale::Awkward).into_iter().partition(attends);
    agree(long, &LENGTHS);
    agree(short, &[1, 32, 45]);
}

#[test]
fn every_kernel_agrees_with_the_reference_at_aligned_sizes() {
    agree(aligned_cases(), &[1, 32, 150]);
}

#[test]
fn packed_weights_agree_with_the_reference_with_few_rows_and_with_many() {
    agree(packed_cases(Scale::Awkward), &[3]);
    agree(stored_cases(Scale::Awkward), &[3]);
    agree(packed_cases(Scale::Awkward), &[1, 32, 70]);
}

/// Some graphs magnify every rounding, so the yardstick is what BF16 does to the reference itself. Where a rounding
/// turns a close choice of experts, a token is simply another, so there only the middle row's error counts.
#[test]
fn a_random_graph_agrees_with_the_reference_and_reuse_changes_no_bit() {
    for seed in 0..36 {
        let (graph, platform) = (random_graph(seed), platform(seed));
        let (ranks, graphs) = (1 + seed as usize % 3, seed % 2 == 0);
        let setup = CudaHarness { ranks, graphs, step_tokens: 24, seed, ..CudaHarness::new(&*platform) };
        let sequences = StepScript::sequences(&[3, 7, 30], graph.vocab);
        let got = setup.logits(&graph, &sequences).unwrap().concat();
        let exact: Logits = sequences.iter().flat_map(|tokens| reference(&graph, tokens, HALF)).collect();
        let [ours, theirs] = [&got, &expected(&graph, &sequences)].map(|logits| {
            let rows = logits
                .iter()
                .zip(&exact)
                .map(|(row, exact)| error(std::slice::from_ref(row), std::slice::from_ref(exact)));
            let mut errors: Vec<f32> = rows.collect();
            errors.sort_by(f32::total_cmp);
            [errors[errors.len() / 2], errors[errors.len() - 1]]
        });
        let routes = graph.nodes.iter().any(|node| matches!(node.op, Op::Route(_)));
        let worst_holds = if routes { ours[1].is_finite() } else { ours[1] <= 4.0 * theirs[1] };
        assert!(ours[0] <= 2.0 * theirs[0] && worst_holds, "seed {seed}: {ours:?} against {theirs:?}");
        assert!(
            CudaHarness { in_place: false, ..setup }.logits(&graph, &sequences).unwrap().concat() == got,
            "seed {seed}"
        );
    }
}

/// Batches of 19 down to 1, most of which their graphs pad, beside one context that is cut into segments.
#[test]
fn decoding_agrees_with_the_reference_at_every_batch() {
    for name in [
        "RoPE + attention",
        "window + relative bias",
        "convolution",
        "gated delta rule",
        "routed experts",
        "int8 norm + SwiGLU",
    ] {
        let (case, platform) = (case(name), platform(0));
        let lengths: Vec<usize> = (1..19).chain([300]).collect();
        let (sequences, setup) = (
            StepScript::sequences(&lengths, case.graph.vocab),
            CudaHarness { step_tokens: 300, ..CudaHarness::new(&*platform) },
        );
        let (mut cuda, mut traffic) = setup.start(platform.open(0).unwrap(), &case.graph, &sequences, 0, None).unwrap();
        let mut prompts = [0; 18].into_iter().chain([281]);
        cuda.forward(&traffic.step(300, || prompts.next().unwrap()).step, &[]).unwrap();
        let mut got = vec![Logits::new(); sequences.len()];
        while !traffic.is_done() {
            let scheduled = traffic.step(300, || 1);
            let rows = cuda.logits(&scheduled.step, &Vec::from_iter(0..scheduled.owners.len() as u32)).unwrap();
            rows.into_iter().zip(scheduled.owners).for_each(|(row, owner)| got[owner].push(row));
        }
        let mut expected = expected(&case.graph, &sequences);
        let end = expected.len() - 19;
        expected.drain(end - 281..end);
        let error = error(&got.concat(), &expected);
        assert!(error <= TOLERANCE, "{name}: {error}");
    }
}

/// The delta rule's blocks have 16 tokens, counted from the start of each chunk. The last sequence repeats one token,
/// so that its keys are as far from independent as they can be.
#[test]
fn the_delta_rule_takes_blocks_that_are_full_ragged_continued_and_mixed_with_decoding() {
    let steps =
        [[16, 0, 0, 0], [32, 1, 17, 48], [1, 15, 1, 2], [2, 2, 3, 2], [1, 1, 1, 1], [0, 33, 1, 31], [1, 1, 47, 1]];
    for name in ["gated delta rule", "delta heads of 128", "delta decays of zero and one"] {
        let (graph, platform) = (case(name).graph, platform(0));
        let lengths = [0, 1, 2, 3].map(|owner| steps.iter().map(|step| step[owner]).sum());
        let mut sequences = StepScript::sequences(&lengths, graph.vocab);
        sequences[3].fill(7);
        let setup = CudaHarness { step_tokens: 98, ..CudaHarness::new(&*platform) };
        let (mut cuda, mut traffic) = setup.start(platform.open(0).unwrap(), &graph, &sequences, 0, None).unwrap();
        let mut got = vec![Logits::new(); sequences.len()];
        for mut takes in steps.map(IntoIterator::into_iter) {
            let scheduled = traffic.step(98, || takes.next().unwrap());
            let rows = cuda.logits(&scheduled.step, &Vec::from_iter(0..scheduled.owners.len() as u32)).unwrap();
            rows.into_iter().zip(scheduled.owners).for_each(|(row, owner)| got[owner].push(row));
        }
        let error = error(&got.concat(), &expected(&graph, &sequences));
        assert!(error <= TOLERANCE, "{name}: {error}");
    }
}

#[test]
fn a_sequence_goes_on_from_copies_of_another_ones_blocks() {
    for name in ["heads of 64", "convolution", "gated delta rule"] {
        let (graph, platform) = (case(name).graph, platform(0));
        let sequences = vec![StepScript::sequences(&[22], graph.vocab).remove(0); 3];
        let setup = CudaHarness::new(&*platform);
        let (mut cuda, mut traffic) = setup.start(platform.open(0).unwrap(), &graph, &sequences, 0, None).unwrap();
        let mut takes = [21, 0, 0, 0, 21, 21].into_iter();
        let [ran, skipped] = [(); 2].map(|()| traffic.step(64, || takes.next().unwrap()).step);
        cuda.forward(&ran, &[]).unwrap();
        // The third sequence's blocks are copied from the second's, so the order matters.
        let chain = ran.blocks.iter().chain(&skipped.blocks).zip(&skipped.blocks);
        let copies = chain.map(|(&from, &to)| BlockCopy { from, to }).collect();
        let rows = cuda.logits(&Step { copies, ..traffic.step(64, || 1).step }, &[0, 1, 2]).unwrap();
        assert!(rows[0] == rows[1] && rows[0] == rows[2], "{name}");
    }
}

/// Runs one sequence in steps of these heights, with the case's int8 matrices stored in another way.
fn agree_at_heights(mut graph: Graph, stored: WeightType, heights: &[usize]) {
    // The first weight is the embedding.
    for weight in graph.weights.iter_mut().skip(1).filter(|weight| weight.stored == WeightType::Int8) {
        weight.stored = stored;
    }
    let (sequences, platform) = (StepScript::sequences(&[heights.iter().sum()], graph.vocab), platform(0));
    let step_tokens = heights.iter().copied().max().unwrap();
    let setup = CudaHarness { graphs: false, step_tokens, ..CudaHarness::new(&*platform) };
    let (mut cuda, mut traffic) = setup.start(platform.open(0).unwrap(), &graph, &sequences, 0, None).unwrap();
    let mut expected = expected(&graph, &sequences);
    for &height in heights {
        let got = cuda.logits(&traffic.step(height, || height).step, &Vec::from_iter(0..height as u32)).unwrap();
        let error = error(&got, &Vec::from_iter(expected.drain(..height)));
        assert!(error <= TOLERANCE, "{stored:?}, {height} rows: {error}");
    }
}

fn packed(code: Code, group: usize, offset: Offset) -> WeightType {
    WeightType::Packed(Packed::new(code, Some(group), offset))
}

/// Each height of step takes another kernel, or splits its sums. The types differ in their tiles' widths and stages.
#[test]
fn our_own_products_agree_with_the_reference_at_the_edges_of_their_tiles() {
    agree_at_heights(case("int8 MLP").graph, WeightType::Int8, &[1, 8, 9, 16, 17, 32, 33, 64, 65, 129]);
    for stored in [
        WeightType::F16,
        packed(Code::Uint4, 48, Offset::Zeros),
        packed(Code::Uint8, 64, Offset::Zeros),
        packed(Code::Fp4, 16, Offset::Middle),
        packed(Code::Fp8, 128, Offset::Middle),
    ] {
        agree_at_heights(case("int8 MLP").graph, stored, &[3, 9, 17, 33, 129]);
    }
}

#[test]
fn long_sums_of_few_rows_are_split_and_agree_with_the_reference() {
    for stored in [WeightType::Int8, packed(Code::Uint4, 32, Offset::Zeros)] {
        agree_at_heights(case("int8 linear + residual").graph, stored, &[1, 9]);
    }
}

/// The experts' mean picks give each height in turn.
#[test]
fn experts_agree_with_the_reference_at_every_height() {
    let int8 = Precision { weights: WeightType::Int8, ..Precision::default() };
    for stored in [WeightType::Bf16, WeightType::Int8, packed(Code::Fp4, 32, Offset::Middle)] {
        let mut routed = case("routed experts").graph.with_precision(int8);
        // The embedding and the router, where a rounding would turn close choices.
        routed.weights[..2].iter_mut().for_each(|weight| weight.stored = WeightType::Bf16);
        agree_at_heights(routed, stored, &[32, 33, 96, 97]);
        agree_at_heights(case("int8 experts of many rows").graph, stored, &[1, 9, 17, 65, 129, 161]);
    }
}

/// It has several bands of groups, the last of them short.
#[test]
fn experts_take_a_step_of_hundreds_whole() {
    agree_at_heights(case("int8 experts of many rows").graph, WeightType::Int8, &[520]);
}

#[test]
fn experts_take_a_longer_step_in_tiles() {
    let (graph, platform) = (case("experts between norms").graph, platform(0));
    let sequences = StepScript::sequences(&[4140], graph.vocab);
    let setup = CudaHarness { step_tokens: 4140, graphs: false, ..CudaHarness::new(&*platform) };
    let (mut cuda, mut script) = setup.start(platform.open(0).unwrap(), &graph, &sequences, 0, None).unwrap();
    let rows = [0, 4095, 4096, 4139];
    let got = cuda.logits(&script.step(4140, || 4140).step, &rows).unwrap();
    let error = error(&got, &reference_in_bf16(&graph, &rows.map(|row| sequences[0][row as usize])));
    assert!(error <= TOLERANCE, "{error}");
}

#[test]
fn experts_run_with_their_route_and_the_next_norm_and_nothing_that_they_read_is_written_over() {
    let (graph, platform) = (case("experts between norms").graph, platform(0));
    let sequences = StepScript::sequences(&[20], graph.vocab);
    let (cuda, _) = CudaHarness::new(&*platform).start(platform.open(0).unwrap(), &graph, &sequences, 0, None).unwrap();
    let plan = cuda.plan();
    let mut joined = Vec::new();
    for call in plan.calls(plan.graph.body().nodes.clone(), 1) {
        let KernelCall::Experts(ExpertsCall { node, with_route, then }) = call else { continue };
        joined.push((with_route, then.is_some()));
        let outputs = &plan.activations.outputs;
        for written in then.iter().flat_map(|pair| [pair.sum, pair.normed]).map(|id| outputs[id.0]) {
            for read in [plan.activations.scratch[node], outputs[plan.graph.nodes[node].inputs[1].0]] {
                assert!(read.end() <= written.offset || written.end() <= read.offset);
            }
        }
    }
    assert_eq!(joined, [(true, true), (false, true), (true, false)]);
    agree_at_heights(graph, WeightType::Bf16, &[1, 16, 17]);
}

#[test]
fn a_kernel_is_timed_against_its_work() {
    let steps = [1, 3].map(|sequences| TimedStep { sequences, length: 64, rows: 1 });
    let timings = CudaHarness::new(&*platform(0)).time(&case("heads of 64").graph, &steps).unwrap();
    let timing = timings[0];
    assert_eq!([timings[1].operations, timings[1].bytes], [3.0 * timing.operations, 3.0 * timing.bytes]);
    // Two heads of 64 take 64 keys and as many values, from four blocks each.
    assert_eq!(timing.operations, f64::from(2 * 2 * 64 * 2 * 64));
    assert!(timing.bytes > f64::from(2 * 4 * 4096) && timing.seconds > 0.0);
}

#[test]
fn recurrent_keys_too_large_for_the_registers_are_refused() {
    let mut graph = case("delta heads of 128").graph;
    check(&graph).unwrap();
    for node in &mut graph.nodes {
        if let Op::Delta(delta) = &mut node.op {
            delta.key_dim = 129;
        }
    }
    let message = check(&graph).unwrap_err().to_string();
    assert!(message.contains("129 dimensions") && message.contains("--device cpu"), "{message}");
}

#[test]
fn heads_too_large_for_the_kernels_are_refused() {
    let mut graph = case("heads of 256").graph;
    check(&graph).unwrap();
    for node in &mut graph.nodes {
        if let Op::Attention(attention) = &mut node.op {
            attention.head_dim = 1026;
        }
    }
    let message = check(&graph).unwrap_err().to_string();
    assert!(message.contains("1026 dimensions") && message.contains("--device cpu"), "{message}");
}
