//! Standard error, written by a thread of its own, so that a stream that is closed, full or unread stops nothing.
//!
//! It is hand-written because `tracing-appender` bounds lines and not bytes, and does not count failed writes.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

/// The other half of the ledger's share is for the lines that are being written.
const QUEUE_BYTES: usize = plimsoll_launch::LOG_BYTES as usize / 2;
/// How long an exit waits for a slow reader.
pub const EXIT_PATIENCE: Duration = Duration::from_secs(2);
/// How long other output waits for the lines that should come before it.
pub const ORDER_PATIENCE: Duration = Duration::from_millis(100);

static QUEUE: Mutex<Backlog> = Mutex::new(Backlog { text: Vec::new(), has_writer: false, is_writing: false, lost: 0 });
static CHANGED: Condvar = Condvar::new();

struct Backlog {
    text: Vec<u8>,
    has_writer: bool,
    is_writing: bool,
    lost: u64,
}

/// Takes whole lines, and neither waits nor fails.
pub struct Log;

/// Sends `tracing`'s events and the messages of panics through the queue.
pub fn start() {
    let has_writer = thread::Builder::new().name("log".into()).stack_size(64 << 10).spawn(write_lines).is_ok();
    *queue() = Backlog { text: Vec::with_capacity(QUEUE_BYTES), has_writer, is_writing: false, lost: 0 };
    let colour = io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    tracing_subscriber::fmt().with_writer(|| Log).with_target(false).with_ansi(colour).init();
    std::panic::set_hook(Box::new(|panic| {
        let (thread, trace) = (thread::current(), Backtrace::capture());
        let trace = if trace.status() == BacktraceStatus::Captured { trace.to_string() } else { String::new() };
        let _ = Log.write(format!("thread '{}' {panic}\n{trace}", thread.name().unwrap_or("unnamed")).as_bytes());
        flush(ORDER_PATIENCE);
    }));
}

/// Waits until the queue has been written, or for `patience`.
pub fn flush(patience: Duration) {
    drop(CHANGED.wait_timeout_while(queue(), patience, |queue| queue.is_writing || !queue.text.is_empty()));
}

pub fn lost_lines() -> u64 {
    queue().lost
}

impl Write for Log {
    fn write(&mut self, text: &[u8]) -> io::Result<usize> {
        let mut queue = queue();
        // Under a limit on threads nothing can be served either, and the error that says so must get out.
        if !queue.has_writer {
            let _ = io::stderr().write_all(text);
            return Ok(text.len());
        }
        for line in lines(text) {
            let line = line.strip_suffix(b"\n").unwrap_or(line);
            let line = &line[..line.len().min(QUEUE_BYTES / 2)];
            if queue.text.len() + line.len() < QUEUE_BYTES {
                queue.text.extend(line);
                queue.text.push(b'\n');
            } else {
                queue.lost += 1;
            }
        }
        CHANGED.notify_all();
        Ok(text.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn write_lines() {
    let mut text = Vec::with_capacity(QUEUE_BYTES);
    loop {
        let mut waiting = queue();
        waiting.is_writing = false;
        CHANGED.notify_all();
        waiting = CHANGED.wait_while(waiting, |queue| queue.text.is_empty()).unwrap_or_else(PoisonError::into_inner);
        waiting.is_writing = true;
        text.clear();
        std::mem::swap(&mut text, &mut waiting.text);
        drop(waiting);
        // One write for each line, so that the lines of processes that share a pipe do not mix.
        for line in lines(&text) {
            if Patient.write_all(line).is_err() {
                queue().lost += 1;
            }
        }
    }
}

/// Standard error, which waits for a slow reader even if the parent process has made the stream non-blocking.
struct Patient;

impl Write for Patient {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        loop {
            match io::stderr().write(bytes) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => thread::sleep(Duration::from_millis(10)),
                result => return result,
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split_inclusive(|&byte| byte == b'\n')
}

fn queue() -> MutexGuard<'static, Backlog> {
    QUEUE.lock().unwrap_or_else(PoisonError::into_inner)
}
