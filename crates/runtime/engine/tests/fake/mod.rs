//! A back end whose answers are a hash of what its blocks hold, so that any slip in the books changes the output.

use std::sync::Arc;

use plimsoll_backend::{Backend, Batch, Fault, Outcome};
use plimsoll_collective::Collective;
use plimsoll_request::{Candidate, Logprobs, Mask, Request, Sampling};
use plimsoll_sampler::{Answer, Task, Traffic};
use plimsoll_scheduler::{BLOCK_TOKENS, Config, GroupKind, Input, Step};

pub const VOCAB: usize = 80;

pub struct Fake {
    groups: Vec<GroupKind>,
    blocks: Vec<[u64; BLOCK_TOKENS]>,
    slots: Vec<Drawer>,
    masks: Vec<Option<Mask>>,
    /// For each row, all that it sees.
    contexts: Vec<u64>,
    /// Called before each step.
    pub hook: Hook,
}

pub type Hook = Box<dyn FnMut(&Batch) -> Result<(), Fault> + Send>;

/// A sampler's slot.
#[derive(Clone, Copy, Default)]
pub struct Drawer {
    seed: u64,
    history: Option<u64>,
    last: u32,
}

impl Drawer {
    pub fn new<'a>(sampling: &Sampling, choice: u32, history: impl IntoIterator<Item = &'a u32>) -> Self {
        let history = sampling.needs_history().then(|| digest(history.into_iter().map(|&token| token.into())));
        Self { seed: mix(sampling.seed, choice.into()), history, last: 0 }
    }

    pub fn draw(&mut self, context: u64, position: u32) -> u32 {
        self.last = (digest([context, self.seed, position.into(), self.history.unwrap_or(0)]) % VOCAB as u64) as u32;
        self.history = self.history.map(|history| mix(history, self.last.into()));
        self.last
    }
}

pub fn request(prompt: impl IntoIterator<Item = u32>, max_tokens: u32) -> Request {
    let (prompt, sampling) = (prompt.into_iter().collect(), Arc::default());
    Request {
        prompt,
        max_tokens,
        choices: 1,
        sampling,
        logprobs: None,
        prompt_logprobs: None,
        beams: None,
        grammar: None,
        cache_salt: 0,
        owner: plimsoll_request::OwnerId::unique(),
    }
}

pub fn mix(hash: u64, value: u64) -> u64 {
    (hash ^ value).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)
}

pub fn digest(values: impl IntoIterator<Item = u64>) -> u64 {
    values.into_iter().fold(0, mix)
}

/// Coarse, so that there are ties.
pub fn logprobs(context: u64, token: u32, top: u32) -> Logprobs {
    let candidate = |token: u32| Candidate { token, logprob: (mix(context, token.into()) % 256) as f32 / -8.0 };
    let mut all: [Candidate; VOCAB] = std::array::from_fn(|token| candidate(token as u32));
    if top > 0 {
        all.sort_unstable_by(|a, b| b.logprob.total_cmp(&a.logprob).then(a.token.cmp(&b.token)));
    }
    Logprobs { logprob: candidate(token).logprob, rank: 0, top: all[..top as usize].to_vec() }
}

/// The first position that the token at `position` sees.
pub fn horizon(kind: GroupKind, position: usize) -> usize {
    if let GroupKind::Sliding { window } = kind { (position + 1).saturating_sub(window as usize) } else { 0 }
}

impl Fake {
    pub fn new(config: &Config) -> Self {
        Self {
            groups: config.groups.clone(),
            blocks: vec![[0; BLOCK_TOKENS]; config.blocks as usize],
            slots: vec![Drawer::default(); config.max_num_seqs as usize],
            masks: vec![None; config.max_num_seqs as usize],
            contexts: vec![0; config.max_num_batched_tokens as usize],
            hook: Box::new(|_| Ok(())),
        }
    }

    /// Rows go in order, which is one way to keep the contract on blocks that a step shares.
    fn attend(&mut self, step: &Step, wanted: &[u32]) {
        let rows = step.chunks.iter().enumerate().flat_map(|(index, chunk)| {
            (chunk.position..chunk.position + chunk.tokens).map(move |position| (index, position as usize))
        });
        for (row, (chunk, position)) in rows.enumerate() {
            let token = match step.inputs[row] {
                Input::Token(token) => token,
                Input::LastDrawn { slot } => self.slots[slot as usize].last,
            };
            let wanted = wanted.binary_search(&(row as u32)).is_ok();
            let groups = 0..self.groups.len();
            self.contexts[row] =
                digest(groups.map(|group| self.see(group, step.table(chunk, group), position, token, wanted)));
        }
    }

    fn see(&mut self, group: usize, table: &[u32], position: usize, token: u32, wanted: bool) -> u64 {
        if self.groups[group] == GroupKind::State {
            let state = &mut self.blocks[table[0] as usize][0];
            *state = mix(if position == 0 { 0 } else { *state }, token.into());
            return *state;
        }
        self.blocks[table[position / BLOCK_TOKENS] as usize][position % BLOCK_TOKENS] = token.into();
        let seen = horizon(self.groups[group], position)..if wanted { position + 1 } else { 0 };
        digest(seen.map(|position| self.blocks[table[position / BLOCK_TOKENS] as usize][position % BLOCK_TOKENS]))
    }

    fn answer(&mut self, context: u64, task: Task) -> Answer {
        let (token, top) = match task {
            Task::Draw { slot, position, top } => {
                let (drawn, mask) =
                    (self.slots[slot as usize].draw(context, position), self.masks[slot as usize].take());
                let allowed = |token: &u32| mask.as_ref().is_none_or(|mask| mask.allows(*token));
                ((drawn..VOCAB as u32).chain(0..drawn).find(allowed).unwrap_or(drawn), top)
            }
            Task::Score { token, top } => (token, Some(top)),
            Task::List { top } => (logprobs(context, 0, 1).top[0].token, Some(top)),
        };
        Answer { token, logprobs: top.map(|top| logprobs(context, token, top)) }
    }
}

impl Backend for Fake {
    fn run(&mut self, batch: &Batch, collective: &mut dyn Collective) -> Result<Outcome, Fault> {
        (self.hook)(batch)?;
        for admission in &batch.admissions {
            let history = admission.prompt.iter().chain(&admission.output);
            self.slots[admission.slot as usize] = Drawer::new(&admission.sampling, admission.choice, history);
        }
        for (slot, mask) in &batch.masks {
            self.masks[*slot as usize] = Some(mask.clone());
        }
        for copy in &batch.step.copies {
            self.blocks[copy.to as usize] = self.blocks[copy.from as usize];
        }
        assert!(batch.rows.is_sorted_by(|a, b| a < b));
        self.attend(&batch.step, &batch.rows);
        let tasks = batch.rows.iter().zip(&batch.tasks);
        let answers: Vec<_> = tasks.map(|(&row, &task)| self.answer(self.contexts[row as usize], task)).collect();

        let mine = digest(answers.iter().map(|answer| answer.token.into())) >> 8;
        let mut sum = [mine];
        collective.all_reduce_counts(&mut sum)?;
        assert_eq!(sum[0], mine * collective.ranks() as u64, "the ranks disagree");
        Ok(Outcome { answers, traffic: Traffic { rounds: 1, bytes: 8 } })
    }
}
