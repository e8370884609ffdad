//! The part of a request's sampling that the protocol steers by.

use plimsoll_request::Sampling;

use crate::math::key;

/// Below this a draw is greedy, as in vLLM.
const COLDEST: f32 = 1e-5;
/// Anything hotter is as flat, and its inverse would lose precision.
const HOTTEST: f32 = 1e30;

/// Each option is absent where it would change nothing.
#[derive(Clone, Copy, Debug, Default)]
pub struct DrawSettings {
    pub seed: u64,
    /// One over the temperature. Absent for a greedy draw.
    pub scale: Option<f32>,
    pub min_p: Option<f32>,
    pub top_k: Option<u32>,
    pub top_p: Option<f32>,
}

impl DrawSettings {
    pub fn new(sampling: &Sampling, vocab: usize) -> Self {
        let &Sampling { seed, temperature, min_p, top_k, top_p, .. } = sampling;
        Self {
            seed,
            scale: (temperature >= COLDEST).then(|| 1.0 / temperature.min(HOTTEST)),
            min_p: (min_p > 0.0).then_some(min_p),
            top_k: (top_k > 0 && (top_k as usize) < vocab).then_some(top_k),
            top_p: (top_p < 1.0).then_some(top_p),
        }
    }

    /// Whether a shard must hear from the others before it knows which of its tokens may be drawn.
    pub fn cuts(&self) -> bool {
        self.min_p.is_some() || self.top_k.is_some() || self.top_p.is_some()
    }

    /// How far below the largest logit min-p reaches.
    pub fn depth(&self) -> f64 {
        self.min_p.zip(self.scale).map_or(f64::INFINITY, |(p, scale)| -libm::log(p.into()) / f64::from(scale))
    }

    /// The lowest key that min-p keeps. A masked token is always below it.
    pub fn floor(&self, peak: f32) -> u32 {
        key(((f64::from(peak) - self.depth()) as f32).max(f32::MIN))
    }
}

/// The mass that top-p must reach.
pub fn nucleus_mass(top_p: f32, total: u64) -> u64 {
    ((f64::from(top_p) * total as f64).ceil() as u64).max(1)
}
