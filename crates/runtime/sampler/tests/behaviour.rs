//! What the sampler promises, checked without the reference.

mod group;

use group::{Group, bell, fresh, shape};
use plimsoll_request::{Sampling, limits};
use plimsoll_sampler::{Admission, SamplerShape, Task, Traffic, heap_bytes, workspace_bytes};

const GREEDY: fn() -> Sampling = || Sampling { temperature: 0.0, ..Sampling::default() };

#[test]
fn draws_follow_the_distribution() {
    const ROWS: usize = 100;
    const POSITIONS: u32 = 100;
    let mut rng = fastrand::Rng::with_seed(1);
    let row: Vec<f32> = (0..2000).map(|_| 3.0 * bell(&mut rng)).collect();
    for (temperature, min_p, top_k, top_p) in
        [(1.0, 0.0, 0, 1.0), (3.0, 0.0, 12, 1.0), (2.5, 0.0, 0, 0.6), (2.5, 0.01, 0, 1.0), (3.0, 0.001, 900, 0.5)]
    {
        let sampling = Sampling { temperature, min_p, top_k, top_p, ..Sampling::default() };
        let mut group = Group::new(shape(row.len(), 3, ROWS));
        (0..ROWS as u32).for_each(|slot| group.admit(&fresh(slot, &sampling)));
        let mut counts = vec![0.0; row.len()];
        for position in 0..POSITIONS {
            let tasks: Vec<_> = (0..ROWS as u32).map(|slot| Task::Draw { slot, position, top: None }).collect();
            group.sample(&[&row; ROWS], &tasks).0.iter().for_each(|answer| counts[answer.token as usize] += 1.0);
        }
        let (draws, mut before, mut bins) = (ROWS as f64 * f64::from(POSITIONS), 0.0, [(0.0, 0.0); 16]);
        for (token, probability) in distribution(&row, &sampling) {
            let (seen, expected) = &mut bins[(before * 16.0) as usize];
            (*seen, *expected, before) = (*seen + counts[token], *expected + probability * draws, before + probability);
        }
        assert_eq!(bins.iter().map(|bin| bin.0).sum::<f64>(), draws, "draws below the cut of {sampling:?}");
        let chi_square: f64 = bins.iter().map(|(seen, expected)| (seen - expected).powi(2) / expected.max(1.0)).sum();
        assert!(chi_square < 38.0, "{chi_square} for {sampling:?}");
    }
}

#[test]
fn tokens_tied_at_the_cut_are_all_kept() {
    let by_count = Sampling { top_k: 2, ..Sampling::default() };
    for sampling in [by_count, Sampling { top_p: 0.5, ..Sampling::default() }] {
        let mut tokens = generate(&fresh(0, &sampling), &[1.0, 0.9, 1.0, 2.0, 0.0, 1.0], 200);
        tokens.sort_unstable();
        tokens.dedup();
        assert_eq!(tokens, [0, 2, 3, 5]);
    }
}

#[test]
fn only_the_repetition_penalty_counts_the_prompt() {
    let run = |sampling| {
        let admission = Admission { prompt_tokens: 1, prompt: [0].into(), ..fresh(0, &sampling) };
        generate(&admission, &[4.0, 3.5, 2.25], 5)
    };
    assert_eq!(run(Sampling { repetition_penalty: 2.0, ..GREEDY() }), [1, 2, 0, 0, 0]);
    assert_eq!(run(Sampling { presence_penalty: 2.0, ..GREEDY() }), [0, 1, 2, 0, 0]);
    assert_eq!(run(Sampling { frequency_penalty: 1.0, ..GREEDY() }), [0, 1, 0, 1, 2]);
}

#[test]
fn bad_words_match_the_output_alone() {
    let sampling = Sampling { bad_words: vec![vec![2, 2], vec![2, 1, 2], vec![3]], ..GREEDY() };
    let admission = Admission { prompt_tokens: 1, prompt: [2].into(), ..fresh(0, &sampling) };
    assert_eq!(generate(&admission, &[0.0, 1.0, 2.0, 3.0], 5), [2, 1, 1, 2, 1]);

    let longest = Sampling { bad_words: vec![vec![1; limits::BAD_WORD_LENGTH]], ..GREEDY() };
    let tokens = generate(&fresh(0, &longest), &[0.0, 1.0], 40);
    assert_eq!(tokens.iter().position(|&token| token == 0), Some(limits::BAD_WORD_LENGTH - 1));
}

#[test]
fn stop_tokens_wait_for_min_tokens() {
    let sampling = Sampling { stop_tokens: vec![1], min_tokens: 2, ..GREEDY() };
    assert_eq!(generate(&Admission { prompt_tokens: 9, ..fresh(0, &sampling) }, &[0.0, 5.0, 1.0], 3), [2, 2, 1]);
}

