//! The buffer that one part of a staged transfer passes through.

use std::{cell::Cell, mem::MaybeUninit, ops::Range, slice};

use super::{PinnedBlock, Staging, copy, copy_batch, new_vec, pageable, registry::for_each_piece};
use crate::{
    backend::{Addr, RawCopy},
    error::Result,
    order::Event,
};

/// From this size on, the link moves a part of a chunk sooner than a kernel reads it from the host.
const LONGEST_SCATTERED: usize = 256 << 10;

/// It is pinned if that can be had. If not, the driver copies from or to it as from any memory.
pub(crate) struct StagedChunk<'a> {
    staging: &'a Staging<'a>,
    /// The units that it is for.
    pub range: Range<usize>,
    /// Aligned for any number.
    pub addr: Addr,
    bytes: usize,
    block: Option<PinnedBlock>,
    _unpinned: Vec<u64>,
    /// Whether a queued copy may be using the block.
    is_queued: Cell<bool>,
    /// The end of a download, if it is not to be waited for as the last work of its stream.
    end: Option<Event>,
}

impl<'a> StagedChunk<'a> {
    /// In `block`, which is long enough, or else on the heap.
    pub(super) fn new(
        staging: &'a Staging<'a>,
        range: Range<usize>,
        block: Option<PinnedBlock>,
    ) -> Result<Self> {
        let bytes = range.len() * staging.plan.unit;
        let mut heap = if block.is_some() { Vec::new() } else { new_vec(bytes.div_ceil(8))? };
        let addr = block.as_ref().map_or(Addr::flat(heap.as_mut_ptr()), |block| block.addr);
        staging.open.set(staging.open.get() + bytes);
        let is_queued = Cell::new(false);
        Ok(Self { staging, range, addr, bytes, block, _unpinned: heap, is_queued, end: None })
    }

    /// Enqueues the copy of its first `bytes` to `dst`.
    ///
    /// # Safety
    /// It has that many. The call is part of an operation of the staging's stream that writes them at
    /// `dst`. The host does not write the chunk again.
    pub(crate) unsafe fn send(&self, dst: Addr, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.send_part(RawCopy { dst, src: self.addr, bytes }) }
    }

    /// As [`send`](Self::send), for any number of parts of it.
    ///
    /// # Safety
    /// As for that. Each source is within the chunk.
    pub(crate) unsafe fn scatter(&self, parts: &[RawCopy]) -> Result<()> {
        let is_short = |part: &RawCopy| self.block.is_some() && part.bytes < LONGEST_SCATTERED;
        self.is_queued.set(true);
        // SAFETY: the caller's promise, and the block is kept until the copies have ended.
        unsafe {
            copy_batch(self.staging.timeline, parts.iter().copied().filter(is_short))?;
            parts.iter().filter(|part| !is_short(part)).try_for_each(|&part| self.send_part(part))
        }
    }

    unsafe fn send_part(&self, RawCopy { dst, src, bytes }: RawCopy) -> Result<()> {
        let timeline = self.staging.timeline;
        self.is_queued.set(true);
        // SAFETY: the caller's promise. A block is kept until the copy has ended, and the driver is
        // finished with other memory on return.
        unsafe {
            match self.block {
                Some(_) => copy(timeline, dst, src, bytes),
                None => pageable::write(timeline, dst, slice::from_raw_parts(src.as_ptr(), bytes)),
            }
        }
    }

    /// Enqueues the copy of all its bytes from `src`. May wait.
    ///
    /// # Safety
    /// The call is part of an operation of the staging's stream that reads that many at `src`.
    pub(crate) unsafe fn receive(&self, src: Addr) -> Result<()> {
        let (timeline, start) = (self.staging.timeline, self.addr.as_ptr::<MaybeUninit<u8>>());
        self.is_queued.set(self.block.is_some());
        // SAFETY: the caller's promise, and as in `send_part`.
        unsafe {
            match self.block {
                Some(_) => for_each_piece(timeline, &[src], self.bytes, |at, bytes| {
                    timeline.queue().fetch(self.addr.add(at), src.add(at), bytes)
                }),
                None => pageable::read(timeline, slice::from_raw_parts_mut(start, self.bytes), src),
            }
        }
    }

    /// Records the end of what it is receiving, so that later work is not waited for with it.
    pub(super) fn mark(&mut self) -> Result<()> {
        if self.is_queued.get() {
            self.end = Some(self.staging.timeline.now().event()?);
        }
        Ok(())
    }

    /// Whether the host is known to be free to read it. Does not wait.
    pub(super) fn has_arrived(&self) -> Result<bool> {
        if self.is_queued.get() && self.end.as_ref().map_or(Ok(false), Event::is_complete)? {
            self.is_queued.set(false);
        }
        Ok(!self.is_queued.get())
    }

    /// Waits until the host can read it.
    pub(super) fn wait(&self) -> Result<()> {
        if self.is_queued.get() {
            let timeline = self.staging.timeline;
            self.end.as_ref().map_or_else(|| timeline.synchronize(), Event::synchronize)?;
            self.is_queued.set(false);
        }
        Ok(())
    }
}

impl Drop for StagedChunk<'_> {
    fn drop(&mut self) {
        let Staging { device, timeline, open, .. } = self.staging;
        open.set(open.get() - self.bytes);
        match self.block.take() {
            // The operation that enqueued the copy has been counted, however it ended.
            Some(block) if self.is_queued.get() => {
                self.staging.in_flight().keep(block, timeline.now())
            }
            Some(block) => device.pinned.free(block),
            None => {}
        }
    }
}
