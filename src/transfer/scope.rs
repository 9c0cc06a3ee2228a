//! Hands the pieces of one copy to whichever threads are free, in order and without a lock.
//!
//! Pieces are numbered as they are offered, and a thread claims the next by advancing a count. Each
//! is described in a slot of a ring, which the owner writes again only after it has seen it done.

use std::{
    any::Any,
    mem,
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::{
        Arc,
        atomic::Ordering::{Acquire, Relaxed, Release},
    },
};

use super::threads::{Backoff, COPY_THREADS, CopyThreads};
use crate::{
    backend::Addr,
    error::Result,
    sys::{
        callback,
        sync::{AtomicBool, AtomicUsize, Mutex},
    },
};

/// How many pieces can be pending. A model has few, so that it uses a slot twice.
pub(super) const WINDOW: usize = if cfg!(streambox_loom) { 2 } else { 64 };

/// With this many threads helping, the owner does better to keep them supplied than to copy.
const ENOUGH_HELP: usize = 5;

/// What the count of claimed pieces becomes when no more may begin.
const CLOSED: usize = usize::MAX;

/// The host's step of a copy, for a range of its units and the buffer that holds those. It may fail
/// or panic.
pub(crate) type Work<'a> = dyn Fn(Range<usize>, Addr) -> Result<()> + Sync + 'a;

/// How a piece ended.
type Outcome = Result<Result<()>, Box<dyn Any + Send>>;

#[derive(Default)]
#[repr(align(64))]
struct PieceSlot {
    start: AtomicUsize,
    end: AtomicUsize,
    buffer: AtomicUsize,
    done: AtomicBool,
    failed: AtomicBool,
}

/// What a [`CopyScope`] shares with the threads.
pub(super) struct Pieces {
    /// Called only for a piece that has been claimed. The scope outlives that, and borrows this.
    work: *const Work<'static>,
    slots: [PieceSlot; WINDOW],
    offered: AtomicUsize,
    claimed: AtomicUsize,
    /// By the number of the piece.
    failures: Mutex<Vec<(usize, Outcome)>>,
    /// How many threads may help, and how many do.
    seats: usize,
    present: AtomicUsize,
}

// SAFETY: `work` is a shared reference to something `Sync`, and the rest is `Send` and `Sync`.
unsafe impl Send for Pieces {}
// SAFETY: as above.
unsafe impl Sync for Pieces {}

impl Pieces {
    pub(super) fn seats(&self) -> usize {
        self.seats
    }

    /// How many more threads would find both a seat and a piece.
    pub(super) fn vacancies(&self) -> usize {
        let unclaimed = self.offered.load(Relaxed).saturating_sub(self.claimed.load(Relaxed));
        unclaimed.min(self.seats.saturating_sub(self.present.load(Relaxed)))
    }

    pub(super) fn join(&self) {
        self.present.fetch_add(1, Relaxed);
    }

    /// Works, after joining, until the scope ends or pieces stop coming. Then leaves.
    pub(super) fn help(&self, backoff: &mut Backoff) {
        while self.claimed.load(Relaxed) != CLOSED {
            if self.work_once() {
                *backoff = Backoff::default();
            } else if !backoff.linger() {
                break;
            }
        }
        self.present.fetch_sub(1, Relaxed);
    }

    /// Does the next piece. Gives whether there was one.
    fn work_once(&self) -> bool {
        let offered = self.offered.load(Acquire);
        let claim = |piece: usize| (piece < offered).then(|| piece + 1);
        let Ok(piece) = self.claimed.fetch_update(Relaxed, Relaxed, claim) else { return false };
        let slot = &self.slots[piece % WINDOW];
        let range = slot.start.load(Relaxed)..slot.end.load(Relaxed);
        let buffer = Addr { buffer: 0, offset: slot.buffer.load(Relaxed) };
        // SAFETY: this thread has claimed the piece, so the scope is alive until it is done.
        let outcome = catch_unwind(AssertUnwindSafe(|| unsafe { (*self.work)(range, buffer) }));
        if !matches!(outcome, Ok(Ok(()))) {
            self.failures.lock().push((piece, outcome));
            slot.failed.store(true, Relaxed);
        }
        slot.done.store(true, Release);
        true
    }
}

/// The owner's side of a copy that threads share.
pub(super) struct CopyScope {
    threads: &'static CopyThreads,
    pieces: Arc<Pieces>,
    offered: usize,
    finished: usize,
    backoff: Backoff,
}

