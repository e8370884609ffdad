//! A scheduler, the model of a device, and the sequences as they really are.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;

use plimsoll_scheduler::{
    Config, CropWork, Decode, Input, Lender, NO_BLOCK, Scheduled, Scheduler, Sequence, SequenceId, Slabs, Step, Work,
};

use crate::device::{Device, Truth};
use crate::images::{Prompt, content};

pub struct World {
    pub scheduler: Scheduler,
    slabs: Slabs,
    /// Where the cache is its own.
    lender: Option<Lender>,
    pub device: Device,
    pub live: BTreeMap<SequenceId, Live>,
    pub in_flight: VecDeque<Vec<Work>>,
    pub rows: usize,
    pub skipped_tokens: u32,
    pub copies: usize,
    pub accepted_tokens: usize,
    pub rejected_tokens: usize,
    /// The images that have been asked for, and those whose pixels are kept, each with its tokens.
    pub decoding: Vec<(Decode, u32)>,
    decoded: Vec<(Decode, u32)>,
    pub decodes: u64,
    pub tower_crops: u64,
    pub media_rows: u64,
    pub hits_inside_blocks: u64,
}

#[derive(Clone)]
pub struct Live {
    pub steered: bool,
    /// A steered sequence whose draw has come back.
    pub answered: bool,
    /// How many tokens were right in the draft that is in flight.
    accepted: usize,
    truth: Truth,
    prompt: Rc<Prompt>,
    prompt_len: u32,
    committed_len: u32,
    full_len: u32,
    next_score: u32,
}

#[derive(Clone, Copy, Default)]
pub struct Wish {
    pub max_tokens: u32,
    pub scored: bool,
    pub steered: bool,
    /// By default, each request is its own.
    pub owner: Option<u64>,
}

impl World {
    pub fn new(config: Config) -> Self {
        let slabs = Slabs::one(config.blocks);
        Self { lender: Some(Lender::new(1, 1)), ..Self::borrowing(config, slabs) }
    }

    pub fn borrowing(config: Config, slabs: Slabs) -> Self {
        let (device, scheduler) = (Device::new(&config), Scheduler::new(config, slabs));
        let (live, in_flight) = Default::default();
        Self {
            scheduler,
            slabs,
            lender: None,
            device,
            live,
            in_flight,
            rows: 0,
            skipped_tokens: 0,
            copies: 0,
            accepted_tokens: 0,
            rejected_tokens: 0,
            decoding: Vec::new(),
            decoded: Vec::new(),
            decodes: 0,
            tower_crops: 0,
            media_rows: 0,
            hits_inside_blocks: 0,
        }
    }

    pub fn add(&mut self, request: u64, choices: u32, prompt: &[u32], wish: Wish) {
        self.add_prompt(request, choices, Prompt::default().text(prompt.iter().copied()), wish);
    }

    pub fn add_prompt(&mut self, request: u64, choices: u32, prompt: Prompt, wish: Wish) {
        let Wish { max_tokens, scored, steered, owner } = wish;
        let (mut truth, prompt_len) = (Truth::default(), prompt.contents.len() as u32);
        prompt.contents.iter().for_each(|&token| truth.push(token));
        let prompt = Rc::new(prompt);
        for branch in 0..choices {
            let (id, scored) = (SequenceId { request, branch }, scored && branch == 0);
            let sequence = Sequence::new(prompt.tokens().into(), max_tokens).with_crops(prompt.crops());
            let sequence = if scored { sequence.scored() } else { sequence };
            self.scheduler.add(owner.unwrap_or(request), id, if steered { sequence.steered() } else { sequence });
            let (full_len, next_score) = (prompt_len + max_tokens, if scored { 1 } else { prompt_len });
            let truth = truth.clone();
            let live = Live {
                steered,
                answered: false,
                accepted: 0,
                truth,
                prompt: prompt.clone(),
                prompt_len,
                committed_len: prompt_len,
                full_len,
                next_score,
            };
            self.live.insert(id, live);
        }
    }

    pub fn remove(&mut self, id: SequenceId) {
        self.scheduler.remove(id);
        self.live.remove(&id);
    }

    pub fn fork(&mut self, parent: SequenceId, branch: u32) {
        self.live.insert(self.scheduler.fork(parent, branch), self.live[&parent].clone());
    }

    pub fn steer(&mut self, id: SequenceId, token: u32) {
        let live = self.live.get_mut(&id).unwrap();
        live.truth.push(token);
        live.answered = false;
        self.commit(id);
    }

