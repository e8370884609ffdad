//! A rank's threads. They spin between the operators of a step, and sleep between requests.
//!
//! A job ends when its tasks are done, not when every thread has looked in, so a thread that the system has put aside
//! holds nobody up. Each thread starts on its own stretch of the tasks, which keeps its reads in sequence, and then
//! helps with the others'.

#![allow(unsafe_code)]

use std::cell::{Cell, UnsafeCell};
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{hint, io};

use crate::cores;
use crate::grid::Grid;

/// Of each compute thread.
pub const STACK_BYTES: usize = 512 << 10;

/// A waiting thread spins for the first time, then offers its core to others, and sleeps after the second.
const SPIN_FOR: Duration = Duration::from_micros(30);
const SLEEP_AFTER: Duration = Duration::from_millis(2);

const STOP: u64 = u64::MAX;

pub(crate) struct ThreadPool {
    shared: Arc<PoolState>,
    workers: Vec<JoinHandle<()>>,
    /// One job runs at a time, so the pool is not `Sync`.
    owner: PhantomData<Cell<()>>,
}

/// The tasks that one thread claims from a job.
pub(crate) struct Tasks<'a> {
    pub thread: usize,
    seats: &'a [CachePadded<ThreadSlot>],
    count: usize,
    /// Stretches that this thread has seen the end of.
    finished: usize,
}

type PoolJob<'a> = dyn Fn(Tasks) + Sync + 'a;

struct PoolState {
    /// Odd while a job is open.
    epoch: CachePadded<AtomicU64>,
    /// Workers that may be looking at the job.
    inside: CachePadded<AtomicUsize>,
    job: UnsafeCell<Option<(&'static PoolJob<'static>, usize)>>,
    panicked: AtomicBool,
    seats: Box<[CachePadded<ThreadSlot>]>,
}

// SAFETY: `job` is written only while the epoch is even and no worker is inside, and read only by those inside.
unsafe impl Sync for PoolState {}

#[derive(Default)]
struct ThreadSlot {
    /// Tasks claimed from this thread's stretch.
    claimed: AtomicUsize,
    asleep: AtomicBool,
}

/// On cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
struct CachePadded<T>(T);

