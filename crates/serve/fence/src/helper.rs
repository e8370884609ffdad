//! The inside of a helper.

use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

pub use crate::allocator::growth_bytes;
use crate::exit::{ExitCause, leave, name_successor};
use crate::{Allowance, allocator, wire};

static ASKED: AtomicBool = AtomicBool::new(false);

/// Whether this process was started as the helper of that name.
pub fn is(name: &str) -> bool {
    ASKED.store(true, Ordering::Relaxed);
    std::env::args_os().next().is_some_and(|program| program == name)
}

/// A program that never asks would run its own `main` in each helper, and start more.
pub(crate) fn has_been_asked() -> bool {
    ASKED.load(Ordering::Relaxed)
}

/// Answers calls until the server has gone. `start` takes the [`crate::Fence`]'s setup, and gives the function that
/// turns a message into its reply.
pub fn serve<S: Fn(Vec<u8>) -> Vec<u8> + Sync>(start: impl FnOnce(Vec<u8>) -> S) -> ! {
    set_signals();
    std::panic::set_hook(Box::new(|_| crash(0)));
    run(start).ok();
    crash(0)
}

fn run<S: Fn(Vec<u8>) -> Vec<u8> + Sync>(start: impl FnOnce(Vec<u8>) -> S) -> io::Result<()> {
    let control = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let sockets = wire::receive_sockets(&control)?;
    let allowance: Allowance = postcard::from_bytes(&wire::receive(&control)?).map_err(io::Error::other)?;
    allocator::confine(allowance.heap_bytes as usize, allowance.call_bytes as usize);
    let answer = &start(wire::receive(&control)?);
    name_successor()?;
    thread::scope(|scope| {
        for (lane, socket) in sockets.into_iter().enumerate() {
            let serve_lane = move || -> io::Result<()> {
                loop {
                    allocator::open_account(lane);
                    wire::send(&socket, &answer(wire::receive(&socket)?))?;
                }
            };
            let builder = thread::Builder::new().stack_size(allowance.stack_bytes as usize);
            builder.spawn_scoped(scope, serve_lane).expect("a lane starts");
        }
        // This thread runs no library's code, so it always sees the server's order to end, or the socket close.
        wire::send(&control, &[]).and_then(|()| (&control).read(&mut [0])).ok();
        crash(0)
    })
}

extern "C" fn crash(_signal: i32) -> ! {
    leave(ExitCause::Crashed, allocator::lane())
}

/// A terminal or a service manager signals the whole group, and the server needs its helpers while it drains. Rust
/// meets the end of a stack with `abort`, on that thread, which names the lane.
#[allow(unsafe_code)]
fn set_signals() {
    // SAFETY: all zeros is a valid `sigaction`, and the handler only reads a thread-local integer and exits.
    unsafe {
        // A helper that has been stopped would never see its socket close.
        #[cfg(target_os = "linux")]
        libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong);
        libc::signal(libc::SIGINT, libc::SIG_IGN);
        libc::signal(libc::SIGTERM, libc::SIG_IGN);
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = crash as *const () as usize;
        libc::sigaction(libc::SIGABRT, &action, std::ptr::null_mut());
    }
}
