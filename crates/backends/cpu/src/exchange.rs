//! The graph's scattering and gathering, for widths that the ranks' pieces overshoot.

use plimsoll_collective::{Collective, Error};

use crate::grid::carve;

/// Rows that are padded at a time.
const TILE_ROWS: usize = 64;

/// `padded` is the ranks' pieces together.
pub(crate) fn scratch_bytes(width: usize, padded: usize, rows: usize) -> usize {
    if width == padded { 0 } else { crate::grid::carved_bytes::<f32>(rows.min(TILE_ROWS) * padded) }
}

pub(crate) fn reduce_scatter(
    collective: &mut dyn Collective,
    (whole, width): (&[f32], usize),
    (mine, piece): (&mut [f32], usize),
    mut scratch: &mut [u8],
) -> Result<(), Error> {
    let padded = piece * collective.ranks();
    if width == padded {
        return collective.reduce_scatter(whole, mine, piece);
    }
    let staged: &mut [f32] = carve(&mut scratch, (whole.len() / width).min(TILE_ROWS) * padded);
    staged.fill(0.0);
    whole.chunks(TILE_ROWS * width).zip(mine.chunks_mut(TILE_ROWS * piece)).try_for_each(|(whole, mine)| {
        staged.chunks_mut(padded).zip(whole.chunks(width)).for_each(|(to, from)| to[..width].copy_from_slice(from));
        collective.reduce_scatter(&staged[..mine.len() / piece * padded], mine, piece)
    })
}

pub(crate) fn all_gather(
    collective: &mut dyn Collective,
    (mine, piece): (&[f32], usize),
    (whole, width): (&mut [f32], usize),
    mut scratch: &mut [u8],
) -> Result<(), Error> {
    let padded = piece * collective.ranks();
    let mut gather = |mine: &[f32], whole: &mut [f32]| {
        collective.all_gather(bytemuck::cast_slice(mine), bytemuck::cast_slice_mut(whole), piece * size_of::<f32>())
    };
    if width == padded {
        return gather(mine, whole);
    }
    let staged: &mut [f32] = carve(&mut scratch, (whole.len() / width).min(TILE_ROWS) * padded);
    mine.chunks(TILE_ROWS * piece).zip(whole.chunks_mut(TILE_ROWS * width)).try_for_each(|(mine, whole)| {
        gather(mine, &mut staged[..mine.len() / piece * padded])?;
        whole.chunks_mut(width).zip(staged.chunks(padded)).for_each(|(to, from)| to.copy_from_slice(&from[..width]));
        Ok(())
    })
}