#[test]
fn a_count_stops_at_its_limit() {
    let sampling = Sampling { frequency_penalty: 1.0, ..GREEDY() };
    assert_eq!(generate(&Admission { output: vec![0; 1 << 16], ..fresh(0, &sampling) }, &[9.0, 0.0], 1), [1]);
}

#[test]
fn a_row_that_is_all_masked_gives_the_first_token() {
    for (temperature, top_p) in [(0.0, 1.0), (1.0, 1.0), (1.0, 0.5)] {
        let sampling = Sampling { temperature, top_p, allowed_tokens: vec![2], bad_words: vec![vec![2]], ..GREEDY() };
        assert_eq!(generate(&fresh(0, &sampling), &[0.0, 1.0, 2.0], 1), [0]);
    }
}

#[test]
fn rounds_do_not_grow_with_the_batch() {
    const ROWS: usize = 8;
    let traffic = |ranks, sampling: Sampling, top| {
        let mut group = Group::new(shape(999, ranks, ROWS));
        (0..ROWS as u32).for_each(|slot| group.admit(&fresh(slot, &sampling)));
        let tasks: Vec<_> = (0..ROWS as u32).map(|slot| Task::Draw { slot, position: 0, top }).collect();
        group.sample(&[[0.5; 999]; ROWS], &tasks).1
    };
    let both = || Sampling { top_k: 5, top_p: 0.5, ..Sampling::default() };
    assert_eq!(traffic(1, both(), Some(3)), Traffic::default());
    assert_eq!(traffic(3, GREEDY(), None), Traffic { rounds: 1, bytes: 2 * 16 * ROWS as u64 });
    assert_eq!(traffic(3, Sampling::default(), Some(20)).rounds, 1);
    assert_eq!(traffic(3, Sampling { min_p: 0.1, ..Sampling::default() }, None).rounds, 2);
    assert_eq!(traffic(3, both(), None).rounds, 10, "ties are the worst case");
}

#[test]
fn a_mask_limits_one_draw_as_allowed_tokens_would() {
    for seed in 0..60 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let row: Vec<f32> = (0..rng.usize(40..300)).map(|_| 4.0 * rng.f32()).collect();
        let mask = plimsoll_request::Mask((0..rng.usize(1..12)).map(|_| rng.u32(..) & rng.u32(..) | 1).collect());
        let sampling = Sampling { seed, top_p: if rng.bool() { 0.7 } else { 1.0 }, ..Sampling::default() };
        let allowed_tokens = (0..row.len() as u32).filter(|&token| mask.allows(token)).collect();
        let listed = Sampling { allowed_tokens, ..sampling.clone() };

        let mut group = Group::new(shape(row.len(), rng.usize(1..5), 2));
        group.admit(&fresh(1, &sampling));
        for (expected, mask) in [(&listed, Some(mask)), (&sampling, None)] {
            let task = Task::Draw { slot: 1, position: 0, top: None };
            let drawn = group.sample_masked(&[&row], &[task], &[mask]).0[0].token;
            assert_eq!(drawn, plimsoll_sampler::reference::draw(&row, expected, 1, &[], &[]), "seed {seed}");
        }
    }
}

#[test]
fn memory_is_mostly_the_penalties_history() {
    let shape = SamplerShape { threads: 2, ..shape(49_152, 1, 64) };
    assert!((6 << 20..8 << 20).contains(&workspace_bytes(&shape)), "{}", workspace_bytes(&shape));
    assert!(heap_bytes(&shape) < 32 << 10, "{}", heap_bytes(&shape));
}

/// Draws from the same logits again and again, on two ranks.
fn generate(admission: &Admission, row: &[f32], tokens: u32) -> Vec<u32> {
    let mut group = Group::new(shape(row.len(), 2, 1));
    group.admit(admission);
    let start = admission.prompt_tokens + admission.output.len() as u32;
    let draw = |position| group.sample(&[row], &[Task::Draw { slot: 0, position, top: None }]).0[0].token;
    (start..start + tokens).map(draw).collect()
}

/// Each kept token's probability, likeliest first, by the textbook and in double precision.
fn distribution(row: &[f32], sampling: &Sampling) -> Vec<(usize, f64)> {
    let mut weights: Vec<_> =
        row.iter().map(|logit| f64::from(logit / sampling.temperature).exp()).enumerate().collect();
    weights.sort_by(|a, b| b.1.total_cmp(&a.1));
    let total = |weights: &[(usize, f64)]| weights.iter().map(|(_, weight)| weight).sum::<f64>();
    let least = weights[0].1 * f64::from(sampling.min_p);
    weights.retain(|&(_, weight)| weight >= least);
    if sampling.top_k > 0 {
        weights.truncate(sampling.top_k as usize);
    }
    let wanted = total(&weights) * f64::from(sampling.top_p);
    while total(&weights[..weights.len() - 1]) >= wanted {
        weights.pop();
    }
    let kept = total(&weights);
    weights.into_iter().map(|(token, weight)| (token, weight / kept)).collect()
}
