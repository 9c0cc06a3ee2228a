//! Dropping and forgetting: in any order, on any thread, after a fault, at exit and after a fork.

use std::{
    any::Any,
    cell::RefCell,
    panic::{AssertUnwindSafe, catch_unwind},
    ptr::null_mut,
    sync::{Arc, Mutex},
    thread,
};

use streambox::{
    AsyncAllocator, Backend, Device, DeviceBox, Error, Pool, Result, Strategy, Stream,
};

use crate::harness::{
    CUDA, Case, Fixture, HOST, MOMENT, Outcome, SIMULATED, assert_error, case,
    libcuda::{self, Handle, cu},
    skip, unwind,
};

pub fn cases() -> Vec<Case> {
    vec![
        case(handles_drop_in_any_order).on(SIMULATED),
        case(handles_drop_in_any_order_under_another_context).on(CUDA).exclusive(),
        case(arrays_work_on_a_thread_new_to_the_device),
        case(dropped_stream_goes_with_its_last_array).on(SIMULATED),
        case(forgetting_is_only_a_leak).leaks(),
        case(values_left_in_statics_exit_cleanly).runs(100).leaks().under(&[Strategy::Cached]),
        case(values_left_in_statics_exit_cleanly)
            .child()
            .leaks()
            .under(&[Strategy::Direct, Strategy::Mapped]),
        case(unwinding_after_a_fault_does_not_panic_again).on(CUDA).child().provokes().leaks(),
        case(failure_in_drop_comes_back_from_synchronize).on(SIMULATED).any_strategy(),
        case(per_thread_default_stream_is_refused).on(CUDA).any_strategy(),
        // Another case that waits for the whole device holds each of its streams meanwhile.
        case(wrapped_stream_keeps_its_owner_until_its_arrays_are_gone).on(CUDA).exclusive(),
        case(without_a_driver_cuda_is_an_error_and_best_is_not).on(HOST).any_strategy().child(),
        case(without_a_visible_gpu_cuda_is_an_error_and_best_is_not)
            .on(HOST)
            .any_strategy()
            .env("CUDA_VISIBLE_DEVICES", ""),
        case(the_environment_steers_best).on(HOST).any_strategy().env("STREAMBOX_DEVICE", "host"),
        case(a_misspelt_device_is_an_error)
            .on(HOST)
            .any_strategy()
            .env("STREAMBOX_DEVICE", "cdua:0"),
        #[cfg(unix)]
        case(forked_child_gets_an_error_and_the_parent_keeps_its_data).child(),
    ]
}

/// Makes a device's stream, pool and array, and drops the four in the `n`th of their 24 orders.
fn drop_in_order(device: Device, strategy: Strategy, mut n: usize, check: impl Fn()) -> Result<()> {
    let (stream, pool) = (device.new_stream()?, Pool::builder(&device).strategy(strategy).build()?);
    let array = AsyncAllocator::with_pool(&stream, &pool)?.filled(1000, 1u32)?;
    let mut handles: Vec<Box<dyn Any>> =
        vec![Box::new(device), Box::new(stream), Box::new(pool), Box::new(array)];
    while let len @ 1.. = handles.len() {
        check();
        drop(handles.remove(n % len));
        n /= len;
    }
    check();
    Ok(())
}

fn handles_drop_in_any_order(fx: &Fixture) -> Outcome {
    for order in 0..24 {
        let device = Device::simulated(fx.seed)?;
        let simulator = device.simulator().unwrap();
        drop_in_order(device, fx.strategy, order, || ())?;
        crate::harness::assert_released(&simulator);
        let counts = simulator.counts();
        assert_eq!((counts.allocations, counts.frees), (1, 1), "order {order}");
    }
    Ok(())
}

fn handles_drop_in_any_order_under_another_context(fx: &Fixture) -> Outcome {
    let mut other = null_mut();
    // SAFETY: as declared in `cuda.h`. This makes the new context current.
    unsafe { cu!(cuCtxCreate_v2(&mut other => *mut Handle, 0 => u32, 0 => i32)) };
    let unchanged = || assert_eq!(libcuda::current_context(), other);
    for order in 0..24 {
        drop_in_order(Device::cuda(0)?, fx.strategy, order, unchanged)?;
    }

    let x = fx.alloc::<f32>().upload_converted(&[1u8, 2])?;
    assert_ne!(fx.stream.access(&x, |_| libcuda::current_context())?, other);
    catch_unwind(AssertUnwindSafe(|| fx.stream.access(&x, |_| unwind("inside")))).unwrap_err();
    assert_eq!(fx.alloc::<u8>().convert(&x)?.to_vec()?, [1, 2]);
    fx.pool.trim()?;
    unchanged();
    // SAFETY: the context is this case's own.
    unsafe { cu!(cuCtxDestroy_v2(other => Handle)) };
    Ok(())
}

