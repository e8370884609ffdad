//! The protocol's questions, as `sampler_rows.cuh` reads them.

use bytemuck::{Pod, Zeroable};
use plimsoll_sampler::shard::{Goal, Measure, RowQuery, Tally};

pub const NONE: u32 = u32::MAX;

/// `Query` in `kernels/sampler_rows.cuh`. All zeros is a query whose blocks do nothing.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct DeviceQuery {
    kind: u32,
    pub row: u32,
    pub slot: u32,
    pub mask: u32,
    top: u32,
    pub position: u32,
    pub reply: u32,
    token: u32,
    noise: [u32; 2],
    scale: f32,
    logit: f32,
    low: u32,
    high: u32,
    shift: u32,
}

/// `Shard` in `kernels/sampler_rows.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct ShardBounds {
    pub first: u32,
    pub tokens: u32,
    pub width: u32,
}

enum QueryKind {
    Best = 1,
    Known,
    Draw,
    Above,
    Count,
    Mass,
}

impl DeviceQuery {
    /// A token for a slot's history.
    pub fn drawn(slot: u32, token: u32) -> Self {
        Self { slot, token, ..Self::zeroed() }
    }

    fn new(kind: QueryKind, row: usize) -> Self {
        Self { kind: kind as u32, row: row as u32, slot: NONE, mask: NONE, top: NONE, ..Self::zeroed() }
    }
}

impl From<RowQuery> for DeviceQuery {
    fn from(RowQuery { row, goal, top }: RowQuery) -> Self {
        let query = match goal {
            Goal::Best => Self::new(QueryKind::Best, row),
            Goal::Known(token) => Self { token, ..Self::new(QueryKind::Known, row) },
            Goal::Draw(it) => {
                Self { noise: it.noise.key(), scale: it.scale, low: it.floor, ..Self::new(QueryKind::Draw, row) }
            }
        };
        Self { top: top.map_or(NONE, |top| top as u32), ..query }
    }
}

impl From<Tally> for DeviceQuery {
    fn from(tally: Tally) -> Self {
        let (row, window) = match tally {
            Tally::Above { row, logit } => return Self { logit, ..Self::new(QueryKind::Above, row) },
            Tally::Histogram { row, window } => (row, window),
        };
        let query = match window.measure {
            Measure::Count { .. } => Self::new(QueryKind::Count, row),
            Measure::Mass(softmax) => {
                Self { logit: softmax.peak, scale: softmax.scale, ..Self::new(QueryKind::Mass, row) }
            }
        };
        Self { low: window.low, high: window.high, shift: window.shift, ..query }
    }
}
