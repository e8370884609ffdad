//! A group of ranks that takes whole rows of logits, for the tests and the benchmark.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use plimsoll_collective::Collective;
use plimsoll_request::{Mask, Sampling};
use plimsoll_sampler::{Admission, Answer, LogitsTile, Sampler, SamplerShape, Task, Traffic, Workers, workspace_bytes};

pub struct Group {
    shape: SamplerShape,
    pub ranks: Vec<Rank>,
}

pub struct Rank {
    pub sampler: Sampler,
    shape: SamplerShape,
    workspace: Vec<u64>,
    collective: Box<dyn Collective>,
}

impl Group {
    pub fn new(shape: SamplerShape) -> Self {
        let rank = |collective: Box<dyn Collective>| Rank {
            sampler: Sampler::new(shape, collective.rank()),
            shape,
            workspace: vec![0; workspace_bytes(&shape) / 8],
            collective,
        };
        let collectives = plimsoll_collective::threads(shape.ranks, Duration::from_secs(60));
        Self { shape, ranks: collectives.into_iter().map(rank).collect() }
    }

    pub fn admit(&mut self, admission: &Admission) {
        for rank in &mut self.ranks {
            rank.sampler.admit(bytemuck::cast_slice_mut(&mut rank.workspace), admission);
        }
    }

    /// What all ranks agree on.
    #[allow(dead_code, reason = "not every target that shares this file draws with no mask")]
    pub fn sample(&mut self, rows: &[impl AsRef<[f32]>], tasks: &[Task]) -> (Vec<Answer>, Traffic) {
        self.sample_masked(rows, tasks, &[])
    }

    pub fn sample_masked(
        &mut self,
        rows: &[impl AsRef<[f32]>],
        tasks: &[Task],
        masks: &[Option<Mask>],
    ) -> (Vec<Answer>, Traffic) {
        let (width, stride) = (self.shape.width, self.shape.width + 3);
        let mut results: Vec<_> = thread::scope(|scope| {
            let ranks =
                self.ranks.iter_mut().enumerate().map(|(index, rank)| (shard(rows, index, width, stride), rank));
            let runs: Vec<_> =
                ranks.map(|(shard, rank)| scope.spawn(move || rank.sample(&shard, stride, tasks, masks))).collect();
            runs.into_iter().map(|run| run.join().unwrap()).collect()
        });
        assert!(results.iter().all(|result| *result == results[0]), "ranks disagree: {results:?}");
        results.swap_remove(0)
    }
}

impl Rank {
    pub fn sample(
        &mut self,
        logits: &[f32],
        stride: usize,
        tasks: &[Task],
        masks: &[Option<Mask>],
    ) -> (Vec<Answer>, Traffic) {
        let (workspace, mut answers) = (bytemuck::cast_slice_mut(&mut self.workspace), Vec::new());
        let tile = LogitsTile { logits, stride, tokens: self.shape.tokens(self.collective.rank()), tasks, masks };
        let traffic =
            self.sampler.sample(workspace, tile, &Threads(self.shape.threads), &mut *self.collective, &mut answers);
        (answers, traffic.unwrap())
    }
}

/// A rank's columns. Its padding, and the gaps between its rows, would win any draw that read them.
pub fn shard(rows: &[impl AsRef<[f32]>], rank: usize, width: usize, stride: usize) -> Vec<f32> {
    let mut shard = vec![f32::INFINITY; rows.len() * stride];
    for (piece, row) in shard.chunks_mut(stride).zip(rows) {
        let mine = row.as_ref().chunks(width).nth(rank).unwrap_or_default();
        piece[..mine.len()].copy_from_slice(mine);
    }
    shard
}

/// Even shards, one thread, and a slot for each row.
pub fn shape(vocab: usize, ranks: usize, rows: usize) -> SamplerShape {
    SamplerShape { vocab, width: vocab.div_ceil(ranks), ranks, slots: rows, rows, threads: 1 }
}

/// A sequence with no history. Its choice is its slot.
pub fn fresh(slot: u32, sampling: &Sampling) -> Admission {
    let sampling = Arc::new(sampling.clone());
    Admission { slot, choice: slot, sampling, prompt_tokens: 0, prompt: Arc::new([]), output: Vec::new() }
}

/// Close to a standard normal.
pub fn bell(rng: &mut fastrand::Rng) -> f32 {
    (0..12).map(|_| rng.f32()).sum::<f32>() - 6.0
}

struct Threads(usize);

impl Workers for Threads {
    fn for_each(&self, count: usize, job: &(dyn Fn(usize, usize) + Sync)) {
        assert!(count > 1, "workers were woken for {count} jobs");
        thread::scope(|scope| {
            for thread in 0..self.0 {
                scope.spawn(move || (thread..count).step_by(self.0).for_each(|index| job(index, thread)));
            }
        });
    }
}
