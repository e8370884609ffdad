//! The reader's memory does not grow with the log. Alone in its process, since it counts every allocation.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::{self, Read};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use plimsoll_doctor::diagnose;

static LIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes to the system's allocator as it came.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK.fetch_max(LIVE.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: the caller's contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

fn peak_bytes(log: impl Read) -> usize {
    let before = LIVE.load(Relaxed);
    PEAK.store(before, Relaxed);
    diagnose(log).unwrap();
    PEAK.load(Relaxed) - before
}

#[test]
fn neither_an_endless_line_nor_endless_processes_are_kept() {
    let process =
        |pid| format!("(W pid={pid}) Model loading took 1 GiB\n(W pid={pid}) File \"a\", line 1, in wake_up\n");
    let processes: String = (0..10_000).map(process).collect();
    // The first reading compiles the patterns.
    peak_bytes(&processes.as_bytes()[..10_000]);
    for peak in [peak_bytes(io::repeat(b'x').take(3 << 20)), peak_bytes(processes.as_bytes())] {
        assert!(peak < 1 << 20, "{peak} bytes");
    }
}
