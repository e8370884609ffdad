//! What was settled about a request before any of it was read.

use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use super::places::BodyRoom;
use super::{AccessLine, Receipt};
use crate::ApiError;
use crate::images::Attachments;
use crate::state::State;

pub struct Intake {
    pub arrived: Instant,
    pub room: Result<BodyRoom, ApiError>,
    pub receipt: Receipt,
    pub line: Rc<AccessLine>,
}

impl Intake {
    /// For a second request that hyper finds in what was measured as one.
    pub fn unexpected(state: &Arc<State>, client: IpAddr) -> Self {
        let (arrived, room) =
            (Instant::now(), Err(ApiError::bad_request("the previous request's length was ambiguous")));
        let line = AccessLine::new(state, client, arrived, Receipt::default());
        Self { arrived, room, receipt: Receipt::default(), line }
    }
}

/// Who has sent a request, and when.
#[derive(Clone, Copy)]
pub struct Caller {
    pub arrived: Instant,
    /// Which API key the request has, from 1; or 0. Tenants share no cached prefix.
    pub tenant: u64,
}

/// A request's body, with the room that pays for it.
pub struct Upload {
    pub bytes: Vec<u8>,
    pub room: BodyRoom,
    pub caller: Caller,
    /// Once they have been taken out of the bytes.
    pub images: Option<Arc<Attachments>>,
}
