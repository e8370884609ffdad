//! The rounds in which ranks agree on a batch's answers. Nothing here reads a logit.
//!
//! 1. Every row is surveyed. That settles greedy and plain draws, and all logprobs.
//! 2. Rows with top-k or top-p add up histograms until their cuts are known. Prompt tokens' ranks ride along.
//! 3. Rows with a cut are surveyed again, for a draw above it.

use bytemuck::{cast, cast_slice, cast_slice_mut, pod_read_unaligned};
use plimsoll_collective::{Collective, Error};
use plimsoll_request::{Candidate, Logprobs};

use crate::cut::Cut;
use crate::host::HostPasses;
use crate::math::{Softmax, key};
use crate::noise::Noise;
use crate::passes::{BINS, Goal, GumbelDraw, Normalizer, Pick, Query, RowQuery, Tally, TopToken};
use crate::settings::DrawSettings;
use crate::{Admission, Answer, MAX_TOP, SamplerShape, Task, Traffic};

/// One rank's books. The lists are scratch that keeps its capacity, so that a call allocates none.
pub struct Protocol {
    vocab: usize,
    slots: Vec<SlotState>,
    rows: Vec<RowState>,
    row_queries: Vec<RowQuery>,
    tallies: Vec<Tally>,
}

/// The way to the other ranks, for one call.
pub struct Exchange<'a> {
    pub collective: &'a mut dyn Collective,
    /// Of [`Exchange::words`] words.
    pub buffer: &'a mut [u64],
    pub traffic: Traffic,
}

#[derive(Clone, Copy, Default)]
struct SlotState {
    settings: DrawSettings,
    choice: u32,
}

struct RowState {
    pick: Pick,
    report: Option<(Normalizer, Logprobs)>,
    /// A draw that waits for its cut.
    pending: Option<(GumbelDraw, Cut)>,
}

/// What a [`Sampler`](crate::Sampler) keeps on the heap. The `top` lists of its answers are the caller's to count.
pub fn heap_bytes(shape: &SamplerShape) -> usize {
    shape.slots * (size_of::<SlotState>() + size_of::<u32>())
        + shape.rows * (size_of::<RowState>() + size_of::<RowQuery>() + size_of::<Tally>())
}

impl Protocol {
    pub fn new(shape: &SamplerShape) -> Self {
        Self {
            vocab: shape.vocab,
            slots: vec![SlotState::default(); shape.slots],
            rows: Vec::with_capacity(shape.rows),
            row_queries: Vec::with_capacity(shape.rows),
            tallies: Vec::with_capacity(shape.rows),
        }
    }

    pub fn admit(&mut self, admission: &Admission) {
        let slot = &mut self.slots[admission.slot as usize];
        slot.settings = DrawSettings::new(&admission.sampling, self.vocab);
        slot.choice = admission.choice;
    }

    /// Appends an answer for each task, or none at all if an exchange fails.
    pub fn run(
        &mut self,
        tasks: &[Task],
        shard: &mut HostPasses,
        exchange: &mut Exchange,
        answers: &mut Vec<Answer>,
    ) -> Result<(), Error> {
        self.query_rows(tasks, shard, exchange)?;
        self.tally(tasks, shard, exchange)?;
        self.draw_above_cuts(shard, exchange)?;
        for RowState { pick, report, .. } in self.rows.drain(..) {
            let logprobs = report.map(|(norm, rest)| Logprobs { logprob: norm.logprob(pick.raw_logit), ..rest });
            answers.push(Answer { token: pick.token, logprobs });
        }
        Ok(())
    }

    fn query_rows(&mut self, tasks: &[Task], shard: &mut HostPasses, exchange: &mut Exchange) -> Result<(), Error> {
        self.row_queries.clear();
        for (row, &task) in tasks.iter().enumerate() {
            let drawn = self.gumbel(task).filter(|(_, settings)| !settings.cuts());
            let drawn = drawn.map_or(Goal::Best, |(gumbel, _)| Goal::Draw(gumbel));
            let (goal, top) = match task {
                Task::Draw { top, .. } | Task::Verify { top, .. } => (drawn, top),
                Task::Propose { .. } => (drawn, None),
                Task::Score { token, top } => (Goal::Known(token), Some(top)),
                Task::List { top } => (Goal::Best, Some(top)),
            };
            let top = top.map(|top| (top as usize).min(MAX_TOP).min(self.vocab));
            self.row_queries.push(RowQuery { row, goal, top });
        }
        self.rows.clear();
        for (query, replies) in exchange.query_rows(&self.row_queries, shard)? {
            let pick = best_pick(replies.clone());
            let draw = self.gumbel(tasks[query.row]);
            // A row that is all masked has nothing to cut, and keeps its first token.
            let pending = draw.filter(|(_, settings)| settings.cuts() && pick.score.is_finite());
            let pending = pending.map(|(gumbel, settings)| {
                (gumbel, Cut::new(&settings, Softmax { peak: pick.score as f32, scale: gumbel.scale }))
            });
            self.rows.push(RowState { pick, report: query.top.map(|top| merge_reports(replies, top)), pending });
        }
        Ok(())
    }

