//! A card's context and its one stream, and the things that must be given back to it.

use std::ffi::c_int;
use std::sync::Arc;
use std::time::Duration;

use super::api::*;
use crate::queue::AbandonFlag;
use crate::{CardMemory, DeviceSpan, Error, Result};

/// The primary one, which cuBLASLt and NCCL use too.
pub(super) struct CudaContext {
    pub driver: &'static Driver,
    pub stream: Opaque,
    card: c_int,
    handle: Opaque,
    given_up: AbandonFlag,
}

/// It keeps its context alive.
pub(super) struct Owned<T: Copy = Opaque> {
    pub handle: T,
    destroy: unsafe extern "C" fn(T) -> c_int,
    context: Arc<CudaContext>,
}

impl CudaContext {
    pub fn new(driver: &'static Driver, ordinal: usize) -> Result<Arc<Self>> {
        let (mut card, mut handle) = (0, Opaque::default());
        // SAFETY: the pointers are to locals.
        unsafe {
            call!(driver, cuDeviceGet(&mut card, ordinal as c_int))?;
            call!(driver, cuDevicePrimaryCtxRetain(&mut handle, card))?;
        }
        let mut context = Self { driver, stream: Opaque::default(), card, handle, given_up: AbandonFlag::default() };
        context.enter()?;
        // SAFETY: it writes one handle.
        unsafe { call!(driver, cuStreamCreate(&mut context.stream, CU_STREAM_NON_BLOCKING as u32))? };
        Ok(Arc::new(context))
    }

    pub fn enter(&self) -> Result<()> {
        // SAFETY: the context is retained.
        unsafe { call!(self.driver, cuCtxSetCurrent(self.handle)) }
    }

    pub fn memory(&self) -> Result<CardMemory> {
        let (mut free, mut total) = (0, 0);
        self.enter()?;
        // SAFETY: it writes two numbers.
        unsafe { call!(self.driver, cuMemGetInfo_v2(&mut free, &mut total))? };
        Ok(CardMemory { free_bytes: free as u64, total_bytes: total as u64 })
    }

    /// From now on all is left for the process's end. Giving memory back waits for the card, which may never answer.
    pub fn give_up(&self) {
        self.given_up.raise();
    }

    /// # Safety
    /// If `create` succeeds, it has written something that is for `destroy` to end.
    pub unsafe fn own<T: Copy + Default>(
        self: &Arc<Self>,
        destroy: unsafe extern "C" fn(T) -> c_int,
        create: impl FnOnce(&mut T) -> Result<()>,
    ) -> Result<Owned<T>> {
        let mut handle = T::default();
        create(&mut handle).map(|()| Owned { handle, destroy, context: self.clone() })
    }

    /// The driver aligns it to 256 bytes.
    pub fn allocate(self: &Arc<Self>, bytes: usize) -> Result<(Owned<u64>, DeviceSpan)> {
        // SAFETY: the two calls are a pair.
        match unsafe { self.own(self.driver.cuMemFree_v2, |address| call!(self.driver, cuMemAlloc_v2(address, bytes))) }
        {
            Ok(memory @ Owned { handle: address, .. }) => Ok((memory, DeviceSpan { address, bytes })),
            Err(Error::OutOfMemory(_)) => Err(Error::OutOfMemory(format!("taking {bytes} bytes"))),
            Err(error) => Err(error),
        }
    }

    pub fn event(self: &Arc<Self>, flags: c_int) -> Result<Owned> {
        // SAFETY: the two calls are a pair.
        unsafe {
            self.own(self.driver.cuEventDestroy_v2, |event| call!(self.driver, cuEventCreate(event, flags as u32)))
        }
    }

    pub fn record(&self, event: &Owned) -> Result<()> {
        // SAFETY: the event and the stream are of this context.
        unsafe { call!(self.driver, cuEventRecord(event.handle, self.stream)) }
    }

    pub fn fill(&self, span: DeviceSpan, byte: u8) -> Result<()> {
        // SAFETY: the span lies in an arena.
        unsafe { call!(self.driver, cuMemsetD8Async(span.address, byte, span.bytes, self.stream)) }
    }

    /// Waits with no timeout, so no collective may be queued before the event.
    pub fn reach(&self, event: &Owned) -> Result<()> {
        // SAFETY: the event is alive.
        self.driver.check("the GPU's work", unsafe { (self.driver.cuEventSynchronize)(event.handle) })
    }

    /// Both have been reached.
    pub fn between(&self, start: &Owned, stop: &Owned) -> Result<Duration> {
        let mut milliseconds = 0.0;
        // SAFETY: the events are alive, and it writes one number.
        unsafe { call!(self.driver, cuEventElapsedTime(&mut milliseconds, start.handle, stop.handle))? };
        Ok(Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default())
    }

    /// An event that was never recorded counts as reached.
    pub fn has_reached(&self, event: &Owned) -> Result<bool> {
        // SAFETY: the event is alive.
        match unsafe { (self.driver.cuEventQuery)(event.handle) } {
            CUDA_ERROR_NOT_READY => Ok(false),
            status => self.driver.check("the GPU's work", status).map(|()| true),
        }
    }
}

impl Drop for CudaContext {
    fn drop(&mut self) {
        if self.given_up.is_raised() {
            return;
        }
        // SAFETY: all that was made in the context held a share of it, and so has gone.
        unsafe {
            if self.stream != Opaque::default() && self.enter().is_ok() {
                (self.driver.cuStreamDestroy_v2)(self.stream);
            }
            (self.driver.cuDevicePrimaryCtxRelease_v2)(self.card);
        }
    }
}

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        if !self.context.given_up.is_raised() && self.context.enter().is_ok() {
            // SAFETY: the promise made to `own`.
            unsafe { (self.destroy)(self.handle) };
        }
    }
}
