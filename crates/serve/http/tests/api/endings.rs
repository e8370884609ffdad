//! A request that does not finish is counted once, as what it was.

use std::net::TcpStream;
use std::time::Duration;

use plimsoll_http::{Caps, Limits};
use plimsoll_request::{EngineError, Event};
use serde_json::json;

use crate::fixture::{LIMITS, Server, config, receive, text, wait_until};

const COMPLETE: &str = "POST /v1/completions";

fn start(caps: Caps) -> Server {
    Server::with(text(false), config(Limits { caps, ..LIMITS }))
}

/// Each finish reason and each cause that has been counted, once `open` requests are left.
pub fn counts(server: &Server, open: usize) -> String {
    wait_until(|| server.json("GET /load", "").1["server_load"] == open);
    let page = receive(server.send("GET /metrics", "")).1;
    let is_ending = |line: &&str| line.contains("finished_reason=") || line.contains("cause=");
    let counted = page.lines().filter(is_ending).filter(|line| !line.ends_with(" 0"));
    let mut counts = Vec::from_iter(counted.map(|line| line.rsplit_once("=\"").unwrap().1.replace("\"}", "")));
    counts.sort();
    counts.join(", ")
}

fn hold(server: &Server, stream: bool) -> TcpStream {
    let client = server.send(COMPLETE, json!({"prompt": "~", "n": 3, "stream": stream}));
    wait_until(|| server.engine.held.lock().unwrap().len() == 1);
    client
}

fn tell(server: &Server, event: Event) {
    server.engine.held.lock().unwrap()[0].send(event);
}

#[test]
fn a_client_that_leaves_aborts_only_the_choices_that_had_not_ended() {
    for stream in [true, false] {
        let server = start(Caps::DEFAULT);
        let client = hold(&server, stream);
        tell(&server, Event::Token { choice: 1, token: 256, logprobs: None });
        wait_until(|| counts(&server, 1) == "stop 1");
        drop(client);
        assert_eq!(counts(&server, 0), "abort 2, client_left 1, stop 1");
    }
}

#[test]
fn so_does_one_that_leaves_while_it_waits_for_a_place_or_for_reply_memory() {
    let server = start(Caps { replies_bytes: Some(1 << 20), ..Caps::DEFAULT });
    let large = json!({"prompt": "~", "n": 8, "max_tokens": 500, "logprobs": 20});
    let mut held = vec![server.send(COMPLETE, &large)];
    wait_until(|| server.open_tickets() == 1);
    let deferred = server.send(COMPLETE, &large);
    wait_until(|| server.gauge("vllm:num_requests_waiting") == 1.0);
    held.extend((1..68).map(|_| server.send(COMPLETE, json!({"prompt": "~"}))));
    wait_until(|| server.open_tickets() == 68);
    let unread = server.send(COMPLETE, json!({"prompt": "a", "stream": true}));
    assert_eq!(counts(&server, 70), "");
    drop((deferred, unread));
    wait_until(|| counts(&server, 68) == "abort 2, client_left 2");
}

#[test]
fn a_failure_of_the_engine_or_a_grammar_is_an_error_and_a_refusal_is_nothing() {
    let failures = [
        (EngineError::Server("a rank failed".into()), "engine 1, error 3"),
        (EngineError::Request("no token is allowed".into()), "error 3, grammar 1"),
    ];
    for ((failure, expected), stream) in failures.iter().flat_map(|case| [(case, true), (case, false)]) {
        let server = start(Caps::DEFAULT);
        assert_eq!(server.json(COMPLETE, json!({"prompt": []})).0, 400);
        let client = hold(&server, stream);
        tell(&server, Event::Failed(failure.clone()));
        assert!(receive(client).1.contains("error"));
        assert_eq!(counts(&server, 0), *expected);
    }
}

#[test]
fn a_stream_that_is_not_read_is_cut_by_the_server() {
    let server = start(Caps { client_time: Duration::from_secs(1), replies_bytes: Some(32 << 20), ..Caps::DEFAULT });
    let _deaf =
        server.send(COMPLETE, json!({"prompt": "a", "n": 300, "max_tokens": 500, "logprobs": 20, "stream": true}));
    wait_until(|| server.engine.last.lock().unwrap().is_some());
    assert_eq!(counts(&server, 0), "error 300, slow_client 1");
}
