//! Moves any source to the device, or the device's bytes to any sink, through chunks of pinned memory.
//!
//! Each chunk takes two steps: the host's, between the source or sink and the chunk, which any thread
//! may do; and the link's, between the chunk and the device, which only the caller enqueues. So a
//! stream that is stuck holds up its own caller and no copying thread. Either step may fail, and the
//! host's may panic.
//!
//! Chunks are taken from the pinned pool as they are needed. While the link keeps up, the same few
//! come back; behind a busy stream they pile up to its quota, and only then does an upload wait.

use std::{cell::Cell, collections::VecDeque, ops::Range, sync::Arc};

use super::{
    DeviceState, Plan, StagedChunk, StreamState,
    in_flight::InFlight,
    scope::{CopyScope, Work},
};
use crate::{
    backend::Addr,
    error::Result,
    order::{SyncPoint, Timeline},
    sys::{blocking, log},
};

/// How many chunks a download asks for before the host needs them.
const READ_AHEAD: usize = 8;

/// The link's step of a chunk: one operation of the stream, which sends or receives it.
pub(crate) type Link<'a> = dyn Fn(&StagedChunk<'_>) -> Result<()> + 'a;

/// One transfer.
pub(crate) struct Staging<'a> {
    pub(super) device: &'a DeviceState,
    stream: &'a StreamState,
    pub(super) timeline: &'a Arc<Timeline>,
    pub(super) plan: Plan,
    /// Whether its chunks are to be pinned.
    pins: bool,
    /// The bytes of those that have not been dropped.
    pub(super) open: Cell<usize>,
}

impl<'a> Staging<'a> {
    /// Fails if the stream is being captured, since a graph would keep the chunks' addresses.
    pub(crate) fn new(
        device: &'a DeviceState,
        stream: &'a StreamState,
        timeline: &'a Arc<Timeline>,
        plan: Plan,
    ) -> Result<Self> {
        if plan.host_bytes > 0 {
            timeline.queue().check_host_copy()?;
        }
        let staging = Self { device, stream, timeline, plan, pins: false, open: Cell::new(0) };
        Ok(if plan.host_bytes > device.thresholds.longest_write {
            staging.pinned()
        } else {
            staging
        })
    }

    /// Pins its chunks however short it is.
    pub(crate) fn pinned(self) -> Self {
        // Pinned chunks are waited for, which a closure on a stream must not do.
        Self { pins: blocking::is_allowed(), ..self }
    }

    /// Whether threads help.
    fn is_shared(&self) -> bool {
        self.plan.threads > 0
    }

    pub(super) fn in_flight(&self) -> &InFlight {
        self.stream.in_flight.get_or_init(|| InFlight::new(&self.device.pinned))
    }

