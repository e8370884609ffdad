//! Speculation on simulated cards: drafts that are taken back, and drafters.
#![cfg(feature = "cuda-sim")]

mod ranks;

use std::sync::Arc;

use plimsoll_backend::{Batch, Fault, StepQueue};
use plimsoll_cards::Card;
use plimsoll_conformance::{
    Logits, Scale, StepScript, as_model, cases, error, reference_in_bf16, with_draft_model, with_feature_drafter,
};
use plimsoll_cuda::selftest::CudaHarness;
use plimsoll_cuda::{Cuda, CudaSizing};
use plimsoll_graph::{Graph, ProgramRole};
use plimsoll_planner::{Case, GIB, RankPlan, StepLimits};
use plimsoll_request::Sampling;
use plimsoll_sampler::{Admission, Task, reference};
use plimsoll_scheduler::{Chunk, Step};
use ranks::on_cards;

const TOLERANCE: f32 = 0.075;
/// As ranks, and whether they capture graphs.
const SETUPS: [(usize, bool); 4] = [(1, false), (1, true), (2, false), (2, true)];
/// Every step is one tile of logits.
const STEP_TOKENS: usize = 32;

fn expected(graph: &Graph, sequences: &[Vec<u32>]) -> Logits {
    sequences.iter().flat_map(|tokens| reference_in_bf16(graph, tokens)).collect()
}

/// Whole rows, from each rank's shards.
fn joined(shards: &[Logits], vocab: usize) -> Logits {
    let row = |index: usize| shards.iter().flat_map(|shard| &shard[index]).copied().take(vocab).collect();
    (0..shards[0].len()).map(row).collect()
}

/// Runs a batch, and gives its tokens and this rank's logits.
fn run(cuda: &mut Cuda, batch: &Batch) -> (Vec<u32>, Logits) {
    cuda.submit(batch).unwrap();
    let tokens = cuda.collect().unwrap().answers.iter().map(|answer| answer.token).collect();
    let role = if batch.drafter.is_some() { ProgramRole::Drafter } else { ProgramRole::Model };
    (tokens, cuda.last_logits(role, batch.rows.len()).unwrap())
}

fn drafter_batch(step: Step, features: Vec<u32>, rows: Vec<u32>) -> Batch {
    let tasks = vec![Task::List { top: 0 }; rows.len()];
    Batch { step, rows, tasks, drafter: Some(features), ..Batch::default() }
}

#[test]
fn every_state_forgets_the_drafts_that_are_taken_back() {
    let with_states = cases(Scale::Awkward).into_iter().filter(|case| !case.graph.states.is_empty());
    for (seed, case) in (0..).zip(with_states) {
        let sequences = StepScript::sequences(&[2, 19, 60], case.graph.vocab);
        let (platform, expected) =
            (plimsoll_cuda_driver::simulated(2, 1 << 30, seed), expected(&case.shardable(), &sequences));
        for (draft_tokens, ranks, graphs) in [(1, 1, true), (3, 2, true), (20, 1, false)] {
            let setup = CudaHarness { ranks, graphs, seed, step_tokens: 64, ..CudaHarness::new(&*platform) };
            let got = setup.logits(&case.shardable().with_drafts(draft_tokens), &sequences).unwrap();
            let error = error(&got.concat(), &expected);
            assert!(error <= TOLERANCE, "{} with drafts of {draft_tokens}: {error}", case.name);
        }
    }
}

