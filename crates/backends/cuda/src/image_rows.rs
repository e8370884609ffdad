//! What the kernels of a model with a tower need to know of each row, in the tower's steps and in the decoder's.

use bytemuck::NoUninit;
use plimsoll_backend::TowerCrop;
use plimsoll_graph::Tower;
use plimsoll_scheduler::{Input, Step};

/// As in `kernels/step.cuh`.
const NO_MEDIA: u32 = u32::MAX;

/// As in `kernels/step.cuh`.
#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
pub(crate) struct ImageRow {
    media_row: u32,
    last_seen: u32,
    positions: [u32; 3],
}

impl ImageRow {
    pub const PADDING: Self = Self { media_row: NO_MEDIA, last_seen: 0, positions: [0; 3] };

    pub fn of_tokens(step: &Step) -> impl Iterator<Item = Self> {
        let positions = step.chunks.iter().flat_map(|chunk| chunk.position..chunk.position + chunk.tokens);
        (0..).zip(positions).zip(&step.inputs).map(|((row, position), &input)| {
            let span = step.spans.get(step.spans.partition_point(|span| span.end <= row));
            Self {
                media_row: if let Input::Media { row } = input { row } else { NO_MEDIA },
                last_seen: position + span.filter(|span| span.contains(&row)).map_or(0, |span| span.end - 1 - row),
                positions: step.rotary.get(row as usize).copied().unwrap_or([position; 3]),
            }
        })
    }

    pub fn of_patches(tower: Tower, crops: &[TowerCrop]) -> impl Iterator<Item = Self> {
        crops.iter().flat_map(move |crop| {
            let [rows, columns] = grid(tower, crop).map(|patches| patches as usize);
            (0..rows * columns).map(move |nth| {
                let [row, column] = tower.place(nth, columns);
                Self { positions: [0, row as u32, column as u32], ..Self::PADDING }
            })
        })
    }
}

/// `Grid` in `kernels/tower.cu`.
pub(crate) fn grid(tower: Tower, crop: &TowerCrop) -> [u32; 2] {
    [crop.rows, crop.columns].map(|tokens| tokens * tower.merge_size as u32)
}
