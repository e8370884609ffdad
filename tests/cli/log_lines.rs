//! What the log says, as text and as JSON.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};

use crate::harness::{BINARY, Folder, run, wait_until};

struct Logged {
    process: Child,
    log: PathBuf,
    address: String,
}

impl Logged {
    fn start(folder: &Folder, flags: &str) -> Self {
        let (log, mut command) = (folder.path().join("log"), Command::new(BINARY));
        command.args(folder.serve_arguments(flags)).env("VLLM_LOG_STATS_INTERVAL", "0.02").current_dir(folder.path());
        let process = command.stdin(Stdio::null()).stderr(File::create(&log).unwrap()).spawn().unwrap();
        let mut server = Self { process, log, address: String::new() };
        wait_until(|| server.text().contains("/v1"));
        server.address = server.text().split("http://").nth(1).unwrap().split('/').next().unwrap().into();
        server
    }

    fn text(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    fn send(&self, path: &str, id: &str, body: Value) -> TcpStream {
        let (mut stream, body) = (TcpStream::connect(&self.address).unwrap(), body.to_string());
        let headers = format!("X-Request-Id: {id}\r\nX-Forwarded-For: a\" b=\\\r\nX-Api-Key: secret-key");
        write!(stream, "POST {path}?secret HTTP/1.0\r\n{headers}\r\nContent-Length: {}\r\n\r\n{body}", body.len())
            .unwrap();
        stream
    }

    fn ask(&self, path: &str, id: &str, body: Value) {
        self.send(path, id, body).read_to_end(&mut Vec::new()).unwrap();
    }

    fn end_with(&mut self, signal: &str) -> String {
        assert!(Command::new("kill").args([signal, &self.process.id().to_string()]).status().unwrap().success());
        self.process.wait().unwrap();
        self.text()
    }
}

impl Drop for Logged {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn objects(log: &str) -> Vec<Value> {
    log.lines().map(|line| serde_json::from_str(line).unwrap_or_else(|_| panic!("{line:?} in {log}"))).collect()
}

/// Exactly one line has these members.
fn assert_one(log: &str, members: Value) {
    let has = |line: &&Value| members.as_object().unwrap().iter().all(|(name, value)| line[name] == *value);
    assert_eq!(objects(log).iter().filter(has).count(), 1, "{members} in {log}");
}

#[test]
fn every_line_is_json_and_a_request_says_how_it_ended() {
    let folder = Folder::new("llama");
    let flags = "--log-format json --log-level debug --api-key secret-key --trust-remote-code --shutdown-timeout 0";
    let mut server = Logged::start(&folder, &format!("{flags} --max-num-seqs 2"));
    server.ask("/v1/completions", "done", json!({"prompt": [5, 6, 7], "max_tokens": 7, "ignore_eos": true}));
    server.ask("/v1/completions", "refused", json!({"prompt": "secret", "top_p": "secret"}));
    server.ask("/v1/completions", "malformed\r\n\u{1}", json!({}));
    let long = json!({"prompt": "secret", "max_tokens": 50, "n": 1000, "ignore_eos": true, "stream": true});
    let [left, cut] = ["left", "cut"].map(|id| server.send("/v1/completions", id, long.clone()));
    for mut stream in [&left, &cut] {
        stream.read_exact(&mut [0]).unwrap();
    }
    drop(left);
    wait_until(|| server.text().contains("client_left") && server.text().contains("kv_cache_percent"));
    let log = server.end_with("-TERM");

    assert!(!log.contains("secret") && log.contains("It fits.") && log.contains("trust-remote-code"), "{log}");
    let done = json!({"id": "done", "status": 200, "model": "m", "prompt_tokens": 3, "completion_tokens": 7,
        "finish_reason": "length", "cause": null, "client": "127.0.0.1", "forwarded_for": "a\" b=\\"});
    assert_one(&log, done);
    assert!(objects(&log).iter().any(|line| line["id"] == "done" && line["first_token_ms"].is_u64()));
    assert_one(&log, json!({"id": "refused", "status": 400, "finish_reason": null}));
    assert_one(&log, json!({"id": null, "message": "request", "status": 400}));
    assert_one(&log, json!({"id": "left", "level": "INFO", "finish_reason": "abort", "cause": "client_left"}));
    assert_one(&log, json!({"id": "cut", "level": "WARN", "finish_reason": "error", "cause": "shutdown"}));
}

#[test]
fn embeddings_have_their_line_and_a_clients_text_stays_in_its_quotes() {
    let folder = Folder::pooling("bert");
    let mut server = Logged::start(&folder, "--disable-log-stats");
    server.ask("/v1/embeddings", "a\" status=1", json!({"input": [[5, 6], [7]]}));
    // Several periods pass.
    std::thread::sleep(std::time::Duration::from_millis(100));
    let log = server.end_with("-TERM");
    let parts = [r#"id="a\" status=1""#, r#"forwarded_for="a\" b=\\""#, "prompt_tokens=3 ", r#"finish_reason="stop""#];
    assert!(parts.iter().all(|part| log.contains(part)) && !log.contains("kv_cache_percent"), "{log}");
}

#[cfg(target_os = "linux")]
#[test]
fn what_a_library_writes_is_json_too_and_an_abort_still_ends_the_process() {
    let folder = Folder::new("llama");
    let mut server = Logged::start(&folder, "--logging-config.formatter json");
    fs::write(format!("/proc/{}/fd/2", server.process.id()), b"last \"words\" \xff\n").unwrap();
    wait_until(|| server.text().contains("words"));
    assert_one(&server.end_with("-ABRT"), json!({"level": "WARN", "message": "last \"words\" \u{fffd}"}));
}

#[test]
fn failures_and_bad_flags_are_json_and_doctor_reads_them() {
    let folder = Folder::new("llama");
    let [config, log] = ["flags.yaml", "log"].map(|name| folder.path().join(name));
    fs::write(&config, "log_format: json").unwrap();
    let cases = [
        ("--never-heard-of --log_format=json".to_owned(), 2, "--never-heard-of"),
        ("--log-format json --config nowhere".to_owned(), 2, "nowhere"),
        (format!("--config {} --port x", config.display()), 2, "--port"),
        ("--log-format json --port 9 --metrics-port 9 --device cpu".to_owned(), 2, "give each its own"),
        ("--log-format json --device cpu --memory-limit 8MiB".to_owned(), 1, "It does not fit"),
    ];
    for (flags, status, words) in cases {
        let ran = folder.run("serve", &flags);
        let last = objects(&ran.err).pop().unwrap();
        assert_eq!((ran.status, &last["level"]), (status, &json!("ERROR")), "{}", ran.err);
        assert!(last["message"].as_str().unwrap().contains(words), "{last}");
        fs::write(&log, ran.err).unwrap();
    }
    let diagnose = || {
        let ran = run(Command::new(BINARY).args(["doctor", "--json"]).arg(&log));
        let verdict: Value = serde_json::from_str(&ran.out).unwrap();
        ["engine", "cause", "fixes"].map(|key| verdict[key].clone())
    };
    let from_json = diagnose();
    fs::write(&log, folder.run("serve", "--device cpu --memory-limit 8MiB").err).unwrap();
    assert!(from_json[1].is_string() && from_json == diagnose(), "{from_json:?}");
}

#[test]
fn the_level_comes_from_a_flag_or_else_from_vllms_variable() {
    let folder = Folder::new("llama");
    // The start ends there, after the ledger.
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    let log = |variable: &str, flags: &str| {
        let flags = format!("--trust-remote-code --port {port} {flags}");
        run(Command::new(BINARY).args(folder.serve_arguments(&flags)).env("VLLM_LOGGING_LEVEL", variable)).err
    };
    let cases = [
        ("", "", [true, true]),
        ("WARNING", "", [false, true]),
        ("DEBUG", "--uvicorn-log-level critical", [false, false]),
        ("ERROR", "--logging-config.log_level INFO", [true, true]),
    ];
    for (variable, flags, expected) in cases {
        let log = log(variable, flags);
        assert!(
            ["It fits", "is ignored"].map(|it| log.contains(it)) == expected && log.contains("cannot listen"),
            "{log}"
        );
    }
    assert!(log("loud", "").contains("VLLM_LOGGING_LEVEL: write debug"));
}
