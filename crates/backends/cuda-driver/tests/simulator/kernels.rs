//! Sound kernels pass, and planted bugs are found, whatever the threads' order.

use plimsoll_cuda_driver::{args, selftest};

use super::*;

fn run(name: &str, bug: bool, seed: u64) -> Result<Vec<u32>> {
    let device = device(seed);
    let values = put(&*device, &[0u32; 192]).part(256, 256);
    device.launch(device.kernel(&ALL[0], name)?.over([2, 1, 1], 64).shared(256), args![values, bug])?;
    Ok(get(&*device, values))
}

#[test]
fn every_twin_gives_what_plain_arithmetic_does() {
    for seed in 0..3 {
        let checks = selftest::primitives(&*device(seed)).unwrap();
        assert!(checks.iter().all(|(_, passed)| matches!(passed, Ok(true))), "{checks:?}");
    }
}

#[test]
fn planted_bugs_are_named() {
    let bugs = [
        ("overrun", "writes 4 bytes out of bounds: at 256 in span 0, which has 256"),
        ("underrun", "reads 4 bytes out of bounds: at -4"),
        ("misaligned_pack", "not aligned to 16"),
        ("misaligned_word", "not aligned to 4"),
        ("shared_overrun", "out of bounds"),
        ("dynamic_overrun", "out of bounds, at 256 in shared memory"),
        ("read_too_soon", "in a race"),
        ("write_too_soon", "read it with no barrier"),
        ("count_too_soon", "in a race"),
        ("wait_after_barrier", "in a race"),
        ("two_barriers", "diverges"),
        ("half_a_shuffle", "has returned"),
        ("global_matrices", "in shared memory"),
        ("early_read", "reads global memory before await_earlier"),
        ("early_return", "returns before await_earlier"),
    ];
    for (seed, (name, words)) in (0..4).flat_map(|seed| bugs.map(|bug| (seed, bug))) {
        run(name, false, seed).unwrap();
        refused(run(name, true, seed), words);
    }
    refused(run("narrow", false, 0), "narrow of planted.cu: thread");
    refused(run("narrow", false, 0), "KERNEL allows 32");
}

#[test]
fn what_was_not_written_or_awaited_is_poison() {
    for (name, seed) in ["unwritten", "unawaited"].into_iter().flat_map(|name| (0..4).map(move |seed| (name, seed))) {
        assert_eq!(run(name, false, seed).unwrap(), [0; 64]);
        assert_eq!(run(name, true, seed).unwrap(), [u32::MAX; 64]);
    }
    let device = device(0);
    assert!(get::<f32>(&*device, device.arena(64).unwrap()).iter().all(|value| value.is_nan()));
}

#[test]
fn the_seed_orders_blocks_warps_and_lanes() {
    let turns = |seed| {
        let device = device(seed);
        let (values, clock) = (put(&*device, &[0u32; 192]), put(&*device, &[0u32]));
        device.launch(device.kernel(&PLANTED, "turns").unwrap().over([3, 1, 1], 64), args![values, clock]).unwrap();
        get::<u32>(&*device, values)
    };
    assert_eq!(turns(1), turns(1));
    let orders: Vec<_> = (0..12).map(turns).collect();
    for other in [1, 32, 64] {
        let earlier = orders.iter().filter(|turns| turns[0] < turns[other]).count();
        assert!((1..orders.len()).contains(&earlier), "thread {other} is always on one side of the first");
    }
}
