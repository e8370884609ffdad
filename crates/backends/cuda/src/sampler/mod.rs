//! The sharded sampler, for logits on a card. The protocol is the CPU's, and runs on the host. Logits and each slot's
//! history stay on the card, and only the protocol's replies come down.

mod layout;
mod passes;
mod query;
pub mod selftest;

use std::ops::Range;

use bytemuck::{cast_slice_mut, from_bytes_mut};
use plimsoll_backend::Fault;
use plimsoll_collective::Collective;
use plimsoll_cuda_driver::{Device, DeviceSpan, Pinned};
use plimsoll_request::Mask;
use plimsoll_sampler::shard::{self, Exchange, Passes, Protocol, RowQuery, Rules, Tally};
use plimsoll_sampler::{Admission, Answer, SamplerShape, Task, Traffic};

use self::layout::SamplerArena;
pub use self::layout::{graph_nodes, heap_bytes, shape, staging_bytes, workspace_bytes};
use self::passes::{Rounds, SamplerPass};
use self::query::{DeviceQuery, NONE};

/// One rank's. All ranks make the same calls, in the same order, and none while the device captures.
pub struct CudaSampler {
    shape: SamplerShape,
    tokens: Range<u32>,
    workspace: SamplerArena,
    protocol: Protocol,
    exchange: Vec<u64>,
    rounds: Rounds,
    slots: Vec<CudaSlot>,
    admission: Box<dyn Pinned>,
    masks: Box<dyn Pinned>,
}

#[derive(Clone, Default)]
struct CudaSlot {
    /// Whether the card holds rules for it. Most requests have none.
    is_ruled: bool,
    /// Until the tile with its draw comes.
    mask: Option<Mask>,
    /// Its place among that tile's masks.
    mask_row: Option<u32>,
}

/// The rows of one call.
struct LogitsTile<'a> {
    device: &'a dyn Device,
    rounds: &'a mut Rounds,
    tasks: &'a [Task],
    slots: &'a [CudaSlot],
}

impl CudaSampler {
    /// `workspace` has [`workspace_bytes`], and `logits` is where the head leaves each tile, in rows of `shape.width`.
    pub fn new(
        device: &dyn Device,
        shape: SamplerShape,
        rank: usize,
        workspace: DeviceSpan,
        logits: DeviceSpan,
    ) -> Result<Self, Fault> {
        let (workspace, [.., admission, masks]) = (SamplerArena::new(&shape, workspace), layout::staging(&shape));
        Ok(Self {
            shape,
            tokens: shape.tokens(rank),
            workspace,
            protocol: Protocol::new(&shape),
            exchange: vec![0; Exchange::words(&shape)],
            rounds: Rounds::new(device, shape, rank, workspace, logits).map_err(fault)?,
            slots: vec![CudaSlot::default(); shape.slots],
            admission: device.pinned(admission).map_err(fault)?,
            masks: device.pinned(masks).map_err(fault)?,
        })
    }

    /// A batch takes one round or ten, so each pass is a graph of its own.
    pub fn capture(&mut self, device: &dyn Device) -> Result<(), Fault> {
        self.rounds.capture(device).map_err(fault)
    }

    pub fn admit(&mut self, _: &dyn Device, admission: &Admission) -> Result<(), Fault> {
        self.protocol.admit(admission);
        let (slot, seen_bytes) = (admission.slot as usize, layout::seen_bytes(&self.shape));
        let (rules, seen) = self.admission.bytes().map_err(fault)?.split_at_mut(size_of::<Rules>());
        let rules: &mut Rules = from_bytes_mut(rules);
        rules.admit(admission, self.tokens.start, &mut cast_slice_mut(seen)[..self.tokens.len()]);
        let (is_ruled, has_history) = (rules.apply_from(admission.prompt_tokens), rules.has_penalties());
        self.slots[slot] = CudaSlot { is_ruled, ..CudaSlot::default() };
        if is_ruled {
            let place = self.workspace.rules.part(slot * size_of::<Rules>(), size_of::<Rules>());
            self.admission.upload(0, place).map_err(fault)?;
        }
        if has_history {
            let place = self.workspace.seen.part(slot * seen_bytes, seen_bytes);
            self.admission.upload(size_of::<Rules>(), place).map_err(fault)?;
        }
        Ok(())
    }

