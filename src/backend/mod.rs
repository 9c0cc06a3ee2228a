//! What a device must do, in bytes. Back ends are thin: checks and policy live above them.
//!
//! # Adding a back end
//!
//! 1. Make a folder beside `cuda/`, `opencl/` and `host/`, and implement the four traits of this
//!    file. A [`Driver`] makes the other three: a [`Queue`] runs work in order, a [`RawEvent`] is a
//!    point in that work, and a [`Heap`] allocates. A method that has a default can wait until
//!    later. `opencl/` is the shortest real example, and `mock.rs` the least that will do.
//! 2. Add a variant to [`Backend`](crate::Backend), and a constructor to `device/open.rs`. No other
//!    file above this folder names a back end. Tell `failure.rs` which of the driver's codes mean
//!    that memory ran out, and which that the device is dead.
//! 3. Add it to `tests/suite/harness`, and run the suite. Arrays, pools and ordering now work.
//! 4. Add the abilities that the device has. Each is a trait that a method of [`Driver`] hands out.
//!    Where that gives `None`, what is built on it is [`Error::Unsupported`].
//!
//! | Ability | What is built on it |
//! |---|---|
//! | [`Pinning`] | pinned and registered arrays, and staged transfers |
//! | [`Paging`] | `Strategy::Mapped`, and vectors that grow in place |
//! | [`Modules`] | users' kernels, and objects |
//! | [`Graphs`] | `Stream::capture` |
//! | [`ForeignStreams`] | `Stream::from_cuda`, `Stream::cuda_handle` and DLPack |
//! | `Sharing` | `SharedBox` |
//! | `Images` | `ImagePool` |
//!
//! A device that [is the host](Driver::is_host) has objects, graphs and DLPack without those.
//!
//! # The contract
//!
//! For every trait of this folder:
//! - A call works on any thread, and leaves the thread's current CUDA context as it found it.
//! - Calls on one queue take effect in one order, and each happens before the return of the next.
//! - A call returns without waiting for the device, unless it says that it waits.
//! - A failed call has enqueued nothing that outlives the borrow of its arguments, and leaks nothing.
//! - Lack of memory is [`Error::exhausted`].
//! - Sizes are never zero.
//! - An object keeps alive what it needs, so objects drop in any order. `Drop` neither panics nor
//!   waits, and lets queued work finish.
//! - No call comes from a forked child, but drops do. There they do nothing: keep what has a `Drop`
//!   in a [`LeakInChild`](crate::sys::fork::LeakInChild).

pub(crate) mod code;
pub(crate) mod cuda;
mod failure;
mod foreign_streams;
mod graphs;
pub(crate) mod host;
#[cfg(feature = "opencl")]
pub(crate) mod images;
mod info;
#[cfg(all(test, streambox_loom))]
pub(crate) mod mock;
mod modules;
#[cfg_attr(not(feature = "opencl"), path = "opencl/absent.rs")]
pub(crate) mod opencl;
mod paging;
mod pinning;
mod reactor;
#[cfg(target_os = "linux")]
mod sharing;
mod staged_write;

use std::{any::Any, fmt, mem::MaybeUninit, time::Duration};

#[cfg(target_os = "linux")]
pub(crate) use self::sharing::{SharedMapping, Sharing};
pub(crate) use self::{
    failure::{insist, is_exhaustion, outlast},
    foreign_streams::ForeignStreams,
    graphs::{Command, Elements, Graphs, Launch, LaunchArgument, RawGraph, RawNode, Recording},
    modules::{Modules, RawKernel, RawModule},
    paging::{AddressRange, Paging, PhysicalPages},
    pinning::{Pinning, Thresholds},
};
pub use self::{
    host::{CallCounts, Simulator},
    info::{DeviceInfo, MemoryInfo, MemoryKind, Priority},
};
use crate::{
    element::Scalar,
    error::{Error, Result},
    identity::DeviceId,
    sys::env,
};

