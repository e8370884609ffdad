//! Sends a load's requests, each from a thread of its own.

use std::sync::mpsc;
use std::time::Instant;
use std::{io, thread};

use crate::client::Client;
use crate::error::Error;
use crate::load::Load;
use crate::reply::TimedReply;
use crate::summary::Summary;

impl Load {
    pub fn run(self, client: &Client) -> Result<Summary, Error> {
        for warmup in 0..self.warmups {
            let reply = client.stream(self.route.path(), &self.body(self.requests + warmup), None);
            reply.map_err(|why| Error::Failed(format!("the request to warm up failed: {why}")))?;
        }
        let counted = client.draft_counters();
        let start = Instant::now();
        let outcomes = self.send_all(client, start).map_err(|error| {
            Error::Failed(format!("cannot start another client ({error}); lower --max-concurrency"))
        })?;
        let duration = start.elapsed();
        let speculation = counted.and_then(|before| client.draft_counters()?.since(before));
        Ok(Summary { speculation, ..Summary::new(self, outcomes, duration) })
    }

    fn send_all(&self, client: &Client, start: Instant) -> io::Result<Vec<Result<TimedReply, String>>> {
        let (sender, receiver) = mpsc::channel();
        let mut outcomes = Vec::new();
        thread::scope(|scope| -> io::Result<()> {
            for (index, arrival) in self.arrivals().enumerate() {
                if index >= self.clients {
                    outcomes.extend(receiver.recv());
                }
                let due = arrival.map(|arrival| start + arrival);
                if let Some(due) = due {
                    thread::sleep(due.saturating_duration_since(Instant::now()));
                }
                let sender = &sender;
                let send = move || sender.send(client.stream(self.route.path(), &self.body(index), due));
                thread::Builder::new().spawn_scoped(scope, send)?;
            }
            Ok(())
        })?;
        outcomes.extend(receiver.try_iter());
        Ok(outcomes)
    }
}
