//! A simulated card's memory. Its addresses are the host's own.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::queue::MemoryReader;
use crate::{CardMemory, DeviceSpan, Error, Result};

/// As a float of any width, this is a NaN.
pub(super) const POISON: u8 = 0xff;
const ALIGNMENT: usize = 256;
/// The driver hands out whole pages.
const PAGE_BYTES: u64 = 2 << 20;

pub(super) struct SimArenas {
    /// Each with its address.
    blocks: Vec<(u64, Vec<u8>)>,
    total_bytes: u64,
    own_bytes: u64,
    /// By all the card's devices.
    used_bytes: Arc<AtomicU64>,
}

impl SimArenas {
    pub fn new(total_bytes: u64, used_bytes: Arc<AtomicU64>) -> Self {
        Self { blocks: Vec::new(), total_bytes, own_bytes: 0, used_bytes }
    }

    pub fn gauge(&self) -> MemoryReader {
        let (total_bytes, used_bytes) = (self.total_bytes, self.used_bytes.clone());
        Arc::new(move || Ok(CardMemory { free_bytes: total_bytes - used_bytes.load(Relaxed), total_bytes }))
    }

    pub fn take(&mut self, bytes: usize) -> Result<DeviceSpan> {
        let full = || Error::OutOfMemory(format!("taking {bytes} bytes"));
        let pages = (bytes as u64).checked_next_multiple_of(PAGE_BYTES).ok_or_else(full)?;
        let with_pages = |used: u64| used.checked_add(pages).filter(|&used| used <= self.total_bytes);
        self.used_bytes.fetch_update(Relaxed, Relaxed, with_pages).map_err(|_| full())?;
        self.own_bytes += pages;
        let mut block = Vec::new();
        block.try_reserve_exact(bytes + ALIGNMENT).map_err(|_| full())?;
        block.resize(bytes + ALIGNMENT, POISON);
        let address = block.as_mut_ptr().expose_provenance() as u64;
        self.blocks.push((address, block));
        Ok(DeviceSpan { address: address.next_multiple_of(ALIGNMENT as u64), bytes })
    }

    pub fn free(&mut self, arena: DeviceSpan) {
        let (_, block) = self.blocks.swap_remove(self.find(arena).expect("it was taken here").0);
        let pages = ((block.len() - ALIGNMENT) as u64).next_multiple_of(PAGE_BYTES);
        self.own_bytes -= pages;
        self.used_bytes.fetch_sub(pages, Relaxed);
    }

    pub fn read(&self, span: DeviceSpan) -> &[u8] {
        self.find(span).map_or(&[], |(block, offset)| &self.blocks[block].1[offset..][..span.bytes])
    }

    pub fn write(&mut self, span: DeviceSpan) -> &mut [u8] {
        self.find(span).map_or(&mut [], |(block, offset)| &mut self.blocks[block].1[offset..][..span.bytes])
    }

    /// Only an empty span can be in no block.
    fn find(&self, span: DeviceSpan) -> Option<(usize, usize)> {
        self.blocks.iter().enumerate().find_map(|(index, (address, block))| {
            let offset = span.address.checked_sub(*address)? as usize;
            (offset < block.len()).then_some((index, offset))
        })
    }
}

impl Drop for SimArenas {
    fn drop(&mut self) {
        self.used_bytes.fetch_sub(self.own_bytes, Relaxed);
    }
}
