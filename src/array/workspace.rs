//! Allocating on the thread's current stream.

use std::{mem::MaybeUninit, ptr};

use super::{AsyncAllocator, DeviceBox, storage::Storage};
use crate::{device::Stream, error::Result};

/// ### On the current stream
impl<T> AsyncAllocator<T> {
    /// Allocates on the thread's [current stream](Stream::current), from its device's default pool.
    /// Waits only as finding that stream does.
    #[inline]
    pub fn current() -> Result<Self> {
        Stream::with_current(Self::new)
    }
}

/// Scratch room for `len` elements, on the thread's [current stream](Stream::current).
///
/// Does not wait, and calls no driver once the default pool is warm. Drop it as soon as the work
/// that uses it has been enqueued, and the stream's next workspace can take its place.
///
/// ```
/// # use streambox::{Stream, workspace};
/// # fn launch_reduce(_: *mut std::mem::MaybeUninit<f32>) {}
/// let mut partial_sums = workspace::<f32>(1024)?;
/// Stream::current()?.access(&mut partial_sums, |sums| launch_reduce(sums.as_mut_ptr()))?;
/// # Ok::<(), streambox::Error>(())
/// ```
#[inline]
#[track_caller]
pub fn workspace<T>(len: usize) -> Result<DeviceBox<MaybeUninit<T>>> {
    // Only an address comes out of the thread-local, so that the box can stay in registers.
    // SAFETY: the current stream changes only in `scope`, which the warm path does not call.
    let stream = unsafe { &*Stream::with_current(ptr::from_ref)? };
    let storage = match Storage::allocate_warm_on::<T>(stream, len) {
        Some(storage) => storage,
        None => workspace_slowly::<T>(len)?.into_storage(),
    };
    Ok(DeviceBox::from_storage(storage, len))
}

#[cold]
#[inline(never)]
#[track_caller]
fn workspace_slowly<T>(len: usize) -> Result<DeviceBox<MaybeUninit<T>>> {
    AsyncAllocator::current()?.uninit(len)
}
