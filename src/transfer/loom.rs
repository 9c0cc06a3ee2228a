//! Loom models of the copying threads. A buffer is a cell, whose races loom reports.

use std::ops::Range;

use loom::{cell::UnsafeCell, thread};

use super::{scope::CopyScope, threads::CopyThreads};
use crate::{
    backend::{
        Addr,
        mock::{self, race},
    },
    error::{Error, Result},
};

/// Staging memory, to which the work adds the length of its piece.
#[derive(Default)]
struct Buffers([UnsafeCell<usize>; 2]);

// SAFETY: loom runs one thread at a time, and fails the model if two uses are not ordered.
unsafe impl Sync for Buffers {}

/// Pieces of the given lengths, in the first buffers.
fn pieces(lengths: &[usize]) -> impl Iterator<Item = (Range<usize>, Addr)> {
    lengths.iter().zip(0..).map(|(&len, offset)| (0..len, Addr { buffer: 0, offset }))
}

/// Waits for every piece that has been offered.
fn finish(scope: &mut CopyScope, meanwhile: fn(&mut CopyScope)) -> Result<()> {
    while scope.finished().map(|_| scope.pending() > 0)? {
        meanwhile(scope);
    }
    Ok(())
}

impl Buffers {
    fn replace(&self, buffer: usize, new: impl FnOnce(usize) -> usize) -> usize {
        // SAFETY: as for `Sync`.
        self.0[buffer].with_mut(|value| unsafe { value.replace(new(*value)) })
    }

    fn work(&self, range: Range<usize>, buffer: Addr) -> Result<()> {
        self.replace(buffer.offset, |value| value + range.len());
        Ok(())
    }

    fn with_scope(
        &self,
        threads: &'static CopyThreads,
        seats: usize,
        lead: impl FnOnce(&mut CopyScope),
    ) {
        CopyScope::run_in(threads, seats, &|range, buffer| self.work(range, buffer), lead);
    }

    /// Fills a buffer, has a piece done in it, and checks that it was done once.
    fn round_trip(&self, scope: &mut CopyScope, len: usize, meanwhile: fn(&mut CopyScope)) {
        self.replace(0, |_| 100);
        scope.offer(pieces(&[len]));
        finish(scope, meanwhile).unwrap();
        assert_eq!(self.replace(0, |_| 0), 100 + len);
    }
}

fn model(body: fn(&'static CopyThreads)) {
    model_up_to(2, body);
}

fn model_up_to(preemptions: usize, body: fn(&'static CopyThreads)) {
    mock::model_up_to(preemptions, move |_| {
        let threads = Box::leak(Box::new(CopyThreads::new()));
        body(threads);
        threads.dismiss();
    });
}

/// Leaves the work to the threads, so that the model never ends if none comes.
fn only_call(scope: &mut CopyScope) {
    scope.call_for_help();
    thread::yield_now();
}

#[test]
fn buffer_passes_to_a_thread_and_back_with_its_contents() {
    model(|threads| {
        let buffers = Buffers::default();
        // The third piece is in the slot of the first.
        buffers.with_scope(threads, 1, |scope| {
            (1..=3).for_each(|len| buffers.round_trip(scope, len, only_call));
        });
    });
}

#[test]
fn pieces_that_the_owner_and_a_thread_race_for_are_each_done_once() {
    model(|threads| {
        let buffers = Buffers::default();
        buffers.with_scope(threads, 1, |scope| {
            scope.offer(pieces(&[1, 2]));
            finish(scope, CopyScope::assist).unwrap();
            assert_eq!([0, 1].map(|buffer| buffers.replace(buffer, |_| 0)), [1, 2]);
        });
    });
}

#[test]
fn failure_is_that_of_the_first_piece_whichever_ends_first() {
    model(|threads| {
        let work = |range: Range<usize>, _| Err(Error::invalid(range.len().to_string()));
        let result = CopyScope::run_in(threads, 1, &work, |scope| {
            scope.offer(pieces(&[1, 2]));
            finish(scope, CopyScope::assist)
        });
        assert_eq!(result.unwrap_err().to_string(), "1");
    });
}

#[test]
fn no_work_outlasts_a_scope_that_is_left_early() {
    model(|threads| {
        // Never freed, so that late work is a race for loom to report, and not a crash.
        let buffers: &Buffers = Box::leak(Box::default());
        let work = Box::leak(Box::new(|range, buffer| buffers.work(range, buffer)));
        CopyScope::run_in(threads, 1, work, |scope| {
            scope.offer(pieces(&[1, 1]));
            only_call(scope);
        });
        assert!((0..2).all(|buffer| buffers.replace(buffer, |_| 0) <= 1));
    });
}

#[test]
fn thread_comes_for_the_next_copy_whether_or_not_it_has_gone_to_sleep() {
    model(|threads| {
        let buffers = Buffers::default();
        for len in [1, 2] {
            buffers.with_scope(threads, 1, |scope| buffers.round_trip(scope, len, only_call));
        }
    });
}

#[test]
fn thread_that_another_starts_takes_no_piece_twice() {
    // Three threads that spin have too many orders for more.
    model_up_to(1, |threads| {
        let buffers = Buffers::default();
        buffers.with_scope(threads, 2, |scope| {
            scope.offer(pieces(&[1, 2]));
            finish(scope, CopyScope::assist).unwrap();
            assert_eq!([0, 1].map(|buffer| buffers.replace(buffer, |_| 0)), [1, 2]);
        });
    });
}

#[test]
fn two_owners_share_one_thread() {
    model(|threads| {
        let copy = move || {
            let buffers = Buffers::default();
            buffers.with_scope(threads, 1, |scope| buffers.round_trip(scope, 1, CopyScope::assist));
        };
        race(copy, copy);
    });
}

#[test]
fn thread_that_is_woken_for_no_piece_still_comes_for_the_next() {
    model(|threads| {
        let buffers = Buffers::default();
        buffers.with_scope(threads, 1, |scope| buffers.round_trip(scope, 1, only_call));
        buffers.with_scope(threads, 1, |scope| {
            scope.fill_seats();
            buffers.round_trip(scope, 2, only_call);
        });
    });
}
