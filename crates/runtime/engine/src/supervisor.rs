//! What happens around a step loop of either kind: its panics, and telling every open request and rank that it has ended.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, Sender};
use std::thread::JoinHandle;

use plimsoll_request::{EngineError, Event, Sink};

use crate::message::LoopMessage;
use crate::rank::{Order, describe_panic};
use crate::status::EngineStatus;

/// One runs while the next waits at the ranks' door.
pub(crate) const STEPS_IN_FLIGHT: usize = 2;

pub(crate) struct RankThread {
    pub orders: Sender<Order>,
    pub thread: JoinHandle<()>,
}

/// All that a loop is given, on its own thread.
pub(crate) struct Surroundings<'a> {
    pub ranks: &'a [RankThread],
    pub messages: &'a Receiver<LoopMessage>,
    pub status: &'a EngineStatus,
}

pub(crate) trait Loop {
    /// Returns at shutdown, or with the cause of a failure.
    fn serve(&mut self, messages: &Receiver<LoopMessage>, status: &EngineStatus) -> Result<(), String>;

    fn steps_in_flight(&self) -> usize;

    /// Gives up every request. It trusts none of the books, since a panic may have torn them.
    fn into_sinks(self) -> impl Iterator<Item = Box<dyn Sink>>;
}

impl Surroundings<'_> {
    /// Returns whether the ranks have been told to stop. Otherwise they find their channels closed, and abandon the group.
    pub fn supervise<L: Loop>(self, make: impl FnOnce() -> L) -> bool {
        let Self { ranks, messages, status } = self;
        // Outside the guard, so that the open requests can still be told after a panic.
        let mut state = None;
        let served = catch_unwind(AssertUnwindSafe(|| state.insert(make()).serve(messages, status)));
        let served = served.unwrap_or_else(|payload| Err(format!("the step loop {}", describe_panic(&*payload))));
        let reason = served.as_ref().err().map_or("the server is shutting down", String::as_str);
        if served.is_err() {
            tracing::error!("the engine has stopped: {reason}");
        }
        status.close(reason);

        let mut owed_steps = state.as_ref().map_or(0, L::steps_in_flight);
        state.into_iter().flat_map(L::into_sinks).for_each(|sink| fail(sink, reason));
        let mut healthy = served.is_ok();
        while let Some(message) =
            if healthy && owed_steps > 0 { messages.recv().ok() } else { messages.try_recv().ok() }
        {
            match message {
                LoopMessage::Submit { sink, .. } | LoopMessage::Pool { sink, .. } => fail(sink, reason),
                LoopMessage::Ran(_) => owed_steps = owed_steps.saturating_sub(1),
                LoopMessage::Failed(_) => healthy = false,
                LoopMessage::Stop { .. }
                | LoopMessage::Cancel { .. }
                | LoopMessage::Mask(_)
                | LoopMessage::Shutdown => {}
            }
        }
        if healthy {
            send_all(ranks, &None);
        }
        healthy
    }
}

pub(crate) fn send_all(ranks: &[RankThread], order: &Order) {
    for rank in ranks {
        // A rank that has gone has reported why.
        rank.orders.send(order.clone()).ok();
    }
}

/// A sink may be what panicked, and must not keep the news from the others.
pub(crate) fn fail(mut sink: Box<dyn Sink>, reason: &str) {
    catch_unwind(AssertUnwindSafe(move || sink.send(Event::Failed(EngineError::Server(reason.to_owned()))))).ok();
}
