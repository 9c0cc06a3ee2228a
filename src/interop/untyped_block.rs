//! One allocation of a framework's, whose work on it we never hear of.

use std::{ffi::c_void, mem::MaybeUninit, ptr};

use crate::{
    array::{AsyncAllocator, DeviceBox},
    backend,
    device::Stream,
    error::{Error, Result},
    order::Mode,
};

/// Memory at a bare address, for any work on its stream. Dropping it frees it after all that work.
///
/// The Python package's arrays own theirs, and so need no table of addresses.
pub struct UntypedBlock {
    /// `None` once it has been leaked.
    memory: Option<DeviceBox<MaybeUninit<u8>>>,
    /// The other streams that use it.
    users: Vec<Stream>,
}

impl UntypedBlock {
    /// As [`UntypedAllocator::allocate`](crate::UntypedAllocator::allocate).
    #[track_caller]
    pub fn new(allocator: &AsyncAllocator<u8>, bytes: usize) -> Result<Self> {
        refuse_capture(allocator.stream())?;
        Self::of(allocator.uninit(bytes)?).ok_or_else(|| {
            let what = "bare addresses: use `AsyncAllocator`";
            Error::unsupported(allocator.stream().device().id(), what)
        })
    }

    /// The same, if the stream's cache has a block. It calls neither the driver nor a logger, and
    /// waits for no lock. So it cannot see a capture, and is for streams that never have one.
    #[inline]
    pub fn cached(allocator: &AsyncAllocator<u8>, bytes: usize) -> Option<Self> {
        Self::of(DeviceBox::allocate_warm(&allocator.arena, bytes)?)
    }

    #[inline]
    fn of(memory: DeviceBox<MaybeUninit<u8>>) -> Option<Self> {
        let is_bare = memory.as_span().addr.buffer == 0;
        is_bare.then(|| Self { memory: Some(memory), users: Vec::new() })
    }

    /// Null for no bytes.
    #[inline]
    pub fn address(&self) -> *mut c_void {
        let span = self.memory.as_ref().map(DeviceBox::as_span).filter(|it| it.len > 0);
        span.map_or(ptr::null_mut(), |it| it.addr.as_ptr())
    }

    pub(super) fn record_stream(&mut self, stream: &Stream) {
        if !self.users.contains(stream) {
            self.users.push(stream.clone());
        }
    }
}

pub(super) fn refuse_capture(stream: &Stream) -> Result<()> {
    let timeline = stream.timeline();
    if timeline.is_recording() {
        let what = "bare addresses in a graph: use `AsyncAllocator`";
        return Err(Error::unsupported(timeline.device(), what));
    }
    timeline.queue().check_ready()
}

impl Drop for UntypedBlock {
    #[inline]
    fn drop(&mut self) {
        let Some(memory) = &self.memory else { return };
        let timeline = memory.stream().timeline();
        // The framework's work was not counted, and whoever takes the block waits only for a count.
        timeline.count();
        let access = || memory.as_span().access(Mode::Read);
        let note = |user: &Stream| backend::insist(|| user.timeline().note_foreign(&access()));
        if let Err(error) = self.users.iter().try_for_each(note) {
            timeline.report(error);
            // It may be in use for ever.
            std::mem::forget(self.memory.take());
        }
    }
}
