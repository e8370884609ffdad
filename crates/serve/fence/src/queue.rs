//! Which task gets a lane next. It has no threads and reads no clock.
//!
//! A task is quick, slow or stuck, by how long it was expected to take or has taken. Only one slow task and one stuck
//! task are given a lane at a time. A task that turns out to be stuck keeps its lane until all lanes are like that and
//! another task is waiting; then the helper is restarted, and the stuck ones take turns.
//!
//! Any new task may end the helper. So after a restart, the outputs that are under way have it to themselves for a while.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

const SLOW: Duration = Duration::from_millis(20);
const STUCK: Duration = Duration::from_millis(250);
/// New tasks that may wait because they were stuck. Each keeps a request open, and those are limited.
const STUCK_WAITING_MAX: usize = 24;
/// After this many interruptions, no new task may start beside a task, since that could end the helper again.
const SHIELDED_AFTER: u32 = 2;
const INTERRUPTIONS_MAX: u32 = 16;
/// An output that has had a turn this recently counts as under way.
const STREAM_PAUSE: Duration = Duration::from_secs(1);

/// How a task's turn ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Done,
    /// It needs another turn, of about this long.
    Again(Duration),
}

/// How far a task's request has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Nothing is known of its cost, and it may still be turned away as busy.
    New,
    /// Its output is under way.
    Running,
}

/// What is known of a task.
#[derive(Clone, Copy, Debug)]
pub struct Record {
    pub stage: Stage,
    pub expected: Duration,
    /// When it joined the queue, or got its lane.
    pub since: Instant,
    /// Turns in a row that the helper's end has cut short.
    pub interruptions: u32,
    /// Those in which it had taken the most of a full arena.
    pub suspicions: u32,
    pub is_interrupted: bool,
    /// Its next call is to fail as busy.
    pub is_refused: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Pace {
    Quick,
    Slow,
    Stuck,
}

/// Whether new tasks are held back.
#[derive(Clone, Copy)]
enum Hold {
    None,
    WhileRestarting,
    Until(Instant),
}

pub struct Queue<T> {
    waiting: VecDeque<(Record, T)>,
    pub lanes: Vec<Option<Record>>,
    took_newest: bool,
    hold: Hold,
    last_stream_turn: Option<Instant>,
}

impl Record {
    pub fn new(stage: Stage, expected: Duration, since: Instant) -> Self {
        Self { stage, expected, since, interruptions: 0, suspicions: 0, is_interrupted: false, is_refused: false }
    }

    /// It is to wait for the lane that stuck tasks share, so that two such never fill the arena together.
    pub fn suspect(&mut self) {
        self.suspicions += 1;
        self.expected = self.expected.max(STUCK);
    }

    fn running_pace(&self, now: Instant) -> Pace {
        Pace::of(self.expected.max(now - self.since))
    }

    fn is_shielded(&self, pace: Pace) -> bool {
        self.interruptions >= SHIELDED_AFTER && (self.stage == Stage::Running || pace != Pace::Stuck)
    }
}

impl Pace {
    fn of(time: Duration) -> Self {
        match time {
            _ if time < SLOW => Self::Quick,
            _ if time < STUCK => Self::Slow,
            _ => Self::Stuck,
        }
    }
}

impl<T> Queue<T> {
    pub fn new(lanes: usize) -> Self {
        let (waiting, lanes) = (VecDeque::new(), vec![None; lanes]);
        Self { waiting, lanes, took_newest: false, hold: Hold::None, last_stream_turn: None }
    }