fn arrays_work_on_a_thread_new_to_the_device(fx: &Fixture) -> Outcome {
    fn on_new_thread<T: Send>(fx: &Fixture, call: impl FnOnce() -> T + Send) -> T {
        let body = || {
            let result = call();
            assert!(fx.backend != Backend::Cuda || libcuda::current_context().is_null());
            result
        };
        thread::scope(|scope| scope.spawn(body).join().unwrap())
    }
    let mut x = on_new_thread(fx, || fx.alloc::<u32>().zeroed(3))?;
    on_new_thread(fx, || x.fill(7))?;
    assert_eq!(on_new_thread(fx, || x.to_vec())?, [7; 3]);
    on_new_thread(fx, || drop(x));
    Ok(())
}

fn dropped_stream_goes_with_its_last_array(fx: &Fixture) -> Outcome {
    let [stream] = fx.streams()?;
    let x = fx.alloc_on(&stream).filled(10, 4u32)?;
    drop(stream);
    assert_eq!((x.on(&fx.stream).read(9)?, fx.simulator().counts().live_streams), (4, 2));
    drop(x);
    fx.pool.trim()?;
    assert_eq!(fx.simulator().counts().live_streams, 1);
    Ok(())
}

fn forgetting_is_only_a_leak(fx: &Fixture) -> Outcome {
    let [other] = fx.streams()?;
    let (mut x, forgotten) = (fx.alloc::<u32>().zeroed(100)?, fx.alloc().filled(100, 1)?);
    fx.delay(&other, MOMENT)?;
    let mut view = x.on_mut(&other);
    view.copy_from(&forgotten)?;
    #[allow(
        clippy::forget_non_drop,
        reason = "the order must not come to depend on a view's drop"
    )]
    std::mem::forget(view);
    std::mem::forget((forgotten, other.record()?, fx.alloc_on::<u8>(&other), other));

    drop(fx.alloc().filled(100, 2u32)?);
    assert_eq!(x.to_vec()?, [1; 100]);
    drop(x);
    fx.pool.trim()?;
    assert_eq!(fx.pool.stats().live_bytes, 400);
    Ok(())
}

/// A thread-local of the main thread is dropped during exit, and a static never.
fn values_left_in_statics_exit_cleanly(fx: &Fixture) -> Outcome {
    type Values = (Pool, Stream, DeviceBox<u32>);
    static GLOBAL: Mutex<Option<Values>> = Mutex::new(None);
    thread_local!(static LOCAL: RefCell<Option<Values>> = const { RefCell::new(None) });
    let values = || -> Result<Values> {
        let ([stream, reader], pool) = (fx.streams()?, fx.pool_builder().build()?);
        let array = AsyncAllocator::with_pool(&stream, &pool)?.upload(&[1; 1000])?;
        fx.delay(&reader, MOMENT / 10)?;
        drop(AsyncAllocator::<u32>::new(&reader).copy(&array)?);
        Ok((pool, stream, array))
    };
    // Touched first, so that it is dropped after any thread-local of the crate's.
    LOCAL.set(None);
    LOCAL.set(Some(values()?));
    *GLOBAL.lock().unwrap() = Some(values()?);
    thread::scope(|scope| scope.spawn(|| values().map(|v| LOCAL.set(Some(v)))).join().unwrap())?;
    Ok(())
}

fn unwinding_after_a_fault_does_not_panic_again(fx: &Fixture) -> Outcome {
    const ILLEGAL_ADDRESS: i32 = 700;
    let unwound = catch_unwind(AssertUnwindSafe(|| -> Outcome {
        let ([other], pool) = (fx.streams()?, fx.pool_builder().build()?);
        let x = AsyncAllocator::with_pool(&fx.stream, &pool)?.filled(100, 1u32)?;
        let _rest = (fx.alloc_on(&other).copy(&x)?, other.record()?);
        // SAFETY: nothing is mapped at the null address, so the kernel faults and changes nothing.
        fx.stream.access(&x, |x| unsafe { libcuda::mix(&fx.stream, null_mut(), x.as_ptr(), 1) })?;
        assert_error!(x.to_vec(), Error::Driver { code: ILLEGAL_ADDRESS, .. });
        unwind("the first panic")
    }));
    assert_eq!(unwound.unwrap_err().downcast_ref(), Some(&"the first panic"));
    assert_error!(fx.stream.synchronize(), Error::Driver { code: ILLEGAL_ADDRESS, .. });
    Ok(())
}

