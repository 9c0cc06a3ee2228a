//! The process's copying threads. They start on first need, and are never joined. Their own work
//! calls no driver, so it does not matter where exit finds them.
//!
//! Waking one takes as long as copying a mebibyte. So a thread that runs out of work lingers before
//! it sleeps, and the next of a run of short copies finds it awake.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use super::scope::Pieces;
use crate::sys::{
    log,
    sync::{Condvar, Mutex, hint, thread},
};

/// How long a thread looks for more work before it sleeps.
const LINGER: Duration = Duration::from_micros(500);

/// How long an owner sleeps between looks at pieces that are slow, as a disk's are.
const NAP: Duration = Duration::from_micros(50);

pub(super) static COPY_THREADS: CopyThreads = CopyThreads::new();

/// Some threads, and the copies that they can help with. Only a model has any but [`COPY_THREADS`].
pub(super) struct CopyThreads {
    state: Mutex<State>,
    wanted: Condvar,
    // The two counts are only hints, so they are `std`'s in a model too, which keeps it small.
    /// Changes when help is called for, so that threads that linger need not take the lock to look.
    calls: AtomicUsize,
    /// The threads that linger, or have been woken or started, and have yet to join a copy.
    looking: AtomicUsize,
}

struct State {
    copies: Vec<Arc<Pieces>>,
    threads: usize,
    /// The threads that sleep and have not been told to wake, and those that have.
    sleeping: usize,
    waking: usize,
    dismissed: bool,
}

impl State {
    fn join(&self) -> Option<Arc<Pieces>> {
        self.copies.iter().find(|copy| copy.vacancies() > 0).cloned().inspect(|copy| copy.join())
    }
}

impl CopyThreads {
    pub(super) const fn new() -> Self {
        let state =
            State { copies: Vec::new(), threads: 0, sleeping: 0, waking: 0, dismissed: false };
        Self {
            state: Mutex::new(state),
            wanted: Condvar::new(),
            calls: AtomicUsize::new(0),
            looking: AtomicUsize::new(0),
        }
    }

    /// Lets the threads find `copy`.
    pub(super) fn post(&self, copy: &Arc<Pieces>) {
        self.state.lock().copies.push(Arc::clone(copy));
    }

    pub(super) fn withdraw(&self, copy: &Arc<Pieces>) {
        self.state.lock().copies.retain(|posted| !Arc::ptr_eq(posted, copy));
    }

    /// Tells the threads that linger of `copy`, and if they are too few, wakes or starts one more.
    /// None need come: its owner calls again, and does the work itself while it is alone.
    pub(super) fn call_for(&'static self, copy: &Pieces) {
        let vacancies = copy.vacancies();
        if vacancies == 0 {
            return;
        }
        self.calls.fetch_add(1, Relaxed);
        if self.looking.load(Relaxed) >= vacancies {
            return;
        }
        let Some(mut state) = self.state.try_lock() else { return };
        if state.sleeping > 0 {
            self.count_as_waking(&mut state, 1);
            drop(state);
            self.wanted.notify_one();
        } else if state.threads < copy.seats() {
            state.threads += 1;
            self.looking.fetch_add(1, Relaxed);
            drop(state);
            let builder = thread::Builder::new().name("streambox-copy".into());
            if let Err(error) = builder.spawn(move || self.serve()) {
                self.looking.fetch_sub(1, Relaxed);
                self.state.lock().threads -= 1;
                log::debug!("copying with fewer threads: {error}");
            }
        }
    }

    /// Wakes up to `count` threads, less those that are looking already, whether or not there is work.
    pub(super) fn wake(&self, count: usize) {
        let wanted = count.saturating_sub(self.looking.load(Relaxed));
        let Some(mut state) = (wanted > 0).then(|| self.state.try_lock()).flatten() else { return };
        let woken = wanted.min(state.sleeping);
        self.count_as_waking(&mut state, woken);
        drop(state);
        if woken > 0 {
            self.wanted.notify_all();
        }
    }

    /// For `count` of the sleepers, whom the caller notifies once it has let go of the lock.
    fn count_as_waking(&self, state: &mut State, count: usize) {
        (state.sleeping, state.waking) = (state.sleeping - count, state.waking + count);
        self.looking.fetch_add(count, Relaxed);
    }

    /// Ends the threads, as a model must.
    #[cfg(all(test, streambox_loom))]
    pub(super) fn dismiss(&self) {
        self.state.lock().dismissed = true;
        self.wanted.notify_all();
    }

    fn serve(&'static self) {
        let mut backoff = Backoff::default();
        loop {
            if let Some(copy) = self.look(&mut backoff) {
                self.looking.fetch_sub(1, Relaxed);
                // Waking a thread is slow, so the threads wake each other, as a tree.
                self.call_for(&copy);
                self.call_for(&copy);
                copy.help(&mut backoff);
                self.looking.fetch_add(1, Relaxed);
            } else if self.sleep() {
                backoff = Backoff::default();
            } else {
                return;
            }
        }
    }

    /// Joins a copy that needs help, unless none does for as long as it lingers.
    fn look(&self, backoff: &mut Backoff) -> Option<Arc<Pieces>> {
        let mut answered = None;
        loop {
            let calls = Some(self.calls.load(Relaxed));
            // Waiting for the lock could put it to sleep.
            if calls != answered
                && let Some(state) = self.state.try_lock()
            {
                match state.join() {
                    None => answered = calls,
                    copy => return copy,
                }
            }
            if !backoff.linger() {
                return None;
            }
        }
    }

    /// Sleeps until it is called for. Gives `false` if it is dismissed.
    fn sleep(&self) -> bool {
        let mut state = self.state.lock();
        state.sleeping += 1;
        self.looking.fetch_sub(1, Relaxed);
        state = self.wanted.wait_while(state, |state| state.waking == 0 && !state.dismissed);
        state.waking = state.waking.saturating_sub(1);
        !state.dismissed
    }
}

/// Pauses in a loop that is waiting for another thread, which may need this core.
#[derive(Default)]
pub(super) struct Backoff {
    tries: u32,
    since: Option<Instant>,
}

impl Backoff {
    /// Pauses briefly. Gives `false` once it has done so for long enough. Loom has no clock, so
    /// there that is once.
    pub(super) fn linger(&mut self) -> bool {
        self.tries = self.tries.wrapping_add(1);
        if cfg!(streambox_loom) {
            thread::yield_now();
            return self.tries == 1;
        }
        if self.tries.is_multiple_of(32) {
            thread::yield_now();
        } else {
            (0..16).for_each(|_| hint::spin_loop());
        }
        self.since.get_or_insert_with(Instant::now).elapsed() < LINGER
    }

    /// Pauses briefly at first, and then sleeps.
    pub(super) fn pause(&mut self) {
        if !self.linger() && !cfg!(streambox_loom) {
            std::thread::sleep(NAP);
        }
    }
}
