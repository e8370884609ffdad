//! Models with a tower, on the simulated device.

#![cfg(feature = "cuda-sim")]

use plimsoll_conformance::{ImageScript, Scale, StepScript, error, image_reference_in_bf16, tower_cases};
use plimsoll_cuda::selftest::CudaHarness;
use plimsoll_cuda::sources;
use plimsoll_cuda_driver::simulated;
use plimsoll_graph::Graph;

fn agree(name: &str, graph: &Graph, setup: CudaHarness, crops: usize) {
    let script = ImageScript::new(graph);
    let (got, expected) = (setup.images(graph, &script, crops).unwrap(), image_reference_in_bf16(graph, &script));
    let errors = [error(&got.media, &expected.media), error(&got.logits, &expected.logits)];
    assert!(errors.iter().all(|&it| it <= 0.08), "{name} on {} ranks: {errors:?}", setup.ranks);
}

#[test]
fn every_kernel_agrees_with_the_reference_whole_and_on_shards() {
    let platform = simulated(2, 1 << 30, 0);
    for case in tower_cases(Scale::Awkward) {
        let setup = CudaHarness { step_tokens: 40, ..CudaHarness::new(&*platform) };
        agree(case.name, &case.graph, setup, 3);
        agree(case.name, &case.graph, CudaHarness { ranks: 2, in_place: false, seed: 1, ..setup }, 1);
    }
}

/// With drafts this long, every crop is short enough to be decoded row by row, which would hide the rest of its span.
#[test]
fn a_span_is_seen_whole_in_a_chunk_as_short_as_a_draft() {
    let (platform, case) = (simulated(1, 1 << 30, 0), tower_cases(Scale::Awkward).swap_remove(2));
    let graph = Graph { draft_tokens: 31, ..case.graph };
    agree(case.name, &graph, CudaHarness { step_tokens: 35, graphs: false, ..CudaHarness::new(&*platform) }, 3);
}

#[test]
fn text_has_the_same_bits_without_the_tower_and_then_compiles_none_of_its_kernels() {
    let platform = simulated(1, 1 << 30, 0);
    for case in tower_cases(Scale::Awkward) {
        let setup = CudaHarness { step_tokens: 12, ..CudaHarness::new(&*platform) };
        let (sequences, text) = (StepScript::sequences(&[3, 20], case.graph.vocab), case.graph.clone().without_tower());
        let tower = plimsoll_planner::TowerLimits { patches: 9, tokens: 1, crops: 1, media_rows: 1 };
        let with_tower = CudaHarness { tower, ..setup }.logits(&case.graph, &sequences).unwrap();
        assert!(setup.logits(&text, &sequences).unwrap() == with_tower, "{}", case.name);
        assert!(sources([&text]).iter().all(|it| !["tower.cu", "spans.cu", "encoder.cu"].contains(&it.file)));
    }
}
