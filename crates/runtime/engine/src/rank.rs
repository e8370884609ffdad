//! A rank runs the batches and loads the models that it is told to, from the step loop or from another process's rank 0.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use plimsoll_backend::{Batch, Fault, LoadCause, LoadFault, Outcome, Residents, StepQueue};
use plimsoll_collective::{Collective, exchange_text};

use crate::message::{Errand, LoopMessage, Order};

/// How long a rank watches for its next order while its device runs a step. Then it leaves the waiting to the back end,
/// which notices a stall.
const WATCH: Duration = Duration::from_millis(100);

/// A share of each model, and its end of the group.
pub struct Rank {
    residents: Box<dyn Residents>,
    pub(crate) collective: Box<dyn Collective>,
    /// The model of the last order, if that was a step.
    running: Option<usize>,
}

/// Runs a rank in a process that has no step loop, until rank 0 shuts down or something fails.
pub fn follow(mut rank: Rank) -> Result<(), Fault> {
    let result = guarded(|| {
        loop {
            let order = rank.receive()?;
            if !rank.obey(order, drop)? {
                return Ok(());
            }
        }
    });
    result.inspect_err(|_| rank.collective.abandon())
}

/// A rank in the step loop's process.
pub(crate) struct LocalRank {
    pub rank: Rank,
    pub orders: Receiver<Order>,
    pub reports: Sender<LoopMessage>,
    /// Set where it passes each order on to other processes. While there is none, it sends an empty message this
    /// often, so that a stalled rank is noticed in an idle job too.
    pub heartbeat: Option<Duration>,
}

impl LocalRank {
    pub fn serve(mut self) {
        match guarded(|| self.obey()) {
            Ok(true) => return,
            Ok(false) => {}
            // Before the others can fail in turn, so that the loop hears the root cause first.
            Err(fault) => {
                self.reports.send(LoopMessage::Failed(format!("rank {}: {fault}", self.rank.collective.rank()))).ok();
            }
        }
        self.rank.collective.abandon();
    }

