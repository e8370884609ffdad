//! This process's allocator and limits, and what the kernel counts against it.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering};

use plimsoll_fence::Footprint;

/// One heap for all threads, with large blocks mapped on their own, so that resident memory follows what is in use.
pub fn tune_allocator() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `mallopt` takes two integers, and no other thread has started.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10);
    }
}

/// Hands freed memory back to the system.
pub fn trim_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `malloc_trim` takes an integer, and may be called from any thread.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Raises the limit on open files towards `wanted`, and returns it.
pub fn allow_files(wanted: u64) -> u64 {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: each call takes an integer and a pointer to a live `rlimit`.
    unsafe {
        libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit);
        let raised = libc::rlimit { rlim_cur: wanted.clamp(limit.rlim_cur, limit.rlim_max), ..limit };
        if libc::setrlimit(libc::RLIMIT_NOFILE, &raised) == 0 { raised.rlim_cur } else { limit.rlim_cur }
    }
}

/// Points standard error at a pipe that a thread of this process reads. An exit or an abort then waits a moment, so that a
/// library's last words are passed on.
pub fn divert_stderr(pipe: BorrowedFd) -> io::Result<()> {
    extern "C" fn pause() {
        // SAFETY: `poll` is async-signal-safe, and with no descriptors it only waits.
        unsafe { libc::poll(std::ptr::null_mut(), 0, 100) };
    }
    extern "C" fn pause_and_abort(signal: i32) {
        pause();
        // SAFETY: both calls are async-signal-safe, and take integers.
        unsafe {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        }
    }
    // SAFETY: `pipe` is open, and the two handlers have the signatures that these calls expect.
    unsafe {
        if libc::dup2(pipe.as_raw_fd(), libc::STDERR_FILENO) < 0 {
            return Err(io::Error::last_os_error());
        }
        libc::atexit(pause);
        libc::signal(libc::SIGABRT, pause_and_abort as *const () as usize);
    }
    Ok(())
}

pub fn ignore_stop_signals() {
    for signal in [libc::SIGTERM, libc::SIGINT] {
        // SAFETY: no handler is installed, so nothing runs in a signal's context.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
}

/// A log file that reaches `ulimit -f` would otherwise end the process. This way, the write fails.
pub fn survive_file_size_limit() {
    // SAFETY: no handler is installed, so nothing runs in a signal's context.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
}

/// Lets other threads go first. Outside Linux, the call would apply to the whole process.
pub fn lower_thread_priority() {
    #[cfg(target_os = "linux")]
    // SAFETY: `nice` takes an integer.
    unsafe {
        libc::nice(10);
    }
}

pub fn physical_bytes() -> u64 {
    // SAFETY: `sysconf` takes an integer.
    let [pages, page_bytes] = [libc::_SC_PHYS_PAGES, libc::_SC_PAGESIZE].map(|name| unsafe { libc::sysconf(name) });
    pages.max(0) as u64 * page_bytes.max(0) as u64
}

/// Of this process and its helpers together, with the code that they share counted once. Linux only, like the next two.
pub fn resident_bytes(helpers: &[Footprint]) -> Option<u64> {
    Some(status("self", "VmRSS:")? + helpers.iter().map(helper_bytes).sum::<u64>())
}

/// A helper keeps its pages until it ends, and then says what it held. One that is killed counts only if it was read in time.
pub fn peak_bytes(helpers: &[Footprint]) -> Option<u64> {
    static PEAK: AtomicU64 = AtomicU64::new(0);
    let bytes = status("self", "VmHWM:")? + helpers.iter().map(|it| helper_bytes(it).max(it.ended_bytes)).sum::<u64>();
    Some(PEAK.fetch_max(bytes, Ordering::Relaxed).max(bytes))
}

/// What this process has resident, less the pages of the program's own files.
pub fn anonymous_bytes() -> Option<u64> {
    status("self", "RssAnon:")
}

fn helper_bytes(helper: &Footprint) -> u64 {
    helper.process_id.and_then(|id| status(&id.to_string(), "RssAnon:")).unwrap_or(0)
}

fn status(process: &str, key: &str) -> Option<u64> {
    field(&std::fs::read_to_string(format!("/proc/{process}/status")).ok()?, key).map(|kibibytes| kibibytes * 1024)
}

/// The number after `key`, in a file of one key a line.
pub(crate) fn field(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == key).then(|| words.next()?.parse().ok())?
    })
}
