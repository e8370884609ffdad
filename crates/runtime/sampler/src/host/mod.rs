//! The passes, for logits in host memory. Threads share out rows, so their number changes no bit.

mod block;
mod histogram;
mod isa;
mod kernels;
mod rules;

use std::mem::take;
use std::sync::{Mutex, PoisonError};

use bytemuck::{cast, cast_slice_mut};

pub use isa::HostIsa;
pub use rules::{Rules, Seen};

use self::rules::DrawHistory;
use crate::math::clean;
use crate::passes::{Goal, Pick, Query, RowQuery, Tally};
use crate::{LogitsTile, Task, Workers};

/// The passes over a rank's shard. Each takes the whole batch, so that threads can share out its rows, and
/// overwrites `replies` with one reply after another.
///
/// A row is *adjusted* once the masks, bias and penalties of its slot are applied. Only a draw's row has any.
pub struct HostPasses<'a> {
    pub tile: RuledTile<'a>,
    pub isa: HostIsa,
    pub workers: &'a dyn Workers,
    pub threads: usize,
    /// A row for each thread. Adjusting a row again in each pass is cheaper than a second tile of logits.
    pub scratch: &'a mut [f32],
}

/// A rank's shard of a batch of logits, and all that adjusts them.
pub struct RuledTile<'a> {
    pub tile: LogitsTile<'a>,
    pub rules: &'a [Rules],
    /// For each slot, one for each of the tile's tokens.
    pub seen: &'a [Seen],
}

impl HostPasses<'_> {
    pub fn query_rows(&mut self, row_queries: &[RowQuery], replies: &mut [u64]) {
        self.share_out(
            row_queries,
            replies,
            #[inline(always)]
            |tile, query, scratch, reply| tile.query_row(query, scratch, reply),
        );
    }

    pub fn tally(&mut self, tallies: &[Tally], replies: &mut [u64]) {
        self.share_out(
            tallies,
            replies,
            #[inline(always)]
            |tile, tally, scratch, reply| match *tally {
                Tally::Above { row, logit } => reply[0] = kernels::count_above(tile.raw(row), logit).into(),
                Tally::Histogram { row, window } => histogram::histogram(tile.adjusted(row, scratch), window, reply),
            },
        );
    }

    /// Each worker takes a scratch row, and then one query after another, since rows differ widely in their cost.
    fn share_out<Q: Query>(
        &mut self,
        queries: &[Q],
        mut replies: &mut [u64],
        answer: impl Fn(&RuledTile, &Q, &mut [f32], &mut [u64]) + Sync,
    ) {
        let jobs = Mutex::new(queries.iter().map(|query| {
            let reply;
            (reply, replies) = take(&mut replies).split_at_mut(query.words());
            (query, reply)
        }));
        let scratches = Mutex::new(self.scratch.chunks_exact_mut(self.scratch.len() / self.threads));
        let (tile, isa) = (&self.tile, self.isa);
        let work = |_, _| {
            let Some(scratch) = next(&scratches) else { return };
            while let Some((query, reply)) = next(&jobs) {
                isa.run(
                    #[inline(always)]
                    || answer(tile, query, scratch, reply),
                );
            }
        };
        match self.threads.min(queries.len()) {
            0 | 1 => work(0, 0),
            count => self.workers.for_each(count, &work),
        }
    }
}

impl RuledTile<'_> {
    #[inline(always)]
    fn query_row(&self, query: &RowQuery, scratch: &mut [f32], reply: &mut [u64]) {
        let (pick, report) = reply.split_at_mut(Pick::WORDS);
        cast_slice_mut(pick)[0] = self.pick(query, scratch).unwrap_or(Pick::NONE);
        if let Some((norm, top)) = report.split_first_mut() {
            *norm = cast(kernels::report(self.raw(query.row), self.tile.tokens.start, cast_slice_mut(top)));
        }
    }

    #[inline(always)]
    fn pick(&self, &RowQuery { row, goal, .. }: &RowQuery, scratch: &mut [f32]) -> Option<Pick> {
        let (first, adjusted) = (self.tile.tokens.start, self.adjusted(row, scratch));
        let (score, token) = match goal {
            Goal::Best => kernels::best(adjusted, first).map(|best| (best.logit().into(), best.token()))?,
            Goal::Known(token) => (0.0, token),
            Goal::Draw(gumbel) => kernels::draw(adjusted, first, gumbel),
        };
        let raw_logit = clean(*self.raw(row).get(token.wrapping_sub(first) as usize)?);
        Some(Pick { score, token, raw_logit })
    }

    #[inline(always)]
    fn raw(&self, row: usize) -> &[f32] {
        &self.tile.logits[row * self.tile.stride..][..self.tile.tokens.len()]
    }

    #[inline(always)]
    fn adjusted<'a>(&'a self, row: usize, scratch: &'a mut [f32]) -> &'a [f32] {
        let raw = self.raw(row);
        let LogitsTile { tasks, masks, tokens, .. } = &self.tile;
        let (Task::Draw { slot, position, .. } | Task::Verify { slot, position, .. }) = tasks[row] else { return raw };
        let history = DrawHistory {
            position,
            seen: &self.seen[slot as usize * raw.len()..][..raw.len()],
            supposed: &tasks
                [tasks[..=row].iter().rposition(|task| task.after().is_none()).map_or(0, |it| it + 1)..=row],
        };
        let mask = masks.get(row).and_then(Option::as_ref);
        self.rules[slot as usize].apply(raw, tokens.start, history, mask, &mut scratch[..raw.len()])
    }
}

fn next<I: Iterator>(shared: &Mutex<I>) -> Option<I::Item> {
    shared.lock().unwrap_or_else(PoisonError::into_inner).next()
}
