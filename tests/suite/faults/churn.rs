//! Pools and streams that are dropped while their work is in flight.

use std::{
    thread,
    time::{Duration, Instant},
};

use fastrand::Rng;
use streambox::{AsyncAllocator, Backend, DeviceVec, Pool, Strategy};

use crate::harness::{
    Case, Fixture, MIB, MOMENT, Outcome, SIMULATED, STRATEGIES, WITH_KERNELS, case, catching,
    setting,
};

pub fn cases() -> Vec<Case> {
    vec![
        case(pools_dropped_behind_a_busy_stream_leave_the_driver_sound).on(WITH_KERNELS).child(),
        case(dropped_pools_whose_frees_wait_go_in_a_shortage_or_a_synchronize)
            .on(SIMULATED)
            .under(&[Strategy::Direct, Strategy::Cached]),
        #[cfg(target_os = "linux")]
        case(threads_drop_pools_and_streams_with_work_in_flight)
            .on(WITH_KERNELS)
            .under(&[Strategy::Cached])
            .exclusive()
            // Otherwise glibc raises this at the first large free, and keeps the addresses of the
            // host's later blocks after they are freed.
            .env("MALLOC_MMAP_THRESHOLD_", "131072"),
    ]
}

fn pools_dropped_behind_a_busy_stream_leave_the_driver_sound(fx: &Fixture) -> Outcome {
    for round in 0..50 {
        let pool = fx.pool_builder().build()?;
        let array = AsyncAllocator::with_pool(&fx.stream, &pool)?.filled(64, round)?;
        fx.delay(&fx.stream, MOMENT / 10)?;
        drop((array, pool));
    }
    fx.device.synchronize()?;
    let bytes = AsyncAllocator::with_pool(&fx.stream, &fx.pool_builder().build()?)?;
    for power in 8..26 {
        assert_eq!(bytes.filled(1 << power, power as u8)?.read((1 << power) - 1)?, power as u8);
    }
    Ok(())
}

fn dropped_pools_whose_frees_wait_go_in_a_shortage_or_a_synchronize(fx: &Fixture) -> Outcome {
    let simulator = fx.simulator();
    simulator.set_pools(false);
    simulator.set_capacity(8 * MIB);
    for round in 0..20 {
        let pool = fx.pool_builder().build()?;
        let array = AsyncAllocator::<u8>::with_pool(&fx.stream, &pool)?.filled(MIB, round)?;
        assert_eq!(array.read(0)?, round);
        drop((array, pool));
        assert!(simulator.counts().live_bytes >= MIB, "a drop made a free that waits");
    }
    fx.stream.synchronize()?;
    assert_eq!(simulator.counts().live_bytes, 0);
    Ok(())
}

/// Builds pools of every strategy, uses them and drops them without waiting for their work.
fn churn(fx: &Fixture, mut rng: Rng, until: Instant) -> Outcome {
    let [lasting] = fx.streams()?;
    let mut witnesses = Vec::new();
    while Instant::now() < until {
        let pool = Pool::builder(&fx.device).strategy(*rng.choice(STRATEGIES).unwrap()).build()?;
        let stream = if rng.bool() { fx.device.new_stream()? } else { lasting.clone() };
        let (words, value) = (AsyncAllocator::with_pool(&stream, &pool)?, rng.u32(..));
        let array = words.filled(64 << rng.u32(..14), value)?;
        if rng.u8(..8) == 0 {
            DeviceVec::with_max_len(&words, MIB)?.resize(100, value)?;
        }
        let reader = if rng.bool() { &stream } else { &lasting };
        fx.delay(reader, Duration::from_micros(rng.u64(..2000)))?;
        witnesses.push((fx.alloc_on(reader).copy(array.slice(..1))?, value));
        if witnesses.len() == 16 {
            for (witness, value) in witnesses.drain(..) {
                assert_eq!(witness.read(0)?, value);
            }
            // Otherwise the dropped pools would pile up for as long as this runs.
            if !fx.has_pools() {
                lasting.synchronize()?;
            }
        }
    }
    Ok(())
}

/// The bytes of addresses that the process has, and of the device's memory that nobody has.
#[cfg(target_os = "linux")]
fn resources(fx: &Fixture) -> Outcome<(usize, usize)> {
    fx.device.synchronize()?;
    fx.pool.trim()?;
    let statm = std::fs::read_to_string("/proc/self/statm")?;
    let pages: usize = statm.split(' ').next().unwrap().parse()?;
    Ok((pages * 4096, fx.device.memory_info()?.free.unwrap()))
}

/// `STREAMBOX_TEST_SECONDS` sets how long it runs.
#[cfg(target_os = "linux")]
fn threads_drop_pools_and_streams_with_work_in_flight(fx: &Fixture) -> Outcome {
    let run = |time: Duration| {
        let until = Instant::now() + time;
        thread::scope(|scope| {
            let spawn =
                |seed| scope.spawn(move || catching(|| churn(fx, Rng::with_seed(seed), until)));
            Vec::from_iter((0..16).map(spawn)).into_iter().try_for_each(|t| t.join().unwrap())
        })
    };
    // The driver and `malloc` keep something for the most threads and streams that they have seen.
    for stream in &fx.streams::<256>()? {
        fx.delay(stream, Duration::from_micros(100))?;
        drop((fx.alloc_on(stream).filled(64, 1u32)?, stream.record()?));
    }
    run(Duration::from_secs(1))?;
    let before = resources(fx)?;
    run(Duration::from_secs(setting("SECONDS").unwrap_or(1)))?;
    let after = resources(fx)?;
    println!("addresses and free memory went from {before:?} to {after:?}");
    // One pool's addresses are twice the device's memory.
    assert!(after.0 < before.0 + 2048 * MIB, "addresses: from {} to {}", before.0, after.0);
    // The host's free memory is everybody's.
    if fx.backend != Backend::Host {
        assert!(after.1 + 32 * MIB > before.1, "free memory: from {} to {}", before.1, after.1);
    }
    Ok(())
}
