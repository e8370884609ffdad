//! The one way from the host to the card: two pinned buffers, of which one is filled while the other travels.

use bytemuck::NoUninit;
use plimsoll_cuda_driver::{Device, DeviceSpan, Pinned, Result};

pub(crate) struct Staging {
    /// The first is the one to fill.
    buffers: [Box<dyn Pinned>; 2],
    bytes: usize,
}

/// Writes a span from its start, in as few copies as the buffers allow.
pub(crate) struct StagedWriter<'a> {
    staging: &'a mut Staging,
    to: DeviceSpan,
    sent: usize,
    waiting: usize,
}

impl Staging {
    pub fn new(device: &dyn Device, both_bytes: usize) -> Result<Self> {
        let bytes = both_bytes / 2;
        Ok(Self { buffers: [device.pinned(bytes)?, device.pinned(bytes)?], bytes })
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Waits for the copy before the last.
    pub fn buffer(&mut self) -> Result<&mut [u8]> {
        self.buffers[0].bytes()
    }

    /// Fills `to` from the start of the buffer.
    pub fn send(&mut self, to: DeviceSpan) -> Result<()> {
        self.send_parts([to])
    }

    /// Fills one span after another.
    pub fn send_parts(&mut self, parts: impl IntoIterator<Item = DeviceSpan>) -> Result<()> {
        let mut offset = 0;
        for to in parts {
            self.buffers[0].upload(offset, to)?;
            offset += to.bytes();
        }
        self.buffers.swap(0, 1);
        Ok(())
    }

    /// Fills `out` with the card's bytes, once all work so far is done.
    pub fn fetch(&mut self, from: DeviceSpan, out: &mut [u8]) -> Result<()> {
        for (offset, out) in (0..).step_by(self.bytes).zip(out.chunks_mut(self.bytes)) {
            self.buffers[0].download(from.part(offset, out.len()), 0)?;
            out.copy_from_slice(&self.buffer()?[..out.len()]);
        }
        Ok(())
    }

    pub fn stream(&mut self, to: DeviceSpan) -> StagedWriter<'_> {
        StagedWriter { staging: self, to, sent: 0, waiting: 0 }
    }
}

impl StagedWriter<'_> {
    /// All of the span that is not yet written.
    pub fn rest(&self) -> DeviceSpan {
        self.to.skip(self.sent + self.waiting)
    }

    /// Gives the place that the items will have.
    pub fn list<T: NoUninit>(&mut self, items: impl IntoIterator<Item = T>) -> Result<DeviceSpan> {
        let (start, mut items) = (self.rest(), items.into_iter().peekable());
        while items.peek().is_some() {
            if self.staging.bytes - self.waiting < size_of::<T>() {
                self.flush()?;
            }
            for (place, item) in self.staging.buffer()?[self.waiting..].chunks_exact_mut(size_of::<T>()).zip(&mut items)
            {
                place.copy_from_slice(bytemuck::bytes_of(&item));
                self.waiting += size_of::<T>();
            }
        }
        Ok(start.first(start.bytes() - self.rest().bytes()))
    }

    /// The same for runs of items, which are copied whole. Asking for the buffer is a call to the driver, so it is not
    /// done for each.
    pub fn runs<'r, T: NoUninit>(&mut self, runs: impl IntoIterator<Item = &'r [T]>) -> Result<()> {
        let mut buffer = self.staging.buffer()?;
        for run in runs {
            let mut bytes: &[u8] = bytemuck::cast_slice(run);
            while !bytes.is_empty() {
                if self.waiting == buffer.len() {
                    self.flush()?;
                    buffer = self.staging.buffer()?;
                }
                let (now, later) = bytes.split_at(bytes.len().min(buffer.len() - self.waiting));
                buffer[self.waiting..][..now.len()].copy_from_slice(now);
                (self.waiting, bytes) = (self.waiting + now.len(), later);
            }
        }
        Ok(())
    }

    pub fn flush(&mut self) -> Result<()> {
        let bytes = std::mem::take(&mut self.waiting);
        self.sent += bytes;
        if bytes == 0 { Ok(()) } else { self.staging.send(self.to.part(self.sent - bytes, bytes)) }
    }
}

#[cfg(all(test, feature = "cuda-sim"))]
mod tests {
    use super::*;

    #[test]
    fn a_stream_arrives_whole_through_buffers_of_any_size() {
        for buffer_bytes in [12, 16, 40, 1024] {
            let device = plimsoll_cuda_driver::simulated(1, 1 << 30, 0).open(0).unwrap();
            let (mut staging, span) =
                (Staging::new(&*device, 2 * buffer_bytes).unwrap(), device.arena(4 * 61).unwrap());
            let mut stream = staging.stream(span);
            stream.runs([&[0u32][..]]).unwrap();
            let triples = stream.list((0..10u32).map(|at| [1, 2, 3].map(|nth| 3 * at + nth))).unwrap();
            stream.runs(Vec::from_iter(31..61u32).chunks(7)).unwrap();
            stream.flush().unwrap();
            let mut words = [0u32; 61];
            staging.fetch(span, bytemuck::cast_slice_mut(&mut words)).unwrap();
            assert_eq!((triples, words.to_vec()), (span.part(4, 120), Vec::from_iter(0..61)));
        }
    }
}
