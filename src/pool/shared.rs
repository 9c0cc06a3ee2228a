//! A pool: the arenas of its streams, and what they add up to.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock, Weak},
};

use super::{
    Arena, Cache, Loan, Options, PoolStats, Registry, Strategy, Waiters,
    registry::{Caches, Hold},
    source::{self, Borrowed, Request, Source},
    spill::Spillables,
    stats::ArenaStats,
    upstream::Upstream,
};
use crate::{
    backend::{ALIGN, Priority},
    error::Result,
    order::{Gate, Timeline},
    sys::{
        fork,
        sync::{LongMutex, Mutex},
    },
};

pub(crate) struct Pool {
    /// As they apply on this device. The limit is the budget's.
    pub(super) options: Options,
    pub(super) upstream: Arc<Upstream>,
    pub(super) source: Arc<dyn Source>,
    /// The source again, if this is a sub-pool.
    pub(super) borrowed: Option<Arc<Borrowed>>,
    /// What the source says, asked once.
    pub(super) caches: bool,
    /// Held whenever memory passes between arenas, so that nobody takes its absence for the last word.
    pub(super) arenas: Mutex<Arenas>,
    /// The same for memory on its way to a driver that may wait.
    pub(super) releasing: Mutex<()>,
    /// Has no stream: the reserve, and what dropped streams have left.
    pub(super) idle: Arc<Arena>,
    /// Where its own sub-pools' memory comes from, once there has been one. It is among `arenas`.
    pub(super) lending: OnceLock<Arc<Arena>>,
    /// Theirs is always empty, and making one would be half the cost of a sub-pool.
    subpools_idle: OnceLock<Arc<Arena>>,
    pub(super) line: Arc<Waiters>,
    pub(super) spillables: Spillables,
    pub(super) gate: Option<Arc<Gate>>,
    /// Held to suspend or resume it, before any other lock.
    pub(super) suspending: LongMutex<()>,
    /// Whoever keeps memory of this pool that no array needs.
    pub(super) holders: Caches,
    pub(super) registry: Arc<Registry>,
    pub(super) this: Weak<Self>,
    /// Set if it has something to do at every `synchronize`.
    unsettled: OnceLock<Hold>,
}

#[derive(Default)]
pub(super) struct Arenas {
    /// By the id of their timeline, and then by the shard of threads that they serve.
    pub active: BTreeMap<(u64, usize), Arc<Arena>>,
    /// What the arenas of dropped streams counted.
    retired: ArenaStats,
    /// The peak of each of those, until a new arena starts from it. So streams that follow one
    /// another count as one towards the sum of peaks.
    spare_peaks: Vec<usize>,
    /// What new arenas are to notify, once anybody has waited.
    waiters: Option<Arc<Waiters>>,
}

impl Arenas {
    /// Has the next free of each arena notify `line`. Gives their figures from then on.
    pub(super) fn watch(&mut self, line: &Arc<Waiters>) -> ArenaStats {
        self.waiters = Some(Arc::clone(line));
        self.active.values().for_each(|arena| arena.state.lock().waiters = self.waiters.clone());
        self.stats()
    }

    pub(super) fn stats(&self) -> ArenaStats {
        let each = self.active.values().map(|arena| arena.state.lock().stats);
        each.fold(self.retired, ArenaStats::plus)
    }

    /// The latest streams' first.
    pub(super) fn others<'a>(
        &'a self,
        arena: &'a Arena,
    ) -> impl Iterator<Item = &'a Arena> + Clone {
        self.active
            .values()
            .rev()
            .map(|other| &**other)
            .filter(move |&other| !std::ptr::eq(other, arena))
    }

    pub(super) fn remove(&mut self, key: (u64, usize)) -> Option<Arc<Arena>> {
        self.active.remove(&key).inspect(|arena| {
            let stats = arena.state.lock().stats;
            self.retired = self.retired.plus(stats);
            self.spare_peaks.push(stats.peak_live_bytes);
        })
    }
}

impl Pool {
    pub(crate) fn new(registry: &Arc<Registry>, mut options: Options) -> Result<Arc<Self>> {
        if options.suspendable {
            options.strategy = Strategy::Mapped;
        }
        let upstream = Upstream::new(registry.driver(), options);
        let source = registry.recovering(|| source::open(&upstream, &mut options))?;
        let pool = Self::from_parts(registry, options, upstream, source, None);
        if options.keep_idle.or(options.limit).is_some() {
            pool.settle_always();
        }
        if options.reserve > 0 {
            pool.take_reserve()?;
        }
        registry.add(Arc::downgrade(&pool) as _);
        Ok(pool)
    }

    /// A sub-pool. The registry does not list it, since it has nothing to give the device.
    pub(crate) fn within(loan: Loan) -> Arc<Self> {
        let Options { strategy, kind, .. } = loan.pool().options;
        let options = Options { strategy, kind, limit: Some(loan.size()), ..Options::default() };
        let registry = Arc::clone(&loan.pool().registry);
        let upstream = Upstream::new(registry.driver(), options);
        let source = Arc::new(Borrowed::new(loan, Arc::clone(&upstream)));
        Self::from_parts(&registry, options, upstream, Arc::clone(&source) as _, Some(source))
    }