    /// Steps run in order, so the device may as well run this one at once. Only its commit comes late.
    pub fn launch(&mut self) -> Option<Step> {
        let is_tower_in_flight = self.in_flight.back().is_some_and(Vec::is_empty);
        (!is_tower_in_flight).then_some(())?;
        if let Some(lender) = &mut self.lender {
            lender.provide(0, &mut [Some(&mut self.scheduler)]);
        }
        let mut unblocked = 0;
        let Scheduled { step, work, crops } = loop {
            assert!(unblocked < 100, "livelock");
            let scheduled = self.scheduler.schedule(|_, _| true);
            self.begin_decodes();
            match scheduled {
                Some(scheduled) => break scheduled,
                None if self.in_flight.is_empty() && self.decoding.is_empty() && self.scheduler.unblock() => {
                    unblocked += 1
                }
                None => return None,
            }
        };
        if !crops.is_empty() {
            assert!(step.chunks.is_empty() && work.is_empty());
            self.run_tower(&crops);
            self.in_flight.push_back(work);
            return Some(step);
        }
        self.check_limits(&step, &work);
        self.check_images(&step, &work);
        let mut inputs = &step.inputs[..];
        let supposed = work.iter().map(|work| {
            let (own, mut truth) =
                (inputs.split_off(..work.tokens as usize).unwrap(), self.live[&work.id].truth.clone());
            for input in &own[(work.tokens - work.drafts) as usize..] {
                let Input::Token(token) = *input else { panic!("a draft's token is unknown") };
                truth.push(token);
            }
            truth
        });
        let supposed = Vec::from_iter(supposed);
        if self.lender.is_some() {
            self.device.check_fresh_blocks(&step);
        }
        self.device.run(&step, &Vec::from_iter(&supposed));
        for ((chunk, work), supposed) in step.chunks.iter().zip(&work).zip(&supposed) {
            assert_eq!((chunk.tokens, chunk.tentative), (work.tokens, work.drafts));
            assert!(chunk.position + chunk.tokens < self.live[&work.id].full_len, "a draft is past the sequence's end");
            self.take_chunk(chunk.position, chunk.position + chunk.tokens - work.drafts, work, supposed);
        }
        self.rows += step.inputs.len();
        self.copies += step.copies.len();
        self.in_flight.push_back(work);
        Some(step)
    }

    pub fn land(&mut self) {
        for work in self.in_flight.pop_front().unwrap_or_default() {
            if let Some(live) = self.live.get_mut(&work.id).filter(|_| work.drafts > 0) {
                let accepted = live.truth.0[live.committed_len as usize..][..live.accepted].iter();
                self.scheduler.accept(work.id, &Vec::from_iter(accepted.map(|&(token, _)| token)));
                live.committed_len += live.accepted as u32;
                self.accepted_tokens += live.accepted;
                self.rejected_tokens += work.drafts as usize - live.accepted;
            }
            match self.live.get_mut(&work.id) {
                Some(live) if work.draws && live.steered => live.answered = true,
                Some(_) if work.draws => self.commit(work.id),
                Some(live) if work.scores.end == live.full_len && !work.scores.is_empty() => self.remove(work.id),
                _ => {}
            }
        }
    }

    /// Offers a sequence a draft, which is right for this many tokens and wrong after them.
    pub fn propose(&mut self, id: SequenceId, length: usize, right: usize) {
        let live = &self.live[&id];
        let mut truth = Truth(live.truth.0[..live.committed_len as usize].to_vec());
        let mut next = |index: usize| {
            let token = (next_token(&truth, id) + u32::from(index >= right)) % 3;
            truth.push(token);
            token
        };
        if !live.steered && live.committed_len > live.prompt_len {
            self.scheduler.propose(id, &Vec::from_iter((0..length).map(&mut next)));
        }
    }

    /// One step at a time, to the end.
    pub fn drain(&mut self) -> Vec<Step> {
        let mut steps = Vec::new();
        loop {
            steps.extend(std::iter::from_fn(|| self.launch().inspect(|_| self.land())));
            if !self.end_decode(0, true) {
                assert!(self.live.is_empty());
                return steps;
            }
        }
    }

    /// Says whether that many images were being decoded. A failure ends the request that was asked.
    pub fn end_decode(&mut self, index: usize, has_pixels: bool) -> bool {
        let Some(&(decode, _)) = self.decoding.get(index) else { return false };
        self.scheduler.end_decode(decode.key, has_pixels);
        self.decoded.push(self.decoding.remove(index));
        self.decoded.retain(|(decode, _)| self.scheduler.keeps_pixels(decode.key));
        for id in Vec::from_iter(self.live.keys().copied().filter(|id| id.request == decode.request && !has_pixels)) {
            self.remove(id);
        }
        true
    }

    pub fn keeps_pixels(&self) -> bool {
        self.decoded.iter().any(|(decode, _)| self.scheduler.keeps_pixels(decode.key))
    }

    fn begin_decodes(&mut self) {
        self.decoded.retain(|(decode, _)| self.scheduler.keeps_pixels(decode.key));
        while let Some(decode) = self.scheduler.next_decode() {
            let (_, live) = self.live.iter().find(|(id, _)| id.request == decode.request).unwrap();
            self.decoding.push((decode, live.prompt.image_tokens(decode.image)));
            self.decodes += 1;
        }
        let tokens: u32 = self.decoding.iter().chain(&self.decoded).map(|&(_, tokens)| tokens).sum();
        assert!(tokens <= self.scheduler.config().media.pixel_tokens());
        assert_eq!(self.scheduler.awaits_pixels(), !self.decoding.is_empty());
    }

