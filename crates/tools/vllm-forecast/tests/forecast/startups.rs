use plimsoll_planner::GIB;
use plimsoll_vllm_forecast::ForecastCause;
use plimsoll_vllm_forecast::{Forecast, StartupPhase, VllmSetup};
use serde_json::json;

use crate::{dense, gib, model, recurrent, setup, sparse, windowed};

fn forecast(card: &str, version: &str, flags: &str) -> Forecast {
    setup(&dense(), card, version, flags).forecast().unwrap()
}

#[test]
fn defaults_follow_the_version_and_the_card() {
    let cases = [
        ("H100", "0.6.3", (0.9, 32768, 256)),
        ("H100", "0.11", (0.9, 8192, 1024)),
        ("A100 80GB", "0.20", (0.92, 2048, 256)),
        ("B200", "0.35", (1.0, 16384, 1024)),
    ];
    for (card, version, defaults) in cases {
        let Forecast { ledger, gpu_memory_utilization, .. } = forecast(card, version, "");
        assert_eq!((gpu_memory_utilization, ledger.max_num_batched_tokens, ledger.max_num_seqs), defaults);
    }
}

#[test]
fn each_failure_has_its_phase() {
    let cases = [
        (
            "H100",
            "0.19",
            "--gpu-memory-utilization 0.999",
            StartupPhase::FreeMemoryCheck,
            ForecastCause::UtilizationAboveFree,
        ),
        ("RTX 3070", "0.35", "", StartupPhase::Loading, ForecastCause::WeightsDoNotFit),
        (
            "RTX 5080",
            "0.29",
            "--gpu-memory-utilization 0.96",
            StartupPhase::ProfileRun,
            ForecastCause::CompileAutotuneOom,
        ),
        ("RTX 5080", "0.11", "", StartupPhase::ProfileRun, ForecastCause::ProfileRunOom),
        ("L4", "0.19", "--gpu-memory-utilization 0.6", StartupPhase::Cache, ForecastCause::NoMemoryForCache),
        ("L4", "0.19", "--gpu-memory-utilization 0.75", StartupPhase::Cache, ForecastCause::MaxLenExceedsKv),
        ("L4", "0.19", "--kv-cache-memory 9G", StartupPhase::Cache, ForecastCause::KvAllocationOom),
        ("L4", "0.19", "--kv-cache-memory 7.2G", StartupPhase::Graphs, ForecastCause::GraphCaptureOom),
        ("H100", "0.11", "--gpu-memory-utilization 0.99", StartupPhase::WarmUp, ForecastCause::SamplerWarmupOom),
    ];
    for (card, version, flags, phase, cause) in cases {
        let forecast = forecast(card, version, flags);
        assert_eq!((forecast.phase, forecast.cause), (Some(phase), Some(cause)), "{card} {version} {flags}");
    }
}

#[test]
fn a_first_start_pays_for_a_copy_of_the_embedding_table() {
    let model = dense();
    let cold = setup(&model, "L4", "0.32", "");
    let warm = VllmSetup { warm_compile_cache: true, ..cold.clone() };
    let [cold, warm] = [cold, warm].map(|setup| gib(&setup.forecast().unwrap(), 0, "activations"));
    let table = (152064 * 3584 * 2) as f64 / GIB as f64;
    assert!(warm < 0.3 && (table..table + 0.05).contains(&cold), "{warm} and {cold}");
}

#[test]
fn another_program_shrinks_only_a_measured_cache() {
    let model = dense();
    let lost = |version| {
        let empty = setup(&model, "H100", version, "-tp 2");
        let [empty, shared] =
            [0, 2 * GIB].map(|used_bytes| VllmSetup { used_bytes, ..empty.clone() }.forecast().unwrap());
        (gib(&empty, 1, "kv_cache") - gib(&shared, 1, "kv_cache")).round()
    };
    assert_eq!((lost("0.33"), lost("0.34")), (0.0, 2.0));
    let occupied = VllmSetup { used_bytes: 40 * GIB, ..setup(&model, "H100", "0.33", "") };
    assert_eq!(occupied.forecast().unwrap().cause, Some(ForecastCause::GpuOccupied));
}

