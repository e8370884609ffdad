//! The RMS norm of groups of heads, of which this rank may have only pieces.

use plimsoll_graph::GroupPieces;

use super::rows::{RmsNorm, each_row, squares};
use crate::grid::Grid;
use crate::isa::{Isa, LANES, Vector};
use crate::pool::ThreadPool;

pub(crate) fn mean_squares<I: Isa>(pool: &ThreadPool, parts: [GroupPieces; 2], x: Grid, out: Grid) {
    each_row::<I>(
        pool,
        x,
        #[inline(always)]
        |row| {
            // SAFETY: nothing writes the input, and the row of the output is this task's alone.
            let (x, out) = unsafe { (x.row(row), out.row_mut(row)) };
            out.fill(0.0);
            for part in parts {
                for (group, columns) in part.each() {
                    out[group] = squares::<I::V>(&x[columns]) / part.divisor as f32;
                }
            }
        },
    );
}

/// In place. `means` are the groups' mean squares, where those span ranks.
pub(crate) fn normalise<I: Isa>(
    pool: &ThreadPool,
    norm: RmsNorm,
    parts: [GroupPieces; 2],
    means: Option<Grid>,
    x: Grid,
) {
    each_row::<I>(
        pool,
        x,
        #[inline(always)]
        |row| {
            // SAFETY: nothing writes the means, and the row is this task's alone.
            let (means, x) = unsafe { (means.map(|means| means.row(row)), x.row_mut(row)) };
            for (group, columns) in parts.into_iter().flat_map(GroupPieces::each) {
                let scale = match means {
                    Some(means) => (means[group] + norm.eps).sqrt().recip(),
                    None => norm.scale::<I::V>(&x[columns.clone()]),
                };
                for (column, values) in columns.clone().step_by(LANES).zip(x[columns].chunks_mut(LANES)) {
                    norm.apply(I::V::load(values), scale, column).store(values);
                }
            }
        },
    );
}
