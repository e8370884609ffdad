//! Connections, limits, keys and metrics.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use plimsoll_http::{Access, Caps, GenerationConfig, Limits, ModelConfig, ServerConfig};
use serde_json::json;

use crate::fixture::{LIMITS, Server, config, model_config, receive, server_config, text, wait_until};

const COMPLETE: &str = "POST /v1/completions";
const HEALTH: &str = "GET /health HTTP/1.1\r\n\r\n";

fn capped(caps: Caps) -> Server {
    Server::with(text(false), config(Limits { caps, ..LIMITS }))
}

/// All that the server says to `request` before it closes the connection.
pub fn transcript(server: &Server, request: &str) -> String {
    let (mut stream, mut reply) = (TcpStream::connect(server.address).unwrap(), String::new());
    stream.write_all(request.as_bytes()).unwrap();
    stream.read_to_string(&mut reply).unwrap();
    reply
}

fn read_through(stream: &TcpStream, end: u8) -> String {
    let mut reply = Vec::new();
    BufReader::new(stream).read_until(end, &mut reply).unwrap();
    String::from_utf8(reply).unwrap()
}

#[test]
fn resting_connections_stay_open_and_keep_nobody_out() {
    let server = capped(Caps { queued_requests: Some(0), client_time: Duration::from_secs(600), ..Caps::DEFAULT });
    let mut streams: Vec<_> = (0..100).map(|_| TcpStream::connect(server.address).unwrap()).collect();
    for _ in 0..3 {
        for stream in streams.iter_mut().rev() {
            stream.write_all(HEALTH.as_bytes()).unwrap();
            assert!(read_through(stream, b'}').starts_with("HTTP/1.1 200"));
        }
    }
}

#[test]
fn pipelined_requests_are_all_answered_and_a_body_is_never_one() {
    let server = capped(Caps::DEFAULT);
    let mut stream = TcpStream::connect(server.address).unwrap();
    stream.write_all(format!("{HEALTH}GET /v1/mod").as_bytes()).unwrap();
    read_through(&stream, b'}');
    stream.write_all(b"els HTTP/1.1\r\nConnection: close\r\n\r\n").unwrap();
    assert!(receive(stream).1.contains("max_model_len"));

    let post = "POST /v1/completions HTTP/1.1\r\nContent-Length: 14\r\n\r\n{\"prompt\":\"a\"}";
    let replies =
        transcript(&server, &format!("{}GET /health HTTP/1.0\r\n\r\n", format!("{post}{HEALTH}").repeat(200)));
    assert_eq!(replies.matches(" 200 OK").count(), 401);
    let wrapped = format!("GET /health HTTP/1.1\r\nContent-Length: {}\r\n\r\n{HEALTH}", HEALTH.len());
    assert_eq!(transcript(&server, &wrapped).matches(" 200 OK").count(), 1);
}

#[test]
fn a_client_that_stalls_is_dropped() {
    let caps = Caps { client_time: Duration::from_secs(1), replies_bytes: Some(32 << 20), ..Caps::DEFAULT };
    let server = capped(caps);
    let body = json!({"prompt": "a", "n": 300, "max_tokens": 500, "logprobs": 20, "stream": true});
    let deaf = server.send(COMPLETE, body);
    assert!(read_through(&deaf, b'\n').contains("200"));
    assert_eq!(server.json(COMPLETE, json!({"prompt": "a"})).0, 200);
    let mut halting = TcpStream::connect(server.address).unwrap();
    halting.write_all(b"GET /hea").unwrap();
    assert_eq!(halting.read(&mut [0]).unwrap_or(0), 0);
    assert!(transcript(&server, "POST /v1/completions HTTP/1.1\r\nContent-Length: 9\r\n\r\n{").contains(" 408 "));
    wait_until(|| server.open_tickets() == 0);
}

#[test]
fn each_cap_is_named_when_it_is_passed() {
    let caps = Caps { body_bytes: Some(200), json_depth: 3, choices: 2, stop_strings: 1, logprobs: 4, ..Caps::DEFAULT };
    let server = capped(caps);
    let cases = [
        (json!({"prompt": "a".repeat(200)}), "200 bytes allowed"),
        (json!({"prompt": "a", "extra": [[[1]]]}), "over 3 levels"),
        (json!({"prompt": "a", "n": 3}), "from 1 to 2"),
        (json!({"prompt": "a", "stop": ["b", "c"]}), "at most 1 strings"),
        (json!({"prompt": "a", "logprobs": 5}), "from 0 to 4"),
    ];
    for (body, words) in cases {
        let (status, reply) = server.json(COMPLETE, body);
        assert!(status / 100 == 4 && reply["error"]["message"].as_str().unwrap().contains(words), "{reply}");
    }
    assert!(
        transcript(&server, &format!("GET / HTTP/1.1\r\nCookie: {}\r\n\r\n", "a".repeat(20_000))).contains(" 431 ")
    );
}

