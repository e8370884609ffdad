//! Each request's sizes and times. They are taken as the engine sends its events, so a slow reader cannot skew them.

use std::sync::Arc;
use std::time::Instant;

use plimsoll_request::{Event, Request, Sink};
use prometheus_client::metrics::histogram::Histogram;

use super::families::Families;

#[derive(Clone, Copy)]
enum Series {
    FirstToken,
    BetweenTokens,
    PerToken,
    Whole,
    Queue,
    Inference,
    Prefill,
    Decode,
    PromptTokens,
    GeneratedTokens,
    Choices,
    MaxTokens,
    LongestChoice,
    ComputedTokens,
}

/// vLLM's, so that one query can add up both kinds of server.
#[derive(Clone, Copy)]
enum Buckets {
    Fixed(&'static [f64]),
    /// 1, 2, 5, 10 and so on, up to the context's length.
    Tokens,
}

const FIRST_TOKEN: Buckets = Buckets::Fixed(&[
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0, 20.0, 40.0, 80.0,
    160.0, 640.0, 2560.0,
]);
const TOKEN_TIME: Buckets = Buckets::Fixed(&[
    0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0, 20.0, 40.0, 80.0,
]);
const REQUEST_TIME: Buckets = Buckets::Fixed(&[
    0.3, 0.5, 0.8, 1.0, 1.5, 2.0, 2.5, 5.0, 10.0, 15.0, 20.0, 30.0, 40.0, 50.0, 60.0, 120.0, 240.0, 480.0, 960.0,
    1920.0, 7680.0,
]);

/// In the order of [`Series`].
const SERIES: [(&str, &str, Buckets); 14] = [
    ("vllm:time_to_first_token_seconds", "From arrival to the first token", FIRST_TOKEN),
    ("vllm:inter_token_latency_seconds", "From one token of a request's first choice to the next", TOKEN_TIME),
    ("vllm:request_time_per_output_token_seconds", "A request's mean time between tokens", TOKEN_TIME),
    ("vllm:e2e_request_latency_seconds", "From arrival to the last token", REQUEST_TIME),
    ("vllm:request_queue_time_seconds", "From arrival to the first step", REQUEST_TIME),
    ("vllm:request_inference_time_seconds", "From the first step to the last token", REQUEST_TIME),
    ("vllm:request_prefill_time_seconds", "From the first step to the first token", REQUEST_TIME),
    ("vllm:request_decode_time_seconds", "From the first token to the last", REQUEST_TIME),
    ("vllm:request_prompt_tokens", "Tokens of a prompt", Buckets::Tokens),
    ("vllm:request_generation_tokens", "Tokens of all a prompt's choices", Buckets::Tokens),
    ("vllm:request_params_n", "Choices asked for", Buckets::Fixed(&[1.0, 2.0, 5.0, 10.0, 20.0])),
    ("vllm:request_params_max_tokens", "Tokens allowed for each choice", Buckets::Tokens),
    ("vllm:request_max_num_generation_tokens", "Tokens of a prompt's longest choice", Buckets::Tokens),
    ("vllm:request_prefill_kv_computed_tokens", "Tokens of a prompt that were not cached", Buckets::Tokens),
];

pub struct Histograms([Histogram; SERIES.len()]);

impl Histograms {
    pub fn new(max_model_len: usize) -> Self {
        let counts = (0..).flat_map(|power| [1, 2, 5].map(|step| step * 10u64.pow(power)));
        let counts = counts.take_while(|&count| count <= max_model_len as u64).map(|count| count as f64);
        Self(SERIES.map(|(_, _, buckets)| match buckets {
            Buckets::Fixed(bounds) => Histogram::new(bounds.iter().copied()),
            Buckets::Tokens => Histogram::new(counts.clone()),
        }))
    }

    pub(super) fn register(&self, families: &mut Families) {
        for ((name, help, _), histogram) in SERIES.into_iter().zip(&self.0) {
            families.register(name, help, histogram.clone());
        }
    }

    pub fn longest_choice(&self, tokens: usize) {
        self.observe(Series::LongestChoice, tokens as f64);
    }

    /// Passes a request's events on to `sink`.
    pub fn watch(self: &Arc<Self>, request: &Request, arrived: Instant, sink: Box<dyn Sink>) -> Box<dyn Sink> {
        self.observe(Series::Choices, request.choices.into());
        self.observe(Series::MaxTokens, request.max_tokens.into());
        self.watch_prompt(request.prompt.len(), arrived, sink)
    }

    /// The same for any kind of request.
    pub fn watch_prompt(self: &Arc<Self>, tokens: usize, arrived: Instant, sink: Box<dyn Sink>) -> Box<dyn Sink> {
        self.observe(Series::PromptTokens, tokens as f64);
        let (histograms, [started, first, last]) = (self.clone(), [arrived; 3]);
        let (prompt_tokens, tokens) = (tokens as u32, [0; 2]);
        Box::new(Watch { histograms, arrived, started, first, last, prompt_tokens, tokens, has_pooled: false, sink })
    }

    fn observe(&self, series: Series, value: f64) {
        self.0[series as usize].observe(value);
    }

    fn span(&self, series: Series, from: Instant, to: Instant) {
        self.observe(series, (to - from).as_secs_f64());
    }
}

struct Watch {
    histograms: Arc<Histograms>,
    arrived: Instant,
    started: Instant,
    /// When the first choice got its first token, and its latest.
    first: Instant,
    last: Instant,
    prompt_tokens: u32,
    /// Of the first choice, and of the others.
    tokens: [u64; 2],
    has_pooled: bool,
    sink: Box<dyn Sink>,
}

impl Sink for Watch {
    fn send(&mut self, event: Event) {
        match event {
            Event::Started { cached_tokens } => {
                self.histograms.observe(Series::ComputedTokens, (self.prompt_tokens - cached_tokens).into());
                self.started = Instant::now();
                self.histograms.span(Series::Queue, self.arrived, self.started);
            }
            Event::Token { choice: 0, .. } => self.time_token(),
            Event::Token { .. } => self.tokens[1] += 1,
            Event::Pooled(_) => self.has_pooled = true,
            _ => {}
        }
        self.sink.send(event);
    }
}

impl Watch {
    fn time_token(&mut self) {
        let now = Instant::now();
        if self.tokens[0] == 0 {
            self.first = now;
            self.histograms.span(Series::FirstToken, self.arrived, now);
            self.histograms.span(Series::Prefill, self.started, now);
        } else {
            self.histograms.span(Series::BetweenTokens, self.last, now);
        }
        self.last = now;
        self.tokens[0] += 1;
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let (now, histograms, [own, others]) = (Instant::now(), &self.histograms, self.tokens);
        histograms.observe(Series::GeneratedTokens, (own + others) as f64);
        histograms.span(Series::Whole, self.arrived, now);
        if own > 0 || self.has_pooled {
            histograms.span(Series::Inference, self.started, now);
        }
        if own > 0 {
            histograms.span(Series::Decode, self.first, now);
        }
        if own > 1 {
            histograms.observe(Series::PerToken, (self.last - self.first).as_secs_f64() / (own - 1) as f64);
        }
    }
}
