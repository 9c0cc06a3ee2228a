//! An open GPU: the source of its streams, events and heaps.

use std::{any::Any, sync::Arc};

use super::{
    api::{Api, output},
    batch::BatchCopier,
    context::Context,
    convert::Converters,
    event::Event,
    fill::Filler,
    graph::Captures,
    heap::{Blocking, Pools},
    info,
    module::{Module, own_images},
    paging::Pages,
    pinning::KernelReach,
    queue::Stream,
    sys::Attribute,
    wait_lock::WaitLocks,
};
use crate::{
    backend::{
        self, DeviceInfo, Driver, ForeignStreams, Graphs, Heap, MemoryInfo, MemoryKind, Modules,
        Paging, Pinning, Priority, Queue, RawEvent,
    },
    error::{Bytes, Error, Result},
    identity::DeviceId,
    sys::{log, machine},
};

pub(super) struct Gpu {
    pub context: Context,
    pub shared: Arc<Shared>,
    /// `None` on a device without memory pools, such as a shared virtual GPU.
    pub pools: Option<Arc<Pools>>,
    pages: Option<Pages>,
    capacity: usize,
}

/// What all the streams of one device use.
pub(super) struct Shared {
    pub filler: Filler,
    pub converters: Converters,
    pub batch_copier: BatchCopier,
    pub captures: Captures,
    pub wait_locks: WaitLocks,
    pub reach: KernelReach,
    /// Whether the device uses the host's page tables, and so may read pageable memory when a stream
    /// gets to it.
    pub reads_in_place: bool,
}

impl Gpu {
    pub(super) fn open(context: Context) -> Result<Self> {
        let module = Module::load(context, "bytes", &own_images!("bytes"))?;
        let shared = Shared {
            filler: Filler::of(&module)?,
            converters: Converters::default(),
            batch_copier: BatchCopier::of(&module)?,
            captures: Captures::default(),
            wait_locks: WaitLocks::default(),
            reach: KernelReach::of(context),
            reads_in_place: context.supports(Attribute::PageableMemoryAccessUsesHostPageTables),
        };
        let has_pools =
            backend::wants_pools()? && context.supports(Attribute::MemoryPoolsSupported);
        Ok(Self {
            context,
            shared: Arc::new(shared),
            pools: has_pools.then(|| Arc::new(Pools::new(context))),
            pages: Pages::of(context),
            capacity: free_and_total(&context)?.1,
        })
    }

    /// A pool reserves addresses for twice the device's memory, and must leave some for others.
    fn has_addresses_for_a_pool(&self) -> bool {
        let Some(free) = machine::free_addresses() else { return true };
        let needed = self.capacity.saturating_mul(3);
        if free < needed {
            let (id, free, needed) = (self.context.id, Bytes(free), Bytes(needed));
            log::warn!(
                "{id} goes without a driver pool, so giving memory back will wait: the process has \
                 {free} of addresses left, and one needs {needed}. See `ulimit -v`"
            );
        }
        free >= needed
    }

    /// `driver` as a GPU, or the error that it does not support `what`.
    pub(super) fn of<'a>(driver: &'a dyn Driver, what: &str) -> Result<&'a Self> {
        (driver as &dyn Any).downcast_ref().ok_or_else(|| Error::unsupported(driver.id(), what))
    }
}

fn free_and_total(context: &Context) -> Result<(usize, usize)> {
    let (mut free, mut total) = (0, 0);
    // SAFETY: the call only writes its outputs.
    context.call(|api| unsafe { api.cuMemGetInfo_v2(&raw mut free, &raw mut total) })?;
    Ok((free, total))
}

impl Driver for Gpu {
    fn id(&self) -> DeviceId {
        self.context.id
    }

    fn info(&self) -> Result<DeviceInfo> {
        info::describe(&self.context)
    }

    fn memory_info(&self) -> Result<MemoryInfo> {
        let (free, total) = free_and_total(&self.context)?;
        Ok(MemoryInfo { free: Some(free), total: Some(total) })
    }

    fn capacity(&self) -> Option<usize> {
        Some(self.capacity)
    }

    fn new_queue(&self, priority: Priority) -> Result<Box<dyn Queue>> {
        Ok(Box::new(Stream::new(self, priority)?))
    }

    fn new_event(&self, timed: bool) -> Result<Box<dyn RawEvent>> {
        Ok(Box::new(Event::new(self.context, timed)?))
    }

    fn new_heap(&self, kind: MemoryKind) -> Result<Box<dyn Heap>> {
        Ok(match (kind, &self.pools) {
            (MemoryKind::Device, Some(pools)) if self.has_addresses_for_a_pool() => {
                Box::new(pools.create()?)
            }
            _ => Box::new(Blocking::new(self.context, kind)?),
        })
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: the call has no arguments.
        self.shared.captures.exclude(&self.context, |api| unsafe { api.cuCtxSynchronize() })?;
        self.pools.iter().for_each(|pools| pools.sweep());
        Ok(())
    }

    fn with_current(&self, body: &mut dyn FnMut()) -> Result<()> {
        self.context.lend(body)
    }

    // Where two GPUs have no link, the driver takes their copies through the host.
    fn is_peer(&self, other: &dyn Driver) -> bool {
        (other as &dyn Any).is::<Self>()
    }

    fn can_grant(&self, peer: &dyn Driver) -> Result<bool> {
        let Some(peer) = (peer as &dyn Any).downcast_ref::<Self>() else { return Ok(false) };
        let (reader, owner) = (peer.context.device, self.context.device);
        // SAFETY: the call only writes its output.
        let linked =
            |api: &Api| output(|can| unsafe { api.cuDeviceCanAccessPeer(can, reader, owner) });
        Ok(reader == owner || self.context.call(linked)? != 0)
    }

    fn is_managed(&self, addr: super::Addr) -> Result<bool> {
        let region = self.context.enqueue(|api| super::pinning::locate(api, addr))?;
        Ok(region.is_some_and(|region| region.is_managed))
    }

    fn check_kernel_reach(&self, addr: super::Addr) -> Result<()> {
        self.shared.reach.check(addr)
    }

    fn paging(&self) -> Option<&dyn Paging> {
        self.pages.as_ref().map(|pages| pages as _)
    }

    fn pinning(&self) -> Option<&dyn Pinning> {
        Some(&self.context)
    }

    fn modules(&self) -> Option<&dyn Modules> {
        Some(self)
    }

    fn graphs(&self) -> Option<&dyn Graphs> {
        Some(self)
    }

    #[cfg(target_os = "linux")]
    fn sharing(&self) -> Option<&dyn backend::Sharing> {
        let exports = self.context.supports(Attribute::FileDescriptorsSupported);
        self.pages.as_ref().filter(|_| exports).map(|pages| pages as _)
    }

    fn foreign_streams(&self) -> Option<&dyn ForeignStreams> {
        Some(self)
    }
}
