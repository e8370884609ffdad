//! Models that pool: against the reference, and the bits that nothing may change.

use plimsoll_conformance::{Scale, ScriptedInput, error, pooled_reference, pooling_cases};
use plimsoll_cpu::Path;
use plimsoll_cpu::selftest::CpuHarness;

/// One token, the edge of a block, and past a segment of attention.
const LENGTHS: [usize; 6] = [1, 32, 45, 290, 1, 17];

fn harness(path: Path, threads: usize) -> CpuHarness {
    CpuHarness { step_tokens: 400, ..CpuHarness::new(path, threads) }
}

#[test]
fn every_kernel_agrees_with_the_reference_on_every_path_and_on_shards() {
    for case in pooling_cases(Scale::Awkward) {
        let inputs = ScriptedInput::some(&LENGTHS, case.graph.vocab);
        for (path, ranks) in Path::available().into_iter().zip([1, 2, 4].into_iter().cycle()) {
            let setup = CpuHarness { ranks, ..harness(path, 2) };
            let (got, expected) =
                (setup.pooled(&case.graph, &inputs).unwrap(), pooled_reference(&case.graph, &inputs, path.half()));
            let error = error(&got, &expected);
            assert!(error <= setup.tolerance(&case), "{} on {ranks} x {}: {error}", case.name, path.name());
        }
    }
}

#[test]
fn company_threads_fusion_and_reuse_change_no_bit() {
    for case in pooling_cases(Scale::Awkward) {
        let inputs = ScriptedInput::some(&LENGTHS, case.graph.vocab);
        for path in Path::available() {
            let plain = CpuHarness { fuse: false, in_place: false, ..harness(path, 1) };
            let alone = Vec::from_iter(inputs.chunks(1).flat_map(|input| plain.pooled(&case.graph, input).unwrap()));
            assert!(
                harness(path, 3).pooled(&case.graph, &inputs).unwrap() == alone,
                "{} on {}",
                case.name,
                path.name()
            );
        }
    }
}
