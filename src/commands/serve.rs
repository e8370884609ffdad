use std::io::ErrorKind;
use std::net::TcpListener;
use std::time::Duration;

use plimsoll_http::Limits;
use plimsoll_launch::{Launched, Target, launch, process};

use crate::failure::{Failure, report};
use crate::flags::{EngineFlags, Executor, Serve};
use crate::start;

/// After a fault, the other ranks leave rank 0 this long to answer its clients before they end the job.
const FAREWELL: Duration = Duration::from_secs(3);
/// Open files that are not connections: a checkpoint's shards, and MPI's.
const OTHER_FILES: u64 = 512;

pub fn serve(Serve { model, engine: flags }: &Serve) -> Result<(), Failure> {
    match run(model, flags) {
        Err(failure) if flags.distributed_executor_backend == Executor::Mpi => {
            plimsoll_collective::abort_job(report(&failure).into())
        }
        result => result,
    }
}

fn run(model: &str, flags: &EngineFlags) -> Result<(), Failure> {
    let (options, mut listener) = (start::options(flags), None);
    // A port that is taken should not wait for the weights.
    let listen_and_load_text = |target: &Target, limits: &Limits| {
        prepare(listener.insert(listen(flags)?), flags, limits)?;
        start::text(flags, target, limits)
    };
    let open = || start::open(model, flags, options);
    let leader = match launch(options, open, |overview| start::announce(overview, true), listen_and_load_text)? {
        Launched::Leader(leader) => leader,
        Launched::Follower(follower) => {
            return follower.follow().map_err(|failure| {
                report(&failure);
                std::thread::sleep(FAREWELL);
                Failure::Reported
            });
        }
    };
    let ((engine, front_end), listener) =
        (start::front_end(model, flags, *leader), listener.expect("a leader listens"));
    let address = listener.local_addr().map_err(Failure::failed)?;
    tracing::info!("serving at http://{address}/v1, with a page for browsers at http://{address}/");
    front_end.serve(listener).map_err(Failure::failed)?;
    engine.shutdown();
    Ok(())
}

fn prepare(listener: &TcpListener, flags: &EngineFlags, limits: &Limits) -> Result<(), Failure> {
    if let Some(warning) = flags.access.exposure(listener.local_addr().map_err(Failure::failed)?) {
        tracing::warn!("{warning}");
    }
    process::widen_backlog(listener);
    let wanted = limits.connections() as u64 + OTHER_FILES;
    let allowed = process::allow_files(wanted);
    if allowed < wanted {
        tracing::warn!("only {allowed} files may be open, so some clients may wait; raise `ulimit -Hn` to {wanted}");
    }
    Ok(())
}

fn listen(EngineFlags { host, port, .. }: &EngineFlags) -> Result<TcpListener, Failure> {
    TcpListener::bind((host.trim_matches(['[', ']']), *port)).map_err(|error| {
        let cure = match error.kind() {
            ErrorKind::AddrInUse => "stop the program that is using the port, or choose another with --port",
            ErrorKind::PermissionDenied => "choose a --port above 1023",
            _ => "give --host an address of this machine, such as 127.0.0.1 or 0.0.0.0",
        };
        Failure::Failed(format!("cannot listen on {host:?}, port {port}: {error}; {cure}"))
    })
}
