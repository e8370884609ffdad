//! An estimate of how often a guess is right, from the latest outcomes.

/// A first guess counts as this many outcomes, and the estimate follows about the last so many.
const FIRST_WEIGHT: f32 = 4.0;
const MOST_WEIGHT: f32 = 32.0;

#[derive(Clone, Copy)]
pub(super) struct Chance {
    value: f32,
    weight: f32,
}

impl Chance {
    pub fn new(value: f32) -> Self {
        Self { value, weight: FIRST_WEIGHT }
    }

    pub fn value(self) -> f32 {
        self.value
    }

    pub fn observe(&mut self, is_right: bool) {
        self.weight = MOST_WEIGHT.min(self.weight + 1.0);
        self.approach(f32::from(u8::from(is_right)), self.weight.recip());
    }

    /// Moves by a share of the way.
    pub fn approach(&mut self, value: f32, share: f32) {
        self.value += share * (value - self.value);
    }
}
