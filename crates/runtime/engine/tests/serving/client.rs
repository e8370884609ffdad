//! A front end, as small as the tests can do with.

use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::Duration;

use plimsoll_engine::Handle;
use plimsoll_request::{Engine, Event, Request, Sink, Ticket};
use plimsoll_scheduler::Config;

use crate::fake::Fake;
use crate::fake::engine::FakeRank;

/// Only a hang ever waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

pub struct Call {
    pub ticket: Box<dyn Ticket>,
    pub events: Receiver<Event>,
}

pub struct Forward(pub Sender<Event>);

impl Sink for Forward {
    fn send(&mut self, event: Event) {
        self.0.send(event).ok();
    }
}

pub fn call(engine: &Handle, request: &Request) -> Call {
    let (sender, events) = channel();
    Call { ticket: engine.submit(request.clone(), Box::new(Forward(sender))).unwrap(), events }
}

/// The events that are left, until the engine drops the sink.
pub fn rest(events: &Receiver<Event>) -> Vec<Event> {
    let next = || events.recv_timeout(PATIENCE).inspect_err(|&error| assert_ne!(error, RecvTimeoutError::Timeout)).ok();
    std::iter::from_fn(next).collect()
}

pub fn ranks(config: &Config, count: usize, mut adjust: impl FnMut(usize, &mut Fake)) -> Vec<FakeRank> {
    let rank = |(index, collective)| {
        let mut fake = Fake::new(config);
        adjust(index, &mut fake);
        FakeRank { backend: Box::new(fake), collective }
    };
    plimsoll_collective::threads(count, 10 * PATIENCE).into_iter().enumerate().map(rank).collect()
}
