//! Copies to and from the user's slices: by the driver, or staged where that is faster or waits less.

use std::{ops::Range, ptr};

use super::{
    DeviceState, Plan,
    in_flight::QUOTA,
    plan::HUGE_PAGE,
    registry::for_each_piece,
    scope::{CopyScope, WINDOW},
    uncached,
};
use crate::{
    backend::{Addr, RawBytes, Thresholds},
    element::{self, Scalar},
    error::{Error, Result},
    identity::DeviceId,
    order::Timeline,
    sys::blocking,
};

/// Below this many bytes, the driver's own download is over before threads have woken.
const LONG: usize = 4 << 20;

/// Up to here, one more copy on the host costs less than asking whether the memory is pinned.
const TINY: usize = 16 << 10;

/// Up to here, the driver's own upload of pinned memory would copy it too.
const SHORT: usize = 1 << 20;

/// How many threads beside the caller it takes to beat the driver's own long copy.
const THREADS_TO_UPLOAD: usize = 2;
const THREADS_TO_DOWNLOAD: usize = 5;
/// The driver takes its page faults on one thread.
const THREADS_FOR_FRESH_PAGES: usize = 1;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    Up,
    Down,
    /// Down, to memory that may have no pages yet.
    DownToFresh,
}

/// What a transfer's units are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Format {
    Bytes,
    /// Numbers that the host converts on the way. The device's type is not the wider.
    Numbers {
        host: Scalar,
        device: Scalar,
    },
}

impl Format {
    fn host_size(self) -> usize {
        if let Self::Numbers { host, .. } = self { host.size() } else { 1 }
    }

    fn device_size(self) -> usize {
        if let Self::Numbers { device, .. } = self { device.size() } else { 1 }
    }
}

/// The host's side of a copy: `len` units at `addr`, not 0.
#[derive(Clone, Copy)]
pub(crate) struct HostSlice {
    pub direction: Direction,
    pub format: Format,
    pub addr: Addr,
    pub len: usize,
}

impl HostSlice {
    /// How to stage it, or `None` if the driver is to make the copy, which is then one of bytes.
    #[inline]
    pub(crate) fn plan(&self, device: &DeviceState, timeline: &Timeline) -> Result<Option<Plan>> {
        let Thresholds { longest_write, longest_lone_write, .. } = device.thresholds;
        let is_lone =
            || self.len <= longest_lone_write && timeline.has_completed(timeline.issued());
        let is_short = self.direction == Direction::Up && (self.len <= longest_write || is_lone());
        if self.format == Format::Bytes && (is_short || !self.gains_by_staging(device, timeline)?) {
            return Ok(None);
        }
        let (unit, host_unit) = (self.format.device_size(), self.format.host_size());
        let is_shared = self.direction == Direction::Up || self.len * host_unit >= LONG;
        let threads = if is_shared { device.threads() } else { 0 };
        let plan = Plan::new(self.len, unit, host_unit, threads);
        Ok(Some(match self.direction {
            Direction::Up if self.format == Format::Bytes => plan.for_a_slice(),
            Direction::Up => plan,
            _ if !is_shared => plan,
            Direction::Down => plan.for_a_download(),
            Direction::DownToFresh => plan.for_fresh_pages(self.addr, host_unit),
        }))
    }

    /// Whether it is a short download, whose chunks are pinned though an upload's would not be.
    pub(crate) fn bounces(&self, device: &DeviceState) -> bool {
        let bytes = self.len * self.format.device_size();
        self.direction != Direction::Up && bytes <= device.thresholds.longest_bounce
    }

    fn gains_by_staging(&self, device: &DeviceState, timeline: &Timeline) -> Result<bool> {
        if !blocking::is_allowed() || device.pinned.limit() < self.len.min(LONG) {
            return Ok(false);
        }
        if self.direction == Direction::Up && device.thresholds.writes_wait {
            // The driver copies pinned memory as it is, but that has to be waited for.
            let would_wait = || self.len <= QUOTA && timeline.queue().is_busy();
            return Ok(self.len <= SHORT || !self.is_pinned(timeline)? || would_wait());
        }
        if self.bounces(device) {
            return Ok(self.len <= TINY || !self.is_pinned(timeline)?);
        }
        let needed = match self.direction {
            // What runs on the simulated device is the same on every machine.
            _ if timeline.driver().simulator().is_some() => 0,
            Direction::Up => THREADS_TO_UPLOAD,
            Direction::Down => THREADS_TO_DOWNLOAD,
            Direction::DownToFresh => THREADS_FOR_FRESH_PAGES,
        };
        Ok(self.len >= LONG && device.threads() >= needed && !self.is_pinned(timeline)?)
    }

