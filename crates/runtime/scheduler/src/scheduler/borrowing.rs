//! A scheduler's side of a cache that is lent in slabs: what it asks for, and what it gives up.

use super::{Running, Scheduler};
use crate::config::BLOCK;
use crate::{GroupKind, NO_BLOCK, SequenceId};

/// In slabs. Each figure includes the one before it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SlabDemand {
    /// Names the turn that is first in line.
    pub head: Option<u64>,
    pub for_head: u32,
    /// For the next step of every running sequence, and for the waiting ones that could get a slot.
    pub for_requests: u32,
    /// With no block taken from the prefix cache.
    pub with_prefixes: u32,
}

impl Scheduler {
    pub fn slabs_held(&self) -> u32 {
        self.held_slabs.len() as u32
    }

    pub(crate) fn add_slab(&mut self, slab: u32) {
        self.held_slabs.push(slab);
        self.cache.pool.add(self.slabs.blocks_of(slab));
    }

    pub(crate) fn slab_demand(&self) -> SlabDemand {
        let config = self.config();
        let next_len =
            |id: SequenceId| self.sequences[&id].runnable_len().saturating_add(1 + config.speculation.draft_tokens);
        let blocks = |kind: &GroupKind, id| {
            kind.blocks_per_sequence(next_len(id).min(config.max_model_len), config.max_num_batched_tokens)
        };
        let alone = |id| config.groups.iter().map(|kind| u64::from(blocks(kind, id))).sum::<u64>();
        let growth = |Running { id, allocation, .. }: &Running| {
            let lacking = |(kind, table): (&GroupKind, &Vec<u32>)| {
                let live = (table.len() as u32).saturating_sub(kind.first_live_block(allocation.computed));
                // Its last block may have to be copied.
                u64::from(blocks(kind, *id).saturating_sub(live) + 1)
            };
            config.groups.iter().zip(&allocation.tables).map(lacking).sum::<u64>()
        };
        let newcomers = self.owners.values().filter_map(|owner| owner.waiting.first().copied());
        let more = self.running.iter().map(growth).chain(newcomers.take(self.free_slots.len() + 1).map(alone));

        let head = self.owners.iter().min_by_key(|(_, owner)| owner.turn);
        let for_head = head.map_or(0, |(&number, owner)| {
            let running = self.running.iter().filter(|running| running.owner == number).map(|running| running.id);
            running.chain(owner.waiting.first().copied()).map(alone).max().unwrap_or(0)
        });
        let for_requests = for_head.max(more.sum::<u64>() + u64::from(self.census().held));
        let slabs = |blocks: u64| blocks.div_ceil(self.slabs.blocks.into()).min(self.slabs.count.into()) as u32;
        SlabDemand {
            head: head.map(|(_, owner)| owner.turn),
            for_head: slabs(for_head),
            for_requests: slabs(for_requests),
            with_prefixes: slabs(for_requests + u64::from(self.census().cached)),
        }
    }

    /// At most `count` slabs, those first whose loss costs the least work. No step of this scheduler is in flight.
    pub(crate) fn give_up_slabs(&mut self, count: u32, may_preempt: bool) -> Vec<u32> {
        let (slabs, lost_tokens) = (self.slabs, self.tokens_lost_with_each_slab());
        let pool = &self.cache.pool;
        let published = |slab| slabs.blocks_of(slab).filter(|&block| pool.is_published(block)).count();
        self.held_slabs.sort_by_cached_key(|&slab| (lost_tokens[slab as usize], published(slab)));
        let cheap = self.held_slabs.iter().take_while(|&&slab| may_preempt || lost_tokens[slab as usize] == 0);
        let mut leaving: Vec<u32> = self.held_slabs.drain(..cheap.take(count as usize).count()).collect();
        leaving.sort_unstable();

        let is_leaving = |block: u32| leaving.binary_search(&(block / slabs.blocks)).is_ok();
        for index in (0..self.running.len()).rev() {
            if self.running[index].allocation.blocks().any(is_leaving) {
                let request = self.running[index].id.request;
                self.preempt(index);
                // Choices that were waiting for its prompt must not start before it.
                while self.running.get(index).is_some_and(|next| next.id.request == request && !next.started) {
                    self.preempt(index);
                }
            }
        }
        self.cache.pool.remove(leaving.iter().flat_map(|&slab| slabs.blocks_of(slab)), is_leaving);
        leaving
    }

    /// A preempted sequence finds the blocks before a lost one in the prefix cache, so late blocks cost little.
    fn tokens_lost_with_each_slab(&self) -> Vec<u64> {
        let mut lost = vec![0; self.slabs.count as usize];
        for Running { allocation, .. } in &self.running {
            for (index, &block) in allocation.tables.iter().flat_map(|table| (0..).zip(table)) {
                if block != NO_BLOCK {
                    let later_tokens = allocation.computed.saturating_sub(index * BLOCK);
                    lost[(block / self.slabs.blocks) as usize] += u64::from(later_tokens) + 1;
                }
            }
        }
        lost
    }
}
