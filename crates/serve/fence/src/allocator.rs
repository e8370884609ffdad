//! A helper's heap: one arena of a fixed size. Counting the bytes in use would miss what fragmentation keeps resident.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::{Cell, UnsafeCell};
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicIsize, AtomicUsize};

use rlsf::{GRANULARITY, Tlsf};

use crate::exit::{ExitCause, LANES_MAX, leave};

/// The system's allocator, until the process becomes a helper. A program that starts helpers must make this its
/// `#[global_allocator]`.
pub struct Allocator;

type Blocks = Tlsf<'static, u32, u32, 32, 32>;

struct Heap {
    /// A spin lock, since a `Mutex` allocates on some systems.
    locked: AtomicBool,
    blocks: UnsafeCell<Blocks>,
    start: AtomicUsize,
    /// Zero outside a helper.
    len: AtomicUsize,
    call_bytes: AtomicIsize,
}

// SAFETY: `blocks` is reached only through `with_blocks`, under the lock.
unsafe impl Sync for Heap {}

static ARENA: Heap = Heap {
    locked: AtomicBool::new(false),
    blocks: UnsafeCell::new(Tlsf::new()),
    start: AtomicUsize::new(0),
    len: AtomicUsize::new(0),
    call_bytes: AtomicIsize::new(0),
};

/// What each lane's call has allocated, less what it has freed.
static GROWTH: [AtomicIsize; LANES_MAX] = [const { AtomicIsize::new(0) }; LANES_MAX];

thread_local!(static LANE: Cell<Option<usize>> = const { Cell::new(None) });

/// From now on, everything is allocated from `heap_bytes`.
pub(crate) fn confine(heap_bytes: usize, call_bytes: usize) {
    let arena = Box::leak(Box::<[u8]>::new_uninit_slice(heap_bytes));
    ARENA.call_bytes.store(call_bytes.try_into().unwrap_or(isize::MAX), Relaxed);
    ARENA.start.store(arena.as_ptr().addr(), Relaxed);
    ARENA.with_blocks(|blocks| drop(blocks.insert_free_block(arena)));
    ARENA.len.store(heap_bytes, Release);
}

/// The calling thread is about to serve a call.
pub(crate) fn open_account(lane: usize) {
    LANE.set(Some(lane));
    GROWTH[lane].store(0, Relaxed);
}

pub(crate) fn lane() -> Option<usize> {
    LANE.get()
}

/// What the call on this thread has allocated so far, less what it has freed.
pub fn growth_bytes() -> isize {
    lane().map_or(0, |lane| GROWTH[lane].load(Relaxed))
}

impl Heap {
    fn with_blocks<T>(&self, work: impl FnOnce(&mut Blocks) -> T) -> T {
        while self.locked.swap(true, Acquire) {
            std::thread::yield_now();
        }
        // SAFETY: this thread holds the lock.
        let result = work(unsafe { &mut *self.blocks.get() });
        self.locked.store(false, Release);
        result
    }

    fn is_open(&self) -> bool {
        self.len.load(Acquire) > 0
    }

    fn holds(&self, pointer: *mut u8) -> bool {
        let len = self.len.load(Acquire);
        pointer.addr().wrapping_sub(self.start.load(Relaxed)) < len
    }

    fn charge(&self, bytes: isize) {
        let Some(lane) = lane() else { return };
        let growth = growth_bytes().saturating_add(bytes);
        GROWTH[lane].store(growth, Relaxed);
        if growth > self.call_bytes.load(Relaxed) {
            leave(ExitCause::OverQuota, Some(lane));
        }
    }
}

/// With its header.
fn block_bytes(size: usize) -> isize {
    (size + GRANULARITY / 2).next_multiple_of(GRANULARITY).try_into().unwrap_or(isize::MAX)
}

fn or_leave(block: Option<NonNull<u8>>) -> *mut u8 {
    let largest = || lane().and((0..LANES_MAX).max_by_key(|&lane| GROWTH[lane].load(Relaxed)));
    block.unwrap_or_else(|| leave(ExitCause::Crowded, largest())).as_ptr()
}

// SAFETY: each block goes back to the allocator that it came from, which its address tells. Nothing here unwinds.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if !ARENA.is_open() {
            // SAFETY: the caller's contract is the same.
            return unsafe { System.alloc(layout) };
        }
        ARENA.charge(block_bytes(layout.size()));
        or_leave(ARENA.with_blocks(|blocks| blocks.allocate(layout)))
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's contract is the same, and a new block has room for its layout.
        unsafe {
            if !ARENA.is_open() {
                return System.alloc_zeroed(layout);
            }
            let block = self.alloc(layout);
            block.write_bytes(0, layout.size());
            block
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        if !ARENA.holds(block) {
            // SAFETY: a block outside the arena is the system's.
            return unsafe { System.dealloc(block, layout) };
        }
        ARENA.charge(-block_bytes(layout.size()));
        // SAFETY: the block came from `allocate` with this alignment, so it is not null.
        ARENA.with_blocks(|blocks| unsafe { blocks.deallocate(NonNull::new_unchecked(block), layout.align()) });
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        if !ARENA.holds(block) {
            // SAFETY: a block outside the arena is the system's. A helper has only a few, from before `confine`.
            return unsafe { System.realloc(block, layout, size) };
        }
        ARENA.charge(block_bytes(size) - block_bytes(layout.size()));
        // SAFETY: as in `dealloc`, and the caller promises that the new size makes a valid layout.
        or_leave(ARENA.with_blocks(|blocks| unsafe {
            blocks.reallocate(NonNull::new_unchecked(block), Layout::from_size_align_unchecked(size, layout.align()))
        }))
    }
}