    fn from_parts(
        registry: &Arc<Registry>,
        options: Options,
        upstream: Arc<Upstream>,
        source: Arc<dyn Source>,
        borrowed: Option<Arc<Borrowed>>,
    ) -> Arc<Self> {
        let parent = borrowed.as_ref().map(|borrowed| &borrowed.parent);
        let inherited = parent.and_then(|parent| parent.gate.clone());
        let new = || Arc::new(Arena::new(None, source.new_lists(), registry.unsettled()));
        let idle = parent.map_or_else(new, |it| Arc::clone(it.subpools_idle.get_or_init(new)));
        Arc::new_cyclic(|this| Self {
            gate: options.suspendable.then(Arc::default).or(inherited),
            suspending: LongMutex::default(),
            options,
            upstream,
            borrowed,
            caches: source.caches(),
            arenas: Mutex::default(),
            releasing: Mutex::default(),
            idle,
            subpools_idle: OnceLock::new(),
            lending: OnceLock::new(),
            line: Arc::default(),
            spillables: Spillables::default(),
            holders: Caches::default(),
            registry: Arc::clone(registry),
            this: Weak::clone(this),
            unsettled: OnceLock::new(),
            source,
        })
    }

    /// The pool that this is a sub-pool of.
    pub(crate) fn parent(&self) -> Option<&Arc<Self>> {
        self.borrowed.as_ref().map(|borrowed| &borrowed.parent)
    }

    fn take_reserve(&self) -> Result<()> {
        let queue = self.registry.new_queue(Priority::Normal)?;
        let timeline = Timeline::new(Arc::clone(self.registry.driver()), queue);
        let arena = self.new_arena(&timeline, 0);
        let size = self.options.reserve.min(isize::MAX as usize).next_multiple_of(ALIGN);
        let size = size.min(self.upstream.budget.room() / ALIGN * ALIGN).max(ALIGN);
        let taken =
            self.with_room(&arena, size, || self.source.grow(&arena, Request::Reserve(size)))?;
        arena.state.lock().lists.free(taken.placement, size, timeline.issued());
        // Once it is known to be idle, any stream can have it with no event.
        timeline.synchronize()?;
        self.retire(&timeline, 0);
        Ok(())
    }

    /// Has every `synchronize` of the device call [`Cache::settle`] from now on.
    pub(crate) fn settle_always(&self) {
        self.unsettled.get_or_init(|| self.registry.unsettled().hold());
    }

    /// Has the pool ask `holder` for memory before a request fails, and when it is trimmed.
    pub(crate) fn add_holder(&self, holder: Weak<dyn Cache>) {
        self.holders.add(holder);
    }

    /// Whether its arenas can have free blocks.
    #[inline]
    pub(crate) fn caches(&self) -> bool {
        self.caches
    }

    pub(crate) fn options(&self) -> Options {
        Options { limit: self.upstream.budget.limit(), ..self.options }
    }

    pub(crate) fn registry(&self) -> &Arc<Registry> {
        &self.registry
    }

    pub(crate) fn reserved(&self) -> usize {
        self.upstream.budget.reserved()
    }

    /// `bytes`, or what its live arrays leave of the limit if that is less.
    pub(crate) fn most_that_fits(&self, bytes: usize) -> usize {
        let limit = self.upstream.budget.limit().filter(|_| bytes > self.upstream.budget.room());
        limit.map_or(bytes, |limit| bytes.min(limit.saturating_sub(self.live()) / ALIGN * ALIGN))
    }

    pub(super) fn live(&self) -> usize {
        self.arenas.lock().stats().live_bytes
    }

    /// The arena of a stream for one shard of threads. It stays until it is [retired](Self::retire).
    pub(crate) fn new_arena(&self, timeline: &Arc<Timeline>, shard: usize) -> Arc<Arena> {
        let new = || {
            Arc::new(Arena::new(Some(timeline), self.source.new_lists(), self.registry.unsettled()))
        };
        if fork::in_child() {
            return new();
        }
        let Arenas { active, retired, spare_peaks, waiters } = &mut *self.arenas.lock();
        let arena = active.entry((timeline.id(), shard)).or_insert_with(|| {
            let (arena, peak) = (new(), spare_peaks.pop().unwrap_or(0));
            retired.peak_live_bytes -= peak;
            let mut state = arena.state.lock();
            (state.stats.peak_live_bytes, state.waiters) = (peak, waiters.clone());
            drop(state);
            arena
        });
        Arc::clone(arena)
    }

    pub(crate) fn stats(&self) -> PoolStats {
        if fork::in_child() {
            return PoolStats::default();
        }
        let arenas = self.arenas.lock();
        let (arrays, budget) = (arenas.stats(), self.upstream.budget.stats());
        let all = arenas.others(&self.idle).chain([&*self.idle]);
        let largest_free = all.map(|arena| arena.state.lock().lists.largest_free()).max();
        drop(arenas);
        let footprint = self.footprint();
        let stats = PoolStats {
            live_bytes: arrays.live_bytes,
            peak_live_bytes: arrays.peak_live_bytes.min(budget.peak_reserved_bytes),
            largest_free_bytes: largest_free.unwrap_or(0),
            live_arrays: (arrays.allocations - arrays.frees) as usize,
            allocations: arrays.allocations,
            frees: arrays.frees,
            driver_reserved_bytes: footprint.map(|(now, _)| now),
            peak_driver_reserved_bytes: footprint.map(|(_, peak)| peak),
            waiting_subpools: self.line.len(),
            ..self.spillables.amend(budget)
        };
        self.borrowed.as_ref().map_or(stats, |borrowed| borrowed.amend(stats))
    }

    /// What the driver holds for it now and has held at most, if the driver says.
    pub(super) fn footprint(&self) -> Option<(usize, usize)> {
        let in_pages = || (!self.registry.driver().is_host()).then_some((0, 0));
        let (now, peak) = self.source.heap().map_or_else(in_pages, |heap| heap.footprint())?;
        let paged = self.upstream.paged();
        Some((now + paged.0, peak + paged.1))
    }
}
