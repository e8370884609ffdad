//! What start-up asks of a back end.

use std::thread;

use plimsoll_backend::Residents;
use plimsoll_planner::Fitted;

use crate::cluster::Cluster;
use crate::failure::Failure;
use crate::loading::Loading;
use crate::target::Target;

/// A back end whose devices have been started and measured. Where it takes one target, any of the server's will do.
pub trait Driver {
    /// Where the model would run, as in "the CPU" or "2 x H100", and what the plan's total is held to there.
    fn describe(&self, target: &Target) -> (String, Bound);

    fn fit(&self, targets: &[Target]) -> Fitted;

    /// Refuses a plan that fits its budget, but not what this host has free.
    fn check_host(&self, target: &Target, fitted: &Fitted) -> Result<(), Failure>;

    /// Refuses a process that has outgrown its lines once the tokenizer is loaded, where a limit covers those.
    fn check_heap(&self, _: &Target, _: &Fitted) -> Result<(), Failure> {
        Ok(())
    }

    /// This process's ranks, in order. They have taken no memory yet.
    fn residents(&self, target: &Target, loading: Loading, cluster: &Cluster) -> Vec<Box<dyn Residents>>;

    /// Reads what the fullest device holds, where that is not the process's own memory.
    fn gauge(&self) -> Gauge {
        Box::new(|| None)
    }
}

pub type Gauge = Box<dyn Fn() -> Option<u64> + Send + Sync>;

/// What a ledger's total is the total of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bound {
    /// Its ranks and the host's lines, under a limit or else in what is free.
    Process {
        local_ranks: usize,
        is_limited: bool,
    },
    Card,
}

/// All that a report of a plan needs.
pub struct Overview<'a> {
    pub heading: String,
    pub bound: Bound,
    pub fitted: &'a Fitted,
    /// Of the models, if there are several.
    pub names: Vec<&'a str>,
}

impl<'a> Overview<'a> {
    pub fn new(targets: &'a [Target], (place, bound): (String, Bound), fitted: &'a Fitted) -> Self {
        let (what, names) = match targets {
            [only] => (only.name.escape_debug().to_string(), Vec::new()),
            _ => (format!("{} models", targets.len()), targets.iter().map(|it| it.served_name.as_str()).collect()),
        };
        Self { heading: format!("{what} on {place}"), bound, fitted, names }
    }
}

/// Gives each item a thread. Of several failures it keeps one that is not the mere echo of another.
pub(crate) fn side_by_side<T: Send, U: Send>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> Result<U, Failure> + Sync,
) -> Result<Vec<U>, Failure> {
    let mut results: Vec<_> = thread::scope(|scope| {
        let start = |item| thread::Builder::new().spawn_scoped(scope, || work(item));
        let threads: Vec<_> = items.into_iter().map(start).collect();
        let finish = |thread: std::io::Result<thread::ScopedJoinHandle<Result<U, Failure>>>| {
            let thread = thread.map_err(|error| Failure::Failed(format!("cannot start a rank's thread: {error}")))?;
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        threads.into_iter().map(finish).collect()
    });
    let echo = plimsoll_cuda_driver::Error::Abandoned.to_string();
    results.sort_by_key(|result| result.as_ref().is_err_and(|failure| failure.message() == echo));
    results.into_iter().collect()
}
