//! Random batches, with all options mixed, which every back end's sampler must answer as the one that sorts does.

use std::sync::Arc;

use fastrand::Rng;
use plimsoll_request::{Logprobs, Mask, Sampling};
use plimsoll_sampler::{Admission, Answer, MAX_TOP, SamplerShape, Task, reference};

use crate::group::{bell, fresh};

const SLOTS: usize = 6;
pub const ROWS: usize = 2 * SLOTS + 2;
const STEPS: usize = 12;

/// A group of ranks that takes whole rows of logits.
pub trait Subject {
    fn admit(&mut self, admission: &Admission);

    fn answer(&mut self, rows: &[Vec<f32>], tasks: &[Task], masks: &[Option<Mask>]) -> Vec<Answer>;

    /// On each rank.
    fn last_drawn(&self, slot: u32) -> Vec<u32>;
}

/// Sequences come, draw, and move to other slots as after a preemption. Every answer is checked.
pub fn simulate(rng: &mut Rng, shape: SamplerShape, case: &str, group: &mut impl Subject) -> Vec<Answer> {
    let mut all = Vec::new();
    let mut sequences: Vec<_> = (0..SLOTS as u32).map(|slot| sequence(rng, slot, shape.vocab)).collect();
    sequences.iter().for_each(|sequence| group.admit(&as_sent(sequence)));
    for step in 0..STEPS {
        let slot = rng.usize(..SLOTS);
        let moved = Admission { slot: slot as u32, ..sequences[rng.usize(..SLOTS)].clone() };
        sequences[slot] = if rng.bool() { moved } else { sequence(rng, slot as u32, shape.vocab) };
        group.admit(&as_sent(&sequences[slot]));

        let cases = cases(rng, &mut sequences, shape.vocab);
        let (rows, tasks): (Vec<_>, Vec<_>) = cases.iter().map(|it| (it.logits.clone(), it.task)).unzip();
        let answers = group.answer(&rows, &tasks, &Vec::from_iter(cases.iter().map(|it| it.mask.clone())));
        assert_eq!(answers.len(), cases.len(), "{case}");
        for (answer, Row { task, expected, .. }) in answers.iter().zip(&cases) {
            check(answer, expected, &format!("{case}, step {step}, {task:?}"));
            if let Task::Draw { slot, .. } = *task {
                let last = sequences[slot as usize].output.last();
                assert!(group.last_drawn(slot).iter().all(|token| Some(token) == last), "{case}");
            }
        }
        all.extend(answers);
    }
    all
}

struct Row {
    logits: Vec<f32>,
    task: Task,
    mask: Option<Mask>,
    expected: Answer,
}

/// A step's rows. Each sequence gets the tokens that count.
fn cases(rng: &mut Rng, sequences: &mut [Admission], vocab: usize) -> Vec<Row> {
    let mut rows = Vec::new();
    let tasks = tasks(rng, sequences, vocab);
    let mut room = ROWS - tasks.len();
    for mut task in tasks {
        let slot = task.draw().map_or(0, |(slot, _)| slot as usize);
        let (mut supposed, mut counts) = (sequences[slot].clone(), true);
        loop {
            let draws = matches!(task, Task::Draw { .. } | Task::Verify { .. });
            let words = (draws && rng.u8(..6) == 0).then(|| rng.usize(..=vocab.div_ceil(32)));
            let (logits, mask) =
                (logits(rng, vocab), words.map(|words| Mask((0..words).map(|_| rng.u32(..)).collect())));
            let expected = expected(&logits, mask.as_ref(), task, &supposed);
            let token = expected.token;
            rows.push(Row { logits, task, mask, expected });
            sequences[slot].output.extend((draws && counts).then_some(token));
            if !draws || room == 0 || rng.u8(..3) == 0 {
                break;
            }
            let after = if rng.u8(..3) == 0 { rng.u32(..vocab as u32) } else { token };
            supposed.output.push(after);
            let position = supposed.prompt_tokens + supposed.output.len() as u32;
            task = Task::Verify { slot: slot as u32, position, top: rng.bool().then_some(2), after };
            (room, counts) = (room - 1, counts && after == token);
        }
    }
    rows
}

fn expected(row: &[f32], mask: Option<&Mask>, task: Task, sequence: &Admission) -> Answer {
    let Admission { choice, sampling, prompt, output, .. } = sequence;
    let (token, top) = match task {
        Task::Draw { top, .. } | Task::Verify { top, .. } => {
            let allows = |token| mask.is_none_or(|mask| mask.allows(token));
            let masked =
                row.iter().zip(0..).map(|(&logit, token)| if allows(token) { logit } else { f32::NEG_INFINITY });
            (reference::draw(&masked.collect::<Vec<_>>(), sampling, *choice, prompt, output), top)
        }
        Task::Propose { .. } => {
            let Sampling { temperature, top_k, top_p, min_p, seed, .. } = **sampling;
            let unruled = Sampling { temperature, top_k, top_p, min_p, seed, ..Sampling::default() };
            (reference::draw(row, &unruled, *choice, prompt, output), None)
        }
        Task::Score { token, top } => (token, Some(top)),
        Task::List { top } => (reference::logprobs(row, 0, 1).top[0].token, Some(top)),
    };
    let logprobs = top.map(|top| reference::logprobs(row, token, top as usize));
    let rank = |logprobs: &Logprobs| if matches!(task, Task::Score { .. }) { logprobs.rank } else { 0 };
    Answer { token, logprobs: logprobs.map(|logprobs| Logprobs { rank: rank(&logprobs), ..logprobs }) }
}

