//! What start-up asks of a back end.

use std::thread;

use plimsoll_backend::Backend;
use plimsoll_planner::Fitted;

use crate::checkpoint::Checkpoint;
use crate::cluster::Cluster;
use crate::failure::Failure;
use crate::target::Target;

/// A back end whose devices have been started and measured.
pub trait Driver {
    /// Where the model would run, as in "the CPU" or "2 x H100", and what the plan's total is held to there.
    fn describe(&self, target: &Target) -> (String, Bound);

    fn fit(&self, target: &Target) -> Fitted;

    /// Refuses a plan that fits its budget, but not what this host has free.
    fn check_host(&self, target: &Target, fitted: &Fitted) -> Result<(), Failure>;

    /// Refuses a process that has outgrown its lines once the tokenizer is loaded, where a limit covers those.
    fn check_heap(&self, _: &Target, _: &Fitted) -> Result<(), Failure> {
        Ok(())
    }

    /// This process's ranks, in order and ready for their first step.
    fn load(&self, job: Loading, cluster: &mut Cluster) -> Result<Vec<Box<dyn Backend>>, Failure>;

    /// Reads what the fullest device holds, where that is not the process's own memory.
    fn gauge(&self) -> Gauge {
        Box::new(|| None)
    }
}

pub type Gauge = Box<dyn Fn() -> Option<u64> + Send + Sync>;

#[derive(Clone, Copy)]
pub struct Loading<'a> {
    pub target: &'a Target,
    pub fitted: &'a Fitted,
    pub checkpoint: &'a Checkpoint,
}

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
}

impl<'a> Overview<'a> {
    pub fn new(target: &Target, driver: &dyn Driver, fitted: &'a Fitted) -> Self {
        let (place, bound) = driver.describe(target);
        Self { heading: format!("{} on {place}", target.name.escape_debug()), bound, fitted }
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
