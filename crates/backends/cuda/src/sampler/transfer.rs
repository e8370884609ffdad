//! One step's pinned memory: its queries and masks go up, and its replies come down.

use std::ops::Range;

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use plimsoll_cuda_driver::{Device, DeviceSpan, Pinned, Result};
use plimsoll_request::Mask;
use plimsoll_sampler::{Answer, SamplerShape};

use super::layout::{self, WORD};
use super::query::DeviceQuery;

const QUERY: usize = size_of::<DeviceQuery>();

pub struct StepTransfer {
    pinned: Box<dyn Pinned>,
    shape: SamplerShape,
    /// Where each starts. The queries come first.
    replies: usize,
    masks: usize,
    tasks: usize,
    /// The queries and the bytes of replies whose copies are queued.
    sent: usize,
    fetched: usize,
}

impl StepTransfer {
    pub fn new(device: &dyn Device, shape: SamplerShape, most_tasks: usize) -> Result<Self> {
        let [queries, replies, masks] = layout::step_bytes(&shape, most_tasks);
        let pinned = device.pinned(queries + replies + masks)?;
        Ok(Self { pinned, shape, replies: queries, masks: queries + replies, tasks: 0, sent: 0, fetched: 0 })
    }

    /// All of a step is written before its first copy, since writing waits for the copies. Idle queries fill up the
    /// first tile, for a graph's padding.
    pub fn write<'a>(
        &mut self,
        queries: impl ExactSizeIterator<Item = DeviceQuery>,
        masks: impl Iterator<Item = &'a Mask>,
        tokens: Range<u32>,
    ) -> Result<()> {
        (self.tasks, self.sent, self.fetched) = (queries.len(), 0, 0);
        let (bytes, rows) = (self.pinned.bytes()?, self.shape.rows);
        let places = &mut cast_slice_mut(&mut bytes[..self.replies])[..self.tasks.max(rows)];
        places[self.tasks..].fill(DeviceQuery::zeroed());
        let mut end = 0;
        for (index, mut query) in queries.enumerate() {
            query.reply = if index.is_multiple_of(rows) { 0 } else { end };
            end = query.reply + query.words() as u32;
            places[index] = query;
        }
        for (place, mask) in bytes[self.masks..].chunks_mut(layout::mask_bytes(&self.shape)).zip(masks) {
            for (word, first) in cast_slice_mut(place).iter_mut().zip(tokens.clone().step_by(32)) {
                *word = mask.word_from(first);
            }
        }
        Ok(())
    }

    pub fn send_masks(&mut self, count: usize, to: DeviceSpan) -> Result<()> {
        self.pinned.upload(self.masks, to.first(count * layout::mask_bytes(&self.shape)))
    }

    /// The next `rows` of them.
    pub fn send_queries(&mut self, rows: usize, to: DeviceSpan) -> Result<()> {
        self.sent += rows;
        self.pinned.upload((self.sent - rows) * QUERY, to.first(rows * QUERY))
    }

    pub fn fetch_replies(&mut self, words: usize, from: DeviceSpan) -> Result<()> {
        let offset = self.replies + self.fetched;
        self.fetched += words * WORD;
        assert!(self.replies + self.fetched <= self.masks, "a step asks for more logprobs than requests may");
        self.pinned.download(from.first(words * WORD), offset)
    }

    pub fn is_ready(&mut self) -> Result<bool> {
        self.pinned.is_ready()
    }

    /// Waits for the replies, and for no later work.
    pub fn answers(&mut self) -> Result<Vec<Answer>> {
        let bytes = &*self.pinned.bytes()?;
        let mut replies: &[u64] = cast_slice(&bytes[self.replies..self.masks]);
        let answer = |query: &DeviceQuery| {
            let reply;
            (reply, replies) = replies.split_at(query.words());
            query.answer(reply)
        };
        Ok(cast_slice(&bytes[..self.tasks * QUERY]).iter().map(answer).collect())
    }
}
