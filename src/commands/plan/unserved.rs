//! A model that Plimsoll cannot serve yet has no graph, so it gets only what any engine must store of it.

use plimsoll_cards::Card;
use plimsoll_cuda::CudaSizing;
use plimsoll_graph::CacheType;
use plimsoll_launch::{Machine, cuda};
use plimsoll_planner::{Bytes, Case, Cause, HostLedger, Known, Ledger, Line, LineName, RankLedger};
use plimsoll_vllm_forecast::footprint::{Footprint, LayerSizes, QuantFormat, Sharding, WeightSizes};
use serde_json::json;

use super::bars::{Bar, Bars};
use super::{Plan, Planned, gpu, verdict};
use crate::report::reason;

/// A step's buffers are not known, so a fit is close unless this share of the memory is spare.
const SPARE_SHARE: f64 = 0.1;

pub fn plan(
    name: &str,
    model: &Footprint,
    why: &plimsoll_families::Error,
    card: Option<&Card>,
    flags: &Plan,
) -> Planned {
    let options = crate::start::options(&flags.engine);
    let ranks = options.ranks.unwrap_or(1);
    let (mut ledger, cause) = match card {
        Some(card) => {
            let overheads = CudaSizing { card, graphs: false }.fixed_overheads(ranks, Case::Best);
            let budget = cuda::budget(card, options.cards, flags.shared.gpu_memory_used.0, options.memory_limit);
            ledger(model, budget.bytes(), &overheads.lines(), ranks, flags)
        }
        None => {
            let budget = options.memory_limit.unwrap_or_else(|| Machine::read().free_bytes());
            ledger(model, budget / ranks as u64, &[], ranks, flags)
        }
    };
    let counted = match model.cache_is_known() {
        true => "These are its weights and the cache of one sequence; a step's buffers come on top.",
        false => "These are its weights alone: the layout of its cache is unknown.",
    };
    ledger.notes = vec![counted.into(), format!("Plimsoll cannot serve this model yet: {why}.")];
    ledger.notes.extend(card.into_iter().flat_map(gpu::notes));
    let place = card.map_or("the CPU".into(), |card| cuda::cards(card, ranks));
    let heading = format!("{} on {place}, which Plimsoll cannot serve yet", name.escape_debug());
    let bars = Bar::of_ranks("any engine", &ledger);
    let mut json = json!(ledger);
    json["cause"] = json!(cause);
    let more = [json!(name), json!(false), json!(model.origin), json!(model.cache_is_known())];
    ["model", "servable", "sizes_from", "cache_is_known"].into_iter().zip(more).for_each(|(key, it)| json[key] = it);
    let text = text(&heading, &ledger, cause, &bars);
    let caveat = Some(match model.cache_is_known() {
        true => "Plimsoll cannot serve this model yet; only its weights and cache are counted.",
        false => "Plimsoll cannot serve this model yet; only its weights are counted.",
    });
    Planned { model: name.into(), heading, ledger, caveat, text, json, bars, curves: Vec::new(), plan: None }
}

/// `budget` is each rank's.
fn ledger(model: &Footprint, budget: u64, overheads: &[Line], ranks: usize, flags: &Plan) -> (Ledger, Option<Cause>) {
    let sharding = Sharding { tensor_ranks: ranks as u64, expert_ranks: ranks as u64, expert_parallel: false };
    let weights: u64 = model.decoder.tensors.iter().map(|tensor| tensor_bytes(tensor, sharding)).sum();
    let left = budget.saturating_sub(weights + Line::sum(overheads));
    let value_bytes = if flags.engine.bits.precision().cache == CacheType::Fp8 || model.fp8_cache { 1 } else { 2 };
    let cache = |context: u64| {
        let layers = model.decoder.layers.iter().filter(|_| model.cache_is_known());
        layers.map(|layer| layer_bytes(layer, context, ranks as u64, value_bytes)).fold(0, u64::saturating_add)
    };
    let halves = std::iter::successors(Some(model.max_context), |&context| (context > 2048).then_some(context / 2));
    let longest = halves.clone().find(|&context| cache(context) <= left).or(halves.last()).unwrap_or(1);
    let context = flags.engine.max_model_len.and_then(|it| it.0).map_or(longest, |context| context as u64);
    let mut lines = vec![Line::new(LineName::Weights, weights, Known::Estimated)];
    lines.extend(model.cache_is_known().then(|| Line::new(LineName::KvCache, cache(context), Known::Estimated)));
    lines.extend(overheads);
    let total = Line::sum(&lines);
    let cause = (total > budget).then_some(match left {
        0 if weights > budget => Cause::WeightsDoNotFit,
        0 => Cause::NoMemoryForCache,
        _ => Cause::MaxLenExceedsKv,
    });
    let sequences = if model.cache_is_known() { left as f64 / cache(context).max(1) as f64 } else { 0.0 };
    let is_unsure = !model.cache_is_known() || total as f64 > (1.0 - SPARE_SHARE) * budget as f64;
    let ledger = Ledger {
        engine: "plimsoll",
        fits: cause.is_none(),
        close: cause.is_none() && is_unsure,
        shortfall: total.saturating_sub(budget),
        total,
        memory_limit: budget,
        max_model_len: context as usize,
        max_num_seqs: 0,
        max_num_batched_tokens: 0,
        kv_tokens: (sequences * context as f64) as u64,
        max_concurrency: (sequences * 100.0).floor() / 100.0,
        ranks: vec![RankLedger { budget, total, lines, ..RankLedger::default() }; ranks],
        host: HostLedger { total: 0, lines: Vec::new() },
        fixes: Vec::new(),
        notes: Vec::new(),
    };
    (ledger, cause)
}

fn tensor_bytes(tensor: &WeightSizes, sharding: Sharding) -> u64 {
    let (format, shape) = (tensor.format.unwrap_or(QuantFormat::STORED), tensor.shape(sharding));
    format.value_bytes(shape) + format.scale_bytes(shape)
}

fn layer_bytes(layer: &LayerSizes, context: u64, ranks: u64, value_bytes: u64) -> u64 {
    let tokens = layer.cache.window().unwrap_or(context).min(context);
    let state = layer.state.map_or(0, |it| 2 * it.convolution + it.recurrent * if it.recurrent_in_f32 { 4 } else { 2 });
    (layer.cache.values_per_token(ranks) * value_bytes).saturating_mul(tokens).saturating_add(state / ranks)
}

fn text(heading: &str, ledger: &Ledger, cause: Option<Cause>, bars: &[Bar]) -> String {
    let mut rows = vec![format!("{heading}\n")];
    rows.extend((ledger.ranks.len() > 1).then(|| format!("  each of {} ranks", ledger.ranks.len())));
    let holds = format!("  a context of {}; room for {} such", ledger.max_model_len, ledger.max_concurrency);
    rows.extend(ledger.ranks[0].lines.iter().map(|line| {
        format!(
            "  {:<14}{:>11}{}",
            line.name,
            Bytes(line.bytes),
            if line.name == LineName::KvCache { &*holds } else { "" }
        )
    }));
    let (total, limit, short) = (Bytes(ledger.total), Bytes(ledger.memory_limit), Bytes(ledger.shortfall));
    rows.push(format!("  {:<14}{total:>11}  of {limit}; every line is an estimate\n\n{}", "total", Bars(bars)));
    let why = cause.map(|cause| format!(" The cause: {}. It is {short} short.", reason(cause, ledger)));
    rows.push(format!("{}{}", verdict(ledger), why.unwrap_or_default()));
    rows.extend(ledger.notes.iter().cloned());
    rows.join("\n") + "\n"
}
