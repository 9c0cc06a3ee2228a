//! The pool: its counts, its limit, and how it gets by when memory is short.

use std::{collections::VecDeque, ptr::null_mut, time::Duration};

use streambox::{AsyncAllocator, Backend, Error, Pool, Result, Strategy};

use crate::harness::{
    CACHING, CUDA, Case, Fixture, GIB, KIB, MIB, MOMENT, Outcome, SIMULATED, WITH_KERNELS,
    assert_error, case,
    libcuda::{Handle, cu},
    rerun,
};
use crate::pools::{Bytes, take};

pub fn cases() -> Vec<Case> {
    vec![
        case(statistics_follow_the_arrays),
        case(trim_keeps_live_arrays_and_gives_back_the_rest),
        // Without the driver's pools, another case's `Device::synchronize` could take over a release.
        case(reserved_bytes_are_constant_after_the_first_round).one_seed().exclusive(),
        case(drivers_default_pool_is_left_alone).on(CUDA).under(&[Strategy::Cached]).child(),
        case(reserve_is_taken_up_front_and_serves_requests).under(CACHING),
        // A wait for the whole device would share the work, and this one might return first.
        case(idle_memory_is_given_back_down_to_keep_idle).under(CACHING).exclusive(),
        case(mapped_is_refused_without_paging).on(SIMULATED).under(&[Strategy::Mapped]),
        case(request_that_just_fits_the_limit_is_served),
        case(cached_blocks_and_queued_frees_make_room_under_the_limit),
        case(cached_blocks_and_queued_frees_make_room_on_the_device).on(SIMULATED),
        case(frees_queued_by_dropped_handles_make_room).on(SIMULATED).many_seeds(),
        case(trim_waits_for_frees_queued_by_a_dropped_stream).on(SIMULATED),
        case(exceeding_the_limit_tells_the_numbers_and_leaks_nothing),
        case(exhausting_the_device_tells_the_numbers_and_leaks_nothing).on(SIMULATED),
        case(asking_for_more_than_the_device_has_is_out_of_memory).provokes().exclusive(),
        case(producer_far_ahead_of_its_consumer_holds_bounded_memory).one_seed(),
        case(|fx| streams_take_turns(fx, 4 * MIB)).named("eight_streams_take_turns_under_a_limit"),
        case(|fx| streams_take_turns(fx, GIB))
            .named("eight_streams_take_turns_at_a_gibibyte")
            .huge(),
        case(most_of_a_small_device_is_served_after_fragmenting).on(SIMULATED).one_seed(),
        case(most_of_the_card_is_served_after_fragmenting).on(CUDA).huge().provokes(),
        case(suite_passes_without_the_drivers_pools)
            .on(WITH_KERNELS)
            .under(&[Strategy::Cached, Strategy::Direct])
            // Two processes take turns on a GPU, and every wait of either then takes milliseconds.
            .exclusive()
            .child(),
    ]
}

fn statistics_follow_the_arrays(fx: &Fixture) -> Outcome {
    let [other] = fx.streams()?;
    let (a, b) = (fx.alloc::<u32>().zeroed(1000)?, fx.alloc_on::<u8>(&other).zeroed(3 * MIB)?);
    let full = fx.pool.stats();
    assert_eq!((full.live_bytes, full.live_arrays), (4000 + 3 * MIB, 2));
    assert!(full.reserved_bytes >= full.live_bytes && full.driver_allocations > 0, "{full:?}");

    drop(b);
    let less = fx.pool.stats();
    assert_eq!((less.live_bytes, less.live_arrays, less.allocations, less.frees), (4000, 1, 2, 1));
    assert_eq!(
        (less.peak_live_bytes, less.peak_reserved_bytes),
        (full.live_bytes, full.reserved_bytes)
    );
    if fx.strategy != Strategy::Direct {
        assert!((3 * MIB..=less.reserved_bytes).contains(&less.largest_free_bytes), "{less:?}");
    }

    drop(a);
    fx.pool.trim()?;
    let empty = fx.pool.stats();
    assert_eq!((empty.reserved_bytes, empty.largest_free_bytes), (0, 0));
    assert_eq!(empty.driver_reserved_bytes.unwrap_or(0), 0);
    assert_eq!(empty.peak_reserved_bytes, full.reserved_bytes);
    assert!(empty.driver_frees > 0);
    Ok(())
}