fn check(got: &Answer, expected: &Answer, case: &str) {
    assert_eq!((got.token, got.logprobs.is_some()), (expected.token, expected.logprobs.is_some()), "{case}");
    let (Some(got), Some(expected)) = (&got.logprobs, &expected.logprobs) else { return };
    let close = |a: f32, b: f32| (a - b).abs() <= 2e-6 * (1.0 + b.abs());
    let tops = got.top.iter().zip(&expected.top).all(|(a, b)| a.token == b.token && close(a.logprob, b.logprob));
    let sizes = (got.rank, got.top.len()) == (expected.rank, expected.top.len());
    assert!(tops && sizes && close(got.logprob, expected.logprob), "{case}: {got:?} for {expected:?}");
}

/// The history travels only where the request needs it.
fn as_sent(sequence: &Admission) -> Admission {
    if sequence.sampling.needs_history() {
        return sequence.clone();
    }
    Admission { prompt: Arc::new([]), output: Vec::new(), ..sequence.clone() }
}

fn tasks(rng: &mut Rng, sequences: &[Admission], vocab: usize) -> Vec<Task> {
    let top = |rng: &mut Rng| one_of(rng, [0, 1, 5, 20, MAX_TOP as u32]);
    let mut tasks = vec![Task::Score { token: rng.u32(..vocab as u32), top: top(rng) }, Task::List { top: top(rng) }];
    tasks.extend(sequences.iter().map(|&Admission { slot, prompt_tokens, ref output, .. }| {
        let position = prompt_tokens + output.len() as u32;
        match rng.u8(..8) {
            0 => Task::Propose { slot, position },
            _ => Task::Draw { slot, position, top: rng.bool().then(|| top(rng)) },
        }
    }));
    rng.shuffle(&mut tasks);
    tasks.truncate(rng.usize(..ROWS + 2));
    tasks
}

fn sequence(rng: &mut Rng, slot: u32, vocab: usize) -> Admission {
    let tokens = |rng: &mut Rng, most: usize| -> Vec<u32> {
        (0..rng.usize(1..=most)).map(|_| rng.u32(..vocab as u32)).collect()
    };
    let set = |rng: &mut Rng, most: usize| {
        let mut set = if rng.u8(..4) == 0 { tokens(rng, most) } else { Vec::new() };
        set.sort_unstable();
        set.dedup();
        set
    };
    let sampling = Sampling {
        temperature: one_of(rng, [0.0, 1e-30, 1e-5, 0.3, 0.7, 1.0, 1.0, 1.0, 3.0, 100.0, f32::MAX]),
        top_k: one_of(rng, [0, 0, 0, 0, 1, 2, 12, vocab as u32 / 2, vocab as u32, u32::MAX]),
        top_p: one_of(rng, [1.0, 1.0, 1.0, 1e-30, 0.25, 0.5, 0.9, 0.999_999_9]),
        min_p: one_of(rng, [0.0, 0.0, 0.0, 0.0, 1e-30, 0.05, 1.0]),
        repetition_penalty: one_of(rng, [1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 0.5, 1.8, 1e-40, f32::MAX]),
        presence_penalty: one_of(rng, [0.0, 0.0, 0.0, 0.0, 0.0, -2.0, 1.5]),
        frequency_penalty: one_of(rng, [0.0, 0.0, 0.0, 0.0, 0.0, 0.0, -1.0, 2.0, f32::MIN]),
        logit_bias: set(rng, 30).into_iter().map(|token| (token, one_of(rng, [-100.0, 0.5, 4.0, f32::MAX]))).collect(),
        allowed_tokens: set(rng, 40),
        bad_words: (0..one_of(rng, [0, 0, 1, 12])).map(|_| tokens(rng, 3)).collect(),
        stop_tokens: set(rng, 6),
        min_tokens: one_of(rng, [0, 2, 5, u32::MAX]),
        seed: rng.u64(..),
    };
    let prompt = tokens(rng, 20);
    Admission {
        choice: rng.u32(..4),
        prompt_tokens: prompt.len() as u32,
        prompt: prompt.into(),
        ..fresh(slot, &sampling)
    }
}

/// In a tiny vocabulary, bad words and penalties come into play at almost every step.
pub fn vocab(rng: &mut Rng) -> usize {
    let most = one_of(rng, [4, 12, 300, 3000]);
    rng.usize(1..=most)
}

fn logits(rng: &mut Rng, vocab: usize) -> Vec<f32> {
    const ODD: [f32; 8] = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, f32::MAX, f32::MIN, 0.0, -0.0, 1e-42];
    let value: fn(&mut Rng) -> f32 = match rng.u8(..10) {
        0 => |rng| (2.0 * bell(rng)).round(),
        1 => |_| -1.5,
        2 => |rng| f32::from_bits(1f32.to_bits() + rng.u32(..600)),
        3 => |rng| 0.01 * bell(rng),
        4 => |rng| if rng.u8(..20) == 0 { one_of(rng, ODD) } else { bell(rng) },
        5 => |rng| f32::from_bits(rng.u32(..)),
        6 => |rng| bell(rng) - 30.0,
        _ => |rng| 3.0 * bell(rng),
    };
    let mut row: Vec<_> = (0..vocab).map(|_| value(rng)).collect();
    let edge = rng.usize(..=vocab);
    match rng.u8(..10) {
        0 => row[..edge].fill(f32::NEG_INFINITY),
        1 => row[edge..].fill(f32::NEG_INFINITY),
        _ => {}
    }
    row
}

pub fn one_of<T: Copy, const N: usize>(rng: &mut Rng, options: [T; N]) -> T {
    options[rng.usize(..N)]
}
