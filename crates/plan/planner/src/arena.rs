//! A rank's memory on the host, taken once.
//!
//! The allocator is sealed by construction: the only way to an [`Arena`] is [`Arenas::take`], which takes a plan's
//! four sizes at once, and an arena cannot grow.

#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};
use std::{io, ptr, slice};

use crate::{Bytes, RankPlan};

const SMALLEST_PAGE_BYTES: usize = 4096;

pub struct Arenas {
    pub weights: Arena,
    pub cache: Arena,
    pub activations: Arena,
    pub sampler: Arena,
}

/// Zeroed, page-aligned bytes. A page costs no memory until it is written.
pub struct Arena {
    start: *mut u8,
    len: usize,
}

#[derive(Debug, thiserror::Error)]
#[error("the system refused {size} of memory ({cause}); lower --memory-limit, or raise `ulimit -v`")]
pub struct AllocationError {
    size: Bytes,
    cause: io::Error,
}

impl Arenas {
    pub fn take(plan: &RankPlan) -> Result<Self, AllocationError> {
        Ok(Self {
            weights: Arena::map(plan.weight_bytes())?,
            cache: Arena::map(plan.cache_bytes())?,
            activations: Arena::map(plan.activations.bytes)?,
            sampler: Arena::map(plan.sampler_bytes)?,
        })
    }

    /// Makes every page resident now, so that no other program can take it later.
    pub fn touch(&mut self) {
        for arena in [&mut self.weights, &mut self.cache, &mut self.activations, &mut self.sampler] {
            for byte in arena.iter_mut().step_by(SMALLEST_PAGE_BYTES) {
                // SAFETY: the pointer comes from a live reference. The write is volatile because it changes nothing.
                unsafe { ptr::write_volatile(byte, *byte) };
            }
        }
    }
}

impl Arena {
    fn map(bytes: u64) -> Result<Self, AllocationError> {
        let len = usize::try_from(bytes).unwrap_or(usize::MAX);
        let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: a new anonymous mapping, at an address of the kernel's choice, aliases nothing.
        let start = unsafe { libc::mmap(ptr::null_mut(), len.max(1), access, flags, -1, 0) };
        if start == libc::MAP_FAILED {
            return Err(AllocationError { size: Bytes(bytes), cause: io::Error::last_os_error() });
        }
        // Huge pages never reach past the mapping, so they cannot break the plan; a refusal costs only speed.
        #[cfg(target_os = "linux")]
        // SAFETY: the range is the mapping just made, and the advice leaves its contents alone.
        unsafe {
            libc::madvise(start, len, libc::MADV_HUGEPAGE)
        };
        Ok(Self { start: start.cast(), len })
    }
}

impl Deref for Arena {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the mapping holds `len` initialised bytes for as long as `self` lives.
        unsafe { slice::from_raw_parts(self.start, self.len) }
    }
}

impl DerefMut for Arena {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `&mut self` makes the access exclusive.
        unsafe { slice::from_raw_parts_mut(self.start, self.len) }
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `map` made, and no borrow of it is left.
        unsafe { libc::munmap(self.start.cast(), self.len.max(1)) };
    }
}

// SAFETY: an arena owns its bytes, as a `Box<[u8]>` does.
unsafe impl Send for Arena {}
// SAFETY: a shared arena gives only shared access to them.
unsafe impl Sync for Arena {}
