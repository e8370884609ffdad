//! What a proxy, a prober or another server's client meets.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use plimsoll_http::{Access, Caps, Limits, ModelConfig, ServerConfig};
use serde_json::{Value, json};

use crate::fixture::{
    LIMITS, Server, config, model_config, receive, server_config, text, text_with_settings, wait_until,
};

const KEY: &str = "x-api-key: k";

fn guarded(root_path: &str) -> (ModelConfig, ServerConfig) {
    let access =
        Access { api_keys: vec!["k".into()], allowed_origins: vec!["*".into()], quiet: false, operator_key: None };
    (model_config(LIMITS), ServerConfig { access, root_path: root_path.into(), ..server_config() })
}

/// The status, and all of the reply.
fn ask(address: SocketAddr, target: &str, header: &str) -> (u16, String) {
    let (mut stream, mut reply) = (TcpStream::connect(address).unwrap(), String::new());
    stream.write_all(format!("{target} HTTP/1.0\r\n{header}\r\n\r\n").as_bytes()).unwrap();
    stream.read_to_string(&mut reply).unwrap();
    (reply[9..12].parse().unwrap(), reply)
}

#[test]
fn ping_is_as_open_as_health_and_its_body_is_never_a_request() {
    let server = Server::with(text(false), guarded(""));
    for (target, status) in [("GET /ping", 200), ("POST /ping", 200), ("GET /load", 401), ("GET /tokenizer_info", 401)]
    {
        assert_eq!(ask(server.address, target, "A: b").0, status, "{target}");
    }
    let (mut stream, inner) = (TcpStream::connect(server.address).unwrap(), "GET /health HTTP/1.1\r\n\r\n".repeat(900));
    write!(stream, "POST /ping HTTP/1.1\r\nContent-Length: {}\r\n\r\n{inner}", inner.len()).unwrap();
    assert_eq!(receive(stream), (200, json!({"status": "ok"}).to_string()));
}

#[test]
fn the_tokenizer_is_described_without_its_paths_and_lists() {
    let template = format!("{{# \"{} #}}a", "é".repeat(9000));
    let settings = json!({"chat_template": template, "tokenizer_class": "GPT2Tokenizer", "model_max_length": 9,
        "vocab_file": "/home/a/vocab.json", "added_tokens_decoder": {}});
    let expected = json!({"eos_token": "</s>", "bos_token": null, "model_max_length": 9,
        "tokenizer_class": "GPT2Tokenizer", "chat_template": template});
    assert_eq!(Server::start(text_with_settings(settings)).json("GET /tokenizer_info", ""), (200, expected));
}

