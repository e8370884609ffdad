//! How a step's tokens are divided among the running sequences.

use crate::SequenceId;
use crate::owner::Priority;
use crate::sequence::is_much_shorter;

#[derive(Clone, Copy)]
pub(crate) struct Share {
    pub id: SequenceId,
    pub priority: Priority,
    pub wanted: u32,
    /// It cannot start before a sibling, earlier in the order, has finished their prompt.
    pub follows: bool,
    pub tokens: u32,
}

/// `shares` are in order of priority, and stay so. Returns the tokens that nobody wants.
pub(crate) fn divide(shares: &mut [Share], mut left: u32, step: u64) -> u32 {
    // Without this, one owner's many decodes could take the whole step from another's prompt.
    let firsts = &shares[..shares.partition_point(|share| share.priority.place == 0)];
    let prompts = firsts.iter().filter(|it| it.is_prefill()).fold(0, |sum, it| it.wanted.saturating_add(sum));
    let reserved = prompts.min(left / firsts.len().max(1) as u32);
    left -= reserved;
    left -= give(shares.iter_mut().filter(|share| !share.is_prefill()), left);
    left += reserved;

    // Prompts go in order for as long as they fit. One that does not leaves half of the rest to much shorter ones.
    let mut long = None;
    for share in shares.iter_mut().filter(|share| share.is_prefill()) {
        if share.wanted > left {
            long = Some(share.wanted);
            break;
        }
        left -= give([share].into_iter(), left);
    }
    let Some(long) = long else { return left };
    shares.sort_unstable_by_key(|share| (share.priority.place, share.wanted, share.priority.turn));
    let short = shares.iter_mut().filter(|it| it.is_prefill() && !it.follows && is_much_shorter(it.wanted, long));
    // An odd token goes to each side in turn, since it may be the only one.
    left -= give(short, (left + (step % 2) as u32) / 2);
    shares.sort_unstable_by_key(|share| share.priority);
    left - give(shares.iter_mut().filter(|share| share.is_prefill()), left)
}

/// Fills each share before the next gets any. Returns the tokens given.
fn give<'a>(shares: impl Iterator<Item = &'a mut Share>, tokens: u32) -> u32 {
    let mut given = 0;
    for share in shares {
        let more = (share.wanted - share.tokens).min(tokens - given);
        share.tokens += more;
        given += more;
    }
    given
}

impl Share {
    fn is_prefill(&self) -> bool {
        self.wanted > 1 || self.follows
    }
}
