//! The users that a plan must hold at once.

use std::cmp::Ordering;
use std::fmt::{self, Display, Formatter};

use crate::{RankPlan, USABLE_CONTEXT};

/// Requests that run at the same time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Users {
    pub count: usize,
    /// Their mean length. Without it, each has the full context.
    pub typical_len: Option<usize>,
    /// The copies of the server that share them.
    pub replicas: usize,
}

/// How many of the users a plan holds, over all its replicas.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Headcount {
    pub asked: usize,
    pub held: usize,
    pub length: usize,
}

impl Default for Users {
    fn default() -> Self {
        Self { count: 1, typical_len: None, replicas: 1 }
    }
}

impl Users {
    /// On the busiest replica.
    pub fn each(self) -> usize {
        self.count.div_ceil(self.replicas)
    }

    pub fn length(self, context: usize) -> usize {
        self.typical_len.map_or(context, |length| length.min(context))
    }

    /// Whether they ask for more than any server that starts can give.
    pub fn is_crowd(self) -> bool {
        self.each() > 1 || self.typical_len.is_some()
    }

    /// The shortest context that is chosen for them unasked.
    pub fn least_context(self, max_context: usize) -> usize {
        USABLE_CONTEXT.min(max_context).max(self.typical_len.unwrap_or(0))
    }

    /// What a plan of this context holds for them, as in "8 users of 4096 tokens".
    pub fn words(self, context: usize) -> String {
        match (self.count, self.length(context)) {
            (1, _) => format!("a context of {context}"),
            (count, length) if length < context => {
                format!("{count} users of {length} tokens, with a context of {context}")
            }
            (count, _) => format!("{count} users of {context} tokens"),
        }
    }

    pub fn headcount(self, held_by_each: usize, context: usize) -> Headcount {
        Headcount { asked: self.count, held: held_by_each * self.replicas, length: self.length(context) }
    }
}

impl Display for Headcount {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let Self { asked, held, length } = *self;
        match held.cmp(&asked) {
            Ordering::Less => write!(f, "It holds {held} of the {asked} users, at {length} tokens each."),
            Ordering::Equal => write!(f, "It holds the {asked} users, at {length} tokens each."),
            Ordering::Greater => {
                write!(f, "It holds the {asked} users, at {length} tokens each, and has room for {held}.")
            }
        }
    }
}

impl RankPlan {
    /// Of this length, running at once.
    pub fn sequences_held(&self, length: usize) -> usize {
        let in_cache = match self.graph.pools {
            true => u64::MAX,
            false => self.cache.sequences_in(self.blocks.into(), length, self.limits.tokens),
        };
        (in_cache as usize).min(self.limits.sequences).min(self.limits.tokens)
    }
}

/// For a replica's users, and never fewer than one request of the full context needs.
pub(crate) fn blocks_for(plan: &RankPlan, context: usize, users: Users) -> u64 {
    let (cache, step) = (&plan.cache, plan.limits.tokens);
    cache.blocks_for(users.each() as u64, users.length(context), step).max(cache.blocks_per_sequence(context, step))
}
