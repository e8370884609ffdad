//! The sampler's kernels on simulated cards, against the sampler that sorts.
#![cfg(feature = "cuda-sim")]

#[allow(dead_code, reason = "the host's group is not used here")]
#[path = "../../../runtime/sampler/tests/group/mod.rs"]
mod group;
#[path = "../../../runtime/sampler/tests/scenes/mod.rs"]
mod scenes;

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use group::{shape, shard};
use plimsoll_collective::Collective;
use plimsoll_cuda::sampler::{CudaSampler, workspace_bytes};
use plimsoll_cuda_driver::{Device, DeviceSpan, Pinned};
use plimsoll_request::Mask;
use plimsoll_sampler::{Admission, Answer, SamplerShape, Task};
use scenes::{ROWS, Subject, one_of, simulate, vocab};

#[test]
fn every_rank_count_agrees_with_the_reference() {
    for seed in 0..18 {
        let (mut rng, ranks) = (Rng::with_seed(seed), [1, 1, 2, 1, 3, 1][seed as usize % 6]);
        let mut shape = shape(vocab(&mut rng), ranks, ROWS);
        shape.width = shape.width.next_multiple_of(one_of(&mut rng, [1, 16]));
        simulate(&mut rng, shape, &format!("seed {seed}, {ranks} ranks"), &mut Cards::new(shape, seed));
    }
}

/// On two ranks, the last chunk of the second is all padding.
#[test]
fn rows_of_several_chunks_agree_with_the_reference() {
    for (seed, ranks, width) in [(100, 1, 13_000), (101, 2, 8200)] {
        let shape = SamplerShape { width, ..shape(13_000, ranks, ROWS) };
        simulate(&mut Rng::with_seed(seed), shape, &format!("seed {seed}"), &mut Cards::new(shape, seed));
    }
}

struct Cards {
    width: usize,
    ranks: Vec<Rank>,
}

struct Rank {
    device: Arc<dyn Device>,
    sampler: CudaSampler,
    logits: DeviceSpan,
    staging: Box<dyn Pinned>,
    collective: Box<dyn Collective>,
}

impl Cards {
    /// Odd seeds run as graphs.
    fn new(shape: SamplerShape, seed: u64) -> Self {
        let platform = plimsoll_cuda_driver::simulated(shape.ranks, 1 << 30, seed);
        let rank = |collective: Box<dyn Collective>| {
            let (device, bytes) = (platform.open(collective.rank()).unwrap(), shape.rows * shape.width * 4);
            let [workspace, logits] = [workspace_bytes(&shape) as usize, bytes].map(|it| device.arena(it).unwrap());
            let mut sampler = CudaSampler::new(&*device, shape, collective.rank(), workspace, logits).unwrap();
            let staging = device.pinned(bytes).unwrap();
            device.seal();
            if seed % 2 == 1 {
                sampler.capture(&*device).unwrap();
            }
            Rank { device, sampler, logits, staging, collective }
        };
        let ends = plimsoll_collective::threads(shape.ranks, Duration::from_secs(600));
        Self { width: shape.width, ranks: ends.into_iter().map(rank).collect() }
    }
}

impl Subject for Cards {
    fn admit(&mut self, admission: &Admission) {
        self.ranks.iter_mut().for_each(|rank| rank.sampler.admit(&*rank.device, admission).unwrap());
    }

    fn restrict(&mut self, slot: u32, mask: &Mask) {
        self.ranks.iter_mut().for_each(|rank| rank.sampler.restrict(&*rank.device, slot, mask).unwrap());
    }

    fn answer(&mut self, rows: &[Vec<f32>], tasks: &[Task]) -> Vec<Answer> {
        let width = self.width;
        let mut all: Vec<_> = thread::scope(|scope| {
            let runs: Vec<_> =
                self.ranks.iter_mut().map(|it| scope.spawn(move || it.answer(rows, width, tasks))).collect();
            runs.into_iter().map(|run| run.join().unwrap()).collect()
        });
        assert!(all.iter().all(|answers| *answers == all[0]), "ranks disagree: {all:?}");
        all.swap_remove(0)
    }

    fn last_drawn(&self, slot: u32) -> Vec<u32> {
        self.ranks.iter().map(|rank| rank.sampler.last_drawn(slot)).collect()
    }
}

impl Rank {
    fn answer(&mut self, rows: &[Vec<f32>], width: usize, tasks: &[Task]) -> Vec<Answer> {
        let (shard, mut answers) = (shard(rows, self.collective.rank(), width, width), Vec::new());
        let bytes: &[u8] = bytemuck::cast_slice(&shard);
        self.staging.bytes().unwrap()[..bytes.len()].copy_from_slice(bytes);
        self.staging.upload(0, self.logits.first(bytes.len())).unwrap();
        self.sampler.sample(&*self.device, tasks, &mut *self.collective, &mut answers).unwrap();
        answers
    }
}

#[test]
fn the_selftest_passes() {
    let device = plimsoll_cuda_driver::simulated(1, 1 << 30, 0).open(0).unwrap();
    assert!(plimsoll_cuda::sampler::selftest::error(&*device).unwrap() < 1e-5);
}
