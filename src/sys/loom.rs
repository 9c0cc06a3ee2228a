//! Loom's mutex and condition variable, in the shape of `std`'s, which can be made in a `const`.

use std::{
    cell::RefCell,
    ops::{Deref, DerefMut},
    sync::{self as real, LazyLock, LockResult, TryLockError, TryLockResult},
    time::Duration,
};

pub(super) use loom::sync::atomic;

thread_local! {
    /// Loom blocks a thread that it paused at `try_lock` for as long as another has the lock, so that
    /// the try succeeds. One that it pauses at this counter can find the lock taken.
    ///
    /// All of a model's threads are one real thread, and share it.
    static TRIES: RefCell<atomic::AtomicUsize> = RefCell::default();
}

/// Each run of a model calls it before it spawns.
pub(crate) fn begin_run() {
    TRIES.set(atomic::AtomicUsize::new(0));
}

/// Loom's lock decides who goes first, so the real one is never contended.
#[derive(Default)]
pub(super) struct Mutex<T>(real::Mutex<T>, LazyLock<loom::sync::Mutex<()>>);

pub(super) struct MutexGuard<'a, T> {
    value: real::MutexGuard<'a, T>,
    turn: loom::sync::MutexGuard<'a, ()>,
    mutex: &'a Mutex<T>,
}

impl<T> Mutex<T> {
    pub(super) const fn new(value: T) -> Self {
        Self(real::Mutex::new(value), LazyLock::new(Default::default))
    }

    fn enter<'a>(&'a self, turn: loom::sync::MutexGuard<'a, ()>) -> MutexGuard<'a, T> {
        MutexGuard { value: self.0.lock().unwrap_or_else(|it| it.into_inner()), turn, mutex: self }
    }

    pub(super) fn lock(&self) -> LockResult<MutexGuard<'_, T>> {
        Ok(self.enter(self.1.lock().unwrap_or_else(|it| it.into_inner())))
    }

    pub(super) fn try_lock(&self) -> TryLockResult<MutexGuard<'_, T>> {
        TRIES.with_borrow(|tries| tries.fetch_add(1, atomic::Ordering::Relaxed));
        self.1.try_lock().map(|turn| self.enter(turn)).map_err(|_| TryLockError::WouldBlock)
    }

    pub(super) fn get_mut(&mut self) -> LockResult<&mut T> {
        self.0.get_mut()
    }

    pub(super) fn into_inner(self) -> LockResult<T> {
        self.0.into_inner()
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

#[derive(Default)]
pub(super) struct Condvar(LazyLock<loom::sync::Condvar>);

impl Condvar {
    pub(super) const fn new() -> Self {
        Self(LazyLock::new(Default::default))
    }

    pub(super) fn notify_one(&self) {
        self.0.notify_one();
    }

    pub(super) fn notify_all(&self) {
        self.0.notify_all();
    }

    pub(super) fn wait_while<'a, T>(
        &self,
        mut guard: MutexGuard<'a, T>,
        mut waiting: impl FnMut(&mut T) -> bool,
    ) -> LockResult<MutexGuard<'a, T>> {
        while waiting(&mut guard) {
            let MutexGuard { value, turn, mutex } = guard;
            drop(value);
            guard = mutex.enter(self.0.wait(turn).unwrap());
        }
        Ok(guard)
    }

    /// Loom has no clock, so no time runs out.
    pub(super) fn wait_timeout_while<'a, T>(
        &self,
        guard: MutexGuard<'a, T>,
        _: Duration,
        waiting: impl FnMut(&mut T) -> bool,
    ) -> LockResult<(MutexGuard<'a, T>, ())> {
        Ok((self.wait_while(guard, waiting).unwrap_or_else(|it| it.into_inner()), ()))
    }
}
