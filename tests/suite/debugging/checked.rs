//! Checked mode finds stray writes, and otherwise changes nothing that a correct program sees.
//!
//! Any `synchronize` on a device returns a report, so a case that causes one is exclusive.

use streambox::{AsyncAllocator, Device, DeviceBox, Error, Pool, Result, Strategy};

use super::stray;
use crate::harness::{
    Case, Fixture, HOST, MIB, Outcome, SIMULATED, STALLABLE, WITH_KERNELS, assert_error,
    assert_released, case, mixed,
};

pub fn cases() -> Vec<Case> {
    vec![
        case(write_past_the_end_names_type_length_and_line).exclusive(),
        case(write_before_the_start_is_found_after_the_drop).exclusive(),
        case(write_after_free_is_found_across_synchronizes).exclusive(),
        case(stream_of_the_kernel_gets_the_report).exclusive(),
        case(every_array_that_was_hit_is_named).exclusive(),
        case(report_outlives_a_full_quarantine).exclusive().one_seed(),
        case(report_outlives_a_trim_and_the_pool).exclusive(),
        case(fresh_memory_is_nan),
        case(correct_program_on_two_streams_gets_no_report).on(WITH_KERNELS).many_seeds(),
        case(allocation_and_drop_do_not_wait).on(STALLABLE).exclusive(),
        case(quarantine_is_bounded_and_trim_empties_it).on(SIMULATED).one_seed(),
        case(dropped_streams_go_once_their_arrays_leave_the_quarantine).on(SIMULATED).one_seed(),
        case(quarantine_gives_way_under_a_limit),
        case(quarantine_gives_way_to_another_pool).on(SIMULATED).many_seeds(),
        case(array_dropped_on_a_recording_stream_leaves_the_quarantine)
            .on(WITH_KERNELS)
            .exclusive(),
        case(failed_call_is_an_error_and_leaks_nothing).on(SIMULATED),
        case(variable_checks_the_default_pool).any_strategy().env("STREAMBOX_CHECK", "1"),
        case(bad_variable_is_refused).on(HOST).any_strategy().child(),
    ]
}

fn checked(fx: &Fixture) -> Result<AsyncAllocator<u32>> {
    AsyncAllocator::with_pool(&fx.stream, &fx.pool_builder().checked(true).build()?)
}

#[track_caller]
fn report(result: Result<()>) -> String {
    match result {
        Err(Error::Corruption { report, .. }) => report,
        other => panic!("expected a report of corruption, found {other:?}"),
    }
}

#[track_caller]
fn assert_reports(result: Result<()>, fault: &str, place: &str) {
    let report = report(result);
    assert!(report.starts_with(fault) && report.contains(place), "{report}");
}

/// An array of ten with a write to the eleventh on its way.
fn overrun(fx: &Fixture, words: &AsyncAllocator<u32>) -> Outcome<DeviceBox<u32>> {
    let mut array = words.zeroed(10)?;
    // SAFETY: it is in a guard.
    unsafe { stray::write(fx, &fx.stream, stray::address(&mut array)?, 10) }?;
    Ok(array)
}

fn write_past_the_end_names_type_length_and_line(fx: &Fixture) -> Outcome {
    let words = checked(fx)?.with_label("sums");
    // With and without room left by rounding to the alignment.
    for len in [1000, 1024] {
        let (mut array, line) = (words.zeroed(len)?, line!());
        // SAFETY: it is in a guard.
        unsafe { stray::write(fx, &fx.stream, stray::address(&mut array)?, len as isize) }?;
        let place = format!("{len} of [u32; {len}] \"sums\", allocated at {}:{line}:", file!());
        assert_reports(fx.stream.synchronize(), "write past the end", &place);

        // It is reported once, and the array still works.
        fx.stream.synchronize()?;
        assert_eq!(array.to_vec()?, vec![0; len]);
    }
    Ok(fx.stream.synchronize()?)
}

fn write_before_the_start_is_found_after_the_drop(fx: &Fixture) -> Outcome {
    let words = checked(fx)?;
    let mut array = words.zeroed(10)?;
    // SAFETY: it is in a guard.
    unsafe { stray::write(fx, &fx.stream, stray::address(&mut array)?, -2) }?;
    drop(array);
    assert_reports(fx.device.synchronize(), "write before the start", "element -2 of [u32; 10]");
    Ok(())
}

