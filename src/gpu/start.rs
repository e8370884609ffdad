//! Everything that takes a card's memory before the arenas do, in order, with a reading after each.

use std::sync::Arc;
use std::time::Duration;

use plimsoll_cuda::CudaSizing;
use plimsoll_cuda_driver::{Device, Group, GroupId, Number, Platform};
use plimsoll_graph::Graph;
use plimsoll_planner::Case;

use super::checks::{Product, Suite};
use super::{Reading, card, side_by_side};
use crate::failure::Failure;

/// Which ranks this process holds, and where.
#[derive(Clone, Copy)]
pub struct Seating {
    pub ranks: usize,
    /// Under MPI, its one rank, and that rank's place among those of this host.
    pub alone: Option<(usize, usize)>,
}

/// One rank's card.
pub struct Seat {
    pub rank: usize,
    pub device: Arc<dyn Device>,
    /// What other programs held when the context had started.
    pub others_bytes: u64,
}

/// Cards with their contexts, libraries and kernels, which have passed the quick checks.
pub struct Started {
    pub(super) seats: Vec<Seat>,
    ranks: usize,
    /// Only beside rank 0 of several.
    pub group: Option<GroupId>,
}

impl Seating {
    /// Each rank, with its card.
    fn deal(self, cards: usize) -> Result<Vec<(usize, usize)>, Failure> {
        let seats: Vec<_> = match self.alone {
            // A launcher may show each process its own card alone.
            Some((rank, place)) => vec![(rank, if cards == 1 { 0 } else { place })],
            None => (0..self.ranks).map(|rank| (rank, rank)).collect(),
        };
        match seats.last() {
            Some(&(_, last)) if last >= cards => Err(Failure::BadInput(format!(
                "{} ranks on this host need a GPU each, but it shows {cards}; start fewer ranks, or check \
                 CUDA_VISIBLE_DEVICES",
                last + 1
            ))),
            _ => Ok(seats),
        }
    }
}

impl Started {
    /// `graph` is the whole model, in its precision.
    pub fn new(platform: &dyn Platform, seating: Seating, graph: &Graph) -> Result<Self, Failure> {
        plimsoll_cuda::check(graph).map_err(Failure::bad_input)?;
        let (places, quick) = (seating.deal(platform.cards().len())?, Suite::quick(graph));
        let leads = seating.ranks > 1 && places.iter().any(|&(rank, _)| rank == 0);
        let group = leads.then(|| platform.group_id()).transpose()?;
        let seats = side_by_side(places, |(rank, place)| {
            let device = platform.open(place)?;
            let others_bytes = others_bytes(&*device)?;
            // The simulator has passed them in its own tests.
            if !device.properties().simulated {
                tracing::info!("checking GPU {place} and loading its kernels; a first start compiles them");
                quick.require(platform, place)?;
            }
            touch_products(&*platform.open(place)?)?;
            plimsoll_cuda::load_kernels(&*device, graph)?;
            Ok(Seat { rank, device, others_bytes })
        })?;
        Ok(Self { seats, ranks: seating.ranks, group })
    }

    /// Starts NCCL, where there is a group, and reads each card.
    pub fn join(&self, id: Option<GroupId>, timeout: Duration) -> Result<Vec<Reading>, Failure> {
        side_by_side(&self.seats, |Seat { rank, device, others_bytes, .. }| {
            let before = memory(&**device)?;
            if let Some(id) = id {
                device.join(Group { id, rank: *rank, ranks: self.ranks, timeout })?;
            }
            let properties = device.properties();
            Ok(Reading {
                name: properties.name.clone(),
                capability: properties.capability,
                wsl: properties.wsl,
                unified: properties.integrated,
                total_bytes: before.total_bytes,
                others_bytes: *others_bytes,
                runtime_bytes: before.total_bytes.saturating_sub(before.free_bytes + others_bytes),
                collectives_bytes: before.free_bytes.saturating_sub(memory(&**device)?.free_bytes),
            })
        })
    }
}

/// Where a card shares the host's memory, the driver counts the page cache as used, though it would be given back.
pub(super) fn memory(device: &dyn Device) -> Result<plimsoll_cuda_driver::Memory, Failure> {
    let mut memory = device.memory()?;
    if device.properties().integrated {
        memory.free_bytes = crate::machine::Machine::read().free_bytes().min(memory.total_bytes);
    }
    Ok(memory)
}

/// The driver gives no figure until there is a context. So all that a context could take counts as ours, which keeps
/// a cap on our own memory true, and only the rest as other programs'.
fn others_bytes(device: &dyn Device) -> Result<u64, Failure> {
    let (memory, properties) = (memory(device)?, device.properties());
    let card = card(&properties.name, properties.capability, memory.total_bytes);
    let estimates = CudaSizing { card: &card, graphs: false }.fixed_overheads(1, Case::High);
    let context: u64 = estimates.iter().filter(|line| line.name == LineName::Runtime).map(|line| line.bytes).sum();
    Ok(memory.total_bytes.saturating_sub(memory.free_bytes + context))
}

/// cuBLASLt loads its kernels into the context as they are first used, and that should precede the reading.
fn touch_products(device: &dyn Device) -> Result<(), Failure> {
    let product = Product::new(device)?;
    for rows in [1, 8, 32, 256, 2048] {
        [Number::Bf16, Number::F32].into_iter().try_for_each(|number| product.run(product.side.min(rows), number))?;
    }
    Ok(device.finish()?)
}
