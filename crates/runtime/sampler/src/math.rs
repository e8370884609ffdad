//! Arithmetic that gives the same bits on every machine: it has no fused operations, and calls no system library.

use std::f32::consts::{LN_2, LOG2_E};

/// The [`Softmax::mass`] of the likeliest token. Eight million such tokens still fit a `u64`.
pub const UNIT_MASS: u64 = 1 << 40;

/// A logit as it is ranked: NaN is masked, +∞ is the largest finite number, and zero has one sign.
#[inline(always)]
pub fn clean(logit: f32) -> f32 {
    let logit = if logit > f32::NEG_INFINITY { logit } else { f32::NEG_INFINITY };
    (if logit < f32::MAX { logit } else { f32::MAX }) + 0.0
}

/// An integer that sorts as the [`clean`] logit does. It is never zero.
#[inline(always)]
pub fn key(logit: f32) -> u32 {
    let bits = clean(logit).to_bits();
    bits ^ ((bits.cast_signed() >> 31).cast_unsigned() | 1 << 31)
}

#[inline(always)]
pub fn from_key(key: u32) -> f32 {
    f32::from_bits(if key >> 31 == 1 { key ^ 1 << 31 } else { !key })
}

/// A softmax before its division.
#[derive(Clone, Copy, Debug)]
pub struct Softmax {
    /// The largest logit, and finite.
    pub peak: f32,
    /// One over the temperature.
    pub scale: f32,
}

impl Softmax {
    /// One for the likeliest token.
    #[inline(always)]
    pub fn weight(self, logit: f32) -> f32 {
        exp((clean(logit) - self.peak) * self.scale)
    }

    #[inline]
    pub fn mass(self, logit: f32) -> u64 {
        to_mass(self.weight(logit))
    }
}

/// A weight in fixed point, so that a sum of weights depends on neither its order nor the sharding.
#[inline(always)]
pub fn to_mass(weight: f32) -> u64 {
    // The last place of this number is one over `UNIT_MASS`, so the addition does the rounding.
    const ANCHOR: f64 = ((1 << 52) / UNIT_MASS) as f64;
    (f64::from(weight) + ANCHOR).to_bits() - ANCHOR.to_bits()
}

/// For `x` of at most zero. It levels off far below the smallest mass, where it would otherwise meet slow subnormals.
#[inline(always)]
fn exp(x: f32) -> f32 {
    const ROUNDER: f32 = (3 << 22) as f32;
    let power = if x > -40.0 { x } else { -40.0 } * LOG2_E;
    let rounded = power + ROUNDER;
    let r = (power - (rounded - ROUNDER)) * LN_2;
    let tail = 1.0 / 6.0 + r * (1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0)));
    let series = 1.0 + r * (1.0 + r * (0.5 + r * tail));
    f32::from_bits(series.to_bits().wrapping_add(rounded.to_bits() << 23))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mass_follows_the_exponential() {
        let softmax = Softmax { peak: 2.0, scale: 0.5 };
        assert_eq!(softmax.mass(2.0), UNIT_MASS);
        assert_eq!([f32::NEG_INFINITY, f32::NAN, f32::MIN].map(|logit| softmax.mass(logit)), [0; 3]);
        for step in 0..100_000 {
            let logit = 2.0 - step as f32 / 1024.0;
            let exact = ((f64::from(logit) - 2.0) / 2.0).exp() * UNIT_MASS as f64;
            assert!((softmax.mass(logit) as f64 - exact).abs() <= 0.5 + 2e-6 * exact, "at {logit}");
        }
    }

    #[test]
    fn keys_sort_as_logits_do() {
        let ascending = [f32::NEG_INFINITY, f32::MIN, -1.0, -1e-42, 0.0, 1e-42, 1.0, f32::MAX];
        assert!(ascending.map(key).is_sorted_by(|a, b| a < b));
        assert_eq!(ascending.map(key).map(from_key), ascending);
        assert_eq!([f32::NAN, -0.0, f32::INFINITY].map(key), [f32::NEG_INFINITY, 0.0, f32::MAX].map(key));
    }
}
