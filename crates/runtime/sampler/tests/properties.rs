//! Random batches, with all options mixed, against the sampler that sorts.

mod group;
mod scenes;

use fastrand::Rng;
use group::{Group, shape};
use plimsoll_request::Mask;
use plimsoll_sampler::{Admission, Answer, SamplerShape, Task};
use scenes::{ROWS, Subject, one_of, simulate, vocab};

#[test]
fn every_rank_count_agrees_with_the_reference() {
    for seed in 0..60 {
        for ranks in [1, 2, 3, 5, 7] {
            let mut rng = Rng::with_seed(seed);
            let mut shape = shape(vocab(&mut rng), ranks, ROWS);
            // Rounding up leaves the last ranks of a small vocabulary nothing but padding.
            shape.width = shape.width.next_multiple_of(one_of(&mut rng, [1, 16]));
            simulate(&mut rng, shape, &format!("seed {seed}, {ranks} ranks"), &mut HostPasses::new(shape, true));
        }
    }
}

#[test]
fn threads_and_batch_mates_change_no_bit() {
    for seed in 1000..1030 {
        let run = |threads, batched| {
            let mut rng = Rng::with_seed(seed);
            let shape = SamplerShape { threads, ..shape(vocab(&mut rng), 2, ROWS) };
            simulate(&mut rng, shape, &format!("seed {seed}, {threads} threads"), &mut HostPasses::new(shape, batched))
        };
        assert!(run(3, true) == run(1, false), "seed {seed}");
    }
}

#[test]
fn a_real_vocabulary_agrees_with_the_reference() {
    for (seed, ranks) in [(2000, 1), (2001, 5)] {
        let shape = shape(49_152, ranks, ROWS);
        simulate(&mut Rng::with_seed(seed), shape, &format!("seed {seed}"), &mut HostPasses::new(shape, true));
    }
}

struct HostPasses {
    group: Group,
    /// Otherwise each sequence's rows are sampled alone.
    batched: bool,
}

impl HostPasses {
    fn new(shape: SamplerShape, batched: bool) -> Self {
        Self { group: Group::new(shape), batched }
    }
}

impl Subject for HostPasses {
    fn admit(&mut self, admission: &Admission) {
        self.group.admit(admission);
    }

    fn answer(&mut self, rows: &[Vec<f32>], tasks: &[Task], masks: &[Option<Mask>]) -> Vec<Answer> {
        let (mut answers, is_batched) = (Vec::new(), self.batched);
        for tasks in tasks.chunk_by(|_, next| is_batched || next.after().is_some()) {
            let own = answers.len()..answers.len() + tasks.len();
            answers.extend(self.group.sample_masked(&rows[own.clone()], tasks, &masks[own]).0);
        }
        answers
    }

    fn last_drawn(&self, slot: u32) -> Vec<u32> {
        self.group.ranks.iter().map(|rank| rank.sampler.last_drawn(slot)).collect()
    }
}
