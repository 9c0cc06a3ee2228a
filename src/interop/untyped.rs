//! A pool behind `malloc` and `free`, for frameworks that keep their own order.

use std::{collections::HashMap, ffi::c_void, fmt};

use super::untyped_block::{UntypedBlock, refuse_capture};
use crate::{
    array::AsyncAllocator,
    device::{Pool, Stream},
    error::{Error, Result},
    sys::{fork::ProcessLocal, sync::Mutex},
};

/// Hands out a pool's memory as bare addresses, under the rules of `cudaMallocAsync`: it is good for
/// work on the stream that it was allocated on, and is freed in that stream's order.
///
/// It keeps every stream that it has allocated on. Dropping it frees what is still allocated.
///
/// ```
/// use streambox::{Device, UntypedAllocator};
///
/// let device = Device::host()?;
/// let allocator = UntypedAllocator::new(&device.pool());
/// let address = allocator.allocate(&device.new_stream()?, 1000)?;
/// allocator.free(address)?;
/// # Ok::<(), streambox::Error>(())
/// ```
pub struct UntypedAllocator {
    pool: Pool,
    /// By the id of their timeline.
    allocators: ProcessLocal<Mutex<HashMap<u64, AsyncAllocator<u8>>>>,
    /// By address.
    live: ProcessLocal<Mutex<HashMap<usize, UntypedBlock>>>,
}

impl UntypedAllocator {
    /// Allocates from `pool`. Calls no driver.
    pub fn new(pool: &Pool) -> Self {
        Self { pool: pool.clone(), allocators: Default::default(), live: Default::default() }
    }

    /// The pool that it allocates from.
    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// Memory for the work that `stream` is given from now on, aligned to 256 bytes. Null for no
    /// bytes. Does not wait, unless it is recovering from a lack of memory.
    ///
    /// Fails while the stream is being captured: the graph would use the memory after its free.
    #[track_caller]
    pub fn allocate(&self, stream: &Stream, bytes: usize) -> Result<*mut c_void> {
        let (allocators, id) = (self.allocators.get()?, stream.timeline().id());
        let known = allocators.lock().get(&id).cloned();
        let block = match known {
            Some(allocator) => UntypedBlock::new(&allocator, bytes)?,
            None => {
                let allocator = AsyncAllocator::with_pool(stream, &self.pool)?;
                let block = UntypedBlock::new(&allocator, bytes)?;
                allocators.lock().entry(id).or_insert_with(|| allocator.clone());
                block
            }
        };
        let address = block.address();
        if !address.is_null() {
            self.live.get()?.lock().insert(address.addr(), block);
        }
        Ok(address)
    }

    /// Whether `address` is the start of one of its live allocations.
    pub fn owns(&self, address: *mut c_void) -> bool {
        self.live.get().is_ok_and(|live| live.lock().contains_key(&address.addr()))
    }

    /// Says that `stream` uses an allocation too, so that it is not reused before all the work that
    /// `stream` has at the [`free`](Self::free). Orders nothing else, and does not wait.
    ///
    /// The stream is of this device or, on CUDA, of any other.
    pub fn record_stream(&self, address: *mut c_void, stream: &Stream) -> Result<()> {
        let live = self.live.get()?;
        if !self.pool.device().driver().is_peer(stream.timeline().driver()) {
            stream.timeline().check(self.pool.device().id())?;
        }
        refuse_capture(stream)?;
        match live.lock().get_mut(&address.addr()) {
            Some(block) => block.record_stream(stream),
            None => return null_or_unknown(address),
        }
        Ok(())
    }

    /// Frees an allocation after the work so far of its streams. Does not wait.
    ///
    /// Null is ignored. Any other address that is not a live allocation's is an error.
    pub fn free(&self, address: *mut c_void) -> Result<()> {
        let allocation = self.live.get()?.lock().remove(&address.addr());
        allocation.map_or_else(|| null_or_unknown(address), |_| Ok(()))
    }
}

fn null_or_unknown(address: *mut c_void) -> Result<()> {
    if address.is_null() {
        return Ok(());
    }
    Err(Error::invalid(format!("{address:p} is not the start of one of the live allocations")))
}

impl fmt::Debug for UntypedAllocator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "UntypedAllocator({:?})", self.pool)
    }
}
