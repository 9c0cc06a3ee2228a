//! Streams, our own and other libraries'.

use std::{any::Any, sync::Arc};

use super::{
    api::{Api, Failure, Status, output},
    context::Context,
    device::{Gpu, Shared},
    event::Event,
    pinning::locate,
    raw,
    sys::{CUcontext, CUstream, STREAM_PER_THREAD, code},
    wait_lock::WaitLock,
};
use crate::{
    backend::{self, Addr, Driver, Priority, Queue, RawBytes, RawCopy, RawEvent, Rows},
    element::Scalar,
    error::{Error, Result},
    sys::{callback, fork::LeakInChild},
};

const NON_BLOCKING: u32 = 1;
const DEVICE_CPU: i32 = -1;

pub(super) struct Stream {
    pub context: Context,
    /// A stream of `context`, valid until this is dropped.
    pub handle: CUstream,
    pub shared: Arc<Shared>,
    /// Held to launch a graph, and for any call that may make the stream wait for another.
    pub wait_lock: WaitLock,
    /// Without one, the handle is ours to destroy.
    owner: Option<LeakInChild<Owner>>,
}

/// What keeps another library's stream alive.
struct Owner(Context, Option<Box<dyn Any + Send + Sync>>);

impl Stream {
    pub(super) fn new(gpu: &Gpu, priority: Priority) -> Result<Self> {
        // SAFETY: the calls only write their outputs.
        let handle = gpu.context.call(|api| unsafe {
            // Greater priorities are smaller numbers, from 0 down.
            let (mut least, mut greatest) = (0, 0);
            api.cuCtxGetStreamPriorityRange(&raw mut least, &raw mut greatest)?;
            let priority = match priority {
                Priority::Normal => 0,
                Priority::High => greatest.div_euclid(2),
                Priority::Highest => greatest,
            };
            output(|handle| api.cuStreamCreateWithPriority(handle, NON_BLOCKING, priority))
        })?;
        Ok(Self::from_parts(gpu, handle, None))
    }

    fn from_parts(gpu: &Gpu, handle: CUstream, owner: Option<LeakInChild<Owner>>) -> Self {
        let wait_lock = gpu.shared.wait_locks.of(handle);
        Self { context: gpu.context, handle, shared: gpu.shared.clone(), wait_lock, owner }
    }

    /// # Safety
    /// `handle` stays valid until `owner` is dropped.
    pub(super) unsafe fn wrap(
        gpu: &Gpu,
        handle: CUstream,
        owner: Box<dyn Any + Send + Sync>,
    ) -> Result<Self> {
        let context = gpu.context;
        if handle == STREAM_PER_THREAD {
            return Err(Error::unsupported(
                context.id,
                "the per-thread default stream: its handle names another stream on each thread, \
                 so work on it cannot be ordered. Wrap a stream that was created explicitly",
            ));
        }
        // SAFETY: the caller vouches for the handle. A default stream is the current context's.
        let home: CUcontext =
            context.call(|api| output(|home| unsafe { api.cuStreamGetCtx(handle, home) }))?;
        if home != context.handle {
            return Err(Error::invalid(format!(
                "the stream {:#x} is not of {}'s primary context: wrap it on the device that made \
                 it, and have the other library use that device's primary context",
                handle.0, context.id
            )));
        }
        Ok(Self::from_parts(gpu, handle, Some(LeakInChild::new(Owner(context, Some(owner))))))
    }

    /// `queue` as a stream, if it is of this back end.
    #[inline]
    pub(super) fn of(queue: &dyn Queue) -> Result<&Self> {
        (queue as &dyn Any).downcast_ref().ok_or_else(|| Error::invalid("not a CUDA stream"))
    }

    /// As [`Context::call`], for one call that names this stream and can be made again.
    #[inline]
    pub(super) fn call<T>(&self, call: impl Fn(&Api) -> Status<T>) -> Result<T> {
        if is_default(self.handle) {
            self.context.call(call)
        } else {
            self.context.call_on_stream(call)
        }
    }

    /// Waits for work that uses borrowed memory, and returns only once that has ended.
    pub(super) fn outlast(&self) -> Result<()> {
        backend::outlast(&[&|| self.synchronize()])
    }

    /// Waits out the first steps of an operation whose later step failed, so that none of its work
    /// outlives the call. The step's error is the one to report.
    #[cold]
    pub(super) fn abandon(&self) {
        let _ = self.synchronize();
    }

    /// Fails if it [is capturing](Self::is_capturing), with the error that `what` is not supported.
    #[inline(never)]
    pub(super) fn refuse_if_capturing(&self, what: &str) -> Result<()> {
        if self.is_capturing()? { Err(Error::unsupported(self.context.id, what)) } else { Ok(()) }
    }

    /// Whether work enqueued now would join a graph, or ruin one, in place of running.
    pub(super) fn is_capturing(&self) -> Result<bool> {
        is_capturing(&self.context, self.handle)
    }
}

/// As [`Stream::is_capturing`], for any live stream of the context.
pub(super) fn is_capturing(context: &Context, handle: CUstream) -> Result<bool> {
    // SAFETY: the stream is alive, and the call only writes its output.
    let ask = |api: &Api| match output(|out| unsafe { api.cuStreamIsCapturing(handle, out) }) {
        Err(Failure { code: code::STREAM_CAPTURE_IMPLICIT, .. }) => Ok(true),
        status => Ok(status? != 0),
    };
    if is_default(handle) { context.enqueue(ask) } else { context.ask_stream(ask) }
}

