//! Steps for a back end under test: sequences cut into chunks, over blocks in no order.

use plimsoll_scheduler::{BLOCK_TOKENS, Chunk, GroupKind, Input, NO_BLOCK, Step};

/// A row for each token.
pub type Logits = Vec<Vec<f32>>;

/// Sequences that end inside a block, at its edge, and past a segment of attention.
pub const LENGTHS: [usize; 4] = [1, 32, 45, 290];

/// Sequences, each with its own blocks in each group.
pub struct StepScript {
    pub sequences: Vec<Vec<u32>>,
    done: Vec<usize>,
    tables: Vec<Vec<(GroupKind, Vec<u32>)>>,
}

pub struct ScriptedStep {
    pub step: Step,
    /// The sequence of each row.
    pub owners: Vec<usize>,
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
        (Self { done: vec![0; sequences.len()], sequences, tables }, total as u32)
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
        while !self.is_done() {
            let most = rng.choice([1, 3, 20, 2 * step_tokens]).unwrap_or(1);
            let ScriptedStep { step, owners } = self.step(step_tokens, || rng.usize(1..=most));
            let rows: Vec<u32> = (0..owners.len() as u32).collect();
            run(&step, &rows)?.into_iter().zip(owners).for_each(|(row, owner)| logits[owner].push(row));
        }
        Ok(logits)
    }

    /// The next step, with as many tokens of each sequence as `take` asks for, while there are any and room for them.
    pub fn step(&mut self, mut room: usize, mut take: impl FnMut() -> usize) -> ScriptedStep {
        let (mut step, mut owners) = (Step::default(), Vec::new());
        for (owner, (tokens, done)) in self.sequences.iter().zip(&mut self.done).enumerate() {
            let (start, count) = (*done, take().min(room).min(tokens.len() - *done));
            if count == 0 {
                continue;
            }
            (room, *done) = (room - count, start + count);
            step.chunks.push(Chunk { position: start as u32, tokens: count as u32 });
            step.inputs.extend(tokens[start..*done].iter().map(|&token| Input::Token(token)));
            owners.resize(step.inputs.len(), owner);
            for (kind, table) in &self.tables[owner] {
                let gone = match *kind {
                    GroupKind::Sliding { window } => (start + 1).saturating_sub(window as usize) / BLOCK_TOKENS,
                    GroupKind::Full | GroupKind::State => 0,
                };
                step.blocks
                    .extend((0..gone).map(|_| NO_BLOCK).chain(table.iter().copied().take(blocks(*done)).skip(gone)));
                step.table_ends.push(step.blocks.len() as u32);
            }
        }
        ScriptedStep { step, owners }
    }
}

fn blocks(tokens: usize) -> usize {
    tokens.div_ceil(BLOCK_TOKENS)
}
