//! The sharded sampler, for logits on a card. It draws the CPU's tokens, by the CPU's rounds, but all of them run on
//! the card. Logits, histories and drawn tokens stay there, and the host waits once for a step's answers.

mod layout;
mod passes;
mod query;
pub mod selftest;
mod transfer;

use std::iter::successors;
use std::ops::Range;

use bytemuck::{cast_slice_mut, from_bytes_mut};
use plimsoll_backend::Outcome;
use plimsoll_cuda_driver::{Device, DeviceSpan, Pinned, Result};
use plimsoll_graph::ProgramRole;
use plimsoll_request::Mask;
use plimsoll_sampler::shard::{DrawSettings, Rules};
use plimsoll_sampler::{Admission, SamplerShape, Task, Traffic};

use self::layout::SamplerArena;
pub use self::layout::{heap_bytes, shape, shape_of, staging_bytes, workspace_bytes};
use self::passes::SamplerPasses;
pub use self::passes::graph_nodes;
use self::query::{CudaSlot, DeviceQuery};
use self::transfer::StepTransfer;

/// One runs while the next is queued.
const STEPS: usize = 2;

/// One rank's. Where there are several, its device has joined their group, and all make the same calls.
///
/// A step is a call of `begin`, one of `sample` for each tile of logits, and later one of `collect`.
pub struct CudaSampler {
    shape: SamplerShape,
    rank: usize,
    tokens: Range<u32>,
    workspace: SamplerArena,
    /// The model's, and then any drafter's.
    passes: Vec<SamplerPasses>,
    /// Of the newest step.
    role: ProgramRole,
    slots: Vec<CudaSlot>,
    admission: Box<dyn Pinned>,
    /// The newest first.
    steps: [(StepTransfer, Traffic); STEPS],
    pending: usize,
}

impl CudaSampler {
    /// `workspace` has [`workspace_bytes`], and `logits` is where the head leaves each tile, in rows of `shape.width`.
    pub fn new(
        device: &dyn Device,
        shape: SamplerShape,
        most_tasks: usize,
        rank: usize,
        workspace: DeviceSpan,
        logits: DeviceSpan,
    ) -> Result<Self> {
        let workspace = SamplerArena::new(&shape, workspace);
        let step = || StepTransfer::new(device, shape, most_tasks).map(|step| (step, Traffic::default()));
        Ok(Self {
            shape,
            rank,
            tokens: shape.tokens(rank),
            workspace,
            passes: vec![SamplerPasses::new(device, shape, rank, workspace, logits)?],
            role: ProgramRole::Model,
            slots: vec![CudaSlot::default(); shape.slots],
            admission: device.pinned(layout::admission_bytes(&shape))?,
            steps: [step()?, step()?],
            pending: 0,
        })
    }

    /// Lets steps sample a drafter's logits. Its shape differs from the model's only in a width and a vocabulary, which
    /// are no larger.
    pub fn add_drafter(&mut self, device: &dyn Device, shape: SamplerShape, logits: DeviceSpan) -> Result<()> {
        assert!(shape.width <= self.shape.width, "a drafter's head is wider than the model's");
        self.passes.push(SamplerPasses::new(device, shape, self.rank, self.workspace, logits)?);
        Ok(())
    }

    /// Each slot's latest draw, as a `u32`.
    pub fn drawn(&self) -> DeviceSpan {
        self.workspace.drawn
    }

    /// Makes a [`Self::survey`] do nothing, until queries are sent.
    pub fn idle(&self, device: &dyn Device) -> Result<()> {
        device.fill(self.workspace.queries, 0)
    }

    /// NCCL loads a kernel when it first meets a type of number at a size.
    pub fn warm_up(&self, device: &dyn Device) -> Result<()> {
        self.idle(device)?;
        let most = self.shape.rows;
        let mut heights = successors(Some(1), |&rows| (rows < most).then(|| most.min(2 * rows)));
        heights.try_for_each(|rows| self.passes[0].launch_selection(device, rows, 1))
    }

    /// From now on, the selection for a tile of this many rows is one graph.
    pub fn capture(&mut self, device: &dyn Device, role: ProgramRole, rows: usize) -> Result<()> {
        self.passes[role as usize].capture(device, rows)
    }

