//! Standard error, written by a thread of its own, so that a stream that is closed, full or unread stops nothing.
//!
//! It is hand-written because `tracing-appender` bounds lines and not bytes, and does not count failed writes.

mod json;

use std::backtrace::{Backtrace, BacktraceStatus};
use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, IsTerminal, PipeReader, Read, Write};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard, OnceLock, PoisonError, RwLock};
use std::thread;
use std::time::Duration;

use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::dynamic_filter_fn;
use tracing_subscriber::fmt::format::{Format, Writer};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::util::SubscriberInitExt;

const STACK_BYTES: usize = 64 << 10;
/// A longer line of a library's is passed on in parts.
const FOREIGN_LINE_BYTES: u64 = 4 << 10;
/// The other half of the ledger's share is for the lines that are being written.
const QUEUE_BYTES: usize = plimsoll_launch::LOG_BYTES as usize / 2;
/// How long an exit waits for a slow reader.
pub const EXIT_PATIENCE: Duration = Duration::from_secs(2);
/// How long other output waits for the lines that should come before it.
pub const ORDER_PATIENCE: Duration = Duration::from_millis(100);

static QUEUE: Mutex<Backlog> = Mutex::new(Backlog { text: Vec::new(), has_writer: false, is_writing: false, lost: 0 });
static CHANGED: Condvar = Condvar::new();
/// The log starts before the flags are read, so these two can change.
static IS_JSON: AtomicBool = AtomicBool::new(false);
static LEVEL: RwLock<Level> = RwLock::new(Level::INFO);
/// The real standard error, once a pipe has taken its place.
static STREAM: OnceLock<File> = OnceLock::new();

struct Backlog {
    text: Vec<u8>,
    has_writer: bool,
    is_writing: bool,
    lost: u64,
}

/// Takes whole lines, and neither waits nor fails.
struct Log;

/// In the format that has been chosen.
struct EventFormat(Format);

/// Sends `tracing`'s events and the messages of panics through the queue.
pub fn start() {
    let has_writer = thread::Builder::new().name("log".into()).stack_size(STACK_BYTES).spawn(write_lines).is_ok();
    *queue() = Backlog { text: Vec::with_capacity(QUEUE_BYTES), has_writer, is_writing: false, lost: 0 };
    let colour = io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    let subscriber = tracing_subscriber::fmt().with_writer(|| Log).with_ansi(colour).with_max_level(Level::TRACE);
    let subscriber = subscriber.event_format(EventFormat(Format::default().with_target(false))).finish();
    subscriber.with(dynamic_filter_fn(|event, _| LEVEL.read().is_ok_and(|level| *event.level() <= *level))).init();
    std::panic::set_hook(Box::new(|panic| {
        let (thread, trace) = (thread::current(), Backtrace::capture());
        let trace = if trace.status() == BacktraceStatus::Captured { trace.to_string() } else { String::new() };
        let message = format!("thread '{}' {panic}\n{trace}", thread.name().unwrap_or("unnamed"));
        write_plain(Level::ERROR, message.trim_end());
        flush(ORDER_PATIENCE);
    }));
}

pub fn set_json(is_json: bool) {
    IS_JSON.store(is_json, Ordering::Relaxed);
}

pub fn is_json() -> bool {
    IS_JSON.load(Ordering::Relaxed)
}

pub fn set_level(level: Level) {
    *LEVEL.write().unwrap_or_else(PoisonError::into_inner) = level;
}

/// Whatever the log's level. As text, it has no time or level before it.
pub fn write_plain(level: Level, message: &str) {
    let line = if is_json() { json::of_message(level, message) } else { format!("{message}\n") };
    let _ = Log.write(line.as_bytes());
}

/// For a log in JSON. MPI, NVIDIA's libraries and Rust's own runtime write straight to standard error, so a pipe takes its
/// place, and each of their lines becomes a warning. A pipe is no terminal, so no progress bar is drawn either.
pub fn catch_other_writers() {
    let divert = || {
        let ((reader, writer), stream) = (io::pipe()?, File::from(io::stderr().as_fd().try_clone_to_owned()?));
        thread::Builder::new().name("stderr".into()).stack_size(STACK_BYTES).spawn(|| pass_on(reader))?;
        STREAM.get_or_init(|| stream);
        plimsoll_launch::process::divert_stderr(writer.as_fd())
    };
    if is_json()
        && queue().has_writer
        && let Err(error) = divert()
    {
        tracing::warn!("what libraries write to standard error will not be JSON: {error}");
    }
}

/// Waits until the queue has been written, or for `patience`.
pub fn flush(patience: Duration) {
    drop(CHANGED.wait_timeout_while(queue(), patience, |queue| queue.is_writing || !queue.text.is_empty()));
}

pub fn lost_lines() -> u64 {
    queue().lost
}

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static> FormatEvent<S, N> for EventFormat {
    fn format_event(&self, context: &FmtContext<S, N>, mut writer: Writer, event: &Event) -> std::fmt::Result {
        if is_json() { writer.write_str(&json::of_event(event)) } else { self.0.format_event(context, writer, event) }
    }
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

fn pass_on(pipe: PipeReader) {
    let (mut pipe, mut line) = (BufReader::with_capacity(FOREIGN_LINE_BYTES as usize, pipe), Vec::new());
    while pipe.by_ref().take(FOREIGN_LINE_BYTES).read_until(b'\n', &mut line).is_ok_and(|bytes| bytes > 0) {
        if !line.trim_ascii().is_empty() {
            write_plain(Level::WARN, String::from_utf8_lossy(&line).trim_end());
        }
        line.clear();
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
            match STREAM.get().map_or_else(|| io::stderr().write(bytes), |mut stream| stream.write(bytes)) {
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
