//! A task as `sampler_rows.cuh` reads it, and its answer as the kernels leave it.

use bytemuck::{Pod, Zeroable, cast, cast_slice};
use plimsoll_request::{Candidate, Logprobs};
use plimsoll_sampler::shard::{DrawSettings, Noise, Normalizer, Pick, RowQuery, TopToken};
use plimsoll_sampler::{Answer, MAX_TOP, Task};

const NONE: u32 = u32::MAX;
/// A search for one cut settles a byte of its key in each.
pub const CUT_ROUNDS: usize = size_of::<u32>();

/// What the host knows of a slot. Its history is on the card.
#[derive(Clone, Copy, Default)]
pub struct CudaSlot {
    pub settings: DrawSettings,
    pub choice: u32,
    /// Whether the card holds rules for it. Most requests have none.
    pub is_ruled: bool,
}

/// `Query` in `kernels/sampler_rows.cuh`. All zeros is a query whose blocks do nothing.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct DeviceQuery {
    kind: u32,
    slot: u32,
    is_ruled: u16,
    supposed: u16,
    mask: u32,
    top: u32,
    position: u32,
    pub reply: u32,
    token: u32,
    noise: [u32; 2],
    scale: f32,
    top_k: u32,
    top_p: f32,
    logit: f32,
    floor: u32,
    shift: u32,
    depth: f64,
    wanted: u64,
}

/// `Shard` in `kernels/sampler_rows.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct ShardBounds {
    pub first: u32,
    pub tokens: u32,
    pub width: u32,
}

/// Those that a row can start as.
enum QueryKind {
    Best = 1,
    Known,
    Draw,
    Peak,
}

impl DeviceQuery {
    pub fn new(task: Task, slots: &[CudaSlot], vocab: usize) -> Self {
        let start = |kind: QueryKind, top: Option<u32>| {
            let top = top.map_or(NONE, |top| top.min(MAX_TOP.min(vocab) as u32));
            Self { kind: kind as u32, slot: NONE, mask: NONE, top, ..Self::zeroed() }
        };
        let draw = |slot: u32, position: u32, top: Option<u32>| {
            let CudaSlot { settings, choice, .. } = slots[slot as usize];
            let kind = match settings.scale {
                None => QueryKind::Best,
                Some(_) if settings.cuts() => QueryKind::Peak,
                Some(_) => QueryKind::Draw,
            };
            Self {
                position,
                noise: Noise::new(settings.seed, choice, position).key(),
                scale: settings.scale.unwrap_or(0.0),
                top_k: settings.top_k.unwrap_or(0),
                top_p: settings.top_p.unwrap_or(1.0),
                depth: settings.depth(),
                ..start(kind, top)
            }
        };
        match task {
            Task::Score { token, top } => Self { token, ..start(QueryKind::Known, Some(top)) },
            Task::List { top } => start(QueryKind::Best, Some(top)),
            Task::Propose { slot, position } => draw(slot, position, None),
            Task::Draw { slot, position, top } | Task::Verify { slot, position, top, .. } => {
                let (is_ruled, token) = (slots[slot as usize].is_ruled.into(), task.after().unwrap_or(0));
                Self { slot, is_ruled, token, ..draw(slot, position, top) }
            }
        }
    }

    /// With the mask at this place among the step's, and after this many draft tokens.
    pub fn in_step(self, mask: Option<u32>, supposed: u16) -> Self {
        Self { mask: mask.unwrap_or(NONE), supposed, ..self }
    }

    /// Of its reply.
    pub fn words(&self) -> usize {
        RowQuery::words_for((self.top != NONE).then_some(self.top as usize))
    }

    /// The most histograms that it can need, unless the first survey answers it.
    pub fn rounds(&self) -> Option<usize> {
        let cuts = usize::from(self.top_k > 0) + usize::from(self.top_p < 1.0);
        (self.kind == QueryKind::Peak as u32).then_some(cuts * CUT_ROUNDS).or(self.is_score().then_some(1))
    }

    pub fn answer(&self, reply: &[u64]) -> Answer {
        let pick: Pick = cast([reply[0], reply[1]]);
        let logprobs = reply[Pick::WORDS..].split_first().map(|(&norm, top)| {
            let norm: Normalizer = cast(norm);
            let candidate = |it: &TopToken| Candidate { token: it.token(), logprob: norm.logprob(it.logit()) };
            Logprobs {
                logprob: norm.logprob(pick.raw_logit),
                // A known token has no score, and the count of likelier tokens stands in its place.
                rank: if self.is_score() { 1 + reply[0] as u32 } else { 0 },
                top: cast_slice(top).iter().map(candidate).collect(),
            }
        });
        Answer { token: pick.token, logprobs }
    }

    fn is_score(&self) -> bool {
        self.kind == QueryKind::Known as u32
    }
}