/// Whether it is a default stream's handle, which means nothing without a current context.
#[inline]
fn is_default(handle: CUstream) -> bool {
    handle.0 <= STREAM_PER_THREAD.0
}

impl Queue for Stream {
    fn handle(&self) -> usize {
        self.handle.0
    }

    // The pool makes these three calls on streams other than its caller's, from any thread.
    fn synchronize(&self) -> Result<()> {
        self.check_ready()?;
        // SAFETY: the stream is alive.
        self.call(|api| unsafe { api.cuStreamSynchronize(self.handle) })
    }

    fn record(&self, event: &dyn RawEvent) -> Result<()> {
        self.check_ready()?;
        let event = Event::handle_of(event)?;
        // SAFETY: the stream and the event are alive.
        self.context.enqueue(|api| unsafe { api.cuEventRecord(event, self.handle) })
    }

    fn wait(&self, event: &dyn RawEvent) -> Result<()> {
        self.check_ready()?;
        let event = Event::handle_of(event)?;
        let _alone = self.wait_lock.lock();
        // SAFETY: the stream and the event are alive.
        self.context.enqueue(|api| unsafe { api.cuStreamWaitEvent(self.handle, event, 0) })
    }

    unsafe fn fill(&self, dst: Addr, bytes: usize, pattern: &RawBytes) -> Result<()> {
        self.shared.reach.check(dst)?;
        // SAFETY: the caller vouches for the range.
        unsafe { self.shared.filler.fill(self, dst, bytes, pattern) }
    }

    unsafe fn convert(
        &self,
        dst: Addr,
        to: Scalar,
        src: Addr,
        from: Scalar,
        len: usize,
    ) -> Result<()> {
        self.shared.reach.check(dst).and_then(|()| self.shared.reach.check(src))?;
        // SAFETY: the caller vouches for the ranges.
        unsafe { self.shared.converters.convert(self, dst, to, src, from, len) }
    }

    unsafe fn copy(&self, dst: Addr, src: Addr, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for the ranges.
        self.context.within(|| unsafe { super::copy::contiguous(self, dst, src, bytes) })
    }

    unsafe fn fetch(&self, dst: Addr, src: Addr, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for the ranges.
        unsafe { super::copy::with_host(self, dst, src, bytes) }
    }

    unsafe fn copy_rows(&self, dst: Rows, src: Rows, width: usize, height: usize) -> Result<()> {
        // SAFETY: the caller vouches for the ranges.
        unsafe { super::copy::rows(self, dst, src, width, height) }
    }

    unsafe fn copy_batch(&self, copies: &[RawCopy]) -> Result<()> {
        // SAFETY: the caller vouches for the ranges.
        self.context.within(|| unsafe { self.shared.batch_copier.copy(self, copies) })
    }

    unsafe fn write(&self, dst: Addr, src: &RawBytes) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        self.context.within(|| unsafe { super::copy::write(self, dst, src) })
    }

    unsafe fn read(&self, dst: &mut RawBytes, src: Addr) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        self.context.within(|| unsafe { super::copy::read(self, dst, src) })
    }

    unsafe fn copy_peer(
        &self,
        dst: Addr,
        peer: &dyn Driver,
        src: Addr,
        bytes: usize,
    ) -> Result<()> {
        let peer = Gpu::of(peer, "peer-to-peer copies")?;
        // Unlike `cuMemcpyAsync`, this needs no access to the other device's pools or pages.
        let (to, from) = (self.context.handle, peer.context.handle);
        // SAFETY: the caller vouches for the ranges, and neither context is ever released.
        self.context.enqueue(|api| unsafe {
            api.cuMemcpyPeerAsync(raw(dst), to, raw(src), from, bytes, self.handle)
        })
    }

    unsafe fn prefetch(&self, addr: Addr, bytes: usize, to_host: bool) -> Result<()> {
        let device = if to_host { DEVICE_CPU } else { self.context.device };
        self.context.enqueue(|api| {
            // Other memory has nowhere to move, and a sanitizer would report the driver's refusal.
            if !locate(api, addr)?.is_some_and(|region| region.is_managed) {
                return Ok(());
            }
            // SAFETY: the caller vouches for the range.
            unsafe { api.cuMemPrefetchAsync(raw(addr), bytes, device, self.handle) }
        })
    }

    fn is_busy(&self) -> bool {
        // A query would ruin a capture.
        // SAFETY: the stream is alive.
        self.is_capturing().unwrap_or(true)
            || self.call(|api| unsafe { api.cuStreamQuery(self.handle) }).is_err()
    }

    fn check_host_copy(&self) -> Result<()> {
        super::copy::refuse_capture(self)
    }

    fn check_ready(&self) -> Result<()> {
        let what = "work on a stream that another library is capturing into a graph: \
                    end the capture first, or use another stream";
        if self.owner.is_some() { self.refuse_if_capturing(what) } else { Ok(()) }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.owner.is_none() {
            // SAFETY: the stream is ours. The driver keeps it until its work has ended.
            self.context.release(|api| unsafe { api.cuStreamDestroy_v2(self.handle) });
        }
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        // Its library may need a context to destroy the stream, or set its own.
        let (context, mut owner) = (self.0, self.1.take());
        callback::run_unlocked(move || _ = context.lend(&mut || drop(owner.take())));
    }
}