    fn run_tower(&mut self, crops: &[CropWork]) {
        let limits = self.scheduler.config().media;
        assert!(crops.len() as u32 <= limits.step_crops);
        assert!(crops.iter().map(|work| work.crop.tokens()).sum::<u32>() <= limits.step_tokens);
        for CropWork { key, crop, first_row } in crops {
            assert!(self.decoded.iter().any(|(decode, _)| decode.key == *key), "the tower has no pixels");
            for offset in 0..crop.tokens() {
                self.device.media[(first_row + offset) as usize] = content(crop.digest[0], crop.index, offset);
            }
        }
        self.tower_crops += crops.len() as u64;
    }

    fn check_images(&mut self, step: &Step, work: &[Work]) {
        let limits = self.scheduler.config().media;
        let (mut spans, mut rotary, mut plain) = (Vec::new(), Vec::<[u32; 3]>::new(), Vec::new());
        for (chunk, work) in step.chunks.iter().zip(work).filter(|_| limits.has_tower()) {
            let (prompt, end) = (&self.live[&work.id].prompt, chunk.position + chunk.tokens);
            let row_of = |position: u32| plain.len() as u32 + position.max(chunk.position) - chunk.position;
            for [start, rows, columns] in prompt.places().filter(|&[start, ..]| limits.spans && start < end) {
                assert!(start + rows * columns <= end, "a span is cut");
                spans.extend(Some(row_of(start)..row_of(start + rows * columns)).filter(|span| !span.is_empty()));
            }
            plain.extend((chunk.position..end).map(|position| [position; 3]));
            if limits.three_axes {
                rotary.extend(&prompt.rotary(end as usize)[chunk.position as usize..end as usize]);
            }
            self.hits_inside_blocks += u64::from(work.admitted && chunk.position % 16 > 0);
        }
        assert_eq!(step.spans, spans);
        assert!(step.rotary == rotary || (step.rotary.is_empty() && plain == rotary), "wrong positions");
        self.media_rows += step.inputs.iter().filter(|input| matches!(input, Input::Media { .. })).count() as u64;
    }

    fn commit(&mut self, id: SequenceId) {
        let live = self.live.get_mut(&id).unwrap();
        self.scheduler.commit(id, live.truth.0[live.committed_len as usize].0);
        live.committed_len += 1;
        if live.committed_len == live.full_len {
            self.remove(id);
        }
    }

    fn take_chunk(&mut self, start: u32, end: u32, work: &Work, supposed: &Truth) {
        let first = self.live.get(&SequenceId { branch: 0, ..work.id });
        let prompt_is_scored = work.id.branch == 0 || first.is_none_or(|first| first.next_score == first.prompt_len);
        assert!(prompt_is_scored, "a choice ran ahead of the prompt's scores");
        let live = self.live.get_mut(&work.id).unwrap();
        assert!(start < end && end < live.full_len, "a chunk is empty, or past the sequence's end");
        assert_eq!(work.scores.start, live.next_score, "a score was skipped or repeated");
        assert!(work.scores.clone().all(|position| (start..end).contains(&(position - 1))));
        live.next_score = work.scores.end;
        if work.admitted {
            assert_eq!(live.committed_len as usize, live.truth.0.len(), "admitted with a token in flight");
            self.skipped_tokens += start;
        }
        assert_eq!(work.draws, end as usize == live.truth.0.len());
        assert!(!work.draws || live.next_score == live.prompt_len, "a draw before the last score");
        if work.draws && !live.steered {
            live.truth.push(next_token(&live.truth, work.id));
            while supposed.0.get(live.truth.0.len() - 1) == live.truth.0.last() {
                live.truth.push(next_token(&live.truth, work.id));
            }
            live.accepted = live.truth.0.len() - 1 - end as usize;
            self.device.last_drawn[work.slot as usize] = live.truth.0.last().unwrap().0;
        }
    }

    fn check_limits(&self, step: &Step, work: &[Work]) {
        let (config, census) = (self.scheduler.config(), self.scheduler.census());
        assert!(step.inputs.len() <= config.max_num_batched_tokens as usize);
        let draws: usize = work.iter().map(|work| work.scores.len() + work.draw_count()).sum();
        assert!(draws <= config.speculation.draws as usize || work.iter().all(|work| work.drafts == 0));
        assert!(step.copies.len() <= work.len() * config.groups.len());
        let slots: BTreeSet<u32> =
            work.iter().map(|work| work.slot).filter(|&slot| slot < config.max_num_seqs).collect();
        assert_eq!(slots.len(), work.len(), "a slot is shared, or out of range");

        assert_eq!(census.free + census.held + census.cached, self.scheduler.slabs_held() * self.slabs.blocks);
        let in_tables = step.blocks.iter().filter(|&&block| block != NO_BLOCK).collect::<BTreeSet<_>>().len() as u32;
        assert!(in_tables <= census.held);
        assert!(in_tables == census.held || work.len() < self.scheduler.running(), "a block is held by nobody");
    }
}

/// Few tokens, and the same for every request, so that outputs meet in the prefix cache too.
fn next_token(truth: &Truth, id: SequenceId) -> u32 {
    ((truth.0.last().unwrap().1 % 3) as u32 + id.branch) % 3
}
