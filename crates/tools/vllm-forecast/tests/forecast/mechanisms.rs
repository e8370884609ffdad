//! What particular releases, cards and models add to a start.

use plimsoll_planner::GIB;
use plimsoll_vllm_forecast::{Footprint, Forecast, ForecastCause, StartupPhase, VllmCommand, VllmSetup};
use serde_json::{Value, json};

use crate::{config, dense, gib, model, recurrent, setup, sparse};

/// The dense model's embedding table, and one of its logits for each of 1,024 sequences.
const TABLE_GIB: f64 = (152064u64 * 3584 * 2) as f64 / GIB as f64;
const LOGITS_GIB: f64 = (152064u64 * 1024) as f64 / GIB as f64;

fn forecast(model: &Footprint, card: &str, version: &str, flags: &str) -> Forecast {
    setup(model, card, version, flags).forecast().unwrap()
}

fn line(model: &Footprint, card: &str, version: &str, flags: &str, name: &str) -> f64 {
    gib(&forecast(model, card, version, flags), 0, name)
}

/// The ends of the cache's range.
fn cache_range(forecast: &Forecast) -> [f64; 2] {
    let range = &forecast.ranges[0][1];
    [range.low, range.high].map(|bytes| bytes as f64 / GIB as f64)
}

#[track_caller]
fn assert_near(found: f64, expected: f64) {
    assert!((found - expected).abs() < 0.02, "{found} is not {expected}");
}

/// The dense or the sparse model, with a tower for images of any size and for video.
fn with_tower(family: &str, vision: Value) -> Footprint {
    let mut tower = json!({
        "depth": 4, "hidden_size": 1024, "intermediate_size": 4096, "patch_size": 16, "spatial_merge_size": 2,
        "temporal_patch_size": 2,
    });
    tower.as_object_mut().unwrap().extend(vision.as_object().unwrap().clone());
    let text = config(json!({
        "model_type": family, "max_position_embeddings": 262144,
        "num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 1024,
    }));
    Footprint::from_config(&json!({"model_type": family, "text_config": text, "vision_config": tower})).unwrap()
}

fn scaled_video(family: &str) -> Footprint {
    with_tower(family, json!({"num_position_embeddings": 64, "deepstack_visual_indexes": [1], "out_hidden_size": 3584}))
}

#[test]
fn the_graph_estimate_needs_a_scratch_cache_at_any_utilisation() {
    // A block is 21.4 MiB here, so 512 of them are 10.7 GiB, and the card has about 7 left.
    let model = recurrent();
    let has_no_room = |version, flags: &str| {
        let forecast = forecast(&model, "RTX 4090", version, &format!("--max-model-len 4096 {flags}"));
        let fails =
            (forecast.phase, forecast.cause) == (Some(StartupPhase::ProfileRun), Some(ForecastCause::GraphCaptureOom));
        assert_eq!(fails, forecast.ledger.notes.iter().any(|note| note.contains("scratch cache of 10.7")));
        fails
    };
    assert_eq!(["0.17", "0.18", "0.25", "0.26"].map(|version| has_no_room(version, "")), [false, true, true, false]);
    assert!(has_no_room("0.19", "--gpu-memory-utilization 0.5") && has_no_room("0.33", "--max-num-seqs 512"));
    assert!(!has_no_room("0.34", "--max-num-seqs 512"));
    for cure in ["--max-num-seqs 32", "--enforce-eager", "--max-cudagraph-capture-size 64", "--kv-cache-memory 1G"] {
        assert!(!has_no_room("0.19", cure), "{cure}");
    }
}

#[test]
fn a_predictor_is_quantised_by_its_own_name() {
    let added = |ignored: &str, more: Value| {
        let mut config = json!({"quantization_config": {"quant_method": "fp8", "ignored_layers": [ignored]}});
        config.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        let model = model(config);
        let [plain, drafted] = ["", "--spec-method mtp"].map(|flags| line(&model, "H100", "0.19", flags, "weights"));
        drafted - plain
    };
    let layer = (3584 * (3 * 18944 + 2 * 3584 + 2 * 512)) as f64 / GIB as f64;
    let (quantised, numbered) = (added("lm_head", json!({})), json!({"num_nextn_predict_layers": 1}));
    assert_near(added("mtp", json!({})) - quantised, layer);
    assert_near(added("model.layers.28", numbered.clone()) - quantised, layer);
    assert_near(added("model.layers.27", numbered), quantised);
}

