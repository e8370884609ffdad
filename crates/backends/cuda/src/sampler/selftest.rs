//! The sampler on one card, against the one that sorts.

use std::sync::Arc;

use plimsoll_backend::Fault;
use plimsoll_cuda_driver::Device;
use plimsoll_graph::ProgramRole;
use plimsoll_request::{Mask, Sampling};
use plimsoll_sampler::{Admission, Answer, SamplerShape, Task, reference};

use super::{CudaSampler, workspace_bytes};
use crate::fault;

/// Several chunks, and the last a part of one.
const VOCAB: usize = 9001;
const STEPS: u32 = 4;
const TOP: u32 = 3;
/// A draw and the rows that verify its draft.
const SEQUENCE_ROWS: usize = 3;

/// The largest error of a logprob, or infinity if a token differs. The later selections run as graphs.
pub fn error(device: &dyn Device) -> Result<f32, Fault> {
    let (mut rng, mut sequences) = (fastrand::Rng::with_seed(1), sequences());
    let (slots, rows) = (sequences.len(), sequences.len() * SEQUENCE_ROWS);
    let shape = SamplerShape { vocab: VOCAB, width: VOCAB, ranks: 1, slots, rows, threads: 0 };
    let bytes = rows * VOCAB * size_of::<f32>();
    let workspace = device.arena(workspace_bytes(&shape) as usize).map_err(fault)?;
    let (logits, mut staging) = (device.arena(bytes).map_err(fault)?, device.pinned(bytes).map_err(fault)?);
    let mut sampler = CudaSampler::new(device, shape, rows, 0, workspace, logits).map_err(fault)?;
    sequences.iter().try_for_each(|sequence| sampler.admit(sequence)).map_err(fault)?;
    let mut worst = 0f32;
    for step in 0..STEPS {
        if step == 1 {
            sampler.capture(device, ProgramRole::Model, rows).map_err(fault)?;
        }
        let values: Vec<f32> = (0..rows * VOCAB).map(|_| 8.0 * (rng.f32() + rng.f32() + rng.f32())).collect();
        staging.bytes().map_err(fault)?.copy_from_slice(bytemuck::cast_slice(&values));
        staging.upload(0, logits).map_err(fault)?;
        let mask = Mask((0..VOCAB / 32).map(|_| rng.u32(..)).collect());
        let (mut tasks, mut expected) = (Vec::new(), Vec::new());
        for (sequence, own) in sequences.iter_mut().zip(values.chunks(SEQUENCE_ROWS * VOCAB)) {
            let Admission { slot, choice, sampling, prompt, output, .. } = sequence;
            let (slot, top, accepted) = (*slot, Some(TOP), rng.usize(..SEQUENCE_ROWS));
            let mut supposed = output.clone();
            for (index, row) in own.chunks(VOCAB).enumerate() {
                let position = (prompt.len() + supposed.len()) as u32;
                let is_allowed = |token| !tasks.is_empty() || mask.allows(token);
                let allow = |(&logit, token)| if is_allowed(token) { logit } else { f32::NEG_INFINITY };
                let allowed: Vec<f32> = row.iter().zip(0..).map(allow).collect();
                let token = reference::draw(&allowed, sampling, *choice, prompt, &supposed);
                tasks.push(match supposed.last() {
                    Some(&after) if index > 0 => Task::Verify { slot, position, top, after },
                    _ => Task::Draw { slot, position, top },
                });
                expected.push((token, reference::logprobs(row, token, TOP as usize)));
                output.extend((index <= accepted).then_some(token));
                supposed.push(if index == accepted { (token + 1) % VOCAB as u32 } else { token });
            }
        }
        sampler.begin(ProgramRole::Model, &tasks, &[Some(mask)]).map_err(fault)?;
        sampler.sample(device, &tasks).map_err(fault)?;
        for (Answer { token, logprobs }, (drawn, expected)) in
            sampler.collect().map_err(fault)?.answers.into_iter().zip(expected)
        {
            let got = logprobs.unwrap_or_default();
            let same_top = got.top.iter().map(|it| it.token).eq(expected.top.iter().map(|it| it.token));
            let error = (got.logprob - expected.logprob).abs();
            worst = worst.max(if token == drawn && same_top && !error.is_nan() { error } else { f32::INFINITY });
        }
    }
    Ok(worst)
}

fn sequences() -> Vec<Admission> {
    let warm = Sampling { temperature: 0.8, ..Sampling::default() };
    let few = Sampling { allowed_tokens: vec![5, 4500, 9000], ..warm.clone() };
    let all = [
        warm.clone(),
        Sampling { temperature: 0.0, ..warm.clone() },
        Sampling { top_k: 40, top_p: 0.9, min_p: 0.01, ..warm.clone() },
        Sampling { logit_bias: vec![(4500, 30.0)], bad_words: vec![vec![4500, 4500]], ..few.clone() },
        Sampling { repetition_penalty: 3.0, frequency_penalty: 2.0, stop_tokens: vec![9000], min_tokens: 2, ..few },
    ];
    let admit = |(sampling, slot)| {
        let (sampling, prompt) = (Arc::new(sampling), Arc::from([5, 6]));
        Admission { slot, choice: slot, sampling, prompt_tokens: 2, prompt, output: Vec::new() }
    };
    all.into_iter().zip(0..).map(admit).collect()
}
