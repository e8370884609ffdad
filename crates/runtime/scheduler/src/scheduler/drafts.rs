//! Drafts: guesses at a sequence's next tokens, which one step verifies together. They take only what a step and the
//! pool have to spare, so they never make anyone wait or be preempted.

use super::{Running, Scheduled, Scheduler};
use crate::{Chunk, DrafterKind, Input, SequenceId, Step};

/// What a step of the drafter is to run for one sequence.
#[derive(Clone, Copy, Debug)]
pub struct DrafterRow {
    pub id: SequenceId,
    pub token: u32,
    /// How far its position is past the last that the model has computed.
    pub ahead: u32,
}

/// What the next step is likely to hold, drafts aside.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StepLoad {
    pub sequences: u32,
    pub rows: u32,
}

impl Scheduler {
    /// Gives a running sequence a guess at the tokens after its last committed one. Its next chunk verifies as many as
    /// there is room for, and the rest are forgotten.
    pub fn propose(&mut self, id: SequenceId, draft: &[u32]) {
        let draft = &draft[..draft.len().min(self.config().speculation.draft_tokens as usize)];
        if let Some(index) = self.index_of(id).filter(|_| self.sequences[&id].pending == 0) {
            self.running[index].draft = draft.into();
        }
    }

    /// Keeps the start of the draft that was verified, and takes back the rest. The token after that start is still owed
    /// to [`Self::commit`].
    pub fn accept(&mut self, id: SequenceId, tokens: &[u32]) {
        let index = self.index_of(id);
        let sequence = self.sequences.get_mut(&id).expect("a removed sequence takes no token");
        sequence.accept(tokens);
        if let Some(index) = index {
            let allocation = &mut self.running[index].allocation;
            allocation.accept(tokens.len() as u32);
            // A steered sequence's commit may come after a short window has given these blocks back.
            self.cache.publish_blocks(allocation, sequence);
        }
    }

    pub fn load(&self) -> StepLoad {
        let newcomers = self.waiting().min(self.free_slots.len()) as u32;
        let wanted = |it: &Running| self.sequences[&it.id].runnable_len().saturating_sub(it.allocation.computed).max(1);
        let rows = self.running.iter().map(wanted).fold(newcomers, u32::saturating_add);
        StepLoad {
            sequences: self.running.len() as u32 + newcomers,
            rows: rows.min(self.config().max_num_batched_tokens),
        }
    }

    /// A step of the drafter, and for each of `rows` its place there, unless it found no room. Their sequences were in the
    /// last step that was scheduled, and what it verified has been settled. A draft's steps have no other step between them.
    pub fn drafter_step(&mut self, rows: &[DrafterRow]) -> (Step, Vec<Option<u32>>) {
        let mut step = Step::with_room(self.config());
        let places = rows.iter().map(|&row| self.add_drafter_chunk(&mut step, row)).collect::<Vec<_>>();
        let chunks = rows.iter().zip(&places).filter(|(_, place)| place.is_some());
        self.write_tables(&mut step, chunks.map(|(row, _)| row.id));
        (step, places.into_iter().map(Option::flatten).collect())
    }

    /// `None` if it adds no chunk. Otherwise the row's place, unless the chunk only catches up.
    fn add_drafter_chunk(
        &mut self,
        step: &mut Step,
        DrafterRow { id, token, ahead }: DrafterRow,
    ) -> Option<Option<u32>> {
        let room = self.config().max_num_batched_tokens - step.inputs.len() as u32;
        let lags = self.config().speculation.drafter == Some(DrafterKind::Lagging) && ahead == 1;
        let index = self.index_of(id).filter(|_| room > 0)?;
        let (allocation, sequence) = (&mut self.running[index].allocation, &self.sequences[&id]);
        let position = allocation.computed - 1 + ahead;
        if position >= sequence.final_len() || !self.cache.reserve(allocation, position + 1) {
            return None;
        }
        let behind = if lags { self.cache.catch_up(allocation, room) } else { position..position };
        let has_row = behind.end == position && (behind.len() as u32) < room;
        step.inputs.extend(behind.clone().map(|at| Input::Token(sequence.token(at).expect("the model has run it"))));
        step.inputs.extend(has_row.then_some(Input::Token(token)));
        let chunk = Chunk::new(behind.start, behind.len() as u32 + u32::from(has_row));
        step.chunks.push(match self.config().speculation.drafter {
            Some(DrafterKind::Tokens | DrafterKind::Features) => {
                let replayed = self.running[index].allocation.unapplied + ahead - 1;
                Chunk { replayed, tentative: replayed + 1, ..chunk }
            }
            _ => chunk,
        });
        Some(has_row.then(|| step.inputs.len() as u32 - 1))
    }

    /// Lengthens the step's chunks by their sequences' drafts, in order of priority.
    pub(super) fn add_drafts(&mut self, Scheduled { step, work, .. }: &mut Scheduled) {
        let config = self.config();
        let rows = step.chunks.iter().map(|chunk| chunk.tokens).sum::<u32>();
        let draws = work.iter().map(|work| work.scores.len() as u32 + u32::from(work.draws)).sum();
        let mut room = (config.max_num_batched_tokens - rows).min(config.speculation.draws.saturating_sub(draws));
        for (chunk, work) in step.chunks.iter_mut().zip(work).filter(|(_, work)| work.draws) {
            let index = self.index_of(work.id).expect("a chunk has a slot");
            let Running { allocation, draft, .. } = &mut self.running[index];
            let sequence = self.sequences.get_mut(&work.id).expect("a slot has a sequence");
            let end = allocation.computed;
            let most =
                (draft.len() as u32).min(room).min(sequence.final_len() - end).min(self.cache.draft_room(allocation));
            work.drafts = (1..=most).rev().find(|drafts| self.cache.reserve(allocation, end + drafts)).unwrap_or(0);
            sequence.is_verifying = work.drafts > 0;
            chunk.tokens += work.drafts;
            (chunk.tentative, work.tokens) = (work.drafts, chunk.tokens);
            room -= work.drafts;
        }
    }
}
