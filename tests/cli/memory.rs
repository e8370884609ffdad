//! What `plan` prints is what `serve` takes, and no load takes more.

use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{BINARY, Folder, Server, line, random_prompt, together, wait_until};

#[test]
fn serve_takes_what_plan_prints() {
    assert_serve_takes_what_plan_prints(&Folder::new("mixtral"), "--memory-limit 200MiB -tp 3");
}

pub fn assert_serve_takes_what_plan_prints(folder: &Folder, flags: &str) {
    let (mut planned, mut served) = (folder.plan(flags), folder.serve(flags).memory());
    served.as_object_mut().unwrap().retain(|key, _| !["measured", "models"].contains(&key.as_str()));
    planned
        .as_object_mut()
        .unwrap()
        .retain(|key, _| !["model", "servable", "capacity", "speed", "serve"].contains(&key.as_str()));
    assert_eq!(served, planned);
}

#[test]
fn a_rank_holds_only_its_share_of_the_logits() {
    let folder = Folder::new("llama").with_config(json!({ "vocab_size": 128_256 }));
    let logits = |flags: &str| folder.plan(&format!("--max-num-seqs 128 {flags}"))["ranks"][0]["logits_bytes"].clone();
    assert_eq!([logits("-tp 4"), logits("-tp 4 --gather-logits")], [128 * 128_256, 128 * 128_256 * 4]);
}

#[test]
fn what_does_not_fit_is_refused_before_any_weight_is_read_with_fixes_that_fit() {
    let large = json!({ "vocab_size": 50000, "hidden_size": 512, "head_dim": 128, "max_position_embeddings": 200_000 });
    let folder = Folder::new("llama").with_config(large);
    std::fs::remove_file(folder.path().join("model.safetensors")).unwrap();
    let cases = [
        ("--memory-limit 50MiB", "weights-do-not-fit"),
        ("--memory-limit 300MiB --max-num-seqs 2000", "no-memory-for-cache"),
        ("--memory-limit 300MiB --kv-cache-memory-bytes 1G", "kv-allocation-oom"),
        ("--max-model-len 9000 --kv-cache-memory-bytes 1M", "max-len-exceeds-kv"),
    ];
    for (flags, cause) in cases {
        let (ledger, refusal) = (folder.plan(flags), folder.run("serve", flags));
        assert_eq!(ledger["cause"], cause, "{flags}");
        assert!(refusal.status == 1 && refusal.err.contains(" short."), "{}", refusal.err);
        assert!(ledger["shortfall"] != 0 && ledger["fixes"] != json!([]), "{ledger}");
        for fix in ledger["fixes"].as_array().unwrap() {
            let added: Vec<&str> = fix["flags"].as_array().unwrap().iter().flat_map(Value::as_str).collect();
            assert_eq!(folder.plan(&format!("{flags} {}", added.join(" ")))["fits"], true, "{flags} with {fix}");
            assert!(refusal.err.contains(&added.join(" ")), "{}", refusal.err);
        }
    }
}

#[test]
fn a_long_context_costs_sliding_layers_only_their_window() {
    let flags = "--max-num-seqs 1 --max-num-batched-tokens 64 --max-model-len";
    let folder = Folder::new("mistral").with_config(json!({ "max_position_embeddings": 100_000 }));
    let [short, long] = [1000, 100_000].map(|length| line(&folder.plan(&format!("{flags} {length}")), "kv_cache"));
    assert_eq!(short, long);
}

#[test]
fn with_no_limit_the_cache_holds_a_few_contexts_and_with_one_it_takes_what_is_left() {
    let folder = Folder::new("llama").with_config(json!({ "max_position_embeddings": 8192 }));
    let contexts = |flags| folder.plan(flags)["max_concurrency"].as_f64().unwrap();
    assert_eq!(["", "--max-model-len 512", "--memory-limit 8GiB"].map(contexts), [3.0, 32.0, 64.0]);
}

#[test]
fn a_card_whose_memory_is_the_hosts_is_charged_the_hosts_lines_and_keeps_a_reserve() {
    let folder = Folder::new("llama").with_config(json!({ "max_position_embeddings": 1 << 22 }));
    let ledger: Value = serde_json::from_str(&folder.run("plan", "--gpu GB10 --gpu-memory 16G --json").out).unwrap();
    let taken = ledger["ranks"][0]["total"].as_u64().unwrap() + ledger["host"]["total"].as_u64().unwrap();
    assert!(ledger["fits"] == true && (10 << 30..=11 << 30).contains(&taken), "{ledger}");
}

#[cfg(target_os = "linux")]
#[test]
fn the_cache_is_taken_with_no_request_unless_a_flag_says_not_to() {
    let (folder, cache) = (Folder::new("llama"), 256 << 20);
    let [lazy, default] =
        ["--no-preallocate", ""].map(|flag| folder.serve(&format!("--kv-cache-memory-bytes {cache} {flag}")));
    let resident = |server: &Server| server.memory()["measured"]["resident_bytes"].as_u64().unwrap();
    wait_until(|| resident(&default) > cache);
    assert!(resident(&lazy) < cache / 2);
}

#[cfg(target_os = "linux")]
#[test]
fn a_plan_stays_inside_ulimit() {
    let folder = Folder::new("llama").with_config(json!({ "max_position_embeddings": 1 << 16 }));
    for (option, flags) in [("-v", ""), ("-v", "--memory-limit 8GiB --threads 64"), ("-d", "--memory-limit 8GiB -tp 2")]
    {
        let script = format!("ulimit {option} 700000 && exec \"$0\" \"$@\"");
        let server =
            Server::start(Command::new("sh").args(["-c", &script, BINARY]).args(folder.serve_arguments(flags)));
        assert!(server.memory()["notes"].to_string().contains("ulimit"));
        assert_eq!(server.post(&json!({ "prompt": "a", "max_tokens": 2 })).0, 200);
    }
}

/// Inkling ran out of memory under this load, over two temporaries.
#[cfg(target_os = "linux")]
#[test]
fn inkling_serves_hundreds_of_clients_under_a_limit_with_no_slack() {
    let (folder, flags) = (
        Folder::new("inkling"),
        "-tp 2 --max-model-len 512 --max-num-seqs 512 --kv-cache-memory-bytes 6M -sc.method ngram",
    );
    let limit = folder.plan(flags)["total"].as_u64().unwrap();
    let flags = format!("{flags} --max-num-batched-tokens 512 --preallocate --memory-limit");
    assert_eq!(folder.plan(&format!("{flags} {}", limit - 1))["fits"], false);
    let server = folder.serve(&format!("{flags} {limit}"));
    for clients in [256, 512] {
        let request = |index| json!({ "prompt": random_prompt(clients + index, 400), "max_tokens": 8 });
        let statuses = together(clients, |index| server.post(&request(index)).0);
        assert_eq!(statuses, vec![200; clients]);
    }
    let measured = &server.memory()["measured"];
    assert!(measured["peak_bytes"].as_u64().unwrap() <= limit, "{measured} against {limit}");
}