    pub fn push(&mut self, record: Record, task: T) {
        self.waiting.push_back((record, task));
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// Gives a free lane its next task. That is the oldest, unless a backlog has formed: then the newest and the oldest
    /// alternate, so that a newcomer need not wait until every task of a costly burst has been tried.
    pub fn start(&mut self, lane: usize, now: Instant) -> Option<T> {
        let is_last_chance = self.lanes.iter().flatten().filter(|it| it.running_pace(now) != Pace::Quick).count() + 1
            == self.lanes.len();
        let quick_only = is_last_chance && self.startable(now).any(|index| self.pace_at(index) == Pace::Quick);
        let mut candidates = self.startable(now).filter(|&index| !quick_only || self.pace_at(index) == Pace::Quick);
        let oldest = candidates.next()?;
        let takes_newest = !self.took_newest && now - self.waiting[oldest].0.since >= STUCK;
        let index = if takes_newest {
            candidates.filter(|&index| self.waiting[index].0.interruptions == 0).last().unwrap_or(oldest)
        } else {
            drop(candidates);
            oldest
        };
        self.took_newest = takes_newest;
        let (record, task) = self.waiting.remove(index)?;
        self.lanes[lane] = Some(Record { since: now, ..record });
        Some(task)
    }

    /// Frees a lane. Gives the task back if it is done.
    pub fn finish(&mut self, lane: usize, task: T, flow: Flow, now: Instant) -> Option<T> {
        let last = self.lanes[lane].take().expect("the lane has a task");
        if last.stage == Stage::Running {
            self.last_stream_turn = Some(now);
        }
        let Flow::Again(expected) = flow else { return Some(task) };
        let mut record = Record::new(last.stage, expected, now);
        if last.is_interrupted {
            (record.interruptions, record.suspicions) = (last.interruptions + 1, last.suspicions);
            record.expected = last.expected.max(now - last.since);
            let is_stuck = |it: &Record| it.interruptions > 0 && Pace::of(it.expected) == Pace::Stuck;
            let stuck_waiting = self.waiting.iter().filter(|(it, _)| is_stuck(it)).count();
            let has_no_place = record.stage == Stage::New && is_stuck(&record) && stuck_waiting >= STUCK_WAITING_MAX;
            if has_no_place {
                self.refuse_backlog();
            }
            if has_no_place || record.interruptions >= INTERRUPTIONS_MAX {
                record = Record { is_refused: true, ..Record::new(last.stage, Duration::ZERO, now) };
            }
        }
        self.push(record, task);
        None
    }

    /// The helper has ended. If outputs are under way, new tasks are held back, and [`Self::restarted`] must follow.
    pub fn hold(&mut self, now: Instant) -> bool {
        let mut records = self.lanes.iter().flatten().chain(self.waiting.iter().map(|(record, _)| record));
        let has_streams = records.any(|it| it.stage == Stage::Running)
            || self.last_stream_turn.is_some_and(|turn| now - turn < STREAM_PAUSE);
        if has_streams {
            self.hold = Hold::WhileRestarting;
        }
        has_streams
    }

    /// The outputs get twice the time that the restart `took` from them.
    pub fn restarted(&mut self, now: Instant, took: Duration) {
        self.hold = Hold::Until(now + STUCK.max(2 * took));
    }

    /// Whether stuck tasks hold every lane while another could start.
    pub fn is_blocked(&self, now: Instant) -> bool {
        self.lanes.iter().all(|lane| lane.is_some_and(|it| now - it.since >= STUCK))
            && self.startable(now).next().is_some()
    }

    /// Trying each task of a flood of stuck ones takes a quarter of a second, while their requests keep others from being
    /// read. So only the newest are still tried.
    fn refuse_backlog(&mut self) {
        let untried = self.waiting.iter_mut().filter(|(it, _)| it.stage == Stage::New && it.interruptions == 0);
        for (record, _) in untried.rev().skip(STUCK_WAITING_MAX) {
            record.is_refused = true;
        }
    }

    fn pace_at(&self, index: usize) -> Pace {
        Pace::of(self.waiting[index].0.expected)
    }

    fn startable(&self, now: Instant) -> impl Iterator<Item = usize> {
        let running = self.lanes.iter().flatten();
        let is_held = match self.hold {
            Hold::None => false,
            Hold::WhileRestarting => true,
            Hold::Until(end) => now < end,
        };
        let is_closed = is_held || running.clone().any(|it| it.is_shielded(it.running_pace(now)));
        // A new task that has started first could end the helper too, so a shielded one waits for those, and goes next.
        let is_next = |it: &Record| it.stage == Stage::New && it.is_shielded(Pace::of(it.expected));
        let has_next = self.waiting.iter().any(|(it, _)| is_next(it));
        let is_trying = running.clone().any(|it| it.stage == Stage::New && it.running_pace(now) != Pace::Stuck);
        (0..self.waiting.len()).filter(move |&index| {
            let (record, pace) = (&self.waiting[index].0, self.pace_at(index));
            let has_lane = pace == Pace::Quick || running.clone().all(|it| it.running_pace(now) != pace);
            let must_wait = is_closed || if is_next(record) { is_trying } else { has_next };
            has_lane && (record.stage == Stage::Running || record.is_refused || !must_wait)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Hanging tasks come first, and then a quick one. Gives how long that waited, and how many were refused.
    fn behind_hangs(lanes: usize, hangs: usize, newcomer_at: Duration) -> (Duration, usize) {
        const TICK: Duration = Duration::from_millis(25);
        let (start, mut queue, mut refused) = (Instant::now(), Queue::new(lanes), 0);
        for _ in 0..hangs {
            queue.push(Record::new(Stage::New, Duration::ZERO, start), "hang");
        }
        for now in (0..10_000).map(|tick| start + tick * TICK) {
            if now == start + newcomer_at {
                queue.push(Record::new(Stage::New, Duration::ZERO, now), "quick");
            }
            if queue.is_blocked(now) {
                for lane in 0..lanes {
                    queue.lanes[lane].as_mut().unwrap().is_interrupted = true;
                    queue.finish(lane, "hang", Flow::Again(Duration::ZERO), now);
                }
            }
            for lane in 0..lanes {
                if queue.lanes[lane].is_some() {
                    continue;
                }
                match queue.start(lane, now) {
                    Some("quick") => return (now - start - newcomer_at, refused),
                    Some(task) if queue.lanes[lane].unwrap().is_refused => {
                        refused += usize::from(queue.finish(lane, task, Flow::Done, now).is_some());
                    }
                    _ => {}
                }
            }
        }
        panic!("the quick task never ran");
    }

    #[test]
    fn a_quick_task_waits_little_however_many_hang_before_it() {
        for (lanes, hangs) in [(2, 1), (2, 2), (2, 100), (3, 3), (3, 100)] {
            for at in [0, 100, 1000, 60_000].map(Duration::from_millis) {
                let (waited, _) = behind_hangs(lanes, hangs, at);
                assert!(waited <= 3 * STUCK, "{waited:?} behind {hangs} on {lanes} lanes, at {at:?}");
            }
        }
    }

    #[test]
    fn only_so_many_stuck_tasks_wait() {
        assert_eq!(behind_hangs(3, STUCK_WAITING_MAX, Duration::from_secs(60)).1, 0);
        assert!(behind_hangs(3, 100, Duration::from_secs(60)).1 >= 100 - STUCK_WAITING_MAX - 3);
        assert!(behind_hangs(3, 500, Duration::from_secs(10)).1 >= 500 - STUCK_WAITING_MAX - 3);
    }

    #[test]
    fn slow_tasks_share_one_lane_and_an_interrupted_stream_is_shielded() {
        let (now, mut queue) = (Instant::now(), Queue::new(3));
        for (task, expected) in [("slow", SLOW), ("slow too", SLOW), ("quick", Duration::ZERO)] {
            queue.push(Record::new(Stage::New, expected, now), task);
        }
        assert_eq!([0, 1, 2].map(|lane| queue.start(lane, now)), [Some("slow"), Some("quick"), None]);

        let mut queue = Queue::new(3);
        queue.push(Record { interruptions: SHIELDED_AFTER, ..Record::new(Stage::Running, STUCK, now) }, "replay");
        queue.push(Record::new(Stage::New, Duration::ZERO, now), "stranger");
        queue.push(Record::new(Stage::Running, Duration::ZERO, now), "mask");
        assert_eq!([0, 1, 2].map(|lane| queue.start(lane, now)), [Some("replay"), Some("mask"), None]);
    }

    #[test]
    fn streams_have_a_restarted_helper_to_themselves_for_a_while() {
        let (now, mut queue) = (Instant::now(), Queue::new(3));
        queue.push(Record::new(Stage::New, Duration::ZERO, now), "stranger");
        assert!(!queue.hold(now), "nothing is under way");
        queue.push(Record::new(Stage::Running, Duration::ZERO, now), "mask");
        assert!(queue.hold(now));
        let restarted = now + 4 * STUCK;
        assert_eq!([0, 1].map(|lane| queue.start(lane, restarted)), [Some("mask"), None]);
        queue.finish(0, "mask", Flow::Done, restarted);
        queue.restarted(restarted, 4 * STUCK);
        assert_eq!([7, 8].map(|times| queue.start(0, restarted + times * STUCK)), [None, Some("stranger")]);
        assert!(!queue.hold(restarted + 8 * STUCK), "the stream has ended");
    }

    #[test]
    fn a_new_task_that_others_keep_interrupting_gets_to_run_alone() {
        let (now, mut queue) = (Instant::now(), Queue::new(3));
        let new = Record::new(Stage::New, Duration::ZERO, now);
        queue.push(new, "first");
        assert_eq!(queue.start(0, now), Some("first"));
        queue.push(new, "second");
        queue.push(Record { interruptions: SHIELDED_AFTER, ..new }, "victim");
        assert_eq!(queue.start(1, now), None);
        queue.finish(0, "first", Flow::Done, now);
        assert_eq!([0, 1].map(|lane| queue.start(lane, now)), [Some("victim"), None]);
        queue.finish(0, "victim", Flow::Done, now);
        assert_eq!(queue.start(0, now), Some("second"));
    }
}
