//! `GET /metrics`: vLLM's series under vLLM's names, and the ledger.

mod adapters;
mod exposition;
mod page;
mod requests;

use std::sync::Arc;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use tokio::sync::Mutex;

pub use self::exposition::Exposition;
pub use self::page::page;
use self::requests::Histograms;
use crate::generation::End;

pub struct Metrics {
    pub requests: Arc<Histograms>,
    finished: Family<[(&'static str, &'static str); 1], Counter>,
    answered: Family<[(&'static str, u16); 1], Counter>,
    /// The budget has room for one page at a time.
    scrape: Mutex<()>,
}

impl Metrics {
    pub fn new() -> Self {
        let (finished, answered) = (Family::default(), Family::default());
        // A series that appears with its first event hides that event from a rate.
        ["stop", "length"].into_iter().for_each(|reason| drop(finished.get_or_create(&[("finished_reason", reason)])));
        Self { requests: Arc::new(Histograms::new()), finished, answered, scrape: Mutex::new(()) }
    }

    pub fn finished(&self, end: End) {
        self.finished.get_or_create(&[("finished_reason", if end == End::Length { "length" } else { "stop" })]).inc();
    }

    pub fn pooled(&self) {
        self.finished.get_or_create(&[("finished_reason", "stop")]).inc();
    }

    pub fn answered(&self, status: u16) {
        self.answered.get_or_create(&[("status", status)]).inc();
    }
}
