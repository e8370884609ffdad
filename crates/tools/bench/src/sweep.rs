//! Runs of one kind of request at several levels of load, and the curves that they make.

use serde::Serialize;

use crate::summary::{SHARED_CHUNKS, Spread, Summary};

#[derive(Debug, Serialize)]
pub struct Sweep {
    pub runs: Vec<Summary>,
}

/// One latency against throughput.
pub(crate) struct Curve {
    pub title: &'static str,
    pub points: Vec<Point>,
}

pub(crate) struct Point {
    pub level: String,
    pub tokens_per_second: f64,
    pub ms: Spread,
}

/// From zero, in round steps.
pub(crate) struct Axis {
    step: f64,
    steps: usize,
}

pub(crate) const THROUGHPUT: &str = "output tokens per second";

impl Sweep {
    fn varies_rate(&self) -> bool {
        self.runs.iter().all(|run| run.load.clients == self.runs[0].load.clients)
            && self.runs.iter().any(|run| run.load.request_rate.is_some())
    }

    pub(crate) fn level_name(&self) -> &'static str {
        if self.varies_rate() { "request rate" } else { "concurrency" }
    }

    pub(crate) fn level(&self, run: &Summary) -> String {
        match self.varies_rate() {
            true => run.load.request_rate.unwrap_or(f64::INFINITY).to_string(),
            // Clients beyond the requests had nothing to send.
            false => run.load.clients.min(run.load.requests).to_string(),
        }
    }

    /// The limit that every run shares, if it has one, as a clause.
    pub(crate) fn shared_limit(&self) -> Option<String> {
        let load = &self.runs.first()?.load;
        if self.varies_rate() {
            let is_reachable = self.runs.iter().any(|run| run.load.requests > load.clients);
            is_reachable.then(|| format!("at most {} at a time", load.clients))
        } else {
            load.request_rate.map(|rate| format!("{rate} requests a second"))
        }
    }

    /// Those that have a point. A run in which every request failed has none.
    pub(crate) fn curves(&self) -> Vec<Curve> {
        let curve = |title, latency: fn(&Summary) -> Option<Spread>| {
            let point = |run| {
                Some(Point {
                    level: self.level(run),
                    tokens_per_second: run.output_tokens_per_second,
                    ms: latency(run)?,
                })
            };
            Curve { title, points: self.runs.iter().filter_map(point).collect() }
        };
        let curves = [
            curve("To the first token", |run| run.first_token_ms),
            curve("Per output token", |run| run.per_output_token_ms),
            curve("Whole request", |run| run.request_ms),
        ];
        curves.into_iter().filter(|curve| !curve.points.is_empty()).collect()
    }

    /// A heading, and then a row for each run.
    pub(crate) fn table(&self) -> Vec<Vec<String>> {
        let heading = [
            self.level_name(),
            "failed",
            "requests/s",
            "tokens/s",
            "first token",
            "per token",
            "request",
            "accepted",
            "tokens/step",
        ];
        let columns = heading.len() - if self.has_drafts() { 0 } else { 2 };
        let spread =
            |ms: Option<Spread>| ms.map_or("-".into(), |ms| format!("{} / {}", short(ms.median), short(ms.p99)));
        let row = |run: &Summary| {
            [
                self.level(run),
                format!("{} of {}", run.failed, run.load.requests),
                format!("{:.2}", run.requests_per_second),
                format!("{:.1}", run.output_tokens_per_second),
                spread(run.first_token_ms),
                spread(run.per_output_token_ms),
                spread(run.request_ms),
                run.speculation.map_or("-".into(), |it| format!("{:.1}%", 100.0 * it.accepted_share)),
                run.speculation.map_or("-".into(), |it| format!("{:.2}", it.tokens_per_step)),
            ]
        };
        let rows = [heading.map(String::from)].into_iter().chain(self.runs.iter().map(row));
        rows.map(|row| row[..columns].to_vec()).collect()
    }

    /// What the table's columns mean.
    pub(crate) fn legend(&self) -> String {
        let drafts = " Accepted is the share of draft tokens, and tokens/step is the mean of the steps with a draft.";
        format!("Latencies are in ms: median / p99.{}", if self.has_drafts() { drafts } else { "" })
    }

    fn has_drafts(&self) -> bool {
        self.runs.iter().any(|run| run.speculation.is_some())
    }

    /// Each run's commonest failure, and its caveats.
    pub(crate) fn remarks(&self) -> Vec<String> {
        let mut remarks = Vec::new();
        for run in &self.runs {
            let failure = run.failures.first().map(|failed| format!("{} × {}", failed.requests, failed.why));
            let place = format!("At {} {}", self.level_name(), self.level(run));
            // A sweep does not show the time between chunks.
            let caveats = run.caveats.iter().filter(|caveat| !caveat.ends_with(SHARED_CHUNKS));
            remarks.extend(failure.iter().chain(caveats).map(|remark| format!("{place}: {remark}")));
        }
        remarks
    }
}

impl Axis {
    pub fn over(values: impl Iterator<Item = f64>) -> Self {
        let most = values.fold(1e-3, f64::max);
        let power = 10f64.powf((most / 5.0).log10().floor());
        let step = [1.0, 2.0, 5.0].into_iter().find(|times| times * power * 5.0 >= most).unwrap_or(10.0) * power;
        Self { step, steps: (most / step).ceil() as usize }
    }

    /// From 0 to 1.
    pub fn place(&self, value: f64) -> f64 {
        (value / (self.step * self.steps as f64)).clamp(0.0, 1.0)
    }

    /// Each one's place and label.
    pub fn ticks(&self) -> impl Iterator<Item = (f64, String)> {
        let (step, steps, decimals) = (self.step, self.steps, -self.step.log10().floor().min(0.0) as usize);
        (0..=steps).map(move |tick| (tick as f64 / steps as f64, format!("{:.decimals$}", tick as f64 * step)))
    }
}

/// Three digits, or all that come before the point.
pub(crate) fn short(value: f64) -> String {
    format!("{value:.0$}", usize::from(value < 100.0) + usize::from(value < 10.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_axis_ends_at_a_round_number_past_its_values() {
        let labels = |most| Vec::from_iter(Axis::over([most].into_iter()).ticks().map(|(_, label)| label)).join(" ");
        assert_eq!([0.7, 50.0, 1234.0].map(labels), ["0.0 0.2 0.4 0.6 0.8", "0 10 20 30 40 50", "0 500 1000 1500"]);
        assert_eq!(Axis::over([0.0].into_iter()).place(0.0), 0.0);
    }
}
