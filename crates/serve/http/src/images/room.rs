//! The memory that one request's files hold.

use hyper::StatusCode;
use parking_lot::Mutex;

use super::scan::PartPath;
use crate::ApiError;
use crate::pool::{Lease, TieredPool};

/// A request waits only for its first lease. Two that waited for more could each hold what the other needs.
pub struct FileRoom {
    bytes_max: usize,
    held: Mutex<Held>,
}

struct Held {
    leases: Vec<Lease>,
    leased_bytes: usize,
    used_bytes: usize,
}

impl FileRoom {
    pub fn new(lease: Lease, leased_bytes: usize, used_bytes: usize, bytes_max: usize) -> Self {
        Self { bytes_max, held: Mutex::new(Held { leases: vec![lease], leased_bytes, used_bytes }) }
    }

    /// Room for more of the file at `path`.
    pub fn take(&self, bytes: usize, pool: &TieredPool, path: &PartPath) -> Result<(), ApiError> {
        let mut held = self.held.lock();
        let used_bytes = held.used_bytes.saturating_add(bytes);
        if used_bytes > self.bytes_max {
            return Err(over_limit(path, self.bytes_max));
        }
        if used_bytes > held.leased_bytes {
            let busy = "the server's memory for images is full; try again soon";
            let lease = pool.try_lease(used_bytes - held.leased_bytes);
            held.leases.push(lease.ok_or_else(|| ApiError::new(StatusCode::TOO_MANY_REQUESTS, busy))?);
            held.leased_bytes = used_bytes;
        }
        held.used_bytes = used_bytes;
        Ok(())
    }

    /// Gives back what was leased for files that turned out smaller.
    pub fn settle(&self) {
        let held = &mut *self.held.lock();
        if let [only] = &mut held.leases[..] {
            only.shrink(held.used_bytes);
        }
    }
}

pub fn over_limit(path: &PartPath, bytes_max: usize) -> ApiError {
    path.refusal(format_args!(
        "brings the request's images over the {bytes_max} bytes allowed; send smaller files, or raise --image-memory"
    ))
    .with_code(ApiError::TOO_MANY_IMAGES)
}
