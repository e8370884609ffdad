//! Mutated logs give some answer, and it is safe to print.

use plimsoll_doctor::UserHints;
use serde_json::Value;

use crate::{cases, checks, forms};

const SPLINTERS: [&str; 14] = [
    "\x1b]0;title\x07",
    "\x1b[2J",
    "\u{9b}",
    "\u{202e}",
    "\\u001b",
    "é█",
    "\r",
    "\n",
    "\0",
    "-",
    "0",
    "99999999999999999999999",
    "(Worker é pid=1) ",
    "'$(x)",
];

fn mutate(log: &mut Vec<u8>, other: &[u8], random: &mut fastrand::Rng) {
    let start = random.usize(..=log.len());
    let end = (start + random.usize(..40)).min(log.len());
    match random.u8(..5) {
        0 => drop(log.drain(start..end)),
        1 => log[start..end].fill_with(|| random.u8(..)),
        2 => drop(log.splice(start..start, other[random.usize(..=other.len())..].iter().copied())),
        _ => drop(log.splice(start..start, SPLINTERS[random.usize(..SPLINTERS.len())].bytes())),
    }
}

fn is_printable(value: &Value) -> bool {
    match value {
        Value::String(text) => text.len() < 1000 && !text.chars().any(|c| c.is_control() || c == '\u{202e}'),
        Value::Array(items) => items.iter().all(is_printable),
        Value::Object(fields) => fields.values().all(is_printable),
        _ => true,
    }
}

#[test]
fn mutated_logs_never_panic_or_reach_the_terminal() {
    let logs: Vec<_> = cases::all().iter().flat_map(|(_, log)| forms::forms(log)).map(|(_, saved)| saved).collect();
    let seeds = std::env::var("FUZZ_SEEDS").map_or(300, |count| count.parse().expect("a count"));
    for seed in 0..seeds {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut log = logs[random.usize(..logs.len())].clone();
        for _ in 0..random.usize(1..30) {
            mutate(&mut log, &logs[random.usize(..logs.len())], &mut random);
        }
        let answer = std::panic::catch_unwind(|| {
            // A mutation may take the byte-order mark, and such a log is refused.
            let Ok(mut diagnosis) = plimsoll_doctor::diagnose(&log[..]) else { return Value::Null };
            diagnosis.check(&UserHints::default(), || Ok(checks::config(32)));
            serde_json::json!(diagnosis)
        });
        assert!(answer.is_ok_and(|answer| is_printable(&answer)), "seed {seed}");
    }
}
