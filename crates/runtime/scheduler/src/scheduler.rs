//! Who runs in each step: the oldest first, and the youngest gives way.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::cache::{Cache, Lease};
use crate::{Census, Chunk, Config, Input, Sequence, SequenceId, Step};

/// A step, and whose it is.
#[derive(Debug)]
pub struct Scheduled {
    pub step: Step,
    /// One for each chunk.
    pub work: Vec<Work>,
}

/// What a chunk means for its sequence.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Work {
    pub id: SequenceId,
    pub slot: u32,
    /// The sequence has just taken its slot, so whatever lies before the chunk came from the prefix cache.
    pub admitted: bool,
    /// Positions of prompt tokens to score, each from the row of the position before it.
    pub scores: Range<u32>,
    /// The last row yields the next token, which is owed to [`Scheduler::commit`].
    pub draws: bool,
}

pub struct Scheduler {
    cache: Cache,
    /// Trees, because they shrink again: a waiting sequence is paid for by its request, and only while that lasts.
    sequences: BTreeMap<SequenceId, Box<Sequence>>,
    waiting: BTreeSet<SequenceId>,
    /// Oldest first.
    running: Vec<Seat>,
    free_slots: Vec<u32>,
    preemptions: u64,
}

pub(crate) struct Seat {
    id: SequenceId,
    slot: u32,
    lease: Lease,
}

impl Scheduler {
    /// # Panics
    /// If `config` is outside the bounds that it documents.
    pub fn new(config: Config) -> Self {
        assert!(config.max_chunks() > 0, "a step has room for no token: {config:?}");
        assert!(config.pages >= config.pages_per_sequence().max(1), "the pool cannot hold one sequence: {config:?}");
        Self {
            sequences: BTreeMap::new(),
            waiting: BTreeSet::new(),
            running: Vec::with_capacity(config.max_num_seqs as usize),
            free_slots: (0..config.max_num_seqs).rev().collect(),
            preemptions: 0,
            cache: Cache::new(config),
        }
    }

    /// Queues a sequence under an unused id.
    pub fn add(&mut self, id: SequenceId, sequence: Sequence) {
        assert!((1..self.config().max_model_len).contains(&sequence.final_len()), "{id:?} is empty or too long");
        self.sequences.insert(id, Box::new(sequence));
        self.waiting.insert(id);
    }

    /// Ends a sequence, if it is still there. Its pages are free for the next step, whatever is in flight.
    pub fn remove(&mut self, id: SequenceId) {
        if let Ok(index) = self.seat_of(id) {
            self.vacate(index);
        }
        self.waiting.remove(&id);
        self.sequences.remove(&id);
    }

    /// The next step, if anything can run. Every step that is given out must be run, and all but the latest must
    /// have been committed. `may_admit` can hold the head of the queue over to a later step.
    pub fn schedule(&mut self, may_admit: impl FnMut(SequenceId, &Sequence) -> bool) -> Option<Scheduled> {
        self.settle();
        let mut draft = Scheduled::with_room(self.config());
        if let Some(promised) = self.continue_running(&mut draft) {
            self.admit(&mut draft, promised, may_admit);
        }
        self.write_tables(&mut draft);
        (!draft.work.is_empty()).then_some(draft)
    }

    /// Settles a sequence's oldest open draw.
    pub fn commit(&mut self, id: SequenceId, token: u32) {
        let seat = self.seat_of(id);
        let sequence = self.sequences.get_mut(&id).expect("a removed sequence takes no token");
        sequence.commit(token);
        if let Ok(index) = seat {
            self.cache.publish_blocks(&mut self.running[index].lease, sequence);
        } else if sequence.has_draws_left() {
            self.waiting.insert(id);
        }
    }

