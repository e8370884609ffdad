//! What is counted for one model: its requests, and its engine's steps.

use std::sync::Arc;

use parking_lot::Mutex;
use plimsoll_request::limits::BLOCK_TOKENS;
use plimsoll_request::{DraftStats, Stats, StepSizes};
use prometheus_client::encoding::{EncodeMetric, MetricEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};

use super::families::Families;
use super::requests::Histograms;
use crate::AdapterRegistry;
use crate::error::Interruption;

/// vLLM's values of `finished_reason`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FinishReason {
    Stop,
    Length,
    /// The client has left.
    Abort,
    /// The server has cut the request short.
    Error,
}

type Counters = Family<[(&'static str, &'static str); 1], Counter>;

pub struct ModelMetrics {
    pub name: String,
    pub requests: Arc<Histograms>,
    finished: Counters,
    interrupted: Counters,
    /// As of the last status line.
    pub(super) reported: Mutex<Stats>,
}

/// One model at one moment.
pub struct ModelReading<'a> {
    pub metrics: &'a ModelMetrics,
    pub adapters: &'a AdapterRegistry,
    pub stats: Stats,
    pub kv_blocks: u32,
    /// Requests that have not reached the engine: those that wait for a place, and those that wait for memory.
    pub unread: usize,
    pub deferred: usize,
}

#[derive(Debug)]
struct StepHistogram(StepSizes);

impl FinishReason {
    const ALL: [Self; 4] = [Self::Stop, Self::Length, Self::Abort, Self::Error];

    pub fn name(self) -> &'static str {
        ["stop", "length", "abort", "error"][self as usize]
    }
}

impl From<Interruption> for FinishReason {
    fn from(cause: Interruption) -> Self {
        if cause == Interruption::ClientLeft { Self::Abort } else { Self::Error }
    }
}

impl ModelMetrics {
    pub fn new(name: &str, max_model_len: usize) -> Self {
        // A series that appears with its first event hides that event from a rate.
        Self {
            name: name.to_owned(),
            requests: Arc::new(Histograms::new(max_model_len)),
            finished: counters("finished_reason", FinishReason::ALL.map(|reason| (reason.name(), 0))),
            interrupted: counters("cause", Interruption::ALL.map(|cause| (cause.name(), 0))),
            reported: Mutex::default(),
        }
    }

    pub fn finished(&self, reason: FinishReason, choices: usize) {
        self.finished.get_or_create(&[("finished_reason", reason.name())]).inc_by(choices as u64);
    }

    /// One request, of which this many choices had not ended.
    pub fn interrupted(&self, cause: Interruption, open_choices: usize) {
        self.interrupted.get_or_create(&[("cause", cause.name())]).inc();
        self.finished(cause.into(), open_choices);
    }
}

