//! How long each sequence's draft should be, down to none.
//!
//! A draft gives its own sequence more tokens a step, and makes the step longer for all. The depths that are chosen
//! give the greatest product of all sequences' speeds, so a crowd is not slowed much for the gain of one.

use plimsoll_scheduler::StepLoad;

/// Drafts must promise this much for each sequence that has one, since the promise is an estimate.
const LEAST_GAIN: f64 = 0.03;

/// What the next step would cost.
pub(super) struct Prices<'a> {
    pub load: StepLoad,
    /// The most draft tokens in all.
    pub room: u32,
    /// The logarithm of a step's time, by its rows.
    pub growth: &'a dyn Fn(u32) -> f64,
    /// The time that a drafter takes for drafts of some depth, as a share of a step with none.
    pub drafting: &'a dyn Fn(usize) -> f64,
}

/// For each sequence, `chances` has the chance of each draft token being accepted if those before it are.
pub(super) fn choose(chances: &[Vec<f32>], Prices { load, room, growth, drafting }: Prices) -> Vec<usize> {
    let mut tokens = Vec::with_capacity(chances.iter().map(Vec::len).sum());
    for (sequence, chances) in chances.iter().enumerate() {
        let (mut reached, mut expected) = (1.0, 1.0);
        for (index, &chance) in chances.iter().enumerate() {
            reached *= f64::from(chance);
            tokens.push(((reached / expected).ln_1p(), sequence, index));
            expected += reached;
        }
    }
    // A sequence's later tokens gain less, so they stay behind its earlier ones.
    tokens.sort_by(|a, b| b.0.total_cmp(&a.0));
    let within = |depth: usize| tokens.iter().filter(move |&&(.., index)| index < depth).take(room as usize);
    let (plain, most) = (growth(load.rows), room.min(tokens.len() as u32));
    let slowdowns = Vec::from_iter((1..=most).map(|more| (growth(load.rows + more) - plain).exp()));

    let (mut best, mut choice) = (0.0, (0, 0));
    for depth in 1..=chances.iter().map(Vec::len).max().unwrap_or(0) {
        let (mut gains, drafting) = (0.0, drafting(depth));
        for (count, (&(gain, _, index), slowdown)) in (1..).zip(within(depth).zip(&slowdowns)) {
            gains += gain - if index == 0 { LEAST_GAIN } else { 0.0 };
            let net = gains - f64::from(load.sequences) * (slowdown + drafting).ln();
            if net > best {
                (best, choice) = (net, (depth, count));
            }
        }
    }
    let mut depths = vec![0; chances.len()];
    within(choice.0).take(choice.1).for_each(|&(_, sequence, _)| depths[sequence] += 1);
    depths
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each sequence has one chance for eight tokens. A row adds `row` of a one-row step, and a drafter's step `pass`.
    fn depths(chances: &[f32], row: f64, pass: f64, room: u32) -> Vec<usize> {
        let load = StepLoad { sequences: chances.len() as u32, rows: chances.len() as u32 };
        let growth = &|rows: u32| (1.0 + row * f64::from(rows - 1)).ln();
        let chances = Vec::from_iter(chances.iter().map(|&chance| vec![chance; 8]));
        choose(&chances, Prices { load, room, growth, drafting: &|depth| pass * depth as f64 })
    }

    #[test]
    fn one_sequence_gets_the_depth_that_is_fastest() {
        for (chance, row, pass) in
            [(0.9, 0.03, 0.0), (0.6, 0.03, 0.08), (0.6, 0.3, 0.0), (0.3, 0.05, 0.3), (0.0, 0.0, 0.0)]
        {
            let speed = |depth: i32| {
                (0..=depth).map(|it| f64::powi(chance, it)).sum::<f64>() / (1.0 + (row + pass) * f64::from(depth))
            };
            let best = (0..=8).rev().max_by(|&a, &b| speed(a).total_cmp(&speed(b))).unwrap();
            assert_eq!(depths(&[chance as f32], row, pass, 31), [best as usize], "{chance}, {row}, {pass}");
        }
    }

    #[test]
    fn spare_rows_go_to_the_likeliest_drafts_and_a_full_step_gets_none() {
        assert_eq!(depths(&[0.1, 0.95, 0.7], 0.0, 0.0, 6), [0, 4, 2]);
        assert_eq!(depths(&[0.9; 16], 1.0, 0.0, 48), [0; 16]);
    }
}
