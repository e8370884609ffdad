//! What is counted for the server as a whole.

use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use serde_json::Value;
use tokio::sync::Mutex;

use super::families::Families;

#[derive(Default)]
pub struct ServerMetrics {
    answered: Family<[(&'static str, u16); 1], Counter>,
    /// The budget has room for one page at a time.
    pub(super) scrape: Mutex<()>,
}

impl ServerMetrics {
    pub fn answered(&self, status: u16) {
        self.answered.get_or_create(&[("status", status)]).inc();
    }

    /// `memory` is the body of `GET /memory`, so that the two agree.
    pub(super) fn register(&self, families: &mut Families, open_requests: usize, helper_exits: u64, memory: &Value) {
        families.register("plimsoll:helper_exits", "Helper processes that have ended", ConstCounter::new(helper_exits));
        let open = ConstGauge::new(open_requests as f64);
        families.register("plimsoll:open_requests", "Requests in any stage, from upload to reply", open);
        families.register("plimsoll:http_responses", "Replies that were started", self.answered.clone());
        let lost = ConstCounter::new(memory["measured"]["log_lines_lost"].as_u64().unwrap_or(0));
        families.register("plimsoll:log_lines_lost", "Lines that standard error did not take", lost);
        register_memory(families, memory);
    }
}

fn register_memory(families: &mut Families, memory: &Value) {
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
    families.register("plimsoll:ledger_bytes", "The plan's lines", ledger);
    let sizes = [
        ("plimsoll:memory_limit_bytes", "What the plan may take: in all, or of each GPU", &memory["memory_limit"]),
        ("plimsoll:planned_bytes", "What it takes of that", &memory["total"]),
        ("plimsoll:resident_bytes", "What the process holds now", &memory["measured"]["resident_bytes"]),
        ("plimsoll:peak_bytes", "The most that it has held", &memory["measured"]["peak_bytes"]),
    ];
    for (name, help, bytes) in sizes {
        if let Some(bytes) = bytes.as_i64() {
            families.register(name, help, ConstGauge::new(bytes));
        }
    }
}
