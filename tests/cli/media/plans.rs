//! What images take of a plan, and what a model does where they cannot be had.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use super::{answer, question, refusal};
use crate::harness::{BINARY, Folder, line, run};
use crate::memory::assert_serve_takes_what_plan_prints;

const MIB: u64 = 1 << 20;
const TEXT: &str = "--language-model-only";
/// The largest size of [`large`]'s processor, which on a CPU must be asked for.
const FULL_SIZE: &str = "--mm-processor-kwargs.max_pixels 16777216";

fn cap(ledger: &Value) -> Option<u64> {
    ledger["images"]["max_tokens_per_image"].as_u64()
}

fn number(ledger: &Value, key: &str) -> u64 {
    ledger[key].as_u64().unwrap()
}

fn media_lines(ledger: &Value) -> usize {
    let lines = [&ledger["ranks"][0], &ledger["host"]].map(|part| part["lines"].as_array().unwrap());
    lines.into_iter().flatten().filter(|line| line["name"] == "media").count()
}

/// A config with the published tower and processor, before a small decoder.
fn large(name: &str) -> Folder {
    let folder = Folder::tower(name);
    let mut config = folder.json("config.json");
    config["text_config"]["max_position_embeddings"] = json!(65536);
    config["text_config"]["num_key_value_heads"] = json!(6);
    for (key, value) in [("patch_size", 16), ("hidden_size", 1152), ("intermediate_size", 4304), ("num_heads", 16)] {
        config["vision_config"][key] = json!(value);
    }
    for file in ["model.safetensors", "preprocessor_config.json"] {
        fs::remove_file(folder.path().join(file)).unwrap();
    }
    folder.with_config(config)
}

#[test]
fn serve_takes_what_plan_prints_and_both_state_the_cap() {
    for (name, flags) in [("qwen3_vl", "--memory-limit 400MiB -tp 2"), ("gemma4-standardised", "--memory-limit 1GiB")] {
        let folder = Folder::tower(name);
        assert_serve_takes_what_plan_prints(&folder, flags);
        let (ledger, text) = (folder.plan(flags), folder.run("plan", flags).out);
        assert_eq!(media_lines(&ledger), 2);
        assert!(text.contains(&format!("An image is at most {} tokens", cap(&ledger).unwrap())), "{text}");
    }
}

#[test]
fn without_its_tower_a_model_has_the_ledger_of_its_text_config() {
    let (whole, flags) = (Folder::tower("qwen3_5"), "--memory-limit 300MiB");
    let text = Folder::tower("qwen3_5");
    fs::write(text.path().join("config.json"), whole.json("config.json")["text_config"].to_string()).unwrap();
    let expected = text.plan(flags);
    for off in [TEXT, "--limit-mm-per-prompt.image 0", "--limit-mm-per-prompt image=0,video=1"] {
        let ledger = whole.plan(&format!("{flags} {off}"));
        for key in ["ranks", "host", "total", "images"] {
            assert_eq!(ledger[key], expected[key], "{off}");
        }
    }
    assert!(line(&whole.plan(flags), "weights") > line(&expected, "weights"));
    assert!(refusal(&whole.serve(TEXT), &[0]).contains(TEXT));
}

#[test]
fn the_cap_grows_with_the_limit_and_starves_nothing() {
    let (folder, mut caps) = (large("qwen3_5"), Vec::new());
    for mebibytes in [130, 200, 400, 800, 1600, 8000] {
        let flags = format!("--memory-limit {mebibytes}MiB {FULL_SIZE}");
        let (ledger, text) = (folder.plan(&flags), folder.plan(&format!("{flags} {TEXT}")));
        assert!(ledger["fits"] == true && number(&ledger, "total") <= mebibytes * MIB, "{ledger}");
        let context = number(&ledger, "max_model_len");
        assert!(context >= number(&text, "max_model_len").min(4096), "{flags}");
        assert!(cap(&ledger).is_none_or(|cap| cap <= context * 3 / 4), "{flags}");
        assert!(cap(&ledger).is_some() || ledger["ranks"] == text["ranks"], "{flags}");
        caps.push(cap(&ledger));
    }
    assert!(caps.is_sorted() && caps[0].is_none() && caps[5] == Some(16384), "{caps:?}");
    assert!(caps.iter().flatten().any(|cap| (65..16384).contains(cap)), "{caps:?}");
    let weights = |flags: &str| line(&folder.plan(&format!("--memory-limit 8000MiB {flags}")), "weights");
    assert!(weights("--hf-overrides.vision_config.depth 1") < weights(""));
}

#[test]
fn a_cpu_keeps_crops_short_unless_asked_and_the_ledger_names_each_bound() {
    let (qwen, gemma) = (large("qwen3_5"), Folder::tower("gemma4-standardised"));
    let cpu = |flags: &str| format!("--memory-limit 8000MiB {flags}");
    let option = |option: &str| cpu(&format!("--mm-processor-kwargs.{option}"));
    let cases = [
        (&qwen, cpu(""), 1280, "time", "max_pixels raises the cap, by a token for each 1024 pixels"),
        (&qwen, option("fps 2"), 1280, "time", "on a CPU"),
        (&qwen, option("min_pixels 1024"), 1280, "time", "on a CPU"),
        (&qwen, option("min_pixels 2048000"), 2000, "time", "many minutes"),
        (&qwen, option("max_pixels 1024000"), 1000, "processor", "--mm-processor-kwargs"),
        (&qwen, option("images_kwargs.size.longest_edge 4096000"), 4000, "processor", "many minutes"),
        (&qwen, cpu("--max-model-len 1024"), 768, "context", "--max-model-len raises"),
        (&gemma, cpu("--max-num-batched-tokens 100 --mm-processor-kwargs.max_soft_tokens 280"), 70, "step", "one step"),
    ];
    for (folder, flags, tokens, bound, words) in cases {
        let ledger = folder.plan(&flags);
        assert_eq!((cap(&ledger), &ledger["images"]["capped_by"]), (Some(tokens), &json!(bound)), "{flags}");
        let notes = ledger["notes"].to_string();
        assert!(notes.contains(words) && notes.contains("many minutes") == (tokens > 1280), "{notes}");
    }
    assert_eq!(qwen.plan(&format!("--memory-limit 400MiB {FULL_SIZE}"))["images"]["capped_by"], "memory");
    let on_a_card = run(Command::new(BINARY).arg("plan").arg(qwen.path()).args(["--gpu", "H100", "--json"])).out;
    assert_eq!(cap(&serde_json::from_str(&on_a_card).unwrap()), Some(16384));
    assert!(!on_a_card.contains("on a CPU"));
}

