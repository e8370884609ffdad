//! A request that has arrived whole is only peeked at until it has room for its reply. If there is none, it goes back to
//! waiting in its socket, where it holds no place and no room for its body.

use std::cell::Cell;
use std::rc::Rc;

/// Shared by a request's handler and its connection.
#[derive(Clone, Default)]
pub struct Receipt(Rc<Cell<Custody>>);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Custody {
    #[default]
    Taken,
    Peeked,
    PutBack {
        reply_bytes: usize,
    },
}

impl Receipt {
    pub fn peeked() -> Self {
        Self(Rc::new(Cell::new(Custody::Peeked)))
    }

    pub fn take(&self) {
        self.0.set(Custody::Taken);
    }

    pub fn is_taken(&self) -> bool {
        self.0.get() == Custody::Taken
    }

    /// Returns only if the request has left its socket already. Otherwise the connection drops the handler.
    pub async fn put_back(&self, reply_bytes: usize) {
        if !self.is_taken() {
            self.0.set(Custody::PutBack { reply_bytes });
            std::future::pending().await
        }
    }

    /// What the reply of a request that has been put back needs.
    pub fn wanted_bytes(&self) -> Option<usize> {
        if let Custody::PutBack { reply_bytes } = self.0.get() { Some(reply_bytes) } else { None }
    }
}
