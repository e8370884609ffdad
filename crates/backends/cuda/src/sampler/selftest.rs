//! The sampler on one card, against the one that sorts.

use std::sync::Arc;

use plimsoll_backend::Fault;
use plimsoll_cuda_driver::Device;
use plimsoll_request::{Mask, Sampling};
use plimsoll_sampler::{Admission, SamplerShape, Task, reference};

use super::{CudaSampler, workspace_bytes};
use crate::fault;

/// Several chunks, and the last a part of one.
const VOCAB: usize = 9001;
const STEPS: u32 = 4;
const TOP: u32 = 3;

/// The largest error of a logprob, or infinity if a token differs. The later selections run as graphs.
pub fn error(device: &dyn Device) -> Result<f32, Fault> {
    let (mut rng, mut sequences) = (fastrand::Rng::with_seed(1), sequences());
    let rows = sequences.len();
    let shape = SamplerShape { vocab: VOCAB, width: VOCAB, ranks: 1, slots: rows, rows, threads: 0 };
    let bytes = rows * VOCAB * size_of::<f32>();
    let workspace = device.arena(workspace_bytes(&shape) as usize).map_err(fault)?;
    let (logits, mut staging) = (device.arena(bytes).map_err(fault)?, device.pinned(bytes).map_err(fault)?);
    let mut sampler = CudaSampler::new(device, shape, rows, 0, workspace, logits).map_err(fault)?;
    sequences.iter().try_for_each(|sequence| sampler.admit(sequence)).map_err(fault)?;
    let mut worst = 0f32;
    for step in 0..STEPS {
        if step == 1 {
            sampler.capture(device, rows).map_err(fault)?;
        }
        let values: Vec<f32> = (0..rows * VOCAB).map(|_| 8.0 * (rng.f32() + rng.f32() + rng.f32())).collect();
        staging.bytes().map_err(fault)?.copy_from_slice(bytemuck::cast_slice(&values));
        staging.upload(0, logits).map_err(fault)?;
        let mask = Mask((0..VOCAB / 32).map(|_| rng.u32(..)).collect());
        let draw = |it: &Admission| Task::Draw { slot: it.slot, position: it.prompt_tokens + step, top: Some(TOP) };
        let tasks: Vec<_> = sequences.iter().map(draw).collect();
        sampler.begin(&tasks, &[Some(mask.clone())]).and_then(|()| sampler.sample(device, &tasks)).map_err(fault)?;
        let answers = sampler.collect().map_err(fault)?.answers;
        for ((sequence, row), answer) in sequences.iter_mut().zip(values.chunks(VOCAB)).zip(answers) {
            let Admission { slot, choice, sampling, prompt, output, .. } = sequence;
            let allow = |(&logit, token)| if *slot > 0 || mask.allows(token) { logit } else { f32::NEG_INFINITY };
            let allowed: Vec<f32> = row.iter().zip(0..).map(allow).collect();
            let token = reference::draw(&allowed, sampling, *choice, prompt, output);
            let (got, expected) = (answer.logprobs.unwrap_or_default(), reference::logprobs(row, token, TOP as usize));
            let same_top = got.top.iter().map(|it| it.token).eq(expected.top.iter().map(|it| it.token));
            let error = (got.logprob - expected.logprob).abs();
            worst = worst.max(if answer.token == token && same_top && !error.is_nan() { error } else { f32::INFINITY });
            output.push(token);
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
