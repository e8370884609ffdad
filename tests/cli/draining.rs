//! After SIGTERM, a request is served or its connection is refused.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::harness::{Folder, together, wait_until};

const REQUEST: &str = "POST /v1/completions HTTP/1.1\r\nContent-Length: 29\r\n\r\n{\"prompt\":\"a\",\"max_tokens\":1}";

fn finish(mut stream: TcpStream, rest: &str) -> String {
    let mut reply = String::new();
    stream.write_all(rest.as_bytes()).unwrap();
    stream.read_to_string(&mut reply).unwrap();
    reply
}

#[test]
fn every_connection_that_was_made_is_served_and_the_next_server_takes_the_port_meanwhile() {
    let folder = Folder::new("llama");
    let mut server = folder.serve("--shutdown-timeout 600 --client-timeout-seconds 600");
    let address = server.address().to_owned();
    let [mut kept, silent, mut begun, mut idle] = [(); 4].map(|()| TcpStream::connect(&address).unwrap());
    kept.write_all(b"GET /health HTTP/1.1\r\n\r\n").unwrap();
    BufReader::new(&kept).read_until(b'}', &mut Vec::new()).unwrap();
    begun.write_all(&REQUEST.as_bytes()[..9]).unwrap();

    server.terminate();
    let is_refused = |error: std::io::Error| error.kind() == ErrorKind::ConnectionRefused;
    let quickly = std::time::Duration::from_millis(20);
    wait_until(|| TcpStream::connect_timeout(&address.parse().unwrap(), quickly).is_err_and(is_refused));
    for mut stream in [&kept, &silent] {
        stream.write_all(&REQUEST.as_bytes()[..9]).unwrap();
    }
    let next = folder.serve(&format!("--port {}", address.rsplit(':').next().unwrap()));
    assert_eq!(next.address(), address);
    assert_eq!(idle.read(&mut [0]).unwrap(), 0, "a connection that stays idle does not keep the server");
    for stream in [kept, silent, begun] {
        let reply = finish(stream, &REQUEST[9..]);
        assert!(reply.starts_with("HTTP/1.1 200") && reply.contains("connection: close"), "{reply}");
    }
    assert!(server.process.wait().unwrap().success());
}

/// With few connections allowed, most of the clients are in the kernel's backlog when the signal comes.
#[cfg(target_os = "linux")]
#[test]
fn no_connection_is_reset_in_a_stream_of_new_ones() {
    for flags in ["--max-connections 2", ""] {
        let mut server = Folder::new("llama").serve(&format!("--shutdown-timeout 600 {flags}"));
        let served = AtomicUsize::new(0);
        together(16, |_| {
            loop {
                let stream = match TcpStream::connect(server.address()) {
                    Ok(stream) => stream,
                    Err(error) => return assert_eq!(error.kind(), ErrorKind::ConnectionRefused),
                };
                assert!(finish(stream, "GET /health HTTP/1.0\r\n\r\n").contains(" 200 OK"));
                if served.fetch_add(1, Ordering::Relaxed) == 100 {
                    server.terminate();
                }
            }
        });
        assert!(server.process.wait().unwrap().success());
    }
}

#[test]
fn the_port_for_metrics_shows_the_drain_to_its_end() {
    let metrics = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let flags = format!("--shutdown-timeout 600 --client-timeout-seconds 600 --metrics-port {}", metrics.port());
    let mut server = Folder::new("llama").serve(&flags);
    let mut begun = TcpStream::connect(server.address()).unwrap();
    begun.write_all(&REQUEST.as_bytes()[..9]).unwrap();
    server.terminate();
    let get = |route: &str| finish(TcpStream::connect(metrics).unwrap(), &format!("GET {route} HTTP/1.0\r\n\r\n"));
    wait_until(|| get("/health").contains(" 503 "));
    assert!(get("/metrics").contains("plimsoll:open_requests"));
    assert!(finish(begun, &REQUEST[9..]).starts_with("HTTP/1.1 200"));
    assert!(server.process.wait().unwrap().success());
}