fn write_after_free_is_found_across_synchronizes(fx: &Fixture) -> Outcome {
    let words = checked(fx)?;
    let stale = stray::address(&mut words.zeroed(MIB)?)?;
    fx.stream.synchronize()?;
    let next = words.filled(MIB, 1)?;
    // SAFETY: it is in the quarantine.
    unsafe { stray::write(fx, &fx.stream, stale, 600_000) }?;
    assert_reports(fx.stream.synchronize(), "write after free", "element 600000 of [u32; 1048576]");
    assert_eq!(next.read(600_000)?, 1);
    Ok(())
}

fn stream_of_the_kernel_gets_the_report(fx: &Fixture) -> Outcome {
    let [other] = fx.streams()?;
    let mut array = checked(fx)?.zeroed(10)?;
    // SAFETY: it is in a guard, whose fill `access` waits for.
    other.access(&mut array, |raw| unsafe { stray::write(fx, &other, raw, 10) })??;
    assert_reports(other.synchronize(), "write past the end", "element 10 of [u32; 10]");
    Ok(())
}

fn every_array_that_was_hit_is_named(fx: &Fixture) -> Outcome {
    let words = checked(fx)?;
    let _hit = [overrun(fx, &words.with_label("x"))?, overrun(fx, &words.with_label("y"))?];
    let _whole = words.with_label("z").zeroed(10)?;
    let report = report(fx.stream.synchronize());
    let labels: Vec<_> = report.lines().filter_map(|line| line.split('"').nth(1)).collect();
    assert_eq!(labels, ["x", "y"]);
    Ok(())
}

fn report_outlives_a_full_quarantine(fx: &Fixture) -> Outcome {
    let words = checked(fx)?;
    drop(overrun(fx, &words)?);
    (0..1100).try_for_each(|_| words.uninit(1).map(drop))?;
    assert_reports(fx.stream.synchronize(), "write past the end", "[u32; 10]");
    Ok(())
}

fn report_outlives_a_trim_and_the_pool(fx: &Fixture) -> Outcome {
    let words = checked(fx)?;
    drop(overrun(fx, &words)?);
    words.pool().trim()?;
    assert_eq!(words.pool().stats().reserved_bytes, 0);
    assert_reports(fx.stream.synchronize(), "write past the end", "[u32; 10]");

    drop(overrun(fx, &words)?);
    drop(words);
    assert_reports(fx.stream.synchronize(), "write past the end", "[u32; 10]");
    Ok(())
}

fn fresh_memory_is_nan(fx: &Fixture) -> Outcome {
    let words = checked(fx)?;
    // SAFETY: a checked pool has filled it.
    let array = unsafe { words.uninit(333)?.assume_init() };
    assert!(array.cast::<f32>()?.to_vec()?.iter().all(|x| x.is_nan()));
    assert!(words.uninit(0)?.is_empty());
    let stats = words.pool().stats();
    assert_eq!((stats.live_bytes, stats.peak_live_bytes, stats.allocations), (1332, 1332, 1));
    Ok(())
}

fn correct_program_on_two_streams_gets_no_report(fx: &Fixture) -> Outcome {
    let (words, [other]) = (checked(fx)?, fx.streams()?);
    let mut sum = words.zeroed(77)?;
    for round in 1..=6 {
        let mut term = words.filled(77, round)?;
        fx.mix(&other, sum.slice_mut(..), term.slice(..))?;
        if round % 2 == 0 {
            term.set_stream(&other)?;
        }
        drop(term);
        if round % 3 == 0 {
            fx.stream.synchronize()?;
        }
    }
    assert_eq!(sum.to_vec()?, [(1..=6).fold(0, mixed); 77]);
    drop((sum, other));
    words.pool().trim()?;
    assert_eq!(words.pool().stats().reserved_bytes, 0);
    Ok(fx.stream.synchronize()?)
}

fn allocation_and_drop_do_not_wait(fx: &Fixture) -> Outcome {
    let (words, [other]) = (checked(fx)?, fx.streams()?);
    drop(words.zeroed(1001)?);
    fx.stream.synchronize()?;
    let stall = fx.stall(&fx.stream)?;
    drop(words.zeroed(1001)?);
    // Nor does another stream's `synchronize` wait for the stalled guards.
    other.synchronize()?;
    assert!(stall.is_holding());
    drop(stall);
    Ok(fx.stream.synchronize()?)
}

fn quarantine_is_bounded_and_trim_empties_it(fx: &Fixture) -> Outcome {
    let words = checked(fx)?;
    (0..200).try_for_each(|_| words.uninit(MIB / 4).map(drop))?;
    let peak = words.pool().stats().peak_reserved_bytes;
    assert!((64 * MIB..100 * MIB).contains(&peak), "{peak} bytes were reserved");
    words.pool().trim()?;
    assert_eq!(words.pool().stats().reserved_bytes, 0);
    Ok(())
}

