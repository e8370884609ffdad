//! The plan for cards that have been started: what was measured takes the place of the estimates.

use plimsoll_cards::Card;
use plimsoll_cuda::CudaSizing;
use plimsoll_graph::Graph;
use plimsoll_planner::{
    Bytes, CardBudget, Case, Cause, Fitted, Known, Line, LineName, MIB, Memory, Problem, RankPlan, Settings,
};
use serde::{Deserialize, Serialize};

use super::Started;
use super::start::Seat;
use crate::flags::GpuFlags;

/// Windows shares the card with its desktop, and moves what does not fit to the host without a word.
const WSL_MARGIN_BYTES: u64 = 512 * MIB;

/// One card, with everything on it but the arenas.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reading {
    pub name: String,
    pub capability: (u8, u8),
    pub wsl: bool,
    pub unified: bool,
    pub total_bytes: u64,
    pub others_bytes: u64,
    pub runtime_bytes: u64,
    pub collectives_bytes: u64,
}

pub struct Gpus {
    /// This process's.
    pub(super) seats: Vec<Seat>,
    pub card: Card,
    pub(super) flags: GpuFlags,
    ranks: usize,
    /// The worst of all ranks', in each respect.
    worst: Reading,
    limit: Option<u64>,
}

impl Reading {
    fn worse(self, other: Self) -> Self {
        let total_bytes = self.total_bytes.min(other.total_bytes);
        Self {
            // Newer cards take more scratch.
            capability: self.capability.max(other.capability),
            wsl: self.wsl || other.wsl,
            unified: self.unified || other.unified,
            total_bytes,
            others_bytes: total_bytes.saturating_sub(self.room_bytes().min(other.room_bytes())),
            runtime_bytes: self.runtime_bytes.max(other.runtime_bytes),
            collectives_bytes: self.collectives_bytes.max(other.collectives_bytes),
            name: if other.total_bytes < self.total_bytes { other.name } else { self.name },
        }
    }

    fn room_bytes(&self) -> u64 {
        self.total_bytes.saturating_sub(self.others_bytes)
    }
}

impl Gpus {
    /// `readings` has one for each rank of the job, so every process comes to the same plan.
    pub fn new(started: Started, readings: Vec<Reading>, flags: GpuFlags, limit: Option<u64>) -> Self {
        let ranks = readings.len();
        let worst = readings.into_iter().reduce(Reading::worse).expect("a job has a rank");
        let card = Card { unified: worst.unified, ..super::card(&worst.name, worst.capability, worst.total_bytes) };
        Self { seats: started.seats, card, flags, ranks, worst, limit }
    }

    pub fn sizing(&self) -> CudaSizing<'_> {
        CudaSizing { card: &self.card, graphs: !self.flags.enforce_eager }
    }

    pub fn fit(
        &self,
        (graph, max_context): (&Graph, usize),
        settings: Settings,
        host: &dyn Fn(&RankPlan, usize) -> Vec<Line>,
    ) -> Fitted {
        let (sizing, ranks, others) = (self.sizing(), self.ranks, self.worst.others_bytes);
        let overheads = |plan: &RankPlan, context, _| self.overheads(plan, context);
        let fit = |used| {
            let (total, utilization, limit) = (self.card.total_bytes, self.flags.utilization(), self.limit);
            let card = CardBudget {
                total,
                used,
                utilization,
                limit,
                unified: self.card.unified,
                overheads: &overheads,
                case: Case::Best,
            };
            let (memory, default_step) = (Memory::Cards(card), sizing.default_step());
            Problem { graph, max_context, sizing: &sizing, default_step, ranks, host, memory, settings }.fit()
        };
        let mut fitted = fit(others);
        if !fitted.ledger.fits && others > 0 && fit(0).ledger.fits {
            fitted.cause = Some(Cause::GpuOccupied);
        }
        fitted.ledger.notes.extend(self.notes());
        fitted
    }

    fn overheads(&self, plan: &RankPlan, context: usize) -> Vec<Line> {
        let Reading { wsl, others_bytes, runtime_bytes, collectives_bytes, .. } = self.worst;
        let measured = |line: Line| match line.name {
            // Beside another program, only the sum of its memory and our context's is known.
            LineName::Runtime if others_bytes > 0 => Line { bytes: runtime_bytes, ..line },
            LineName::Runtime => Line::new(line.name, runtime_bytes, Known::Measured),
            LineName::Collectives => Line::new(line.name, collectives_bytes, Known::Measured),
            LineName::Margin if wsl => Line { bytes: WSL_MARGIN_BYTES, ..line },
            _ => line,
        };
        self.sizing().overheads(plan, context, Case::Best).into_iter().map(measured).collect()
    }

    fn notes(&self) -> impl Iterator<Item = String> {
        let (others, which) = (self.worst.others_bytes, if self.ranks == 1 { "card" } else { "fullest card" });
        let notes = [
            (others > 0, format!("Other programs hold about {} of the {which}; nvidia-smi names them.", Bytes(others))),
            (self.worst.wsl, "Under WSL a full card turns slow without an error, so the margin is wider.".into()),
            (self.card.unified, "This card's memory is the host's too, so the plan keeps 5 GiB of it free.".into()),
        ];
        notes.into_iter().filter_map(|(applies, note)| applies.then_some(note))
    }
}
