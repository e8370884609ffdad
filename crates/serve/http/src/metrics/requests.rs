//! Each request's sizes and times. They are taken as the engine sends its events, so a slow reader cannot skew them.

use std::sync::Arc;
use std::time::Instant;

use plimsoll_request::{Event, Request, Sink};
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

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
}

/// In the order of [`Series`].
const SERIES: [(&str, &str); 12] = [
    ("vllm:time_to_first_token_seconds", "From arrival to the first token"),
    ("vllm:inter_token_latency_seconds", "From one token of a request's first choice to the next"),
    ("vllm:request_time_per_output_token_seconds", "A request's mean of that"),
    ("vllm:e2e_request_latency_seconds", "From arrival to the last token"),
    ("vllm:request_queue_time_seconds", "From arrival to the first step"),
    ("vllm:request_inference_time_seconds", "From the first step to the last token"),
    ("vllm:request_prefill_time_seconds", "From the first step to the first token"),
    ("vllm:request_decode_time_seconds", "From the first token to the last"),
    ("vllm:request_prompt_tokens", "Tokens of a prompt"),
    ("vllm:request_generation_tokens", "Tokens of all its choices"),
    ("vllm:request_params_n", "Choices asked for"),
    ("vllm:request_params_max_tokens", "Tokens allowed for each"),
];

pub struct Histograms([Histogram; SERIES.len()]);

impl Histograms {
    /// Buckets go 1, 2, 5, 10: from a millisecond for times, and from 1 for counts.
    pub fn new() -> Self {
        let steps = || (0..7).flat_map(|power| [1, 2, 5].map(|step| f64::from(step * 10u32.pow(power))));
        let unit = |name: &str| if name.ends_with("_seconds") { 1000.0 } else { 1.0 };
        Self(SERIES.map(|(name, _)| Histogram::new(steps().map(|bound| bound / unit(name)))))
    }

    pub fn register(&self, registry: &mut Registry) {
        for ((name, help), histogram) in SERIES.into_iter().zip(&self.0) {
            registry.register(name, help, histogram.clone());
        }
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
        Box::new(Watch { histograms, arrived, started, first, last, tokens: [0; 2], has_pooled: false, sink })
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
    /// Of the first choice, and of the others.
    tokens: [u64; 2],
    has_pooled: bool,
    sink: Box<dyn Sink>,
}

impl Sink for Watch {
    fn send(&mut self, event: Event) {
        match event {
            Event::Started { .. } => {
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
