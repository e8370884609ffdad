//! A round on the card: queries go up, two operations run, and replies come down.

use bytemuck::{Zeroable, cast_slice_mut};
use plimsoll_cuda_driver::{Arg, CudaGraph, Device, DeviceSpan, Kernel, Pinned, Result, args};
use plimsoll_sampler::SamplerShape;
use plimsoll_sampler::shard::BINS;

use super::layout::{self, SamplerArena, WORD};
use super::query::{DeviceQuery, ShardBounds};
use crate::kernels::SAMPLER;

const THREADS: usize = 128;
const WARP: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SamplerPass {
    RowQuery,
    Tally,
}

pub struct Rounds {
    shape: SamplerShape,
    shard: ShardBounds,
    logits: DeviceSpan,
    workspace: SamplerArena,
    survey: Kernel,
    merge: Kernel,
    tally: Kernel,
    record: Kernel,
    queries: Box<dyn Pinned>,
    replies: Box<dyn Pinned>,
    /// With the count of queries that each runs, smallest first.
    graphs: Vec<(SamplerPass, usize, CudaGraph)>,
}

impl Rounds {
    pub fn new(
        device: &dyn Device,
        shape: SamplerShape,
        rank: usize,
        workspace: SamplerArena,
        logits: DeviceSpan,
    ) -> Result<Self> {
        let (tokens, [queries, replies, ..]) = (shape.tokens(rank), layout::staging(&shape));
        Ok(Self {
            shape,
            shard: ShardBounds { first: tokens.start, tokens: tokens.len() as u32, width: shape.width as u32 },
            logits,
            workspace,
            survey: device.kernel(&SAMPLER, "survey_chunks")?,
            merge: device.kernel(&SAMPLER, "merge_surveys")?,
            tally: device.kernel(&SAMPLER, "tally_chunks")?,
            record: device.kernel(&SAMPLER, "record_draws")?,
            queries: device.pinned(queries)?,
            replies: device.pinned(replies)?,
            graphs: Vec::new(),
        })
    }

    pub fn capture(&mut self, device: &dyn Device) -> Result<()> {
        for (batch, pass) in
            layout::batches(&self.shape).flat_map(|it| [(it, SamplerPass::RowQuery), (it, SamplerPass::Tally)])
        {
            device.begin_capture()?;
            let (recorded, graph) = (self.enqueue(device, pass, batch), device.end_capture());
            self.graphs.push((pass, batch, recorded.and(graph)?));
        }
        Ok(())
    }

    pub fn ask(
        &mut self,
        device: &dyn Device,
        pass: SamplerPass,
        queries: impl ExactSizeIterator<Item = DeviceQuery>,
        replies: &mut [u64],
    ) -> Result<()> {
        let count = queries.len();
        match self.graphs.iter().find(|graph| graph.0 == pass && graph.1 >= count) {
            Some(&(_, batch, graph)) => {
                self.send(queries.chain((count..batch).map(|_| DeviceQuery::zeroed())))?;
                device.replay(graph)?;
            }
            None => {
                self.send(queries)?;
                self.enqueue(device, pass, count)?;
            }
        }
        let replies: &mut [u8] = cast_slice_mut(replies);
        self.replies.download(self.workspace.replies.first(replies.len()), 0)?;
        replies.copy_from_slice(&self.replies.bytes()?[..replies.len()]);
        Ok(())
    }

    /// Adds tokens to their slots' histories, and does not wait for that.
    pub fn record(&mut self, device: &dyn Device, draws: impl Iterator<Item = DeviceQuery>) -> Result<()> {
        let (count, SamplerArena { queries, rules, seen, .. }) = (self.send(draws)?, self.workspace);
        device.launch(self.record.over([count, 1, 1], WARP), args![queries, Arg::of(&self.shard), rules, seen])
    }

    fn send(&mut self, queries: impl Iterator<Item = DeviceQuery>) -> Result<usize> {
        let places = cast_slice_mut::<u8, DeviceQuery>(self.queries.bytes()?).iter_mut();
        let count = places.zip(queries).map(|(place, query)| *place = query).count();
        if count > 0 {
            self.queries.upload(0, self.workspace.queries.first(count * size_of::<DeviceQuery>()))?;
        }
        Ok(count)
    }

    fn enqueue(&self, device: &dyn Device, pass: SamplerPass, count: usize) -> Result<()> {
        let (SamplerArena { queries, replies, parts, rules, seen, masks }, chunks) =
            (self.workspace, layout::chunks(&self.shape));
        let over_chunks = |kernel: Kernel, out: DeviceSpan| {
            let args = args![queries, self.logits, Arg::of(&self.shard), rules, seen, masks, out];
            device.launch(kernel.over([chunks, count, 1], THREADS), args)
        };
        if pass == SamplerPass::Tally {
            device.fill(replies.first(count * BINS * WORD), 0)?;
            return over_chunks(self.tally, replies);
        }
        over_chunks(self.survey, parts)?;
        device.launch(self.merge.over([count, 1, 1], THREADS), args![queries, parts, chunks, replies])
    }
}
