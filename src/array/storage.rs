//! What a box owns, with its type forgotten.

use super::span::{Span, size_of_array};
use crate::{
    backend::Addr,
    device::{AllocContext, ArenaRef, Block, GraphMemory, Stream, WeakPool},
    error::{Error, Result},
    order::{self, SyncPoint},
    sys::{callback, fork, log},
};

/// Runs as the storage drops, before its memory is freed.
type Finalizer = Box<dyn FnOnce(&mut Storage) -> Result<()> + Send + Sync>;

pub(crate) struct Storage {
    block: Block,
    extra: Option<Box<Extra>>,
}

/// What few arrays have, kept out of the others' way.
#[derive(Default)]
struct Extra {
    stream: Option<Stream>,
    /// Those that it has been moved out of, on other devices.
    former_pools: Vec<WeakPool>,
    finalizers: Vec<Finalizer>,
    /// What the pool counts as live for it, if its memory is not a block.
    counted: usize,
    /// Whether its memory is an allocation of the driver's that a finalizer frees.
    owns_allocation: bool,
}

#[inline]
pub(super) fn is_tracing() -> bool {
    log::is_enabled(log::Level::Trace)
}

/// The size of an array that may take the warm path, which logs nothing and reports no error.
#[inline(always)]
fn warm_bytes<T>(len: usize) -> Option<usize> {
    if is_tracing() { None } else { size_of_array::<T>(len).ok() }
}

impl Storage {
    /// As [`allocate`](Self::allocate), if that takes nothing but a free block of the arena.
    #[inline(always)]
    pub(crate) fn allocate_warm<T>(arena: &ArenaRef, len: usize) -> Option<Self> {
        Some(Self { block: arena.allocate_warm(warm_bytes::<T>(len)?)?, extra: None })
    }

    /// The same from the default pool.
    #[inline(always)]
    pub(crate) fn allocate_warm_on<T>(stream: &Stream, len: usize) -> Option<Self> {
        Some(Self {
            block: ArenaRef::allocate_warm_on(stream, warm_bytes::<T>(len)?)?,
            extra: None,
        })
    }

    #[track_caller]
    pub(crate) fn allocate<T>(arena: &ArenaRef, len: usize) -> Result<Self> {
        let bytes = size_of_array::<T>(len)?;
        if let Some(graph) = arena.stream.graph_memory() {
            Self::borrow_from(graph, arena, bytes)
        } else if arena.pool.tracker().is_some() {
            Self::allocate_tracked::<T>(arena, len)
        } else {
            Self::allocate_bytes(arena, bytes)
        }
    }

    #[inline]
    pub(crate) fn allocate_bytes(arena: &ArenaRef, bytes: usize) -> Result<Self> {
        Ok(Self { block: arena.allocate(bytes)?, extra: None })
    }

    /// No memory. Unlike an allocation of none, this cannot fail.
    pub(crate) fn empty(arena: &ArenaRef) -> Self {
        Self { block: arena.empty(), extra: None }
    }

    /// Memory from elsewhere, which is ready after the work so far of the arena's stream.
    ///
    /// # Safety
    /// It stays valid until the [last uses](Self::last_uses) of the storage have ended.
    pub(crate) unsafe fn adopt(arena: &ArenaRef, addr: Addr, bytes: usize) -> Result<Self> {
        if arena.stream.timeline().is_recording() {
            let what = "foreign memory or vectors that grow in place, on a stream that is recording \
                        a graph: make the array beforehand, and pass it to `capture`";
            return Err(Error::unsupported(arena.stream.device().id(), what));
        }
        Ok(Self { block: arena.adopt(addr, bytes)?, extra: None })
    }

    #[cold]
    #[track_caller]
    fn borrow_from(
        graph: &'static dyn GraphMemory,
        arena: &ArenaRef,
        bytes: usize,
    ) -> Result<Self> {
        let (index, addr) = graph.lend(arena, bytes)?;
        let mut storage = Self { block: arena.adopt(addr, bytes)?, extra: None };
        storage.on_drop(move |storage| {
            graph.take_back(storage.arena(), index);
            Ok(())
        });
        Ok(storage)
    }

