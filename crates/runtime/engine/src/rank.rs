//! A rank runs the batches that it is given, from the step loop or from another process's rank 0.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use plimsoll_backend::{Backend, Batch, Fault, Outcome};
use plimsoll_collective::Collective;

use crate::message::LoopMessage;

/// How long a rank watches for its next order while its device runs a step. Then it leaves the waiting to the back end,
/// which notices a stall.
const WATCH: Duration = Duration::from_millis(100);

/// A share of the model, and its end of the group.
pub struct Rank {
    pub backend: Box<dyn Backend>,
    pub collective: Box<dyn Collective>,
}

/// Runs a rank in a process that has no step loop, until rank 0 shuts down or something fails.
pub fn follow(mut rank: Rank) -> Result<(), Fault> {
    let result = guarded(|| {
        while let Some(batch) = rank.receive()? {
            rank.start(Arc::new(batch), drop)?;
        }
        rank.collect().map(drop)
    });
    result.inspect_err(|_| rank.collective.abandon())
}

/// A batch to run, or none for a clean stop.
pub(crate) type Order = Option<Arc<Batch>>;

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
            let Some(batch) = order else { return self.rank.collect().map(|_| true) };
            let is_first = self.rank.collective.rank() == 0;
            self.rank.start(batch, |outcome| report_step(&self.reports, is_first, outcome))?;
        }
        Ok(false)
    }

    fn next_order(&mut self) -> Result<Option<Order>, Fault> {
        if let Some(order) = self.watch()? {
            return Ok(Some(order));
        }
        if let Some(outcome) = self.rank.collect()? {
            report_step(&self.reports, self.rank.collective.rank() == 0, outcome);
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
        let Some(queue) = self.rank.backend.queue().filter(|queue| queue.pending() > 0) else { return Ok(None) };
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

fn report_step(reports: &Sender<LoopMessage>, is_first_rank: bool, outcome: Outcome) {
    if is_first_rank {
        // A loop that has gone has closed `orders` too.
        reports.send(LoopMessage::Ran(outcome)).ok();
    }
}

impl Rank {
    /// Runs a batch, or leaves it pending on a device. Every earlier step has been reported when this returns.
    fn start(&mut self, batch: Arc<Batch>, report: impl Fn(Outcome)) -> Result<(), Fault> {
        if let Some(fill) = &batch.fill {
            if let Some(outcome) = self.collect()? {
                report(outcome);
            }
            return crate::fill::run(fill, &mut *self.backend, &mut *self.collective).map(report);
        }
        let outcome = match self.backend.queue() {
            None => Some(self.backend.run(&batch, &mut *self.collective)?),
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
        self.backend.queue().filter(|queue| queue.pending() > 0).map(|queue| queue.collect()).transpose()
    }

    fn relay(&mut self, order: &Order) -> Result<(), Fault> {
        let unwritable = |error| Fault::Device(format!("a step could not be encoded: {error}"));
        let bytes =
            postcard::serialize_with_flavor(order, postcard::ser_flavors::Size::default()).map_err(unwritable)?;
        let mut message = vec![0; bytes];
        postcard::to_slice(order, &mut message).map_err(unwritable)?;
        Ok(self.collective.broadcast(&mut message)?)
    }

    fn receive(&mut self) -> Result<Option<Batch>, Fault> {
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
