//! Semaphores of bytes, which hold bodies and replies to their shares of the budget.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::budget::KIB;

/// A semaphore of bytes that serves its waiters in order.
pub(crate) struct Pool {
    free_kib: Arc<Semaphore>,
    total_kib: u32,
}

/// Bytes taken from a [`Pool`], until it is dropped.
pub(crate) struct Lease(OwnedSemaphorePermit);

impl Pool {
    pub fn new(bytes: u64) -> Self {
        let total_kib = u32::try_from(bytes / KIB).unwrap_or(u32::MAX);
        Self { free_kib: Arc::new(Semaphore::new(total_kib as usize)), total_kib }
    }

    pub fn total_bytes(&self) -> usize {
        self.total_kib as usize * KIB as usize
    }

    /// Waits for `bytes`, which must not exceed the total.
    pub async fn lease(&self, bytes: usize) -> Lease {
        debug_assert!(bytes <= self.total_bytes());
        Lease(self.free_kib.clone().acquire_many_owned(kib(bytes)).await.expect("a pool is never closed"))
    }

    pub fn try_lease(&self, bytes: usize) -> Option<Lease> {
        self.free_kib.clone().try_acquire_many_owned(kib(bytes)).ok().map(Lease)
    }
}

/// Room for replies, or for images' files. A small request may take it from either pool.
pub(crate) struct TieredPool {
    main: Pool,
    small: Pool,
    waiting: AtomicUsize,
}

impl TieredPool {
    pub fn new(main_bytes: u64, small_bytes: u64) -> Self {
        let [main, small] = [main_bytes, small_bytes].map(Pool::new);
        Self { main, small, waiting: AtomicUsize::new(0) }
    }

    /// The most that one request may take.
    pub fn total_bytes(&self) -> usize {
        self.main.total_bytes()
    }

    pub fn waiting(&self) -> usize {
        self.waiting.load(Relaxed)
    }

    pub fn try_lease(&self, bytes: usize) -> Option<Lease> {
        self.main.try_lease(bytes).or_else(|| self.is_small(bytes).then(|| self.small.try_lease(bytes))?)
    }

    pub async fn lease(&self, bytes: usize) -> Lease {
        let _waiting = Counted::new(&self.waiting);
        tokio::select! {
            biased;
            lease = self.main.lease(bytes) => lease,
            lease = self.small.lease(bytes), if self.is_small(bytes) => lease,
        }
    }

    fn is_small(&self, bytes: usize) -> bool {
        bytes <= self.small.total_bytes() / 2
    }
}

/// Bounds how many of the places one model's requests hold.
pub(crate) struct Seats {
    /// A seat counts as one KiB.
    pool: Pool,
    waiting: AtomicUsize,
}

impl Seats {
    pub fn new(count: usize) -> Self {
        Self { pool: Pool::new(count as u64 * KIB), waiting: AtomicUsize::new(0) }
    }

    pub fn waiting(&self) -> usize {
        self.waiting.load(Relaxed)
    }

    pub fn try_take(&self) -> Option<Lease> {
        self.pool.try_lease(1)
    }

    pub async fn take(&self) -> Lease {
        let _waiting = Counted::new(&self.waiting);
        self.pool.lease(1).await
    }
}

impl Lease {
    /// Gives back what it has beyond `bytes`.
    pub fn shrink(&mut self, bytes: usize) {
        drop(self.0.split(self.0.num_permits().saturating_sub(kib(bytes) as usize)));
    }

    pub fn covers(&self, bytes: usize) -> bool {
        self.0.num_permits() >= kib(bytes) as usize
    }
}

/// Counts as one until it is dropped.
pub(crate) struct Counted<'a>(&'a AtomicUsize);

impl<'a> Counted<'a> {
    pub fn new(count: &'a AtomicUsize) -> Self {
        count.fetch_add(1, Relaxed);
        Self(count)
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

fn kib(bytes: usize) -> u32 {
    u32::try_from((bytes as u64).div_ceil(KIB)).unwrap_or(u32::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pool_lends_no_more_than_it_has() {
        let pool = Pool::new(4 * KIB);
        let mut lease = pool.try_lease(3000).unwrap();
        assert!(lease.covers(3072) && !lease.covers(3073));
        assert!(pool.try_lease(1025).is_none());
        lease.shrink(1025);
        assert!(pool.try_lease(2048).is_some() && pool.try_lease(2049).is_none());
        drop(lease);
        assert!(pool.try_lease(4096).is_some());
    }
}