    /// Returns whether the loop stopped cleanly.
    fn obey(&mut self) -> Result<bool, Fault> {
        while let Some(order) = self.next_order()? {
            if self.heartbeat.is_some() {
                self.rank.relay(&order)?;
            }
            let is_first = self.rank.collective.rank() == 0;
            if !self.rank.obey(order, |message| report(&self.reports, is_first, message))? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn next_order(&mut self) -> Result<Option<Order>, Fault> {
        if let Some(order) = self.watch()? {
            return Ok(Some(order));
        }
        if let Some(outcome) = self.rank.collect()? {
            report(&self.reports, self.rank.collective.rank() == 0, LoopMessage::Ran(outcome));
        }
        let Some(period) = self.heartbeat else { return Ok(self.orders.recv().ok()) };
        loop {
            match self.orders.recv_timeout(period) {
                Err(RecvTimeoutError::Timeout) => self.rank.collective.broadcast(&mut Vec::new())?,
                received => return Ok(received.ok()),
            }
        }
    }

    /// The next order, if it comes while a step is running. The loop only builds it on hearing of the step before, so
    /// one look would be too early.
    fn watch(&mut self) -> Result<Option<Order>, Fault> {
        let Some(queue) = self.rank.pending() else { return Ok(None) };
        let start = Instant::now();
        loop {
            let order = self.orders.try_recv().ok();
            if order.is_some() || queue.is_ready()? || start.elapsed() >= WATCH {
                return Ok(order);
            }
            thread::yield_now();
        }
    }
}

fn report(reports: &Sender<LoopMessage>, is_first_rank: bool, message: LoopMessage) {
    if is_first_rank {
        // A loop that has gone has closed `orders` too.
        reports.send(message).ok();
    }
}

impl Rank {
    pub fn new(residents: Box<dyn Residents>, collective: Box<dyn Collective>) -> Self {
        Self { residents, collective, running: None }
    }

    /// Returns whether more orders follow.
    fn obey(&mut self, order: Order, report: impl Fn(LoopMessage)) -> Result<bool, Fault> {
        let model = if let Order::Run(model, _) = order { Some(model) } else { None };
        if self.running != model {
            // Rank 0 has reported its last step, or this order would not have come. Another rank may be behind.
            self.collect()?;
            self.running = model;
        }
        match order {
            Order::Run(model, batch) => self.start(model, batch, |outcome| report(LoopMessage::Ran(outcome)))?,
            Order::Errand(errand) => report(LoopMessage::Done(self.run_errand(errand)?)),
            Order::Stop => return Ok(false),
        }
        Ok(true)
    }

    fn run_errand(&mut self, errand: Errand) -> Result<Result<bool, LoadFault>, Fault> {
        match errand {
            Errand::Prepare { model, evicted } => {
                let checked = self.residents.check(model);
                if let Err(fault) = self.agree(checked.map(|()| false))? {
                    return Ok(Err(fault));
                }
                evicted.into_iter().for_each(|model| self.residents.unload(model));
                // The ranks of a process share one limit, so none may load until all have unloaded.
                self.agree(Ok(false))
            }
            Errand::Load(model) => {
                let loaded = self.residents.load(model);
                match self.agree(loaded)? {
                    Err(LoadFault { cause: LoadCause::Fatal, message }) => Err(Fault::Device(message)),
                    agreed => Ok(agreed.inspect_err(|_| self.residents.unload(model))),
                }
            }
            Errand::Release => {
                self.residents.release();
                self.agree(Ok(true))
            }
        }
    }

    /// If any rank has failed, all have.
    fn agree(&mut self, mine: Result<bool, LoadFault>) -> Result<Result<bool, LoadFault>, Fault> {
        let causes = [LoadCause::Fatal, LoadCause::Files, LoadCause::Other];
        let mut counts = causes.map(|cause| u64::from(mine.as_ref().is_err_and(|fault| fault.cause == cause)));
        self.collective.all_reduce_counts(&mut counts)?;
        let Some(cause) = counts.iter().position(|&count| count > 0).map(|index| causes[index]) else {
            return Ok(mine);
        };
        let mine = mine.err().filter(|fault| fault.cause == cause).map(|fault| fault.message).unwrap_or_default();
        let messages = exchange_text(&mut *self.collective, &mine)?.into_iter().enumerate();
        let (rank, message) = messages.into_iter().find(|(_, message)| !message.is_empty()).unwrap_or_default();
        Ok(Err(LoadFault { cause, message: if rank == 0 { message } else { format!("rank {rank}: {message}") } }))
    }

    /// Runs a batch, or leaves it pending on a device. Every earlier step has been reported when this returns.
    fn start(&mut self, model: usize, batch: Arc<Batch>, report: impl Fn(Outcome)) -> Result<(), Fault> {
        if let Some(fill) = &batch.fill {
            if let Some(outcome) = self.collect()? {
                report(outcome);
            }
            return crate::fill::run(fill, self.residents.backend(model), &mut *self.collective).map(report);
        }
        let backend = self.residents.backend(model);
        let outcome = match backend.queue() {
            None => Some(backend.run(&batch, &mut *self.collective)?),
            Some(queue) => {
                if queue.pending() > 0 && !queue.submits_at_once(&batch) {
                    report(queue.collect()?);
                }
                queue.submit(&batch)?;
                (queue.pending() > 1).then(|| queue.collect()).transpose()?
            }
        };
        // The loop builds another as soon as it hears, and the plan has no room for both.
        drop(batch);
        if let Some(outcome) = outcome {
            report(outcome);
        }
        Ok(())
    }

    /// Waits for the pending step, if there is one.
    fn collect(&mut self) -> Result<Option<Outcome>, Fault> {
        self.pending().map(|queue| queue.collect()).transpose()
    }

    fn pending(&mut self) -> Option<&mut dyn StepQueue> {
        self.residents.backend(self.running?).queue().filter(|queue| queue.pending() > 0)
    }

    fn relay(&mut self, order: &Order) -> Result<(), Fault> {
        let unwritable = |error| Fault::Device(format!("a step could not be encoded: {error}"));
        let bytes =
            postcard::serialize_with_flavor(order, postcard::ser_flavors::Size::default()).map_err(unwritable)?;
        let mut message = vec![0; bytes];
        postcard::to_slice(order, &mut message).map_err(unwritable)?;
        Ok(self.collective.broadcast(&mut message)?)
    }

    fn receive(&mut self) -> Result<Order, Fault> {
        let mut message = Vec::new();
        while message.is_empty() {
            self.collective.broadcast(&mut message)?;
        }
        postcard::from_bytes(&message).map_err(|error| {
            Fault::Device(format!("rank 0 sent a step that cannot be read ({error}); run the same build on every host"))
        })
    }
}

/// Turns a panic into a fault. What `work` touched is only ever abandoned and dropped afterwards.
fn guarded<T>(work: impl FnOnce() -> Result<T, Fault>) -> Result<T, Fault> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|payload| Err(Fault::Device(describe_panic(&*payload))))
}

pub(crate) fn describe_panic(payload: &(dyn Any + Send)) -> String {
    let text = payload.downcast_ref::<String>().map(String::as_str).or_else(|| payload.downcast_ref::<&str>().copied());
    format!("panicked: {}", text.unwrap_or("no message"))
}
