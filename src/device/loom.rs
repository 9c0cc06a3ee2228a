//! Loom models of the warm path, and of memory that passes between streams. The mock device finds
//! the races.

use std::{
    pin::pin,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
};

use super::{ArenaRef, Block, Device, Pool, Stream};
use crate::{
    backend::{
        ALIGN,
        mock::{self, race},
    },
    order::{Access, Mode, loom::operate},
};

/// Runs `body` with a pool and some streams, and then checks that they and their memory have gone.
fn model<const N: usize>(limit: usize, body: fn(Pool, [Stream; N])) {
    model_up_to(2, limit, body);
}

fn model_up_to<const N: usize>(preemptions: usize, limit: usize, body: fn(Pool, [Stream; N])) {
    mock::model_up_to(preemptions, move |driver| {
        let device = Device::new(driver).unwrap();
        let pool = Pool::builder(&device).limit(limit).build().unwrap();
        let streams = std::array::from_fn(|_| device.new_stream().unwrap());
        let cores = streams.each_ref().map(|stream: &Stream| Arc::downgrade(&stream.core));
        let memory = Arc::downgrade(pool.memory());
        body(pool, streams);
        device.synchronize().unwrap();
        assert!(memory.strong_count() == 0 && cores.iter().all(|it| it.strong_count() == 0));
    });
}

const AMPLE: usize = 1 << 30;

/// A new block, and a write of it on `stream`.
fn written(arena: &ArenaRef, stream: &Stream) -> Block {
    let block = arena.allocate(ALIGN).unwrap();
    write(&block, stream);
    block
}

fn write(block: &Block, stream: &Stream) {
    let range = block.addr().offset..block.addr().offset + block.bytes();
    let (home, uses) = (block.arena().stream.timeline(), Some(&block.uses));
    operate(stream.timeline(), Access { home, uses, gate: None, range, mode: Mode::Write });
}

#[test]
fn threads_get_different_blocks_and_each_is_counted() {
    model(AMPLE, |pool, [a]| {
        let arena = ArenaRef::new(&a, &pool);
        // The second is a temporary, whose block waits unmerged for whoever comes first.
        (0..2).for_each(|_| drop(arena.allocate(ALIGN)));
        let other = arena.clone();
        let (x, y) =
            race(move || other.allocate(ALIGN).unwrap(), || arena.allocate(ALIGN).unwrap());
        assert_ne!(x.addr(), y.addr());
        assert_eq!(pool.stats().live_bytes, 2 * ALIGN);
        race(move || drop(x), || drop(y));
        assert_eq!(pool.stats().live_bytes, 0);
    });
}

#[test]
fn context_goes_with_the_last_array_or_the_last_handle_to_its_stream() {
    model(AMPLE, |pool, [a]| {
        let block = ArenaRef::new(&a, &pool).allocate(ALIGN).unwrap();
        let core = Arc::downgrade(&a.core);
        race(move || drop(block), || drop(a));
        assert_eq!(core.strong_count(), 0);
    });
}

#[test]
fn context_goes_with_the_last_array_or_the_last_handle_to_its_pool() {
    model(AMPLE, |pool, [a]| {
        let block = ArenaRef::new(&a, &pool).allocate(ALIGN).unwrap();
        let core = Arc::downgrade(&pool.core);
        race(move || drop(block), || drop(pool));
        assert_eq!(core.strong_count(), 0);
    });
}

#[test]
fn allocator_keeps_the_default_pool_that_is_being_replaced() {
    model(AMPLE, |pool, [a]| {
        let device = a.device().clone();
        let first = device.pool();
        device.set_default_pool(&pool).unwrap();
        drop((ArenaRef::of_default_pool(&a), pool));
        race(
            move || device.set_default_pool(&first),
            || written(&ArenaRef::of_default_pool(&a), &a),
        )
        .0
        .unwrap();
    });
}

#[test]
fn stream_gives_back_its_idle_memory_while_one_without_any_is_synchronized() {
    model(AMPLE, |_, [a, b]| {
        let pool = Pool::builder(a.device()).keep_idle(0).build().unwrap();
        drop(written(&ArenaRef::new(&a, &pool), &a));
        race(
            move || b.synchronize().unwrap(),
            || {
                a.synchronize().unwrap();
                assert_eq!(pool.stats().reserved_bytes, 0);
            },
        );
    });
}

#[test]
fn next_owner_follows_all_that_the_last_one_enqueued() {
    model(AMPLE, |pool, [a, b]| {
        let arena = ArenaRef::new(&a, &pool);
        let block = arena.allocate(ALIGN).unwrap();
        a.timeline().now().hand_over().unwrap();
        race(move || write(&block, &a), || written(&arena, &b));
    });
}

