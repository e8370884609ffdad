//! The drafter's steps between two of the model's. Each gives every unfinished draft one more token.

use std::sync::Arc;

use plimsoll_backend::Batch;
use plimsoll_sampler::{Answer, Task};
use plimsoll_scheduler::{DrafterKind, DrafterRow, Input, Scheduler, Step, Work};

use super::Draft;

pub(super) struct DrafterRound {
    pub kind: DrafterKind,
    /// From the drafter's tokens to the model's, where they differ.
    pub token_map: Option<Arc<[u32]>>,
    /// The model's step with the drafter's inputs, if the drafter has yet to follow it.
    pub unfollowed: Option<Step>,
}

/// The model's step, for a drafter to run too. One that reads features pairs each row's with the token after it.
///
/// A drafter takes an image for a run of token 0, at plain positions. That can only change how often it is right.
pub(super) fn follower(kind: DrafterKind, batch: &Batch, work: &[Work], answers: &[Answer]) -> Step {
    let mut step = Step { copies: Vec::new(), rotary: Vec::new(), spans: Vec::new(), ..batch.step.clone() };
    for input in step.inputs.iter_mut().filter(|input| matches!(input, Input::Media { .. })) {
        *input = Input::Token(0);
    }
    if kind == DrafterKind::Features {
        step.inputs.rotate_left(1);
        let mut end = 0;
        for (chunk, work) in step.chunks.iter().zip(work) {
            end += chunk.tokens as usize;
            step.inputs[end - 1] = Input::Token(work.next_token.unwrap_or(0));
        }
        // A score's answer is the prompt's own token.
        for (&row, answer) in batch.rows.iter().zip(answers) {
            step.inputs[row as usize] = Input::Token(answer.token);
        }
    }
    step
}

impl DrafterRound {
    /// `None` once the drafts are finished. Those that this step does not extend are finished too.
    pub fn next_batch(&mut self, drafts: &mut [Draft], scheduler: &mut Scheduler) -> Option<Batch> {
        let (step, features) = match self.unfollowed.take() {
            Some(step) if self.kind == DrafterKind::Tokens => {
                return Some(Batch { step, drafter: Some(Vec::new()), ..Batch::default() });
            }
            Some(step) => {
                let features = (0..step.inputs.len() as u32).collect();
                (step, features)
            }
            None => self.extend(drafts, scheduler)?,
        };
        let open = drafts.iter().filter(|draft| draft.is_open());
        let (rows, tasks) = open.map(|draft| (draft.row, self.task(draft))).unzip();
        Some(Batch { step, rows, tasks, drafter: Some(features), ..Batch::default() })
    }

    /// `ends` says whether a token is of no use in a sequence's draft, which then ends before it.
    pub fn hear(&self, drafts: &mut [Draft], answers: Vec<Answer>, ends: impl Fn(&Draft, u32) -> bool) {
        for (draft, Answer { token, .. }) in drafts.iter_mut().filter(|draft| draft.is_open()).zip(answers) {
            let token = self.token_map.as_ref().map_or(token, |map| map[token as usize]);
            if ends(draft, token) { draft.finish() } else { draft.tokens.push(token) }
        }
    }

    fn extend(&self, drafts: &mut [Draft], scheduler: &mut Scheduler) -> Option<(Step, Vec<u32>)> {
        let row = |draft: &Draft| DrafterRow {
            id: draft.drawn.id,
            token: draft.tokens.last().copied().unwrap_or(draft.drawn.token),
            ahead: match self.kind {
                DrafterKind::Lagging | DrafterKind::Tokens => draft.tokens.len() as u32 + 1,
                DrafterKind::Features => draft.tokens.len() as u32,
                DrafterKind::Assistant => 0,
            },
        };
        let rows = Vec::from_iter(drafts.iter().filter(|draft| draft.is_open()).map(row));
        if rows.is_empty() {
            return None;
        }
        let ((step, places), mut features) = (scheduler.drafter_step(&rows), Vec::new());
        for (draft, place) in drafts.iter_mut().filter(|draft| draft.is_open()).zip(places) {
            match place {
                Some(place) => features.push(std::mem::replace(&mut draft.row, place)),
                None => draft.finish(),
            }
        }
        (!step.chunks.is_empty()).then_some((step, features))
    }

    /// Noise belongs to a token's id, so a drafter with ids of its own cannot share the model's.
    fn task(&self, Draft { drawn, tokens, .. }: &Draft) -> Task {
        match self.token_map {
            None => Task::Propose { slot: drawn.slot, position: drawn.position + 1 + tokens.len() as u32 },
            Some(_) => Task::List { top: 0 },
        }
    }
}