/// The chunks that take back or replay tokens are longer than any draft, and run beside a prompt.
#[test]
fn a_long_chunk_may_end_in_a_draft_and_may_replay_one() {
    let graph = with_draft_model(2);
    let sequences = StepScript::sequences(&[24, 24], graph.vocab_of(ProgramRole::Drafter));
    let got = on_cards(&graph, &sequences, (1, true), STEP_TOKENS, |cuda, mut script| {
        let steps = [(0, 2), (2, 0)].map(|(replayed, tentative)| {
            let mut step = script.step(STEP_TOKENS, || 12).step;
            step.chunks[1] = Chunk { replayed, tentative, ..step.chunks[1] };
            cuda.logits(&step, &Vec::from_iter(0..24)).unwrap()
        });
        [&steps[0][..12], &steps[1][..12], &steps[0][12..], &steps[1][12..]].concat()
    });
    assert!(error(&got[0], &expected(&graph, &sequences)) <= TOLERANCE);
}

#[test]
fn a_drafter_that_follows_every_step_agrees_with_the_reference() {
    for graph in [with_feature_drafter(3), with_draft_model(3)] {
        let vocab = graph.vocab_of(ProgramRole::Drafter);
        let sequences = StepScript::sequences(&[2, 9, 50], vocab);
        let expected = expected(&as_model(graph.clone()), &sequences);
        for setup in SETUPS {
            let shards = on_cards(&graph, &sequences, setup, STEP_TOKENS, |cuda, mut script| {
                let follow = |step: &Step, rows: &[u32]| {
                    cuda.forward(step, &[])?;
                    Ok::<_, Fault>(run(cuda, &drafter_batch(step.clone(), rows.into(), rows.into())).1)
                };
                script.drive(STEP_TOKENS, &mut fastrand::Rng::with_seed(1), follow).unwrap().concat()
            });
            let error = error(&joined(&shards, vocab), &expected);
            assert!(error <= TOLERANCE, "{setup:?}: {error}");
        }
    }
}

/// The drafter runs only the second sequence, whose features lie past its own step's rows. Its next step reads its own
/// result, which no reference gives, so there the setups must agree with each other.
#[test]
fn a_drafter_picks_its_features_from_a_longer_step_and_then_from_its_own() {
    let graph = with_feature_drafter(3);
    let sequences = StepScript::sequences(&[20, 4], graph.vocab);
    let results = SETUPS.map(|setup| {
        let shards = on_cards(&graph, &sequences, setup, STEP_TOKENS, |cuda, mut script| {
            let (mut own, _) = StepScript::new(sequences.clone(), &cuda.plan().cache.groups, None);
            let mut takes = [20, 3, 0, 3, 0, 1].into_iter();
            cuda.forward(&script.step(STEP_TOKENS, || takes.next().unwrap()).step, &[]).unwrap();
            let steps = [(vec![20, 21, 22], 2), (vec![2], 0)].map(|(features, row)| {
                let step = own.step(STEP_TOKENS, || takes.next().unwrap()).step;
                run(cuda, &drafter_batch(step, features, vec![row])).1
            });
            steps.concat()
        });
        joined(&shards, graph.vocab_of(ProgramRole::Drafter))
    });
    let expected = reference_in_bf16(&as_model(graph), &sequences[1]);
    for (setup, got) in SETUPS.iter().zip(&results) {
        assert!(error(&got[..1], &expected[2..3]) <= TOLERANCE, "{setup:?}");
        assert!(error(got, &results[0]) <= TOLERANCE, "{setup:?}");
    }
}

