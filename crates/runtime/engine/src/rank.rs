//! A rank runs the batches that it is given, from the step loop or from another process's rank 0.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use plimsoll_backend::{Backend, Batch, Fault};
use plimsoll_collective::Collective;

use crate::message::LoopMessage;

/// A share of the model, and its end of the group.
pub struct Rank {
    pub backend: Box<dyn Backend>,
    pub collective: Box<dyn Collective>,
}

/// Runs a rank in a process that has no step loop, until rank 0 shuts down or something fails.
pub fn follow(mut rank: Rank) -> Result<(), Fault> {
    let result = guarded(|| {
        while let Some(batch) = rank.receive()? {
            rank.backend.run(&batch, &mut *rank.collective)?;
        }
        Ok(())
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
            Err(fault) => self.report(LoopMessage::Failed(format!("rank {}: {fault}", self.rank.collective.rank()))),
        }
        self.rank.collective.abandon();
    }

    /// Returns whether the loop stopped cleanly.
    fn obey(&mut self) -> Result<bool, Fault> {
        while let Some(order) = self.next_order()? {
            if self.heartbeat.is_some() {
                self.rank.relay(&order)?;
            }
            let Some(batch) = order else { return Ok(true) };
            let outcome = self.rank.backend.run(&batch, &mut *self.rank.collective)?;
            // The loop builds another as soon as it hears, and the plan has no room for both.
            drop(batch);
            if self.rank.collective.rank() == 0 {
                self.report(LoopMessage::Ran(outcome));
            }
        }
        Ok(false)
    }

    fn next_order(&mut self) -> Result<Option<Order>, Fault> {
        let Some(period) = self.heartbeat else { return Ok(self.orders.recv().ok()) };
        loop {
            match self.orders.recv_timeout(period) {
                Err(RecvTimeoutError::Timeout) => self.rank.collective.broadcast(&mut Vec::new())?,
                received => return Ok(received.ok()),
            }
        }
    }

    fn report(&self, message: LoopMessage) {
        // A loop that has gone has closed `orders` too.
        self.reports.send(message).ok();
    }
}

impl Rank {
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
