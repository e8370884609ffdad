//! Loops over one row, whose first logit is that of the token `first`.

use super::block::{BLOCK, SetBits, any};
use crate::math::{Softmax, UNIT_MASS, clean, from_key, key, to_mass};
use crate::noise::MAX_GUMBEL;
use crate::passes::{GumbelDraw, Normalizer, TopToken};

/// Absent for a shard of padding alone.
#[inline(always)]
pub fn best(logits: &[f32], first: u32) -> Option<TopToken> {
    let mut best = [TopToken::default()];
    top(logits, first, &mut best);
    (!logits.is_empty()).then_some(best[0])
}

/// Fills `list` with the likeliest tokens, and sums the row's exponentials.
#[inline(always)]
pub fn report(logits: &[f32], first: u32, list: &mut [TopToken]) -> Normalizer {
    let one = &mut [TopToken::default()];
    let list = if list.is_empty() { one } else { list };
    top(logits, first, list);
    let softmax = Softmax { peak: list[0].logit().max(f32::MIN), scale: 1.0 };
    let mut mass = 0;
    let mut weights = [0.0; BLOCK];
    for block in logits.chunks(BLOCK) {
        // In one loop, the 64-bit sums would halve the width of the exponentials.
        for (weight, &logit) in weights.iter_mut().zip(block) {
            *weight = softmax.weight(logit);
        }
        for &weight in &weights[..block.len()] {
            mass += to_mass(weight);
        }
    }
    Normalizer { peak: softmax.peak, sum: mass as f32 / UNIT_MASS as f32 }
}

#[inline(always)]
pub fn count_above(logits: &[f32], threshold: f32) -> u32 {
    let mut count = 0;
    for &logit in logits {
        count += u32::from(clean(logit) > threshold);
    }
    count
}

/// The winner's score and token. Where no token takes part, `first` wins with a score of −∞.
#[inline(always)]
pub fn draw(logits: &[f32], first: u32, GumbelDraw { noise, scale, floor }: GumbelDraw) -> (f64, u32) {
    let floor = from_key(floor);
    let mut winner = (f64::NEG_INFINITY, first);
    // Rivals are measured against the winner's two terms, which keeps f32 precise enough at any temperature.
    let (mut winner_logit, mut winner_noise) = (0.0, f32::NEG_INFINITY);
    for (block, start) in logits.chunks(BLOCK).zip((first..).step_by(BLOCK)) {
        let needed = |logit: f32| winner_noise - ((logit - winner_logit) * scale).max(f32::MIN);
        if !any(block, |logit| (logit >= floor) & (needed(logit) < MAX_GUMBEL)) {
            continue;
        }
        let mut rivals = [false; BLOCK];
        let mut found = false;
        for (lane, (rival, &logit)) in rivals.iter_mut().zip(block).enumerate() {
            *rival = (logit >= floor) & (needed(logit) < noise.ceiling(start + lane as u32));
            found |= *rival;
        }
        if !found {
            continue;
        }
        for lane in SetBits::new(&rivals) {
            let (logit, token) = (clean(block[lane]), start + lane as u32);
            let gumbel = noise.gumbel(token);
            let score = f64::from(logit) * f64::from(scale) + gumbel;
            if score > winner.0 {
                (winner, winner_logit, winner_noise) = ((score, token), logit, gumbel as f32);
            }
        }
    }
    winner
}

#[inline(always)]
fn top(logits: &[f32], first: u32, list: &mut [TopToken]) {
    list.fill(TopToken::default());
    let last = list.len() - 1;
    for (block, start) in logits.chunks(BLOCK).zip((first..).step_by(BLOCK)) {
        let bar = list[last].logit();
        if list[last] != TopToken::default() && !any(block, |logit| logit > bar) {
            continue;
        }
        let mut rivals = [false; BLOCK];
        for (rival, &logit) in rivals.iter_mut().zip(block) {
            *rival = key(logit) > list[last].key();
        }
        for lane in SetBits::new(&rivals) {
            TopToken::new(block[lane], start + lane as u32).enter(list);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::HostIsa;
    use crate::host::histogram::histogram;
    use crate::noise::Noise;
    use crate::passes::{BINS, Measure, Window};

    #[inline(always)]
    fn run_all(logits: &[f32], seed: u64) -> impl PartialEq + use<> {
        let mut list = [TopToken::default(); 20];
        let norm = report(logits, 7, &mut list);
        let mut bins = [[0; BINS]; 2];
        let measures = [Measure::Count { enough: 300 }, Measure::Mass(Softmax { peak: norm.peak, scale: 0.7 })];
        for (bins, measure) in bins.iter_mut().zip(measures) {
            histogram(logits, Window { low: key(-3.0), high: u32::MAX, shift: 24, measure }, bins);
        }
        let drawn = draw(logits, 7, GumbelDraw { noise: Noise::new(seed, 0, 0), scale: 0.7, floor: key(-1.0) });
        (list, bytemuck::cast::<_, u64>(norm), bins, drawn, best(logits, 7), count_above(logits, 0.5))
    }

    #[test]
    fn every_instruction_set_gives_the_same_bits() {
        for seed in 0..50 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut logits: Vec<f32> = (0..rng.usize(1..5000)).map(|_| 30.0 * rng.f32() - 20.0).collect();
            let odd = rng.usize(..logits.len());
            logits[odd] = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, -0.0][rng.usize(..4)];
            let expected = run_all(&logits, seed);
            for isa in HostIsa::available() {
                let got = isa.run(
                    #[inline(always)]
                    || run_all(&logits, seed),
                );
                assert!(got == expected, "seed {seed}, {isa:?}");
            }
        }
    }
}
