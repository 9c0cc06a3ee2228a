//! When a pool gives memory back: on `trim`, after a `synchronize`, and as streams and pools drop.
//!
//! Whatever goes to the driver this way is idle, and passes through the arena that has no stream.

use std::sync::Arc;

use super::{Arena, Cache, Pool, extent::Class, pending::Pending};
use crate::{
    backend::{self, MemoryKind},
    error::Result,
    order::{Cleanup, SyncPoint, Timeline},
    sys::{blocking, fork, log},
};

impl Pool {
    /// Waits for the pool's streams, and gives the system everything that no array holds.
    pub(crate) fn trim(&self) -> Result<()> {
        fork::check()?;
        blocking::check()?;
        self.registry.deferred().drain(Cleanup::User)?;
        self.release_all()
    }

    /// Changes the limit. If the pool holds more, gives back what it takes, and waits if it must.
    pub(crate) fn set_limit(&self, bytes: usize) -> Result<()> {
        fork::check()?;
        self.upstream.budget.set_limit(bytes);
        self.settle_always();
        self.notify_waiters();
        if self.reserved() > bytes {
            self.release_finished(bytes, false)?;
        }
        if self.reserved() > bytes { self.trim() } else { Ok(()) }
    }

    /// Gives back what the streams have finished with, until the pool is down to `keep`.
    fn release_finished(&self, keep: usize, may_wait: bool) -> Result<()> {
        let _releasing = may_wait.then(|| self.releasing.lock());
        let arenas = self.arenas.lock();
        self.gather_finished(&arenas, &self.idle)?;
        let _arenas = (!may_wait).then_some(arenas);
        self.release_idle_down_to(keep, may_wait)
    }

    fn release_idle_down_to(&self, keep: usize, may_wait: bool) -> Result<()> {
        let before = self.reserved();
        let wanted = if keep == 0 { usize::MAX } else { before.saturating_sub(keep) };
        let released = self.source.release(&self.idle, wanted, may_wait);
        if self.reserved() < before {
            // On its way it was neither free nor room, and a waiter may have looked just then.
            self.notify_waiters();
        }
        released?;
        self.source.heap().map_or(Ok(()), |heap| heap.trim(keep))
    }

    /// Takes all that `arena` has free or pending, for a stream that is not expected to ask again.
    /// Does not wait.
    pub(crate) fn adopt_cache(&self, arena: &Arena) {
        let arenas = self.arenas.lock();
        let until = self.empty(arena);
        drop(arenas);
        self.collect_after(until);
    }

    /// Gives up the arena of a stream that has been dropped. Does not wait.
    pub(crate) fn retire(&self, timeline: &Arc<Timeline>, shard: usize) {
        let mut arenas = self.arenas.lock();
        let Some(arena) = arenas.remove((timeline.id(), shard)) else { return };
        let mut until = self.empty(&arena);
        drop(arenas);
        until.extend(last_work(&arena));
        self.collect_after(until);
    }

    /// Moves the free and pending memory of `arena` to the idle one. Gives what that is waiting for.
    fn empty(&self, arena: &Arena) -> Vec<SyncPoint> {
        let mut entries = arena.with_pending(|it| Vec::from_iter(std::iter::from_fn(|| it.pop())));
        if self.idle.take_finished_from(arena, &Class::ALL, 0, |_| true).is_some() {
            let (extents, stamps): (_, Vec<_>) = arena.detach_all().into_iter().unzip();
            let until = stamps.into_iter().max().and_then(|stamp| arena.point(stamp));
            entries.push(Pending { extents, until: Vec::from_iter(until) });
        }
        let until = entries.iter().flat_map(|entry| entry.until.clone()).collect();
        entries.into_iter().for_each(|entry| self.idle.add_pending(entry));
        until
    }

    /// Lets go of dropped streams once `until` have ended. The source outlives those too, and so
    /// the frees that it has queued.
    fn collect_after(&self, until: Vec<SyncPoint>) {
        if until.is_empty() {
            return;
        }
        let (pool, source) = (self.this.clone(), Arc::clone(&self.source));
        self.registry.deferred().defer(until, Cleanup::Quick, move || {
            if let Some(pool) = pool.upgrade() {
                let _arenas = pool.arenas.lock();
                // What the driver refuses stays pending, and a later call reports it.
                let _ = pool.collect(&pool.idle, &pool.idle);
            }
            drop(source);
        });
    }
}