#[test]
fn old_versions_gather_the_logits_on_one_rank_and_new_ones_on_all() {
    let logits = |version| {
        let ranks = forecast("H100", version, "-tp 2 --max-num-seqs 8").ledger.ranks;
        [0, 1].map(|rank| ranks[rank].logits_bytes / (8 * 152064))
    };
    assert_eq!((logits("0.6.3"), logits("0.19")), ([4, 1], [4, 4]));
}

#[test]
fn every_stage_gets_the_blocks_of_the_tightest() {
    let forecast = forecast("H100", "0.11", "-pp 3");
    let [first, middle, last] = [0, 1, 2].map(|rank| gib(&forecast, rank, "kv_cache"));
    assert!(first == last && (middle / first - 10.0 / 9.0).abs() < 1e-9);
    assert!(gib(&forecast, 2, "activations") > 4.0 * gib(&forecast, 0, "activations"));
}

#[test]
fn replicas_share_only_their_experts() {
    let model = sparse();
    let [one, two] = ["", "-dp 2 -ep"].map(|flags| setup(&model, "H100", "0.19", flags).forecast().unwrap());
    let experts = (28u64 * 32 * 3 * 1024 * 3584 * 2) as f64 / GIB as f64;
    assert!((gib(&one, 0, "weights") - gib(&two, 1, "weights") - experts / 2.0).abs() < 0.05);
}

#[test]
fn a_request_takes_blocks_by_its_layers_kinds() {
    let flags = "--max-model-len 8192 --max-num-batched-tokens 1024 --max-num-seqs 8 --num-gpu-blocks-override 1000";
    let concurrency = |model, version, more: &[&str]| {
        setup(&model, "H100", version, flags).with(more).unwrap().forecast().unwrap().ledger.max_concurrency
    };
    // 512 blocks; 512 and 129 for the window; 11 blocks of 784 tokens and two for each of three groups of states.
    assert_eq!(concurrency(dense(), "0.25", &[]), 1.95);
    assert_eq!(concurrency(windowed(), "0.25", &[]), 1.56);
    assert_eq!(concurrency(windowed(), "0.25", &["--disable-hybrid-kv-cache-manager"]), 1.95);
    assert_eq!(concurrency(recurrent(), "0.29", &[]), 58.82);
}

#[test]
fn every_sequence_needs_a_block_for_its_state() {
    let forecast = setup(&recurrent(), "L40S", "0.29", "--max-num-seqs 2048").forecast().unwrap();
    assert_eq!(forecast.cause, Some(ForecastCause::SeqsExceedMambaBlocks));
}

#[test]
fn an_fp8_cache_holds_twice_the_tokens() {
    let [plain, fp8] = ["", "--kv-cache-dtype fp8"].map(|flags| forecast("H100", "0.19", flags).ledger.kv_tokens);
    assert_eq!(fp8 / 32, plain / 16);
}

#[test]
fn a_drafter_adds_its_weights_and_its_cache() {
    let (target, drafter) = (dense(), model(json!({"num_hidden_layers": 1})));
    let plain = setup(&target, "H100", "0.19", "--num-gpu-blocks-override 4096");
    let drafted = |method: &str| {
        let setup = plain.with(&["--spec-model", "d", "--spec-method", method]).unwrap();
        VllmSetup { drafter: Some(&drafter), ..setup }.forecast().unwrap()
    };
    let (plain, eagle, whole) = (plain.forecast().unwrap(), drafted("eagle"), drafted("draft_model"));
    assert_eq!(gib(&eagle, 0, "kv_cache") * 28.0, gib(&plain, 0, "kv_cache") * 29.0);
    let added =
        [eagle, whole].map(|forecast| ((gib(&forecast, 0, "weights") - gib(&plain, 0, "weights")) * 10.0).round());
    assert_eq!(added, [5.0, 25.0]);
}

#[test]
fn a_newer_version_is_planned_as_the_newest() {
    let (newest, newer) = (forecast("L4", "0.35.2", ""), forecast("L4", "v1.2.0rc1", ""));
    assert_eq!(newer.ledger.ranks, newest.ledger.ranks);
    assert_eq!(newer.ledger.notes[1..], newest.ledger.notes);
    assert!(newer.ledger.notes[0].contains("planned as 0.35.0"));
}
