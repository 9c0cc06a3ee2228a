//! Optional: virtual memory. Physical pages and ranges of addresses are made apart, and a mapping
//! joins them. The same pages can be mapped at several addresses at once.

use std::{any::Any, ops::Range};

use super::{Addr, Driver};
use crate::error::Result;

pub(crate) trait Paging: Send + Sync {
    /// What every size and offset here is a multiple of.
    fn page_size(&self) -> usize;
    fn create(&self, bytes: usize) -> Result<Box<dyn PhysicalPages>>;
    fn reserve(&self, bytes: usize) -> Result<Box<dyn AddressRange>>;

    /// Pages that MPI and NCCL can export, or plain ones where there are none. Slower to make.
    fn create_exportable(&self, bytes: usize) -> Result<Box<dyn PhysicalPages>> {
        self.create(bytes)
    }
}

/// Memory that has no address of its own. It is dropped only once it is mapped nowhere.
pub(crate) trait PhysicalPages: Any + Send + Sync {}

/// Addresses that have no memory of their own. It is dropped only once nothing is mapped in it.
pub(crate) trait AddressRange: Send + Sync {
    fn base(&self) -> Addr;

    /// Maps all of `pages` from `offset` on, for any queue to use at once.
    ///
    /// # Safety
    /// They fit inside the range, where nothing is mapped.
    unsafe fn map(&self, offset: usize, pages: &dyn PhysicalPages) -> Result<()>;

    /// Undoes one [`map`](Self::map). If this fails, it is still mapped.
    ///
    /// # Safety
    /// The offsets are exactly those that it mapped, and every use of them has ended.
    unsafe fn unmap(&self, offsets: Range<usize>) -> Result<()>;

    /// As [`Heap::grant`](super::Heap::grant), for what is mapped here now or later.
    fn grant(&self, _peer: &dyn Driver) -> Result<()> {
        Ok(())
    }
}
