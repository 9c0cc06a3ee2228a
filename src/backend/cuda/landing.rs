//! Pinned buffers that short downloads land in.
//!
//! Copying to one of these, and on from there, takes a quarter less time than the driver's own
//! copy to pageable memory.

use std::{mem, ptr, sync::Mutex};

use super::context::Context;
use crate::{
    backend::{Addr, Pinning, RawBytes},
    error::Result,
};

/// Past this size the driver wins, since it overlaps the two steps.
const LONGEST: usize = 1 << 20;

/// How many threads at once can use one. Any more get the driver's own copy.
const BUFFERS: usize = 4;

/// One device's buffers. Each is allocated on first need, and kept for the life of the process.
#[derive(Default)]
pub(super) struct Landing([Mutex<Buffer>; BUFFERS]);

#[derive(Clone, Copy, Default)]
enum Buffer {
    #[default]
    Unallocated,
    Idle(Addr),
    /// There was no pinned memory, or a copy failed and might yet write to it.
    Lost,
}

impl Landing {
    /// Fills `dst` through a buffer, or gives `None` if none will do.
    ///
    /// # Safety
    /// `copy` writes no more than `dst.len()` bytes at the address that it is given. If it
    /// succeeds, it has waited for that.
    pub(super) unsafe fn receive(
        &self,
        context: &Context,
        dst: &mut RawBytes,
        copy: impl FnOnce(Addr) -> Result<()>,
    ) -> Option<Result<()>> {
        if dst.len() > LONGEST {
            return None;
        }
        let mut unused = self.0.iter().filter_map(|buffer| buffer.try_lock().ok());
        let (addr, mut buffer) =
            unused.find_map(|mut buffer| match mem::replace(&mut *buffer, Buffer::Lost) {
                Buffer::Unallocated => Some((context.allocate(LONGEST).ok()?, buffer)),
                Buffer::Idle(addr) => Some((addr, buffer)),
                Buffer::Lost => None,
            })?;
        Some(copy(addr).map(|()| {
            // SAFETY: the buffer is long enough, this thread's alone, and no longer being written.
            unsafe { ptr::copy_nonoverlapping(addr.as_ptr(), dst.as_mut_ptr(), dst.len()) };
            *buffer = Buffer::Idle(addr);
        }))
    }
}
