//! A response body that is written by a future, which runs only as fast as the client reads.

use std::cell::RefCell;
use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use hyper::body::{Body, Bytes, Frame};
use serde::Serialize;
use serde_json::Value;
use tokio::time::{Instant, Sleep, sleep};

const PIECE_BYTES: usize = 4096;
/// A proxy drops a stream that is silent for long, as one is through a long prompt or a tool call.
const LONGEST_SILENCE: Duration = Duration::from_secs(15);
const COMMENT: &[u8] = b": keep-alive\n\n";

/// Sends what has been written whenever the writer waits, so events that are ready together leave together.
/// Dropping it drops the writer, and all that the writer owns.
pub struct Pieces {
    writer: Option<Pin<Box<dyn Future<Output = ()>>>>,
    out: Out,
    silence: Option<Pin<Box<Sleep>>>,
}

/// Where the writer puts its JSON.
#[derive(Clone, Default)]
pub struct Out(Rc<RefCell<Vec<u8>>>);

impl Pieces {
    pub fn new<F: Future<Output = ()> + 'static>(writer: impl FnOnce(Out) -> F) -> Self {
        let out = Out::default();
        Self { writer: Some(Box::pin(writer(out.clone()))), out, silence: None }
    }

    /// For server-sent events, whose writer waits for the engine only between two of them.
    pub fn kept_alive(self) -> Self {
        Self { silence: Some(Box::pin(sleep(LONGEST_SILENCE))), ..self }
    }
}

impl Body for Pieces {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        if self.writer.as_mut().is_some_and(|writer| writer.as_mut().poll(context).is_ready()) {
            self.writer = None;
        }
        let piece = match self.out.0.take() {
            piece if !piece.is_empty() => piece.into_boxed_slice().into(),
            _ if self.writer.is_none() => return Poll::Ready(None),
            _ if self.silence.as_mut().is_some_and(|it| it.as_mut().poll(context).is_ready()) => COMMENT.into(),
            _ => return Poll::Pending,
        };
        self.silence.iter_mut().for_each(|it| it.as_mut().reset(Instant::now() + LONGEST_SILENCE));
        Poll::Ready(Some(Ok(Frame::data(piece))))
    }
}

impl Out {
    pub fn raw(&self, json: &str) {
        self.0.borrow_mut().extend_from_slice(json.as_bytes());
    }

    pub fn value(&self, value: impl Serialize) {
        serde_json::to_writer(&mut *self.0.borrow_mut(), &value).expect("replies have only strings for keys");
    }

    /// Starts a member that is not its object's first.
    pub fn key(&self, name: &str) {
        [",\"", name, "\":"].into_iter().for_each(|json| self.raw(json));
    }

    pub fn member(&self, name: &str, value: impl Serialize) {
        self.key(name);
        self.value(value);
    }

    /// An object with at least one member, less its closing brace.
    pub fn open(&self, object: &Value) {
        self.value(object);
        self.0.borrow_mut().pop();
    }

    /// A server-sent event whose data repeats its name, less its end.
    pub fn open_event(&self, name: &str, mut members: Value) {
        members["type"] = name.into();
        self.raw(&format!("event: {name}\ndata: "));
        self.open(&members);
    }

    pub fn close_event(&self) {
        self.raw("}\n\n");
    }

    /// JSON of any length.
    pub async fn long(&self, json: &str) {
        for part in json.as_bytes().chunks(PIECE_BYTES / 2) {
            self.0.borrow_mut().extend_from_slice(part);
            self.pause().await;
        }
    }

    pub async fn string(&self, text: &str) {
        self.raw("\"");
        self.string_part(text).await;
        self.raw("\"");
    }

    pub async fn string_member(&self, name: &str, text: &str) {
        self.key(name);
        self.string(text).await;
    }

    pub async fn list(&self, items: impl Iterator<Item: Serialize>) {
        self.raw("[");
        for (index, item) in items.enumerate() {
            self.raw(if index > 0 { "," } else { "" });
            self.value(item);
            self.pause().await;
        }
        self.raw("]");
    }

    /// Continues a string whose opening quote has been written.
    pub async fn string_part(&self, mut text: &str) {
        while !text.is_empty() {
            let part;
            (part, text) = text.split_at(text.floor_char_boundary(PIECE_BYTES / 8));
            let quoted = Value::from(part).to_string();
            self.raw(&quoted[1..quoted.len() - 1]);
            self.pause().await;
        }
    }

    /// Waits while a whole piece lies unsent. It needs no waker: a body that has yielded data is polled again.
    pub async fn pause(&self) {
        poll_fn(|_| if self.0.borrow().len() < PIECE_BYTES { Poll::Ready(()) } else { Poll::Pending }).await;
    }
}

#[cfg(test)]
mod tests {
    use http_body_util::BodyExt;

    use super::*;

    #[test]
    fn a_silent_stream_gets_comments() {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        let sent = runtime.block_on(async {
            let pieces = Pieces::new(async |out| {
                for seconds in [10, 10, 40] {
                    sleep(Duration::from_secs(seconds)).await;
                    out.raw("a");
                }
            });
            pieces.kept_alive().collect().await.unwrap().to_bytes()
        });
        assert_eq!(sent, [b"aa", COMMENT, COMMENT, b"a"].concat());
    }
}
