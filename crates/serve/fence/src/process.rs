//! A helper, as the server holds it.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;

use crate::exit::{self, ExitCause, LastWords};
use crate::{Allowance, wire};

/// How often a waiting call looks at its deadline and at the queue.
pub const TICK: Duration = Duration::from_millis(25);
const START_TIME: Duration = Duration::from_secs(60);
/// A helper that has not obeyed the order to end by then is killed.
const END_TIME: Duration = Duration::from_secs(1);
/// All that a helper gets of the server's environment, which holds keys and tokens.
const VARIABLES: [&str; 4] = ["TZ", "TZDIR", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH"];

/// How to start one.
pub struct Spec {
    /// The name that the program is run under.
    pub name: &'static str,
    pub allowance: Allowance,
    pub setup: Vec<u8>,
}

/// One life of a helper. The next usually runs in the same process.
pub struct Process {
    host: Arc<OsProcess>,
    lanes: Vec<UnixStream>,
    /// Set once it has ended.
    blame: OnceLock<Option<(ExitCause, usize)>>,
}

/// The system's process.
struct OsProcess {
    child: Mutex<Child>,
    /// The helper exits when this closes.
    control: UnixStream,
}

impl Process {
    /// Returns once the helper is ready for calls. One that is killed while it starts gets a second try.
    pub fn start(spec: &Spec, last: Option<Arc<Self>>) -> io::Result<Self> {
        if let Some(process) = last.and_then(|last| Self::start_in(last.host.clone(), spec).ok()) {
            return Ok(process);
        }
        let spawn = || Self::start_in(Arc::new(OsProcess::spawn(spec)?), spec);
        spawn().or_else(|_| spawn())
    }

    fn start_in(host: Arc<OsProcess>, spec: &Spec) -> io::Result<Self> {
        let lanes = host.set_up(spec).inspect_err(|_| host.kill())?;
        Ok(Self { host, lanes, blame: OnceLock::new() })
    }

    /// `goes_on` is asked at each tick, with the time waited so far.
    pub fn call(
        &self,
        lane: usize,
        message: [&[u8]; 2],
        mut goes_on: impl FnMut(Duration) -> bool,
    ) -> io::Result<Vec<u8>> {
        let mut socket = Waiting::new(&self.lanes[lane], |waited| !self.host.is_suspended() && goes_on(waited));
        wire::send_parts(&mut socket, message)?;
        wire::receive(socket)
    }

    /// Ends the helper. If it had left by itself, says which lane it blamed. `on_end` runs for the first caller only.
    /// `peak_bytes` is raised to what the helper held.
    pub fn end(&self, peak_bytes: &AtomicU64, on_end: impl FnOnce()) -> Option<(ExitCause, usize)> {
        *self.blame.get_or_init(|| {
            on_end();
            let (mut control, mut words) = (self.host.control_within(END_TIME), LastWords::default());
            let obeyed = control.write_all(&[wire::END]).and_then(|()| control.read_exact(&mut words));
            let (blame, bytes) = obeyed.inspect_err(|_| self.host.kill()).ok().map(|()| exit::decode(words))?;
            peak_bytes.fetch_max(bytes, Ordering::Relaxed);
            blame
        })
    }

    pub fn has_ended(&self) -> bool {
        self.blame.get().is_some()
    }

    pub fn id(&self) -> u32 {
        self.host.id()
    }
}

impl OsProcess {
    fn spawn(spec: &Spec) -> io::Result<Self> {
        let (control, stdin) = UnixStream::pair()?;
        let child = Command::new(exit::program()?)
            .arg0(spec.name)
            .env_clear()
            .envs(std::env::vars_os().filter(|(name, _)| VARIABLES.iter().any(|kept| name == kept)))
            .stdin(OwnedFd::from(stdin))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()?;
        Ok(Self { child: Mutex::new(child), control })
    }

    /// Gives the server's ends of the lanes.
    fn set_up(&self, spec: &Spec) -> io::Result<Vec<UnixStream>> {
        let pairs = (0..spec.allowance.lanes).map(|_| UnixStream::pair());
        let (lanes, theirs): (Vec<_>, Vec<_>) = pairs.collect::<io::Result<_>>()?;
        for socket in lanes.iter().chain([&self.control]) {
            socket.set_read_timeout(Some(TICK))?;
            socket.set_write_timeout(Some(TICK))?;
        }
        wire::send_sockets(&self.control, &theirs)?;
        let mut control = self.control_within(START_TIME);
        wire::send(&mut control, &postcard::to_allocvec(&spec.allowance).map_err(io::Error::other)?)?;
        wire::send(&mut control, &spec.setup)?;
        wire::receive(control)?;
        Ok(lanes)
    }

    fn control_within(&self, time: Duration) -> impl Read + Write {
        Waiting::new(&self.control, move |waited| waited < time && !self.is_suspended())
    }

    /// Waits until its memory is free.
    fn kill(&self) {
        let mut child = self.child.lock();
        child.kill().and_then(|()| child.wait()).ok();
    }

    fn id(&self) -> u32 {
        self.child.lock().id()
    }

    /// By a signal. Its calls would run out of time through no fault of their own.
    #[allow(unsafe_code)]
    fn is_suspended(&self) -> bool {
        // SAFETY: all zeros is a valid `siginfo_t`, and `waitid` only fills it in.
        unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            libc::waitid(libc::P_PID, self.id(), &mut info, libc::WSTOPPED | libc::WNOHANG | libc::WNOWAIT);
            info.si_code == libc::CLD_STOPPED
        }
    }
}

impl Drop for OsProcess {
    fn drop(&mut self) {
        self.kill();
    }
}

/// A socket that asks at each tick whether to go on waiting. It counts ticks rather than read a clock, so that a paused
/// container or a sleeping laptop uses up no deadline.
struct Waiting<'a, F> {
    socket: &'a UnixStream,
    waited: Duration,
    goes_on: F,
}

impl<'a, F: FnMut(Duration) -> bool> Waiting<'a, F> {
    fn new(socket: &'a UnixStream, goes_on: F) -> Self {
        Self { socket, waited: Duration::ZERO, goes_on }
    }

    fn retry(&mut self, mut transfer: impl FnMut(&UnixStream) -> io::Result<usize>) -> io::Result<usize> {
        loop {
            match transfer(self.socket) {
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
                outcome => return outcome,
            }
            self.waited += TICK;
            if !(self.goes_on)(self.waited) {
                return Err(ErrorKind::TimedOut.into());
            }
        }
    }
}

impl<F: FnMut(Duration) -> bool> Read for Waiting<'_, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.retry(|mut socket| socket.read(buffer))
    }
}

impl<F: FnMut(Duration) -> bool> Write for Waiting<'_, F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice]) -> io::Result<usize> {
        self.retry(|mut socket| socket.write_vectored(slices))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
