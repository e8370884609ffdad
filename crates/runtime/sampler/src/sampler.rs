//! The protocol and the host's passes, joined over one workspace.

use std::ops::Range;

use bytemuck::{Pod, cast_slice_mut};
use plimsoll_collective::{Collective, Error};

use crate::host::{HostIsa, HostPasses, RuledTile, Rules, Seen};
use crate::protocol::{Exchange, Protocol};
use crate::{Admission, Answer, LogitsTile, SamplerShape, Task, Traffic, Workers};

/// The size of a rank's workspace. Only the parts that requests need are ever touched.
pub fn workspace_bytes(shape: &SamplerShape) -> usize {
    Workspace::sizes_bytes(shape).iter().map(|bytes| bytes.next_multiple_of(ALIGN_BYTES)).sum()
}

/// One rank's sampler, for logits in host memory. All ranks make the same calls, in the same order.
///
/// `workspace` is the same [`workspace_bytes`] bytes in every call, aligned to 64.
pub struct Sampler {
    shape: SamplerShape,
    tokens: Range<u32>,
    isa: HostIsa,
    protocol: Protocol,
    last_drawn: Vec<u32>,
}

impl Sampler {
    pub fn new(shape: SamplerShape, rank: usize) -> Self {
        let (protocol, last_drawn) = (Protocol::new(&shape), vec![0; shape.slots]);
        Self { shape, tokens: shape.tokens(rank), isa: HostIsa::best(), protocol, last_drawn }
    }

    pub fn shape(&self) -> SamplerShape {
        self.shape
    }

    /// Copies what it needs, so a slot keeps nothing of a request alive and needs no release.
    pub fn admit(&mut self, workspace: &mut [u8], admission: &Admission) {
        self.protocol.admit(admission);
        let mut workspace = Workspace::new(&self.shape, workspace);
        let (rules, seen) = workspace.slot(admission.slot, &self.tokens);
        rules.admit(admission, self.tokens.start, seen);
    }

    /// The last token of the slot's history.
    pub fn last_drawn(&self, slot: u32) -> u32 {
        self.last_drawn[slot as usize]
    }

    /// Appends an answer for each task.
    pub fn sample(
        &mut self,
        workspace: &mut [u8],
        tile: LogitsTile,
        workers: &dyn Workers,
        collective: &mut dyn Collective,
        answers: &mut Vec<Answer>,
    ) -> Result<Traffic, Error> {
        let tasks = tile.tasks;
        assert!(tasks.len() <= self.shape.rows, "{} tasks for {:?}", tasks.len(), self.shape);
        let mut workspace = Workspace::new(&self.shape, workspace);
        let Workspace { exchange, scratch, rules, seen } = &mut workspace;
        let tile = RuledTile { tile, rules, seen };
        let mut host = HostPasses { tile, isa: self.isa, workers, threads: self.shape.threads, scratch };
        let mut exchange = Exchange { collective, buffer: exchange, traffic: Traffic::default() };
        let earlier = answers.len();
        self.protocol.run(tasks, &mut host, &mut exchange, answers)?;
        let (traffic, mut recorded) = (exchange.traffic, None);
        for (&task, &Answer { token, .. }) in tasks.iter().zip(&answers[earlier..]) {
            let slot = match task {
                Task::Draw { slot, .. } => Some(slot),
                Task::Verify { slot, after, .. } if recorded == Some(after) => Some(slot),
                _ => None,
            };
            recorded = slot.and(Some(token));
            if let Some(slot) = slot {
                let (rules, seen) = workspace.slot(slot, &self.tokens);
                rules.record(token, self.tokens.start, seen);
                self.last_drawn[slot as usize] = token;
            }
        }
        Ok(traffic)
    }
}

const ALIGN_BYTES: usize = 64;

struct Workspace<'a> {
    exchange: &'a mut [u64],
    /// A row for each thread.
    scratch: &'a mut [f32],
    rules: &'a mut [Rules],
    /// A row for each slot.
    seen: &'a mut [Seen],
}

impl<'a> Workspace<'a> {
    fn sizes_bytes(shape: &SamplerShape) -> [usize; 4] {
        [
            Exchange::words(shape) * size_of::<u64>(),
            shape.threads * shape.width * size_of::<f32>(),
            shape.slots * size_of::<Rules>(),
            shape.slots * shape.width * size_of::<Seen>(),
        ]
    }

    fn new(shape: &SamplerShape, mut bytes: &'a mut [u8]) -> Self {
        fn take<'a, T: Pod>(bytes: &mut &'a mut [u8], size_bytes: usize) -> &'a mut [T] {
            let part = bytes.split_off_mut(..size_bytes.next_multiple_of(ALIGN_BYTES));
            cast_slice_mut(&mut part.expect("the workspace is under `workspace_bytes`")[..size_bytes])
        }
        let [exchange, scratch, rules, seen] = Self::sizes_bytes(shape);
        Self {
            exchange: take(&mut bytes, exchange),
            scratch: take(&mut bytes, scratch),
            rules: take(&mut bytes, rules),
            seen: take(&mut bytes, seen),
        }
    }

    fn slot(&mut self, slot: u32, tokens: &Range<u32>) -> (&mut Rules, &mut [Seen]) {
        let slot = slot as usize;
        (&mut self.rules[slot], &mut self.seen[slot * tokens.len()..][..tokens.len()])
    }
}
