//! The server's side: the lanes' threads, and who is to blame when the helper ends.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{io, ptr, thread};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::exit::ExitCause;
use crate::process::{Process, Spec, TICK};
use crate::queue::{Queue, Record};
use crate::{Allowance, Breach, Flow, Footprint, Stage};

/// A call that has filled the arena this often, the later times with no other such beside it, is at fault.
const SUSPICIONS_MAX: u32 = 3;
/// A lane that one turn has held this much longer than a call may take counts as stuck.
const HEALTH_MARGIN: Duration = Duration::from_secs(60);

type LaneTask = Box<dyn FnMut(&Fence) -> Flow + Send>;

/// A helper, and the threads that call it. Dropping it ends them, after their present turns.
pub struct Fence {
    shared: Arc<Shared>,
    /// False for the one that each lane lends to its tasks.
    is_owner: bool,
}

struct Shared {
    spec: Spec,
    queue: Mutex<Queue<LaneTask>>,
    changed: Condvar,
    is_closed: AtomicBool,
    process: Mutex<Option<Arc<Process>>>,
    /// Zero while there is no helper.
    process_id: AtomicU32,
    start_failure: Mutex<Option<String>>,
    endings: AtomicU64,
    ended_bytes: AtomicU64,
}

thread_local!(static LANE: Cell<(*const Shared, usize)> = const { Cell::new((ptr::null(), 0)) });

impl Fence {
    /// The helper is this program, run as `name`, and it must then call [`crate::helper::serve`]. It
    /// starts in the background, and gets `setup` each time that it does.
    pub fn new(name: &'static str, allowance: Allowance, setup: Vec<u8>) -> io::Result<Self> {
        assert!(crate::helper::has_been_asked(), "a program that starts helpers must first ask whether it is one");
        let shared = Arc::new(Shared {
            spec: Spec { name, allowance, setup },
            queue: Mutex::new(Queue::new(allowance.lanes)),
            changed: Condvar::new(),
            is_closed: AtomicBool::new(false),
            process: Mutex::new(None),
            process_id: AtomicU32::new(0),
            start_failure: Mutex::new(None),
            endings: AtomicU64::new(0),
            ended_bytes: AtomicU64::new(0),
        });
        let fence = Self { shared, is_owner: true };
        for lane in 0..allowance.lanes {
            let fence = Self { shared: fence.shared.clone(), is_owner: false };
            thread::Builder::new().name(format!("lane-{lane}")).spawn(move || fence.serve(lane))?;
        }
        fence.start_helper();
        Ok(fence)
    }

    /// Runs `task` on a lane, again and again until it is done. Its first turn should take about `expected`.
    pub fn spawn(&self, stage: Stage, expected: Duration, task: impl FnMut(&Self) -> Flow + Send + 'static) {
        self.queue().push(Record::new(stage, expected, Instant::now()), Box::new(task));
        self.shared.changed.notify_one();
    }

    /// The helper's reply to a message. Outside a task, it waits for a lane, and is never interrupted.
    pub fn call(&self, message: &[u8]) -> Result<Vec<u8>, Breach> {
        self.call_in_parts([message, &[]])
    }

    /// The same for a message in two parts, which a task need not copy into one.
    pub fn call_in_parts(&self, message: [&[u8]; 2]) -> Result<Vec<u8>, Breach> {
        if let Some(lane) = self.own_lane() {
            return self.call_on(lane, message);
        }
        let ((sender, reply), message) = (mpsc::channel(), message.concat());
        self.spawn(Stage::New, Duration::ZERO, move |fence| match fence.call(&message) {
            Err(Breach::Interrupted) => Flow::Again(Duration::ZERO),
            outcome => sender.send(outcome).map_or(Flow::Done, |()| Flow::Done),
        });
        reply.recv().unwrap_or(Err(Breach::Crash))
    }

    /// Whether a call of this task's turn has been [`Breach::Interrupted`].
    pub fn is_interrupted(&self) -> bool {
        self.own_lane().is_some_and(|lane| self.with_record(lane, |record| record.is_interrupted))
    }

    /// This turn has tried something that the task can do without, so an interruption of it does not count towards
    /// refusing or blaming the task.
    pub fn excuse(&self) {
        if let Some(lane) = self.own_lane() {
            self.with_record(lane, |record| record.is_interrupted = false);
        }
    }

    /// An error while the helper cannot be started, or a task does not end.
    pub fn health(&self) -> Result<(), String> {
        if let Some(failure) = self.shared.start_failure.lock().clone() {
            // A server that is out of rotation gets no request that would try again.
            if self.queue().is_empty() {
                self.start_helper();
            }
            return Err(failure);
        }
        let limit = self.shared.spec.allowance.call_time + HEALTH_MARGIN;
        let is_stuck = self.queue().lanes.iter().flatten().any(|record| record.since.elapsed() > limit);
        if is_stuck { Err(format!("a task of {} has run for over {limit:?}", self.shared.spec.name)) } else { Ok(()) }
    }