#[test]
fn quantising_at_load_takes_the_tower_and_leaves_a_separate_drafter() {
    let (target, drafter) = (dense(), model(json!({"num_hidden_layers": 2})));
    let added = |flags| {
        let plain = setup(&target, "H100", "0.19", flags);
        let drafted = VllmSetup { drafter: Some(&drafter), ..plain.with(&["--spec-model", "d"]).unwrap() };
        gib(&drafted.forecast().unwrap(), 0, "weights") - gib(&plain.forecast().unwrap(), 0, "weights")
    };
    assert_near(added("-q fp8"), added(""));

    let model = with_tower("qwen2_vl", json!({"depth": 32}));
    let tower = |flags: &str| {
        let weights = |more| line(&model, "H100", "0.19", &format!("{flags} {more}"), "weights");
        weights("") - weights("--language-model-only")
    };
    assert_near(tower("-q fp8"), tower("") / 2.0);
}

#[test]
fn draft_tokens_lengthen_the_state_and_so_the_blocks() {
    // The state is 3 MiB and 60 KiB, and each draft token adds 20 KiB. A token of attention is 4 KiB in each of 7 layers.
    let flags = "--max-num-seqs 8 --num-gpu-blocks-override 1024 --spec-method ngram --spec-tokens";
    let block_tokens =
        |drafts| line(&recurrent(), "H100", "0.19", &format!("{flags} {drafts}"), "kv_cache") * 1024.0 / (4.0 * 7.0);
    assert_eq!([1, 4].map(block_tokens), [800.0, 816.0]);
}

#[test]
fn unified_memory_charges_the_hosts_growth_and_counts_the_system_as_taken() {
    let model = dense();
    let [unified, discrete] = [true, false].map(|unified| {
        let flags = "--gpu-memory-utilization 0.5 --max-num-seqs 256 --max-num-batched-tokens 2048";
        let mut start = setup(&model, "GB10", "0.32", flags);
        start.card.unified = unified;
        gib(&start.forecast().unwrap(), 0, "kv_cache")
    });
    assert_near(discrete - unified, 1.0);
    let cause = |share| forecast(&model, "GB10", "0.32", &format!("--gpu-memory-utilization {share}")).cause;
    assert_eq!([0.85, 0.93].map(cause), [None, Some(ForecastCause::UtilizationAboveFree)]);
}

#[test]
fn the_fused_all_reduce_has_a_large_workspace_in_some_releases() {
    let model = dense();
    let added = |version, flags: &str| {
        let flags = format!("-tp 2 {flags}");
        line(&model, "H100", version, &flags, "collectives") - line(&model, "H100", "0.16", &flags, "collectives")
    };
    for (version, flags) in [("0.17", ""), ("0.24", ""), ("0.23", "-dp 2")] {
        assert_near(added(version, flags), 1.43);
    }
    for (version, flags) in [("0.25", ""), ("0.19", "--enforce-eager"), ("0.24", "-pp 2"), ("0.19", "-dp 2")] {
        assert_near(added(version, flags), 0.0);
    }
}

#[test]
fn runner_v2_leaves_less_cache_on_hopper() {
    // 28 layers in 51 graphs of pieces and 35 whole ones, at 0.174 MiB more each, and 0.18 GiB more outside PyTorch.
    let model = dense();
    let cache = |card| {
        let mut start = setup(&model, card, "0.31", "--max-num-seqs 256 --max-num-batched-tokens 8192");
        start.card.total_bytes = 79 * GIB;
        gib(&start.forecast().unwrap(), 0, "kv_cache")
    };
    assert_near(cache("A800") - cache("H100"), 28.0 * 59.75 * 0.174 / 1024.0 + 0.18);
}

#[test]
fn garbled_sizes_and_limits_are_refused() {
    for flags in ["--cudagraph-capture-sizes 1,2,4", "--cudagraph-capture-sizes", "--limit-mm-per-prompt video:0"] {
        let model = dense();
        let start = VllmCommand::parse(&[format!("vllm serve m {flags}")])
            .and_then(|command| VllmSetup { command, ..setup(&model, "H100", "0.19", "") }.forecast());
        assert!(start.unwrap_err().to_string().contains("give it"), "{flags}");
    }
}

