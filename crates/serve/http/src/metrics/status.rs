//! The status line, for each model that has had work since the last.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use super::ModelReading;
use crate::state::State;

pub async fn log_status(state: &State) -> Infallible {
    let Some(period) = state.config.status_period else { return std::future::pending().await };
    loop {
        let start = Instant::now();
        tokio::time::sleep(period).await;
        for model in state.model_readings() {
            log_model(&model, start.elapsed());
        }
    }
}

/// Rates and shares are over `time`.
fn log_model(model: &ModelReading, time: Duration) {
    let (now, before) = (&model.stats, std::mem::replace(&mut *model.metrics.reported.lock(), model.stats));
    if now.steps == before.steps && now.running + model.waiting() == 0 {
        return;
    }
    let tenths = |value: f64| (value * 10.0).round() / 10.0;
    let rate = |tokens: u64| tenths(tokens as f64 / time.as_secs_f64());
    let percent = |part: u64, whole: u64| (whole > 0).then(|| tenths(100.0 * part as f64 / whole as f64));
    let growth = |now: &[u64], before: &[u64]| now.iter().sum::<u64>().saturating_sub(before.iter().sum());
    let prompt_tokens = now.prompt_tokens.saturating_sub(before.prompt_tokens);
    tracing::info!(
        model = model.metrics.name,
        running = now.running,
        waiting = model.waiting(),
        prompt_tokens_per_s = rate(prompt_tokens),
        completion_tokens_per_s = rate(now.generated_tokens.saturating_sub(before.generated_tokens)),
        kv_cache_percent = tenths(100.0 * model.cache_usage()),
        prefix_hit_percent = percent(now.prefix_hit_tokens.saturating_sub(before.prefix_hit_tokens), prompt_tokens),
        draft_accepted_percent = percent(
            growth(&now.drafts.accepted, &before.drafts.accepted),
            growth(&now.drafts.drafted, &before.drafts.drafted)
        ),
        preemptions = Some(now.preemptions.saturating_sub(before.preemptions)).filter(|&count| count > 0),
        "status"
    );
}
