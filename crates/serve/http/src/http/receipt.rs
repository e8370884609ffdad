//! A request that has arrived whole is only peeked at until it has a seat and room for its reply. If it lacks one, it goes
//! back to waiting in its socket, where it holds no place and no room for its body.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use crate::pool::Lease;

/// Shared by a request's handler and its connection.
#[derive(Clone, Default)]
pub struct Receipt(Rc<(Cell<Custody>, RefCell<Option<Lease>>)>);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wanted {
    /// With the model of this index.
    Seat(usize),
    ReplyBytes(usize),
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Custody {
    #[default]
    Taken,
    Peeked,
    PutBack(Wanted),
}

impl Receipt {
    pub fn new(is_peeked: bool, seat: Option<Lease>) -> Self {
        Self(Rc::new((Cell::new(if is_peeked { Custody::Peeked } else { Custody::Taken }), RefCell::new(seat))))
    }

    pub fn take(&self) {
        self.0.0.set(Custody::Taken);
    }

    pub fn is_taken(&self) -> bool {
        self.0.0.get() == Custody::Taken
    }

    /// It is kept until the request ends, even through a wait in its socket.
    pub fn seat(&self) -> &RefCell<Option<Lease>> {
        &self.0.1
    }

    /// Returns only if the request has left its socket already. Otherwise the connection drops the handler.
    pub async fn put_back(&self, wanted: Wanted) {
        if !self.is_taken() {
            self.0.0.set(Custody::PutBack(wanted));
            std::future::pending().await
        }
    }

    /// What a request that has been put back needs.
    pub fn wanted(&self) -> Option<Wanted> {
        if let Custody::PutBack(wanted) = self.0.0.get() { Some(wanted) } else { None }
    }
}