#[test]
fn a_video_of_whole_frames_grows_with_the_context() {
    let model = with_tower("qwen2_vl", json!({}));
    let peak = |flags: &str| line(&model, "H100", "0.19", &format!("--max-num-seqs 8 {flags}"), "activations");
    let image = (65536 * (2 * 4096 + 6 * 1024) * 2) as f64 / GIB as f64;
    for (context, images) in [(8192, 1.0), (40000, 2.0), (262144, 7.0)] {
        assert_near(peak(&format!("--max-model-len {context}")), images * image);
    }
    for limit in [r#" '{"image":3,"video":0}'"#, ".video 0", " image=3,video=0"] {
        let flags = format!("--limit-mm-per-prompt{limit}");
        assert_near(peak(&flags), image);
        assert!(forecast(&model, "H100", "0.19", &flags).ignored.is_empty());
    }
    assert_near(peak("--limit-mm-per-prompt.image 0"), 7.0 * image);
    assert!(peak("--limit-mm-per-prompt.image 0 --limit-mm-per-prompt.video 0") < TABLE_GIB + 0.2);
    let sized = forecast(&model, "H100", "0.19", r#"--limit-mm-per-prompt '{"video":{"count":1,"width":64}}'"#);
    assert!(sized.ignored[0].affects_memory);
}

#[test]
fn a_scaled_video_once_reserved_room_for_its_timestamps() {
    let model = scaled_video("qwen3_vl");
    let peak = |version, flags| line(&model, "H100", version, flags, "activations");
    let rows = |tokens: u64| (tokens * 2 * 3584 * 2) as f64 / GIB as f64;
    let images_only = peak("0.12", "--limit-mm-per-prompt.video 0");
    assert_near(peak("0.12", "") - images_only, rows(153600 + 12288 - 16384));
    assert_near(peak("0.13", ""), images_only);
}

#[test]
fn the_tower_finishes_before_the_experts_workspace_is_made() {
    let peak = |family| line(&scaled_video(family), "H100", "0.19", "--max-num-seqs 8", "activations");
    assert_near(peak("qwen3_vl_moe"), peak("qwen3_vl"));
}

#[test]
fn flashinfers_sampler_follows_the_variable_and_the_image() {
    let model = dense();
    let start = |line: &str, version: &str| {
        let command = VllmCommand::parse(&[line]).unwrap();
        VllmSetup { command, ..setup(&model, "H100", version, "") }.forecast().unwrap()
    };
    let cache = |line, version| gib(&start(line, version), 0, "kv_cache");
    let (off, on) = ("VLLM_USE_FLASHINFER_SAMPLER=0 vllm serve m", "VLLM_USE_FLASHINFER_SAMPLER=1 vllm serve m");
    let image = "docker run vllm/vllm-openai:v0.11.0 m";
    for version in ["0.11.0", "0.12"] {
        assert_near(cache(on, version) - cache(off, version), 24.0 * LOGITS_GIB);
    }
    assert_eq!((cache(image, "0.11.0"), cache(image, "0.12")), (cache(on, "0.11.0"), cache(off, "0.12")));
    let covers_flashinfer = |line, version| cache_range(&start(line, version))[1] > cache(on, version);
    assert!(covers_flashinfer("vllm serve m", "0.11.0"));
    assert!(!covers_flashinfer(off, "0.11.0") && !covers_flashinfer("vllm serve m", "0.12"));
}

#[test]
fn the_graphs_follow_the_release_and_the_mode() {
    let model = dense();
    let graphs = |version, flags| line(&model, "L40S", version, flags, "graphs");
    // 67 sizes in pieces; then 35 of them whole too; then 51 and 35.
    let [pieces, both, thinned] = ["0.10", "0.11.0", "0.11.1"].map(|version| graphs(version, ""));
    assert!(((both - thinned) / (both - pieces) - 16.0 / (35.0 / 4.0)).abs() < 1e-4);
    assert_eq!(graphs("0.9", "--max-num-seqs 4"), pieces);
    assert!(graphs("0.10", "--max-num-seqs 4") < pieces / 4.0);
    assert!(graphs("0.19", "-cc.cudagraph_mode FULL_DECODE_ONLY") < graphs("0.19", "-cc.cudagraph_mode PIECEWISE"));
    assert!(graphs("0.19", "-cc.cudagraph_mode PIECEWISE") < thinned);
}

#[test]
fn a_large_card_keeps_room_for_an_old_releases_costliest_graphs() {
    let model = dense();
    let start = |version, flags| forecast(&model, "A800", version, flags);
    let tight = start("0.11.0", "--gpu-memory-utilization 0.96");
    assert_eq!((tight.cause, tight.ledger.close), (Some(ForecastCause::SamplerWarmupOom), true));
    assert!(tight.ledger.notes.iter().any(|note| note.contains("on some machines")));
    assert!(start("0.11.0", "").ledger.fits && start("0.11.1", "--gpu-memory-utilization 0.96").ledger.fits);
    // A small card has no such room even by default, so there they only make the start close.
    let small =
        ["0.11.0", "0.11.1"].map(|version| forecast(&model, "L4", version, "--gpu-memory-utilization 0.87").ledger);
    assert_eq!(small.map(|ledger| (ledger.fits, ledger.close)), [(true, true), (true, false)]);
}

#[test]
fn repacked_experts_leave_holes_that_the_budget_does_not_see() {
    let model = model(json!({
        "model_type": "gpt_oss", "hidden_size": 2048, "intermediate_size": 2048, "head_dim": 64, "sliding_window": 128,
        "num_local_experts": 64, "num_experts_per_tok": 4, "quantization_config": {"quant_method": "mxfp4"},
    }));
    let start = |card, version| forecast(&model, card, version, "--gpu-memory-utilization 0.96 --max-num-seqs 8");
    let (holed, unsplit) = (start("H100", "0.20"), start("H100", "0.21"));
    let down_projections = (28u64 * 64 * 2048 * 2048 / 2) as f64 / GIB as f64;
    assert_near(gib(&holed, 0, "runtime") - gib(&unsplit, 0, "runtime"), 0.6 * down_projections);
    assert_near(gib(&holed, 0, "kv_cache"), gib(&unsplit, 0, "kv_cache"));
    assert_eq!(gib(&start("A800", "0.20"), 0, "runtime"), gib(&start("A800", "0.21"), 0, "runtime"));
    let line_with_cure = "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True vllm serve m";
    let command = VllmCommand::parse(&[line_with_cure]).unwrap();
    let cured = VllmSetup { command, ..setup(&model, "H100", "0.20", "") }.forecast().unwrap();
    assert!(cured.ignored.is_empty() && gib(&cured, 0, "runtime") == gib(&unsplit, 0, "runtime"));
    // This family captures up to 1,024 tokens, however few its sequences.
    assert!(gib(&holed, 0, "graphs") > 5.0 * line(&sparse(), "H100", "0.20", "--max-num-seqs 8", "graphs"));
}

#[test]
fn a_first_start_keeps_the_block_of_its_copy_until_blocks_are_no_longer_split() {
    let model = dense();
    let [kept, returned] = ["0.30", "0.31"].map(|version| forecast(&model, "L4", version, ""));
    assert_near(gib(&returned, 0, "kv_cache") - gib(&kept, 0, "kv_cache"), TABLE_GIB);
    assert!(cache_range(&kept)[1] > gib(&returned, 0, "kv_cache"));
    let later = |version| {
        let warm = VllmSetup { warm_compile_cache: true, ..setup(&model, "L4", version, "") };
        gib(&warm.forecast().unwrap(), 0, "kv_cache")
    };
    assert_eq!(later("0.30"), later("0.31"));
}

#[test]
fn runner_v2_came_a_few_families_at_a_time() {
    let first = |model: Footprint, flags| {
        // Only runner V2 has a table of penalties.
        (20..=35).find(|minor| line(&model, "H100", &format!("0.{minor}"), flags, "sampler") > 0.0)
    };
    let family = |name: &str| model(json!({"model_type": name}));
    let cases = [
        (family("qwen3"), "", 22),
        (family("llama"), "", 23),
        (family("qwen3"), "-q fp8", 24),
        (dense(), "", 25),
        (sparse(), "", 29),
        (dense(), "--spec-method ngram", 32),
    ];
    for (model, flags, minor) in cases {
        assert_eq!(first(model, flags), Some(minor));
    }
}
