//! A plain sampler that sorts whole rows: the definition that the tests and the benchmark hold the real one to.
//!
//! It shares the noise and the rounding of weights with the real one, so their tokens must be equal, not just alike.

use std::cmp::Reverse;
use std::collections::HashMap;

use plimsoll_request::{Candidate, Logprobs, Sampling};

use crate::math::{Softmax, clean, key};
use crate::noise::Noise;
use crate::passes::TopToken;
use crate::settings::{DrawSettings, nucleus_mass};

/// The token that follows `prompt` and `output`.
pub fn draw(logits: &[f32], sampling: &Sampling, choice: u32, prompt: &[u32], output: &[u32]) -> u32 {
    let logits = adjust(logits, sampling, prompt, output);
    let kept = kept(&logits, sampling);
    let Some(scale) = DrawSettings::new(sampling, logits.len()).scale else { return kept[0] };
    let noise = Noise::new(sampling.seed, choice, (prompt.len() + output.len()) as u32);
    let score = |token: u32| f64::from(clean(logits[token as usize])) * f64::from(scale) + noise.gumbel(token);
    let scored = kept.into_iter().map(|token| (score(token), token));
    scored.max_by(|a, b| a.0.total_cmp(&b.0).then(b.1.cmp(&a.1))).map_or(0, |(_, token)| token)
}

/// The tokens that temperature, min-p, top-k and top-p leave, likeliest first. There is at least one.
pub fn kept(logits: &[f32], sampling: &Sampling) -> Vec<u32> {
    let settings = DrawSettings::new(sampling, logits.len());
    let mut sorted = sort(logits);
    let peak = sorted[0].logit();
    let Some(scale) = settings.scale.filter(|_| peak.is_finite()) else { return vec![sorted[0].token()] };
    let softmax = Softmax { peak, scale };
    let cut = |sorted: &mut Vec<TopToken>, floor| sorted.truncate(sorted.partition_point(|entry| entry.key() >= floor));
    cut(&mut sorted, settings.floor(softmax.peak));
    if let Some(&last) = settings.top_k.and_then(|top_k| sorted.get(top_k as usize - 1)) {
        cut(&mut sorted, last.key());
    }
    if let Some(top_p) = settings.top_p {
        let masses: Vec<u64> = sorted.iter().map(|entry| softmax.mass(entry.logit())).collect();
        let (wanted, mut sum) = (nucleus_mass(top_p, masses.iter().sum()), 0);
        let short = masses.iter().take_while(|&mass| {
            sum += mass;
            sum < wanted
        });
        let last = sorted[short.count()];
        cut(&mut sorted, last.key());
    }
    sorted.into_iter().map(TopToken::token).collect()
}

/// The raw distribution at `token`, with its rank, worked out in double precision.
pub fn logprobs(logits: &[f32], token: u32, top: usize) -> Logprobs {
    let sorted = sort(logits);
    let peak = f64::from(sorted[0].logit().max(f32::MIN));
    let sum: f64 = sorted.iter().map(|entry| (f64::from(entry.logit()) - peak).exp()).sum();
    let logprob = |logit: f32| ((f64::from(logit) - peak - sum.max(1.0).ln()) as f32).max(f32::MIN);
    let own = clean(logits[token as usize]);
    let candidate = |entry: &TopToken| Candidate { token: entry.token(), logprob: logprob(entry.logit()) };
    Logprobs {
        logprob: logprob(own),
        rank: 1 + sorted.partition_point(|entry| entry.key() > key(own)) as u32,
        top: sorted.iter().take(top).map(candidate).collect(),
    }
}

fn sort(logits: &[f32]) -> Vec<TopToken> {
    let mut entries: Vec<_> = logits.iter().enumerate().map(|(at, &logit)| TopToken::new(logit, at as u32)).collect();
    entries.sort_unstable_by_key(|&entry| Reverse(entry));
    entries
}

fn adjust(logits: &[f32], sampling: &Sampling, prompt: &[u32], output: &[u32]) -> Vec<f32> {
    let biases: HashMap<u32, f32> = sampling.logit_bias.iter().copied().collect();
    let masked = |token: u32| {
        let completes = |word: &Vec<u32>| word.strip_suffix(&[token]).is_some_and(|start| output.ends_with(start));
        let allowed = sampling.allowed_tokens.is_empty() || sampling.allowed_tokens.binary_search(&token).is_ok();
        let early = output.len() < sampling.min_tokens as usize && sampling.stop_tokens.contains(&token);
        !allowed || early || sampling.bad_words.iter().any(completes)
    };
    let adjust_one = |(&raw, token): (&f32, u32)| {
        let mut logit = raw + biases.get(&token).unwrap_or(&0.0);
        let count = output.iter().filter(|&&earlier| earlier == token).count();
        if count > 0 || prompt.contains(&token) {
            logit = if logit > 0.0 { logit / sampling.repetition_penalty } else { logit * sampling.repetition_penalty };
        }
        if count > 0 {
            logit = logit - sampling.frequency_penalty * count as f32 - sampling.presence_penalty;
        }
        if masked(token) { f32::NEG_INFINITY } else { logit }
    };
    logits.iter().zip(0..).map(adjust_one).collect()
}