fn trim_keeps_live_arrays_and_gives_back_the_rest(fx: &Fixture) -> Outcome {
    let kept = fx.alloc().filled(1000, 5u32)?;
    drop(take(&fx.pool, &fx.stream, 64 * MIB)?);
    fx.pool.trim()?;
    assert!((4000..32 * MIB).contains(&fx.pool.stats().reserved_bytes), "{:?}", fx.pool.stats());
    assert_eq!(kept.to_vec()?, [5; 1000]);
    Ok(())
}

fn reserved_bytes_are_constant_after_the_first_round(fx: &Fixture) -> Outcome {
    let mut first = None;
    for round in 0..1000 {
        drop([take(&fx.pool, &fx.stream, 4 * KIB)?, take(&fx.pool, &fx.stream, 60 * KIB)?]);
        fx.stream.synchronize()?;
        let stats = fx.pool.stats();
        let now = (stats.reserved_bytes, stats.peak_reserved_bytes, stats.driver_reserved_bytes);
        assert_eq!(now, *first.get_or_insert(now), "round {round}");
    }
    Ok(())
}

fn drivers_default_pool_is_left_alone(fx: &Fixture) -> Outcome {
    const RELEASE_THRESHOLD: u32 = 4;
    const RESERVED_HIGH: u32 = 6;
    let array = fx.alloc::<u8>().zeroed(MIB)?;
    // SAFETY: as declared in `cuda.h`; both attributes have 64 bits.
    let attributes = fx.stream.access(&array, |_| unsafe {
        let (mut default, mut current) = (null_mut(), null_mut());
        cu!(cuDeviceGetDefaultMemPool(&mut default => *mut Handle, 0 => i32));
        cu!(cuDeviceGetMemPool(&mut current => *mut Handle, 0 => i32));
        assert_eq!(current, default);
        [RELEASE_THRESHOLD, RESERVED_HIGH].map(|which| {
            let mut value = u64::MAX;
            cu!(cuMemPoolGetAttribute(default => Handle, which => u32, &mut value => *mut u64));
            value
        })
    })?;
    assert_eq!(attributes, [0, 0]);
    Ok(())
}

fn reserve_is_taken_up_front_and_serves_requests(fx: &Fixture) -> Outcome {
    let pool = fx.pool_builder().reserve(32 * MIB).build()?;
    let before = pool.stats();
    assert!(before.reserved_bytes >= 32 * MIB, "{before:?}");
    let _arrays = [take(&pool, &fx.stream, 20 * MIB)?, take(&pool, &fx.stream, 10 * MIB)?];
    assert_eq!(pool.stats().peak_reserved_bytes, before.reserved_bytes);
    assert!(fx.pool_builder().reserve(32 * MIB).limit(16 * MIB).build().is_err());
    Ok(())
}

fn idle_memory_is_given_back_down_to_keep_idle(fx: &Fixture) -> Outcome {
    let pool = fx.pool_builder().keep_idle(16 * MIB).build()?;
    drop((0..8).map(|_| take(&pool, &fx.stream, 8 * MIB)).collect::<Result<Vec<_>>>()?);
    fx.stream.synchronize()?;
    assert!((1..=16 * MIB).contains(&pool.stats().reserved_bytes), "{:?}", pool.stats());
    Ok(())
}

fn mapped_is_refused_without_paging(fx: &Fixture) -> Outcome {
    fx.simulator().set_paging(false);
    assert_error!(fx.pool_builder().build(), Error::Unsupported { .. });
    Ok(())
}

fn request_that_just_fits_the_limit_is_served(fx: &Fixture) -> Outcome {
    // `Mapped` reserves whole pages.
    let limit = if fx.strategy == Strategy::Mapped { 6 * MIB } else { 5 * MIB + 256 };
    let pool = fx.pool_builder().limit(limit).build()?;
    drop(take(&pool, &fx.stream, 100)?);
    drop(take(&pool, &fx.stream, limit)?);
    drop([take(&pool, &fx.stream, 2 * MIB)?, take(&pool, &fx.stream, limit - 2 * MIB)?]);
    assert_error!(take(&pool, &fx.stream, limit + 1), Error::OutOfMemory { .. });
    assert!(pool.stats().peak_reserved_bytes <= limit);
    Ok(())
}

