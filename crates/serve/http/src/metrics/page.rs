//! The page, from the engine's counters, the front end's, and the ledger.

use std::sync::Arc;

use plimsoll_request::DraftStats;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;
use serde_json::Value;

use super::Exposition;
use crate::reply::Pieces;
use crate::state::State;

pub fn page(state: Arc<State>, format: Exposition) -> Pieces {
    Pieces::new(move |out| async move {
        let _turn = state.metrics.scrape.lock().await;
        let labels = [("model_name".into(), state.model_name().to_owned().into()), ("engine".into(), "0".into())];
        let (mut registry, mut text) = (Registry::with_labels(labels.into_iter()), String::new());
        register_engine(&mut registry, &state);
        state.metrics.requests.register(&mut registry);
        register_memory(&mut registry, &state.memory());
        prometheus_client::encoding::text::encode(&mut text, &registry).expect("a string takes any text");
        for line in format.lines(&text) {
            out.raw(&line);
            out.pause().await;
        }
    })
}

fn register_engine(registry: &mut Registry, state: &State) {
    let (stats, metrics) = (state.engine.stats(), &state.metrics);
    let used_share = stats.kv_blocks_used as f64 / f64::from(state.config.kv_blocks);
    let gauges = [
        ("vllm:num_requests_running", "Sequences that have a place in the steps", stats.running as f64),
        ("vllm:num_requests_waiting", "Sequences that wait for one", state.waiting(&stats) as f64),
        ("vllm:kv_cache_usage_perc", "The share of the KV cache that sequences hold, from 0 to 1", used_share),
        ("plimsoll:open_requests", "Requests in any stage, from upload to reply", state.places.open() as f64),
    ];
    gauges.into_iter().for_each(|(name, help, value)| registry.register(name, help, ConstGauge::new(value)));
    let counters = [
        ("vllm:prompt_tokens", "Tokens of the prompts that reached the model", stats.prompt_tokens),
        ("vllm:prompt_tokens_cached", "Prompt tokens that were not computed", stats.prefix_hit_tokens),
        ("vllm:generation_tokens", "Tokens generated", stats.generated_tokens),
        ("vllm:num_preemptions", "Times that a sequence gave up its pages", stats.preemptions),
        ("vllm:prefix_cache_queries", "Tokens looked for in the prefix cache", stats.prompt_tokens),
        ("vllm:prefix_cache_hits", "Tokens found there", stats.prefix_hit_tokens),
        ("plimsoll:helper_exits", "Helper processes that have ended", state.fences().map(|it| it.endings()).sum()),
    ];
    counters.into_iter().for_each(|(name, help, value)| registry.register(name, help, ConstCounter::new(value)));
    registry.register("vllm:request_success", "Choices that ran to their end", metrics.finished.clone());
    registry.register("plimsoll:http_responses", "Replies that were started", metrics.answered.clone());
    if stats.drafts.max_tokens > 0 {
        register_drafts(registry, &stats.drafts);
    }
}

fn register_drafts(registry: &mut Registry, DraftStats { max_tokens, drafted, accepted }: &DraftStats) {
    let counters = [
        ("vllm:spec_decode_num_drafts", "Drafts that steps have verified", drafted[0]),
        ("vllm:spec_decode_num_draft_tokens", "Tokens of those drafts", drafted.iter().sum()),
        ("vllm:spec_decode_num_accepted_tokens", "Those of them that were accepted", accepted.iter().sum()),
    ];
    for (name, help, value) in counters {
        registry.register(name, help, ConstCounter::new(value));
    }
    let positions = Family::<[(&str, usize); 1], Counter>::default();
    for (position, &count) in accepted.iter().enumerate().take(*max_tokens) {
        positions.get_or_create(&[("position", position)]).inc_by(count);
    }
    registry.register("vllm:spec_decode_num_accepted_tokens_per_pos", "The same, by place in the draft", positions);
}

/// From the body of `GET /memory`, so that the two agree.
fn register_memory(registry: &mut Registry, memory: &Value) {
    fn items(list: &Value) -> impl Iterator<Item = &Value> {
        list.as_array().into_iter().flatten()
    }
    let ledger = Family::<[(&str, String); 3], Gauge>::default();
    let ranks = items(&memory["ranks"]).enumerate().map(|(rank, lines)| (rank.to_string(), lines));
    for (rank, part) in ranks.chain([("host".to_owned(), &memory["host"])]) {
        for line in items(&part["lines"]) {
            let text = |key: &str| line[key].as_str().unwrap_or_default().to_owned();
            let labels = [("rank", rank.clone()), ("line", text("name")), ("known", text("known"))];
            ledger.get_or_create(&labels).set(line["bytes"].as_i64().unwrap_or(0));
        }
    }
    registry.register("plimsoll:ledger_bytes", "The plan's lines", ledger);
    let lost = memory["measured"]["log_lines_lost"].as_u64().unwrap_or(0);
    registry.register("plimsoll:log_lines_lost", "Lines that standard error did not take", ConstCounter::new(lost));
    let measured = [("resident_bytes", "What the process holds now"), ("peak_bytes", "The most that it has held")];
    for (name, help) in measured {
        if let Some(bytes) = memory["measured"][name].as_i64() {
            registry.register(format!("plimsoll:{name}"), help, ConstGauge::new(bytes));
        }
    }
}