    /// Copies a resting sequence under a new branch of its request. Each then needs a commit of its own. They share
    /// their pages until one writes; a child that finds no slot waits, as if preempted.
    pub fn fork(&mut self, parent: SequenceId, branch: u32) -> SequenceId {
        let (id, sequence) = (SequenceId { branch, ..parent }, self.sequences[&parent].clone());
        assert!(sequence.is_resting(), "{parent:?} is forked while it runs");
        self.sequences.insert(id, sequence);
        if let Ok(index) = self.seat_of(parent) {
            let youngest = self.running.len() - 1;
            if self.free_slots.is_empty() && self.running[youngest].id.request > id.request {
                self.preempt(youngest);
            }
            if !self.free_slots.is_empty() {
                let lease = self.cache.share(&self.running[index].lease);
                self.seat(id, lease);
            }
        }
        id
    }

    /// For when nothing is in flight and yet nothing can be scheduled, as when resting beams hold the room that the
    /// others of their search need. Preempts one sequence, and says whether there was one.
    pub fn unblock(&mut self) -> bool {
        let resting = self.running.iter().rposition(|seat| self.sequences[&seat.id].is_resting());
        resting.or(self.running.len().checked_sub(1)).map(|index| self.preempt(index)).is_some()
    }

    pub fn sequence(&self, id: SequenceId) -> Option<&Sequence> {
        self.sequences.get(&id).map(Box::as_ref)
    }

    pub fn config(&self) -> &Config {
        &self.cache.config
    }

    pub fn census(&self) -> Census {
        self.cache.pool.census()
    }

    pub fn running(&self) -> usize {
        self.running.len()
    }

    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    pub fn preemptions(&self) -> u64 {
        self.preemptions
    }

    /// A sequence whose last chunk has been scheduled gives up its seat without waiting for the answer.
    fn settle(&mut self) {
        for index in (0..self.running.len()).rev() {
            let Seat { id, lease, .. } = &mut self.running[index];
            let sequence = &self.sequences[id];
            self.cache.settle(lease, sequence);
            if lease.computed == sequence.final_len() {
                self.vacate(index);
            }
        }
    }

    /// Goes by age, so that a victim is never part of the step, and keeps a token back for each decode further on.
    /// Returns the pages that the running have yet to take for the tokens they have, unless the pool ran short.
    fn continue_running(&mut self, draft: &mut Scheduled) -> Option<u32> {
        let preemptions = self.preemptions;
        let mut decodes = (0..self.running.len()).filter(|&index| self.is_decoding(index)).count() as u32;
        let (mut index, mut promised) = (0, 0);
        while index < self.running.len() {
            let mut tokens = self.tokens_left(draft);
            if self.is_decoding(index) {
                decodes -= 1;
            } else {
                tokens = tokens.saturating_sub(decodes);
            }
            let Seat { id, lease, .. } = &self.running[index];
            let end = self.cache.chunk_end(lease, &self.sequences[id], tokens);
            if end > lease.computed {
                self.make_room(index, end)?;
                self.add_chunk(draft, index, end, false);
            }
            promised += self.pages_promised(index);
            index += 1;
        }
        (self.preemptions == preemptions).then_some(promised)
    }

    /// The youngest waits with its pages rather than preempt itself: an elder may finish before it needs them.
    fn make_room(&mut self, index: usize, end: u32) -> Option<()> {
        while self.cache.pages_needed(&self.running[index].lease, end) > self.cache.pool.available() {
            let youngest = Some(self.running.len() - 1).filter(|&youngest| youngest > index)?;
            self.preempt(youngest);
        }
        Some(())
    }

    /// Nobody overtakes the head of the queue, which is why nobody starves.
    fn admit(
        &mut self,
        draft: &mut Scheduled,
        mut promised: u32,
        mut may_admit: impl FnMut(SequenceId, &Sequence) -> bool,
    ) {
        while let Some(&id) = self.waiting.first() {
            let (sequence, tokens) = (&*self.sequences[&id], self.tokens_left(draft));
            if tokens == 0 || self.free_slots.is_empty() || sequence.pending > 0 || self.sibling_is_prefilling(id) {
                return;
            }
            let lease = self.cache.lease(sequence);
            let needed = self.cache.pages_needed(&lease, sequence.runnable_len());
            if promised + needed > self.cache.pool.available() || !may_admit(id, sequence) {
                return self.cache.release(lease);
            }
            let end = self.cache.chunk_end(&lease, sequence, tokens);
            self.waiting.remove(&id);
            let index = self.seat(id, lease);
            self.add_chunk(draft, index, end, true);
            promised += self.pages_promised(index);
        }
    }