impl ModelReading<'_> {
    pub fn waiting(&self) -> u64 {
        self.stats.waiting + (self.unread + self.deferred) as u64
    }

    /// From 0 to 1. A model that pools has no cache.
    pub(super) fn cache_usage(&self) -> f64 {
        self.stats.kv_blocks_used as f64 / f64::from(self.kv_blocks.max(1))
    }

    pub(super) fn register(&self, families: &mut Families) {
        let Self { metrics, stats, .. } = self;
        self.register_gauges(families);
        let totals = [
            ("vllm:prompt_tokens", "Tokens of the prompts that reached the model", stats.prompt_tokens),
            ("vllm:prompt_tokens_cached", "Prompt tokens that were not computed", stats.prefix_hit_tokens),
            ("vllm:generation_tokens", "Tokens generated", stats.generated_tokens),
            ("vllm:num_preemptions", "Times that a sequence gave up its blocks", stats.preemptions),
            ("vllm:prefix_cache_queries", "Tokens looked for in the prefix cache", stats.prompt_tokens),
            ("vllm:prefix_cache_hits", "Tokens found there", stats.prefix_hit_tokens),
            ("plimsoll:model_swaps", "Times that it was loaded in another model's place", stats.swaps),
            ("plimsoll:tower_crops", "Crops of images that the vision tower has run", stats.tower_crops),
            ("plimsoll:tower_tokens", "Image tokens that it has made of them", stats.tower_tokens),
        ];
        for (name, help, value) in totals {
            families.register(name, help, ConstCounter::new(value));
        }
        let computed = stats.prompt_tokens - stats.prefix_hit_tokens;
        let sources = counters("source", [("local_compute", computed), ("local_cache_hit", stats.prefix_hit_tokens)]);
        families.register("vllm:prompt_tokens_by_source", "Prompt tokens, computed or cached", sources);
        families.register("vllm:request_success", "Choices that have ended", metrics.finished.clone());
        families.register("plimsoll:requests_interrupted", "Requests that were cut short", metrics.interrupted.clone());
        families.register("vllm:iteration_tokens_total", "Tokens of a step", StepHistogram(stats.steps));
        metrics.requests.register(families);
        super::adapters::register(families, self.adapters);
        if stats.drafts.max_tokens > 0 {
            register_drafts(families, &stats.drafts);
        }
    }

    fn register_gauges(&self, families: &mut Families) {
        let gauges = [
            ("vllm:num_requests_running", "Sequences that have a place in the steps", self.stats.running as f64),
            ("vllm:num_requests_waiting", "Sequences that wait for one", self.waiting() as f64),
            ("vllm:kv_cache_usage_perc", "The share of the KV cache in use, from 0 to 1", self.cache_usage()),
        ];
        for (name, help, value) in gauges {
            families.register(name, help, ConstGauge::new(value));
        }
        let (reasons, deferred) = (Family::<[(&str, &str); 1], Gauge>::default(), self.deferred as i64);
        reasons.get_or_create(&[("reason", "capacity")]).set(self.waiting() as i64 - deferred);
        reasons.get_or_create(&[("reason", "deferred")]).set(deferred);
        families.register(
            "vllm:num_requests_waiting_by_reason",
            "Those deferred wait for reply or image memory",
            reasons,
        );
        let (sleep, is_awake) = (Family::<[(&str, &str); 1], Gauge>::default(), self.stats.resident);
        for (name, holds) in [("awake", is_awake), ("weights_offloaded", false), ("discard_all", !is_awake)] {
            sleep.get_or_create(&[("sleep_state", name)]).set(holds.into());
        }
        families.register("vllm:engine_sleep_state", "A model is awake while its weights are in memory", sleep);
        let cache = Family::<[(&str, u64); 2], Gauge>::default();
        cache.get_or_create(&[("block_size", BLOCK_TOKENS as u64), ("num_gpu_blocks", self.kv_blocks.into())]).set(1);
        families.register("vllm:cache_config_info", "The size of the KV cache, on any device", cache);
    }
}

impl EncodeMetric for StepHistogram {
    fn encode(&self, mut encoder: MetricEncoder) -> std::fmt::Result {
        let StepSizes { steps, tokens } = self.0;
        let bounds = StepSizes::BOUNDS.into_iter().map(|bound| bound as f64).chain([f64::INFINITY]);
        let buckets = Vec::from_iter(bounds.zip(steps));
        encoder.encode_histogram::<NoLabelSet>(tokens as f64, steps.iter().sum(), &buckets, None)
    }

    fn metric_type(&self) -> MetricType {
        MetricType::Histogram
    }
}

fn counters(label: &'static str, values: impl IntoIterator<Item = (&'static str, u64)>) -> Counters {
    let counters = Counters::default();
    for (name, value) in values {
        counters.get_or_create(&[(label, name)]).inc_by(value);
    }
    counters
}

/// Every token of a draft is verified, so vLLM's two counts of them are the same here.
fn register_drafts(families: &mut Families, DraftStats { max_tokens, drafted, accepted }: &DraftStats) {
    let totals = [
        ("vllm:spec_decode_num_drafts", "Drafts that steps have verified", drafted[0]),
        ("vllm:spec_decode_num_draft_tokens", "Tokens of those drafts", drafted.iter().sum()),
        ("vllm:spec_decode_num_verified_tokens", "Draft tokens that were verified", drafted.iter().sum()),
        ("vllm:spec_decode_num_accepted_tokens", "Draft tokens that were accepted", accepted.iter().sum()),
    ];
    for (name, help, value) in totals {
        families.register(name, help, ConstCounter::new(value));
    }
    for (kind, counts) in [("verified", drafted), ("accepted", accepted)] {
        let positions = Family::<[(&str, usize); 1], Counter>::default();
        for (position, &count) in counts.iter().enumerate().take(*max_tokens) {
            positions.get_or_create(&[("position", position)]).inc_by(count);
        }
        let name = format!("vllm:spec_decode_num_{kind}_tokens_per_pos");
        families.register(&name, &format!("Draft tokens that were {kind}, by place in the draft"), positions);
    }
}
