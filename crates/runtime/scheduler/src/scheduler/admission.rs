//! Which waiting sequences get a slot, and which running ones give theirs up.

use super::{Running, Scheduler};
use crate::SequenceId;
use crate::cache::Allocation;
use crate::owner::Priority;

/// A displaced owner takes no more slots for this many steps, and for one more for each block that it has lost.
const BACK_OFF_STEPS: u64 = 8;

impl Scheduler {
    /// Goes by priority. One that does not fit is overtaken only by much shorter ones, and it displaces those as soon
    /// as that makes room, so it waits no longer for them.
    pub(super) fn admit(&mut self) {
        let (mut last, mut blocked_len) = (None, None);
        while let Some((priority, id)) = self.next_in_line(last, blocked_len) {
            if self.free_slots.is_empty() && self.victim(priority).is_none() {
                return;
            }
            last = Some(priority);
            if !self.try_admit(priority, id) && !self.sibling_is_prefilling(id) {
                blocked_len = Some(self.sequences[&id].known_len());
            }
        }
    }

    /// No beam moves on until all of its search have been answered. So where some found no room, those that have run
    /// hand theirs over.
    pub(super) fn rotate_beams(&mut self) {
        let mut handed_over = (None, 0);
        for index in (0..self.running.len()).rev() {
            let Running { owner, id, is_resting_beam: true, .. } = self.running[index] else { continue };
            if handed_over.0 != Some(id.request) {
                handed_over = (Some(id.request), 0);
            }
            if self.owners[&owner].waiting.range(id.siblings()).nth(handed_over.1).is_some() {
                handed_over.1 += 1;
                self.preempt(index);
            }
        }
    }

    /// The running sequence that is last in priority, if one of `priority` may displace it.
    pub(super) fn victim(&self, priority: Priority) -> Option<SequenceId> {
        let (last, running) = self.priorities().max_by_key(|&(priority, _)| priority)?;
        priority.displaces(last).then_some(running.id)
    }

    pub(super) fn displace(&mut self, id: SequenceId) {
        let index = self.index_of(id).expect("a victim is running");
        let Running { owner, started, ref allocation, .. } = self.running[index];
        let lost_blocks = u64::from(allocation.computed) / crate::BLOCK_TOKENS as u64;
        self.preempt(index);
        if started {
            let until_step = self.steps + BACK_OFF_STEPS + lost_blocks;
            let owner = self.owner_mut(owner);
            (owner.slots_max, owner.slots_max_until_step) = (owner.slots, until_step);
        }
    }

    fn next_in_line(&self, after: Option<Priority>, blocked_len: Option<u32>) -> Option<(Priority, SequenceId)> {
        let owners = self.owners.values().filter(|owner| owner.may_grow(self.steps));
        let heads = owners.filter_map(|owner| Some((owner.next_priority(), *owner.waiting.first()?)));
        let may_overtake = |id, len| self.sequences[&id].may_overtake(len);
        heads
            .filter(|&(priority, id)| Some(priority) > after && blocked_len.is_none_or(|len| may_overtake(id, len)))
            .min()
    }

    fn try_admit(&mut self, priority: Priority, id: SequenceId) -> bool {
        let sequence = &self.sequences[&id];
        if sequence.pending > 0 {
            return false;
        }
        let allocation = self.cache.longest_prefix(sequence);
        // Until its sibling has filled the prefix cache, a choice seems to need far more than it will.
        let may_displace = !self.sibling_is_prefilling(id);
        let fits = self.has_room(id, &allocation) || (may_displace && self.could_have_room(priority, id, &allocation));
        if !fits {
            self.cache.release(allocation);
            return false;
        }
        while !self.has_room(id, &allocation)
            && let Some(victim) = self.victim(priority)
        {
            self.displace(victim);
        }
        self.owner_mut(self.sequences[&id].owner).waiting.remove(&id);
        self.occupy(id, allocation, false);
        true
    }

    fn has_room(&self, id: SequenceId, allocation: &Allocation) -> bool {
        !self.free_slots.is_empty()
            && self.blocks_wanted(id, allocation, self.running.iter()) <= self.cache.pool.available()
    }

    /// Whether displacing all that it may would be enough. Nobody loses work for a sequence that would still not fit.
    fn could_have_room(&mut self, priority: Priority, id: SequenceId, allocation: &Allocation) -> bool {
        let mut is_victim = vec![false; self.config().max_num_seqs as usize];
        for (other, running) in self.priorities() {
            is_victim[running.slot as usize] = priority.displaces(other);
        }
        let those = |victims: bool| {
            let is_victim = &is_victim;
            self.running.iter().filter(move |running| is_victim[running.slot as usize] == victims)
        };
        let wanted = self.blocks_wanted(id, allocation, those(false));
        let freed = self.cache.pool.freed_by(those(true).flat_map(|running| running.allocation.blocks()));
        wanted <= self.cache.pool.available() + freed
    }

    /// For the known tokens of a sequence and of `others`. It may borrow what a much longer prompt has yet to take,
    /// since it will probably have ended by then.
    fn blocks_wanted<'a>(
        &self,
        id: SequenceId,
        allocation: &Allocation,
        others: impl Iterator<Item = &'a Running>,
    ) -> u32 {
        let sequence = &self.sequences[&id];
        let promises = others.filter(|other| !sequence.may_overtake(other.wanted)).map(|other| other.promised);
        promises.fold(self.cache.blocks_needed(allocation, sequence.runnable_len()), u32::saturating_add)
    }
}
