//! The socket and the reply as hyper sees them. Between them they know when a reply has left in full.

use std::cell::Cell;
use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use http_body_util::{Either, Full};
use hyper::body::{Body, Bytes, Frame, SizeHint};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Sleep, sleep};

use super::access::Entry;
use crate::reply::Pieces;

pub type Turn = Rc<Cell<Phase>>;
type Content = Either<Full<Bytes>, Pieces>;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Phase {
    #[default]
    Busy,
    /// hyper has all of the reply.
    Written,
    /// The kernel has all of it.
    Sent,
}

pub struct Reply {
    pub body: Content,
    /// `None` where the connection ends with this reply.
    pub turn: Option<Turn>,
    pub _entry: Entry,
}

pub struct Wire<'a> {
    stream: &'a mut TcpStream,
    /// Taken from the socket already, along with an earlier request.
    unread: Bytes,
    turn: Turn,
    patience: Duration,
    /// Runs while the client takes nothing, since its reply holds memory that others may be waiting for.
    stall: Option<Pin<Box<Sleep>>>,
}

impl<'a> Wire<'a> {
    pub fn new(stream: &'a mut TcpStream, unread: Bytes, turn: Turn, patience: Duration) -> Self {
        Self { stream, unread, turn, patience, stall: None }
    }

    pub fn into_unread(self) -> Bytes {
        self.unread
    }
}

impl AsyncRead for Wire<'_> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        if self.unread.is_empty() {
            return Pin::new(&mut *self.stream).poll_read(context, buffer);
        }
        let bytes = self.unread.len().min(buffer.remaining());
        buffer.put_slice(&self.unread.split_to(bytes));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Wire<'_> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(self: Pin<&mut Self>, context: &mut Context, slices: &[IoSlice]) -> Poll<io::Result<usize>> {
        let Self { stream, stall, patience, .. } = self.get_mut();
        let written = Pin::new(&mut **stream).poll_write_vectored(context, slices);
        if written.is_ready() {
            *stall = None;
            return written;
        }
        let stall = stall.get_or_insert_with(|| Box::pin(sleep(*patience)));
        stall.as_mut().poll(context).map(|()| Err(ErrorKind::TimedOut.into()))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// hyper flushes once its own buffer is empty, and a TCP socket has nothing more to do.
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        if self.turn.get() == Phase::Written {
            self.turn.set(Phase::Sent);
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.stream).poll_shutdown(context)
    }
}

impl Body for Reply {
    type Data = Bytes;
    type Error = <Content as Body>::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        Pin::new(&mut self.body).poll_frame(context)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        self.turn.iter().for_each(|turn| turn.set(Phase::Written));
    }
}