/// The alignment of every allocation.
pub(crate) const ALIGN: usize = 256;

/// Bytes that may include a struct's padding.
pub(crate) type RawBytes = [MaybeUninit<u8>];

/// Work for the host, run when a queue reaches it. It does not unwind.
pub(crate) type Job = Box<dyn FnOnce() + Send>;

/// Where some bytes are: in an OpenCL buffer, or, if `buffer` is 0, at the flat address `offset`.
/// A flat address can be host memory on any back end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Addr {
    pub buffer: usize,
    pub offset: usize,
}

impl Addr {
    pub(crate) fn flat<T>(pointer: *const T) -> Self {
        Self { buffer: 0, offset: pointer.expose_provenance() }
    }

    #[inline]
    pub(crate) fn add(self, bytes: usize) -> Self {
        Self { offset: self.offset + bytes, ..self }
    }

    /// A flat address as a pointer.
    #[inline]
    pub(crate) fn as_ptr<T>(self) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.offset)
    }
}

impl fmt::Display for Addr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.buffer {
            0 => write!(f, "{:#x}", self.offset),
            buffer => write!(f, "{buffer:#x}+{:#x}", self.offset),
        }
    }
}

/// Rows of bytes that start `pitch` apart.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rows {
    pub addr: Addr,
    pub pitch: usize,
}

/// One copy of a batch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RawCopy {
    pub dst: Addr,
    pub src: Addr,
    pub bytes: usize,
}

/// Whether devices that have memory pools are to use them.
fn wants_pools() -> Result<bool> {
    env::flag("STREAMBOX_NO_POOLS").map(|off| !off)
}

/// One device.
pub(crate) trait Driver: Any + Send + Sync {
    fn id(&self) -> DeviceId;
    fn info(&self) -> Result<DeviceInfo>;
    fn memory_info(&self) -> Result<MemoryInfo>;
    /// The total of that, with no call to the driver.
    fn capacity(&self) -> Option<usize> {
        None
    }

    fn new_queue(&self, priority: Priority) -> Result<Box<dyn Queue>>;
    /// Only `timed` events can be given to [`RawEvent::since`].
    fn new_event(&self, timed: bool) -> Result<Box<dyn RawEvent>>;
    fn new_heap(&self, kind: MemoryKind) -> Result<Box<dyn Heap>>;

    /// Waits for all work enqueued so far, on dropped queues too. `Unsupported` while a graph is
    /// being captured, if that would ruin it.
    fn synchronize(&self) -> Result<()>;

    /// Calls `body` once with the device current for other libraries, or fails without calling it.
    /// The thread's state is restored if `body` unwinds.
    fn with_current(&self, body: &mut dyn FnMut()) -> Result<()> {
        body();
        Ok(())
    }

    /// Whether this device's queues can wait for the events of `other` and copy from its memory.
    fn is_peer(&self, _other: &dyn Driver) -> bool {
        false
    }

    /// Whether the kernels of `peer` can be [granted](Heap::grant) this device's memory.
    fn can_grant(&self, _peer: &dyn Driver) -> Result<bool> {
        Ok(false)
    }

    /// Whether the device's own memory is the host's, so that [`Queue::run`] works.
    fn is_host(&self) -> bool {
        false
    }

    /// Whether its memory is `cl_mem`s, and a queue's [handle](Queue::handle) a `cl_command_queue`.
    fn has_buffers(&self) -> bool {
        false
    }

    /// Whether `addr` is in managed memory, which the host can use in place.
    fn is_managed(&self, _addr: Addr) -> Result<bool> {
        Ok(false)
    }

    /// Fails if `addr` is registered memory that kernels cannot reach by that address. Fills and
    /// conversions check this themselves.
    fn check_kernel_reach(&self, _addr: Addr) -> Result<()> {
        Ok(())
    }

    fn paging(&self) -> Option<&dyn Paging> {
        None
    }

    fn pinning(&self) -> Option<&dyn Pinning> {
        None
    }