    /// Whether the link can reach all of its bytes as they are.
    fn is_pinned(&self, timeline: &Timeline) -> Result<bool> {
        let Some(pinning) = timeline.driver().pinning() else { return Ok(false) };
        let mut at = self.addr;
        while at.offset < self.addr.offset + self.len {
            let Some(range) = pinning.pinned_range(at)? else { return Ok(false) };
            at.offset = range.end;
        }
        Ok(true)
    }

    /// Moves a range of its units to or from a buffer in the device's format.
    ///
    /// # Safety
    /// The range is within it and fits the buffer. Whichever side is written is aligned, and nothing
    /// else is using either in conflict.
    pub(crate) unsafe fn translate(&self, range: Range<usize>, buffer: Addr, plan: &Plan) {
        let user = self.addr.add(range.start * self.format.host_size()).as_ptr::<u8>();
        let (buffer, len) = (buffer.as_ptr::<u8>(), range.len());
        // SAFETY: the caller's promise. Bytes are copied untyped, so they may be padding.
        unsafe {
            match (self.format, self.direction) {
                (Format::Bytes, Direction::Up) if plan.is_uncached(range.start) => {
                    uncached::copy(user, buffer, len)
                }
                (Format::Bytes, Direction::Up) => ptr::copy_nonoverlapping(user, buffer, len),
                (Format::Bytes, _) => ptr::copy_nonoverlapping(buffer, user, len),
                (Format::Numbers { host, device }, Direction::Up) => {
                    element::convert(buffer, device, user, host, len)
                }
                (Format::Numbers { host, device }, _) => {
                    element::convert(user, host, buffer, device, len)
                }
            }
        }
    }
}

/// [`Queue::write`](crate::backend::Queue::write), where `dst` may span several registrations.
///
/// # Safety
/// As for that. Some of the copy may have been enqueued if this fails.
#[inline]
pub(crate) unsafe fn write(timeline: &Timeline, dst: Addr, src: &RawBytes) -> Result<()> {
    // SAFETY: each piece is within the range that the caller vouches for.
    for_each_piece(timeline, &[dst], src.len(), |at, bytes| unsafe {
        timeline.queue().write(dst.add(at), &src[at..][..bytes])
    })
}

/// As [`write`], for [`Queue::read`](crate::backend::Queue::read).
///
/// # Safety
/// As for that.
#[inline]
pub(crate) unsafe fn read(timeline: &Timeline, dst: &mut RawBytes, src: Addr) -> Result<()> {
    // SAFETY: each piece is within the range that the caller vouches for.
    for_each_piece(timeline, &[src], dst.len(), |at, bytes| unsafe {
        timeline.queue().read(&mut dst[at..][..bytes], src.add(at))
    })
}

/// Calls `work` on disjoint ranges that cover `0..bytes`, on up to `threads` more if that is long.
pub(crate) fn in_parallel(threads: usize, bytes: usize, work: impl Fn(Range<usize>) + Sync) {
    if bytes < LONG || threads == 0 {
        return work(0..bytes);
    }
    let piece = |start: usize| (start..bytes.min(start + HUGE_PAGE), Addr::default());
    let (mut pieces, count) = ((0..bytes).step_by(HUGE_PAGE).map(piece), bytes.div_ceil(HUGE_PAGE));
    let work = |range, _| {
        work(range);
        Ok(())
    };
    CopyScope::run(threads, &work, |scope| {
        while scope.finished().is_ok_and(|finished| finished < count) {
            scope.offer(pieces.by_ref().take(WINDOW - scope.pending()));
            scope.assist();
        }
    });
}

/// An empty `Vec` with room for `len` values, which are about to be written.
pub(crate) fn new_vec<T>(len: usize) -> Result<Vec<T>> {
    let mut values = Vec::<T>::new();
    let bytes = len.saturating_mul(size_of::<T>());
    values.try_reserve_exact(len).map_err(|_| Error::exhausted(DeviceId::HOST, bytes))?;
    #[cfg(target_os = "linux")]
    if bytes >= LONG {
        // Page faults take longer than the copy, and huge pages need 512 times fewer.
        let start = values.as_mut_ptr().cast::<u8>();
        let skip = start.addr().wrapping_neg() % HUGE_PAGE;
        let whole = (bytes - skip) / HUGE_PAGE * HUGE_PAGE;
        // SAFETY: the pages are within the vector, and the advice changes no contents.
        unsafe { libc::madvise(start.add(skip).cast(), whole, libc::MADV_HUGEPAGE) };
    }
    Ok(values)
}
