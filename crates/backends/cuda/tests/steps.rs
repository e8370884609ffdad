//! Whole steps on simulated cards: drawn tokens that stay there, steps queued ahead, and the host's round trips.
#![cfg(feature = "cuda-sim")]

mod decoding;

use decoding::{DENSE, EXPERTS, PROMPT_TOKENS, counts, on_ranks};
use plimsoll_backend::{Batch, StepQueue};
use plimsoll_cards::Card;
use plimsoll_cuda::{Cuda, CudaSizing};
use plimsoll_planner::{Case, GIB, RankPlan, StepLimits};
use plimsoll_request::{Mask, Sampling};
use plimsoll_sampler::{Task, reference};
use plimsoll_scheduler::Input;

#[test]
fn a_step_of_decoding_makes_one_round_trip_and_never_leaves_the_card_idle() {
    let top_p = Sampling { top_p: 0.9, ..Sampling::default() };
    let greedy = Sampling { temperature: 0.0, ..Sampling::default() };
    let everything = Sampling { top_k: 9, min_p: 0.01, frequency_penalty: 0.5, ..top_p.clone() };
    for (case, ranks) in [(DENSE, 1), (EXPERTS, 2)] {
        for (sampling, replays) in [(&greedy, 1), (&top_p, 2), (&everything, 2)] {
            let got = counts(case, ranks, sampling);
            let got = (got.waits, got.drains, got.launches, got.replays, got.copies);
            assert_eq!(got, (1, 0, 0, replays, 3), "{ranks} ranks, {sampling:?}");
        }
    }
}

#[test]
fn the_ledger_counts_the_launches_that_add_up_split_sums_of_f16() {
    const NODE_BYTES: u64 = 8 << 10;
    let sizing = CudaSizing { card: &Card::with_total(None, GIB), graphs: true };
    let [bf16, f16] = ["linear + residual", "F16 linear + residual"].map(|case| {
        let planned = |cuda: &mut Cuda, _| {
            // One sequence has one graph.
            let plan = RankPlan::new(cuda.plan().graph.clone(), &sizing, StepLimits::new(1, 1), true);
            sizing.overheads(&plan, 1, Case::Best).graphs.unwrap() / NODE_BYTES
        };
        let sampling = Sampling::default();
        (counts(case, 1, &sampling).graph_nodes as u64, on_ranks(case, (1, false), &[sampling], planned)[0])
    });
    assert!((1..=f16.1 - bf16.1).contains(&(f16.0 - bf16.0)), "nodes run and planned: {bf16:?}, {f16:?}");
}

/// The reference is given the card's own logits, from a second run in which the host names every token. Five sequences
/// leave three rows of their graph as padding.
#[test]
fn steps_queued_ahead_draw_the_tokens_of_the_reference() {
    let warm = Sampling { temperature: 2.0, seed: 3, ..Sampling::default() };
    let samplings = [
        Sampling { temperature: 0.0, presence_penalty: 9.0, ..warm.clone() },
        Sampling { top_p: 0.8, frequency_penalty: 2.0, ..warm.clone() },
        Sampling { top_k: 7, top_p: 0.9, repetition_penalty: 3.0, ..warm.clone() },
        Sampling { min_p: 0.3, ..warm.clone() },
        warm,
    ];
    let mask = |step: usize| Mask([0x1111_1111 << (step % 4); 2].into());
    for setup in [(1, true), (2, true), (2, false)] {
        let drawn = on_ranks(DENSE, setup, &samplings, |cuda, mut batches| {
            let mut steps = Vec::new();
            for (step, batch) in batches.iter_mut().enumerate() {
                batch.masks = (0..5).map(|slot| (slot == step % 5).then(|| mask(step))).collect();
                cuda.submit(batch).unwrap();
                steps.extend((step > 0).then(|| cuda.collect().unwrap()));
            }
            steps.push(cuda.collect().unwrap());
            Vec::from_iter(steps.iter().map(|step| Vec::from_iter(step.answers.iter().map(|answer| answer.token))))
        });
        assert!(drawn.iter().all(|tokens| *tokens == drawn[0]), "ranks disagree: {drawn:?}");
        let drawn = &drawn[0];
        let shards = on_ranks(DENSE, setup, &samplings, |cuda, mut batches| {
            for (batch, tokens) in batches[1..].iter_mut().zip(drawn) {
                batch.step.inputs = tokens.iter().copied().map(Input::Token).collect();
            }
            let logits = Vec::from_iter(batches.iter().map(|batch| cuda.logits(&batch.step, &batch.rows).unwrap()));
            (logits, batches.swap_remove(0).admissions, cuda.plan().graph.vocab)
        });
        let (_, admissions, vocab) = &shards[0];
        for (slot, admission) in admissions.iter().enumerate() {
            let mut output = Vec::new();
            for (step, tokens) in drawn.iter().enumerate() {
                let row = shards.iter().flat_map(|(logits, ..)| &logits[step][slot]).take(*vocab).zip(0..);
                let allows = |token| slot != step % 5 || mask(step).allows(token);
                let row = Vec::from_iter(row.map(|(&it, token)| if allows(token) { it } else { f32::NEG_INFINITY }));
                output.push(reference::draw(&row, &admission.sampling, admission.choice, &admission.prompt, &output));
                assert_eq!(tokens[slot], output[step], "{setup:?}, slot {slot}, step {step}");
            }
        }
    }
}

#[test]
fn a_step_of_several_tiles_is_answered_in_one_round_trip() {
    let run = |cuda: &mut Cuda, mut batches: Vec<Batch>| {
        let mut batch = batches.swap_remove(0);
        batch.rows = (0..batch.step.inputs.len() as u32).collect();
        assert!(batch.rows.len() > 2 * cuda.plan().limits.tile_rows());
        batch.tasks = batch.rows.iter().map(|row| Task::Score { token: row % 50, top: row % 21 }).collect();
        let logits = cuda.logits(&batch.step, &batch.rows).unwrap();
        cuda.device().take_counts();
        cuda.submit(&batch).unwrap();
        let answers = cuda.collect().unwrap().answers;
        assert_eq!((cuda.device().take_counts().waits, answers.len()), (1, logits.len()));
        for (row, (answer, logits)) in (0..).zip(answers.into_iter().zip(logits)) {
            let expected = reference::logprobs(&logits[..cuda.plan().graph.vocab], row % 50, row as usize % 21);
            let got = answer.logprobs.unwrap();
            assert!(got.top.iter().map(|it| it.token).eq(expected.top.iter().map(|it| it.token)), "row {row}");
            assert!(got.rank == expected.rank && (got.logprob - expected.logprob).abs() < 1e-5, "row {row}");
        }
    };
    on_ranks(DENSE, (1, false), &vec![Sampling::default(); 256 / PROMPT_TOKENS], run);
}
