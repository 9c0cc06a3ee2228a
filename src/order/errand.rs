//! Counts what a `synchronize` may have to attend to after its wait.
//!
//! There is seldom anything, and looking in each place takes some twenty atomic operations. So
//! whatever is left in one of those places holds an [`Errand`].

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

static OUTSTANDING: AtomicUsize = AtomicUsize::new(0);

/// Counted, for the whole process, until it is dropped.
pub(crate) struct Errand(());

impl Errand {
    pub(crate) fn new() -> Self {
        OUTSTANDING.fetch_add(1, Relaxed);
        Self(())
    }

    /// True if one that was made before this call, by any thread, has yet to be dropped.
    #[inline]
    pub(crate) fn any() -> bool {
        OUTSTANDING.load(Relaxed) != 0
    }
}

impl Drop for Errand {
    fn drop(&mut self) {
        OUTSTANDING.fetch_sub(1, Relaxed);
    }
}
