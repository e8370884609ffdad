//! How long the helper may spend on drafts, so that they make few masks late. It reads no clock.

use std::time::{Duration, Instant};

/// The step loop waits for masks for 1 ms, or for a tenth of a step. Drafts get half of that.
pub const LEAST_TIME: Duration = Duration::from_micros(500);
const STEP_SHARE: u32 = 20;
/// A long gap between two tokens may be a preemption, and not a step.
const MOST_TIME: Duration = Duration::from_millis(5);
/// A mask cannot be cut short. So after a late reply, a grammar gets no drafts for this many times as long as it took.
const PAUSE_FACTOR: u32 = 10;
/// After a draft that may have ended the helper. Otherwise each choice in turn could end it again.
const FAULT_PAUSE: Duration = Duration::from_secs(60);

/// For one grammar, whose choices take turns.
pub struct Pacing {
    least_time: Duration,
    paused_until: Option<Instant>,
}

/// When a choice asked for masks, and how long that was after it had last asked.
#[derive(Clone, Copy)]
pub struct Beat {
    at: Instant,
    step: Duration,
}

impl Beat {
    pub fn first(now: Instant) -> Self {
        Self { at: now, step: Duration::ZERO }
    }

    pub fn next(self, now: Instant) -> Self {
        Self { at: now, step: now - self.at }
    }
}

impl Pacing {
    pub fn new(least_time: Duration) -> Self {
        Self { least_time, paused_until: None }
    }

    /// The time for a turn of one of so many choices. It is zero if the turn is to have no draft.
    pub fn allow(&self, beat: Beat, choices: usize, now: Instant) -> Duration {
        if self.paused_until.is_some_and(|end| now < end) {
            return Duration::ZERO;
        }
        let time = self.time_for_all(beat);
        (time / choices.max(1) as u32).min(time.saturating_sub(now - beat.at))
    }

    /// A turn with a draft was answered after this long.
    pub fn answered(&mut self, beat: Beat, took: Duration, now: Instant) {
        if took > 2 * self.time_for_all(beat) {
            self.paused_until = Some(now + PAUSE_FACTOR * took);
        }
    }

    pub fn failed(&mut self, now: Instant) {
        self.paused_until = Some(now + FAULT_PAUSE);
    }

    fn time_for_all(&self, beat: Beat) -> Duration {
        (beat.step / STEP_SHARE).min(MOST_TIME).max(self.least_time)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    #[test]
    fn choices_share_half_of_the_step_loops_wait() {
        let start = Instant::now();
        let micros = |step: u32, choices, waited: u32| {
            let beat = Beat::first(start).next(start + step * MS);
            Pacing::new(LEAST_TIME).allow(beat, choices, start + (step + waited) * MS).as_micros()
        };
        assert_eq!([micros(2, 1, 0), micros(60, 1, 0), micros(9000, 1, 0)], [500, 3000, 5000]);
        assert_eq!([micros(60, 6, 0), micros(60, 1, 2), micros(60, 1, 4)], [500, 1000, 0]);
    }

    #[test]
    fn a_late_or_failed_draft_pauses_the_next_ones() {
        let (start, mut pacing) = (Instant::now(), Pacing::new(LEAST_TIME));
        let drafts_at = |pacing: &Pacing, ms| !pacing.allow(Beat::first(start + ms * MS), 1, start + ms * MS).is_zero();
        pacing.answered(Beat::first(start), MS, start);
        assert!(drafts_at(&pacing, 0));
        pacing.answered(Beat::first(start), 3 * MS, start);
        assert_eq!([29, 30].map(|ms| drafts_at(&pacing, ms)), [false, true]);
        pacing.failed(start);
        assert_eq!([59_999, 60_000].map(|ms| drafts_at(&pacing, ms)), [false, true]);
    }
}