/// Leaves 24 MiB in two other streams' caches, some of it still being read, then asks for 32.
fn ask_for_what_others_hold(fx: &Fixture, held: &Pool, asked: &Pool) -> Outcome {
    let [a, b, reader] = fx.streams()?;
    let mut arrays = Vec::new();
    for stream in [&a, &b, &a] {
        arrays.push(AsyncAllocator::<u8>::with_pool(stream, held)?.uninit(8 * MIB)?);
    }
    fx.delay(&reader, MOMENT)?;
    fx.delay(&b, MOMENT)?;
    reader.access(&arrays[0], |_| ())?;
    drop(arrays);
    assert_eq!(take(asked, &fx.stream, 32 * MIB)?.len(), 32 * MIB);
    Ok(())
}

fn cached_blocks_and_queued_frees_make_room_under_the_limit(fx: &Fixture) -> Outcome {
    let pool = fx.pool_builder().limit(32 * MIB).build()?;
    ask_for_what_others_hold(fx, &pool, &pool)
}

fn cached_blocks_and_queued_frees_make_room_on_the_device(fx: &Fixture) -> Outcome {
    fx.simulator().set_capacity(32 * MIB);
    ask_for_what_others_hold(fx, &fx.pool, &fx.pool)?;
    ask_for_what_others_hold(fx, &fx.pool, &fx.pool_builder().build()?)
}

fn frees_queued_by_dropped_handles_make_room(fx: &Fixture) -> Outcome {
    fx.simulator().set_capacity(16 * MIB);
    for (keep_stream, keep_pool) in [(false, false), (true, false), (false, true)] {
        let ([stream], pool) = (fx.streams()?, fx.pool_builder().build()?);
        let array = take(&pool, &stream, 12 * MIB)?;
        stream.run_on_host((), |()| ())?;
        drop(array);
        let _kept = (keep_stream.then_some(stream), keep_pool.then_some(pool));
        let next = fx.pool_builder().build()?;
        drop(take(&next, &fx.stream, 12 * MIB)?);
        next.trim()?;
    }
    Ok(())
}

fn trim_waits_for_frees_queued_by_a_dropped_stream(fx: &Fixture) -> Outcome {
    drop(take(&fx.pool, &fx.device.new_stream()?, 12 * MIB)?);
    fx.pool.trim()?;
    assert_eq!(fx.simulator().counts().live_bytes, 0);
    Ok(())
}

/// Fills 16 MiB, fails, and gives the error's limit and free bytes.
fn run_out(fx: &Fixture, pool: &Pool) -> Outcome<(Option<usize>, Option<usize>)> {
    let arrays = [take(pool, &fx.stream, 8 * MIB)?, take(pool, &fx.stream, 4 * MIB)?];
    let error = take(pool, &fx.stream, 6 * MIB).unwrap_err();
    let Error::OutOfMemory { requested, live, reserved, largest_free, limit, device_free, .. } =
        error
    else {
        panic!("{error}");
    };
    assert_eq!((requested, live), (6 * MIB, 12 * MIB));
    assert!(
        reserved == pool.stats().reserved_bytes && largest_free <= reserved - live,
        "{error:?}"
    );
    assert!(error.to_string().contains("asked 6.0 MiB; 12.0 MiB live"), "{error}");

    drop((take(pool, &fx.stream, 2 * MIB)?, arrays));
    pool.trim()?;
    assert_eq!((pool.stats().live_bytes, pool.stats().reserved_bytes), (0, 0));
    Ok((limit, device_free))
}

fn exceeding_the_limit_tells_the_numbers_and_leaks_nothing(fx: &Fixture) -> Outcome {
    assert_eq!(run_out(fx, &fx.pool_builder().limit(16 * MIB).build()?)?.0, Some(16 * MIB));
    Ok(())
}

fn exhausting_the_device_tells_the_numbers_and_leaks_nothing(fx: &Fixture) -> Outcome {
    fx.simulator().set_capacity(16 * MIB);
    assert!(matches!(run_out(fx, &fx.pool)?, (None, Some(free)) if free <= 4 * MIB));
    assert_eq!(fx.simulator().counts().live_bytes, 0);
    Ok(())
}

fn asking_for_more_than_the_device_has_is_out_of_memory(fx: &Fixture) -> Outcome {
    for bytes in [1 << 44, isize::MAX as usize - 255, isize::MAX as usize] {
        let result = take(&fx.pool, &fx.stream, bytes);
        assert_error!(result, Error::OutOfMemory { requested, .. } if requested == bytes);
    }
    assert_eq!(fx.pool.stats().reserved_bytes, 0);
    assert_eq!(fx.alloc().filled(2, 1u8)?.to_vec()?, [1, 1]);
    Ok(())
}