    fn modules(&self) -> Option<&dyn Modules> {
        None
    }

    fn graphs(&self) -> Option<&dyn Graphs> {
        None
    }

    fn foreign_streams(&self) -> Option<&dyn ForeignStreams> {
        None
    }

    #[cfg(target_os = "linux")]
    fn sharing(&self) -> Option<&dyn Sharing> {
        None
    }

    #[cfg(feature = "opencl")]
    fn images(&self) -> Option<&dyn images::Images> {
        None
    }

    /// The controls of a device whose schedule comes from a seed. What runs on one must not depend
    /// on the machine, or on how threads are scheduled.
    fn simulator(&self) -> Option<Simulator> {
        None
    }
}

/// An in-order queue of work: a CUDA stream.
///
/// # Safety
/// The unsafe methods need ranges that are valid, and free of conflicting work on other queues,
/// until the queue has passed them. A destination never overlaps its source.
pub(crate) trait Queue: Any + Send + Sync {
    /// The `CUstream` or `cl_command_queue`; 0 on the host.
    fn handle(&self) -> usize;

    /// Waits for all work enqueued so far.
    fn synchronize(&self) -> Result<()>;
    /// Points `event` at the work enqueued so far. Waits already enqueued keep the older meaning.
    fn record(&self, event: &dyn RawEvent) -> Result<()>;
    /// Holds later work back until `event`, which has been recorded, completes.
    fn wait(&self, event: &dyn RawEvent) -> Result<()>;

    /// Repeats `pattern` over `bytes`, a multiple of its length. Done with `pattern` on return.
    unsafe fn fill(&self, dst: Addr, bytes: usize, pattern: &RawBytes) -> Result<()>;
    /// Converts `len` numbers, each aligned to its size, to a different type.
    unsafe fn convert(
        &self,
        dst: Addr,
        to: Scalar,
        src: Addr,
        from: Scalar,
        len: usize,
    ) -> Result<()>;
    /// Copies within the device. Either side, or both, can also be pinned host memory.
    unsafe fn copy(&self, dst: Addr, src: Addr, bytes: usize) -> Result<()>;
    /// As [`copy`](Self::copy), for a caller that is about to wait for it. So this may wait too.
    unsafe fn fetch(&self, dst: Addr, src: Addr, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.copy(dst, src, bytes) }
    }
    /// As [`copy`](Self::copy), for `height` rows of `width` bytes. No pitch is under `width`.
    unsafe fn copy_rows(&self, dst: Rows, src: Rows, width: usize, height: usize) -> Result<()>;
    /// Copies from any host memory, pinned or not, and is done with `src` on return. May wait.
    unsafe fn write(&self, dst: Addr, src: &RawBytes) -> Result<()>;
    /// Copies to any host memory and waits for that.
    unsafe fn read(&self, dst: &mut RawBytes, src: Addr) -> Result<()>;

    /// As [`copy`](Self::copy), for each of `copies`, in any order. No destination overlaps another
    /// range. Some may have been enqueued if this fails.
    unsafe fn copy_batch(&self, copies: &[RawCopy]) -> Result<()> {
        // SAFETY: the caller's promise.
        copies.iter().try_for_each(|it| unsafe { self.copy(it.dst, it.src, it.bytes) })
    }

    /// Copies to the device's own memory from that of `peer`, for which [`Driver::is_peer`] holds.
    unsafe fn copy_peer(
        &self,
        _dst: Addr,
        peer: &dyn Driver,
        _src: Addr,
        _bytes: usize,
    ) -> Result<()> {
        Err(Error::unsupported(peer.id(), "peer-to-peer copies"))
    }

    /// Moves managed memory to the device or the host. Only a hint.
    unsafe fn prefetch(&self, _addr: Addr, _bytes: usize, _to_host: bool) -> Result<()> {
        Ok(())
    }

    /// Runs `job` as work of this queue. Only where [`Driver::is_host`] holds.
    fn run(&self, _job: Job) -> Result<()> {
        Err(Error::invalid("only the host and simulated devices run closures"))
    }

    /// An event for the work enqueued so far, where that costs next to nothing: on the host.
    fn bookmark(&self) -> Option<Box<dyn RawEvent>> {
        None
    }

    /// Whether the queue has run all that comes before one of its [bookmarks](Self::bookmark).
    fn has_passed(&self, _bookmark: &dyn RawEvent) -> bool {
        false
    }

    /// `Some` if this is no back end's queue, but stands before one to record work for a graph.
    fn recording(&self) -> Option<&dyn Recording> {
        None
    }

    /// Whether it may have work that has not ended. Only a hint.
    fn is_busy(&self) -> bool {
        true
    }

    /// Fails if a graph would keep the host's address of a copy that was enqueued now.
    fn check_host_copy(&self) -> Result<()> {
        Ok(())
    }

    /// Fails if work enqueued now would not simply run, as inside another library's graph capture.
    fn check_ready(&self) -> Result<()> {
        Ok(())
    }
}

