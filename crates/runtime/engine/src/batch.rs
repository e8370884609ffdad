//! What the sampler is to do in a step.

use std::sync::Arc;

use plimsoll_backend::Batch;
use plimsoll_request::{Mask, Request};
use plimsoll_sampler::{Admission, Task};
use plimsoll_scheduler::{Sequence, SequenceId, Step, Work};

use crate::beam;
use crate::footprint::{ADMISSIONS_BYTES, admission_bytes};

/// Holds one step's admissions to their share of the plan.
#[derive(Default)]
pub(crate) struct Admissions {
    bytes: u64,
}

impl Admissions {
    pub fn accept(&mut self, request: &Request, sequence: &Sequence) -> bool {
        let has_room = self.bytes < ADMISSIONS_BYTES;
        if samples(request) {
            let (prompt, output) = history(request, sequence);
            self.bytes += admission_bytes(request.sampling.heap_bytes(), prompt.len() + output.len());
        }
        has_room
    }
}

/// Every list is allocated at its final size, which the plan counts on.
pub(crate) fn build<'a>(
    step: Step,
    work: &[Work],
    masks: Vec<(u32, Mask)>,
    owner: impl Fn(SequenceId) -> (&'a Request, &'a Sequence),
) -> Batch {
    let task_count = work.iter().map(|work| work.scores.len() + usize::from(work.draws)).sum();
    let (mut rows, mut tasks) = (Vec::with_capacity(task_count), Vec::with_capacity(task_count));
    let mut admissions = Vec::with_capacity(work.iter().filter(|work| work.admitted).count());
    let mut first_row = 0;
    for (chunk, work) in step.chunks.iter().zip(work) {
        let (request, sequence) = owner(work.id);
        if work.admitted && samples(request) {
            admissions.push(admission(work, request, sequence));
        }
        let mut ask = |position: u32, task| {
            rows.push(first_row + (position - 1 - chunk.position));
            tasks.push(task);
        };
        for position in work.scores.clone() {
            let top = request.prompt_logprobs.unwrap_or(0);
            ask(position, Task::Score { token: request.prompt[position as usize], top });
        }
        let position = chunk.position + chunk.tokens;
        if work.draws && samples(request) {
            ask(position, Task::Draw { slot: work.slot, position, top: request.logprobs });
        } else if work.draws {
            ask(position, Task::List { top: beam::candidates(request).max(request.logprobs.unwrap_or(0)) });
        }
        first_row += chunk.tokens;
    }
    Batch { step, admissions, masks, rows, tasks }
}

fn admission(work: &Work, request: &Request, sequence: &Sequence) -> Admission {
    let (prompt, output) = history(request, sequence);
    Admission {
        slot: work.slot,
        choice: work.id.branch,
        sampling: Arc::clone(&request.sampling),
        prompt_tokens: request.prompt.len() as u32,
        prompt: if prompt.is_empty() { Arc::default() } else { Arc::clone(&request.prompt) },
        output: output.to_vec(),
    }
}

fn history<'a>(request: &'a Request, sequence: &'a Sequence) -> (&'a [u32], &'a [u32]) {
    if request.sampling.needs_history() { (&request.prompt, sequence.output()) } else { (&[], &[]) }
}

fn samples(request: &Request) -> bool {
    request.beams.is_none() && request.max_tokens > 0
}
