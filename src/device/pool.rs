//! The public handle to a pool, and its builder.

use std::{
    collections::BTreeMap,
    fmt,
    path::PathBuf,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use super::{
    Device,
    handle::{self, Handle},
    stream,
};
use crate::{
    backend::MemoryKind,
    debug::{AllocationTracker, Checker, LiveArrays, Settings},
    error::{Error, Result},
    identity::DeviceId,
    order::Timeline,
    pool::{self, Loan, Options, PoolStats, Registry, Strategy},
    sys::{
        fork,
        sync::{AtomicUsize, Mutex},
    },
};

/// A device's memory, cached for reuse. Any number of streams can share one.
///
/// ```
/// use streambox::{AsyncAllocator, Device, Pool};
///
/// let device = Device::best()?;
/// let pool = Pool::builder(&device).limit(1 << 30).build()?;
/// let floats = AsyncAllocator::<f32>::with_pool(&device.new_stream()?, &pool)?;
///
/// let array = floats.zeroed(1000)?;
/// assert_eq!(pool.stats().live_bytes, 4000);
/// drop(array);
/// pool.trim()?;
/// assert_eq!(pool.stats().reserved_bytes, 0);
/// # Ok::<(), streambox::Error>(())
/// ```
#[derive(Clone)]
#[doc(alias("cudaMemPool_t", "CUmemoryPool", "memory_resource"))]
pub struct Pool {
    pub(super) core: Handle<Core>,
    pub(super) device: Device,
}

pub(super) struct Core {
    /// Never reused.
    pub id: u64,
    pub memory: Arc<pool::Pool>,
    tracker: Option<Arc<AllocationTracker>>,
    checker: Option<Arc<Checker>>,
    handles: AtomicUsize,
    /// The streams that have a slot for it, by id.
    streams: Mutex<BTreeMap<u64, Weak<stream::Core>>>,
}

impl Core {
    pub(super) fn new(
        registry: &Arc<Registry>,
        options: Options,
        settings: &Settings,
    ) -> Result<Handle<Self>> {
        fork::check()?;
        let is_checked = settings.is_checked()?;
        let memory = pool::Pool::new(registry, options)?;
        let checker = is_checked.then(|| Checker::new(&memory)).transpose()?;
        let tracker = settings.start(&memory, is_checked)?;
        Ok(Self::from_parts(memory, tracker, checker))
    }

    /// A sub-pool's. It is checked if its parent is, and shares the parent's list and trace.
    pub(super) fn within(parent: &Self, loan: Loan) -> Result<Handle<Self>> {
        let memory = pool::Pool::within(loan);
        let checker = parent.checker.as_ref().map(|_| Checker::new(&memory)).transpose()?;
        if checker.is_some() {
            memory.registry().add(Arc::downgrade(&memory) as _);
        }
        Ok(Self::from_parts(memory, parent.tracker.clone(), checker))
    }

    fn from_parts(
        memory: Arc<pool::Pool>,
        tracker: Option<Arc<AllocationTracker>>,
        checker: Option<Arc<Checker>>,
    ) -> Handle<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let (id, handles) = (NEXT_ID.fetch_add(1, Relaxed), AtomicUsize::new(0));
        Handle::new(Arc::new(Self {
            id,
            memory,
            tracker,
            checker,
            handles,
            streams: Mutex::default(),
        }))
    }

    pub(super) fn note_stream(&self, stream: &Arc<stream::Core>) {
        self.streams.lock().insert(stream.timeline.id(), Arc::downgrade(stream));
    }

    pub(super) fn forget_stream(&self, timeline: &Arc<Timeline>, shard: usize) {
        self.streams.lock().remove(&timeline.id());
        self.memory.retire(timeline, shard);
    }

    fn streams(&self) -> Vec<Arc<stream::Core>> {
        self.streams.lock().values().filter_map(Weak::upgrade).collect()
    }
}

impl handle::Core for Core {
    fn handles(&self) -> &AtomicUsize {
        &self.handles
    }

    fn last_handle_dropped(&self) {
        let slots = self.streams().into_iter().flat_map(|stream| stream.slots.all());
        slots.filter(|slot| slot.pool_id == self.id).for_each(|slot| drop(slot.vacate()));
    }
}

impl Drop for Core {
    fn drop(&mut self) {
        if fork::in_child() {
            return std::mem::forget((Arc::clone(&self.memory), self.checker.take()));
        }
        self.streams().iter().for_each(|stream| stream.slots.forget(self.id));
        if let Some(checker) = self.checker.take() {
            checker.close();
            // A sub-pool's loan is now for the next waiter to take from the deferred clean-up.
            self.memory.parent().inspect(|parent| parent.notify_waiters());
        }
    }
}