/// The end of all that an arena's stream has been given, unless that has ended.
fn last_work(arena: &Arena) -> Option<SyncPoint> {
    arena.point(arena.stamp()).filter(|point| !point.timeline().is_recording())
}

impl Cache for Pool {
    fn live_on_device(&self, exactly: bool) -> usize {
        match self.options.kind {
            _ if self.parent().is_some() => 0,
            // A suspended pool's arrays are not there.
            MemoryKind::Device if exactly => self.live().min(self.reserved()),
            MemoryKind::Device => self.reserved(),
            _ => 0,
        }
    }

    fn release_idle(&self) -> Result<()> {
        // A sub-pool has nothing to give, and may be the one that is asking.
        if self.parent().is_some() {
            Ok(())
        } else {
            self.release_finished(self.options.reserve, false)
        }
    }

    fn release_all(&self) -> Result<()> {
        self.holders.each(|holder| holder.release_all())?;
        if self.parent().is_some() {
            return Ok(());
        }
        let arenas = Vec::from_iter(self.arenas.lock().active.values().cloned());
        for arena in arenas.iter().chain([&self.idle]) {
            let pending = arena.with_pending(|pending| Vec::from_iter(pending.points()));
            pending.iter().try_for_each(SyncPoint::synchronize_once)?;
            arena.timeline().map_or(Ok(()), |timeline| timeline.synchronize())?;
        }
        self.release_finished(0, true)
    }

    fn settle(&self, timelines: &[Arc<Timeline>]) -> Result<()> {
        self.holders.each(|holder| holder.settle(timelines))?;
        let keep = self.options.keep_idle.map(|keep| keep.max(self.options.reserve));
        let over = keep.is_some_and(|keep| self.reserved() > keep);
        let arenas = self.arenas.lock();
        // Nobody else would ever settle the stream that sub-pools are allocated on.
        let lending = self.lending.get().and_then(|arena| arena.timeline());
        let mut is_ours = false;
        for timeline in timelines.iter().chain(lending) {
            for (_, arena) in arenas.active.range((timeline.id(), 0)..(timeline.id() + 1, 0)) {
                is_ours = true;
                self.collect(arena, arena)?;
                if over {
                    self.idle.take_finished_from(arena, &Class::ALL, 0, |_| true);
                }
            }
        }
        self.collect(&self.idle, &self.idle)?;
        // A caller with no arena here and nothing idle to give back leaves the lock to others.
        let over = over && (is_ours || self.idle.state.lock().lists.largest_free() > 0);
        // Whoever holds the lock may be waiting for streams that this caller must not wait for. It is
        // taken before other callers can see the idle memory, or one of them might get there first.
        let releasing = over.then(|| self.releasing.try_lock()).flatten();
        drop(arenas);
        if let Some((keep, _releasing)) = keep.zip(releasing) {
            return self.release_idle_down_to(keep, true);
        }
        let most = keep.into_iter().chain(self.upstream.budget.limit()).min();
        self.source.heap().zip(most).map_or(Ok(()), |(heap, most)| heap.trim(most))
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        if fork::in_child() {
            return std::mem::forget((Arc::clone(&self.source), Arc::clone(&self.idle)));
        }
        if let Some(borrowed) = &self.borrowed {
            return borrowed.close();
        }
        let arenas = std::mem::take(&mut self.arenas.get_mut().active);
        let mut until = Vec::from_iter(arenas.values().filter_map(|arena| last_work(arena)));
        arenas.values().for_each(|arena| _ = self.empty(arena));
        let pending = self.idle.with_pending(|it| Vec::from_iter(std::iter::from_fn(|| it.pop())));
        until.extend(pending.iter().flat_map(|entry| entry.until.clone()));

        let (idle, source) = (Arc::clone(&self.idle), Arc::clone(&self.source));
        let waits = source.heap().is_some_and(|heap| !heap.is_stream_ordered());
        let kind = if waits && self.reserved() > 0 { Cleanup::Waits } else { Cleanup::Quick };
        self.registry.deferred().defer(until, kind, move || {
            let extents = pending.into_iter().flat_map(|entry| entry.extents);
            let freed =
                extents.map(|extent| backend::insist(|| source.take_back(&idle, (extent, 0))));
            let freed = freed.fold(Ok(()), Result::and);
            if let Err(error) =
                freed.and(backend::insist(|| source.release(&idle, usize::MAX, true)))
            {
                log::error!("leaking a dropped pool's memory: {error}");
            }
        });
    }
}
