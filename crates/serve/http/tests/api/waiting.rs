//! Clients that wait, and clients that stall. The timeout is long, so nothing here is served because one has run out.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use plimsoll_http::{Caps, Limits};
use serde_json::json;

use crate::fixture::{LIMITS, Server, config, receive, text, wait_until};

const COMPLETE: &str = "POST /v1/completions";
const PATIENT: Caps = Caps { client_time: Duration::from_secs(3600), ..Caps::DEFAULT };

fn start(caps: Caps) -> Server {
    Server::with(text(false), config(Limits { caps, ..LIMITS }))
}

fn begin(server: &Server, start: &str) -> TcpStream {
    let mut stream = TcpStream::connect(server.address).unwrap();
    stream.write_all(start.as_bytes()).unwrap();
    stream
}

#[test]
fn requests_beyond_the_places_wait_unread_and_are_all_served() {
    let server = start(PATIENT);
    let held: Vec<_> = (0..68).map(|_| server.send(COMPLETE, json!({"prompt": "~"}))).collect();
    wait_until(|| server.open_tickets() == 68);
    let queued: Vec<_> = (0..200).map(|_| server.send(COMPLETE, json!({"prompt": "a"}))).collect();
    wait_until(|| server.gauge("vllm:num_requests_waiting") == 200.0);
    assert_eq!(server.json("GET /health", "").0, 200);
    drop(held);
    assert!(queued.into_iter().all(|client| receive(client).0 == 200));
}

#[test]
fn stalled_uploads_of_any_size_keep_no_other_out() {
    let server = start(PATIENT);
    let head = format!("{COMPLETE} HTTP/1.1\r\n");
    let starts = [
        format!("{head}Content-Length: 200000\r\n\r\n{}", " ".repeat(9000)),
        format!("{head}Content-Length: 200000\r\n\r\n{}", " ".repeat(40_000)),
        format!("{head}Transfer-Encoding: chunked\r\n\r\nffff\r\n{}", " ".repeat(40_000)),
        format!("{head}Content-Length: 9\r\nExpect: 100-continue\r\n\r\n"),
        format!("GET /health HTTP/1.1\r\n\r\n{head}"),
    ];
    let _stalled: Vec<_> = starts.iter().cycle().take(100).map(|start| begin(&server, start)).collect();
    for bytes in [0, 12_000, 200_000] {
        assert_eq!(server.json(COMPLETE, json!({"prompt": "a", "user": "a".repeat(bytes)})).0, 200);
    }
    assert!(server.gauge("plimsoll:open_requests") > 10.0, "the last did not wait for all that were before it");
}

#[test]
fn the_longest_idle_connection_makes_way_for_a_new_one() {
    let server = start(Caps { connections: Some(8), ..PATIENT });
    let mut heads: Vec<_> = (0..8).map(|_| begin(&server, "GET /hea")).collect();
    assert_eq!(server.json("GET /health", "").0, 200);
    let is_served = |stream: &mut TcpStream| {
        stream.write_all(b"lth HTTP/1.0\r\n\r\n").is_ok() && stream.read(&mut [0]).is_ok_and(|bytes| bytes == 1)
    };
    assert_eq!(heads.iter_mut().map(is_served).filter(|&served| served).count(), 7);
}

#[test]
fn a_client_that_expects_leave_to_send_gets_it() {
    let server = start(PATIENT);
    let head =
        format!("{COMPLETE} HTTP/1.1\r\nContent-Length: 14\r\nExpect: 100-continue\r\nConnection: close\r\n\r\n");
    let (mut stream, mut leave) = (begin(&server, &head), [0; 25]);
    stream.read_exact(&mut leave).unwrap();
    assert_eq!(&leave, b"HTTP/1.1 100 Continue\r\n\r\n");
    stream.write_all(br#"{"prompt":"a"}"#).unwrap();
    assert_eq!(receive(stream).0, 200);
}

#[test]
fn an_upload_passes_a_queue_that_is_full_of_stalled_ones() {
    let server = start(PATIENT);
    let start = format!("{COMPLETE} HTTP/1.1\r\nContent-Length: 200000\r\nExpect: 100-continue\r\n\r\n");
    let _stalled: Vec<_> = (0..280).map(|_| begin(&server, &start)).collect();
    wait_until(|| server.gauge("plimsoll:open_requests") > 200.0);
    assert_eq!(server.json(COMPLETE, json!({"prompt": "a", "user": "a".repeat(50_000)})).0, 200);
}

#[test]
fn pages_that_are_never_read_do_not_keep_health_out() {
    let server = start(PATIENT);
    let _unread: Vec<_> = (0..17).map(|_| begin(&server, &"GET /openapi.json HTTP/1.1\r\n\r\n".repeat(400))).collect();
    // Connections are served in turns, so those have filled their sockets before the last of these.
    assert!((0..400).all(|_| server.json("GET /health", "").0 == 200));
}

#[test]
fn requests_that_wait_for_reply_memory_hold_no_place_and_no_room_for_a_body() {
    let server = start(Caps { replies_bytes: Some(1 << 20), ..PATIENT });
    let large =
        |prompt| json!({"prompt": prompt, "n": 8, "max_tokens": 500, "logprobs": 20, "user": "a".repeat(20_000)});
    let _running = server.send(COMPLETE, large("~"));
    wait_until(|| server.open_tickets() == 1);
    let mut waiting: Vec<_> = (0..100).map(|_| server.send(COMPLETE, large("a"))).collect();
    wait_until(|| server.gauge("vllm:num_requests_waiting") == 100.0);
    for bytes in [0, 12_000, 200_000] {
        assert_eq!(server.json(COMPLETE, json!({"prompt": "a", "user": "a".repeat(bytes)})).0, 200);
    }
    waiting.truncate(3);
    wait_until(|| server.gauge("plimsoll:open_requests") == 4.0);
    server.engine.held.lock().unwrap().clear();
    assert!(waiting.into_iter().all(|client| receive(client).0 == 200));
}