    /// Waiting for it shares its work, and puts a prompt's scores before any of the request's draws.
    fn sibling_is_prefilling(&self, id: SequenceId) -> bool {
        let elder = self.running[..self.running.partition_point(|seat| seat.id < id)].last();
        elder
            .is_some_and(|seat| seat.id.request == id.request && seat.lease.computed < self.sequences[&id].prompt_len())
    }

    fn add_chunk(&mut self, draft: &mut Scheduled, index: usize, end: u32, admitted: bool) {
        let Seat { id, slot, ref mut lease } = self.running[index];
        let sequence = self.sequences.get_mut(&id).expect("a seat has a sequence");
        let position = lease.computed;
        self.cache.extend(lease, end, &mut draft.step.copies);
        self.cache.publish_blocks(lease, sequence);

        let scores = sequence.unscored..(end + 1).clamp(sequence.unscored, sequence.prompt_len());
        let draws = end == sequence.known_len() + sequence.pending;
        sequence.unscored = scores.end;
        sequence.pending += u32::from(draws);

        let input = |position| sequence.token(position).map_or(Input::LastDrawn { slot }, Input::Token);
        draft.step.inputs.extend((position..end).map(input));
        draft.step.chunks.push(Chunk { position, tokens: end - position });
        draft.work.push(Work { id, slot, admitted, scores, draws });
    }

    fn write_tables(&self, Scheduled { step, work }: &mut Scheduled) {
        let seats = work.iter().map(|work| &self.running[self.seat_of(work.id).expect("a chunk has a seat")]);
        let tables = seats.flat_map(|seat| &seat.lease.tables);
        step.pages.reserve_exact(tables.clone().map(Vec::len).sum());
        step.table_ends.reserve_exact(work.len() * self.config().groups.len());
        for table in tables {
            step.pages.extend(table);
            step.table_ends.push(step.pages.len() as u32);
        }
    }

    fn preempt(&mut self, index: usize) {
        let Seat { id, lease, .. } = &self.running[index];
        let sequence = &self.sequences[id];
        if lease.computed < sequence.final_len() {
            self.preemptions += 1;
            // One that rests joins the queue at its commit: at the head, it would block the beams that it waits for.
            if !sequence.is_resting() {
                self.waiting.insert(*id);
            }
        }
        self.vacate(index);
    }

    fn seat(&mut self, id: SequenceId, lease: Lease) -> usize {
        let index = self.seat_of(id).expect_err("a sequence has one seat");
        self.running.insert(index, Seat { id, slot: self.free_slots.pop().expect("a slot is free"), lease });
        index
    }

    fn vacate(&mut self, index: usize) {
        let seat = self.running.remove(index);
        self.free_slots.push(seat.slot);
        self.cache.release(seat.lease);
    }

    fn seat_of(&self, id: SequenceId) -> Result<usize, usize> {
        self.running.binary_search_by_key(&id, |seat| seat.id)
    }

    fn is_decoding(&self, index: usize) -> bool {
        let Seat { id, lease, .. } = &self.running[index];
        self.sequences[id].runnable_len() == lease.computed + 1
    }

    fn pages_promised(&self, index: usize) -> u32 {
        let Seat { id, lease, .. } = &self.running[index];
        self.cache.pages_needed(lease, self.sequences[id].runnable_len())
    }

    fn tokens_left(&self, draft: &Scheduled) -> u32 {
        self.config().max_num_batched_tokens - draft.step.inputs.len() as u32
    }
}

impl Scheduled {
    /// At its limits from the start, since growing by doubling would pass [`Config::step_bytes`].
    fn with_room(config: &Config) -> Self {
        let chunks = config.max_chunks() as usize;
        let step = Step {
            copies: Vec::with_capacity(chunks * config.groups.len()),
            chunks: Vec::with_capacity(chunks),
            inputs: Vec::with_capacity(config.max_num_batched_tokens as usize),
            ..Step::default()
        };
        Self { step, work: Vec::with_capacity(chunks) }
    }
}