#[test]
fn a_key_guards_all_but_health_and_only_listed_origins_are_answered() {
    let (api_keys, allowed_origins) = (vec!["old".into(), "new".into()], vec!["https://a.test".into()]);
    let access = Access { api_keys, allowed_origins, quiet: false, operator_key: None };
    let server = Server::with(text(false), (model_config(LIMITS), ServerConfig { access, ..server_config() }));
    let ask = |target: &str, header: &str| transcript(&server, &format!("{target} HTTP/1.0\r\n{header}\r\n\r\n"));
    for target in ["GET /v1/models", "GET /metrics", "GET /memory", COMPLETE, "GET /nowhere", "OPTIONS /v1/models"] {
        for header in ["A: b", "Authorization: Bearer ne", "Authorization: new", "x-api-key: newer", "x-api-key:"] {
            assert!(ask(target, header).contains(" 401 "), "{target} with {header}");
        }
    }
    for header in ["Authorization: Bearer new", "authorization: bearer old", "X-Api-Key: new"] {
        assert!(ask("GET /v1/models", header).contains(" 200 "), "{header}");
    }
    let health = ask("GET /health", "X-Request-Id: mine\r\nOrigin: https://b.test");
    assert!(health.contains(" 200 ") && health.contains("x-request-id: mine") && !health.contains("access-control"));
    let preflight = ask("OPTIONS /v1/models", "Origin: https://a.test\r\nAccess-Control-Request-Headers: x-api-key");
    assert!([" 204 ", "origin: https://a.test", "headers: x-api-key"].iter().all(|part| preflight.contains(part)));
}

#[test]
fn each_key_has_a_prefix_cache_of_its_own() {
    let access = Access { api_keys: vec!["a".into(), "b".into()], ..Access::default() };
    let server = Server::with(text(false), (model_config(LIMITS), ServerConfig { access, ..server_config() }));
    let salt = |header: &str, salt: Option<&str>| {
        let body = json!({"prompt": "a", "cache_salt": salt}).to_string();
        transcript(
            &server,
            &format!("{COMPLETE} HTTP/1.0\r\n{header}\r\nContent-Length: {}\r\n\r\n{body}", body.len()),
        );
        server.engine.last.lock().unwrap().take().unwrap().cache_salt
    };
    let salts = [None, Some("s")].map(|own| ["x-api-key: a", "x-api-key: b"].map(|key| salt(key, own)));
    assert_eq!(std::collections::BTreeSet::from_iter(salts.concat()).len(), 4);
    assert_eq!(salt("Authorization: Bearer b", None), salts[0][1]);
}

#[test]
fn web_pages_are_refused_and_other_clients_are_not() {
    const BROWSER: &str = "User-Agent: Mozilla/5.0 (KHTML, like Gecko)";
    const EMBEDDED: &str = "Sec-Fetch-Site: cross-site\r\nSec-Fetch-Mode: no-cors";
    let access = Access { allowed_origins: vec!["http://listed.test".into()], ..Access::default() };
    let server = Server::with(text(false), (model_config(LIMITS), ServerConfig { access, ..server_config() }));
    let cases: [(&str, &str, &[&str], u16); 22] = [
        (COMPLETE, "127.0.0.1:1", &[], 200),
        (COMPLETE, "container:1", &["User-Agent: curl/8"], 200),
        (COMPLETE, "proxy.test", &["X-Forwarded-For: 192.0.2.1", BROWSER], 200),
        (COMPLETE, "127.0.0.1:1", &["Origin: http://listed.test"], 200),
        (COMPLETE, "localhost:1", &["Origin: http://localhost:1"], 200),
        (COMPLETE, "[::1]:1", &["Origin: http://[::1]:1"], 200),
        (COMPLETE, "proxy.test", &["Origin: https://proxy.test"], 200),
        (COMPLETE, "127.0.0.1:1", &["Origin: https://proxy.test", "Sec-Fetch-Site: same-origin"], 200),
        (COMPLETE, "127.0.0.1:1", &["Origin: https://page.test", "Content-Type: text/plain"], 403),
        (COMPLETE, "127.0.0.1:1", &["Origin: null"], 403),
        (COMPLETE, "localhost:1", &["Origin: http://localhost:2"], 403),
        (COMPLETE, "page.test:1", &["Origin: http://page.test:1", "X-Forwarded-Proto: https"], 403),
        ("GET /memory", "localhost.page.test:1", &[BROWSER], 403),
        ("GET /memory", "page.test:1", &["Referer: http://page.test:1/"], 403),
        ("GET /memory", "page.test:1", &["Referer: http://page.test:1/", "Sec-Fetch-Site: same-origin"], 403),
        ("GET /memory", "127.0.0.1:1", &[EMBEDDED], 403),
        ("GET /memory", "127.0.0.1:1", &[EMBEDDED, "Referer: https://page.test/"], 403),
        ("GET /memory", "127.0.0.1:1", &[EMBEDDED, "Referer: http://listed.test/a"], 200),
        ("GET /memory", "127.0.0.1:1", &["Sec-Fetch-Site: cross-site", "Sec-Fetch-Mode: navigate"], 200),
        ("GET /memory", "container:1", &[], 200),
        ("GET /memory", "192.0.2.1:1", &[BROWSER], 200),
        ("GET /memory", "proxy.test", &[BROWSER, "Sec-Fetch-Site: none"], 200),
    ];
    for (target, host, headers, status) in cases {
        let headers = String::from_iter(headers.iter().map(|header| format!("{header}\r\n")));
        let body = if target == COMPLETE { "Content-Length: 14\r\n\r\n{\"prompt\":\"a\"}" } else { "\r\n" };
        let reply = transcript(&server, &format!("{target} HTTP/1.0\r\nHost: {host}\r\n{headers}{body}"));
        assert_eq!(reply[9..12].parse(), Ok(status), "{target} to {host} with {headers}");
    }
}

