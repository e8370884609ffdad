//! Gumbel noise as a pure function of the seed, the choice, the position and the token.

use std::f32::consts::LN_2;

/// No [`Noise::gumbel`] is above this.
pub const MAX_GUMBEL: f32 = 23.0;

/// The noise of one draw.
#[derive(Clone, Copy, Debug)]
pub struct Noise([u32; 2]);

impl Noise {
    pub fn new(seed: u64, choice: u32, position: u32) -> Self {
        let key = mix64(mix64(seed) ^ (u64::from(choice) << 32 | u64::from(position)));
        Self([key as u32, (key >> 32) as u32])
    }

    /// For a device that works out the same noise.
    pub fn key(self) -> [u32; 2] {
        self.0
    }

    /// Small uniform numbers give the large values, so the tail that wins a draw keeps all 32 bits.
    pub fn gumbel(self, token: u32) -> f64 {
        let uniform = (f64::from(self.bits(token)) + 0.5) / (1u64 << 32) as f64;
        -libm::log(-libm::log1p(-uniform))
    }

    /// A cheap bound on [`Self::gumbel`], tight in the winning tail, with room for the caller's rounding.
    ///
    /// The noise is at most −ln(uniform), and a float's bits, read as a number, are at most its biased logarithm.
    #[inline(always)]
    pub fn ceiling(self, token: u32) -> f32 {
        let scaled = (self.bits(token) >> 1).cast_signed() as f32;
        ((31.0 + 127.0) * LN_2 + 0.01) - scaled.to_bits().cast_signed() as f32 * (LN_2 / (1 << 23) as f32)
    }

    /// Half of the key enters between the rounds, so that no draw's noise is a shifted copy of another's.
    #[inline(always)]
    fn bits(self, token: u32) -> u32 {
        mix32(mix32(token.wrapping_add(self.0[0])) ^ self.0[1])
    }
}

/// The multipliers and shifts are those of MurmurHash3's finaliser.
#[inline(always)]
fn mix32(x: u32) -> u32 {
    let x = (x ^ x >> 16).wrapping_mul(0x85eb_ca6b);
    let x = (x ^ x >> 13).wrapping_mul(0xc2b2_ae35);
    x ^ x >> 16
}

/// A step of SplitMix64.
fn mix64(x: u64) -> u64 {
    let x = x.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Neighbours along each argument fill a 16 × 16 grid of the Gumbel distribution's quantiles evenly.
    #[test]
    fn neighbours_are_independent_and_gumbel() {
        const PAIRS: u32 = 1 << 17;
        let axes: [fn(u32) -> f64; 4] = [
            |seed| Noise::new(seed.into(), 0, 0).gumbel(0),
            |choice| Noise::new(0, choice, 0).gumbel(0),
            |position| Noise::new(0, 0, position).gumbel(0),
            |token| Noise::new(0, 0, 0).gumbel(token),
        ];
        for (axis, noise) in axes.iter().enumerate() {
            let quantile = |at| ((-(-noise(at)).exp()).exp() * 16.0) as usize;
            let mut grid = [0.0; 256];
            (0..PAIRS).for_each(|pair| grid[16 * quantile(2 * pair) + quantile(2 * pair + 1)] += 1.0);
            let expected = f64::from(PAIRS) / 256.0;
            let chi_square: f64 = grid.iter().map(|count| (count - expected).powi(2) / expected).sum();
            // Four standard deviations around 255 degrees of freedom.
            assert!((165.0..345.0).contains(&chi_square), "axis {axis}: {chi_square}");
        }
    }

    #[test]
    fn the_bounds_hold() {
        let noise = Noise::new(1, 2, 3);
        assert!((0..1 << 20).all(|token| noise.gumbel(token) + 0.005 < noise.ceiling(token).into()));
        let luckiest = Noise([0, 0]);
        assert_eq!(luckiest.bits(0), 0);
        assert!(luckiest.gumbel(0) + 0.005 < luckiest.ceiling(0).min(MAX_GUMBEL).into());
    }
}
