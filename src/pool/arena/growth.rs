//! How an arena gets more memory: a chunk from the driver, mapped pages, or another arena's loan.

use std::sync::Arc;

use super::{Arena, Chunk, Class, Extent, Slot};
use crate::{
    backend::ALIGN,
    error::{Error, Result},
    pool::{Strategy, range::AddressRange},
};

/// The smallest chunks, so that most requests share one with others.
const SMALL_CHUNK: usize = 2 << 20;
const LARGE_CHUNK: usize = 8 << 20;

/// PyTorch's rounding. With that, large blocks land just where its expandable segments put them.
const MAPPED_UNIT: usize = 512;

/// Under a limit, no chunk is made larger than this share of it unless the request is.
const SHARE_OF_LIMIT: usize = 16;

impl Arena {
    /// The size of the chunk to get for a request of `size`.
    pub(in crate::pool) fn chunk_size(&self, size: usize) -> usize {
        let usual = match Class::of(size) {
            Class::Small => SMALL_CHUNK,
            Class::Large => LARGE_CHUNK,
        };
        let share = self.supply.options.limit.map_or(usual, |limit| limit / SHARE_OF_LIMIT);
        size.max(usual.min(share).min(self.supply.heap.max_allocation()) / ALIGN * ALIGN)
    }

    /// Gets memory for a request in the way of the pool's strategy.
    #[inline]
    pub(in crate::pool) fn grow(&self, size: usize) -> Result<Extent> {
        match self.supply.options.strategy {
            Strategy::Direct => self.allocate_whole(size),
            Strategy::Cached => self.allocate_chunk(size),
            Strategy::Mapped => self.map(size),
        }
    }

    /// Gets memory for a request and, if that is all there is room for, not a byte more.
    pub(in crate::pool) fn grow_tightly(&self, size: usize) -> Result<Extent> {
        match self.grow(size) {
            Err(Error::OutOfMemory { .. }) if self.supply.options.strategy != Strategy::Direct => {
                Ok(self.add_chunk(self.allocate_whole(size)?, None, size))
            }
            result => result,
        }
    }

    /// Serves a request from a chunk of `chunk_size` that `lender` has free or parked.
    pub(in crate::pool) fn borrow(
        &self,
        lender: &Arc<Self>,
        chunk_size: usize,
        size: usize,
    ) -> Result<Option<Extent>> {
        let mut loan = lender.take_any(chunk_size);
        if loan.is_none() {
            lender.reclaim_all()?;
            loan = lender.take_any(chunk_size);
        }
        let Some(loan) = loan else { return Ok(None) };
        // Free is not idle: the lender's stream may still be working on the block.
        if let Err(error) = self.timeline.wait(&lender.timeline.now()) {
            return lender.free(loan).and(Err(error));
        }
        Ok(Some(self.add_chunk(loan, Some(Arc::clone(lender)), size)))
    }

    #[inline]
    fn allocate_whole(&self, size: usize) -> Result<Extent> {
        Ok(Extent { slot: Slot::Whole, addr: self.supply.allocate(&self.timeline, size)?, size })
    }

    fn allocate_chunk(&self, size: usize) -> Result<Extent> {
        Ok(self.add_chunk(self.allocate_whole(self.chunk_size(size))?, None, size))
    }

    /// Adds a chunk, and takes its first `size` bytes.
    fn add_chunk(&self, source: Extent, lender: Option<Arc<Self>>, size: usize) -> Extent {
        let class = Class::of(size);
        let mut cold = self.cold.lock();
        let mut hot = self.hot.lock();
        let first = hot.blocks(class).add_span(source.addr, source.size);
        hot.blocks(class).shrink(first, size);
        cold.chunks.push(Chunk { class, first, source, lender });
        Extent { slot: Slot::Part(class, first), addr: source.addr, size }
    }

    fn map(&self, size: usize) -> Result<Extent> {
        let class = Class::of(size);
        let mut cold = self.cold.lock();
        let range = match &mut cold.ranges[class as usize] {
            Some(range) => range,
            none => {
                let pages = AddressRange::reserve(&self.supply, size)?;
                let mut hot = self.hot.lock();
                if class == Class::Large {
                    hot.blocks(class).set_unit(MAPPED_UNIT);
                }
                none.insert(AddressRange::new(pages, hot.blocks(class)))
            }
        };
        // More than one round only if another thread takes the free block that the plan extends.
        loop {
            let mut hot = self.hot.lock();
            if let Some(extent) = hot.take(class, size) {
                return Ok(extent);
            }
            let plan = range.plan(hot.blocks(class), size);
            drop(hot);
            let plan = plan.ok_or_else(|| Error::exhausted(self.timeline.device(), size))?;
            let mapped = range.pages.map(plan.clone());
            // Even a failure leaves the first pieces, if the driver refuses to take them back.
            if let Some(last) = range.pages.pieces_within(plan.clone()).pop() {
                range.fill(self.hot.lock().blocks(class), plan.start..last.end);
            }
            mapped?;
        }
    }
}
