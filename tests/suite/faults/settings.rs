//! Variables and limits that the process starts with.

use streambox::{AsyncAllocator, Backend, Device, Error, Pool, Strategy, workspace};

use crate::harness::{
    CUDA, Case, Fixture, HOST, Outcome, assert_error, case, rerun_with_few_addresses,
};

pub fn cases() -> Vec<Case> {
    let on_host = |case: Case| case.on(HOST).any_strategy();
    vec![
        on_host(case(best_names_one_simulated_device)).env("STREAMBOX_DEVICE", "simulated:7"),
        case(no_pools_is_read_as_every_other_flag)
            .on(&[Backend::Simulated, Backend::Cuda])
            .any_strategy()
            .env("STREAMBOX_NO_POOLS", " True"),
        on_host(case(flags_are_switched_off_by_word)).env("STREAMBOX_NO_POOLS", "false"),
        on_host(case(a_flag_that_is_neither_is_an_error)).child(),
        #[cfg(target_os = "linux")]
        case(cuda_opens_with_few_addresses).on(CUDA).any_strategy().exclusive(),
    ]
}

fn best_names_one_simulated_device(_: &Fixture) -> Outcome {
    let stream = Device::best()?.new_stream()?;
    assert_eq!(stream.device(), &Device::best()?);
    assert_eq!(stream.access(&mut workspace::<u8>(10)?, |scratch| scratch.len())?, 10);
    assert_ne!(stream.device(), &Device::simulated(7)?);
    Ok(())
}

/// Whether `Direct` frees in stream order, as it can only with the driver's pools.
fn has_pools(device: &Device) -> Outcome<bool> {
    let pool = Pool::builder(device).strategy(Strategy::Direct).build()?;
    let bytes = AsyncAllocator::<u8>::with_pool(&device.new_stream()?, &pool)?;
    drop(bytes.uninit(100)?);
    Ok(pool.stats().reserved_bytes == 0)
}

fn no_pools_is_read_as_every_other_flag(fx: &Fixture) -> Outcome {
    assert!(!has_pools(&fx.device)?);
    Ok(())
}

fn flags_are_switched_off_by_word(fx: &Fixture) -> Outcome {
    assert!(has_pools(&fx.device)?);
    Ok(())
}

fn a_flag_that_is_neither_is_an_error(_: &Fixture) -> Outcome {
    // SAFETY: the child has no other thread.
    unsafe { std::env::set_var("STREAMBOX_NO_POOLS", "maybe") };
    assert_error!(Device::simulated(0), Error::InvalidArgument { ref message, .. }
        if message.contains("STREAMBOX_NO_POOLS is \"maybe\""));
    Ok(())
}

/// The driver's pool reserves addresses for twice the device's memory.
#[cfg(target_os = "linux")]
fn cuda_opens_with_few_addresses(fx: &Fixture) -> Outcome {
    let bytes = (fx.device.memory_info()?.total.unwrap() / 4 * 3).max(32 << 30);
    for strategy in ["cached", "direct", "mapped"] {
        let name = format!("cuda::{strategy}::pool::statistics_follow_the_arrays");
        let printed = rerun_with_few_addresses(bytes, &[&name, "--exact"])?;
        assert!(printed.contains("1 passed"), "{printed}");
    }
    Ok(())
}
