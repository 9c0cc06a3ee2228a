//! Other libraries' streams: wrapping one, waiting for one or all, and freeing what they allocated.

use std::any::Any;

use super::{
    api::Failure,
    device::Gpu,
    event::Event,
    heap,
    queue::{self, Stream},
    sys::{CUcontext, CUevent, CUstream},
};
use crate::{
    backend::{Addr, ForeignStreams, Queue},
    error::{Error, Result},
};

type RecordAll = unsafe extern "system" fn(CUcontext, CUevent) -> i32;

impl ForeignStreams for Gpu {
    unsafe fn wrap(
        &self,
        handle: usize,
        owner: Box<dyn Any + Send + Sync>,
    ) -> Result<Box<dyn Queue>> {
        // SAFETY: the caller vouches for the handle.
        Ok(Box::new(unsafe { Stream::wrap(self, CUstream(handle), owner) }?))
    }

    unsafe fn join(&self, later: usize, earlier: usize) -> Result<()> {
        let (context, later, earlier) = (self.context, CUstream(later), CUstream(earlier));
        // An event would draw the other stream into the capture.
        if queue::is_capturing(&context, later)? || queue::is_capturing(&context, earlier)? {
            let what = "passing arrays between two libraries' streams while one of them is captured \
                        into a graph: do that before the capture, or work on the captured stream";
            return Err(Error::unsupported(context.id, what));
        }
        let event = Event::new(context, false)?;
        let handle = Event::handle_of(&event)?;
        let wait_lock = self.shared.wait_locks.of(later);
        let _alone = wait_lock.lock();
        // SAFETY: the event is alive, and the caller vouches for the streams.
        context.enqueue(|api| unsafe {
            api.cuEventRecord(handle, earlier)?;
            api.cuStreamWaitEvent(later, handle, 0)
        })
    }

    unsafe fn free(&self, queue: Option<&dyn Queue>, addr: Addr) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { heap::free(&self.context, queue, addr) }
    }

    #[cfg_attr(not(feature = "dlpack"), allow(dead_code))]
    fn wait_for_all(&self, queue: &dyn Queue) -> Result<()> {
        const NAME: &str = "cuCtxRecordEvent";
        let &Self { context, ref shared, .. } = self;
        // Before CUDA 12.5 the driver has no event for a whole context.
        // SAFETY: the type is the function's own.
        let Some(record) = (unsafe { context.api.optional::<RecordAll>(NAME) }) else {
            // SAFETY: the call has no arguments.
            return shared.captures.exclude(&context, |api| unsafe { api.cuCtxSynchronize() });
        };
        let event = Event::new(context, false)?;
        let handle = Event::handle_of(&event)?;
        // SAFETY: the event is alive, and of this context.
        shared.captures.exclude(&context, |_| match unsafe { record(context.handle, handle) } {
            0 => Ok(()),
            code => Err(Failure { call: NAME, code }),
        })?;
        queue.wait(&event)
    }
}
