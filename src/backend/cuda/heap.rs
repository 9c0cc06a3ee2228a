//! Device memory: from a private driver pool, or by blocking calls where no pool can serve.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use super::{
    api::{Api, Status, output},
    context::Context,
    device::Gpu,
    flat,
    queue::Stream,
    raw,
    sys::{AccessDesc, Attribute, CUmemoryPool, PoolProperties, code},
};
use crate::{
    backend::{Addr, Driver, Heap, MemoryKind, Queue},
    error::{Error, Result},
    sys::{fork, sync::Mutex},
};

const RELEASE_THRESHOLD: i32 = 4;
const RESERVED_CURRENT: i32 = 5;
const RESERVED_HIGH: i32 = 6;
const USED_CURRENT: i32 = 7;
const ATTACH_GLOBAL: u32 = 1;

/// The driver pools that we have on one device.
pub(super) struct Pools {
    context: Context,
    /// Those that have been dropped, and that the driver has yet to see empty.
    lingering: Mutex<Vec<CUmemoryPool>>,
    /// Those that have been dropped, and that other libraries free into. We cannot know when those
    /// frees have been waited for, so these are never destroyed, but used again.
    spare: Mutex<Vec<CUmemoryPool>>,
}

impl Pools {
    pub(super) fn new(context: Context) -> Self {
        Self { context, lingering: Mutex::default(), spare: Mutex::default() }
    }

    /// Destroys the dropped pools that hold nothing. Destroying one that does can crash a later one.
    pub(super) fn sweep(&self) {
        let context = &self.context;
        for &pool in self.spare.lock().iter() {
            // SAFETY: the pool is alive.
            context.release(|api| unsafe { api.cuMemPoolTrimTo(pool, 0) });
        }
        self.lingering.lock().retain(|&pool| {
            // SAFETY: the pool is alive, and nothing else has its handle.
            context.release(|api| unsafe { api.cuMemPoolTrimTo(pool, 0) });
            let lingers = counter(context, pool, RESERVED_CURRENT).is_some_and(|bytes| bytes > 0);
            if !lingers {
                // SAFETY: as above.
                context.release(|api| unsafe { api.cuMemPoolDestroy(pool) });
            }
            lingers
        });
    }

    pub(super) fn create(self: &Arc<Self>) -> Result<Pool> {
        self.sweep();
        let context = self.context;
        let is_unused = |pool: &mut _| counter(&context, *pool, USED_CURRENT) == Some(0);
        let spare = self.spare.lock().extract_if(.., is_unused).next();
        let properties = PoolProperties::on(context.device);
        // SAFETY: the call reads the properties and writes its output.
        let create = |api: &Api| output(|out| unsafe { api.cuMemPoolCreate(out, &properties) });
        let handle = spare.map_or_else(|| context.call(create), Ok)?;
        let (peers, has_disowned) = (Mutex::default(), spare.is_some().into());
        let pool = Pool { context, handle, family: self.clone(), peers, has_disowned };

        if spare.is_some() {
            pool.trim(0)?;
            context.call(|api| pool.set(api, RESERVED_HIGH, 0))?;
        }
        // By default a pool gives its memory back at every synchronize, and takes 100 µs to regrow.
        context.call(|api| pool.set(api, RELEASE_THRESHOLD, u64::MAX))?;
        Ok(pool)
    }
}

/// A driver pool that keeps what is freed until it is trimmed.
pub(super) struct Pool {
    context: Context,
    handle: CUmemoryPool,
    family: Arc<Pools>,
    /// The other devices that have access to it.
    peers: Mutex<Vec<i32>>,
    has_disowned: AtomicBool,
}

impl Pool {
    fn set(&self, api: &Api, attribute: i32, mut value: u64) -> Status {
        // SAFETY: the pool is alive, and each attribute that is set is a `u64`.
        unsafe { api.cuMemPoolSetAttribute(self.handle, attribute, (&raw mut value).cast()) }
    }
}

fn counter(context: &Context, pool: CUmemoryPool, attribute: i32) -> Option<usize> {
    let read = |api: &Api| {
        // SAFETY: the pool is alive, and its counters are `u64`s.
        output::<u64>(|out| unsafe { api.cuMemPoolGetAttribute(pool, attribute, out.cast()) })
    };
    context.call(read).ok().map(|bytes| bytes as usize)
}

/// # Safety
/// Every use of the allocation has ended, or is ordered before this point of `queue`.
pub(super) unsafe fn free(context: &Context, queue: Option<&dyn Queue>, addr: Addr) -> Result<()> {
    let Some(stream) = queue.map(Stream::of).transpose()? else {
        // SAFETY: the caller says that it is idle. For a pool's memory this does not wait.
        return context.call(|api| unsafe { api.cuMemFree_v2(raw(addr)) });
    };
    // SAFETY: the caller has ordered every use of the allocation before this point.
    stream.call(|api| unsafe { api.cuMemFreeAsync(raw(addr), stream.handle) })
}

