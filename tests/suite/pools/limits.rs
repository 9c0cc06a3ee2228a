//! What fits under a limit or in the device, and what counts against a pool.

use std::thread;

use fastrand::Rng;
use streambox::{AsyncAllocator, Device, Error, Strategy};

use super::{Bytes, take, take_all};
use crate::harness::{
    CACHING, CUDA, Case, Fixture, GIB, KIB, MIB, Outcome, SIMULATED, WITH_KERNELS, assert_error,
    assert_same, case, skip,
};

pub fn cases() -> Vec<Case> {
    vec![
        case(a_small_array_keeps_no_large_chunk_of_a_small_device).on(SIMULATED).one_seed(),
        case(a_small_array_keeps_no_large_chunk_of_the_card).on(CUDA).huge(),
        case(a_server_admitted_to_most_of_its_limit_never_fails).under(CACHING).one_seed(),
        case(whole_chunks_of_many_close_sizes_serve_again).under(&[Strategy::Cached]).one_seed(),
        case(the_drivers_count_comes_back_to_the_limit).on(CUDA).exclusive(),
        case(a_limit_that_refuses_leaves_other_pools_alone).on(SIMULATED).under(CACHING),
        case(a_lower_limit_gives_memory_back_and_keeps_live_arrays),
        case(a_limit_may_change_while_threads_allocate).on(WITH_KERNELS).one_seed(),
        case(scratch_is_the_arrays_pools).on(SIMULATED).one_seed(),
        case(a_full_pool_still_has_scratch).one_seed(),
        case(an_array_that_comes_back_returns_to_its_pool).one_seed(),
    ]
}

fn keep_a_small_array_between_large_ones(fx: &Fixture, total: usize) -> Outcome {
    let large = total / 5 * 3;
    drop(take(&fx.pool, &fx.stream, large)?);
    let small = take_all(&fx.pool, &fx.stream, [2 * MIB, 100])?;
    drop(take(&fx.pool, &fx.stream, large)?);
    drop((take(&fx.pool, &fx.stream, total / 5 * 4)?, small));
    Ok(fx.pool.trim()?)
}

fn a_small_array_keeps_no_large_chunk_of_a_small_device(fx: &Fixture) -> Outcome {
    fx.simulator().set_capacity(128 * MIB);
    keep_a_small_array_between_large_ones(fx, 128 * MIB)
}

fn a_small_array_keeps_no_large_chunk_of_the_card(fx: &Fixture) -> Outcome {
    keep_a_small_array_between_large_ones(fx, fx.device.memory_info()?.total.unwrap())
}

fn a_server_admitted_to_most_of_its_limit_never_fails(fx: &Fixture) -> Outcome {
    if fx.device.memory_info()?.total.is_some_and(|total| total < GIB) {
        return skip("the device is smaller than the limit");
    }
    let (pool, streams) = (fx.pool_builder().limit(GIB).build()?, fx.streams::<4>()?);
    let (mut rng, mut arrays, mut live) = (Rng::with_seed(fx.seed), Vec::<Bytes>::new(), 0);
    for _ in 0..2000 {
        let bytes = rng.usize(144 * KIB..=18 * MIB);
        live += bytes;
        while live > GIB / 10 * 9 {
            live -= arrays.swap_remove(rng.usize(..arrays.len())).len();
        }
        arrays.push(take(&pool, &streams[rng.usize(..4)], bytes)?);
    }
    assert!(pool.stats().peak_reserved_bytes <= GIB);
    Ok(())
}

/// More of them than a bin keeps in order.
fn whole_chunks_of_many_close_sizes_serve_again(fx: &Fixture) -> Outcome {
    let pool = fx.pool_builder().limit(64 * MIB).build()?;
    let mut sizes = Vec::from_iter((0..24).map(|n| 2 * MIB + (n + 1) * 2 * KIB));
    for round in 0..10 {
        Rng::with_seed(round).shuffle(&mut sizes);
        drop(take_all(&pool, &fx.stream, sizes.iter().copied())?);
    }
    assert!(pool.stats().peak_reserved_bytes <= 64 * MIB);
    Ok(())
}

fn the_drivers_count_comes_back_to_the_limit(fx: &Fixture) -> Outcome {
    if !fx.has_pools() {
        return skip("only the driver's pools have a count");
    }
    let pool = fx.pool_builder().limit(512 * MIB).build()?;
    for mib in (20..=500).step_by(20) {
        drop(AsyncAllocator::<u8>::with_pool(&fx.stream, &pool)?.zeroed(mib * MIB)?);
    }
    fx.stream.synchronize()?;
    assert!(pool.stats().driver_reserved_bytes.unwrap() <= 544 * MIB, "{:?}", pool.stats());
    Ok(())
}

