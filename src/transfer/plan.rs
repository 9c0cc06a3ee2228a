//! How a staged transfer is cut up: into *chunks*, each one copy on the link, and those into
//! *pieces*, each one thread's work on the host.
//!
//! The link idles for about 4 µs between copies, so only chunks of several mebibytes fill it. Pieces
//! are short, so that all threads work on the oldest chunk and it leaves soon.

use std::{iter, ops::Range};

use super::{in_flight::QUOTA, scope::WINDOW};
use crate::backend::Addr;

pub(super) const HUGE_PAGE: usize = 2 << 20;

/// Below this many bytes of the host's work, one thread is done before others could share it.
const SHARE_FROM: usize = 256 << 10;
/// From there on, each this many are worth a thread.
const BYTES_PER_THREAD: usize = 128 << 10;

const SMALLEST_PIECE: usize = 64 << 10;
const LARGEST_PIECE: usize = 256 << 10;

/// A chunk is a quarter of the transfer, so that the host and the link overlap, but within these
/// sizes for each thread. The chunks of one or two threads then stay in their caches.
const SMALLEST_SHARE: usize = 256 << 10;
const LARGEST_SHARE: usize = 1 << 20;
const LARGEST_CHUNK: usize = 4 << 20;

/// A download to a slice has at least so many chunks.
const FEWEST_CHUNKS_DOWN: usize = 8;

/// What a transfer holds if it is too long for the quota, and so has to wait for its stream anyway.
const WORKING_SET: usize = 32 << 20;

/// So many threads keep far enough ahead of the link that a long upload has left their own caches, for
/// the one that they share, when it is read.
const THREADS_TO_KEEP_AHEAD: usize = 12;

/// So many threads read a file faster than the link reads their caches.
const THREADS_TO_COPY_TWICE: usize = 3;

/// The link reads about this much of a long upload after the threads have gone to sleep.
const UNCACHED_TAIL: usize = 16 << 20;

/// From here on, a slice arrives sooner if it is written to memory than if the link reads a core's cache.
const UNCACHED_FROM: usize = 64 << 10;

/// A disk reads shorter pieces more slowly.
const DISK_PIECE: usize = 1 << 20;

/// Sizes are in the transfer's units, unless they say otherwise.
#[derive(Clone, Copy)]
pub(crate) struct Plan {
    len: usize,
    /// The bytes of a unit in a chunk. Not 0.
    pub(super) unit: usize,
    /// The bytes that the host reads or writes outside the chunks.
    pub(super) host_bytes: usize,
    /// How many threads help the caller.
    pub(super) threads: usize,
    /// The most bytes that it and the stream's earlier uploads hold together.
    pub(super) limit: usize,
    pub(super) is_from_a_disk: bool,
    /// How much of its end is written past the cache.
    uncached: usize,
    /// At most half a [`WINDOW`] of pieces.
    chunk: usize,
    piece: usize,
    /// How much shorter the first chunk and the first piece are.
    skew: usize,
}

impl Plan {
    /// For `len` units, which have `unit` bytes on the device and `host_unit` on the host, and for up
    /// to `threads` beside the caller.
    pub(crate) fn new(len: usize, unit: usize, host_unit: usize, threads: usize) -> Self {
        let (len, unit) = if unit == 0 { (0, 1) } else { (len, unit) };
        let (bytes, host_bytes) = (len * unit, len.saturating_mul(host_unit));
        let worthwhile = if host_bytes < SHARE_FROM { 0 } else { host_bytes / BYTES_PER_THREAD };
        let threads = threads.min(worthwhile);
        let workers = threads + 1;
        let piece = (bytes / workers / 2).clamp(SMALLEST_PIECE, LARGEST_PIECE).next_power_of_two();
        let share = (bytes / workers / 4).clamp(SMALLEST_SHARE, LARGEST_SHARE);
        let chunk = (share * workers).next_power_of_two().min(LARGEST_CHUNK);
        let piece = (piece / unit).max(1);
        let chunk = (chunk / unit / piece).clamp(1, WINDOW / 2) * piece;
        let limit = if bytes <= QUOTA { QUOTA } else { WORKING_SET };
        let (is_from_a_disk, uncached, skew) = (false, 0, 0);
        Self { len, unit, host_bytes, threads, limit, is_from_a_disk, uncached, chunk, piece, skew }
    }

    /// For the upload of a slice's bytes.
    pub(super) fn for_a_slice(self) -> Self {
        let keeps_ahead = self.len > QUOTA && self.threads >= THREADS_TO_KEEP_AHEAD;
        let uncached = match self.len {
            ..UNCACHED_FROM => 0,
            _ if keeps_ahead => UNCACHED_TAIL,
            all => all,
        };
        Self { uncached, ..self }
    }

