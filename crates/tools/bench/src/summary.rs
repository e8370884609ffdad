//! What a run's replies add up to. Failed requests take part in no figure but the duration.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;

use crate::acceptance::Acceptance;
use crate::load::Load;
use crate::reply::{TimedReply, TokenCounts};

/// Chunks hold whole characters, so even a server that holds nothing back sends a few tokens together.
const TOKENS_PER_CHUNK_UNREMARKED: f64 = 1.05;
pub(crate) const SHARED_CHUNKS: &str = "so the time between chunks is not a token's.";
/// A thread that is woken on an idle machine is far less late than this.
const LATE: Duration = Duration::from_millis(20);

#[derive(Debug, Serialize)]
pub struct Summary {
    pub load: Load,
    pub duration_seconds: f64,
    pub completed: usize,
    pub failed: usize,
    /// The commonest first.
    pub failures: Vec<Failed>,
    /// Unknown unless every reply gives its usage.
    pub input_tokens: Option<usize>,
    pub output_tokens: usize,
    pub requests_per_second: f64,
    pub input_tokens_per_second: Option<f64>,
    pub output_tokens_per_second: f64,
    pub first_token_ms: Option<Spread>,
    /// Over each request's mean.
    pub per_output_token_ms: Option<Spread>,
    /// Over every gap, so stalls show here.
    pub between_chunks_ms: Option<Spread>,
    pub request_ms: Option<Spread>,
    /// Unknown unless the server's metrics have counted a draft.
    pub speculation: Option<Acceptance>,
    /// Where the figures do not measure the load that was asked for.
    pub caveats: Vec<String>,
}

#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct Failed {
    pub requests: usize,
    pub why: String,
}

/// Percentiles are by nearest rank, so each is a time that was seen.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Spread {
    pub median: f64,
    pub p99: f64,
    pub samples: usize,
}

impl Summary {
    pub(crate) fn new(load: Load, outcomes: Vec<Result<TimedReply, String>>, duration: Duration) -> Self {
        let (mut replies, mut reasons) = (Vec::new(), BTreeMap::new());
        for outcome in outcomes {
            match outcome {
                Ok(reply) => replies.push(reply),
                Err(why) => *reasons.entry(why).or_default() += 1,
            }
        }
        let mut failures: Vec<_> = reasons.into_iter().map(|(why, requests)| Failed { requests, why }).collect();
        failures.sort_by_key(|failed| Reverse(failed.requests));
        let input_tokens = total(&replies, |usage| usage.prompt_tokens);
        let output_tokens = replies.iter().map(TimedReply::tokens).sum();
        let rate = |count: usize| count as f64 / duration.as_secs_f64();
        let gaps = replies.iter().flat_map(|reply| reply.chunks.windows(2).map(|pair| pair[1] - pair[0]));
        Self {
            duration_seconds: duration.as_secs_f64(),
            completed: replies.len(),
            failed: load.requests - replies.len(),
            failures,
            input_tokens,
            output_tokens,
            requests_per_second: rate(replies.len()),
            input_tokens_per_second: input_tokens.map(rate),
            output_tokens_per_second: rate(output_tokens),
            first_token_ms: Spread::of(replies.iter().map(TimedReply::first_token)),
            per_output_token_ms: Spread::of(replies.iter().filter_map(TimedReply::per_token)),
            between_chunks_ms: Spread::of(gaps),
            request_ms: Spread::of(replies.iter().map(|reply| reply.finished)),
            speculation: None,
            caveats: lateness(&replies).into_iter().chain(caveats(&load, &replies, output_tokens)).collect(),
            load,
        }
    }
}

impl Spread {
    fn of(times: impl Iterator<Item = Duration>) -> Option<Self> {
        let mut times: Vec<_> = times.collect();
        times.sort_unstable();
        let ms = |percent: usize| times[(times.len() * percent).div_ceil(100) - 1].as_secs_f64() * 1e3;
        (!times.is_empty()).then(|| Self { median: ms(50), p99: ms(99), samples: times.len() })
    }
}

fn total(replies: &[TimedReply], count: impl Fn(TokenCounts) -> u32) -> Option<usize> {
    replies.iter().map(|reply| Some(count(reply.usage?) as usize)).sum()
}

fn lateness(replies: &[TimedReply]) -> Option<String> {
    let late = replies.iter().map(|reply| reply.sent).filter(|&sent| sent > LATE);
    Some(format!(
        "{} of {} requests were sent up to {} ms after they were due, because --max-concurrency was reached or this machine \
         was busy. Their latencies include that wait.",
        late.clone().count(),
        replies.len(),
        late.max()?.as_millis()
    ))
}

fn caveats(load: &Load, replies: &[TimedReply], tokens: usize) -> Vec<String> {
    let Some(cached) = total(replies, |usage| usage.cached_tokens) else {
        return vec![
            "The server does not report usage, so each chunk is counted as one token, which may be too few.".into(),
        ];
    };
    let mut caveats = Vec::new();
    let short = replies.iter().filter(|reply| reply.tokens() < load.output_tokens).count();
    if short > 0 {
        let cause = if load.ignore_eos { ": the server ignores ignore_eos, or its context is too short" } else { "" };
        caveats.push(format!(
            "{short} of {} answers ended before {} tokens{cause}. Only the tokens that came are counted.",
            replies.len(),
            load.output_tokens
        ));
    }
    let chunks: usize = replies.iter().map(|reply| reply.chunks.len()).sum();
    if tokens as f64 > chunks as f64 * TOKENS_PER_CHUNK_UNREMARKED {
        caveats.push(format!("{tokens} tokens came in {chunks} chunks, {SHARED_CHUNKS}"));
    }
    // Prompts share a chat template, and now and then their first word.
    if cached > replies.len() * load.input_tokens / 10 {
        caveats.push(format!(
            "{cached} input tokens came from the server's cache: a chat template, or a --seed that it has seen."
        ));
    }
    caveats
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_by_nearest_rank() {
        let spread = |count| Spread::of((1..=count).rev().map(Duration::from_secs)).map(|it| [it.median, it.p99]);
        assert_eq!([0, 1, 3, 200].map(spread), [None, Some([1e3; 2]), Some([2e3, 3e3]), Some([100e3, 198e3])]);
    }
}
