use std::io::ErrorKind;
use std::time::Duration;

use plimsoll_http::{Limits, Port, Ports, ServerLimits};
use plimsoll_launch::{Launched, Target, launch, process};

use crate::default_model::named_or_default;
use crate::failure::{Failure, report};
use crate::flags::{EngineFlags, Executor, Serve};
use crate::start::{self, ModelChoice};

/// After a fault, the other ranks leave rank 0 this long to answer its clients before they end the job.
const FAREWELL: Duration = Duration::from_secs(3);
/// Open files that are not connections, for each model: its checkpoint's shards, and MPI's.
const OTHER_FILES: u64 = 512;

pub fn serve(serve @ Serve { engine: flags, .. }: &Serve) -> Result<(), Failure> {
    match run(serve) {
        Err(failure) if flags.distributed_executor_backend == Executor::Mpi => {
            plimsoll_collective::abort_job(report(&failure).into())
        }
        result => result,
    }
}

fn run(Serve { model, listed, engine: flags }: &Serve) -> Result<(), Failure> {
    let (mut options, mut ports) = (start::options(flags), None);
    let mut models = ModelChoice::list(model, listed, flags);
    if models.is_empty() {
        models.push(ModelChoice::alone(named_or_default(None, flags, &mut options)?, flags, options));
    }
    // A port that is taken should not wait for the weights.
    let reserve_and_load_text = |targets: &[Target], limits: &[Limits]| {
        prepare(&ports.insert(reserve_ports(flags)?).api, flags, limits)?;
        start::texts(&models, targets, limits)
    };
    let open = || start::open_all(&models);
    let leader = match launch(options, open, |overview| start::announce(overview, true), reserve_and_load_text)? {
        Launched::Leader(leader) => leader,
        Launched::Follower(follower) => {
            return follower.follow().map_err(|failure| {
                report(&failure);
                std::thread::sleep(FAREWELL);
                Failure::Reported
            });
        }
    };
    let (engine, front_end) = start::front_end(&models, flags, *leader)?;
    front_end.serve(ports.expect("a leader has its ports")).map_err(Failure::failed)?;
    engine.shutdown();
    Ok(())
}

fn prepare(port: &Port, flags: &EngineFlags, limits: &[Limits]) -> Result<(), Failure> {
    flags.images.access(limits.iter().any(|limits| limits.images.is_some()))?;
    if let Some(warning) = flags.access.exposure(port.address().map_err(Failure::failed)?) {
        tracing::warn!("{warning}");
    }
    let wanted = ServerLimits::of(limits).connections as u64 + limits.len() as u64 * OTHER_FILES;
    let allowed = process::allow_files(wanted);
    if allowed < wanted {
        tracing::warn!("only {allowed} files may be open, so some clients may wait; raise `ulimit -Hn` to {wanted}");
    }
    Ok(())
}

fn reserve_ports(EngineFlags { host, port, server, .. }: &EngineFlags) -> Result<Ports, Failure> {
    if *port != 0 && server.metrics_port == Some(*port) {
        return Err(Failure::bad_input(format!("--metrics-port and --port are both {port}; give each its own")));
    }
    let metrics_host = server.metrics_host.as_ref().unwrap_or(host);
    Ok(Ports {
        api: reserve(host, *port, "--")?,
        metrics: server.metrics_port.map(|port| reserve(metrics_host, port, "--metrics-")).transpose()?,
    })
}

/// `flag` is how the names of the two flags start.
fn reserve(host: &str, port: u16, flag: &str) -> Result<Port, Failure> {
    Port::reserve(host.trim_matches(['[', ']']), port).map_err(|error| {
        let cure = match error.kind() {
            ErrorKind::AddrInUse => {
                format!("stop the program that is using the port, or choose another with {flag}port")
            }
            ErrorKind::PermissionDenied => format!("choose a {flag}port above 1023"),
            _ => format!("give {flag}host an address of this machine, such as 127.0.0.1 or 0.0.0.0"),
        };
        Failure::Failed(format!("cannot listen on {host:?}, port {port}: {error}; {cure}"))
    })
}