    pub fn footprint(&self) -> Footprint {
        let process_id = Some(self.shared.process_id.load(Relaxed)).filter(|&id| id != 0);
        Footprint { process_id, ended_bytes: self.shared.ended_bytes.load(Relaxed) }
    }

    /// How many helpers have ended or been killed.
    pub fn endings(&self) -> u64 {
        self.shared.endings.load(Relaxed)
    }

    fn start_helper(&self) {
        self.spawn(Stage::New, Duration::ZERO, |fence| fence.process().map_or(Flow::Done, |_| Flow::Done));
    }

    fn serve(&self, lane: usize) {
        LANE.set((Arc::as_ptr(&self.shared), lane));
        while let Some(mut task) = self.next_task(lane) {
            let flow = catch_unwind(AssertUnwindSafe(|| task(self))).unwrap_or(Flow::Done);
            let finished = self.queue().finish(lane, task, flow, Instant::now());
            // Outside the lock, since what it holds may spawn another.
            drop(finished);
        }
    }

    fn next_task(&self, lane: usize) -> Option<LaneTask> {
        let mut queue = self.queue();
        while !self.shared.is_closed.load(Relaxed) {
            if let Some(task) = queue.start(lane, Instant::now()) {
                if !queue.is_empty() {
                    self.shared.changed.notify_one();
                }
                return Some(task);
            }
            // Time alone can let a task start, since it changes the pace of those that run.
            let patience = if queue.is_empty() { Duration::MAX } else { TICK };
            self.shared.changed.wait_for(&mut queue, patience);
        }
        None
    }

    fn call_on(&self, lane: usize, message: [&[u8]; 2]) -> Result<Vec<u8>, Breach> {
        if self.with_record(lane, |record| record.is_refused) {
            return Err(Breach::Busy);
        }
        let Allowance { call_bytes, call_time, .. } = self.shared.spec.allowance;
        let (mut is_late, process) = (false, self.off_the_clock(lane, || self.process())?);
        let reply = process.call(lane, message, |waited| {
            is_late = waited >= call_time;
            !is_late && !self.queue().is_blocked(Instant::now())
        });
        if let Ok(reply) = reply {
            return Ok(reply);
        }
        let blame = self.off_the_clock(lane, || self.end(&process)).filter(|&(_, blamed)| blamed == lane);
        Err(self.with_record(lane, |record| match blame {
            _ if is_late => Breach::Time(call_time),
            Some((ExitCause::OverQuota, _)) => Breach::Memory(call_bytes),
            Some((ExitCause::Crashed, _)) => Breach::Crash,
            Some((ExitCause::Crowded, _)) if record.suspicions + 1 >= SUSPICIONS_MAX => Breach::Memory(call_bytes),
            Some((ExitCause::Crowded, _)) | None => {
                if blame.is_some() {
                    record.suspect();
                }
                record.is_interrupted = true;
                Breach::Interrupted
            }
        }))
    }

    /// Waiting for the helper to start or end does not make a task slow.
    fn off_the_clock<T>(&self, lane: usize, wait: impl FnOnce() -> T) -> T {
        let (began, outcome) = (Instant::now(), wait());
        self.with_record(lane, |record| record.since += began.elapsed());
        outcome
    }

    /// The helper, started if there is none.
    fn process(&self) -> Result<Arc<Process>, Breach> {
        let (mut current, spec) = (self.shared.process.lock(), &self.shared.spec);
        if let Some(process) = current.as_ref().filter(|process| !process.has_ended()) {
            return Ok(process.clone());
        }
        let started = Process::start(spec, current.take()).map_err(|error| {
            format!("cannot start the helper process {} ({error}); raise the limits on processes and files", spec.name)
        });
        *self.shared.start_failure.lock() = started.as_ref().err().cloned();
        let process = started.inspect_err(|failure| tracing::error!("{failure}")).map_err(Breach::Unavailable)?;
        self.shared.process_id.store(process.id(), Relaxed);
        Ok(current.insert(Arc::new(process)).clone())
    }

    fn end(&self, process: &Process) -> Option<(ExitCause, usize)> {
        let mut is_held = false;
        let blame = process.end(&self.shared.ended_bytes, || {
            self.shared.process_id.store(0, Relaxed);
            self.shared.endings.fetch_add(1, Relaxed);
            is_held = self.queue().hold(Instant::now());
        });
        if is_held {
            let began = Instant::now();
            self.process().ok();
            self.queue().restarted(Instant::now(), began.elapsed());
        }
        blame
    }

    fn own_lane(&self) -> Option<usize> {
        let (fence, lane) = LANE.get();
        ptr::eq(fence, Arc::as_ptr(&self.shared)).then_some(lane)
    }

    fn with_record<T>(&self, lane: usize, work: impl FnOnce(&mut Record) -> T) -> T {
        work(self.queue().lanes[lane].as_mut().expect("the lane has a task"))
    }

    fn queue(&self) -> MutexGuard<'_, Queue<LaneTask>> {
        self.shared.queue.lock()
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        if self.is_owner {
            let _queue = self.queue();
            self.shared.is_closed.store(true, Relaxed);
            self.shared.changed.notify_all();
        }
    }
}
