//! Models that pool, on the simulated device: against the reference, and the bits that nothing may change.

#![cfg(feature = "cuda-sim")]

use plimsoll_conformance::{Scale, ScriptedInput, encoder, error, pooled_reference, pooling_cases};
use plimsoll_cuda::selftest::{CudaHarness, HALF};
use plimsoll_cuda::{check, sources};
use plimsoll_cuda_driver::simulated;
use plimsoll_graph::{Attention, Form, Graph, Heads, Op, Precision, Span, Split, Weight, WeightType};

/// One token, the edge of a block, and an input that passes the last bucket, a window and a tile of queries.
const LENGTHS: [usize; 5] = [1, 32, 100, 1, 17];
/// Against a reference that does not round its activations.
const TOLERANCE: f32 = 0.04;

fn case(name: &str) -> Graph {
    pooling_cases(Scale::Awkward).into_iter().find(|case| case.name == name).unwrap().graph
}

fn one_head(head_dim: usize) -> Graph {
    encoder(53, 1, Attention::new(Heads { queries: 1, kv: 1 }, head_dim), 16)
}

fn changed(mut graph: Graph, change: impl Fn(Attention) -> Attention) -> Graph {
    for node in &mut graph.nodes {
        if let Op::Attention(attention) = &mut node.op {
            *attention = change(*attention);
        }
    }
    graph
}

fn agree(name: &str, graph: &Graph, lengths: &[usize], ranks: &[usize]) {
    let (inputs, platform) = (ScriptedInput::some(lengths, graph.vocab), simulated(2, 1 << 30, 0));
    let expected = pooled_reference(graph, &inputs, HALF);
    for &ranks in ranks {
        let setup = CudaHarness { ranks, step_tokens: 140, ..CudaHarness::new(&*platform) };
        let error = error(&setup.pooled(graph, &inputs).unwrap(), &expected);
        // A rank quantises its own columns, and the reference whole rows.
        let slack = if ranks > 1 && name.contains("int8") { 2.0 } else { 1.0 };
        assert!(error <= slack * TOLERANCE, "{name} on {ranks} ranks: {error}");
    }
}

#[test]
fn every_kernel_agrees_with_the_reference_whole_and_on_shards() {
    for case in pooling_cases(Scale::Awkward) {
        let attends = case.graph.nodes.iter().filter(|node| matches!(node.op, Op::Attention(_))).count() == 1;
        agree(case.name, &case.graph, if attends { &LENGTHS } else { &[1, 19, 9] }, &[1, 2]);
    }
}

#[test]
fn every_size_of_head_looks_both_ways() {
    for head_dim in [64, 96, 128, 256] {
        agree(&format!("heads of {head_dim}"), &one_head(head_dim), &[2, 35], &[1]);
    }
    agree("heads of 32, in two tiles", &one_head(32), &[139], &[1]);
}

/// The scratch is fullest when each input has one token in its last block.
#[test]
fn a_step_holds_as_many_ragged_blocks_as_it_has_inputs() {
    agree("ragged", &one_head(32), &[17, 17, 1, 17, 17, 1, 17, 17, 1, 17, 17, 1], &[1]);
}

#[test]
fn a_window_both_ways_has_sinks() {
    let (mut graph, heads) = (case("window both ways"), Heads { queries: 6, kv: 3 });
    let rows = vec![("sinks".into(), Span::new(heads.queries, Split::Queries(heads)))];
    let sinks = Some(graph.weight(Weight { form: Form::Table, ..Weight::vector(rows) }));
    agree("sinks", &changed(graph, |it| Attention { sinks, window: Some(2), ..it }), &[1, 18], &[1, 2]);
}

/// Its rows also take several warps of a norm, and several blocks of a pool.
#[test]
fn a_causal_head_may_be_wide() {
    agree("wide", &changed(one_head(288), |it| Attention { both_ways: false, ..it }), &[2, 19], &[1]);
}

/// Alone, the inputs take other heights of product, and the shortest would have its long sums split.
#[test]
fn company_and_reuse_change_no_bit() {
    let int8 = Precision { weights: WeightType::Int8, ..Precision::default() };
    let deep = encoder(53, 1, Attention::new(Heads { queries: 2, kv: 2 }, 32), 640);
    for (graph, ranks) in [(deep.clone(), 1), (deep.with_precision(int8), 2), (case("classifier"), 1)] {
        let (inputs, platform) = (ScriptedInput::some(&[3, 40, 23], graph.vocab), simulated(2, 1 << 30, 0));
        let setup = CudaHarness { ranks, step_tokens: 66, ..CudaHarness::new(&*platform) };
        let alone = |input| CudaHarness { in_place: false, ..setup }.pooled(&graph, input).unwrap();
        assert!(setup.pooled(&graph, &inputs).unwrap() == Vec::from_iter(inputs.chunks(1).flat_map(alone)));
    }
}

#[test]
fn a_model_compiles_only_the_kernels_that_it_uses_and_for_its_own_heads() {
    let added = |graph: &Graph| {
        let is_added = |file| ["pooling.cu", "encoder.cu"].contains(&file);
        Vec::from_iter(sources([graph]).iter().filter(|it| is_added(it.file)).map(|it| (it.file, it.argument)))
    };
    assert_eq!(added(&one_head(50)), [("pooling.cu", None), ("encoder.cu", Some("64"))]);
    let generating = plimsoll_conformance::cases(Scale::Awkward).into_iter();
    let needy = generating.map(|case| (case.name, added(&case.graph))).filter(|(_, files)| !files.is_empty());
    // Their squared ReLU is among the activations that only that file has.
    assert_eq!(Vec::from_iter(needy), [("ungated experts", vec![("pooling.cu", None)])]);
}

#[test]
fn what_has_no_kernel_is_refused_by_name() {
    let causal_buckets = changed(case("bias by buckets"), |it| Attention { both_ways: false, ..it });
    let mut joined = one_head(32);
    joined.push("joined", Op::Join, &[joined.head().result(); 2]);
    for (graph, cause) in [(one_head(288), "256 dimensions"), (causal_buckets, "buckets"), (joined, "F32")] {
        let message = check(&graph).unwrap_err().to_string();
        assert!(message.contains(cause) && message.contains("--device cpu"), "{message}");
    }
}