#[test]
fn metrics_count_requests_and_show_the_ledger() {
    let memory = Box::new(|_: &[_]| json!({"ranks": [{"lines": [{"name": "weights", "bytes": 7, "known": "exact"}]}]}));
    let server = Server::with(
        text(false),
        (
            ModelConfig { served_names: vec!["a\"\\\n".into()], ..model_config(LIMITS) },
            ServerConfig { memory, ..server_config() },
        ),
    );
    server.json(COMPLETE, json!({"prompt": "abc", "n": 2, "max_tokens": 5}));
    let page = receive(server.send("GET /metrics", "")).1.replace(r#"model_name="a\"\\\n",engine="0""#, "*");
    let lines = [
        r#"vllm:request_success_total{*,finished_reason="length"} 2"#,
        "vllm:request_generation_tokens_sum{*} 10.0",
        "vllm:inter_token_latency_seconds_count{*} 4",
        r#"plimsoll:ledger_bytes{*,rank="0",line="weights",known="exact"} 7"#,
        "# EOF",
    ];
    lines.iter().for_each(|line| assert!(page.lines().any(|it| it == *line), "{line} in {page}"));
}

#[test]
fn metrics_come_in_the_format_that_the_client_accepts() {
    let server = capped(Caps::DEFAULT);
    let cases = [
        ("text/plain; version=0.0.4", true),
        ("*/*", true),
        ("application/openmetrics-text;q=0.2, text/plain;q=0.9", true),
        ("application/openmetrics-text;q=0, */*", true),
        ("application/openmetrics-text", false),
        ("application/openmetrics-text;version=1.0.0;q=0.5,text/plain;version=0.0.4;q=0.3,*/*;q=0.2", false),
    ];
    for (accept, is_classic) in cases {
        let page = transcript(&server, &format!("GET /metrics HTTP/1.0\r\nAccept: {accept}\r\n\r\n"));
        let (kind, family) = if is_classic { ("text/plain", "_total") } else { ("application/openmetrics-text", "") };
        let parts = [
            format!("content-type: {kind};"),
            format!("# HELP vllm:generation_tokens{family} "),
            format!("# TYPE vllm:generation_tokens{family} counter\nvllm:generation_tokens_total{{"),
            "# TYPE vllm:num_requests_running gauge\n".into(),
        ];
        assert!(
            parts.iter().all(|part| page.contains(part)) && page.contains("# EOF") != is_classic,
            "{accept}: {page}"
        );
    }
}

#[test]
fn each_of_the_operators_generation_keys_is_applied_or_refused() {
    let checked = |keys| GenerationConfig::new(serde_json::from_value(keys).unwrap());
    let mut text = text(false);
    let keys = json!({"do_sample": false, "presence_penalty": 1.5, "top_k": 7, "eos_token_id": [99], "stop_token_ids": [9],
        "max_new_tokens": 5, "pad_token_id": 0, "num_beams": 1});
    text.override_defaults(&checked(keys).unwrap());
    let server = Server::start(text);
    assert_eq!(server.json(COMPLETE, json!({"prompt": "abcd"})).1["choices"][0]["text"], "ab");
    let request = server.engine.last.lock().unwrap().take().unwrap();
    let sampling = &request.sampling;
    assert_eq!((sampling.temperature, sampling.presence_penalty, sampling.top_k, request.max_tokens), (0.0, 1.5, 7, 5));
    assert_eq!(sampling.stop_tokens, [9, 99, 256]);
    for (name, value) in
        [("temprature", json!(1)), ("top_p", json!(2)), ("min_p", json!("low")), ("num_beams", json!(4))]
    {
        assert!(checked(json!({name: value})).unwrap_err().contains(name));
    }
    let mut text = crate::text(false);
    for ids in [json!(99), json!(null)] {
        text.override_defaults(&checked(json!({"eos_token_id": ids})).unwrap());
    }
    assert_eq!(Server::start(text).json(COMPLETE, json!({"prompt": "abcd"})).1["choices"][0]["text"], "abcd".repeat(4));
    assert!(checked(json!({"eos_token_id": 300})).unwrap().check_stop_tokens(300).unwrap_err().contains("below 300"));
}

#[test]
fn salts_and_the_servers_seed_reach_the_engine() {
    let run = || {
        let server =
            Server::with(text(false), (ModelConfig { seed: Some(5), ..model_config(LIMITS) }, server_config()));
        [None, Some("a"), Some("b"), Some("a")].map(|salt| {
            server.json(COMPLETE, json!({"prompt": "a", "cache_salt": salt}));
            let request = server.engine.last.lock().unwrap().take().unwrap();
            (request.cache_salt, request.sampling.seed)
        })
    };
    let seen @ [none, a, b, again] = run();
    assert!(none.0 != a.0 && a.0 != b.0 && a.0 == again.0 && a.1 != again.1);
    assert_eq!(run(), seen);
}

#[test]
fn slow_senders_keep_nobody_out() {
    let server = capped(Caps { queued_requests: Some(2), client_time: Duration::from_secs(600), ..Caps::DEFAULT });
    let begin = |start: &str| {
        let mut stream = TcpStream::connect(server.address).unwrap();
        stream.write_all(start.as_bytes()).unwrap();
        stream
    };
    let mut heads: Vec<_> = (0..50).map(|_| begin("GET /hea")).collect();
    let _bodies = [(); 5].map(|()| begin("POST /v1/completions HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n{"));
    assert_eq!(server.json(COMPLETE, json!({"prompt": "a", "user": "a".repeat(20_000)})).0, 200);
    heads[0].write_all(b"lth HTTP/1.1\r\n\r\n").unwrap();
    assert!(read_through(&heads[0], b'}').starts_with("HTTP/1.1 200"));
    assert!(transcript(&server, "\x16\x03\x01").contains(" 400 "));
}

#[test]
fn small_requests_pass_large_ones_that_wait_for_memory() {
    let server = capped(Caps { replies_bytes: Some(1 << 20), ..Caps::DEFAULT });
    let large = json!({"prompt": "~", "n": 8, "max_tokens": 500, "logprobs": 20});
    let _held = [(); 2].map(|()| server.send(COMPLETE, &large));
    let is_one = |line: &str| line.starts_with("vllm:num_requests_waiting") && line.ends_with(" 1.0");
    wait_until(|| receive(server.send("GET /metrics", "")).1.lines().any(is_one));
    assert_eq!(server.json("GET /memory", "").1["measured"]["requests_waiting"], 1);
    assert_eq!(server.json(COMPLETE, json!({"prompt": "a"})).0, 200);
    assert_eq!(server.json("POST /tokenize", json!({"prompt": "a"})).0, 200);
}

#[test]
fn the_operators_length_caps_every_answer_and_a_whole_float_is_an_integer() {
    let mut text = text(false);
    text.override_defaults(
        &GenerationConfig::new(serde_json::from_value(json!({"max_new_tokens": 4})).unwrap()).unwrap(),
    );
    let server = Server::start(text);
    for (asked, given) in [(json!(null), 4), (json!(9999), 4), (json!(2.0), 2)] {
        let reply = server.json(COMPLETE, json!({"prompt": "a", "max_tokens": asked, "seed": 1.0, "top_k": 40.0})).1;
        assert_eq!(reply["usage"]["completion_tokens"], given, "{reply}");
    }
    assert_eq!(server.json(COMPLETE, json!({"prompt": "a", "max_tokens": 2.5})).0, 400);
}