#[test]
fn block_in_use_on_another_stream_is_not_reused() {
    model(AMPLE, |pool, [a, b]| {
        let arena = ArenaRef::new(&a, &pool);
        let block = written(&arena, &b);
        race(move || drop(block), || written(&arena, &a));
    });
}

#[test]
fn block_freed_on_the_strength_of_a_wait_passes_the_wait_on() {
    model(AMPLE, |pool, [a, b, c]| {
        let arena = ArenaRef::new(&a, &pool);
        let block = written(&arena, &b);
        race(
            move || a.wait_for(&b).unwrap(),
            || {
                drop(block);
                written(&arena, &c)
            },
        );
    });
}

#[test]
fn stream_takes_only_what_another_has_finished_with() {
    model(AMPLE, |pool, [a, b]| {
        let (donor, taker) = (ArenaRef::new(&a, &pool), ArenaRef::new(&b, &pool));
        drop(written(&donor, &a));
        race(
            move || drop(written(&donor, &donor.stream)),
            || {
                a.synchronize().unwrap();
                written(&taker, &b)
            },
        );
    });
}

#[test]
fn cache_of_a_dropped_stream_passes_on_after_its_work() {
    // Both threads take so many locks that two preemptions need minutes.
    model_up_to(1, ALIGN, |pool, [a, b]| {
        drop(written(&ArenaRef::new(&a, &pool), &a));
        race(move || drop(a), || written(&ArenaRef::new(&b, &pool), &b));
    });
}

#[test]
fn stream_at_the_limit_waits_for_the_block_that_it_takes() {
    model(2 * ALIGN, |pool, [a, b]| {
        let (donor, taker) = (ArenaRef::new(&a, &pool), ArenaRef::new(&b, &pool));
        // A chunk with a live block cannot go back to the driver, so its free half must be taken.
        let _pinned = donor.allocate(ALIGN).unwrap();
        let block = donor.allocate(ALIGN).unwrap();
        let attempt = || taker.allocate(ALIGN).inspect(|block| write(block, &b));
        let (_, first) = race(move || write(&block, &a), attempt);
        first.or_else(|_| attempt()).unwrap();
    });
}

/// Polls only when it is woken, so loom reports a lost wake as a deadlock.
fn block_on<F: Future>(future: F) -> F::Output {
    #[derive(Default)]
    struct Task(loom::sync::Notify);
    impl Wake for Task {
        fn wake(self: Arc<Self>) {
            self.0.notify();
        }
    }
    let (task, mut future) = (Arc::new(Task::default()), pin!(future));
    let waker = Waker::from(Arc::clone(&task));
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return output;
        }
        task.0.wait();
    }
}

/// Takes all of a pool's memory, and leaves work on it.
fn request(pool: &Pool, stream: &Stream) {
    written(&ArenaRef::new(stream, &block_on(pool.subpool(ALIGN)).unwrap()), stream);
}

#[test]
fn waiter_hears_of_a_free_that_races_its_attempt() {
    model(ALIGN, |pool, [a, b]| {
        let block = written(&ArenaRef::new(&a, &pool), &a);
        race(move || drop(block), || request(&pool, &b));
    });
}

#[test]
fn waiters_take_turns_and_follow_each_others_work() {
    model_up_to(1, ALIGN, |pool, [a, b]| {
        // Loom cannot see the wait for the `OnceLock` that the first one fills.
        drop(pool.try_subpool(ALIGN).unwrap());
        let other = pool.clone();
        race(move || request(&other, &a), || request(&pool, &b));
    });
}

#[test]
fn waiter_that_leaves_passes_its_turn_on() {
    model(ALIGN, |pool, []| {
        let (own, mut first) = (pool.try_subpool(ALIGN).unwrap(), Box::pin(pool.subpool(ALIGN)));
        assert!(first.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
        race(move || drop((own, first)), || block_on(pool.subpool(ALIGN)).unwrap());
    });
}

#[test]
fn use_that_races_a_spill_is_ordered_with_it_or_holds_it_off() {
    model(ALIGN, |pool, [a, b]| {
        let bytes = crate::AsyncAllocator::<u8>::with_pool(&a, &pool).unwrap();
        let (mut array, taker) =
            (bytes.upload(&[0; ALIGN]).unwrap().into_spillable(), ArenaRef::new(&b, &pool));
        let (taken, guard) = race(
            move || taker.allocate(ALIGN).map(|block| write(&block, &b)).is_ok(),
            || {
                let mut guard = array.resident_mut().ok()?;
                guard.upload(&[1; ALIGN]).unwrap();
                Some(guard)
            },
        );
        // Either may find that the other has the only block.
        assert!(guard.as_ref().map_or(taken, |_| pool.stats().spilled_bytes == 0));
        drop(guard);
        drop(array.resident().unwrap());
        assert_eq!((pool.stats().live_bytes, pool.stats().spilled_bytes), (ALIGN, 0));
    });
}