/// Without a bound the pool would reach 10 GiB. The consumer reads one word of each batch.
fn producer_far_ahead_of_its_consumer_holds_bounded_memory(fx: &Fixture) -> Outcome {
    // Only a strategy that parks blocks has a bound to reach, and the driver is slower than it.
    let batches = if fx.strategy == Strategy::Direct { 1000 } else { 10_000 };
    let [consumer] = fx.streams()?;
    let (words, numbers) = (fx.alloc::<u32>(), Vec::from_iter(0..batches as u32));
    let (source, mut seen) =
        (words.upload(&numbers)?, fx.alloc_on::<u32>(&consumer).uninit(batches)?);
    fx.delay(&consumer, Duration::from_millis(100))?;
    for i in 0..batches {
        let mut batch = words.uninit(MIB / 4)?;
        batch.slice_mut(..1).init_from(source.slice(i..=i))?;
        // SAFETY: the one element that is read has been written.
        let batch = unsafe { batch.assume_init() };
        seen.slice_mut(i..=i).init_from(batch.slice(..1))?;
    }
    // SAFETY: the loop wrote every element.
    crate::harness::assert_same(&unsafe { seen.assume_init() }.to_vec()?, &numbers, "the batches");
    assert!(fx.pool.stats().peak_reserved_bytes <= 512 * MIB, "{:?}", fx.pool.stats());
    Ok(())
}

fn streams_take_turns(fx: &Fixture, bytes: usize) -> Outcome {
    let pool = fx.pool_builder().limit(bytes + bytes / 2).build()?;
    let mut ends = Vec::new();
    for (turn, stream) in (0..16).zip(fx.streams::<8>()?.iter().cycle()) {
        let array = AsyncAllocator::<u8>::with_pool(stream, &pool)?.filled(bytes, turn)?;
        ends.push(fx.alloc_on(stream).copy(array.slice(bytes - 1..))?);
    }
    for (turn, end) in (0..).zip(ends) {
        assert_eq!(end.read(0)?, turn);
    }
    assert!(pool.stats().peak_reserved_bytes <= bytes + bytes / 2);
    Ok(())
}

/// Churns arrays of many sizes on four streams through half of `total`, then asks for 90 % of it.
fn fragment_then_take_most(fx: &Fixture, total: usize) -> Outcome {
    let (streams, mut rng) = (fx.streams::<4>()?, fastrand::Rng::with_seed(fx.seed));
    let mut arrays = VecDeque::<Bytes>::new();
    for _ in 0..300 {
        let bytes = rng.usize(1..total / 50) >> rng.u32(..8);
        arrays.push_back(take(&fx.pool, &streams[rng.usize(..4)], bytes)?);
        streams[rng.usize(..4)].access(&arrays[rng.usize(..arrays.len())], |_| ())?;
        if arrays.len() > 100 {
            arrays.swap_remove_back(rng.usize(..100));
        }
    }
    assert!(fx.pool.stats().peak_reserved_bytes > total / 10, "the cache must be in the way");
    drop(arrays);
    let mut most = take(&fx.pool, &fx.stream, total / 10 * 9)?;
    most.slice_mut(total / 10 * 9 - 1..).init_from(&fx.alloc().filled(1, 1)?)?;
    drop(most);
    Ok(fx.pool.trim()?)
}

fn most_of_a_small_device_is_served_after_fragmenting(fx: &Fixture) -> Outcome {
    fx.simulator().set_capacity(256 * MIB);
    fragment_then_take_most(fx, 256 * MIB)
}

fn most_of_the_card_is_served_after_fragmenting(fx: &Fixture) -> Outcome {
    fragment_then_take_most(fx, fx.device.memory_info()?.total.unwrap())
}

/// A sample, to keep the run short. `STREAMBOX_NO_POOLS=1` does the same for the whole suite.
fn suite_passes_without_the_drivers_pools(fx: &Fixture) -> Outcome {
    let filter = format!("{}::{:?}::", fx.backend, fx.strategy).to_lowercase();
    let mut skipped =
        vec!["child", "huge", "numbers", "views", "elements", "injection", "endurance"];
    if fx.backend == Backend::Cuda {
        skipped.extend(["exclusive", "random", "pools::"]);
    }
    let mut arguments = vec![&*filter];
    arguments.extend(skipped.into_iter().flat_map(|part| ["--skip", part]));
    let printed = rerun(&arguments, &[("STREAMBOX_NO_POOLS", "1"), ("STREAMBOX_TEST_SEEDS", "2")])?;
    assert!(printed.contains("reader_on_second_stream_delays_reuse"), "{printed}");
    Ok(())
}
