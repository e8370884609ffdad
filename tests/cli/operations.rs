//! Signals, and the flags that change what is served.

use std::process::Command;
use std::thread;

use regex_lite::Regex;
use serde_json::json;

use crate::harness::{BINARY, Folder, run};

#[test]
fn sigterm_lets_an_open_request_finish_within_its_time() {
    let folder = Folder::new("llama");
    for (seconds, status) in [(600, 200), (0, 503)] {
        let mut server = folder.serve(&format!("--shutdown-timeout {seconds} --max-num-seqs 1"));
        let choices = if status == 200 { 40 } else { 1000 };
        thread::scope(|scope| {
            let client = scope.spawn(|| server.post(&json!({"prompt": "a", "max_tokens": 50, "n": choices})).0);
            while server.memory()["measured"]["kv_blocks_used"] == 0 && !client.is_finished() {}
            server.terminate();
            assert_eq!(client.join().unwrap(), status);
        });
        assert!(server.process.wait().unwrap().success());
    }
}

#[test]
fn every_series_and_label_that_the_dashboard_queries_is_exposed() {
    let server = Folder::new("llama").serve("");
    server.choices(&json!({"prompt": "a"}));
    let page = server.get("/metrics");
    let dashboard: serde_json::Value = serde_json::from_str(include_str!("../../packaging/grafana.json")).unwrap();
    let targets = dashboard["panels"].as_array().unwrap().iter().filter_map(|panel| panel["targets"].as_array());
    let queries = Vec::from_iter(targets.flatten().map(|target| target["expr"].as_str().unwrap()));
    assert!(queries.len() > 10);
    let [series, labels] =
        [r"(?:vllm|plimsoll):\w+", r"by \(([^)]*)\)|(\w+)[=!][~=\x22]"].map(|it| Regex::new(it).unwrap());
    // Prometheus adds `instance` itself.
    let is_ours = |label: &&str| *label != "instance";
    for query in queries {
        let named = labels.captures_iter(query).filter_map(|found| found.get(1).or(found.get(2)));
        let named = Vec::from_iter(named.flat_map(|list| list.as_str().split(", ")).filter(is_ours));
        assert!(series.is_match(query), "{query}");
        // Only Linux says what a process holds.
        for name in series.find_iter(query).filter(|_| cfg!(target_os = "linux") || !query.contains("_bytes")) {
            let sample = page.lines().find(|line| line.starts_with(&format!("{}{{", name.as_str())));
            assert!(
                sample.is_some_and(|line| named.iter().all(|label| line.contains(&format!("{label}=")))),
                "{query}"
            );
        }
    }
}

#[test]
fn defaults_the_template_and_the_tokenizer_can_come_from_elsewhere() {
    let (folder, other) = (Folder::new("llama"), Folder::new("llama"));
    std::fs::remove_file(folder.path().join("tokenizer.json")).unwrap();
    std::fs::write(other.path().join("generation_config.json"), r#"{"temperature": 0, "max_new_tokens": 9}"#).unwrap();
    let elsewhere = format!("--tokenizer {0} --generation-config {0}", other.path().display());
    let server = folder.serve(&elsewhere);
    assert_eq!(server.choices(&json!({"prompt": "a"})), server.choices(&json!({"prompt": "a", "temperature": 0})));

    let template = other.path().join("mine.jinja");
    std::fs::write(&template, "{{ raise_exception('my own template') }}").unwrap();
    let ran = folder.run("chat", &format!("{elsewhere} -p hi --chat-template {}", template.display()));
    assert!(ran.err.contains("my own template"), "{}", ran.err);
}

#[test]
fn a_template_whose_calls_cannot_be_read_is_warned_of() {
    let folder = Folder::new("llama");
    let warns = |call: &str, flags: &str| {
        let calls = format!("{{% for c in m.tool_calls %}}{call}{{% endfor %}}");
        let source = format!("{{% for m in messages %}}{{{{ m.content }}}}{calls}{{% endfor %}}");
        std::fs::write(folder.path().join("chat_template.jinja"), source).unwrap();
        let ran = folder.run("chat", &format!("--max-model-len 60 -p hi {flags}"));
        assert_eq!(ran.status, 0, "{}", ran.err);
        ran.err.contains("--tool-call-parser")
    };
    assert!(warns("(do {{ c.function | tojson }})", ""));
    assert!(!warns("[TOOL_CALLS]{{ c.function | tojson }}", "") && !warns("", ""));
}

#[test]
fn a_limit_shows_in_the_ledger() {
    let folder = Folder::new("llama");
    let host = |flags| folder.plan(flags)["host"]["total"].as_u64().unwrap();
    assert_eq!(host("--reply-memory 30MiB") - host("--reply_memory=20MiB"), 10 << 20);
}

#[test]
fn completions_offer_our_flags_alone() {
    let script = run(Command::new(BINARY).args(["completions", "bash"])).out;
    assert!(script.contains("--max-queued-requests") && !script.contains("--swap-space"));
}