/// Three sequences verify drafts of two, and the drafter follows and proposes for some of them or for none.
#[test]
fn steps_with_drafts_run_as_graphs_and_draw_the_tokens_of_the_reference() {
    let warm = Sampling { temperature: 1.5, seed: 5, ..Sampling::default() };
    let samplings =
        [Sampling { top_k: 60, top_p: 0.9, ..warm.clone() }, Sampling { temperature: 0.0, ..warm.clone() }, warm];
    let admit = |(sampling, slot): (&Sampling, u32)| {
        let sampling = Arc::new(sampling.clone());
        Admission { slot, choice: slot, sampling, prompt_tokens: 0, prompt: Arc::default(), output: Vec::new() }
    };
    for graph in [with_feature_drafter(2), with_draft_model(2)] {
        let sequences = StepScript::sequences(&[9; 3], graph.vocab_of(ProgramRole::Drafter));
        let results = SETUPS.map(|setup| {
            let shards = on_cards(&graph, &sequences, setup, STEP_TOKENS, |cuda, mut script| {
                let mut admissions = samplings.iter().zip(0..).map(admit).collect();
                let mut steps = Vec::new();
                for (first, proposals) in [(0, 3), (3, 0), (6, 2)] {
                    let mut step = script.step(STEP_TOKENS, || 3).step;
                    step.chunks.iter_mut().for_each(|it| (it.replayed, it.tentative) = (first.min(2), 2));
                    let task = |row: u32| match (row / 3, first + row % 3 + 1) {
                        (slot, position) if row.is_multiple_of(3) => Task::Draw { slot, position, top: None },
                        (slot, position) => {
                            let after = sequences[slot as usize][position as usize - 1];
                            Task::Verify { slot, position, top: None, after }
                        }
                    };
                    let (rows, tasks) = (0..9).map(|row| (row, task(row))).unzip();
                    let verifying =
                        Batch { step, rows, tasks, admissions: std::mem::take(&mut admissions), ..Batch::default() };
                    let propose = |slot| (3 * slot + 2, Task::Propose { slot, position: first + 4 });
                    let (rows, tasks) = (0..proposals).map(propose).unzip();
                    let following = Batch { tasks, ..drafter_batch(verifying.step.clone(), (0..9).collect(), rows) };
                    for batch in [verifying, following] {
                        cuda.device().take_counts();
                        let (tokens, logits) = run(cuda, &batch);
                        assert_eq!(cuda.device().take_counts().launches == 0, setup.1);
                        steps.push((batch, tokens, logits));
                    }
                }
                steps
            });
            let mut all = Logits::new();
            for (index, (batch, tokens, _)) in shards[0].iter().enumerate() {
                let vocab =
                    graph.vocab_of(if batch.drafter.is_some() { ProgramRole::Drafter } else { ProgramRole::Model });
                let logits = joined(&Vec::from_iter(shards.iter().map(|steps| steps[index].2.clone())), vocab);
                let expected = batch.tasks.iter().zip(&logits).map(|(task, row)| {
                    let (slot, position) = task.draw().unwrap();
                    reference::draw(row, &samplings[slot as usize], slot, &[], &vec![0; position as usize])
                });
                assert_eq!(*tokens, Vec::from_iter(expected), "{setup:?}, step {index}");
                all.extend(logits);
            }
            all
        });
        assert!(results.iter().all(|logits| error(logits, &results[0]) <= TOLERANCE));
    }
}

#[test]
fn the_ledger_counts_the_nodes_of_the_drafters_graphs() {
    const NODE_BYTES: u64 = 8 << 10;
    let sizing = CudaSizing { card: &Card::with_total(None, GIB), graphs: true };
    let graph = with_feature_drafter(1);
    let planned = |graph: Graph| {
        let plan = RankPlan::new(graph, &sizing, StepLimits::new(STEP_TOKENS, 1), true);
        sizing.overheads(&plan, 4, Case::Best).graphs.unwrap() / NODE_BYTES
    };
    // Both plans have graphs of one row and of two.
    let without = Graph { draft_tokens: 1, ..graph.clone().with_drafts(0) };
    let planned = (planned(graph.clone()) - planned(without)) / 2;
    let sequences = StepScript::sequences(&[1], graph.vocab);
    let run = on_cards(&graph, &sequences, (1, true), STEP_TOKENS, |cuda, mut script| {
        let step = script.step(1, || 1).step;
        cuda.forward(&step, &[]).unwrap();
        cuda.device().take_counts();
        run(cuda, &drafter_batch(step, vec![0], vec![0]));
        cuda.device().take_counts().graph_nodes as u64
    });
    assert!((1..=planned).contains(&run[0]), "{run:?} nodes ran, and {planned} were planned");
}