#[test]
fn routes_answer_with_and_without_the_root_path() {
    for prefix in ["/llm/a", "/api", "/v1", "/page"] {
        let server = Server::with(text(false), guarded(prefix));
        let ask = |target: String, header| ask(server.address, &target, header);
        for start in ["", prefix] {
            assert_eq!(ask(format!("GET {start}/v1/models?a"), KEY).0, 200, "{prefix}");
            assert_eq!(ask(format!("GET {start}/v1/models"), "A: b").0, 401);
            assert_eq!(ask(format!("GET {start}/health"), "A: b").0, 200);
            assert_eq!(ask(format!("GET {start}/page/main.js"), "A: b").0, 200);
            assert!(ask(format!("POST {start}/v1/messages"), "A: b").1.contains("authentication_error"));
        }
        assert_eq!(ask(format!("GET {prefix}health"), KEY).0, 404);
        assert!(ask("GET /openapi.json".into(), KEY).1.contains(&format!(r#""servers":[{{"url":"{prefix}"}}]"#)));
        let (status, reply) = ask(format!("GET {prefix}?a=b"), "A: b");
        assert!(status == 307 && reply.contains(&format!("location: {prefix}/?a=b\r\n")), "{reply}");
    }
}

#[test]
fn ollamas_routes_name_ours_in_ollamas_shape() {
    let server = Server::start(text(false));
    let cases = [
        ("POST /api/chat", "POST /v1/chat/completions"),
        ("POST /api/generate", "POST /v1/completions"),
        ("POST /api/embed", "POST /v1/embeddings"),
        ("GET /api/tags", "GET /v1/models"),
        ("POST /api/pull", "plimsoll serve MODEL"),
        ("GET /api/novel", "/openapi.json"),
    ];
    for (target, ours) in cases {
        let (status, reply) = server.json(target, "");
        assert!(status == 404 && reply["error"].as_str().unwrap().contains(ours), "{reply}");
    }
    assert!(Server::with(text(false), guarded("")).json("GET /api/tags", "").1["error"].is_string());
}

#[test]
fn the_metrics_port_needs_no_key_and_has_nothing_else() {
    let (_server, address) = Server::with_metrics_port(text(false), guarded(""));
    let cases = [
        ("GET /metrics", "A: b", 200),
        ("GET /health", "A: b", 200),
        ("POST /ping", "A: b", 200),
        ("GET /memory", KEY, 404),
        ("GET /", KEY, 404),
        ("POST /v1/completions", KEY, 404),
        ("GET /metrics", "Origin: https://page.test", 403),
        ("GET /metrics", "Host: rebound.test\r\nUser-Agent: Gecko", 403),
    ];
    for (target, header, status) in cases {
        let (got, reply) = ask(address, target, header);
        assert!(got == status && !reply.contains("access-control"), "{target} with {header}: {reply}");
    }
}

#[test]
fn it_answers_while_the_other_port_has_no_connection_to_spare() {
    let caps = Caps { connections: Some(4), ..Caps::DEFAULT };
    let (server, address) = Server::with_metrics_port(text(false), config(Limits { caps, ..LIMITS }));
    let _held = [(); 4].map(|()| server.send("POST /v1/completions", json!({"prompt": "~"})));
    wait_until(|| server.open_tickets() >= 2);
    let page = ask(address, "GET /metrics", "A: b").1;
    assert!(page.lines().any(|line| line.starts_with("plimsoll:open_requests") && line.ends_with(" 2.0")), "{page}");
}

#[test]
fn histograms_have_vllms_buckets() {
    let server = Server::start(text(false));
    server.json("POST /v1/completions", json!({"prompt": ["abc", "d"], "n": 2, "max_tokens": 5}));
    assert_eq!(server.gauge("vllm:request_max_num_generation_tokens_sum"), 10.0);
    let page = receive(server.send("GET /metrics", "")).1;
    let bounds = |name: &str| {
        let buckets = page.lines().filter(|line| line.starts_with(&format!("vllm:{name}_bucket")));
        Value::from_iter(buckets.map(|line| line.split("le=\"").nth(1).unwrap().split('"').next().unwrap()))
    };
    let tokens = json!(["1.0", "2.0", "5.0", "10.0", "20.0", "50.0", "100.0", "200.0", "500.0", "+Inf"]);
    assert_eq!(bounds("request_prompt_tokens"), tokens);
    assert_eq!(bounds("e2e_request_latency_seconds")[2], "0.8");
    assert_eq!(bounds("iteration_tokens_total")[13], "+Inf");
}

#[test]
fn only_the_operators_key_opens_the_routes_that_change_the_server_and_it_opens_no_prompt() {
    const OPERATOR: &str = "Authorization: Bearer o";
    for api_keys in [vec![], vec!["k".to_owned()]] {
        let without_a_key = if api_keys.is_empty() { 200 } else { 401 };
        let access = Access { api_keys, operator_key: Some("o".into()), ..Access::default() };
        let config = ServerConfig { access, root_path: "/llm".into(), ..server_config() };
        let server = Server::with(text(false), (model_config(LIMITS), config));
        let status = |target: &str, header| ask(server.address, target, header).0;
        for route in ["/sleep?level=2", "/llm/sleep/", "/wake_up", "/v1/load_lora_adapter", "/v1/unload_lora_adapter"] {
            let [nobody, client, operator] = ["A: b", KEY, OPERATOR].map(|key| status(&format!("POST {route}"), key));
            assert!([nobody, client] == [403; 2] && ![401, 403].contains(&operator), "{route}");
        }
        // It is off, which only those who may call it are told.
        assert_eq!([KEY, OPERATOR].map(|key| status("GET /is_sleeping", key)), [404; 2]);
        assert_eq!([KEY, OPERATOR].map(|key| status("GET /v1/models", key)), [200, without_a_key]);
    }
}

#[test]
fn a_client_that_leaves_in_its_upload_is_counted() {
    let server = Server::start(text(false));
    for (length, sent) in [(100, 3), (100_000, 50_000)] {
        let mut stream = TcpStream::connect(server.address).unwrap();
        write!(stream, "POST /v1/completions HTTP/1.1\r\nContent-Length: {length}\r\n\r\n{}", " ".repeat(sent))
            .unwrap();
    }
    let is_counted =
        |line: &str| line.contains(r#"cause="client_left""#) && line.trim_end_matches(".0").ends_with(" 2");
    wait_until(|| receive(server.send("GET /metrics", "")).1.lines().any(is_counted));
}