    pub fn admit(&mut self, admission: &Admission) -> Result<()> {
        let (slot, seen_bytes) = (admission.slot as usize, layout::seen_bytes(&self.shape));
        let (rules, seen) = self.admission.bytes()?.split_at_mut(size_of::<Rules>());
        let rules: &mut Rules = from_bytes_mut(rules);
        rules.admit(admission, self.tokens.start, &mut cast_slice_mut(seen)[..self.tokens.len()]);
        let (is_ruled, has_history) = (rules.apply_from(admission.prompt_tokens), rules.has_penalties());
        let settings = DrawSettings::new(&admission.sampling, self.shape.vocab);
        self.slots[slot] = CudaSlot { settings, choice: admission.choice, is_ruled };
        if is_ruled {
            self.admission.upload(0, self.workspace.rules.part(slot * size_of::<Rules>(), size_of::<Rules>()))?;
        }
        if has_history {
            self.admission.upload(size_of::<Rules>(), self.workspace.seen.part(slot * seen_bytes, seen_bytes))?;
        }
        Ok(())
    }

    /// Starts a step. `masks` is empty, or has an entry for each task.
    pub fn begin(&mut self, role: ProgramRole, tasks: &[Task], masks: &[Option<Mask>]) -> Result<()> {
        assert!(self.pending < STEPS, "a step begins before the last but one was collected");
        self.pending += 1;
        self.role = role;
        self.steps.rotate_right(1);
        let Self { steps: [(step, traffic), ..], slots, passes, .. } = self;
        *traffic = Traffic::default();
        let (mut places, mut own, mut supposed) = (0.., masks.iter(), 0);
        let queries = tasks.iter().map(|&task| {
            let place = own.next().and_then(Option::as_ref).and_then(|_| places.next());
            supposed = task.after().map_or(0, |_| supposed + 1);
            DeviceQuery::new(task, slots, passes[role as usize].shape.vocab).in_step(place, supposed)
        });
        step.write(queries, masks.iter().flatten(), self.tokens.clone())?;
        step.send_masks(masks.iter().flatten().count(), self.workspace.masks)
    }

    /// Queues the step's next tile. Task `i` is about row `i` of the logits.
    pub fn sample(&mut self, device: &dyn Device, tasks: &[Task]) -> Result<()> {
        self.send(tasks.len())?;
        self.survey(device, self.role, tasks.len())?;
        self.finish(device, tasks, tasks.len())
    }

    /// The first of the three parts of [`Self::sample`]. The first tile's `rows` may be padded beyond its tasks.
    pub fn send(&mut self, rows: usize) -> Result<()> {
        self.steps[0].0.send_queries(rows, self.workspace.queries)
    }

    /// The second part, which is the same work for any tasks, and so can be in the step's graph.
    pub fn survey(&self, device: &dyn Device, role: ProgramRole, rows: usize) -> Result<()> {
        self.passes[role as usize].survey(device, rows)
    }

    /// The third part: the selection, if a task needs one, and the copy of the replies.
    pub fn finish(&mut self, device: &dyn Device, tasks: &[Task], rows: usize) -> Result<()> {
        let passes = &self.passes[self.role as usize];
        let queries = tasks.iter().map(|&task| DeviceQuery::new(task, &self.slots, passes.shape.vocab));
        let (rounds, words) =
            queries.fold((None, 0), |(rounds, words), query| (rounds.max(query.rounds()), words + query.words()));
        let rounds = rounds.map(|rounds| passes.select(device, rows, rounds)).transpose()?;
        let ((step, total), traffic) = (&mut self.steps[0], passes.traffic(rows, rounds));
        total.rounds += traffic.rounds;
        total.bytes += traffic.bytes;
        step.fetch_replies(words, self.workspace.replies)
    }

    /// The steps that have begun and are not collected.
    pub fn pending(&self) -> usize {
        self.pending
    }

    /// Whether [`Self::collect`] would return at once.
    pub fn is_ready(&mut self) -> Result<bool> {
        self.steps[self.pending - 1].0.is_ready()
    }

    /// Waits for the oldest pending step.
    pub fn collect(&mut self) -> Result<Outcome> {
        self.pending -= 1;
        let (step, traffic) = &mut self.steps[self.pending];
        Ok(Outcome { answers: step.answers()?, traffic: *traffic, ..Outcome::default() })
    }
}
