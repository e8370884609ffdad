//! One call's quota, in an arena that has room for many times as much.

use std::time::Duration;

use plimsoll_fence::{Allocator, Allowance, Breach, Fence, helper};

const NAME: &str = "quota-helper";
const QUOTA_BYTES: u64 = 1 << 20;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

/// The helper takes as many eighths of the quota as the message says, and keeps them.
#[ctor::ctor(unsafe)]
fn before_main() {
    if helper::is(NAME) {
        helper::serve(|_| {
            |message: Vec<u8>| {
                std::hint::black_box(vec![1u8; usize::from(message[0]) * QUOTA_BYTES as usize / 8].leak());
                message
            }
        });
    }
}

#[test]
fn a_call_is_held_to_its_own_quota() {
    let (heap_bytes, call_time) = (32 * QUOTA_BYTES, Duration::from_secs(60));
    let allowance = Allowance { heap_bytes, call_bytes: QUOTA_BYTES, call_time, lanes: 1, stack_bytes: 256 << 10 };
    let fence = Fence::new(NAME, allowance, Vec::new()).unwrap();
    for _ in 0..3 {
        assert_eq!(fence.call(&[7]), Ok(vec![7]), "what earlier calls have kept does not count");
    }
    assert_eq!(fence.call(&[9]), Err(Breach::Memory(QUOTA_BYTES)));
    assert_eq!((fence.call(&[7]), fence.endings()), (Ok(vec![7]), 1));
    let held = fence.footprint().ended_bytes;
    assert!(!cfg!(target_os = "linux") || (21 * QUOTA_BYTES / 8..allowance.resident_bytes()).contains(&held), "{held}");
}
