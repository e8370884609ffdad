//! Listening and shutting down, on one thread.

mod access;
mod access_line;
mod adapters;
mod arrival;
mod connection;
mod entrance;
mod intake;
mod ollama;
mod openapi;
mod origin;
mod page;
mod places;
mod port;
mod receipt;
mod root_path;
mod routes;
mod sleep;
mod upload;
mod wire;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Resource, getrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{sleep, timeout};

pub(crate) use self::access_line::{AccessLine, TokenTally};
use self::entrance::Entrance;
pub(crate) use self::intake::{Caller, Upload};
pub(crate) use self::places::{BodyRoom, Places};
pub use self::port::{Port, Ports};
pub(crate) use self::receipt::{Receipt, Wanted};
pub(crate) use self::sleep::ORDERS_MAX as SLEEP_ORDERS_MAX;
use crate::budget::METRICS_CONNECTIONS;
use crate::state::State;
use crate::{ApiError, ServeError, metrics};

/// For open requests to be told that the server is closing.
const CLOSE_TIME: Duration = Duration::from_millis(500);
/// Open files that connections leave for starting a helper, and for the rest of the process.
const OTHER_FILES: u64 = 128;

pub(crate) async fn serve(state: Arc<State>, ports: Ports) -> Result<(), ServeError> {
    // Before the ports open, so that no signal can end the process with a connection in a backlog.
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut drained = pin!(open(&state, ports)?);
    let out_of_time = async {
        terminate.recv().await;
        let time = state.config.drain_time;
        state.start_draining();
        tracing::info!("shutting down; {} open requests have {time:?} to finish", state.places.open());
        sleep(time).await;
    };
    let outcome = tokio::select! {
        () = &mut drained => return Ok(()),
        never = metrics::log_status(&state) => match never {},
        stopped = state.engine_stopped() => Err(stopped),
        _ = interrupt.recv() => Ok(()),
        () = out_of_time => Ok(()),
    };
    state.close(outcome.clone().map_or_else(ApiError::from, |()| ApiError::shutting_down()));
    let _ = timeout(CLOSE_TIME, drained).await;
    Ok(outcome?)
}

/// The port for metrics has its own share of the connections, so that a full server is still probed and scraped.
fn open(state: &Arc<State>, Ports { api, metrics }: Ports) -> std::io::Result<impl Future<Output = ()>> {
    let files = getrlimit(Resource::Nofile).current.map_or(u64::MAX, |files| files - OTHER_FILES.min(files / 2));
    let limit = state.limits.connections.min(files.try_into().unwrap_or(usize::MAX));
    let share = if metrics.is_some() { (limit / 2).clamp(1, METRICS_CONNECTIONS) } else { 0 };
    let (api, metrics) = (api.into_listener()?, metrics.map(Port::into_listener).transpose()?);
    let address = api.local_addr()?;
    tracing::info!("serving at http://{address}/v1, with a page for browsers at http://{address}/");
    if let Some(metrics) = &metrics {
        tracing::info!("metrics, with no key, at http://{}/metrics", metrics.local_addr()?);
    }
    let (entrance, state) = (Entrance::new(state, false, (limit - share).max(1)), state.clone());
    Ok(async move {
        let api = entrance.keep(api, state.draining());
        match metrics {
            // It is open until the other has drained, so that the drain can be watched.
            Some(listener) => Entrance::new(&state, true, share).keep(listener, api).await,
            None => api.await,
        }
    })
}