/// ### Making one, its figures and its limit
impl Pool {
    /// Starts on a pool of `device` that is [`Cached`](Strategy::Cached) and has no limit.
    #[doc(alias = "cudaMemPoolCreate")]
    pub fn builder(device: &Device) -> PoolBuilder {
        PoolBuilder {
            options: Options::default(),
            settings: Settings::default(),
            device: device.clone(),
        }
    }

    /// The device whose memory it holds.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Its figures now. Does not wait.
    #[doc(alias("cudaMemPoolGetAttribute", "memory_stats"))]
    pub fn stats(&self) -> PoolStats {
        self.memory().stats()
    }

    /// Waits for the streams that use the pool, and gives the system all that no array needs, what
    /// was [reserved](PoolBuilder::reserve) included.
    #[doc(alias = "cudaMemPoolTrimTo", alias = "empty_cache")]
    pub fn trim(&self) -> Result<()> {
        let trimmed = self.memory().trim();
        self.tracker().inspect(|tracker| tracker.record_reserved());
        trimmed
    }

    /// The [most that it may reserve](PoolBuilder::limit) now, if there is such a limit.
    ///
    /// ```
    /// # use streambox::{Device, Pool};
    /// let pool = Pool::builder(&Device::best()?).limit(1 << 30).build()?;
    /// assert_eq!(pool.limit(), Some(1 << 30));
    /// pool.set_limit(usize::MAX)?;
    /// assert_eq!(pool.limit(), None);
    /// # Ok::<(), streambox::Error>(())
    /// ```
    pub fn limit(&self) -> Option<usize> {
        self.memory().options().limit
    }

    /// Changes the [limit](PoolBuilder::limit); `usize::MAX` is none.
    ///
    /// If the pool holds more than that, it gives back free memory, and waits as [`trim`](Self::trim)
    /// does if what is idle is not enough. Live arrays stay, and if they alone are over the limit the
    /// pool does not grow until they are under it.
    ///
    /// ```
    /// use streambox::{AsyncAllocator, Device, Pool};
    ///
    /// let device = Device::best()?;
    /// let pool = Pool::builder(&device).build()?;
    /// let bytes = AsyncAllocator::<u8>::with_pool(&device.new_stream()?, &pool)?;
    /// drop(bytes.uninit(32 << 20)?);
    /// pool.set_limit(8 << 20)?;
    /// assert!(pool.stats().reserved_bytes <= 8 << 20 && bytes.uninit(32 << 20).is_err());
    /// # Ok::<(), streambox::Error>(())
    /// ```
    pub fn set_limit(&self, bytes: usize) -> Result<()> {
        let set = self.memory().set_limit(bytes);
        self.tracker().inspect(|tracker| tracker.record_reserved());
        set
    }

    /// Its live arrays, added up by the line that allocated them, largest first. Does not wait.
    ///
    /// Fails unless the pool is [tracked](PoolBuilder::tracked).
    pub fn live_arrays(&self) -> Result<Vec<LiveArrays>> {
        fork::check()?;
        self.tracker().map(|tracker| tracker.live_arrays()).ok_or_else(|| {
            Error::invalid(
                "this pool keeps no list of its arrays: build it with `tracked(true)`, or set \
                 STREAMBOX_TRACK=1",
            )
        })
    }

    pub(crate) fn downgrade(&self) -> WeakPool {
        WeakPool { core: Arc::downgrade(&self.core), device: self.device.id() }
    }

    pub(crate) fn tracker(&self) -> Option<&Arc<AllocationTracker>> {
        self.core.tracker.as_ref()
    }

    pub(crate) fn checker(&self) -> Option<&Arc<Checker>> {
        self.core.checker.as_ref()
    }

    #[inline]
    pub(crate) fn memory(&self) -> &Arc<pool::Pool> {
        &self.core.memory
    }
}

/// Two handles are equal if they are to the same pool.
///
/// ```
/// # use streambox::{Device, Pool};
/// # let device = Device::best()?;
/// assert_eq!(device.pool(), device.pool());
/// assert_ne!(device.pool(), Pool::builder(&device).build()?);
/// # Ok::<(), streambox::Error>(())
/// ```
impl PartialEq for Pool {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.core, &other.core)
    }
}

impl Eq for Pool {}

impl std::hash::Hash for Pool {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.core).hash(state);
    }
}

/// Names a pool, and keeps neither it nor its device alive.
#[derive(Clone)]
pub(crate) struct WeakPool {
    core: Weak<Core>,
    device: DeviceId,
}

impl WeakPool {
    pub(crate) fn is_of(&self, device: &Device) -> bool {
        self.device == device.id()
    }

