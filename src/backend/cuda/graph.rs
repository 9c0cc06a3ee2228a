//! Capturing a stream into a graph, and launching that.

use std::sync::{PoisonError, RwLock, RwLockWriteGuard};

use super::{
    api::{Api, Status, output},
    context::Context,
    queue::Stream,
    sys::{CUgraph, CUgraphExec},
};
use crate::{
    backend::Queue,
    error::{Error, Result},
};

/// In the other modes, a call that might wait, on this thread or on any, would ruin the capture.
const CAPTURE_MODE_RELAXED: i32 = 2;

/// How many captures of ours are under way on one device.
#[derive(Default)]
pub(super) struct Captures(RwLock<usize>);

impl Captures {
    /// Makes a call that is about all of the device's work, and lets no capture begin meanwhile.
    /// During one it is `Unsupported`: the driver would refuse too, and ruin the capture.
    pub(super) fn exclude(
        &self,
        context: &Context,
        call: impl FnOnce(&Api) -> Status,
    ) -> Result<()> {
        let count = self.0.read().unwrap_or_else(PoisonError::into_inner);
        if *count > 0 {
            let what = "waiting for the whole device while a graph is being captured: \
                        synchronize streams, or wait until `capture` has returned";
            return Err(Error::unsupported(context.id, what));
        }
        context.call(call)
    }

    fn count(&self) -> RwLockWriteGuard<'_, usize> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Work that has been captured. Dropping it does not wait, and lets its launches finish.
pub(crate) struct Graph {
    context: Context,
    handle: CUgraphExec,
}

impl Graph {
    /// From now until [`end`](Self::end), the queue's work is captured and does not run.
    pub(crate) fn begin(queue: &dyn Queue) -> Result<()> {
        let Stream { context, handle, shared, .. } = Stream::of(queue)?;
        let mut count = shared.captures.count();
        context.call(|api| {
            // SAFETY: the stream is alive.
            unsafe { api.cuStreamBeginCapture_v2(*handle, CAPTURE_MODE_RELAXED) }
        })?;
        *count += 1;
        Ok(())
    }

    /// Ends the capture, even if it fails.
    pub(crate) fn end(queue: &dyn Queue) -> Result<Self> {
        let &Stream { context, handle, ref shared, .. } = Stream::of(queue)?;
        // SAFETY: the stream is alive, and so is the graph until it is destroyed here. What is
        // instantiated from a graph does not refer to it.
        let handle = context.call(|api| unsafe {
            let graph: CUgraph = output(|graph| api.cuStreamEndCapture(handle, graph))?;
            let instance = output(|instance| api.cuGraphInstantiateWithFlags(instance, graph, 0));
            context.release(|api| api.cuGraphDestroy(graph));
            instance
        });
        *shared.captures.count() -= 1;
        Ok(Self { context, handle: handle? })
    }

    /// # Safety
    /// The queue is of the graph's device. As for [`Queue`], for all that the captured work uses.
    pub(crate) unsafe fn launch(&mut self, queue: &dyn Queue) -> Result<()> {
        let stream = Stream::of(queue)?.handle;
        // SAFETY: both handles are alive, and `&mut self` keeps other threads from the graph, as
        // the driver asks. The caller vouches for the memory.
        self.context.enqueue(|api| unsafe { api.cuGraphLaunch(self.handle, stream) })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: nothing else has the handle. The driver keeps a running graph until it ends.
        self.context.release(|api| unsafe { api.cuGraphExecDestroy(self.handle) });
    }
}
