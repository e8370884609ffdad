//! The reverse questions: given the users, what context, and on how many cards? A user is a request of the full length.

use crate::fit::largest;
use crate::{Problem, RankPlan, Settings};

/// Counts past one host of this many cards are whole hosts.
const HOST_CARDS: usize = 8;
const HOSTS_MAX: usize = 8;

impl Problem<'_> {
    /// In the steps of this plan, which are widened if they have fewer sequences than there are users.
    pub fn longest_context(&self, plan: &RankPlan, users: usize) -> Option<usize> {
        let mut plan = if plan.limits.sequences < users { self.seating(users).solve().plan } else { plan.clone() };
        let longest = largest(self.max_context as u64, |context| self.holds(&mut plan, context as usize, users));
        (longest > 0).then_some(longest as usize)
    }

    pub fn fewest_ranks(&self, context: usize, users: usize) -> Option<usize> {
        let fixed = self.with(Settings { max_model_len: Some(context), ..self.settings });
        self.rank_counts().find(|&ranks| {
            let problem = Self { ranks, ..fixed };
            let mut attempt = problem.solve();
            if attempt.plan.limits.sequences < users {
                attempt = problem.seating(users).solve();
            }
            problem.holds(&mut attempt.plan, context, users)
        })
    }

    /// The counts of cards that are worth planning: those that have room for the weights.
    pub(crate) fn rank_counts(&self) -> impl Iterator<Item = usize> {
        let (weights, budget) = (self.weight_bytes(&self.shard(1)), self.memory.bytes());
        let counts = (1..=HOST_CARDS).chain((2..=HOSTS_MAX).map(|hosts| hosts * HOST_CARDS));
        counts.filter(move |&ranks| weights / ranks as u64 <= budget)
    }

    fn seating(&self, users: usize) -> Self {
        let max_num_batched_tokens = self.settings.max_num_batched_tokens.map(|tokens| tokens.max(users));
        self.with(Settings { max_num_seqs: Some(users), max_num_batched_tokens, ..self.settings })
    }

    fn holds(&self, plan: &mut RankPlan, context: usize, users: usize) -> bool {
        let blocks = plan.cache.blocks_per_sequence(context, plan.limits.tokens).saturating_mul(users as u64);
        self.size_cache(plan, context).is_none() && u64::from(plan.blocks) >= blocks
    }
}