/// Where an event stands among others: those of one queue end in order of count.
#[derive(Clone, Copy, Default)]
pub(crate) struct QueuePosition {
    pub queue: u64,
    pub count: u64,
}

/// A point in a queue's work: a CUDA event.
pub(crate) trait RawEvent: Any + Send + Sync {
    /// Whether the work before it has ended. Asking again and again ends in `true`.
    fn is_complete(&self) -> Result<bool>;
    /// As [`is_complete`](Self::is_complete), for a caller that will not ask until it is.
    fn peek(&self) -> Result<bool> {
        self.is_complete()
    }
    /// Waits until it has.
    fn synchronize(&self) -> Result<()>;
    /// Calls `job`, from any thread, once it has ended or failed. Nothing spins meanwhile, and no
    /// queue is held up. The caller does not record the event again before then.
    fn notify(&self, place: QueuePosition, job: Job) -> Result<()>;
    /// Device time from `start` to this. Both are timed and complete.
    fn since(&self, start: &dyn RawEvent) -> Result<Duration>;
}

/// A private source of memory: a CUDA memory pool. It is dropped only once the host has seen
/// all its frees end: NVIDIA's driver is ruined otherwise, though its manual allows it.
pub(crate) trait Heap: Send + Sync {
    /// Whether [`free`](Self::free) is work of its queue. If not, it frees at once and may wait for
    /// the whole device.
    fn is_stream_ordered(&self) -> bool;

    /// Memory aligned to [`ALIGN`], for work that is ordered after this point of `queue`. A request
    /// that is refused may leave the heap holding more, until it is trimmed.
    fn allocate(&self, queue: &dyn Queue, bytes: usize) -> Result<Addr>;

    /// Gives back one whole allocation, as work of `queue` or else at once. If this fails, the
    /// allocation is still there.
    ///
    /// # Safety
    /// Every use of it has ended or, if the heap is stream-ordered, is ordered before this point of
    /// `queue`.
    unsafe fn free(&self, queue: Option<&dyn Queue>, addr: Addr, bytes: usize) -> Result<()>;

    /// Returns memory that the driver is caching to the system, down to `keep` bytes.
    fn trim(&self, _keep: usize) -> Result<()> {
        Ok(())
    }

    /// Says that another library will free one of its allocations, at any time and on any queue,
    /// even after the heap has been dropped.
    fn note_disowned(&self) {}

    /// Lets the kernels of `peer`, for which [`Driver::can_grant`] holds, use all its allocations,
    /// later ones too. May wait. If it fails it can be tried again.
    fn grant(&self, _peer: &dyn Driver) -> Result<()> {
        Ok(())
    }

    /// What the heap holds now and has held at most, if the driver keeps its own count.
    fn footprint(&self) -> Option<(usize, usize)> {
        None
    }

    /// The size of the largest single allocation.
    fn max_allocation(&self) -> usize {
        usize::MAX
    }
}