impl ThreadPool {
    /// The caller of [`ThreadPool::run`] is one of the `threads`.
    pub fn new(threads: usize, cores: &[usize]) -> io::Result<Self> {
        let shared = Arc::new(PoolState {
            epoch: CachePadded::default(),
            inside: CachePadded::default(),
            job: UnsafeCell::new(None),
            panicked: AtomicBool::new(false),
            seats: (0..threads).map(|_| CachePadded::default()).collect(),
        });
        let mut pool = Self { shared, workers: Vec::new(), owner: PhantomData };
        for index in 1..threads {
            let (shared, cores) = (pool.shared.clone(), cores.to_vec());
            let builder = thread::Builder::new().name(format!("compute-{index}")).stack_size(STACK_BYTES);
            pool.workers.push(builder.spawn(move || {
                cores::confine_thread(&cores);
                shared.work(index);
            })?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.shared.seats.len()
    }

    /// Calls `job` at most once on each thread; the calls share out the tasks below `count`, each task once.
    pub fn run(&self, count: usize, job: &PoolJob) {
        let shared = &*self.shared;
        shared.seats.iter().for_each(|seat| seat.0.claimed.store(0, Relaxed));
        if count <= 1 || self.workers.is_empty() {
            return job(Tasks { thread: 0, seats: &shared.seats[..1], count, finished: 0 });
        }
        // SAFETY: no worker is inside, and this function outlasts every use of the job, even through a panic.
        unsafe { *shared.job.get() = Some((std::mem::transmute::<&PoolJob, &'static PoolJob>(job), count)) };
        shared.epoch.0.fetch_add(1, SeqCst);
        for (worker, seat) in self.workers.iter().zip(&shared.seats[1..]) {
            if seat.0.asleep.load(SeqCst) {
                worker.thread().unpark();
            }
        }
        let mine = catch_unwind(AssertUnwindSafe(|| job(shared.tasks(0, count))));
        shared.epoch.0.fetch_add(1, SeqCst);
        wait(|| shared.inside.0.load(SeqCst) == 0, thread::yield_now);
        mine.unwrap_or_else(|panic| resume_unwind(panic));
        assert!(!shared.panicked.swap(false, Relaxed), "a compute thread panicked");
    }

    /// The same, and each thread gets its own `bytes` of `scratch`.
    pub fn run_with(&self, count: usize, scratch: &mut [u8], bytes: usize, job: impl Fn(Tasks, &mut [u8]) + Sync) {
        let scratch = Grid::new(scratch, bytes);
        self.run(count, &|tasks| {
            // SAFETY: the row is this thread's alone, and the job is called once for it.
            let mine = unsafe { scratch.row_mut(tasks.thread) };
            job(tasks, mine);
        });
    }
}

impl plimsoll_sampler::Workers for ThreadPool {
    fn for_each(&self, count: usize, job: &(dyn Fn(usize, usize) + Sync)) {
        self.run(count, &|tasks| {
            let thread = tasks.thread;
            tasks.for_each(|index| job(index, thread));
        });
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.shared.epoch.0.store(STOP, SeqCst);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // A job's panic is caught and passed on by `run`, so there is nothing left to report.
            let _ = worker.join();
        }
    }
}

impl Iterator for Tasks<'_> {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        let threads = self.seats.len();
        while self.finished < threads {
            let owner = (self.thread + self.finished) % threads;
            let (start, end) = (self.count * owner / threads, self.count * (owner + 1) / threads);
            let claimed = &self.seats[owner].0.claimed;
            if start + claimed.load(Relaxed) < end {
                let task = start + claimed.fetch_add(1, Relaxed);
                if task < end {
                    return Some(task);
                }
            }
            self.finished += 1;
        }
        None
    }
}

impl PoolState {
    fn tasks(&self, thread: usize, count: usize) -> Tasks<'_> {
        Tasks { thread, seats: &self.seats, count, finished: 0 }
    }

    fn work(&self, thread: usize) {
        let mut epoch = 0;
        loop {
            epoch = self.next_job(thread, epoch);
            if epoch == STOP {
                return;
            }
            self.inside.0.fetch_add(1, SeqCst);
            if self.epoch.0.load(SeqCst) == epoch {
                // SAFETY: the job was still open after this worker counted itself in, so `run` is waiting for it.
                let (job, count) = unsafe { *self.job.get() }.expect("an open epoch has a job");
                if catch_unwind(AssertUnwindSafe(|| job(self.tasks(thread, count)))).is_err() {
                    self.panicked.store(true, Relaxed);
                }
            }
            self.inside.0.fetch_sub(1, Release);
        }
    }

    fn next_job(&self, thread: usize, done: u64) -> u64 {
        let (asleep, seen) = (&self.seats[thread].0.asleep, Cell::new(done));
        let opened = |order| {
            seen.set(self.epoch.0.load(order));
            seen.get() != done && seen.get() % 2 == 1
        };
        let sleep = || {
            asleep.store(true, SeqCst);
            if !opened(SeqCst) {
                thread::park();
            }
            asleep.store(false, Relaxed);
        };
        wait(|| opened(Acquire), sleep);
        seen.get()
    }
}

/// Spins, then yields, then calls `rest` and starts again.
fn wait(ready: impl Fn() -> bool, rest: impl Fn()) {
    let mut since = None;
    loop {
        for _ in 0..16 {
            if ready() {
                return;
            }
            hint::spin_loop();
        }
        match since.get_or_insert_with(Instant::now).elapsed() {
            waited if waited < SPIN_FOR => {}
            waited if waited < SLEEP_AFTER => thread::yield_now(),
            _ => {
                rest();
                since = None;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_also_after_the_workers_have_slept() {
        for threads in [1, 2, 5] {
            let pool = ThreadPool::new(threads, &[]).unwrap();
            for count in 0..200 {
                if count % 50 == 0 {
                    thread::sleep(3 * SLEEP_AFTER);
                }
                let runs: Vec<AtomicUsize> = (0..count).map(|_| AtomicUsize::new(0)).collect();
                pool.run(count, &|tasks| tasks.for_each(|task| _ = runs[task].fetch_add(1, Relaxed)));
                assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1), "{count} tasks on {threads} threads");
            }
        }
    }

    #[test]
    fn idle_workers_sleep() {
        let pool = ThreadPool::new(3, &[]).unwrap();
        pool.run(9, &|tasks| _ = tasks.count());
        let all_asleep = || pool.shared.seats[1..].iter().all(|seat| seat.0.asleep.load(SeqCst));
        assert!((0..5000).any(|_| {
            thread::sleep(SLEEP_AFTER);
            all_asleep()
        }));
    }

    #[test]
    fn a_panic_in_any_task_reaches_the_caller_and_spares_the_pool() {
        let pool = ThreadPool::new(3, &[]).unwrap();
        for bad in [0, 8] {
            let job = |tasks: Tasks| tasks.for_each(|task| assert_ne!(task, bad));
            assert!(catch_unwind(AssertUnwindSafe(|| pool.run(9, &job))).is_err());
        }
        let done = AtomicUsize::new(0);
        pool.run(9, &|tasks| _ = done.fetch_add(tasks.count(), Relaxed));
        assert_eq!(done.into_inner(), 9);
    }
}
