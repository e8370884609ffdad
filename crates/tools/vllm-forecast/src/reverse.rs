//! The reverse questions: given the users, what context, and on how many cards? A user is a request of the full length.

use plimsoll_cards::{Card, catalogue};
use plimsoll_planner::Case;
use serde::Serialize;

use crate::VllmSetup;
use crate::run::VllmRun;

/// Tensor parallelism stays within one host of this many cards.
const HOST_CARDS: u64 = 8;
const HOSTS_MAX: u64 = 8;

/// A way to spread one replica over cards.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Cards {
    pub tensor_parallel: u64,
    pub pipeline_parallel: u64,
}

impl VllmSetup<'_> {
    /// `None` if no context fits, or if the cache's layout is unknown.
    pub fn longest_context(&self, users: u64) -> Option<u64> {
        let holds = |context: u64| self.serves(users, vec!["--max-model-len".into(), context.to_string()]);
        let (mut fitting, mut too_long) = (0, self.model.max_context + 1);
        while too_long - fitting > 1 {
            let context = fitting.midpoint(too_long);
            if holds(context) { fitting = context } else { too_long = context }
        }
        (fitting > 0).then_some(fitting)
    }

    /// How many requests of this length run at once.
    pub fn users_at(&self, context: u64) -> u64 {
        let concurrency = self.succeeds(&["--max-model-len", &context.to_string()], &[Case::Best]);
        VllmRun::new(self).map_or(0, |run| run.sequences.min(concurrency.unwrap_or(0.0) as u64))
    }

    /// For a single replica.
    pub fn fewest_cards(&self, users: u64) -> Option<Cards> {
        Cards::all().find(|cards| self.serves(users, cards.as_only_replica()))
    }

    /// The desktop or data-centre card with the least memory that serves them alone.
    pub fn smallest_card(&self, users: u64) -> Option<&'static Card> {
        let mut cards: Vec<&Card> =
            catalogue().iter().filter(|card| !card.unified && !card.model.contains("Laptop")).collect();
        cards.sort_by_key(|card| (card.total_bytes, card.derived));
        let alone = Cards { tensor_parallel: 1, pipeline_parallel: 1 }.as_only_replica();
        cards.into_iter().find(|&card| Self { card: card.clone(), ..self.clone() }.serves(users, alone.clone()))
    }

    fn serves(&self, users: u64, mut flags: Vec<String>) -> bool {
        if VllmRun::new(self).is_ok_and(|run| run.sequences < users) {
            flags.extend(["--max-num-seqs".into(), users.to_string()]);
        }
        self.succeeds(&flags, &[Case::Best]).is_some_and(|concurrency| concurrency >= users as f64)
    }
}

impl Cards {
    pub fn count(self) -> u64 {
        self.tensor_parallel * self.pipeline_parallel
    }

    pub(crate) fn flags(self) -> Vec<String> {
        let sizes =
            [("--tensor-parallel-size", self.tensor_parallel), ("--pipeline-parallel-size", self.pipeline_parallel)];
        sizes.into_iter().flat_map(|(flag, size)| [flag.into(), size.to_string()]).collect()
    }

    fn as_only_replica(self) -> Vec<String> {
        [self.flags(), vec!["--data-parallel-size".into(), "1".into()]].concat()
    }

    /// From the fewest cards, and for each count from the most tensor parallelism.
    pub(crate) fn all() -> impl Iterator<Item = Self> {
        let counts = (1..=HOST_CARDS).chain((2..=HOSTS_MAX).map(|hosts| hosts * HOST_CARDS));
        counts.flat_map(|count| {
            let splits = [8, 4, 2, 1].into_iter().filter(move |&ranks| count.is_multiple_of(ranks)).take(2);
            splits.map(move |ranks| Self { tensor_parallel: ranks, pipeline_parallel: count / ranks })
        })
    }
}