impl CopyScope {
    /// Calls `lead` with a scope in which up to `seats` more threads do `work` on the pieces that it
    /// offers. Pieces that have not begun when it returns or unwinds are dropped.
    pub(super) fn run<R>(seats: usize, work: &Work<'_>, lead: impl FnOnce(&mut Self) -> R) -> R {
        Self::run_in(&COPY_THREADS, seats, work, lead)
    }

    /// As [`run`](Self::run), with the given threads.
    pub(super) fn run_in<R>(
        threads: &'static CopyThreads,
        seats: usize,
        work: &Work<'_>,
        lead: impl FnOnce(&mut Self) -> R,
    ) -> R {
        let pieces = Arc::new(Pieces {
            // SAFETY: only the lifetime changes. The scope is dropped before this function returns,
            // and that waits for every call of `work` to end.
            work: unsafe { mem::transmute::<*const Work<'_>, *const Work<'static>>(work) },
            slots: std::array::from_fn(|_| PieceSlot::default()),
            offered: 0.into(),
            claimed: 0.into(),
            failures: Mutex::default(),
            seats,
            present: 0.into(),
        });
        threads.post(&pieces);
        lead(&mut Self { threads, pieces, offered: 0, finished: 0, backoff: Backoff::default() })
    }

    /// How many pieces have been offered, and have not been seen [finished](Self::finished).
    pub(super) fn pending(&self) -> usize {
        self.offered - self.finished
    }

    /// Offers pieces, for which the [`WINDOW`] has room. Gives how many have been offered in all.
    pub(super) fn offer(&mut self, pieces: impl Iterator<Item = (Range<usize>, Addr)>) -> usize {
        for (range, buffer) in pieces {
            assert!(self.pending() < WINDOW);
            let slot = &self.pieces.slots[self.offered % WINDOW];
            slot.start.store(range.start, Relaxed);
            slot.end.store(range.end, Relaxed);
            slot.buffer.store(buffer.offset, Relaxed);
            slot.done.store(false, Relaxed);
            self.offered += 1;
        }
        self.pieces.offered.store(self.offered, Release);
        self.call_for_help();
        self.offered
    }

    /// How many pieces are done, with all before them. The first that failed gives its error here,
    /// or its panic, whichever thread did it.
    pub(super) fn finished(&mut self) -> Result<usize> {
        while self.pending() > 0 {
            let (piece, slot) = (self.finished, &self.pieces.slots[self.finished % WINDOW]);
            if !slot.done.load(Acquire) {
                break;
            }
            (self.finished, self.backoff) = (piece + 1, Backoff::default());
            if slot.failed.load(Relaxed) {
                let failure = self.pieces.failures.lock().extract_if(.., |it| it.0 == piece).next();
                failure
                    .map_or(Ok(()), |(_, it)| it.unwrap_or_else(|panic| resume_unwind(panic)))?;
            }
        }
        Ok(self.finished)
    }

    pub(super) fn call_for_help(&self) {
        self.threads.call_for(&self.pieces);
    }

    /// Has a thread awake for each seat, if there are so many, however few the pieces are.
    pub(super) fn fill_seats(&self) {
        self.threads.wake(self.pieces.seats.saturating_sub(self.pieces.present.load(Relaxed)));
    }

    /// Spends a moment on the work: calls for help, and does a piece or else pauses.
    pub(super) fn take_part(&mut self) {
        self.call_for_help();
        if !self.pieces.work_once() {
            self.backoff.pause();
        }
    }

    /// As [`take_part`](Self::take_part), but does a piece only if help is short. For pieces so slow
    /// that the others could run out of work meanwhile.
    pub(super) fn assist(&mut self) {
        if self.pieces.present.load(Relaxed) < ENOUGH_HELP {
            return self.take_part();
        }
        self.call_for_help();
        self.backoff.pause();
    }
}

impl Drop for CopyScope {
    fn drop(&mut self) {
        let begun = self.pieces.claimed.swap(CLOSED, Relaxed);
        for piece in self.finished..begun {
            while !self.pieces.slots[piece % WINDOW].done.load(Acquire) {
                self.backoff.pause();
            }
        }
        self.threads.withdraw(&self.pieces);
        // A panic's payload is users' code.
        let unseen = mem::take(&mut *self.pieces.failures.lock());
        unseen.into_iter().for_each(|failure| _ = callback::catch(|| drop(failure)));
    }
}
