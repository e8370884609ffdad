//! What more rows add to a step's time, learnt from the steps that run.
//!
//! It depends on the device, the weights' type, the experts and the contexts: a second row is almost free in BF16, and can
//! double a step in four bits. So it is measured. A Kalman filter tells the cost of rows apart from the machine's drift.
//! Its state is the logarithm of a one-row step's time, and then how much that grows between each two of [`KNOTS`].

use std::array::from_fn;
use std::time::Duration;

const KNOTS: [u32; 16] = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256];
const TERMS: usize = KNOTS.len();

/// Standard deviations, of logarithms: of one timing, of the machine's speed from step to step, and of that when the
/// sequences change, since their contexts differ.
const NOISE: f64 = 0.1;
const DRIFT: f64 = 0.04;
const NEW_COMPANY: f64 = 0.3;
/// Of a first guess at the growth, for twice the rows.
const DOUBT: f64 = 0.3;
/// The share of what was learnt that lasts a step. Rows that seemed too costly are thus tried again in time.
const MEMORY: f64 = 0.999;
/// A timing counts as no further than this many deviations from what was expected.
const OUTLIER: f64 = 2.5;

pub(super) struct StepCosts {
    guess: [f64; TERMS],
    mean: [f64; TERMS],
    covariance: [[f64; TERMS]; TERMS],
    /// Of the last step that was timed.
    sequences: Option<usize>,
}

impl StepCosts {
    /// At first, arithmetic is taken to be half of a step of `knee` rows.
    pub fn new(knee: f64) -> Self {
        let time = |knot: usize| (knee + f64::from(KNOTS[knot])).ln();
        let guess = from_fn(|term| time(term) - time(term.saturating_sub(1)));
        let covariance = from_fn(|row| from_fn(|column| if row == column { doubt(row).powi(2) } else { 0.0 }));
        Self { guess, mean: guess, covariance, sequences: None }
    }

    /// The logarithm of a step's time, as a multiple of that of one row. Past the last knot, time follows the rows.
    pub fn growth(&self, rows: u32) -> f64 {
        let beyond = (f64::from(rows) / f64::from(KNOTS[TERMS - 1])).ln().max(0.0);
        shares(rows).iter().zip(&self.mean).skip(1).map(|(share, growth)| share * growth.max(0.0)).sum::<f64>() + beyond
    }

    pub fn observe(&mut self, sequences: usize, rows: u32, time: Duration) {
        if rows > KNOTS[TERMS - 1] {
            return;
        }
        let (shares, measured) = (shares(rows), time.as_secs_f64().max(1e-9).ln());
        match self.sequences.replace(sequences) {
            None => return self.mean[0] = measured - self.growth(rows),
            Some(before) => self.age(if before == sequences { DRIFT } else { NEW_COMPANY }),
        }
        let spread = self.covariance.map(|row| dot(&row, &shares));
        let variance = dot(&spread, &shares) + NOISE * NOISE;
        let surprise =
            (measured - dot(&self.mean, &shares)).clamp(-OUTLIER * variance.sqrt(), OUTLIER * variance.sqrt());
        for (row, gain) in spread.iter().map(|spread| spread / variance).enumerate() {
            self.mean[row] += gain * surprise;
            self.covariance[row].iter_mut().zip(spread).for_each(|(entry, spread)| *entry -= gain * spread);
        }
    }

    fn age(&mut self, drift: f64) {
        let kept = |term: usize| if term == 0 { 1.0 } else { MEMORY };
        for row in 0..TERMS {
            self.mean[row] += (1.0 - kept(row)) * (self.guess[row] - self.mean[row]);
            (0..TERMS).for_each(|column| self.covariance[row][column] *= kept(row) * kept(column));
            self.covariance[row][row] += (1.0 - kept(row).powi(2)) * doubt(row).powi(2);
        }
        self.covariance[0][0] += drift * drift;
    }
}

/// How much of each term a step of this many rows has.
fn shares(rows: u32) -> [f64; TERMS] {
    let share = |term: usize| ((f64::from(rows) / f64::from(KNOTS[term - 1])).log2() / doublings(term)).clamp(0.0, 1.0);
    from_fn(|term| if term == 0 { 1.0 } else { share(term) })
}

fn doublings(term: usize) -> f64 {
    (f64::from(KNOTS[term]) / f64::from(KNOTS[term - 1])).log2()
}

fn doubt(term: usize) -> f64 {
    if term == 0 { NOISE } else { DOUBT * doublings(term) }
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_learns_a_machines_curve_through_noise_drift_and_stalls() {
        let flat: fn(f64) -> f64 = |rows| 1.0 + 0.02 * (rows - 1.0);
        let stepped: fn(f64) -> f64 = |rows| if rows == 1.0 { 1.0 } else { 1.5 + 0.17 * rows };
        for (seed, truth) in [(1, flat), (2, stepped)] {
            let (mut costs, mut rng) = (StepCosts::new(16.0), fastrand::Rng::with_seed(seed));
            for step in 0..400 {
                let rows = rng.choice([1, 1, 2, 4, 9]).unwrap();
                let (speed, stall) =
                    (if step / 60 % 2 == 0 { 1.0 } else { 1.7 }, if step % 37 == 5 { 9.0 } else { 1.0 });
                let seconds = 0.05 * truth(rows.into()) * speed * stall * (0.9 + 0.2 * rng.f64());
                costs.observe(1, rows, Duration::from_secs_f64(seconds));
            }
            for rows in [2, 4, 9] {
                let ratio = costs.growth(rows).exp() / truth(rows.into());
                assert!((0.9..1.1).contains(&ratio), "{rows} rows are off by {ratio}, with seed {seed}");
            }
        }
    }
}
