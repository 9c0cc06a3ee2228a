//! Capturing a stream into a graph, and launching that.

use std::sync::Arc;

use super::{
    api::{Api, Status, output},
    context::Context,
    device::{Gpu, Shared},
    node,
    queue::Stream,
    sys::{CUgraph, CUgraphExec},
};
use crate::{
    backend::{Command, Graphs, Queue, RawGraph, RawNode},
    error::{Error, Result},
    sys::sync::{Condvar, Mutex},
};

/// In the other modes, a call that might wait, on this thread or on any, would ruin the capture.
const CAPTURE_MODE_RELAXED: i32 = 2;

/// Keeps one device's captures apart from the calls that are about all of its work.
///
/// An `RwLock` would not do: a capture that waited for it would hold up drops.
#[derive(Default)]
pub(super) struct Captures {
    under_way: Mutex<UnderWay>,
    call_ended: Condvar,
}

#[derive(Default)]
struct UnderWay {
    captures: usize,
    calls: usize,
}

impl Captures {
    /// Makes such a call. During a capture it is `Unsupported`: the driver would refuse too, and
    /// ruin the capture.
    pub(super) fn exclude(
        &self,
        context: &Context,
        call: impl FnOnce(&Api) -> Status,
    ) -> Result<()> {
        let mut under_way = self.under_way.lock();
        if under_way.captures > 0 {
            let what = "waiting for the whole device while a graph is being captured: \
                        synchronize streams, or wait until `capture` has returned";
            return Err(Error::unsupported(context.id, what));
        }
        under_way.calls += 1;
        drop(under_way);
        let result = context.call(call);
        self.under_way.lock().calls -= 1;
        self.call_ended.notify_all();
        result
    }

    /// Waits for the calls that are under way, and refuses others until [`leave`](Self::leave).
    fn enter(&self) {
        self.call_ended.wait_while(self.under_way.lock(), |now| now.calls > 0).captures += 1;
    }

    fn leave(&self) {
        self.under_way.lock().captures -= 1;
    }
}

impl Graphs for Gpu {
    fn begin(&self, queue: &dyn Queue) -> Result<()> {
        let Stream { context, handle, shared, .. } = Stream::of(queue)?;
        shared.captures.enter();
        // SAFETY: the stream is alive.
        let begin =
            |api: &Api| unsafe { api.cuStreamBeginCapture_v2(*handle, CAPTURE_MODE_RELAXED) };
        context.call(begin).inspect_err(|_| shared.captures.leave())
    }

    unsafe fn add_node(&self, queue: &dyn Queue, command: &Command) -> Result<Option<RawNode>> {
        // SAFETY: the caller's promise.
        unsafe { node::add(Stream::of(queue)?, command) }
    }

    fn end(&self, queue: &dyn Queue) -> Result<Box<dyn RawGraph>> {
        let &Stream { context, handle, ref shared, .. } = Stream::of(queue)?;
        // SAFETY: the stream is alive, and so is the graph until it is destroyed.
        let handles = context.call(|api| unsafe {
            let source: CUgraph = output(|graph| api.cuStreamEndCapture(handle, graph))?;
            let instance = output(|instance| api.cuGraphInstantiateWithFlags(instance, source, 0))
                .inspect_err(|_| context.release(|api| api.cuGraphDestroy(source)))?;
            Ok((source, instance))
        });
        shared.captures.leave();
        let (source, handle) = handles?;
        Ok(Box::new(Graph { context, shared: Arc::clone(shared), source, handle }))
    }
}

struct Graph {
    context: Context,
    shared: Arc<Shared>,
    /// An update names a node of the graph that the instance was made from.
    source: CUgraph,
    handle: CUgraphExec,
}

impl RawGraph for Graph {
    unsafe fn launch(&mut self, queue: &dyn Queue) -> Result<()> {
        let stream = Stream::of(queue)?;
        let _alone = stream.wait_lock.lock();
        // SAFETY: both handles are alive, and `&mut self` keeps other threads from the graph, as
        // the driver asks. The caller vouches for the memory.
        self.context.enqueue(|api| unsafe { api.cuGraphLaunch(self.handle, stream.handle) })
    }

    unsafe fn update(&mut self, node: RawNode, command: &Command) -> Result<bool> {
        // SAFETY: the caller's promise, and as in `launch`.
        unsafe { node::update(self.context, &self.shared, self.handle, node, command) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: nothing else has the handle. The driver keeps a running graph until it ends.
        self.context.release(|api| unsafe { api.cuGraphExecDestroy(self.handle) });
        // SAFETY: nothing else has the handle, and no launch refers to it.
        self.context.release(|api| unsafe { api.cuGraphDestroy(self.source) });
    }
}
