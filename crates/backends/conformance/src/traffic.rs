//! Steps for a back end under test: sequences cut into chunks, over blocks in no order.

use plimsoll_scheduler::{BLOCK_TOKENS, Chunk, GroupKind, Input, NO_BLOCK, Step};

use crate::ScriptedCrop;
use crate::adapters::slot_of;

/// A row for each token.
pub type Logits = Vec<Vec<f32>>;

/// Sequences that end inside a block, at its edge, and past a segment of attention.
pub const LENGTHS: [usize; 4] = [1, 32, 45, 290];

/// With drafts, this much of each sequence is decoded.
const DECODED_TOKENS: usize = 40;

/// Sequences, each with its own blocks in each group.
pub struct StepScript {
    pub sequences: Vec<Vec<u32>>,
    /// If above zero, [`Self::drive`] decodes the end of each sequence with drafts this long.
    pub draft_tokens: usize,
    /// How many slots hold one of [`crate::random_adapters`].
    pub adapters: usize,
    done: Vec<usize>,
    tables: Vec<Vec<(GroupKind, Vec<u32>)>>,
}

pub struct ScriptedStep {
    pub step: Step,
    /// The sequence of each row.
    pub owners: Vec<usize>,
}

/// As [`plimsoll_scheduler::Step::push_input`] and the head take it.
#[derive(Clone, Debug, Default)]
pub struct ScriptedInput {
    pub tokens: Vec<u32>,
    pub second_tokens: u32,
    pub skipped_tokens: u32,
    /// Only for a model with a tower. They are in order, and their tokens are its stand-in.
    pub crops: Vec<ScriptedCrop>,
}

impl ScriptedInput {
    /// Random ones of these lengths. Every other one is a pair, and has a prompt that is not pooled.
    pub fn some(lengths: &[usize], vocab: usize) -> Vec<Self> {
        let input = |(index, tokens): (u32, Vec<u32>)| {
            let length = index % 2 * tokens.len() as u32;
            Self { tokens, second_tokens: length / 2, skipped_tokens: length / 5, crops: Vec::new() }
        };
        (0..).zip(StepScript::sequences(lengths, vocab)).map(input).collect()
    }
}

/// Steps of the inputs in order, each with the rows for its head.
pub fn pooling_steps(inputs: &[ScriptedInput], step_tokens: usize) -> Vec<(Step, Vec<u32>)> {
    let mut steps: Vec<(Step, Vec<u32>)> = Vec::new();
    for ScriptedInput { tokens, second_tokens, skipped_tokens, .. } in inputs {
        if steps.last().is_none_or(|(step, _)| step.inputs.len() + tokens.len() > step_tokens) {
            steps.push(Default::default());
        }
        let (step, rows) = steps.last_mut().expect("there is one now");
        rows.push(step.push_input(tokens, *second_tokens) + skipped_tokens);
    }
    steps
}

impl StepScript {
    /// Random sequences of these lengths. They depend on nothing else.
    pub fn sequences(lengths: &[usize], vocab: usize) -> Vec<Vec<u32>> {
        let mut rng = fastrand::Rng::with_seed(1);
        lengths.iter().map(|&length| (0..length).map(|_| rng.u32(..vocab as u32)).collect()).collect()
    }

    /// Gives the traffic, and the count of blocks that it needs. `shuffle` scatters them.
    pub fn new(sequences: Vec<Vec<u32>>, groups: &[GroupKind], shuffle: Option<&mut fastrand::Rng>) -> (Self, u32) {
        let count = |tokens: &Vec<u32>, kind| if kind == GroupKind::State { 1 } else { blocks(tokens.len()) };
        let total: usize = sequences.iter().flat_map(|tokens| groups.iter().map(|&kind| count(tokens, kind))).sum();
        let mut ids: Vec<u32> = (0..total as u32).collect();
        if let Some(rng) = shuffle {
            rng.shuffle(&mut ids);
        }
        let mut ids = ids.into_iter();
        let mut table = |tokens, kind| (kind, ids.by_ref().take(count(tokens, kind)).collect());
        let tables = sequences.iter().map(|tokens| groups.iter().map(|&kind| table(tokens, kind)).collect()).collect();
        (Self { draft_tokens: 0, adapters: 0, done: vec![0; sequences.len()], sequences, tables }, total as u32)
    }

    /// Leaves the cache's first blocks unused.
    pub fn skip_blocks(&mut self, count: u32) {
        for id in self.tables.iter_mut().flatten().flat_map(|(_, table)| table) {
            *id += count;
        }
    }

    pub fn is_done(&self) -> bool {
        self.sequences.iter().zip(&self.done).all(|(tokens, &done)| done == tokens.len())
    }

