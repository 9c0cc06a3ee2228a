//! Keeps a stream's waits apart from its graph launches.
//!
//! Driver 580 forgets a wait that one thread enqueues while another is launching a graph on the same
//! stream, and the work after it then runs too early. So both hold the stream's lock.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use super::sys::{CUstream, STREAM_LEGACY};
use crate::sys::sync::Mutex;

pub(super) type WaitLock = Arc<Mutex<()>>;

/// By handle, since a stream can be wrapped twice, or be known only by that.
#[derive(Default)]
pub(super) struct WaitLocks(Mutex<HashMap<usize, Weak<Mutex<()>>>>);

impl WaitLocks {
    pub(super) fn of(&self, stream: CUstream) -> WaitLock {
        let mut locks = self.0.lock();
        if locks.len() == locks.capacity() {
            locks.retain(|_, lock| lock.strong_count() > 0);
        }
        // The null handle is another name of the legacy stream.
        let known = locks.entry(stream.0.max(STREAM_LEGACY.0)).or_default();
        let lock = known.upgrade().unwrap_or_default();
        *known = Arc::downgrade(&lock);
        lock
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_live_stream_has_one_lock_and_the_dead_are_forgotten() {
        let locks = WaitLocks::default();
        let first = locks.of(CUstream(0));
        for handle in 2..1000 {
            assert!(!Arc::ptr_eq(&first, &locks.of(CUstream(handle))));
        }
        for handle in [CUstream(0), STREAM_LEGACY] {
            assert!(Arc::ptr_eq(&first, &locks.of(handle)));
        }
        assert!(locks.0.lock().len() < 16);
    }
}
