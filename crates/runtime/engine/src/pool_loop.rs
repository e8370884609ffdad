//! The step loop of a model that pools. An input needs one step, and leaves nothing behind.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::mpsc::Receiver;

use plimsoll_backend::{Batch, Outcome};
use plimsoll_request::{Event, PoolInput, PoolRequest, Sink, Stats, StepSizes};
use plimsoll_scheduler::{Packer, PoolingLimits};

use crate::message::LoopMessage;
use crate::status::EngineStatus;
use crate::supervisor::{Loop, RankThread, STEPS_IN_FLIGHT, fail, send_all};

pub(crate) struct PoolLoop<'a> {
    limits: PoolingLimits,
    packer: Packer,
    ranks: &'a [RankThread],
    open: BTreeMap<u64, PoolJob>,
    /// The request and the index of each input of each step.
    in_flight: VecDeque<Vec<(u64, usize)>>,
    steps: StepSizes,
}

struct PoolJob {
    request: PoolRequest,
    started: bool,
    /// Last, because dropping it tells the front end that the rest has been freed.
    sink: Box<dyn Sink>,
}

impl<'a> PoolLoop<'a> {
    pub fn new(limits: PoolingLimits, ranks: &'a [RankThread]) -> Self {
        let (packer, open, in_flight) = (Packer::new(limits), BTreeMap::new(), VecDeque::new());
        Self { limits, packer, ranks, open, in_flight, steps: StepSizes::default() }
    }

    fn submit(&mut self, number: u64, request: PoolRequest, sink: Box<dyn Sink>) {
        let limit = self.limits.input_tokens;
        let is_sound = |PoolInput { tokens, second_tokens, skipped_tokens }: &PoolInput| {
            (*skipped_tokens as usize + 1..=limit).contains(&tokens.len())
                && *second_tokens as usize <= tokens.len()
                && tokens.end as usize <= request.tokens.len()
        };
        if request.inputs.is_empty() || !request.inputs.iter().all(is_sound) {
            return fail(sink, &format!("a request needs inputs, each with 1 to {limit} tokens to pool"));
        }
        self.packer.add(number, request.inputs.len(), request.inputs.iter().map(|it| it.tokens.len()).sum());
        self.open.insert(number, PoolJob { request, started: false, sink });
    }

    /// A step is queued behind another only if it is full, since more may arrive while that one runs.
    fn launch_steps(&mut self) {
        while self.in_flight.is_empty() || (self.in_flight.len() < STEPS_IN_FLIGHT && self.packer.has_full_step()) {
            let length = |number, index: usize| self.open[&number].request.inputs[index].tokens.len();
            let inputs = self.packer.pack(length);
            if inputs.is_empty() {
                return;
            }
            let (mut batch, tokens) = (Batch::default(), inputs.iter().map(|&(number, at)| length(number, at)).sum());
            // Growing by doubling would pass the plan.
            batch.step.inputs.reserve_exact(tokens);
            batch.step.segments.reserve_exact(tokens);
            for &(number, index) in &inputs {
                let PoolJob { request, started, sink } = self.open.get_mut(&number).expect("a packed request is open");
                if !std::mem::replace(started, true) {
                    sink.send(Event::Started { cached_tokens: 0 });
                }
                let PoolInput { tokens, second_tokens, skipped_tokens } = &request.inputs[index];
                let tokens = &request.tokens[tokens.start as usize..tokens.end as usize];
                batch.rows.push(batch.step.push_input(tokens, *second_tokens) + skipped_tokens);
            }
            self.steps.count(tokens);
            self.in_flight.push_back(inputs);
            send_all(self.ranks, &Some(Arc::new(batch)));
        }
    }

    fn commit(&mut self, outcome: Outcome, status: &EngineStatus) {
        let inputs = self.in_flight.pop_front().expect("a step is in flight");
        for ((number, index), row) in inputs.into_iter().zip(outcome.pooled.chunks_exact(self.limits.width)) {
            // It may have been cancelled meanwhile.
            let Some(job) = self.open.get_mut(&number) else { continue };
            job.sink.send(Event::Pooled(row.to_vec()));
            if index + 1 == job.request.inputs.len() {
                let mut job = self.open.remove(&number).expect("the job is open");
                self.post_stats(status);
                job.sink.send(Event::Finished { choice: 0 });
            }
        }
    }

    fn post_stats(&self, status: &EngineStatus) {
        let running = self.open.values().filter(|job| job.started).count() as u64;
        let (waiting, steps) = (self.open.len() as u64 - running, self.steps);
        *status.stats.lock() = Stats { running, waiting, prompt_tokens: steps.tokens, steps, ..Stats::default() };
    }
}

impl Loop for PoolLoop<'_> {
    fn serve(&mut self, messages: &Receiver<LoopMessage>, status: &EngineStatus) -> Result<(), String> {
        while let Ok(first) = messages.recv() {
            if self.in_flight.is_empty() {
                status.set_busy(true);
            }
            for message in [first].into_iter().chain(messages.try_iter()) {
                match message {
                    LoopMessage::Pool { number, request, sink } => self.submit(number, request, sink),
                    LoopMessage::Submit { sink, .. } => fail(sink, "this model generates no text"),
                    LoopMessage::Cancel { number } => {
                        self.packer.remove(number);
                        self.open.remove(&number);
                    }
                    LoopMessage::Ran(outcome) => {
                        status.set_busy(true);
                        self.commit(outcome, status);
                    }
                    LoopMessage::Stop { .. } | LoopMessage::Mask(_) => {}
                    LoopMessage::Failed(cause) => return Err(cause),
                    LoopMessage::Shutdown => return Ok(()),
                }
            }
            self.launch_steps();
            self.post_stats(status);
            if self.in_flight.is_empty() {
                status.set_busy(false);
            }
        }
        Ok(())
    }

    fn steps_in_flight(&self) -> usize {
        self.in_flight.len()
    }

    fn into_sinks(self) -> impl Iterator<Item = Box<dyn Sink>> {
        self.open.into_values().map(|job| job.sink)
    }
}