    /// Each chunk in turn, for the caller to fill, send and drop. Waits while the quota is full.
    pub(crate) fn chunks(&self) -> impl Iterator<Item = Result<StagedChunk<'_>>> {
        self.plan.chunks().map(|range| self.acquire(range))
    }

    /// Has `fill` write every unit. The last chunks may still be on their way when this returns.
    pub(crate) fn upload(&self, fill: &Work<'_>, link: &Link<'_>) -> Result<()> {
        if !self.is_shared() {
            return self.chunks().try_for_each(|chunk| {
                chunk.and_then(|it| fill(it.range.clone(), it.addr).and_then(|()| link(&it)))
            });
        }
        let mut ranges = self.plan.chunks().peekable();
        // They outlive the threads' work.
        let mut filling = VecDeque::new();
        CopyScope::run(self.plan.threads, fill, |scope| {
            while !filling.is_empty() || ranges.peek().is_some() {
                if let Some(chunk) = pop_finished(&mut filling, scope)? {
                    link(&chunk)?;
                } else if self.plan.wants_a_chunk(scope.pending())
                    && let Some(chunk) = self.acquire_next(ranges.peek())?
                {
                    ranges.next();
                    self.offer(chunk, scope, &mut filling);
                } else if self.plan.is_from_a_disk {
                    scope.assist();
                } else {
                    scope.take_part();
                }
            }
            Ok(())
        })
    }

    /// Has `drain` read every unit. Waits for the stream.
    pub(crate) fn download(&self, link: &Link<'_>, drain: &Work<'_>) -> Result<()> {
        if !self.is_shared() {
            return self.download_in_order(link, drain);
        }
        let mut ranges = self.plan.chunks().peekable();
        // They outlive the threads' work.
        let (mut arriving, mut draining) = (VecDeque::new(), VecDeque::new());
        CopyScope::run(self.plan.threads, drain, |scope| {
            // The chunks are in the caches of those who last drained them, and the link writes over
            // that of a sleeping core slowly. So the threads are woken before there is work for them.
            scope.fill_seats();
            while self.open.get() > 0 || ranges.peek().is_some() {
                while pop_finished(&mut draining, scope)?.is_some() {}
                if arriving.len() < READ_AHEAD
                    && let Some(mut chunk) = self.acquire_next(ranges.peek())?
                {
                    ranges.next();
                    link(&chunk).and_then(|()| chunk.mark())?;
                    arriving.push_back(chunk);
                } else if self.plan.wants_a_chunk(scope.pending())
                    && let Some(chunk) = pop_arrived(&mut arriving, scope.pending() == 0)?
                {
                    scope.fill_seats();
                    self.offer(chunk, scope, &mut draining);
                } else {
                    scope.assist();
                }
            }
            Ok(())
        })
    }

    /// As [`download`](Self::download), on this thread and from the first unit to the last.
    pub(crate) fn download_in_order(
        &self,
        link: &Link<'_>,
        mut drain: impl FnMut(Range<usize>, Addr) -> Result<()>,
    ) -> Result<()> {
        let mut finish = |chunk: StagedChunk<'_>| {
            chunk.wait().and_then(|()| drain(chunk.range.clone(), chunk.addr))
        };
        let mut last: Option<StagedChunk<'_>> = None;
        for next in self.chunks() {
            let next = next?;
            last.as_mut().map_or(Ok(()), StagedChunk::mark)?;
            link(&next)?;
            last.replace(next).map_or(Ok(()), &mut finish)?;
        }
        last.map_or(Ok(()), finish)
    }

    fn offer<'c>(&self, chunk: StagedChunk<'c>, scope: &mut CopyScope, shared: &mut Shared<'c>) {
        let pieces = self.plan.pieces(chunk.range.clone(), chunk.addr);
        shared.push_back((chunk, scope.offer(pieces)));
    }

    /// A chunk for `range`, if there is one. It waits for room only if it has no other to attend to.
    fn acquire_next(&self, range: Option<&Range<usize>>) -> Result<Option<StagedChunk<'_>>> {
        match range.cloned() {
            Some(range) if self.open.get() == 0 => self.acquire(range).map(Some),
            Some(range) => self.try_acquire(range).transpose(),
            None => Ok(None),
        }
    }

    /// Waits for the stream's earlier uploads until there is room. With none left, does without.
    fn acquire(&self, range: Range<usize>) -> Result<StagedChunk<'_>> {
        loop {
            if let Some(chunk) = self.try_acquire(range.clone()) {
                return chunk;
            }
            if !(self.pins && self.in_flight().wait_for_oldest()?) {
                return StagedChunk::new(self, range, None);
            }
        }
    }

    /// `None` if the quota or the pinned pool has no room.
    fn try_acquire(&self, range: Range<usize>) -> Option<Result<StagedChunk<'_>>> {
        let bytes = range.len() * self.plan.unit;
        let queued = if self.pins { self.in_flight().reclaim(SyncPoint::poll) } else { 0 };
        if queued + self.open.get() + bytes > self.plan.limit {
            return None;
        }
        let block = self.pins.then(|| self.device.pinned.try_allocate(bytes)).transpose();
        let block = block.inspect_err(|error| log::debug!("no pinned memory to stage in: {error}"));
        Some(StagedChunk::new(self, range, block.ok()?))
    }
}

/// The chunks that threads work on, each with the count of pieces that ends it.
type Shared<'a> = VecDeque<(StagedChunk<'a>, usize)>;

fn pop_finished<'a>(
    shared: &mut Shared<'a>,
    scope: &mut CopyScope,
) -> Result<Option<StagedChunk<'a>>> {
    let finished = scope.finished()?;
    let is_finished = shared.front().is_some_and(|&(_, end)| end <= finished);
    Ok(if is_finished { shared.pop_front().map(|(chunk, _)| chunk) } else { None })
}

fn pop_arrived<'a>(
    arriving: &mut VecDeque<StagedChunk<'a>>,
    wait: bool,
) -> Result<Option<StagedChunk<'a>>> {
    let Some(oldest) = arriving.front() else { return Ok(None) };
    let has_arrived = if wait { oldest.wait().map(|()| true) } else { oldest.has_arrived() }?;
    Ok(if has_arrived { arriving.pop_front() } else { None })
}
