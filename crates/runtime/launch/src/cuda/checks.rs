//! What a card must pass before it serves: its primitives, its kernels and its sampler, each against a reference.

use std::sync::OnceLock;

use plimsoll_conformance::{KernelCase, LENGTHS, Logits, Scale, StepScript, aligned_cases, cases, packed_cases};
use plimsoll_cuda::selftest::CudaHarness;
use plimsoll_cuda_driver::{Device, DeviceSpan, Matmul, Number, Platform};
use plimsoll_graph::{Graph, Op, WeightType};
use plimsoll_planner::MIB;
use serde::Serialize;

use crate::failure::Failure;

/// Enough for a prompt, a decoded token and a second block of the cache.
const QUICK_LENGTHS: [usize; 2] = [1, 35];
const SAMPLER_TOLERANCE: f32 = 1e-4;

#[derive(Serialize)]
pub struct Check {
    pub name: String,
    pub passed: bool,
    pub error: f32,
    pub tolerance: f32,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub remark: String,
}

/// The kernels' cases, for any number of cards.
pub struct Suite {
    lengths: &'static [usize],
    /// Each with the reference's logits, once a card has asked for them.
    cases: Vec<(KernelCase, OnceLock<Logits>)>,
}

/// A product of BF16 matrices of a real model's size, as cuBLASLt runs it.
pub struct Product<'a> {
    device: &'a dyn Device,
    /// The most rows, and the count of inputs and of outputs.
    pub side: usize,
    spans: [DeviceSpan; 4],
}

impl Check {
    pub fn new(name: impl Into<String>, error: f32, tolerance: f32) -> Self {
        Self { name: name.into(), passed: error <= tolerance, error, tolerance, remark: String::new() }
    }
}

impl Suite {
    pub fn full() -> Self {
        Self::new(&LENGTHS, aligned_cases().into_iter().chain(packed_cases(Scale::Awkward)).collect())
    }

    /// Each size of head is a kernel to compile, so it leaves out those that `model` has no use for.
    pub fn quick(model: &Graph) -> Self {
        let is_used = |size| head_sizes(model).any(|used| used == size);
        let mut aligned = aligned_cases();
        aligned.retain(|case| head_sizes(&case.graph).all(is_used));
        if model.weights.iter().any(|weight| matches!(weight.stored, WeightType::Int4 | WeightType::Packed(_))) {
            aligned.extend(packed_cases(Scale::Awkward));
        }
        Self::new(&QUICK_LENGTHS, aligned)
    }

    fn new(lengths: &'static [usize], more: Vec<KernelCase>) -> Self {
        Self { lengths, cases: cases(Scale::Awkward).into_iter().chain(more).map(|it| (it, OnceLock::new())).collect() }
    }

    pub fn require(&self, platform: &dyn Platform, card: usize) -> Result<(), Failure> {
        self.run(platform, card, &mut |Check { name, passed, .. }| match passed {
            true => Ok(()),
            false => Err(Failure::Failed(format!(
                "GPU {card} fails its check of {name:?}; please report the output of `plimsoll selftest --device cuda`, \
                 and meanwhile use --device cpu"
            ))),
        })
    }

    /// Each check opens the card anew, so that its arenas are given back.
    pub fn run(
        &self,
        platform: &dyn Platform,
        card: usize,
        report: &mut dyn FnMut(Check) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        // The context lives as long as this handle.
        let held = platform.open(card)?;
        let verdicts = plimsoll_cuda_driver::selftest::primitives(&*held)?;
        verdicts.iter().try_for_each(|&(name, agrees)| report(Check::new(name, f32::from(!agrees), 0.0)))?;
        // Kernels that are made of wrong primitives could hang.
        if verdicts.iter().any(|&(_, agrees)| !agrees) {
            return Ok(());
        }
        for (case, expected) in &self.cases {
            let sequences = StepScript::sequences(self.lengths, case.graph.vocab);
            let reference = |tokens: &Vec<u32>| plimsoll_conformance::reference_in_bf16(&case.graph, tokens);
            let expected = expected.get_or_init(|| sequences.iter().flat_map(reference).collect());
            let setup = CudaHarness { first_card: card, ..CudaHarness::new(platform) };
            let logits = setup.logits(&case.graph, &sequences)?;
            report(Check::new(
                case.name,
                plimsoll_conformance::error(&logits.concat(), expected),
                setup.tolerance(case),
            ))?;
        }
        report(Check::new(
            "sampler",
            plimsoll_cuda::sampler::selftest::error(&*platform.open(card)?)?,
            SAMPLER_TOLERANCE,
        ))
    }
}

impl<'a> Product<'a> {
    pub fn new(device: &'a dyn Device) -> Result<Self, Failure> {
        let side = if device.properties().simulated { 64 } else { 4096 };
        let matrix = side * side * Number::Bf16.bytes();
        let mut spans = [DeviceSpan::NULL; 4];
        for (span, bytes) in spans.iter_mut().zip([matrix, matrix, 2 * matrix, 32 * MIB as usize]) {
            *span = device.arena(bytes)?;
            // About 0.01 in BF16.
            device.fill(*span, 0x3c)?;
        }
        Ok(Self { device, side, spans })
    }

    pub fn run(&self, rows: usize, number: Number) -> plimsoll_cuda_driver::Result<()> {
        let ([x, weight, out, workspace], inputs, outputs) = (self.spans, self.side, self.side);
        self.device.matmul(&Matmul {
            rows,
            inputs,
            outputs,
            x,
            weight,
            bias: None,
            added: None,
            out,
            number,
            workspace,
        })
    }
}

fn head_sizes(graph: &Graph) -> impl Iterator<Item = usize> {
    graph.nodes.iter().filter_map(|node| if let Op::Attention(it) = node.op { Some(it.head_dim) } else { None })
}

#[cfg(all(test, feature = "cuda-sim"))]
mod tests {
    use super::*;

    #[test]
    fn a_card_whose_kernel_disagrees_with_the_reference_is_refused() {
        let (platform, mut suite) =
            (plimsoll_cuda_driver::simulated(1, 1 << 30, 0), Suite::new(&QUICK_LENGTHS, Vec::new()));
        suite.cases.truncate(2);
        suite.require(&*platform, 0).unwrap();
        suite.cases[1].1.get_mut().unwrap()[20][3] += 1.0;
        assert!(suite.require(&*platform, 0).unwrap_err().message().contains("its check of \"linear\""));
    }
}
