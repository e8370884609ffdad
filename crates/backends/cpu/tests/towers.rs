//! Models with a tower: against the reference, and the bits that nothing may change.

use plimsoll_conformance::{
    ImageOutputs, ImageScript, RandomWeights, Scale, StepScript, error, image_reference, tower_cases,
};
use plimsoll_cpu::Path;
use plimsoll_cpu::selftest::CpuHarness;
use plimsoll_graph::Graph;

/// Each step of the tower has at most `crops`.
fn outputs(setup: CpuHarness, graph: &Graph, crops: usize) -> ImageOutputs {
    let (script, weights) = (ImageScript::new(graph), RandomWeights::new(graph));
    let setup = setup.for_images(&script, crops);
    setup.images(graph, &script, &|name, rows, columns, out| weights.read(name, rows, columns, out)).unwrap()
}

#[test]
fn every_kernel_agrees_with_the_reference_on_every_path_and_on_shards() {
    for case in tower_cases(Scale::Awkward) {
        for (path, ranks) in Path::available().into_iter().zip([1, 2, 4].into_iter().cycle()) {
            let setup = CpuHarness { ranks, step_tokens: 40, ..CpuHarness::new(path, 2) };
            let got = outputs(setup, &case.graph, 3);
            let expected = image_reference(&case.graph, &ImageScript::new(&case.graph), path.half());
            let errors = [error(&got.media, &expected.media), error(&got.logits, &expected.logits)];
            assert!(errors.iter().all(|&it| it <= setup.tolerance(&case)), "{}: {errors:?} with {setup:?}", case.name);
        }
    }
}

/// Some paths convert either type to integers.
#[test]
fn a_tower_in_f16_agrees_with_the_reference_on_every_path() {
    let case = tower_cases(Scale::Awkward).remove(1);
    let graph = case.graph.clone().keeping_f16(|_| true);
    for path in Path::available() {
        let (setup, expected) =
            (CpuHarness::new(path, 1), image_reference(&graph, &ImageScript::new(&graph), path.half()));
        let error = error(&outputs(setup, &graph, 3).media, &expected.media);
        assert!(error <= setup.tolerance(&case), "{error} on {}", path.name());
    }
}

#[test]
fn company_chunking_threads_fusion_and_reuse_change_no_bit() {
    for case in tower_cases(Scale::Awkward) {
        for path in Path::available() {
            let plain = CpuHarness { fuse: false, in_place: false, step_tokens: 35, ..CpuHarness::new(path, 1) };
            let (alone, crowded) = (outputs(plain, &case.graph, 1), CpuHarness { seed: 1, ..CpuHarness::new(path, 3) });
            assert!(outputs(crowded, &case.graph, 3) == alone, "{} on {}", case.name, path.name());
        }
    }
}

#[test]
fn text_has_the_same_bits_without_the_tower() {
    for case in tower_cases(Scale::Awkward) {
        let setup = CpuHarness { ranks: 2, ..CpuHarness::new(Path::best(), 1) };
        let (sequences, text) = (StepScript::sequences(&[3, 40], case.graph.vocab), case.graph.clone().without_tower());
        assert!(text.tower_weights().is_empty() && text.weights.len() < case.graph.weights.len());
        assert!(setup.logits(&text, &sequences).unwrap() == setup.logits(&case.graph, &sequences).unwrap());
    }
}
