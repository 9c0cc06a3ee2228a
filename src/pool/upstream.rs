//! A pool's dealings with the driver. Every byte that it reserves passes its budget here.

use std::sync::{Arc, atomic::AtomicUsize};

use super::{Options, Strategy, budget::Budget, mappings::Mappings, peers::Peers};
use crate::{
    backend::{Addr, AddressRange, Driver, Heap, MemoryKind, Paging, PhysicalPages},
    error::{Error, Result},
    order::Timeline,
    sys::{log, quota::Quota, sync::Mutex},
};

/// What is assumed of a device that does not say how much memory it has.
const UNKNOWN_CAPACITY: usize = 64 << 30;

pub(super) struct Upstream {
    pub driver: Arc<dyn Driver>,
    pub budget: Budget,
    pub peers: Peers,
    /// How many vectors have pages of their own, those whose clean-up is deferred included.
    pub growing_ranges: AtomicUsize,
    /// For a pool that can be suspended.
    pub mappings: Option<Arc<Mappings>>,
    kind: MemoryKind,
    /// Only `Mapped` promises pages that can be exported, so other pools' vectors do not pay for it.
    exportable: bool,
    /// The part of the budget that is in pages.
    paged: Quota,
}

impl Upstream {
    pub(super) fn new(driver: &Arc<dyn Driver>, options: Options) -> Arc<Self> {
        Arc::new(Self {
            driver: Arc::clone(driver),
            budget: Budget::new(options.limit),
            peers: Peers::default(),
            growing_ranges: AtomicUsize::new(0),
            mappings: options.suspendable.then(Arc::default),
            kind: options.kind,
            exportable: options.strategy == Strategy::Mapped,
            paged: Quota::new(usize::MAX),
        })
    }

    /// A refusal of the pool's own. Unlike one of the device's, it names the limit.
    pub(super) fn exhausted(&self, bytes: usize) -> Error {
        let mut error = Error::exhausted(self.driver.id(), bytes);
        if let Error::OutOfMemory { limit, .. } = &mut error {
            *limit = self.budget.limit();
        }
        error
    }

    /// The most that the pool could hold: its limit, or the device's memory.
    pub(super) fn ceiling(&self) -> usize {
        let capacity = self.driver.capacity().unwrap_or(UNKNOWN_CAPACITY);
        self.budget.limit().map_or(capacity, |limit| limit.min(capacity))
    }

    pub(super) fn new_heap(&self) -> Result<Box<dyn Heap>> {
        self.driver.new_heap(self.kind)
    }

    /// Memory of `heap` that is free in the order of `timeline`.
    #[inline]
    pub(super) fn allocate(
        &self,
        heap: &dyn Heap,
        timeline: &Timeline,
        bytes: usize,
    ) -> Result<Addr> {
        timeline.queue().check_ready()?;
        let addr = match self.budget.charge(bytes, || heap.allocate(timeline.queue(), bytes)) {
            Some(Err(error @ Error::OutOfMemory { .. })) => {
                // The heap may have taken all that the device had left.
                return heap.trim(0).and(Err(error));
            }
            result => result.ok_or_else(|| self.exhausted(bytes))??,
        };
        timeline.count();
        // The heap has a cache of its own, which the limit cannot count but can keep short.
        if let Some(Err(error)) = self.budget.limit().map(|limit| heap.trim(limit)) {
            log::debug!("could not trim the driver's pool: {error}");
        }
        Ok(addr)
    }

    /// # Safety
    /// As for [`Heap::free`], on the queue of `timeline`.
    #[inline]
    pub(super) unsafe fn free(
        &self,
        heap: &dyn Heap,
        timeline: Option<&Timeline>,
        addr: Addr,
        bytes: usize,
    ) -> Result<()> {
        let queue = timeline.map(Timeline::queue);
        queue.map_or(Ok(()), |queue| queue.check_ready())?;
        // SAFETY: the caller's promise.
        unsafe { heap.free(queue, addr, bytes) }?;
        // Counted, so that the heap can be made to outlive it.
        timeline.map(Timeline::count);
        self.budget.refund(bytes);
        Ok(())
    }

    pub(super) fn paging(&self) -> Result<&dyn Paging> {
        let paging = self.driver.paging().filter(|_| self.kind == MemoryKind::Device);
        paging.ok_or_else(|| {
            let what =
                "mapping pages of this kind of memory: use Strategy::Cached and DeviceVec::new";
            Error::unsupported(self.driver.id(), what)
        })
    }

    pub(super) fn create_pages(self: &Arc<Self>, bytes: usize) -> Result<Arc<Pages>> {
        Ok(Arc::new(Pages { bytes, memory: Mutex::new(Some(self.create_memory(bytes)?)) }))
    }

    fn create_memory(self: &Arc<Self>, bytes: usize) -> Result<Memory> {
        let paging = self.paging()?;
        let raw = self.budget.charge(bytes, || match self.exportable {
            true => paging.create_exportable(bytes),
            false => paging.create(bytes),
        });
        let raw = raw.ok_or_else(|| self.exhausted(bytes))??;
        self.paged.add(bytes);
        Ok(Memory { raw, _charge: Charge { bytes, upstream: Arc::clone(self) } })
    }

    /// The bytes that are in pages, and the most that there have been.
    pub(super) fn paged(&self) -> (usize, usize) {
        (self.paged.used(), self.paged.peak())
    }
}

/// Physical memory, which counts against the budget until it is dropped. Each mapping shares it.
pub(super) struct Pages {
    bytes: usize,
    /// `None` while the pool is suspended.
    memory: Mutex<Option<Memory>>,
}

struct Memory {
    raw: Box<dyn PhysicalPages>,
    /// After `raw`, so that the memory is back before the budget says so.
    _charge: Charge,
}

impl Pages {
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// # Safety
    /// As for [`AddressRange::map`].
    pub(super) unsafe fn map(&self, range: &dyn AddressRange, offset: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { range.map(offset, &*self.memory.lock().as_ref().ok_or(Error::Suspended)?.raw) }
    }

    /// Gives the driver its memory, which is mapped nowhere.
    pub(super) fn release(&self) {
        *self.memory.lock() = None;
    }

    /// How many bytes [`back`](Self::back) would take.
    pub(super) fn missing(&self) -> usize {
        if self.memory.lock().is_some() { 0 } else { self.bytes }
    }

    /// Gets new memory, if its own has been released.
    pub(super) fn back(&self, upstream: &Arc<Upstream>) -> Result<()> {
        let mut memory = self.memory.lock();
        if memory.is_none() {
            *memory = Some(upstream.create_memory(self.bytes)?);
        }
        Ok(())
    }
}

struct Charge {
    bytes: usize,
    upstream: Arc<Upstream>,
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.upstream.paged.refund(self.bytes);
        self.upstream.budget.refund(self.bytes);
    }
}
