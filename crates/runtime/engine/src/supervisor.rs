//! What happens around the dispatcher: its panics, and telling every open request and rank that it has ended.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, Sender};

use plimsoll_request::EngineError;

use crate::dispatcher::Dispatcher;
use crate::message::{LoopMessage, ModelMessage, Order};
use crate::model_loop::fail;
use crate::rank::describe_panic;
use crate::status::EngineStatus;

/// Returns whether the ranks have been told to stop. Otherwise they find their channels closed, and abandon the group.
pub(crate) fn supervise<'a>(
    ranks: &[Sender<Order>],
    messages: &Receiver<LoopMessage>,
    status: &EngineStatus,
    make: impl FnOnce() -> Dispatcher<'a>,
) -> bool {
    // Outside the guard, so that the open requests can still be told after a panic.
    let mut state = None;
    let served = catch_unwind(AssertUnwindSafe(|| state.insert(make()).serve(messages)));
    let served = served.unwrap_or_else(|payload| Err(format!("the step loop {}", describe_panic(&*payload))));
    let reason = served.as_ref().err().map_or("the server is shutting down", String::as_str);
    if served.is_err() {
        tracing::error!("the engine has stopped: {reason}");
    }
    status.close(reason);

    let fail = |sink| fail(sink, EngineError::Server(reason.to_owned()));
    let mut owed = state.as_ref().map_or(0, Dispatcher::orders_in_flight);
    state.into_iter().flat_map(Dispatcher::into_sinks).for_each(fail);
    let mut healthy = served.is_ok();
    while let Some(message) = if healthy && owed > 0 { messages.recv().ok() } else { messages.try_recv().ok() } {
        match message {
            LoopMessage::For(_, ModelMessage::Submit { sink, .. }) => fail(sink),
            LoopMessage::Ran(_) | LoopMessage::Done(_) => owed = owed.saturating_sub(1),
            LoopMessage::Failed(_) => healthy = false,
            LoopMessage::For(..) | LoopMessage::Shift(..) | LoopMessage::Shutdown => {}
        }
    }
    for rank in ranks.iter().filter(|_| healthy) {
        rank.send(Order::Stop).ok();
    }
    healthy
}
