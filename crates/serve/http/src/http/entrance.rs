//! Takes one port's connections, from the start to the end of the drain.

use std::convert::Infallible;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::connection::{Door, converse};
use super::port::{HANDSHAKE_TIME, stop_handshakes};
use crate::state::State;

const RETRY_TIME: Duration = Duration::from_millis(50);

pub struct Entrance {
    door: Rc<Door>,
    limit: usize,
    connections: JoinSet<()>,
    /// It waits for room here, where the start of the drain cannot drop it.
    accepted: Option<(TcpStream, SocketAddr)>,
}

impl Entrance {
    pub fn new(state: &Arc<State>, is_for_metrics: bool, limit: usize) -> Self {
        let door = Rc::new(Door { state: state.clone(), is_for_metrics, crowded: Default::default() });
        Self { door, limit, connections: JoinSet::new(), accepted: None }
    }

    /// Returns after `closing`, when every connection that the kernel had completed has been served, and has closed.
    pub async fn keep(mut self, listener: TcpListener, closing: impl Future<Output = ()>) {
        tokio::select! {
            never = self.accept(&listener) => match never {},
            () = closing => {}
        }
        match stop_handshakes(&listener) {
            Ok(()) => sleep(HANDSHAKE_TIME).await,
            Err(error) => tracing::debug!("a connection that comes as the port closes may be reset: {error}"),
        }
        if let Err(error) = self.empty_backlog(listener).await {
            tracing::warn!("connections that were waiting as the port closed may have been reset: {error}");
        }
        while self.connections.join_next().await.is_some() {}
    }

    async fn accept(&mut self, listener: &TcpListener) -> Infallible {
        loop {
            tokio::select! {
                Some(_) = self.connections.join_next() => {}
                accepted = listener.accept() => match accepted {
                    Ok(accepted) => {
                        self.accepted = Some(accepted);
                        self.let_in().await;
                    }
                    Err(error) => {
                        tracing::debug!("cannot accept a connection: {error}");
                        self.door.crowded.notify_one();
                        sleep(RETRY_TIME).await;
                    }
                },
            }
        }
    }

    /// Asks the kernel itself, since the runtime may not have heard of the last connection yet.
    async fn empty_backlog(&mut self, listener: TcpListener) -> io::Result<()> {
        let listener = listener.into_std()?;
        loop {
            self.let_in().await;
            match listener.accept() {
                Ok((stream, peer)) => {
                    stream.set_nonblocking(true)?;
                    self.accepted = Some((TcpStream::from_std(stream)?, peer));
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// At the limit, the connection that has been idle for longest makes way. While none has, new ones wait in the kernel's
    /// backlog, which costs this process nothing.
    async fn let_in(&mut self) {
        while self.connections.try_join_next().is_some() {}
        if self.accepted.is_some() && self.connections.len() >= self.limit {
            self.door.crowded.notify_one();
            self.connections.join_next().await;
        }
        if let Some((stream, peer)) = self.accepted.take() {
            self.connections.spawn_local(converse(self.door.clone(), stream, peer.ip().to_canonical()));
        }
    }
}
