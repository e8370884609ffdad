//! Which models make room for another, and when.
//!
//! The least recently used go first. A model is never evicted with a request open: once its turn is over it takes no
//! new ones, and goes when it has finished the rest. A turn lasts several times as long as loading the model took, so
//! steady mixed traffic spends most of its time on steps.

use std::time::{Duration, Instant};

const LOADS_IN_A_TURN: u32 = 4;
/// Within its turn an idle model waits briefly, since a client that has just had an answer often asks again.
const LOAD_SHARE_TO_LINGER: u32 = 4;
const LINGER_MAX: Duration = Duration::from_millis(250);

pub(crate) struct Eviction {
    room_bytes: u64,
    model_bytes: Vec<u64>,
    stays: Vec<Option<Stay>>,
    /// The model that is next to be loaded, and those that must go for it.
    plan: Option<(usize, Vec<usize>)>,
}

#[derive(Clone, Copy)]
struct Stay {
    turn_end: Instant,
    linger: Duration,
    last_used: Instant,
    is_busy: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Room {
    /// Once these are unloaded.
    Now(Vec<usize>),
    At(Instant),
    /// Once some requests have ended.
    Later,
}

impl Eviction {
    pub fn new(room_bytes: u64, model_bytes: Vec<u64>) -> Self {
        Self { room_bytes, stays: vec![None; model_bytes.len()], model_bytes, plan: None }
    }

    /// In their order, each model that fits beside those before it.
    pub fn first_set(&self) -> Vec<usize> {
        let mut left = self.room_bytes;
        let fits = |&model: &usize| left.checked_sub(self.model_bytes[model]).map(|rest| left = rest).is_some();
        (0..self.stays.len()).filter(fits).collect()
    }

    pub fn is_resident(&self, model: usize) -> bool {
        self.stays[model].is_some()
    }

    pub fn residents(&self) -> impl Iterator<Item = usize> {
        (0..self.stays.len()).filter(|&model| self.is_resident(model))
    }

    pub fn takes_requests(&self, model: usize, now: Instant) -> bool {
        let is_leaving = self.plan.as_ref().is_some_and(|(_, leaving)| leaving.contains(&model));
        self.stays[model].is_some_and(|stay| !is_leaving || now < stay.turn_end)
    }

    pub fn loaded(&mut self, model: usize, load_time: Duration, now: Instant) {
        let (turn_end, linger) = (now + LOADS_IN_A_TURN * load_time, LINGER_MAX.min(load_time / LOAD_SHARE_TO_LINGER));
        self.stays[model] = Some(Stay { turn_end, linger, last_used: now, is_busy: false });
    }

    pub fn unloaded(&mut self, model: usize) {
        (self.stays[model], self.plan) = (None, None);
    }

    pub fn observe(&mut self, model: usize, is_busy: bool, now: Instant) {
        if let Some(stay) = self.stays[model].as_mut().filter(|stay| stay.is_busy || is_busy) {
            (stay.last_used, stay.is_busy) = (now, is_busy);
        }
    }

    /// No model is waiting to be loaded.
    pub fn forget(&mut self) {
        self.plan = None;
    }

    /// The busy models that are chosen stay chosen, or they could hand the choice to each other for ever.
    pub fn room_for(&mut self, model: usize, now: Instant) -> Room {
        let stays = |models: &[usize]| Vec::from_iter(models.iter().filter_map(|&model| self.stays[model]));
        let fresh = self.victims(model);
        let leaving = match self.plan.take() {
            Some((waiting, leaving)) if waiting == model && stays(&fresh).iter().any(|stay| stay.is_busy) => leaving,
            _ => fresh,
        };
        let stays = stays(&leaving);
        let room = match stays.iter().map(|stay| stay.turn_end.min(stay.last_used + stay.linger)).max() {
            _ if stays.iter().any(|stay| stay.is_busy) => Room::Later,
            Some(time) if time > now => Room::At(time),
            _ => Room::Now(leaving.clone()),
        };
        self.plan = Some((model, leaving));
        room
    }

    /// Keeps each resident that still fits, the most recently used first. So a small model stays if its room is not needed.
    fn victims(&self, model: usize) -> Vec<usize> {
        let mut residents: Vec<usize> = self.residents().collect();
        residents.sort_by_key(|&model| self.stays[model].map(|stay| std::cmp::Reverse((stay.is_busy, stay.last_used))));
        let mut left = self.room_bytes - self.model_bytes[model];
        residents.retain(|&model| left.checked_sub(self.model_bytes[model]).map(|rest| left = rest).is_none());
        residents
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// The residents were loaded in a second each, a second apart.
    fn with_residents(room_bytes: u64, model_bytes: &[u64], residents: &[usize]) -> (Eviction, Instant) {
        let (mut eviction, mut now) = (Eviction::new(room_bytes, model_bytes.into()), Instant::now());
        for &model in residents {
            now += SECOND;
            eviction.loaded(model, SECOND, now);
        }
        (eviction, now)
    }

    #[test]
    fn the_least_recently_used_goes_and_a_small_one_stays_if_it_can() {
        let (mut eviction, now) = with_residents(21, &[1, 10, 10, 10], &[0, 1, 2]);
        assert_eq!(eviction.first_set(), [0, 1, 2]);
        assert_eq!(eviction.room_for(3, now + SECOND), Room::Now(vec![1]));
        [true, false].into_iter().for_each(|is_busy| eviction.observe(1, is_busy, now + SECOND));
        assert_eq!(eviction.room_for(3, now + SECOND), Room::Now(vec![2]));
    }

    #[test]
    fn a_model_has_its_turn_and_then_takes_nothing_new() {
        let (mut eviction, now) = with_residents(10, &[10, 10], &[0]);
        assert_eq!(eviction.room_for(1, now), Room::At(now + LINGER_MAX));
        eviction.observe(0, true, now);
        assert_eq!(eviction.room_for(1, now + SECOND), Room::Later);
        assert_eq!([3, 4].map(|seconds| eviction.takes_requests(0, now + seconds * SECOND)), [true, false]);
        eviction.observe(0, false, now + 9 * SECOND);
        assert_eq!(eviction.room_for(1, now + 9 * SECOND), Room::Now(vec![0]));
        eviction.forget();
        assert!(eviction.takes_requests(0, now + 9 * SECOND));
    }

    #[test]
    fn two_busy_models_cannot_pass_the_choice_back_and_forth() {
        let (mut eviction, now) = with_residents(20, &[10, 10, 10], &[0, 1]);
        for (second, model) in (10..).zip([0, 1, 0, 1]) {
            eviction.observe(model, true, now + second * SECOND);
            if second > 10 {
                assert_eq!(eviction.room_for(2, now + second * SECOND), Room::Later);
                assert_eq!([0, 1].map(|model| eviction.takes_requests(model, now + second * SECOND)), [false, true]);
            }
        }
    }
}