    fn tally(&mut self, tasks: &[Task], shard: &mut HostPasses, exchange: &mut Exchange) -> Result<(), Error> {
        loop {
            self.tallies.clear();
            let tallies = self.rows.iter().zip(tasks).enumerate().filter_map(|(at, (row, task))| row.tally(at, task));
            self.tallies.extend(tallies);
            if self.tallies.is_empty() {
                return Ok(());
            }
            let mut sums = exchange.tally(&self.tallies, shard)?;
            for tally in &self.tallies {
                let (Tally::Above { row, .. } | Tally::Histogram { row, .. }) = *tally;
                let (sum, rest) = sums.split_at(tally.words());
                self.rows[row].take_tally(sum);
                sums = rest;
            }
        }
    }

    fn draw_above_cuts(&mut self, shard: &mut HostPasses, exchange: &mut Exchange) -> Result<(), Error> {
        self.row_queries.clear();
        self.row_queries.extend(self.rows.iter().enumerate().filter_map(|(row, state)| {
            let (gumbel, cut) = state.pending?;
            Some(RowQuery { row, goal: Goal::Draw(GumbelDraw { floor: cut.floor, ..gumbel }), top: None })
        }));
        for (query, replies) in exchange.query_rows(&self.row_queries, shard)? {
            self.rows[query.row].pick = best_pick(replies);
        }
        Ok(())
    }

    /// A draw among all unmasked tokens, unless the task is no draw or a greedy one.
    fn gumbel(&self, task: Task) -> Option<(GumbelDraw, DrawSettings)> {
        let (slot, position) = task.draw()?;
        let SlotState { settings, choice, .. } = self.slots[slot as usize];
        let scale = settings.scale?;
        Some((GumbelDraw { noise: Noise::new(settings.seed, choice, position), scale, floor: key(f32::MIN) }, settings))
    }
}

impl RowState {
    fn tally(&self, row: usize, task: &Task) -> Option<Tally> {
        if let (Task::Score { .. }, Some((_, Logprobs { rank: 0, .. }))) = (task, &self.report) {
            return Some(Tally::Above { row, logit: self.pick.raw_logit });
        }
        let (_, cut) = self.pending.as_ref()?;
        Some(Tally::Histogram { row, window: cut.window()? })
    }

    fn take_tally(&mut self, sum: &[u64]) {
        if let Some((_, cut)) = &mut self.pending {
            cut.narrow(sum);
        } else if let Some((_, logprobs)) = &mut self.report {
            logprobs.rank = 1 + sum[0] as u32;
        }
    }
}

impl Exchange<'_> {
    pub fn words(shape: &SamplerShape) -> usize {
        shape.rows * BINS.max((1 + shape.ranks) * RowQuery::words_for(Some(MAX_TOP)))
    }

    /// Each query, with the replies of all ranks in rank order.
    fn query_rows<'a>(
        &'a mut self,
        row_queries: &'a [RowQuery],
        shard: &'a mut HostPasses,
    ) -> Result<impl Iterator<Item = (&'a RowQuery, impl Iterator<Item = &'a [u64]> + Clone)>, Error> {
        let words = row_queries.iter().map(Query::words).sum();
        self.count_round(words);
        let (mine, rest) = self.buffer.split_at_mut(words);
        let all = &mut rest[..words * self.collective.ranks()];
        if words > 0 {
            shard.query_rows(row_queries, mine);
            self.collective.all_gather(cast_slice(mine), cast_slice_mut(all), size_of_val(mine))?;
        }
        let (all, mut end) = (&*all, 0);
        Ok(row_queries.iter().map(move |query| {
            let start = end;
            end += query.words();
            (query, all.chunks_exact(words).map(move |replies| &replies[start..end]))
        }))
    }

    fn tally(&mut self, tallies: &[Tally], shard: &mut HostPasses) -> Result<&[u64], Error> {
        let words = tallies.iter().map(Query::words).sum();
        self.count_round(words);
        let sums = &mut self.buffer[..words];
        shard.tally(tallies, sums);
        self.collective.all_reduce_counts(sums)?;
        Ok(sums)
    }

    fn count_round(&mut self, words: usize) {
        let bytes = (self.collective.ranks() - 1) * words * size_of::<u64>();
        self.traffic.rounds += u64::from(bytes > 0);
        self.traffic.bytes += bytes as u64;
    }
}

fn best_pick<'a>(replies: impl Iterator<Item = &'a [u64]>) -> Pick {
    replies.map(|reply| pod_read_unaligned(cast_slice(&reply[..Pick::WORDS]))).fold(Pick::NONE, Pick::better)
}

/// The token's own logprob and rank are left for later.
fn merge_reports<'a>(replies: impl Iterator<Item = &'a [u64]>, top: usize) -> (Normalizer, Logprobs) {
    let mut norm = Normalizer::EMPTY;
    let best = &mut [TopToken::default(); MAX_TOP][..top];
    for report in replies.map(|reply| &reply[Pick::WORDS..]) {
        norm = norm.merge(cast(report[0]));
        cast_slice::<_, TopToken>(&report[1..]).iter().for_each(|entry| entry.enter(best));
    }
    let top = best.iter().map(|entry| Candidate { token: entry.token(), logprob: norm.logprob(entry.logit()) });
    (norm, Logprobs { top: top.collect(), ..Logprobs::default() })
}
