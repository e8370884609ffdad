//! The series by which gateways route requests to the server that has their adapter at hand.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use plimsoll_request::Adapter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;

use super::families::Families;
use crate::AdapterRegistry;
use crate::state::unix_seconds;

/// As in vLLM, its value is the time, so that a reader can tell the newest of its series.
pub fn register(families: &mut Families, adapters: &AdapterRegistry) {
    if adapters.slots == 0 {
        return;
    }
    let names = |requests: fn(&Adapter) -> &AtomicU32| {
        Vec::from_iter(adapters.all().filter(|it| requests(it).load(Relaxed) > 0).map(|it| it.name.clone())).join(",")
    };
    let labels = [
        ("max_lora", adapters.slots.to_string()),
        ("running_lora_adapters", names(|adapter| &adapter.running)),
        ("waiting_lora_adapters", names(|adapter| &adapter.waiting)),
    ];
    let info = Family::<[(&str, String); 3], Gauge>::default();
    info.get_or_create(&labels).set(unix_seconds() as i64);
    families.register("vllm:lora_requests_info", "The adapters of open requests, with a slot and without", info);
}
