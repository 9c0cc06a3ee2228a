//! Pages that other processes map. The driver counts their descriptors and mappings in all of them.

use std::{
    os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
    ptr,
};

use rustix::io::{FdFlags, fcntl_setfd};

use super::{
    api::{Api, output},
    paging::{Addresses, Pages, Physical},
    raw,
    sys::{AccessDesc, FILE_DESCRIPTOR, code},
};
use crate::{
    backend::{Addr, AddressRange, Paging, SharedMapping, Sharing},
    error::{Bytes, Error, Result},
};

impl Sharing for Pages {
    fn uuid(&self) -> Result<[u8; 16]> {
        let device = self.context.device;
        // SAFETY: the call only writes its output.
        self.context.call(|api| output(|out| unsafe { api.cuDeviceGetUuid_v2(out, device) }))
    }

    fn granularity(&self) -> usize {
        self.page_size()
    }

    fn create(&self, bytes: usize) -> Result<Box<dyn SharedMapping>> {
        Mapping::of(self.create_shared(bytes)?, AccessDesc::read_write)
    }

    fn import(&self, memory: BorrowedFd<'_>, bytes: usize) -> Result<Box<dyn SharedMapping>> {
        let context = self.context;
        let descriptor = ptr::without_provenance_mut(memory.as_raw_fd() as usize);
        let import = |api: &Api| {
            // SAFETY: the descriptor is open, and the call only writes its output.
            output(|out| unsafe {
                api.cuMemImportFromShareableHandle(out, descriptor, FILE_DESCRIPTOR)
            })
        };
        // No call gives a handle's size, but the driver maps only the whole of one.
        let mapping = context.call(import).and_then(|handle| {
            Mapping::of(Physical { context, handle, bytes }, AccessDesc::read_only)
        });
        mapping.map_err(|error| match error {
            Error::Driver { code, .. } if code::NOT_THAT_MEMORY.contains(&code) => {
                let (bytes, id) = (Bytes(bytes), context.id);
                Error::invalid(format!("it is not {bytes} of the memory of {id} ({error})"))
            }
            error => error,
        })
    }
}

/// All of `pages`, over all of `addresses`.
struct Mapping {
    addresses: Addresses,
    pages: Physical,
}

impl Mapping {
    fn of(pages: Physical, access: fn(i32) -> AccessDesc) -> Result<Box<dyn SharedMapping>> {
        let Physical { context, handle, bytes } = pages;
        let addresses = Addresses::reserve(context, bytes)?;
        let start = raw(addresses.base());
        // SAFETY: the range is new, and of that size.
        let mapped = context.call(|api| unsafe { api.cuMemMap(start, bytes, 0, handle, 0) });
        mapped.map_err(|error| context.refusal(error, bytes))?;
        let mapping = Self { addresses, pages };
        mapping.allow(access)?;
        Ok(Box::new(mapping))
    }

    fn allow(&self, access: fn(i32) -> AccessDesc) -> Result<()> {
        let Physical { context, bytes, .. } = self.pages;
        let (start, access) = (raw(self.addr()), access(context.device));
        // SAFETY: it is one whole mapping.
        let allowed = context.call(|api| unsafe { api.cuMemSetAccess(start, bytes, &access, 1) });
        allowed.map_err(|error| context.refusal(error, bytes))
    }
}

impl SharedMapping for Mapping {
    fn addr(&self) -> Addr {
        self.addresses.base()
    }

    unsafe fn seal(&self) -> Result<OwnedFd> {
        let Physical { context, handle, .. } = self.pages;
        self.allow(AccessDesc::read_only)?;
        let descriptor = context.call(|api| {
            // SAFETY: the pages were made for export, and the call writes an `int`.
            output::<i32>(|out| unsafe {
                api.cuMemExportToShareableHandle(out.cast(), handle, FILE_DESCRIPTOR, 0)
            })
        })?;
        // SAFETY: the descriptor is new, and the caller's to close.
        let descriptor = unsafe { OwnedFd::from_raw_fd(descriptor) };
        fcntl_setfd(&descriptor, FdFlags::CLOEXEC)
            .map_err(|error| Error::io("shared memory", "fcntl failed", &error.into()))?;
        Ok(descriptor)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let (start, bytes) = (raw(self.addr()), self.pages.bytes);
        // SAFETY: it is one whole mapping, whose uses have ended.
        self.pages.context.release(|api| unsafe { api.cuMemUnmap(start, bytes) });
    }
}
