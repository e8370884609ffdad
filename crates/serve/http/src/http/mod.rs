//! Listening and shutting down, on one thread.

mod access;
mod arrival;
mod connection;
mod intake;
mod openapi;
mod origin;
mod page;
mod places;
mod receipt;
mod routes;
mod upload;
mod wire;

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Resource, getrlimit};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

pub(crate) use self::intake::{Caller, Upload};
pub(crate) use self::places::{BodyRoom, Places};
pub(crate) use self::receipt::Receipt;
use crate::state::State;
use crate::{ApiError, ServeError};

/// For open requests to be told that the server is closing.
const CLOSE_TIME: Duration = Duration::from_millis(500);
/// Open files that connections leave for starting a helper, and for the rest of the process.
const OTHER_FILES: u64 = 128;
const RETRY_TIME: Duration = Duration::from_millis(50);

pub(crate) async fn serve(state: Arc<State>, listener: std::net::TcpListener) -> Result<(), ServeError> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    listener.set_nonblocking(true)?;
    let listener = TcpListener::from_std(listener)?;
    let mut connections = JoinSet::new();
    let terminated = async {
        terminate.recv().await;
        drain(&state).await;
    };
    let outcome = tokio::select! {
        never = accept(&state, listener, &mut connections) => match never {},
        stopped = state.engine_stopped() => Err(stopped),
        _ = interrupt.recv() => Ok(()),
        () = pin!(terminated) => Ok(()),
    };
    state.close(outcome.clone().map_or_else(ApiError::from, |()| ApiError::shutting_down()));
    let _ = timeout(CLOSE_TIME, async { while connections.join_next().await.is_some() {} }).await;
    Ok(outcome?)
}

/// At the limit, the connection that has been idle for longest makes way. While none has, new ones wait in the kernel's
/// backlog, which costs this process nothing.
async fn accept(state: &Arc<State>, listener: TcpListener, connections: &mut JoinSet<()>) -> Infallible {
    let files = getrlimit(Resource::Nofile).current.map_or(u64::MAX, |files| files - OTHER_FILES.min(files / 2));
    let limit = state.config.limits.connections().min(files.try_into().unwrap_or(usize::MAX));
    loop {
        tokio::select! {
            Some(_) = connections.join_next() => {}
            accepted = listener.accept() => match accepted {
                Ok((stream, _)) => {
                    while connections.try_join_next().is_some() {}
                    if connections.len() >= limit {
                        state.crowded.notify_one();
                        connections.join_next().await;
                    }
                    connections.spawn_local(connection::converse(state.clone(), stream));
                }
                Err(error) => {
                    tracing::debug!("cannot accept a connection: {error}");
                    state.crowded.notify_one();
                    sleep(RETRY_TIME).await;
                }
            },
        }
    }
}

/// The listener stays open meanwhile, so that a load balancer gets an answer that it can act on.
async fn drain(state: &State) {
    let time = state.config.drain_time;
    state.start_draining();
    tracing::info!("shutting down; {} open requests have {time:?} to finish", state.places.open());
    let finished = async {
        while state.places.open() > 0 {
            sleep(RETRY_TIME).await;
        }
    };
    let _ = timeout(time, finished).await;
}