impl Heap for Pool {
    fn is_stream_ordered(&self) -> bool {
        true
    }

    fn allocate(&self, queue: &dyn Queue, bytes: usize) -> Result<Addr> {
        let stream = Stream::of(queue)?;
        // The driver may make the stream wait for another's free.
        let _alone = stream.wait_lock.lock();
        let address = stream.call(|api| {
            // SAFETY: the pool and the stream are alive, and the call only writes its output.
            output(|out| unsafe {
                api.cuMemAllocFromPoolAsync(out, bytes, self.handle, stream.handle)
            })
        });
        address.map(flat).map_err(|error| self.context.refusal(error, bytes))
    }

    unsafe fn free(&self, queue: Option<&dyn Queue>, addr: Addr, _bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { free(&self.context, queue, addr) }
    }

    fn note_disowned(&self) {
        self.has_disowned.store(true, Relaxed);
    }

    fn trim(&self, keep: usize) -> Result<()> {
        // SAFETY: the pool is alive.
        self.context.call(|api| unsafe { api.cuMemPoolTrimTo(self.handle, keep) })
    }

    // Only on request. With driver 590, CUDA.jl saw `cuMemcpyPeerAsync` into a pool write nothing
    // after this call (NVIDIA's bug 6098762).
    fn grant(&self, peer: &dyn Driver) -> Result<()> {
        let peer = Gpu::of(peer, "peer access")?.context.device;
        let access = AccessDesc::read_write(peer);
        // SAFETY: the pool is alive.
        self.context.call(|api| unsafe { api.cuMemPoolSetAccess(self.handle, &access, 1) })?;
        self.peers.lock().extend((peer != self.context.device).then_some(peer));
        Ok(())
    }

    fn footprint(&self) -> Option<(usize, usize)> {
        let read = |attribute| counter(&self.context, self.handle, attribute);
        read(RESERVED_CURRENT).zip(read(RESERVED_HIGH))
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        if fork::in_child() {
            return;
        }
        // A new pool that gets the same handle would inherit the access (NVIDIA's bug 5698116).
        for access in self.peers.get_mut().drain(..).map(AccessDesc::none) {
            // SAFETY: the pool is alive, and its arrays are gone.
            self.context.release(|api| unsafe { api.cuMemPoolSetAccess(self.handle, &access, 1) });
        }
        if self.has_disowned.load(Relaxed) {
            // What is freed from now on goes back to the device at the next synchronize.
            self.context.release(|api| self.set(api, RELEASE_THRESHOLD, 0));
            self.family.spare.lock().push(self.handle);
        } else {
            self.family.lingering.lock().push(self.handle);
        }
        self.family.sweep();
    }
}

/// Managed memory, or device memory where there are no pools. Freeing waits for the whole device.
pub(super) struct Blocking {
    context: Context,
    kind: MemoryKind,
}

impl Blocking {
    pub(super) fn new(context: Context, kind: MemoryKind) -> Result<Self> {
        // Without that, touching managed memory while any kernel runs kills the process.
        if kind == MemoryKind::Managed && !context.supports(Attribute::ConcurrentManagedAccess) {
            let what = "managed memory that the host can use while kernels run: use pinned memory";
            return Err(Error::unsupported(context.id, what));
        }
        Ok(Self { context, kind })
    }
}

impl Heap for Blocking {
    fn is_stream_ordered(&self) -> bool {
        false
    }

    fn allocate(&self, _queue: &dyn Queue, bytes: usize) -> Result<Addr> {
        let address = self.context.call(|api| {
            // SAFETY: the calls only write their output.
            output(|out| unsafe {
                match self.kind {
                    MemoryKind::Device => api.cuMemAlloc_v2(out, bytes),
                    MemoryKind::Managed => api.cuMemAllocManaged(out, bytes, ATTACH_GLOBAL),
                }
            })
        });
        address.map(flat).map_err(|error| self.context.refusal(error, bytes))
    }

    unsafe fn free(&self, _queue: Option<&dyn Queue>, addr: Addr, _bytes: usize) -> Result<()> {
        // SAFETY: the caller says that this is one idle allocation.
        self.context.call(|api| unsafe { api.cuMemFree_v2(raw(addr)) })
    }

    // The driver has this only for a whole context. Managed memory goes wherever it is used.
    fn grant(&self, peer: &dyn Driver) -> Result<()> {
        let (peer, owner) = (Gpu::of(peer, "peer access")?.context, self.context.handle);
        if self.kind == MemoryKind::Managed || peer.handle == owner {
            return Ok(());
        }
        // SAFETY: neither context is ever released.
        match peer.call(|api| unsafe { api.cuCtxEnablePeerAccess(owner, 0) }) {
            Err(Error::Driver { code: code::PEER_ACCESS_ALREADY_ENABLED, .. }) => Ok(()),
            result => result,
        }
    }
}
