//! A model of the blocks. Each position holds a hash of the whole prefix up to it, so a read proves whose data it is.

use plimsoll_scheduler::{BLOCK_TOKENS, Chunk, Config, GroupKind, Input, NO_BLOCK, Step};

pub struct Device {
    groups: Vec<GroupKind>,
    pub blocks: Vec<[u64; BLOCK_TOKENS]>,
    pub last_drawn: Vec<u32>,
    pub media: Vec<u32>,
    /// Blocks below this have been touched.
    pub frontier: u32,
}

/// A sequence's true tokens, each with the hash of the prefix that it ends.
#[derive(Clone, Default)]
pub struct Truth(pub Vec<(u32, u64)>);

impl Truth {
    pub fn push(&mut self, token: u32) {
        let before = self.0.last().map_or(1, |&(_, hash)| hash);
        self.0.push((token, (before ^ u64::from(token)).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)));
    }

    fn cell(&self, position: usize, group: usize) -> u64 {
        self.0[position].1 ^ group as u64
    }
}

impl Device {
    pub fn new(config: &Config) -> Self {
        let (blocks, last_drawn) =
            (vec![[0; BLOCK_TOKENS]; config.blocks as usize], vec![0; config.max_num_seqs as usize]);
        Self {
            groups: config.groups.clone(),
            blocks,
            last_drawn,
            media: vec![0; config.media.rows as usize],
            frontier: 0,
        }
    }

    /// Runs a step as the contract says, and checks every input and every read against each chunk's truth.
    pub fn run(&mut self, step: &Step, truths: &[&Truth]) {
        for copy in &step.copies {
            self.blocks[copy.to as usize] = self.blocks[copy.from as usize];
        }
        let tokens = step.inputs.iter().map(|&input| match input {
            Input::Token(token) => token,
            Input::LastDrawn { slot } => self.last_drawn[slot as usize],
            Input::Media { row } => self.media[row as usize],
        });
        let expected = step.chunks.iter().zip(truths).flat_map(|(chunk, truth)| &truth.0[span(chunk)]);
        assert!(tokens.eq(expected.map(|&(token, _)| token)), "wrong inputs");
        for group in 0..self.groups.len() {
            let chunks =
                || (0..truths.len()).map(|index| (&step.chunks[index], step.table(index, group), truths[index]));
            chunks().for_each(|(chunk, table, truth)| self.write(group, chunk, table, truth));
            chunks().for_each(|(chunk, table, truth)| self.read(group, span(chunk), table, truth));
        }
    }

    fn write(&mut self, group: usize, chunk: &Chunk, table: &[u32], truth: &Truth) {
        let span = span(chunk);
        if self.groups[group] == GroupKind::State {
            let (state, journal) = self.blocks[table[0] as usize].split_first_mut().unwrap();
            let (first, kept) = (span.start - chunk.replayed as usize, span.end - chunk.tentative as usize);
            assert!(first == 0 || *state == truth.cell(first - 1, group), "wrong state at {span:?}");
            assert!((first..span.start).all(|at| journal[at % journal.len()] == truth.cell(at, group)), "wrong replay");
            *state = truth.cell(kept - 1, group);
            return (kept..span.end).for_each(|at| journal[at % journal.len()] = truth.cell(at, group));
        }
        for position in span {
            // A back end may clear the rest of the block.
            let rest = &mut self.blocks[table[position / BLOCK_TOKENS] as usize][position % BLOCK_TOKENS..];
            rest.fill(0);
            rest[0] = truth.cell(position, group);
        }
    }

    fn read(&self, group: usize, span: std::ops::Range<usize>, table: &[u32], truth: &Truth) {
        let first = match self.groups[group] {
            GroupKind::Full => 0,
            GroupKind::Sliding { window } => (span.start + 1).saturating_sub(window as usize),
            GroupKind::State => return assert_eq!(table.len(), 1),
        };
        assert_eq!(table.len(), span.end.div_ceil(BLOCK_TOKENS));
        assert!(table[..first / BLOCK_TOKENS].iter().all(|&block| block == NO_BLOCK), "a window kept a dead block");
        for position in first..span.end {
            let cell = self.blocks[table[position / BLOCK_TOKENS] as usize][position % BLOCK_TOKENS];
            assert!(cell == truth.cell(position, group), "wrong data at {position} in group {group}");
        }
    }

    pub fn check_fresh_blocks(&mut self, step: &Step) {
        let mut fresh: Vec<u32> =
            step.blocks.iter().copied().filter(|block| (self.frontier..NO_BLOCK).contains(block)).collect();
        fresh.sort_unstable();
        fresh.dedup();
        for block in fresh {
            assert_eq!(block, self.frontier, "a fresh block was skipped");
            self.frontier += 1;
        }
    }
}

fn span(chunk: &Chunk) -> std::ops::Range<usize> {
    chunk.position as usize..(chunk.position + chunk.tokens) as usize
}
