//! How memory comes from the driver and goes back: a file for each [`Strategy`], and one for
//! sub-pools.
//!
//! A new strategy is a variant there, a [`Source`] here, and an arm in [`open`].

mod borrowed;
mod cached;
mod direct;
mod mapped;

use std::sync::Arc;

pub(super) use self::borrowed::Borrowed;
use super::{
    Arena, Options, Strategy, Taken,
    extent::Chunk,
    free_lists::{FreeLists, Stamped},
    upstream::Upstream,
};
use crate::{
    backend::Heap,
    error::{Bytes, Error, Result},
    sys::log,
};

/// What to get from the driver.
#[derive(Clone, Copy)]
pub(super) enum Request {
    /// An array of `size`. If it is small, up to `slab` in all, for the arena's next arrays.
    Usual { size: usize, slab: usize },
    /// An array, when memory is short: not a byte more, and at the cost of all the arena's cache.
    Tight(usize),
    /// The pool's reserve.
    Reserve(usize),
}

impl Request {
    pub(super) fn size(self) -> usize {
        let (Self::Usual { size, .. } | Self::Tight(size) | Self::Reserve(size)) = self;
        size
    }
}

/// One strategy. It is dropped only once the host has seen all the work on its memory end.
pub(super) trait Source: Send + Sync {
    /// Lists for a new arena.
    fn new_lists(&self) -> FreeLists {
        FreeLists::new(None)
    }

    /// Whether arenas keep free blocks.
    fn caches(&self) -> bool {
        true
    }

    /// Serves a request for which `arena`, which has a stream, has no free block. Does not wait.
    fn grow(&self, arena: &Arena, request: Request) -> Result<Taken>;

    /// Has `arena` take back dropped memory, which is free after its epoch `stamp`. If this fails,
    /// the memory is still the caller's.
    fn take_back(&self, arena: &Arena, block: Stamped) -> Result<()> {
        arena.insert([block]);
        Ok(())
    }

    /// Gives the driver free memory of `arena`, until that makes `wanted` bytes. The pool's reserve
    /// goes only if that is `usize::MAX`. Waits only if it `may_wait`, and not for the arena's stream.
    fn release(&self, arena: &Arena, wanted: usize, may_wait: bool) -> Result<()>;

    /// Forgets a chunk that one live array fills, if the heap can take it from anybody. Gives
    /// whether it has.
    fn disown(&self, _chunk: Chunk) -> bool {
        false
    }

    /// The driver's pool that it uses, if any.
    fn heap(&self) -> Option<&dyn Heap>;
}

/// The source for some options, which it changes to those that apply on this device.
pub(super) fn open(upstream: &Arc<Upstream>, options: &mut Options) -> Result<Arc<dyn Source>> {
    if let Some(limit) = options.limit.filter(|&limit| limit < options.reserve) {
        let (reserve, limit) = (Bytes(options.reserve), Bytes(limit));
        return Err(Error::invalid(format!("cannot reserve {reserve} under a limit of {limit}")));
    }
    let upstream = Arc::clone(upstream);
    Ok(match options.strategy {
        Strategy::Cached => Arc::new(cached::Cached::new(upstream.new_heap()?, upstream)),
        Strategy::Mapped => Arc::new(mapped::Mapped::new(upstream)?),
        Strategy::Direct if options.reserve > 0 => {
            return Err(Error::invalid(
                "Strategy::Direct has no cache to reserve memory in: use Cached",
            ));
        }
        Strategy::Direct => match upstream.new_heap()? {
            heap if heap.is_stream_ordered() => Arc::new(direct::Direct { heap, upstream }),
            heap => {
                let id = upstream.driver.id();
                log::info!("{id} has no stream-ordered free: Direct caches until a synchronize");
                (options.strategy, options.keep_idle) = (Strategy::Cached, Some(0));
                Arc::new(cached::Cached::new(heap, upstream))
            }
        },
    })
}
