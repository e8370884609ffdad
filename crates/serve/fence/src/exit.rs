//! A helper's exit status says which lane ended it, and how.

pub const LANES_MAX: usize = 8;
const FIRST_CODE: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The call took more than one call may.
    OverQuota,
    /// The arena is full, and this lane's call has taken the most.
    Crowded,
    /// A panic, or the end of the stack.
    Crashed,
}

const CAUSES: [Cause; 3] = [Cause::OverQuota, Cause::Crowded, Cause::Crashed];

/// Safe inside an allocator or a signal handler. With no lane, nobody is blamed.
#[allow(unsafe_code)]
pub fn leave(cause: Cause, lane: Option<usize>) -> ! {
    let code = lane.map_or(1, |lane| FIRST_CODE + cause as usize * LANES_MAX + lane);
    // SAFETY: `_exit` takes an integer, and runs none of the process's code.
    unsafe { libc::_exit(code as i32) }
}

pub fn decode(code: i32) -> Option<(Cause, usize)> {
    let index = usize::try_from(code).ok()?.checked_sub(FIRST_CODE)?;
    Some((*CAUSES.get(index / LANES_MAX)?, index % LANES_MAX))
}