    /// Each sequence's logits, from steps of random chunks. `run` is given a step and all of its rows.
    pub fn drive<E>(
        &mut self,
        step_tokens: usize,
        rng: &mut fastrand::Rng,
        mut run: impl FnMut(&Step, &[u32]) -> Result<Logits, E>,
    ) -> Result<Vec<Logits>, E> {
        let mut logits = vec![Logits::new(); self.sequences.len()];
        let decoded = if self.draft_tokens > 0 { DECODED_TOKENS } else { 0 };
        let prompts = Vec::from_iter(self.sequences.iter().map(|tokens| tokens.len() - decoded.min(tokens.len() - 1)));
        while self.done != prompts {
            let most = rng.choice([1, 3, 20, 2 * step_tokens]).unwrap_or(1);
            let mut left = prompts.iter().zip(self.done.clone()).map(|(prompt, done)| prompt - done);
            let ScriptedStep { step, owners } =
                self.step(step_tokens, || rng.usize(1..=most).min(left.next().unwrap_or(0)));
            let rows: Vec<u32> = (0..owners.len() as u32).collect();
            run(&step, &rows)?.into_iter().zip(owners).for_each(|(row, owner)| logits[owner].push(row));
        }
        let mut unsettled = vec![Unsettled::default(); self.sequences.len()];
        while !self.is_done() {
            let (step, true_rows) = self.drafting_step(&mut unsettled, step_tokens, rng);
            let rows: Vec<u32> = (0..true_rows.len() as u32).collect();
            for (row, (owner, position)) in run(&step, &rows)?.into_iter().zip(true_rows) {
                // A position may run twice, and the first time counts.
                if position == Some(logits[owner].len()) {
                    logits[owner].push(row);
                }
            }
        }
        Ok(logits)
    }

    /// The next step, with as many tokens of each sequence as `take` asks for, while there are any and room for them.
    pub fn step(&mut self, mut room: usize, mut take: impl FnMut() -> usize) -> ScriptedStep {
        let (mut step, mut owners) = (Step::default(), Vec::new());
        for owner in 0..self.sequences.len() {
            let start = self.done[owner];
            let count = take().min(room).min(self.sequences[owner].len() - start);
            if count > 0 {
                (room, self.done[owner]) = (room - count, start + count);
                self.add_chunk(&mut step, owner, Chunk::new(start as u32, count as u32), count);
                owners.resize(step.inputs.len(), owner);
            }
        }
        ScriptedStep { step, owners }
    }

    /// Each sequence verifies a draft that is partly wrong, or runs a token ahead as a drafter would. Gives each row's
    /// sequence, and its position if its token is right.
    fn drafting_step(
        &mut self,
        unsettled: &mut [Unsettled],
        mut room: usize,
        rng: &mut fastrand::Rng,
    ) -> (Step, Vec<(usize, Option<usize>)>) {
        let (mut step, mut rows) = (Step::default(), Vec::new());
        for (owner, Unsettled { accepted, ahead }) in unsettled.iter_mut().enumerate() {
            let done = self.done[owner];
            let left = self.sequences[owner].len() - done;
            if left.min(room) == 0 {
                continue;
            }
            let (position, replayed, tokens, right, tentative);
            if *ahead < left && *accepted + *ahead < self.draft_tokens && rng.u8(..3) == 0 {
                (position, replayed, tokens, right) = (done + *ahead, *accepted + *ahead, 1, 1);
                (tentative, *ahead) = (replayed + 1, *ahead + 1);
            } else {
                tentative = rng.usize(..=self.draft_tokens).min(left.min(room) - 1);
                (position, replayed, tokens, right) = (done, *accepted, 1 + tentative, 1 + rng.usize(..=tentative));
                (self.done[owner], *accepted, *ahead) = (done + right, right - 1, 0);
            }
            let chunk = Chunk::new(position as u32, tokens as u32);
            self.add_chunk(
                &mut step,
                owner,
                Chunk { replayed: replayed as u32, tentative: tentative as u32, ..chunk },
                right,
            );
            rows.extend((0..tokens).map(|index| (owner, (index < right).then_some(position + index))));
            room -= tokens;
        }
        (step, rows)
    }

    /// Only its first `right` tokens are the sequence's own.
    fn add_chunk(&self, step: &mut Step, owner: usize, chunk: Chunk, right: usize) {
        let (start, end) = (chunk.position as usize, (chunk.position + chunk.tokens) as usize);
        let tokens = self.sequences[owner][start..end].iter().enumerate();
        step.inputs.extend(tokens.map(|(index, &token)| Input::Token(if index < right { token } else { token / 2 })));
        let adapter = slot_of(self.sequences[owner].len(), self.adapters).map(|slot| slot as u16);
        step.chunks.push(Chunk { adapter, ..chunk });
        for (kind, table) in &self.tables[owner] {
            let gone = kind.first_live_block(chunk.position) as usize;
            step.blocks.extend((0..gone).map(|_| NO_BLOCK).chain(table.iter().copied().take(blocks(end)).skip(gone)));
            step.table_ends.push(step.blocks.len() as u32);
        }
    }
}

/// What a sequence's states have yet to take in: accepted draft tokens, and then those that ran ahead.
#[derive(Clone, Copy, Default)]
struct Unsettled {
    accepted: usize,
    ahead: usize,
}

fn blocks(tokens: usize) -> usize {
    tokens.div_ceil(BLOCK_TOKENS)
}
