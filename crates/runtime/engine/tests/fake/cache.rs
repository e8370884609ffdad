//! Blocks that hold tokens, and states that hold a hash of them.

use plimsoll_scheduler::{BLOCK_TOKENS, Chunk, Config, GroupKind, Step};

use super::{digest, horizon, mix};

/// A state's block has the state, and then a ring of tentative tokens.
const RING: usize = BLOCK_TOKENS - 1;

pub struct Cache {
    groups: Vec<GroupKind>,
    pub blocks: Vec<[u64; BLOCK_TOKENS]>,
}

impl Cache {
    pub fn new(config: &Config) -> Self {
        Self { groups: config.groups.clone(), blocks: vec![[0; BLOCK_TOKENS]; config.blocks as usize] }
    }

    pub fn write(&mut self, step: &Step, index: usize, position: usize, token: u32) {
        let chunk = step.chunks[index];
        for (group, &kind) in self.groups.iter().enumerate() {
            let table = step.table(index, group);
            if kind != GroupKind::State {
                self.blocks[table[position / BLOCK_TOKENS] as usize][position % BLOCK_TOKENS] = token.into();
                continue;
            }
            let block = &mut self.blocks[table[0] as usize];
            if position >= kept(chunk) {
                block[1 + position % RING] = token.into();
                continue;
            }
            let first = if position == chunk.position as usize { position - chunk.replayed as usize } else { position };
            let state = (first..position).fold(block[0], |state, at| mix(state, block[1 + at % RING]));
            block[0] = mix(if position == 0 { 0 } else { state }, token.into());
        }
    }

    /// All that is seen from a position that has just been written, or from the last of some tokens after it.
    pub fn context(&self, step: &Step, index: usize, position: usize, after: &[u32]) -> u64 {
        let seen = |(group, &kind): (usize, &GroupKind)| {
            let (table, after) = (step.table(index, group), after.iter().map(|&token| u64::from(token)));
            if kind == GroupKind::State {
                let block = &self.blocks[table[0] as usize];
                let tentative = (kept(step.chunks[index])..=position).map(|at| block[1 + at % RING]);
                return tentative.chain(after).fold(block[0], mix);
            }
            let first = horizon(kind, position + after.len());
            let cached = (first..=position).map(|at| self.blocks[table[at / BLOCK_TOKENS] as usize][at % BLOCK_TOKENS]);
            digest(cached.chain(after.skip(first.saturating_sub(position + 1))))
        };
        digest(self.groups.iter().enumerate().map(seen))
    }
}

/// Where its tentative positions start.
fn kept(chunk: Chunk) -> usize {
    (chunk.position + chunk.tokens - chunk.tentative) as usize
}