    /// Limits the slot's next draw to the tokens of `mask`.
    pub fn restrict(&mut self, _: &dyn Device, slot: u32, mask: &Mask) -> Result<(), Fault> {
        self.slots[slot as usize].mask = Some(mask.clone());
        Ok(())
    }

    pub fn last_drawn(&self, slot: u32) -> u32 {
        self.protocol.last_drawn(slot)
    }

    /// Appends an answer for each task. Task `i` is about row `i` of the logits, which may still be in the queue.
    pub fn sample(
        &mut self,
        device: &dyn Device,
        tasks: &[Task],
        collective: &mut dyn Collective,
        answers: &mut Vec<Answer>,
    ) -> Result<Traffic, Fault> {
        assert!(tasks.len() <= self.shape.rows, "{} tasks for {:?}", tasks.len(), self.shape);
        self.send_masks(tasks).map_err(fault)?;
        let mut tile = LogitsTile { device, rounds: &mut self.rounds, tasks, slots: &self.slots };
        let mut exchange = Exchange { collective, buffer: &mut self.exchange, traffic: Traffic::default() };
        self.protocol.run(tasks, &mut tile, &mut exchange, answers)?;
        let ruled = drawing(tasks).filter(|&slot| self.slots[slot as usize].is_ruled);
        self.rounds
            .record(device, ruled.map(|slot| DeviceQuery::drawn(slot, self.protocol.last_drawn(slot))))
            .map_err(fault)?;
        Ok(exchange.traffic)
    }

    /// This rank's bits of all of them travel in one copy, and are gathered while the model runs.
    fn send_masks(&mut self, tasks: &[Task]) -> plimsoll_cuda_driver::Result<()> {
        let (bytes, mut count) = (layout::mask_bytes(&self.shape), 0);
        for slot in drawing(tasks) {
            let CudaSlot { mask, mask_row, .. } = &mut self.slots[slot as usize];
            *mask_row = mask.is_some().then_some(count as u32);
            let Some(mask) = mask.take() else { continue };
            let words = cast_slice_mut::<u8, u32>(&mut self.masks.bytes()?[count * bytes..][..bytes]);
            words.iter_mut().zip(self.tokens.clone().step_by(32)).for_each(|(word, at)| *word = mask.word_from(at));
            count += 1;
        }
        if count == 0 { Ok(()) } else { self.masks.upload(0, self.workspace.masks.first(count * bytes)) }
    }
}

impl Passes for LogitsTile<'_> {
    type Error = Fault;

    fn query_rows(&mut self, row_queries: &[RowQuery], replies: &mut [u64]) -> Result<(), Fault> {
        self.ask(SamplerPass::RowQuery, row_queries, replies)
    }

    fn tally(&mut self, tallies: &[Tally], replies: &mut [u64]) -> Result<(), Fault> {
        self.ask(SamplerPass::Tally, tallies, replies)
    }
}

impl LogitsTile<'_> {
    fn ask<Q>(&mut self, pass: SamplerPass, questions: &[Q], replies: &mut [u64]) -> Result<(), Fault>
    where
        Q: shard::Query + Copy + Into<DeviceQuery>,
    {
        let mut end = 0;
        let queries = questions.iter().map(|&question| {
            let mut query: DeviceQuery = question.into();
            (query.reply, end) = (end, end + question.words() as u32);
            if let Task::Draw { slot, position, .. } = self.tasks[query.row as usize] {
                let CudaSlot { is_ruled, mask_row, .. } = self.slots[slot as usize];
                query.slot = if is_ruled { slot } else { NONE };
                (query.mask, query.position) = (mask_row.unwrap_or(NONE), position);
            }
            query
        });
        self.rounds.ask(self.device, pass, queries, replies).map_err(fault)
    }
}

fn drawing(tasks: &[Task]) -> impl Iterator<Item = u32> {
    tasks.iter().filter_map(|task| if let Task::Draw { slot, .. } = *task { Some(slot) } else { None })
}

fn fault(error: plimsoll_cuda_driver::Error) -> Fault {
    Fault::Device(error.to_string())
}
