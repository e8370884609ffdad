use std::io::ErrorKind;
use std::net::TcpListener;
use std::time::Duration;

use plimsoll_engine::Rank;

use crate::cluster::Cluster;
use crate::failure::{Failure, say};
use crate::flags::{EngineFlags, Executor, Serve};
use crate::launch::Launch;
use crate::process;
use crate::target::Target;

/// After a fault, the other ranks leave rank 0 this long to answer its clients before they end the job.
const FAREWELL: Duration = Duration::from_secs(3);
/// Open files that are not connections: a checkpoint's shards, and MPI's.
const OTHER_FILES: u64 = 512;

pub fn serve(Serve { model, engine: flags }: &Serve) -> Result<(), Failure> {
    match flags.distributed_executor_backend {
        Executor::Threads => {
            let launch = Launch::plan(Target::open(model, flags)?.on_device(flags)?, flags)?;
            lead(launch, Launch::local_ranks)
        }
        Executor::Mpi => {
            serve_rank(model, flags).or_else(|failure| plimsoll_collective::abort_job(failure.report().into()))
        }
    }
}

/// One process of an MPI job.
fn serve_rank(model: &str, flags: &EngineFlags) -> Result<(), Failure> {
    let mut cluster = Cluster::join(flags)?;
    let mut target = Target::open(model, flags)?;
    cluster.agree(&mut target, flags)?;
    let launch = Launch::plan(target, flags);
    if cluster.leads() {
        lead(launch?, |launch| Ok(vec![cluster.load(launch)?]))
    } else {
        // Every rank comes to the same verdict, and rank 0 prints it.
        let launch = launch.map_err(|failure| cluster.once(failure))?;
        let (launch, _) = launch.fetch_weights()?;
        let rank = cluster.load(&launch)?;
        // A launcher passes SIGTERM to every rank. Rank 0 needs the others while it drains, and then stops them.
        process::ignore_sigterm();
        plimsoll_engine::follow(rank).map_err(|fault| {
            Failure::from(fault).report();
            std::thread::sleep(FAREWELL);
            Failure::Reported
        })
    }
}

fn lead<'a>(launch: Launch<'a>, load: impl FnOnce(&Launch<'a>) -> Result<Vec<Rank>, Failure>) -> Result<(), Failure> {
    say(launch.report());
    let (listener, text) = (listen(launch.flags)?, launch.text()?);
    if let Some(warning) = launch.flags.access.exposure(listener.local_addr().map_err(Failure::failed)?) {
        tracing::warn!("{warning}");
    }
    let (launch, is_replanned) = launch.fetch_weights()?;
    if is_replanned {
        say(launch.report());
    }
    allow_connections(&launch, &listener);
    let ranks = load(&launch)?;
    let (engine, front_end) = launch.start(ranks, text);
    tracing::info!("serving at http://{}/v1", listener.local_addr().map_err(Failure::failed)?);
    front_end.serve(listener).map_err(Failure::failed)?;
    engine.shutdown();
    Ok(())
}

fn allow_connections(Launch { target, fitted, .. }: &Launch, listener: &TcpListener) {
    process::widen_backlog(listener);
    let wanted = target.host.limits(&fitted.plan, fitted.ledger.max_model_len).connections() as u64 + OTHER_FILES;
    let allowed = process::allow_files(wanted);
    if allowed < wanted {
        tracing::warn!("only {allowed} files may be open, so some clients may wait; raise `ulimit -Hn` to {wanted}");
    }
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