fn dropped_streams_go_once_their_arrays_leave_the_quarantine(fx: &Fixture) -> Outcome {
    let pool = fx.pool_builder().checked(true).build()?;
    for synchronize in [false, true] {
        for _ in 0..100 {
            let allocator = AsyncAllocator::<u8>::with_pool(&fx.device.new_stream()?, &pool)?;
            (0..200).try_for_each(|_| allocator.uninit(1).map(drop))?;
            if synchronize {
                fx.device.synchronize()?;
            }
        }
        // The quarantine has room for the arrays of six of them.
        let streams = fx.simulator().counts().live_streams;
        assert!(streams < 20, "{streams} streams are open, with synchronize {synchronize}");
    }
    Ok(())
}

fn quarantine_gives_way_under_a_limit(fx: &Fixture) -> Outcome {
    let pool = fx.pool_builder().checked(true).limit(4 * MIB).build()?;
    let bytes = AsyncAllocator::<u8>::with_pool(&fx.stream, &pool)?;
    for round in 0..4 {
        assert_eq!(bytes.filled(3 * MIB, round)?.read(MIB)?, round);
    }
    assert_error!(bytes.uninit(5 * MIB), Error::OutOfMemory { requested, .. } if requested == 5 * MIB);
    assert_error!(bytes.uninit(isize::MAX as usize), Error::OutOfMemory { .. });
    Ok(())
}

fn quarantine_gives_way_to_another_pool(fx: &Fixture) -> Outcome {
    fx.simulator().set_capacity(16 * MIB);
    let words = checked(fx)?;
    drop(words.uninit(3 * MIB)?);
    fx.alloc::<u32>().uninit(3 * MIB)?;

    // So does that of a pool that is gone.
    drop(words.uninit(3 * MIB)?);
    drop(words);
    fx.alloc_on::<u32>(&fx.device.new_stream()?).uninit(3 * MIB)?;
    Ok(())
}

fn failed_call_is_an_error_and_leaks_nothing(fx: &Fixture) -> Outcome {
    let program = |device: &Device, strategy: Strategy| {
        let pool = Pool::builder(device).strategy(strategy).checked(true).build()?;
        let (stream, other) = (device.new_stream()?, device.new_stream()?);
        let words = AsyncAllocator::<u32>::with_pool(&stream, &pool)?;
        let copy = AsyncAllocator::with_pool(&other, &pool)?.copy(&words.filled(5, 7)?)?;
        stream.synchronize()?;
        assert_eq!(copy.to_vec()?, [7; 5]);
        pool.trim()
    };
    for call in 0.. {
        let device = Device::simulated(fx.seed)?;
        let simulator = device.simulator().expect("it is simulated");
        simulator.fail_call(call);
        let results = [program(&device, fx.strategy), device.synchronize()];
        let finished = simulator.clear_failure();
        for result in results {
            assert!(
                matches!(result, Ok(()) | Err(Error::Driver { .. })),
                "call {call}: {result:?}"
            );
        }
        program(&device, fx.strategy)?;
        drop(device);
        assert_released(&simulator);
        if finished {
            break;
        }
    }
    Ok(())
}

fn variable_checks_the_default_pool(fx: &Fixture) -> Outcome {
    let _array = overrun(fx, &AsyncAllocator::new(&fx.stream))?;
    assert_reports(fx.stream.synchronize(), "write past the end", "[u32; 10]");

    let unchecked = fx.pool_builder().checked(false).build()?;
    assert_error!(unchecked.live_arrays(), Error::InvalidArgument { .. });
    Ok(())
}

fn bad_variable_is_refused(fx: &Fixture) -> Outcome {
    // SAFETY: the case has a process to itself, in which no other thread reads the environment.
    unsafe { std::env::set_var("STREAMBOX_CHECK", "maybe") };
    let error = fx.pool_builder().build().unwrap_err();
    assert_eq!(error.to_string(), "STREAMBOX_CHECK is \"maybe\": set it to 1 or 0");
    Ok(())
}

fn array_dropped_on_a_recording_stream_leaves_the_quarantine(fx: &Fixture) -> Outcome {
    let words = checked(fx)?;
    let mut array = words.zeroed(10)?;
    fx.stream.capture((), move |recording, ()| array.set_stream(recording))?;
    words.pool().trim()?;
    assert_eq!(words.pool().stats().reserved_bytes, 0);
    Ok(())
}
