//! What the machine can do at best, to set a kernel's speed against: read memory, and multiply in registers.

#![allow(unsafe_code)]

use std::hint::black_box;
use std::time::{Duration, Instant};

use plimsoll_backend::Fault;
use plimsoll_graph::{Code, Packed, WeightType};

use crate::Path;
use crate::isa::{Isa, LANES, Vector, with_isa};
use crate::kernels::dot::Dot;
use crate::pool::ThreadPool;

/// Lines in one task of a sweep. Its streams start an odd count of lines apart, and so in different cache sets.
const TASK_LINES: usize = 16 * 4001;
/// Multiply-adds on each chain in one task.
const ROUNDS: usize = 20_000;

/// The instructions that a kernel multiplies with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arithmetic {
    F32,
    Bf16,
    Int8,
}

/// More memory than the CPU's caches hold. Reading it measures the bandwidth, and drives all else out of them.
pub struct Ballast(Vec<CacheLine>);

#[derive(Clone, Copy)]
#[repr(align(64))]
struct CacheLine([f32; LANES]);

impl Arithmetic {
    /// What a path has for these weights. A cache of 16 bits is like BF16.
    pub fn of(stored: WeightType, path: Path) -> Self {
        match stored {
            WeightType::Bf16 | WeightType::Lossless if path.rounds_activations() => Self::Bf16,
            WeightType::Packed(Packed { code: Code::Fp8, .. }) if path.widens_fp8_to_bf16() => Self::Bf16,
            WeightType::Bf16
            | WeightType::Lossless
            | WeightType::F16
            | WeightType::Packed(Packed { code: Code::Fp8, .. }) => Self::F32,
            WeightType::Int8 | WeightType::Int4 | WeightType::Packed(_) => Self::Int8,
        }
    }

    pub fn of_halves(path: Path) -> Self {
        Self::of(WeightType::Bf16, path)
    }

    /// Operations a second on all threads, where a multiply-add is two.
    pub fn peak(self, path: Path, threads: usize, patience: Duration) -> Result<f64, Fault> {
        let pool = start_pool(threads)?;
        // Too few chains leave the units idle, and too many leave the registers.
        let rates = with_isa!(path, I => [Self::rate::<I, 3>, Self::rate::<I, 6>, Self::rate::<I, 16>]);
        Ok(rates.into_iter().map(|rate| rate(self, &pool, patience / 3)).fold(0.0, f64::max))
    }

    fn rate<I: Isa, const CHAINS: usize>(self, pool: &ThreadPool, patience: Duration) -> f64 {
        let (task, products): (fn(), _) = match self {
            Self::F32 => (chains::<I, 1, CHAINS>, 1),
            Self::Bf16 => (chains::<I, 2, CHAINS>, 2),
            Self::Int8 => (chains::<<I::Bytes as Dot>::Isa, 4, CHAINS>, 4),
        };
        let tasks = 16 * pool.threads();
        let seconds = least(patience, || seconds_of(|| pool.run(tasks, &|mine| mine.for_each(|_| task()))));
        (2 * products * LANES * CHAINS * ROUNDS * tasks) as f64 / seconds
    }
}

impl Ballast {
    pub fn new(bytes: usize) -> Result<Self, Fault> {
        let (mut lines, count) =
            (Vec::new(), bytes.max(1).div_ceil(size_of::<CacheLine>()).next_multiple_of(TASK_LINES));
        let refused =
            |_| Fault::Device(format!("cannot take {bytes} bytes to measure the bandwidth; free some memory"));
        lines.try_reserve_exact(count).map_err(refused)?;
        ask_for_huge_pages(lines.spare_capacity_mut());
        lines.resize(count, CacheLine([1.0; LANES]));
        Ok(Self(lines))
    }

    /// Bytes a second on all threads.
    pub fn bandwidth(&self, threads: usize, patience: Duration) -> Result<f64, Fault> {
        let pool = start_pool(threads)?;
        // One stream keeps too few reads in flight, and the best count differs between CPUs.
        let seconds = [Self::sweep::<2>, Self::sweep::<4>, Self::sweep::<8>, Self::sweep::<16>]
            .map(|sweep| least(patience / 4, || seconds_of(|| sweep(self, &pool))));
        Ok(size_of_val(&*self.0) as f64 / seconds.into_iter().fold(f64::INFINITY, f64::min))
    }

    /// Reads it all once.
    pub(crate) fn sweep<const STREAMS: usize>(&self, pool: &ThreadPool) {
        let read = with_isa!(Path::best(), I => read::<I, STREAMS>);
        pool.run(self.0.len() / TASK_LINES, &|tasks| {
            tasks.for_each(|task| read(&self.0[task * TASK_LINES..][..TASK_LINES]));
        });
    }
}

/// The least of the seconds that `trial` gives, over as many trials as start within `patience`, and at least one.
pub(crate) fn least(patience: Duration, mut trial: impl FnMut() -> f64) -> f64 {
    let (start, mut seconds) = (Instant::now(), trial());
    while start.elapsed() < patience {
        seconds = seconds.min(trial());
    }
    seconds
}

pub(crate) fn seconds_of(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64()
}

fn start_pool(threads: usize) -> Result<ThreadPool, Fault> {
    let refused = |error| Fault::Device(format!("cannot start {threads} threads ({error}); lower --threads"));
    ThreadPool::new(threads, &[]).map_err(refused)
}

/// Each sum is also a factor, or the compiler would take the product out of the loop.
fn chains<I: Isa, const PRODUCTS: usize, const CHAINS: usize>() {
    I::enter(
        #[inline(always)]
        || {
            let (mut sums, zero) = black_box(([I::V::splat(1.0); CHAINS], I::V::splat(0.0)));
            for _ in 0..ROUNDS {
                for sum in &mut sums {
                    *sum = match PRODUCTS {
                        1 => sum.mul_add(zero, *sum),
                        2 => I::dot_pairs(*sum, *sum, zero),
                        _ => I::dot_quads(*sum, *sum, zero),
                    };
                }
            }
            for sum in sums {
                black_box(sum);
            }
        },
    )
}

fn read<I: Isa, const STREAMS: usize>(lines: &[CacheLine]) {
    I::enter(
        #[inline(always)]
        || {
            let (mut total, length) = (I::V::splat(0.0), lines.len() / STREAMS);
            for line in 0..length {
                let mut sum = I::V::from_array(lines[line].0);
                for stream in 1..STREAMS {
                    sum = sum + I::V::from_array(lines[stream * length + line].0);
                }
                total = total + sum;
            }
            black_box(total);
        },
    )
}

/// As the weights have them. A refusal costs only speed.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
fn ask_for_huge_pages<T>(memory: &mut [T]) {
    #[cfg(target_os = "linux")]
    {
        let skipped = memory.as_ptr().align_offset(2 << 20).min(memory.len());
        let aligned = &mut memory[skipped..];
        // SAFETY: the range is ours, and the advice leaves its contents alone.
        unsafe { libc::madvise(aligned.as_mut_ptr().cast(), size_of_val(aligned), libc::MADV_HUGEPAGE) };
    }
}