    /// For a download to a slice, whose threads have nothing to do until its first chunk is there.
    /// Shortened chunks have the smallest pieces, so that many threads still share each.
    pub(super) fn for_a_download(self) -> Self {
        let (longest, piece) = (self.len / FEWEST_CHUNKS_DOWN, (SMALLEST_PIECE / self.unit).max(1));
        if self.chunk <= longest {
            return self;
        }
        Self { chunk: (longest / piece).clamp(1, WINDOW / 2) * piece, piece, ..self }
    }

    /// For a cached file. Only a second copy gets its bytes past the cache, so that takes more to pay.
    pub(super) fn for_a_file(self) -> Self {
        let is_worthwhile = (THREADS_TO_COPY_TWICE..THREADS_TO_KEEP_AHEAD).contains(&self.threads);
        Self { uncached: if self.len > QUOTA && is_worthwhile { usize::MAX } else { 0 }, ..self }
    }

    /// For a source whose every read waits for a disk.
    pub(super) fn for_a_disk(self) -> Self {
        Self { piece: self.piece.max(DISK_PIECE / self.unit), is_from_a_disk: true, ..self }
    }

    /// For a source or sink that only the caller can use.
    pub(crate) fn unshared(self) -> Self {
        Self { host_bytes: self.host_bytes, ..Self::new(self.len, self.unit, self.unit, 0) }
    }

    /// For a download to memory at `host` that may have no pages yet. Each thread gets whole huge
    /// pages, since two that fault on one would both clear it.
    pub(super) fn for_fresh_pages(self, host: Addr, host_unit: usize) -> Self {
        let (piece, skew) = (HUGE_PAGE / host_unit, host.offset % HUGE_PAGE / host_unit);
        let threads = self.threads.min(WORKING_SET / HUGE_PAGE);
        Self { threads, limit: WORKING_SET, chunk: piece, piece, skew, ..self }
    }

    pub(super) fn chunks(self) -> impl Iterator<Item = Range<usize>> {
        self.cut(0..self.len, self.chunk)
    }

    /// The pieces of a chunk that is at `buffer`, and where each is.
    pub(super) fn pieces(
        self,
        chunk: Range<usize>,
        buffer: Addr,
    ) -> impl Iterator<Item = (Range<usize>, Addr)> {
        let place = move |start: usize| buffer.add((start - chunk.start) * self.unit);
        self.cut(chunk.clone(), self.piece).map(move |piece| (piece.clone(), place(piece.start)))
    }

    /// Whether the piece that begins at `start` is written past the cache.
    pub(super) fn is_uncached(self, start: usize) -> bool {
        start >= self.len.saturating_sub(self.uncached)
    }

    /// Whether the threads would soon run out of work, with so many pieces pending.
    pub(super) fn wants_a_chunk(self, pending: usize) -> bool {
        pending <= (2 * self.threads + 1).min(WINDOW / 2)
    }

    fn cut(self, mut range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
        iter::from_fn(move || {
            let part =
                range.start..range.end.min(range.start + size - (range.start + self.skew) % size);
            range.start = part.end;
            (!part.is_empty()).then_some(part)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_cover_every_unit_once_and_fit_the_window() {
        let mut rng = fastrand::Rng::with_seed(0);
        for _ in 0..3000 {
            let unit = rng.choice([1, 2, 8, 12, 1000, 40_000, 70_000, 5 << 20]).unwrap();
            let len = (rng.usize(..1 << 27) >> rng.usize(..16)) / unit + 1;
            let mut plan = Plan::new(len, unit, unit << rng.usize(..3), rng.usize(..=32));
            if unit <= 8 && rng.bool() {
                plan =
                    plan.for_fresh_pages(Addr { buffer: 0, offset: rng.usize(..1 << 30) * 8 }, 8);
            }
            plan = if rng.u8(..5) == 0 { plan.for_a_download() } else { plan };
            plan = if rng.u8(..5) == 0 { plan.for_a_disk() } else { plan };
            let mut next = 0;
            for chunk in plan.chunks() {
                let pieces = Vec::from_iter(plan.pieces(chunk.clone(), Addr::default()));
                assert!(
                    pieces.len() <= WINDOW / 2 && chunk.len() * unit <= LARGEST_CHUNK.max(unit)
                );
                for (piece, at) in pieces {
                    assert_eq!((piece.start, at.offset), (next, (next - chunk.start) * unit));
                    next = piece.end;
                }
                assert_eq!(next, chunk.end);
            }
            assert_eq!(next, len);
        }
    }

    #[test]
    fn slice_is_uncached_unless_it_is_short_or_many_threads_are_far_from_its_end() {
        let first_and_last = |len, threads| {
            let plan = Plan::new(len, 1, 1, threads).for_a_slice();
            [plan.is_uncached(0), plan.is_uncached(len - 1)]
        };
        assert_eq!(first_and_last(UNCACHED_FROM - 1, 14), [false, false]);
        assert_eq!(first_and_last(QUOTA, 14), [true, true]);
        assert_eq!(first_and_last(1 << 30, 2), [true, true]);
        assert_eq!(first_and_last(1 << 30, 14), [false, true]);
    }
}