    /// The pool, if it is alive and of `device`.
    pub(crate) fn upgrade(&self, device: &Device) -> Option<Pool> {
        let core = self
            .core
            .upgrade()
            .filter(|it| Arc::ptr_eq(it.memory.registry(), device.registry()))?;
        Some(Pool { core: Handle::new(core), device: device.clone() })
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Options { strategy, kind, limit, .. } = self.memory().options();
        let mut pool = f.debug_struct("Pool");
        pool.field("device", &self.device).field("strategy", &strategy).field("kind", &kind);
        pool.field("limit", &limit)
            .field("checked", &self.checker().is_some())
            .finish_non_exhaustive()
    }
}

/// The choices for a new [`Pool`].
///
/// ```
/// use streambox::{Device, Pool, Strategy};
///
/// let builder = Pool::builder(&Device::best()?).strategy(Strategy::Cached);
/// let pool = builder.limit(1 << 30).reserve(16 << 20).build()?;
/// assert_eq!(pool.stats().reserved_bytes, 16 << 20);
/// # Ok::<(), streambox::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct PoolBuilder {
    options: Options,
    settings: Settings,
    device: Device,
}

impl PoolBuilder {
    /// How it gets memory from the driver.
    pub fn strategy(mut self, strategy: Strategy) -> Self {
        self.options.strategy = strategy;
        self
    }

    /// The kind of memory that it hands out.
    pub fn kind(mut self, kind: MemoryKind) -> Self {
        self.options.kind = kind;
        self
    }

    /// The most that it may reserve, in bytes. Each array takes a multiple of 256. Only under
    /// [`Mapped`](Strategy::Mapped) does the driver hold no more for it.
    pub fn limit(mut self, bytes: usize) -> Self {
        self.options.limit = Some(bytes);
        self
    }

    /// Memory to take at once, from which every stream is served before the driver is asked.
    pub fn reserve(mut self, bytes: usize) -> Self {
        self.options.reserve = bytes;
        self
    }

    /// How much it keeps when idle: a `synchronize` gives back that stream's free memory while the
    /// pool holds more than this, and more than it [reserved](Self::reserve). By default it keeps all.
    ///
    /// If another thread is giving some back just then, the memory may stay until the next `synchronize`.
    #[doc(alias("cudaMemPoolAttrReleaseThreshold", "release_threshold"))]
    pub fn keep_idle(mut self, bytes: usize) -> Self {
        self.options.keep_idle = Some(bytes);
        self
    }

    /// Whether it can be [suspended](Pool::suspend). Such a pool is [`Mapped`](Strategy::Mapped),
    /// whatever strategy is asked for.
    ///
    /// Each allocation and use of its arrays takes two atomic operations on a count that all streams
    /// share. It holds no [objects](crate::DeviceObject), whose destructors could not run while it
    /// sleeps, and the host cannot borrow its arrays [in place](crate::DeviceBox::as_slice).
    pub fn suspendable(mut self, suspendable: bool) -> Self {
        self.options.suspendable = suspendable;
        self
    }

    /// Whether it looks for kernels that write out of bounds or after a free. By default, whether
    /// `STREAMBOX_CHECK=1` is set.
    ///
    /// Each array gets 512 bytes of guards, fresh memory is filled with `0xff`, and dropped memory
    /// is poisoned and held back for a while. Every `synchronize` on the device reads them back, and
    /// returns [`Error::Corruption`] if they have changed. A drop still does not wait, but an
    /// allocation does once 64 MiB or 1,024 arrays are held back.
    pub fn checked(mut self, checked: bool) -> Self {
        self.settings.checked = Some(checked);
        self
    }

    /// Whether it keeps a list of its [live arrays](Pool::live_arrays), and names the largest in an
    /// out-of-memory error. By default, whether `STREAMBOX_TRACK=1` is set. A pool that is checked
    /// or recorded always does.
    pub fn tracked(mut self, tracked: bool) -> Self {
        self.settings.tracked = Some(tracked);
        self
    }

    /// Writes each allocation and drop, as it happens, to a trace file that replaces any at `path`.
    /// By default a pool records only if `STREAMBOX_TRACE` names a directory for such files.
    ///
    /// If a write fails, recording stops, and the device's next `synchronize` returns [`Error::Io`].
    pub fn record(mut self, path: impl Into<PathBuf>) -> Self {
        self.settings.trace = Some(path.into());
        self
    }

    /// Makes the pool, or says why this device cannot. Waits only for memory to
    /// [reserve](Self::reserve), which it takes on a stream of its own.
    pub fn build(self) -> Result<Pool> {
        let core = Core::new(self.device.registry(), self.options, &self.settings)?;
        Ok(Pool { core, device: self.device })
    }
}
