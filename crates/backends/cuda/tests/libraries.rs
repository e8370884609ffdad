//! What steps ask of cuBLASLt, and what they do when it refuses.

#![cfg(feature = "cuda-sim")]

use plimsoll_conformance::{Scale, StepScript, aligned_cases, cases, error, reference_in_bf16};
use plimsoll_cuda::selftest::CudaHarness;
use plimsoll_cuda_driver::{Matmul, Number, SimulatedCard};
use plimsoll_graph::Graph;

const TOLERANCE: f32 = 0.075;

fn graph(name: &str) -> Graph {
    cases(Scale::Awkward).into_iter().chain(aligned_cases()).find(|case| case.name == name).unwrap().graph
}

/// The worst error of steps of these heights after a warm-up, at each one's first and last row. The graph must have no
/// attention.
fn error_at(card: SimulatedCard, graph: &Graph, heights: &[usize], step_tokens: usize) -> f32 {
    let (platform, sequences) =
        (card.platform(1, 1 << 30, 0), StepScript::sequences(&[heights.iter().sum()], graph.vocab));
    let setup = CudaHarness { step_tokens, ..CudaHarness::new(&*platform) };
    let (mut cuda, mut traffic) = setup.start(platform.open(0).unwrap(), graph, &sequences, 0, None).unwrap();
    let (mut got, mut tokens, mut first) = (Vec::new(), Vec::new(), 0);
    for &height in heights {
        let rows = &[0, height as u32 - 1][..height.min(2)];
        got.extend(cuda.logits(&traffic.step(height, || height).step, rows).unwrap());
        tokens.extend(rows.iter().map(|&row| sequences[0][first + row as usize]));
        first += height;
    }
    error(&got, &reference_in_bf16(graph, &tokens))
}

#[test]
fn a_step_of_any_height_runs_only_products_that_were_warmed() {
    let heights = Vec::from_iter((1..40).chain([65, 257, 299, 300]));
    let error = error_at(SimulatedCard::default(), &graph("linear"), &heights, 300);
    assert!(error <= TOLERANCE, "{error}");
}

#[test]
fn our_own_kernels_take_the_products_that_cublaslt_refuses() {
    let refusals: [fn(&Matmul) -> bool; 3] =
        [|_| true, |it| it.bias.is_some() || it.number == Number::F32, |it| it.rows % 32 == 16];
    for (index, refuses) in refusals.into_iter().enumerate() {
        for name in ["linear", "routed experts"] {
            let error = error_at(SimulatedCard { refuses, ..SimulatedCard::default() }, &graph(name), &[1, 9, 35], 40);
            assert!(error <= TOLERANCE, "{name}, refusal {index}: {error}");
        }
    }
}

#[test]
fn they_take_a_widened_one_too() {
    let refusing = SimulatedCard { capability: (9, 0), refuses: |_| true };
    assert!(error_at(refusing, &graph("int8 norm + SwiGLU"), &[500], 512) <= TOLERANCE);
}
