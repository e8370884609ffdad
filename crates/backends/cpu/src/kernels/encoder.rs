//! The row operators of models that pool.

use plimsoll_graph::PoolMode;

use super::rows::each_row;
use crate::grid::Grid;
use crate::isa::{Isa, LANES, Vector};
use crate::pool::ThreadPool;

/// `row_of` gives a token's row of the table.
pub(crate) fn add_row<I: Isa>(
    pool: &ThreadPool,
    table: &[f32],
    row_of: impl Fn(usize) -> u32 + Sync,
    x: Grid,
    out: Grid,
) {
    let last = table.len() / out.width - 1;
    each_row::<I>(
        pool,
        out,
        #[inline(always)]
        |row| {
            let added = &table[last.min(row_of(row) as usize) * out.width..][..out.width];
            for column in (0..out.width).step_by(LANES) {
                // SAFETY: the row is this task's alone, in the input too.
                unsafe { out.store(row, column, x.load::<I::V>(row, column) + I::V::load(&added[column..])) };
            }
        },
    );
}

pub(crate) fn layer_norm<I: Isa>(
    pool: &ThreadPool,
    (weight, bias): (&[f32], Option<&[f32]>),
    eps: f32,
    x: Grid,
    out: Grid,
) {
    each_row::<I>(
        pool,
        out,
        #[inline(always)]
        |row| {
            // SAFETY: the row is this task's alone, and the slice of it ends before the first write.
            let (mean, variance) = moments::<I::V>(unsafe { x.row(row) });
            let (mean, scale) = (I::V::splat(mean), I::V::splat((variance + eps).sqrt().recip()));
            for column in (0..out.width).step_by(LANES) {
                let bias = match bias {
                    Some(bias) => I::V::load(&bias[column..]),
                    None => I::V::splat(0.0),
                };
                // SAFETY: as above.
                unsafe {
                    let normed = (x.load::<I::V>(row, column) - mean) * scale;
                    out.store(row, column, normed.mul_add(I::V::load(&weight[column..]), bias));
                }
            }
        },
    );
}

/// The mean and the variance. Four sums run side by side, since one would wait for each addition.
#[inline(always)]
fn moments<V: Vector>(row: &[f32]) -> (f32, f32) {
    let ((whole, rest), count) = (row.as_chunks::<{ 4 * LANES }>(), row.len() as f32);
    let mut sums = [V::splat(0.0); 4];
    for values in whole {
        for part in 0..4 {
            sums[part] = sums[part] + V::load(&values[part * LANES..]);
        }
    }
    let mean = ((sums[0] + sums[1] + (sums[2] + sums[3])).sum() + rest.iter().sum::<f32>()) / count;
    let mut squares = [V::splat(0.0); 4];
    for values in whole {
        for part in 0..4 {
            let centred = V::load(&values[part * LANES..]) - V::splat(mean);
            squares[part] = centred.mul_add(centred, squares[part]);
        }
    }
    let rest: f32 = rest.iter().map(|value| (value - mean) * (value - mean)).sum();
    (mean, ((squares[0] + squares[1] + (squares[2] + squares[3])).sum() + rest) / count)
}

/// `firsts` has each input's first row that counts. The input ends where the positions start again.
pub(crate) fn pool<I: Isa>(
    pool: &ThreadPool,
    mode: PoolMode,
    (firsts, positions): (&[u32], &[u32]),
    x: Grid,
    out: Grid,
) {
    each_row::<I>(
        pool,
        out,
        #[inline(always)]
        |input| {
            let first = firsts[input] as usize;
            let end = first + 1 + positions[first + 1..].iter().take_while(|&&position| position > 0).count();
            let rows = match mode {
                PoolMode::First => first..first + 1,
                PoolMode::Last => end - 1..end,
                _ => first..end,
            };
            let weight = |row: usize| if mode == PoolMode::WeightedMean { positions[row] as f32 + 1.0 } else { 1.0 };
            let divisor = match mode {
                PoolMode::Max => 1.0,
                PoolMode::SqrtMean => (rows.len() as f32).sqrt(),
                _ => rows.clone().map(|row| f64::from(weight(row))).sum::<f64>() as f32,
            };
            // SAFETY: the row is this task's alone.
            let out = unsafe { out.row_mut(input) };
            out.fill(if mode == PoolMode::Max { f32::NEG_INFINITY } else { 0.0 });
            for row in rows {
                // SAFETY: nothing writes the input.
                for (out, values) in out.chunks_mut(LANES).zip(unsafe { x.row(row) }.chunks(LANES)) {
                    let (so_far, values) = (I::V::load(out), I::V::load(values));
                    match mode {
                        PoolMode::Max => so_far.max(values),
                        _ => values.mul_add(I::V::splat(weight(row)), so_far),
                    }
                    .store(out);
                }
            }
            out.iter_mut().for_each(|value| *value /= divisor);
        },
    );
}
