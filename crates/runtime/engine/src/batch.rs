//! What the sampler is to do in a step.

use std::sync::Arc;

use plimsoll_backend::Batch;
use plimsoll_request::{Mask, Request};
use plimsoll_sampler::{Admission, Task};
use plimsoll_scheduler::{Input, Sequence, SequenceId, Step, Work};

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

/// Every list is allocated at its final size, which the plan counts on. `owner` gives a sequence with its request, and
/// the masks of its draws if it has a grammar.
pub(crate) fn build<'a>(
    step: Step,
    work: &[Work],
    owner: impl Fn(SequenceId) -> (&'a Request, &'a Sequence, &'a [Mask]),
) -> Batch {
    let task_count = work.iter().map(|work| work.scores.len() + work.draw_count()).sum();
    let (mut rows, mut tasks, mut masks) = (Vec::with_capacity(task_count), Vec::with_capacity(task_count), Vec::new());
    let mut admissions = Vec::with_capacity(work.iter().filter(|work| work.admitted).count());
    let mut first_row = 0;
    for (chunk, work) in step.chunks.iter().zip(work) {
        let ((request, sequence, own_masks), slot) = (owner(work.id), work.slot);
        if work.admitted && samples(request) {
            admissions.push(admission(work, request, sequence));
        }
        let row_before = |position: u32| first_row + (position - 1 - chunk.position);
        for position in work.scores.clone() {
            rows.push(row_before(position));
            tasks.push(Task::Score {
                token: request.prompt[position as usize],
                top: request.prompt_logprobs.unwrap_or(0),
            });
        }
        for (index, position) in (0..work.draw_count()).zip(chunk.position + chunk.tokens - work.drafts..) {
            if let Some(mask) = own_masks.get(index) {
                masks.resize(task_count, None);
                masks[tasks.len()] = Some(mask.clone());
            }
            let (row, top) = (row_before(position), request.logprobs);
            rows.push(row);
            tasks.push(match step.inputs[row as usize] {
                Input::Token(after) if index > 0 => Task::Verify { slot, position, top, after },
                _ if samples(request) => Task::Draw { slot, position, top },
                _ => Task::List { top: beam::candidates(request).max(top.unwrap_or(0)) },
            });
        }
        first_row += chunk.tokens;
    }
    Batch { step, admissions, rows, tasks, masks, ..Batch::default() }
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
