//! Starting the engine's threads, and speaking to them from outside.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::Mutex;
use plimsoll_request::{Engine, PoolRequest, Request, Sink, Stats, Stopped, Ticket};

use crate::jobs::Jobs;
use crate::message::LoopMessage;
use crate::pool_loop::PoolLoop;
use crate::rank::LocalRank;
use crate::status::EngineStatus;
use crate::step_loop::StepLoop;
use crate::supervisor::{RankThread, Surroundings};
use crate::{DraftOptions, Rank, Service};

const STACK_BYTES: usize = 1 << 20;
const HEARTBEAT_PERIOD_MAX: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub struct EngineOptions {
    /// The other ranks are processes that [`crate::follow`], and this one holds rank 0 alone.
    pub remote_ranks: bool,
    /// How long a rank waits for another. Remote ranks hear from an idle engine well within it. A step that takes
    /// twice as long counts as stalled: by then a rank that waits for another has failed, and named it.
    pub timeout: Duration,
    pub drafts: DraftOptions,
    /// How many the ranks have.
    pub adapter_slots: usize,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self {
            remote_ranks: false,
            timeout: Duration::from_secs(300),
            drafts: DraftOptions::default(),
            adapter_slots: 0,
        }
    }
}

/// A running engine. Dropping it stops the engine without waiting.
pub struct Handle {
    inbox: Sender<LoopMessage>,
    status: Arc<EngineStatus>,
    stall_time: Duration,
    step_loop: Mutex<Option<JoinHandle<()>>>,
}

/// Starts the step loop, and a thread for each of `ranks`, among which is rank 0. If a thread cannot start, the
/// engine's health says so.
pub fn start(service: Service, ranks: Vec<Rank>, options: EngineOptions) -> Arc<Handle> {
    assert!(ranks.iter().any(|rank| rank.collective.rank() == 0), "the step loop runs beside rank 0");
    let (inbox, messages) = channel();
    let status = Arc::new(EngineStatus::default());
    let start_rank = |rank: Rank| {
        let (sender, orders) = channel();
        let name = format!("rank-{}", rank.collective.rank());
        let heartbeat = options.remote_ranks.then(|| HEARTBEAT_PERIOD_MAX.min(options.timeout / 4));
        let rank = LocalRank { rank, orders, reports: inbox.clone(), heartbeat };
        Ok(RankThread { orders: sender, thread: spawn(name, || rank.serve())? })
    };
    let step_loop = ranks.into_iter().map(start_rank).collect::<io::Result<Vec<_>>>().and_then(|ranks| {
        let (status, reports) = (Arc::clone(&status), inbox.clone());
        let mask_inbox = Arc::new(move |mask| drop(reports.send(LoopMessage::Mask(mask))));
        spawn("step-loop".into(), move || {
            let around = Surroundings { ranks: &ranks, messages: &messages, status: &status };
            let has_stopped_ranks = match service {
                Service::Generation(config) => around.supervise(|| {
                    StepLoop::new(Jobs::new(config, options.drafts, options.adapter_slots, mask_inbox, &status), &ranks)
                }),
                Service::Pooling(limits) => around.supervise(|| PoolLoop::new(limits, &ranks)),
            };
            for rank in ranks.into_iter().filter(|_| has_stopped_ranks) {
                rank.thread.join().ok();
            }
        })
    });
    let step_loop = step_loop.inspect_err(|error| {
        status.close(&format!("a thread could not start ({error}); raise the limit on processes"))
    });
    Arc::new(Handle { inbox, status, stall_time: 2 * options.timeout, step_loop: Mutex::new(step_loop.ok()) })
}

impl Handle {
    /// Fails the open requests, lets the steps in flight end, and joins the threads. After a fault it leaves the
    /// ranks alone, since one may be stuck.
    pub fn shutdown(&self) {
        self.inbox.send(LoopMessage::Shutdown).ok();
        let mut step_loop = self.step_loop.lock();
        if let Some(thread) = step_loop.take() {
            // The loop reports its own panics.
            thread.join().ok();
        }
    }

    fn open(&self, message: impl FnOnce(u64) -> LoopMessage) -> Result<Box<dyn Ticket>, Stopped> {
        // Sending under the lock means that whoever closes the gate finds every request that passed it.
        let mut gate = self.status.gate.lock();
        gate.check()?;
        let number = gate.submitted;
        gate.submitted += 1;
        self.inbox.send(message(number)).ok();
        Ok(Box::new(Claim { number, inbox: self.inbox.clone() }))
    }
}

impl Engine for Handle {
    fn submit(&self, request: Request, sink: Box<dyn Sink>) -> Result<Box<dyn Ticket>, Stopped> {
        self.open(|number| LoopMessage::Submit { number, request, sink })
    }

    fn pool(&self, request: PoolRequest, sink: Box<dyn Sink>) -> Result<Box<dyn Ticket>, Stopped> {
        self.open(|number| LoopMessage::Pool { number, request, sink })
    }

    fn stats(&self) -> Stats {
        *self.status.stats.lock()
    }

    fn health(&self) -> Result<(), Stopped> {
        if self.status.busy_since.lock().is_some_and(|since| since.elapsed() > self.stall_time) {
            let seconds = self.stall_time.as_secs();
            let cure = "if steps are only slow, raise --distributed-timeout-seconds";
            return Err(Stopped { reason: format!("no step has ended for {seconds} s; {cure}") });
        }
        self.status.gate.lock().check()
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.inbox.send(LoopMessage::Shutdown).ok();
    }
}

/// Once the loop has gone there is nothing left to stop, so a failed send is no error.
struct Claim {
    number: u64,
    inbox: Sender<LoopMessage>,
}

impl Ticket for Claim {
    fn stop(&self, choice: u32) {
        self.inbox.send(LoopMessage::Stop { number: self.number, choice }).ok();
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.inbox.send(LoopMessage::Cancel { number: self.number }).ok();
    }
}

fn spawn(name: String, work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    thread::Builder::new().name(name).stack_size(STACK_BYTES).spawn(work)
}
