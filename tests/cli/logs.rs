//! Whatever becomes of standard error, the server starts, answers and stops.

use std::fs::File;
use std::io::Write;
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};

use crate::harness::{BINARY, Folder, wait_until};

struct Logging {
    process: Child,
    url: String,
}

impl Logging {
    /// `prelude` is for the shell that starts it.
    fn start(folder: &Folder, prelude: &str, stream: OwnedFd) -> Self {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let mut command = Command::new("sh");
        command.args(["-c", &format!("{prelude} exec \"$0\" \"$@\""), BINARY]);
        command.args(folder.serve_arguments(&format!("--port {port} --enforce-eager")));
        let process = command.stdin(Stdio::null()).stdout(stream.try_clone().unwrap()).stderr(stream).spawn().unwrap();
        let server = Self { process, url: format!("http://127.0.0.1:{port}") };
        wait_until(|| server.get("/health").is_some());
        server
    }

    fn get(&self, path: &str) -> Option<String> {
        let config = ureq::config::Config::builder().http_status_as_error(false).proxy(None).build();
        config.new_agent().get(format!("{}{path}", self.url)).call().ok()?.body_mut().read_to_string().ok()
    }

    fn lost_lines(&self) -> u64 {
        let metrics = self.get("/metrics").unwrap();
        let line = metrics.lines().find(|line| line.starts_with("plimsoll:log_lines_lost_total")).unwrap();
        line.rsplit(' ').next().unwrap().parse().unwrap()
    }

    fn stop(mut self) {
        assert!(Command::new("kill").arg(self.process.id().to_string()).status().unwrap().success());
        wait_until(|| self.process.try_wait().unwrap().is_some());
        assert!(self.process.wait().unwrap().success());
    }
}

impl Drop for Logging {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// A stream that takes no more, and its other end.
fn full_stream(blocking: bool) -> (OwnedFd, UnixStream) {
    let (mut stream, reader) = UnixStream::pair().unwrap();
    stream.set_nonblocking(true).unwrap();
    while stream.write(&[b'.'; 512]).is_ok() {}
    stream.set_nonblocking(!blocking).unwrap();
    (stream.into(), reader)
}

#[test]
fn a_stream_that_is_closed_full_or_unread_loses_lines_and_counts_them() {
    let folder = Folder::new("llama");
    let ((unread, _reader), (non_blocking, _other_reader)) = (full_stream(true), full_stream(false));
    let (closed, file) = (full_stream(true).0, File::create(folder.path().join("log")).unwrap());
    for (prelude, stream) in [("", closed), ("ulimit -f 0;", file.into()), ("", unread), ("", non_blocking)] {
        let server = Logging::start(&folder, prelude, stream);
        wait_until(|| {
            (0..100).for_each(|_| drop(server.get(&format!("/{}", "a".repeat(2000))).unwrap()));
            server.lost_lines() > 0
        });
        server.stop();
    }
}

#[test]
fn a_stream_that_works_gets_every_line_up_to_the_last() {
    let folder = Folder::new("llama");
    let server = Logging::start(&folder, "", File::create(folder.path().join("log")).unwrap().into());
    (0..200).for_each(|_| drop(server.get("/v1/models").unwrap()));
    assert_eq!(server.lost_lines(), 0);
    server.stop();
    let log = std::fs::read_to_string(folder.path().join("log")).unwrap();
    assert!(log.matches("/v1/models").count() == 200 && log.contains("shutting down"), "{log}");
}
