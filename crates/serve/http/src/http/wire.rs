//! The socket and the reply as hyper sees them. Between them they know when a reply has left in full.

use std::cell::Cell;
use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use http_body_util::{Either, Full};
use hyper::body::{Body, Bytes, Frame, SizeHint};
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Sleep, sleep};

use super::arrival::WHOLE_BYTES;
use super::{AccessLine, Receipt};
use crate::error::Interruption;
use crate::reply::Pieces;

pub type Progress = Rc<Cell<Phase>>;
type Payload = Either<Full<Bytes>, Pieces>;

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
    pub body: Payload,
    /// `None` where the connection ends with this reply.
    pub progress: Option<Progress>,
    pub line: Rc<AccessLine>,
}

pub struct Wire<'a> {
    stream: &'a mut TcpStream,
    /// What is left of the request. Whatever follows it stays in the socket.
    unread_bytes: usize,
    /// What hyper has been given of it, and the socket still holds.
    peeked_bytes: usize,
    receipt: Receipt,
    progress: Progress,
    line: &'a AccessLine,
    patience: Duration,
    /// Runs while the client takes nothing, since its reply holds memory that others may be waiting for.
    stall: Option<Pin<Box<Sleep>>>,
}

impl<'a> Wire<'a> {
    pub fn new(
        stream: &'a mut TcpStream,
        request_bytes: Option<usize>,
        receipt: Receipt,
        progress: Progress,
        line: &'a AccessLine,
        patience: Duration,
    ) -> Self {
        let unread_bytes = request_bytes.unwrap_or(usize::MAX);
        Self { stream, unread_bytes, peeked_bytes: 0, receipt, progress, line, patience, stall: None }
    }

    fn peek(&mut self, buffer: &mut ReadBuf) -> io::Result<()> {
        let (mut start, end) = ([0; WHOLE_BYTES], self.peeked_bytes + self.unread_bytes.min(buffer.remaining()));
        let (length, _) = recv(&*self.stream, &mut start[..end], RecvFlags::PEEK)?;
        let part = start.get(self.peeked_bytes..length).unwrap_or_default();
        buffer.put_slice(part);
        self.peeked_bytes += part.len();
        self.unread_bytes -= part.len();
        Ok(())
    }

    /// Once the request is taken, empties the socket of what was peeked at.
    fn catch_up(&mut self, context: &Context) -> io::Result<()> {
        if self.peeked_bytes > 0 && self.receipt.is_taken() {
            let bytes = std::mem::take(&mut self.peeked_bytes);
            recv(&*self.stream, &mut [0; WHOLE_BYTES][..bytes], RecvFlags::WAITALL)?;
            // Only now can hyper watch for the client's leaving.
            context.waker().wake_by_ref();
        }
        Ok(())
    }
}

impl AsyncRead for Wire<'_> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        if !self.receipt.is_taken() {
            return if self.unread_bytes == 0 { Poll::Pending } else { Poll::Ready(self.peek(buffer)) };
        }
        self.catch_up(context)?;
        // Past the request, hyper reads only to learn whether the client has gone.
        if self.unread_bytes == 0 {
            let next = ready!(self.stream.poll_peek(context, &mut ReadBuf::new(&mut [0])))?;
            return if next == 0 { Poll::Ready(Ok(())) } else { Poll::Pending };
        }
        let part = buffer.initialize_unfilled_to(self.unread_bytes.min(buffer.remaining()));
        // The socket is read before the runtime is asked, which was told that what had arrived was not yet enough.
        let bytes = match rustix::io::read(&*self.stream, &mut *part) {
            Err(Errno::AGAIN) => {
                let mut part = ReadBuf::new(part);
                ready!(Pin::new(&mut *self.stream).poll_read(context, &mut part))?;
                part.filled().len()
            }
            bytes => bytes?,
        };
        buffer.advance(bytes);
        self.unread_bytes -= bytes;
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Wire<'_> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(self: Pin<&mut Self>, context: &mut Context, slices: &[IoSlice]) -> Poll<io::Result<usize>> {
        let wire = self.get_mut();
        wire.receipt.take();
        wire.catch_up(context)?;
        let Self { stream, stall, patience, line, .. } = wire;
        let written = Pin::new(&mut **stream).poll_write_vectored(context, slices);
        if written.is_ready() {
            *stall = None;
            return written;
        }
        let stall = stall.get_or_insert_with(|| Box::pin(sleep(*patience)));
        ready!(stall.as_mut().poll(context));
        line.note_interruption(Interruption::SlowClient);
        Poll::Ready(Err(ErrorKind::TimedOut.into()))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// hyper flushes once its own buffer is empty, and a TCP socket has nothing more to do.
    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.catch_up(context)?;
        if self.progress.get() == Phase::Written {
            self.progress.set(Phase::Sent);
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.stream).poll_shutdown(context)
    }
}

impl Body for Reply {
    type Data = Bytes;
    type Error = <Payload as Body>::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        if frame.is_none() || self.body.is_end_stream() {
            self.line.note_delivery();
        }
        Poll::Ready(frame)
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
        if let Some(progress) = &self.progress {
            progress.set(Phase::Written);
        }
    }
}
