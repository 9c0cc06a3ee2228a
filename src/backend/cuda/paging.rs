//! Ranges of device addresses that are backed page by page.

use std::{
    any::Any,
    collections::BTreeMap,
    iter,
    ops::Range,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use super::{
    api::{Api, output},
    context::Context,
    device::Gpu,
    flat,
    sys::{AccessDesc, Attribute, PageProperties, code},
};
use crate::{
    backend::{Addr, AddressRange, Driver, Paging, PhysicalPages},
    error::{Error, Result},
    sys::sync::Mutex,
};

const GRANULARITY_MINIMUM: i32 = 0;

/// The driver takes addresses in multiples of this. It may put other memory in what a range leaves
/// over, and then keeps the whole range after it is freed. So a long range leaves nothing over.
const ADDRESS_UNIT: usize = 32 << 20;

pub(super) struct Pages {
    pub context: Context,
    size: usize,
    /// Whether the device makes pages that can be exported, as far as is known.
    exportable: AtomicBool,
}

impl Pages {
    /// `None` on a device without virtual memory management.
    pub(super) fn of(context: Context) -> Option<Self> {
        if !context.supports(Attribute::VirtualMemoryManagementSupported) {
            return None;
        }
        let properties = PageProperties::on(context.device);
        let size = context.call(|api| {
            // SAFETY: the call reads the properties and writes its output.
            output(|size| unsafe {
                api.cuMemGetAllocationGranularity(size, &properties, GRANULARITY_MINIMUM)
            })
        });
        let exportable = context.supports(Attribute::FileDescriptorsSupported).into();
        Some(Self { context, size: size.ok()?, exportable })
    }

    pub(super) fn create_shared(&self, bytes: usize) -> Result<Physical> {
        let rdma = self.context.supports(Attribute::RdmaOnPagesSupported);
        self.create_with(&PageProperties::exportable(self.context.device, rdma), bytes)
    }

    fn create_with(&self, properties: &PageProperties, bytes: usize) -> Result<Physical> {
        let context = self.context;
        // SAFETY: the call reads the properties and writes its output.
        let create =
            |api: &Api| output(|out| unsafe { api.cuMemCreate(out, bytes, properties, 0) });
        let handle = context.call(create).map_err(|error| context.refusal(error, bytes))?;
        Ok(Physical { context, handle, bytes })
    }
}

impl Paging for Pages {
    fn page_size(&self) -> usize {
        self.size
    }

    fn create(&self, bytes: usize) -> Result<Box<dyn PhysicalPages>> {
        Ok(Box::new(self.create_with(&PageProperties::on(self.context.device), bytes)?))
    }

    fn create_exportable(&self, bytes: usize) -> Result<Box<dyn PhysicalPages>> {
        if self.exportable.load(Relaxed) {
            match self.create_shared(bytes) {
                // A pool can do without, whatever the device has said of itself.
                Err(Error::Driver {
                    code: code::INVALID_VALUE | code::NOT_PERMITTED | code::NOT_SUPPORTED,
                    ..
                }) => {}
                pages => return Ok(Box::new(pages?)),
            }
        }
        self.create(bytes).inspect(|_| self.exportable.store(false, Relaxed))
    }

    fn reserve(&self, bytes: usize) -> Result<Box<dyn AddressRange>> {
        Ok(Box::new(Addresses::reserve(self.context, bytes)?))
    }
}

pub(super) struct Physical {
    pub context: Context,
    pub handle: u64,
    pub bytes: usize,
}

impl PhysicalPages for Physical {}

impl Drop for Physical {
    fn drop(&mut self) {
        // SAFETY: nothing else has the handle.
        self.context.release(|api| unsafe { api.cuMemRelease(self.handle) });
    }
}

pub(super) struct Addresses {
    context: Context,
    base: u64,
    bytes: usize,
    access: Mutex<Access>,
}

/// Access belongs to a mapping, so each peer is given it for each of them.
#[derive(Default)]
struct Access {
    peers: Vec<i32>,
    /// The size of each mapping, by its address.
    mappings: BTreeMap<u64, usize>,
}

impl Addresses {
    pub(super) fn reserve(context: Context, bytes: usize) -> Result<Self> {
        let whole_units = bytes.checked_next_multiple_of(ADDRESS_UNIT);
        let bytes = whole_units.filter(|_| bytes > ADDRESS_UNIT).unwrap_or(bytes);
        // SAFETY: the call only writes its output.
        let reserve =
            |api: &Api| output(|out| unsafe { api.cuMemAddressReserve(out, bytes, 0, 0, 0) });
        let base = context.call(reserve).map_err(|error| context.refusal(error, bytes))?;
        Ok(Self { context, base, bytes, access: Mutex::default() })
    }
}

impl AddressRange for Addresses {
    fn base(&self) -> Addr {
        flat(self.base)
    }

    unsafe fn map(&self, offset: usize, pages: &dyn PhysicalPages) -> Result<()> {
        let pages = (pages as &dyn Any).downcast_ref();
        let &Physical { handle, bytes, .. } =
            pages.ok_or_else(|| Error::invalid("not CUDA's pages"))?;
        let (start, mut access) = (self.base + offset as u64, self.access.lock());
        let mut devices = iter::once(&self.context.device).chain(&access.peers);
        // SAFETY: the caller says that the range is ours and vacant. Nothing uses it before return.
        let mapped = self.context.call(|api| unsafe {
            api.cuMemMap(start, bytes, 0, handle, 0)?;
            devices
                .try_for_each(|&it| {
                    api.cuMemSetAccess(start, bytes, &AccessDesc::read_write(it), 1)
                })
                .inspect_err(|_| _ = api.cuMemUnmap(start, bytes))
        });
        mapped.map_err(|error| self.context.refusal(error, bytes))?;
        access.mappings.insert(start, bytes);
        Ok(())
    }

    unsafe fn unmap(&self, range: Range<usize>) -> Result<()> {
        let (start, mut access) = (self.base + range.start as u64, self.access.lock());
        // SAFETY: the caller says that this is one idle mapping.
        self.context.call(|api| unsafe { api.cuMemUnmap(start, range.len()) })?;
        access.mappings.remove(&start);
        Ok(())
    }

    fn grant(&self, peer: &dyn Driver) -> Result<()> {
        let (peer, mut access) = (Gpu::of(peer, "peer access")?.context.device, self.access.lock());
        if !access.peers.contains(&peer) {
            self.context.call(|api| {
                // SAFETY: each is a whole mapping, which the lock keeps there.
                access.mappings.iter().try_for_each(|(&start, &bytes)| unsafe {
                    api.cuMemSetAccess(start, bytes, &AccessDesc::read_write(peer), 1)
                })
            })?;
            access.peers.push(peer);
        }
        Ok(())
    }
}

impl Drop for Addresses {
    fn drop(&mut self) {
        // SAFETY: this is the whole reservation, and nothing in it is mapped.
        self.context.release(|api| unsafe { api.cuMemAddressFree(self.base, self.bytes) });
    }
}
