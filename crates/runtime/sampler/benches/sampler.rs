//! The time of one row beside a sampler that sorts, and the traffic of a batch beside a gather of its logits.

#[path = "../tests/group/mod.rs"]
mod group;

use std::hint::black_box;
use std::process::ExitCode;
use std::time::Instant;

use group::{Group, bell, fresh, shape};
use plimsoll_request::Sampling;
use plimsoll_sampler::{Task, reference};

const VOCAB: usize = 128_256;
const SMALL_VOCAB: usize = 49_152;
const RUNS: u32 = 50;
const TURNS: usize = 8;
const WANTED_SPEEDUP: f64 = 5.0;

fn main() -> ExitCode {
    let mut rng = fastrand::Rng::with_seed(0);
    let speedup = print_top_p(&mut rng);
    print_times(&mut rng);
    print_traffic(&mut rng);
    if speedup < WANTED_SPEEDUP {
        eprintln!("top-p is only {speedup:.1} times as fast as sorting, and should be {WANTED_SPEEDUP}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

/// Returns the smaller speed-up. The sorting sampler is timed up to its cut, and gets its draw for free.
fn print_top_p(rng: &mut fastrand::Rng) -> f64 {
    println!(
        "| Top-p 0.9 over {VOCAB} logits | Tokens kept | Sorting, µs | Ours, µs | Speed-up |\n|---|--:|--:|--:|--:|"
    );
    let sampling = Sampling { top_p: 0.9, ..Sampling::default() };
    let mut least = f64::INFINITY;
    for (name, row) in [("peaked", peaked(rng, VOCAB)), ("flat", flat(rng, VOCAB))] {
        let kept = reference::kept(&row, &sampling).len();
        // Taking turns, the two meet the same load on the machine.
        let (mut sorting_us, mut ours_us) = (f64::INFINITY, f64::INFINITY);
        for _ in 0..TURNS {
            sorting_us = sorting_us.min(best_us(|_| reference::kept(black_box(&row), &sampling)));
            ours_us = ours_us.min(draw_us(&row, &sampling, None));
        }
        println!("| {name} | {kept} | {sorting_us:.0} | {ours_us:.0} | {:.1}× |", sorting_us / ours_us);
        least = least.min(sorting_us / ours_us);
    }
    least
}

fn print_times(rng: &mut fastrand::Rng) {
    println!("\n| One row of {SMALL_VOCAB} logits | Peaked, µs | Flat, µs |\n|---|--:|--:|");
    let rows = [peaked(rng, SMALL_VOCAB), flat(rng, SMALL_VOCAB)];
    let penalised =
        ("greedy + penalties", Sampling { temperature: 0.0, repetition_penalty: 1.1, ..Sampling::default() }, None);
    for (name, sampling, top) in cases().into_iter().chain([penalised]) {
        let [peaked, flat] = rows.each_ref().map(|row| draw_us(row, &sampling, top));
        println!("| {name} | {peaked:.0} | {flat:.0} |");
    }
}

fn print_traffic(rng: &mut fastrand::Rng) {
    let names = cases().map(|case| case.0).join(" | ");
    println!("\nKiB that a rank receives (rounds), over {VOCAB} logits, half of the rows peaked and half flat:\n");
    println!("| Rows | Ranks | {names} | gather |\n{}|", "|--:".repeat(3 + cases().len()));
    let batch: Vec<_> = (0..128).map(|row| if row % 2 == 0 { peaked(rng, VOCAB) } else { flat(rng, VOCAB) }).collect();
    for (rows, ranks) in [(32, 2), (32, 4), (32, 8), (128, 2), (128, 4), (128, 8)] {
        let shape = shape(VOCAB, ranks, rows);
        let mut group = Group::new(shape);
        print!("| {rows} | {ranks} |");
        for (_, sampling, top) in cases() {
            (0..rows as u32).for_each(|slot| group.admit(&fresh(slot, &sampling)));
            let tasks: Vec<_> = (0..rows as u32).map(|slot| Task::Draw { slot, position: 0, top }).collect();
            let (_, traffic) = group.sample(&batch[..rows], &tasks);
            print!(" {:.1} ({}) |", traffic.bytes as f64 / 1024.0, traffic.rounds);
        }
        println!(" {} (1) |", rows * (ranks - 1) * shape.width * size_of::<f32>() / 1024);
    }
}

fn cases() -> [(&'static str, Sampling, Option<u32>); 5] {
    [
        ("greedy", Sampling { temperature: 0.0, ..Sampling::default() }, None),
        ("temperature", Sampling::default(), None),
        ("top-p 0.9", Sampling { top_p: 0.9, ..Sampling::default() }, None),
        ("top-k 50 + top-p 0.9", Sampling { top_k: 50, top_p: 0.9, ..Sampling::default() }, None),
        ("20 logprobs", Sampling::default(), Some(20)),
    ]
}

fn draw_us(row: &[f32], sampling: &Sampling, top: Option<u32>) -> f64 {
    let mut group = Group::new(shape(row.len(), 1, 1));
    group.admit(&fresh(0, sampling));
    best_us(|position| group.ranks[0].sample(black_box(row), row.len(), &[Task::Draw { slot: 0, position, top }], &[]))
}

fn best_us<T>(mut run: impl FnMut(u32) -> T) -> f64 {
    let time = |index| {
        let start = Instant::now();
        black_box(run(index));
        start.elapsed().as_secs_f64() * 1e6
    };
    (0..RUNS).map(time).fold(f64::INFINITY, f64::min)
}

/// A model that is fairly sure: a few dozen tokens stand far above the rest.
fn peaked(rng: &mut fastrand::Rng, vocab: usize) -> Vec<f32> {
    let mut row: Vec<_> = (0..vocab).map(|_| 2.5 * bell(rng)).collect();
    (0..40).for_each(|_| row[rng.usize(..vocab)] = rng.f32_inclusive() * 10.0 + 12.0);
    row
}

fn flat(rng: &mut fastrand::Rng, vocab: usize) -> Vec<f32> {
    (0..vocab).map(|_| 0.5 * bell(rng)).collect()
}