#[test]
fn a_model_that_is_for_images_is_refused_with_fixes_that_fit() {
    for (name, flags) in
        [("qwen3_vl", "--memory-limit 200MiB"), ("qwen3_5", "--memory-limit 200MiB --image-memory 48M")]
    {
        let folder = large(name);
        let ledger = folder.plan(flags);
        let fixes = ledger["fixes"].as_array().unwrap().iter().map(|fix| serde_json::from_value(fix["flags"].clone()));
        let fixes: Vec<Vec<String>> = fixes.collect::<Result<_, _>>().unwrap();
        assert!(ledger["fits"] == false && fixes.contains(&vec![TEXT.into()]), "{ledger}");
        for fix in fixes {
            assert_eq!(folder.plan(&format!("{flags} {}", fix.join(" ")))["fits"], true, "{fix:?}");
        }
    }
}

#[test]
fn whatever_keeps_its_tower_out_a_model_serves_text_and_says_why() {
    let tight = |folder: &Folder| number(&folder.plan(&format!("--max-model-len 256 {TEXT}")), "total") / MIB + 1;
    let (whole, lacking) = (Folder::tower("gemma3"), Folder::tower("gemma3"));
    let mut config = lacking.json("config.json");
    config["vision_config"]["num_hidden_layers"] = json!(9);
    let cases = [
        (&whole, format!("--memory-limit {}MiB", tight(&whole)), "does not fit"),
        (&whole, "--max-num-batched-tokens 24".into(), "raise --max-num-batched-tokens"),
        (&whole, "--mm-processor-kwargs.num_crops 4".into(), "num_crops"),
        (&lacking.with_config(config), String::new(), "lacks the vision tower"),
    ];
    let expected = answer(&whole.serve("--max-model-len 256"), &question(&[], "Hello"));
    for (folder, flags, why) in cases {
        let server = folder.serve(&format!("--max-model-len 256 {flags}"));
        let ledger = server.memory();
        assert!(media_lines(&ledger) == 0 && ledger["notes"].to_string().contains(why), "{ledger}");
        assert!(refusal(&server, &[0]).contains(why), "{flags}");
        assert_eq!(answer(&server, &question(&[], "Hello")), expected, "{flags}");
    }
}

#[test]
fn towers_give_way_where_several_models_would_not_fit_or_would_swap() {
    let folders = [large("qwen3_5"), large("qwen3_5_moe")];
    let plan = |flags: &str| {
        let mut command = Command::new(BINARY);
        command.arg("plan").args(folders.iter().map(Folder::path)).args(["--together", "--json", "--device", "cpu"]);
        serde_json::from_str::<Value>(&run(command.args(flags.split(' '))).out).unwrap()
    };
    let caps = [200, 700, 16000].map(|mebibytes| {
        let ledger = plan(&format!("--max-model-len 30000 --memory-limit {mebibytes}MiB {FULL_SIZE}"));
        assert!(ledger["fits"] == true && ledger["sets"].as_array().unwrap().len() == 1, "{ledger}");
        cap(&ledger["models"][1])
    });
    assert!(matches!(caps, [None, Some(..16384), Some(16384)]), "{caps:?}");
    assert_eq!(cap(&plan("--memory-limit 16000MiB")["models"][1]), Some(1280));
    let short = &plan(&format!("--memory-limit 16000MiB --kv-cache-memory-bytes 2MiB {FULL_SIZE}"))["models"][1];
    assert!((65..=number(short, "max_model_len") * 3 / 4).contains(&cap(short).unwrap()), "{short}");
}

#[test]
fn the_flags_reach_the_server_from_a_config_file_and_bad_ones_are_named() {
    let (folder, config) = (Folder::tower("qwen3_vl"), tempfile::NamedTempFile::new().unwrap());
    fs::write(&config, "limit_mm_per_prompt:\n  image: {count: 2, width: 9}\nmm-processor-kwargs: {max_pixels: 96}")
        .unwrap();
    let server = folder.serve(&format!("--mm-processor-cache-gb 0 --config {}", config.path().display()));
    assert_eq!(cap(&server.memory()), Some(6));
    answer(&server, &question(&[0, 1], "Which?"));
    assert!(refusal(&server, &[0, 1, 2]).contains("--limit-mm-per-prompt"));

    for (flags, words) in [
        ("--mm-processor-kwargs.num_crops 4", "num_crops"),
        ("--limit-mm-per-prompt.image -1", "a whole number"),
        ("--image-memory 1k", "--image-memory"),
        ("--port 0 --allowed-local-media-path /nowhere/at/all", "--allowed-local-media-path"),
        ("--mm-encoder-only", "--mm-encoder-only"),
    ] {
        let ran = folder.run("serve", flags);
        assert!(ran.status == 2 && ran.err.contains(words), "{flags}: {}", ran.err);
    }
}