    #[inline]
    pub(crate) fn arena(&self) -> &ArenaRef {
        self.block.arena()
    }

    #[inline]
    pub(crate) fn stream(&self) -> &Stream {
        self.extra.as_ref().and_then(|extra| extra.stream.as_ref()).unwrap_or(&self.arena().stream)
    }

    pub(crate) fn set_stream(&mut self, stream: &Stream) {
        self.extra.get_or_insert_default().stream = Some(stream.clone());
    }

    pub(crate) fn former_pools(&self) -> &[WeakPool] {
        self.extra.as_ref().map_or(&[], |extra| &extra.former_pools)
    }

    pub(crate) fn set_former_pools(&mut self, pools: Vec<WeakPool>) {
        self.extra.get_or_insert_default().former_pools = pools;
    }

    /// Says that it has `bytes` of its pool in another form than a block, which a finalizer frees.
    pub(super) fn set_counted(&mut self, bytes: usize) {
        self.extra.get_or_insert_default().counted = bytes;
    }

    /// How many of its pool's live bytes are its own.
    pub(super) fn bytes_of_the_pool(&self) -> usize {
        let counted = || self.extra.as_ref().map_or(0, |extra| extra.counted);
        if self.block.is_pooled() { self.block.bytes() } else { counted() }
    }

    #[cfg_attr(not(feature = "cudarc"), allow(dead_code))]
    pub(super) fn set_owns_allocation(&mut self) {
        self.extra.get_or_insert_default().owns_allocation = true;
    }

    /// Leaves its memory for the caller to free, if that is one whole allocation of the driver's.
    /// Gives whether it is.
    #[cfg_attr(not(feature = "cudarc"), allow(dead_code))]
    pub(crate) fn disown(&mut self) -> bool {
        self.extra.as_mut().is_some_and(|it| std::mem::take(&mut it.owns_allocation))
            || self.block.disown()
    }

    /// The first `len` elements, which fit.
    #[inline]
    pub(crate) fn span(&self, len: usize, element_size: usize) -> Span<'_> {
        debug_assert!(len * element_size <= self.block.bytes());
        let (AllocContext { stream: home, pool, gate, .. }, addr) =
            (&**self.arena(), self.block.addr());
        let (pool, uses, gate) = (Some(pool), Some(&self.block.uses), gate.as_deref());
        Span { stream: self.stream(), home, pool, uses, gate, addr, len, element_size }
    }

    /// Lets `write` enqueue the first values on the home stream, as part of the tracker's first use.
    pub(crate) fn initialise(
        &mut self,
        len: usize,
        element_size: usize,
        write: impl FnOnce(Span<'_>) -> Result<()>,
    ) -> Result<()> {
        let result = write(Span { uses: None, ..self.span(len, element_size) });
        self.block.uses.set_written(self.arena().stream.timeline().issued());
        result
    }

    /// What must end before its memory is idle.
    pub(crate) fn last_uses(&self) -> Vec<SyncPoint> {
        self.block.uses.last_uses(self.arena().stream.timeline())
    }

    /// Adds a step to the drop. The last added runs first, and a failure goes to the stream.
    pub(crate) fn on_drop(
        &mut self,
        finalizer: impl FnOnce(&mut Self) -> Result<()> + Send + Sync + 'static,
    ) {
        self.extra.get_or_insert_default().finalizers.push(Box::new(finalizer));
    }

    #[cold]
    fn finalize(&mut self) {
        if fork::in_child() {
            return std::mem::forget(self.extra.take());
        }
        while let Some(finalizer) = self.extra.as_mut().and_then(|extra| extra.finalizers.pop()) {
            // An array that is dropped during a capture is no part of it.
            let finalize = || order::diverting(None, || finalizer(self));
            if let Err(error) = callback::catch(finalize).and_then(|result| result) {
                self.stream().timeline().report(error);
            }
        }
    }
}

impl Drop for Storage {
    #[inline]
    fn drop(&mut self) {
        if self.extra.is_some() {
            self.finalize();
        }
    }
}
