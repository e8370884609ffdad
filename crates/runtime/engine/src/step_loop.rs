//! The one thread that owns the scheduler. It never waits for anything but its next message.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use plimsoll_backend::{Batch, Outcome, SlotFill};
use plimsoll_request::Sink;
use plimsoll_scheduler::SequenceId;

use crate::jobs::{Jobs, Sent};
use crate::message::LoopMessage;
use crate::status::EngineStatus;
use crate::supervisor::{Loop, RankThread, STEPS_IN_FLIGHT, fail, send_all};

/// The next step waits for the masks that follow a step this long, or for this share of the step's time if that is
/// longer: a larger batch has more of them.
const MASK_WAIT: Duration = Duration::from_millis(1);
const MASK_WAIT_SHARE: f64 = 0.1;

pub(crate) struct StepLoop<'a> {
    jobs: Jobs<'a>,
    ranks: &'a [RankThread],
    in_flight: VecDeque<InFlight>,
    /// The engine was idle, and each step since has taken in newcomers and had room for more. A step queued now
    /// would run without the rest of the burst, so the next is only scheduled when the last has run. That costs a
    /// lone request one wake-up, where waiting for company would cost it a timeout.
    gathering: bool,
    /// The guided sequences of the last step that have no mask yet. No step leaves without them before `masks_due`.
    awaited: Vec<SequenceId>,
    mask_wait: Duration,
    masks_due: Instant,
    /// When the oldest step in flight began to run.
    started: Instant,
}

enum InFlight {
    Model(Sent),
    /// No other step is in flight with it, since it reads what the last one has left.
    Drafter {
        rows: usize,
    },
    /// No step is queued behind it, so that the requests which wait for it can be in the next.
    Fill(SlotFill),
}

impl Loop for StepLoop<'_> {
    fn serve(&mut self, messages: &Receiver<LoopMessage>, status: &EngineStatus) -> Result<(), String> {
        while let Some(first) = self.receive(messages) {
            if self.in_flight.is_empty() {
                status.set_busy(true);
            }
            for message in first.into_iter().chain(messages.try_iter()) {
                match message {
                    LoopMessage::Submit { number, request, sink } => self.jobs.submit(number, request, sink),
                    LoopMessage::Pool { sink, .. } => fail(sink, "this model only generates text"),
                    LoopMessage::Stop { number, choice } => self.jobs.stop(number, choice),
                    LoopMessage::Cancel { number } => drop(self.jobs.close(number)),
                    LoopMessage::Ran(outcome) => {
                        status.set_busy(true);
                        self.commit(outcome);
                    }
                    LoopMessage::Mask(mask) => self.jobs.take_masks(mask),
                    LoopMessage::Failed(cause) => return Err(cause),
                    LoopMessage::Shutdown => return Ok(()),
                }
            }
            let is_early = self.is_drafting() || Instant::now() < self.masks_due;
            self.awaited.retain(|&id| is_early && self.jobs.awaits_masks(id));
            self.launch_steps();
            self.jobs.post_stats();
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
        self.jobs.into_sinks()
    }
}

impl<'a> StepLoop<'a> {
    pub fn new(jobs: Jobs<'a>, ranks: &'a [RankThread]) -> Self {
        let (in_flight, awaited, now) = (VecDeque::new(), Vec::new(), Instant::now());
        Self { jobs, ranks, in_flight, gathering: true, awaited, started: now, mask_wait: MASK_WAIT, masks_due: now }
    }

    /// The next message, or no message if masks fall due first. `None` once nobody can send any.
    fn receive(&self, messages: &Receiver<LoopMessage>) -> Option<Option<LoopMessage>> {
        if self.awaited.is_empty() || self.is_drafting() {
            return messages.recv().ok().map(Some);
        }
        match messages.recv_timeout(self.masks_due.saturating_duration_since(Instant::now())) {
            Err(RecvTimeoutError::Disconnected) => None,
            message => Some(message.ok()),
        }
    }

    fn commit(&mut self, outcome: Outcome) {
        let time = std::mem::replace(&mut self.started, Instant::now()).elapsed();
        match self.in_flight.pop_front().expect("a step is in flight") {
            InFlight::Model(sent) => {
                self.awaited.extend(sent.work.iter().map(|work| work.id));
                self.mask_wait = MASK_WAIT.max(time.mul_f64(MASK_WAIT_SHARE));
                self.jobs.commit(sent, outcome, time, !self.in_flight.is_empty());
            }
            InFlight::Drafter { rows } => self.jobs.commit_drafter(outcome, (rows, time)),
            InFlight::Fill(fill) => return self.jobs.commit_fill(&fill, outcome),
        }
        match self.jobs.next_drafter_batch() {
            Some(batch) => self.launch(InFlight::Drafter { rows: batch.step.inputs.len() }, Arc::new(batch)),
            None => self.masks_due = Instant::now() + self.mask_wait,
        }
    }

    fn is_drafting(&self) -> bool {
        matches!(self.in_flight.front(), Some(InFlight::Drafter { .. }))
    }

    /// A guided sequence cannot run again until its token is known. Queueing a step without it would leave it every
    /// other step, and split the batch in two for good, so the next step waits briefly for its mask.
    fn may_launch(&self) -> bool {
        let may_queue = |last: &InFlight| match last {
            InFlight::Model(sent) => !self.gathering && !self.jobs.needs_answers(sent),
            InFlight::Drafter { .. } | InFlight::Fill(_) => false,
        };
        self.awaited.is_empty() && self.in_flight.len() < STEPS_IN_FLIGHT && self.in_flight.back().is_none_or(may_queue)
    }

    fn launch_steps(&mut self) {
        while self.may_launch() {
            if let Some(fill) = self.jobs.next_fill() {
                let batch = Batch { fill: Some(fill.clone()), ..Batch::default() };
                return self.launch(InFlight::Fill(fill), Arc::new(batch));
            }
            let Some((batch, sent)) = self.jobs.next_batch(self.in_flight.is_empty()) else {
                self.gathering |= self.in_flight.is_empty();
                return;
            };
            let has_room = batch.step.inputs.len() < self.jobs.config().max_num_batched_tokens as usize;
            self.gathering &= has_room && sent.work.iter().any(|work| work.admitted);
            self.launch(InFlight::Model(sent), batch);
        }
    }

    fn launch(&mut self, step: InFlight, batch: Arc<Batch>) {
        if self.in_flight.is_empty() {
            self.started = Instant::now();
        }
        self.in_flight.push_back(step);
        send_all(self.ranks, &Some(batch));
    }
}
