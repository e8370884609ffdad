//! A helper that ends says which lane is to blame and what it held, and then replaces its own program with a fresh one.
//!
//! A process that the server spawns shares the server's memory until its `exec`. A watchdog that adds up resident sizes
//! would see the model twice, so a request must not be able to cause a spawn.

use std::ffi::CString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{io, ptr};

use rustix::fs::{Mode, OFlags, open};

pub const LANES_MAX: usize = 8;

/// The blame's code, and then the bytes that were resident.
pub type LastWords = [u8; 9];

/// The program and its name. A helper that ends before it is ready has none, and exits.
static SUCCESSOR: OnceLock<[CString; 2]> = OnceLock::new();
static IS_LEAVING: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExitCause {
    /// The call took more than one call may.
    OverQuota,
    /// The arena is full, and this lane's call has taken the most.
    Crowded,
    /// A panic, or the end of the stack.
    Crashed,
}

const CAUSES: [ExitCause; 3] = [ExitCause::OverQuota, ExitCause::Crowded, ExitCause::Crashed];

/// On Linux it is a link, which still works when an upgrade has replaced the file.
pub fn program() -> io::Result<PathBuf> {
    if cfg!(target_os = "linux") { Ok("/proc/self/exe".into()) } else { std::env::current_exe() }
}

pub fn name_successor() -> io::Result<()> {
    let name = std::env::args_os().next().unwrap_or_default();
    SUCCESSOR.set([CString::new(program()?.into_os_string().into_vec())?, CString::new(name.into_vec())?]).ok();
    Ok(())
}

/// Safe inside an allocator or a signal handler. With no lane, nobody is blamed.
#[allow(unsafe_code)]
pub fn leave(cause: ExitCause, lane: Option<usize>) -> ! {
    let code = lane.map_or(u8::MAX, |lane| (cause as usize * LANES_MAX + lane) as u8);
    let mut words: LastWords = [code; _];
    words[1..].copy_from_slice(&own_bytes().unwrap_or(0).to_le_bytes());
    // SAFETY: these calls are async-signal-safe, and each pointer is to a live value of the type that it expects.
    unsafe {
        while IS_LEAVING.swap(true, Ordering::Relaxed) {
            libc::pause();
        }
        // The write fails if the server has gone.
        if let Some([program, name]) = SUCCESSOR.get()
            && libc::write(libc::STDIN_FILENO, words.as_ptr().cast(), words.len()) == words.len() as isize
        {
            // The signals that a handler has blocked would stay blocked.
            libc::pthread_sigmask(libc::SIG_SETMASK, &std::mem::zeroed(), ptr::null_mut());
            libc::execv(program.as_ptr(), [name.as_ptr(), ptr::null()].as_ptr());
        }
        libc::_exit(1)
    }
}

/// The blame, and the bytes.
pub fn decode([code, bytes @ ..]: LastWords) -> (Option<(ExitCause, usize)>, u64) {
    let blame = CAUSES.get(usize::from(code) / LANES_MAX).map(|&cause| (cause, usize::from(code) % LANES_MAX));
    (blame, u64::from_le_bytes(bytes))
}

/// What is resident, less the pages of files. The system forgets it at `exec`. It allocates nothing, and needs Linux.
fn own_bytes() -> Option<u64> {
    let (file, mut text) = (open(c"/proc/self/statm", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).ok()?, [0; 128]);
    let length = rustix::io::read(file, &mut text).ok()?;
    let mut pages = str::from_utf8(&text[..length]).ok()?.split(' ').map(str::parse::<u64>);
    let (resident, shared) = (pages.nth(1)?.ok()?, pages.next()?.ok()?);
    Some(resident.saturating_sub(shared) * rustix::param::page_size() as u64)
}