fn failure_in_drop_comes_back_from_synchronize(fx: &Fixture) -> Outcome {
    if !fx.has_pools() {
        return skip("a drop calls no driver");
    }
    let x = fx.alloc::<u8>().zeroed(100)?;
    fx.simulator().fail_call(0);
    drop(x);
    assert_error!(fx.stream.synchronize(), Error::Driver { call: "free", .. });
    fx.stream.synchronize()?;
    fx.pool.trim()?;
    assert_eq!(fx.simulator().counts().live_allocations, 0);
    Ok(())
}

fn per_thread_default_stream_is_refused(fx: &Fixture) -> Outcome {
    const PER_THREAD: Handle = 2 as Handle;
    // SAFETY: the handle is valid on every thread.
    let error = unsafe { Stream::from_cuda(&fx.device, PER_THREAD, ()) }.unwrap_err();
    assert!(error.to_string().contains("per-thread"), "{error}");
    Ok(())
}

fn wrapped_stream_keeps_its_owner_until_its_arrays_are_gone(fx: &Fixture) -> Outcome {
    let owner = Arc::new(fx.device.new_stream()?);
    let handle = owner.cuda_handle().unwrap();
    // SAFETY: the owner keeps the handle valid.
    let wrapped = unsafe { Stream::from_cuda(&fx.device, handle, Arc::clone(&owner))? };
    assert_eq!(wrapped.cuda_handle().unwrap(), handle);

    fx.delay(&owner, MOMENT)?;
    let x = fx.alloc_on(&wrapped).filled(10, 4u32)?;
    drop(wrapped);
    assert_eq!((Arc::strong_count(&owner), x.on(&fx.stream).read(9)?), (2, 4));
    drop(x);
    fx.pool.trim()?;
    assert_eq!(Arc::strong_count(&owner), 1);
    Ok(())
}

/// Gives why CUDA does not open. Any panic on the way ends the process, even one that is caught.
fn open_without_cuda() -> Outcome<String> {
    std::panic::set_hook(Box::new(|panic| {
        eprintln!("{panic}");
        std::process::abort();
    }));
    let Err(Error::NoDevice { reason, .. }) = Device::cuda(0) else { panic!("expected NoDevice") };
    assert!(Device::all()?.iter().all(|device| device.backend() != Backend::Cuda));
    let stream = Device::best()?.new_stream()?;
    assert_eq!(AsyncAllocator::new(&stream).filled(2, 1u8)?.to_vec()?, [1, 1]);
    Ok(reason)
}

fn without_a_driver_cuda_is_an_error_and_best_is_not(_: &Fixture) -> Outcome {
    if libcuda::LIBRARY.is_some() {
        return skip("this machine has a driver");
    }
    let reason = open_without_cuda()?;
    assert!(reason.contains(libcuda::NAME), "{reason}");
    Ok(())
}

fn without_a_visible_gpu_cuda_is_an_error_and_best_is_not(_: &Fixture) -> Outcome {
    if libcuda::LIBRARY.is_none() {
        return skip("this machine has no driver");
    }
    open_without_cuda().map(drop)
}

fn the_environment_steers_best(fx: &Fixture) -> Outcome {
    assert!(Device::best()? == fx.device);
    Ok(())
}

fn a_misspelt_device_is_an_error(_: &Fixture) -> Outcome {
    let error = Device::best().unwrap_err().to_string();
    assert!(error.contains("cdua:0") && error.contains("cuda"), "{error}");
    Ok(())
}

#[cfg(unix)]
fn forked_child_gets_an_error_and_the_parent_keeps_its_data(fx: &Fixture) -> Outcome {
    let ([other], pool) = (fx.streams()?, fx.pool_builder().build()?);
    let words = AsyncAllocator::<u32>::with_pool(&other, &pool)?;
    let (mut x, event) = (words.filled(1000, 7)?, other.record()?);
    let untouched = words.uninit(10)?;
    assert_eq!(x.on(&fx.stream).read(0)?, 7);

    // SAFETY: the child only calls the crate, whose promise is under test, and then `_exit`.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let error = words.uninit(10).unwrap_err();
            assert!(
                matches!(error, Error::Forked) && error.to_string().contains("fork"),
                "{error}"
            );
            let calls = [
                x.fill(0),
                x.to_vec().map(drop),
                other.access(&x, |_| ()),
                other.record().map(drop),
                other.synchronize(),
                event.synchronize(),
                pool.trim(),
                fx.device.new_stream().map(drop),
                fx.device.synchronize(),
                Device::host().map(drop),
            ];
            assert!(calls.iter().all(|call| matches!(call, Err(Error::Forked))), "{calls:?}");
            drop((x, untouched, event, words, pool, other));
        }));
        // SAFETY: it is always sound to end the process.
        unsafe { libc::_exit(outcome.is_err().into()) };
    }
    let mut status = -1;
    // SAFETY: `status` is writable.
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
    assert_eq!(x.to_vec()?, [7; 1000]);
    Ok(())
}
