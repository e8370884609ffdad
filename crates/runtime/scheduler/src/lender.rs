//! Lends the slabs of one cache to the schedulers of several models.
//!
//! Each model gets a quota, in three rounds. First comes room for the request at the head of its line, oldest first,
//! so that some request always ends. Then the models share equally what their other requests need, and last what their
//! prefix caches would keep. Only the first two rounds may preempt anyone.

use crate::Scheduler;
use crate::scheduler::SlabDemand;

pub struct Lender {
    count: u32,
    unlent: Vec<u32>,
    /// For each model: the head of its line, and when that was first seen.
    heads: Vec<(Option<u64>, u64)>,
    clock: u64,
}

impl Lender {
    pub fn new(models: usize, slabs: u32) -> Self {
        Self { count: slabs, unlent: (0..slabs).rev().collect(), heads: vec![(None, 0); models], clock: 0 }
    }

    /// Gives a model its due before it schedules a step. No other model may have a step in flight. One that pools has no
    /// scheduler.
    pub fn provide(&mut self, model: usize, schedulers: &mut [Option<&mut Scheduler>]) {
        let Some(own) = schedulers[model].as_deref_mut().filter(|own| own.slabs_held() < self.count) else { return };
        let wanted = own.slab_demand().with_prefixes;
        while own.slabs_held() < wanted
            && let Some(slab) = self.unlent.pop()
        {
            own.add_slab(slab);
        }
        if own.slabs_held() < wanted {
            self.redistribute(model, schedulers);
        }
    }

    /// Takes every slab back, and so preempts every sequence.
    pub fn recall(&mut self, schedulers: &mut [Option<&mut Scheduler>]) {
        for scheduler in schedulers.iter_mut().flatten() {
            scheduler.give_up_slabs(u32::MAX, true);
        }
        self.unlent = (0..self.count).rev().collect();
    }

    fn redistribute(&mut self, model: usize, schedulers: &mut [Option<&mut Scheduler>]) {
        let demand = |it: &Option<&mut Scheduler>| it.as_ref().map(|it| it.slab_demand()).unwrap_or_default();
        let demands: Vec<SlabDemand> = schedulers.iter().map(demand).collect();
        let mut quotas = self.room_for_heads(model, &demands);
        self.share_equally(&mut quotas, demands.iter().map(|demand| demand.for_requests));
        let needed = quotas[model];
        self.share_equally(&mut quotas, demands.iter().map(|demand| demand.with_prefixes));

        let held = |it: &Option<&mut Scheduler>| it.as_ref().map_or(0, |it| it.slabs_held());
        for (goal, may_preempt) in [(quotas[model], false), (needed, true)] {
            for other in (0..schedulers.len()).filter(|&other| other != model) {
                let lacking = goal.saturating_sub(held(&schedulers[model]));
                let count = lacking.min(held(&schedulers[other]).saturating_sub(quotas[other]));
                if let Ok([Some(own), Some(other)]) = schedulers.get_disjoint_mut([model, other])
                    && count > 0
                {
                    other.give_up_slabs(count, may_preempt).into_iter().for_each(|slab| own.add_slab(slab));
                }
            }
        }
    }

    /// Of heads that are first seen together, the one that asks is the youngest.
    fn room_for_heads(&mut self, asking: usize, demands: &[SlabDemand]) -> Vec<u32> {
        let mut order: Vec<usize> = (0..demands.len()).filter(|&model| model != asking).chain([asking]).collect();
        for &model in &order {
            if self.heads[model].0 != demands[model].head {
                self.clock += 1;
                self.heads[model] = (demands[model].head, self.clock);
            }
        }
        order.sort_by_key(|&model| self.heads[model].1);
        let (mut quotas, mut left) = (vec![0; demands.len()], self.count);
        for model in order {
            if demands[model].for_head <= left {
                quotas[model] = demands[model].for_head;
                left -= quotas[model];
            }
        }
        quotas
    }

    /// Raises the lowest quotas together, each as far as its cap.
    fn share_equally(&self, quotas: &mut [u32], caps: impl Iterator<Item = u32> + Clone) {
        loop {
            let left = self.count - quotas.iter().sum::<u32>();
            let open = || quotas.iter().copied().zip(caps.clone()).enumerate().filter(|(_, (quota, cap))| quota < cap);
            let Some((lowest, (quota, cap))) = open().min_by_key(|&(_, (quota, _))| quota).filter(|_| left > 0) else {
                return;
            };
            quotas[lowest] = cap.min(quota + (left / (2 * open().count() as u32)).max(1));
        }
    }
}