/// Under `Mapped` the limit has room for the bytes, but not for their page.
fn a_limit_that_refuses_leaves_other_pools_alone(fx: &Fixture) -> Outcome {
    drop(take(&fx.pool, &fx.stream, 8 * MIB)?);
    fx.stream.synchronize()?;
    let pool = fx.pool_builder().limit(3 * MIB).build()?;
    let _first = take(&pool, &fx.stream, 2 * MIB)?;
    assert_eq!(take(&pool, &fx.stream, 100).is_err(), fx.strategy == Strategy::Mapped);
    assert_eq!(fx.pool.stats().reserved_bytes, 8 * MIB);
    Ok(())
}

fn a_lower_limit_gives_memory_back_and_keeps_live_arrays(fx: &Fixture) -> Outcome {
    let kept = fx.alloc::<u8>().filled(16 * MIB, 7)?;
    drop(take(&fx.pool, &fx.device.new_stream()?, 32 * MIB)?);
    fx.pool.set_limit(24 * MIB)?;
    assert!(fx.pool.stats().reserved_bytes <= 24 * MIB, "{:?}", fx.pool.stats());
    assert_error!(take(&fx.pool, &fx.stream, 10 * MIB), Error::OutOfMemory { limit, .. }
        if limit == Some(24 * MIB));

    fx.pool.set_limit(MIB)?;
    assert_error!(take(&fx.pool, &fx.stream, 1), Error::OutOfMemory { .. });
    assert_eq!(kept.read(16 * MIB - 1)?, 7);

    fx.pool.set_limit(usize::MAX)?;
    assert_eq!(take(&fx.pool, &fx.stream, 32 * MIB)?.len(), 32 * MIB);
    Ok(())
}

/// The lowest limit leaves room for both threads.
fn a_limit_may_change_while_threads_allocate(fx: &Fixture) -> Outcome {
    let work = |value: u8| {
        let bytes = fx.alloc_on(&fx.device.new_stream()?);
        (1..100).try_for_each(|n| {
            bytes.filled(n * 40 * KIB, value)?.read(n).map(|seen| assert_eq!(seen, value))
        })
    };
    thread::scope(|scope| {
        let threads = [1, 2].map(|value| scope.spawn(move || work(value)));
        for mib in [24, 64, 32].into_iter().cycle() {
            fx.pool.set_limit(mib * MIB)?;
            if threads.iter().all(|thread| thread.is_finished()) {
                break;
            }
        }
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })?;
    Ok(())
}

/// Converts an upload into an array of `len` floats, and shifts it by one. Both need scratch.
fn use_scratch(floats: &AsyncAllocator<f32>, len: usize) -> Outcome {
    let source = Vec::from_iter((0..len).map(|i| (i % 251) as u8));
    let mut array = floats.upload_converted(&source)?;
    array.copy_within(1.., 0)?;
    let expected = Vec::from_iter(source[1..].iter().map(|&byte| f32::from(byte)));
    assert_same(&array.slice(..len - 1).to_vec()?, &expected, "the shifted array");
    Ok(())
}

fn scratch_is_the_arrays_pools(fx: &Fixture) -> Outcome {
    // The second limit leaves less than the array's size.
    for limit in [16 * MIB, 6 * MIB] {
        let pool = fx.pool_builder().limit(limit).build()?;
        use_scratch(&AsyncAllocator::with_pool(&fx.stream, &pool)?, MIB)?;
        assert!(pool.stats().allocations >= 3, "{:?}", pool.stats());
    }
    assert_eq!(fx.device.pool().stats().allocations, 0);
    Ok(())
}

fn a_full_pool_still_has_scratch(fx: &Fixture) -> Outcome {
    let pool = fx.pool_builder().limit(4 * MIB).build()?;
    use_scratch(&AsyncAllocator::with_pool(&fx.stream, &pool)?, MIB)?;
    assert_eq!(pool.stats().peak_reserved_bytes, 4 * MIB);
    Ok(())
}

fn an_array_that_comes_back_returns_to_its_pool(fx: &Fixture) -> Outcome {
    let mut array = fx.alloc().filled(1000, 7u32)?;
    array.move_to(&Device::simulated(fx.seed)?.new_stream()?)?;
    assert_eq!(fx.pool.stats().live_bytes, 0);
    array.move_to(&fx.stream)?;
    assert_eq!((fx.pool.stats().live_bytes, array.to_vec()?), (4000, vec![7; 1000]));
    Ok(())
}
