//! Registration of memory that the user already has.

use std::{
    io::Write,
    mem,
    ops::{Deref, Range},
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use streambox::{
    AsDeviceSlice, AsDeviceSliceMut, DeviceSlice, Error, PinnedBox, Rectangle, Registered,
    RegisteredMut,
};

use crate::harness::{
    Case, Fixture, MOMENT, Outcome, SIMULATED, STALLABLE, WITH_KERNELS, assert_error, assert_same,
    case, mixed, noise, unwind,
};

const LEN: usize = 3000;

pub fn cases() -> Vec<Case> {
    vec![
        case(owner_comes_back_after_its_copies).many_seeds(),
        case(dropped_owner_outlives_its_copies).many_seeds(),
        case(forgotten_registration_keeps_its_memory),
        case(owner_that_holds_its_elements_inline_works),
        case(read_only_map_is_a_source).provokes(),
        case(kernels_reach_registered_memory).on(WITH_KERNELS),
        case(copy_and_drop_do_not_wait).on(STALLABLE).exclusive(),
        case(scope_ends_after_its_copies_even_by_panic).many_seeds(),
        case(overlapping_ranges_work_and_end_in_either_order).one_seed(),
        case(empty_range_does_nothing).on(SIMULATED).one_seed(),
        case(raw_registrations_are_counted).on(SIMULATED).one_seed(),
        case(memory_pinned_by_others_is_left_to_them).one_seed(),
        case(failure_gives_the_owner_back).on(SIMULATED).one_seed(),
    ]
}

/// Some of a shared allocation.
struct Part(Arc<[u8]>, Range<usize>);

impl Deref for Part {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0[self.1.clone()]
    }
}

fn owner_comes_back_after_its_copies(fx: &Fixture) -> Outcome {
    let sevens = fx.alloc().filled(LEN, 7u32)?;
    let mut registered = RegisteredMut::new(&fx.device, vec![0; LEN].into_boxed_slice())?;
    registered.set_stream(&fx.stream)?;
    fx.delay(&fx.stream, MOMENT)?;
    registered.as_device_slice_mut().copy_from(&sevens)?;
    assert_eq!(*registered.into_inner()?, [7; LEN]);
    Ok(())
}

fn dropped_owner_outlives_its_copies(fx: &Fixture) -> Outcome {
    let values: Arc<[u32]> = [1; LEN].into();
    let (alive, mut array) = (Arc::downgrade(&values), fx.alloc().zeroed(LEN)?);
    let registered = Registered::new(&fx.device, values)?;
    fx.delay(&fx.stream, MOMENT)?;
    array.copy_from(&registered)?;
    drop(registered);
    assert_eq!(array.to_vec()?, [1; LEN]);
    // Another thread's call may be the one that lets go of it.
    while alive.strong_count() > 0 {
        fx.stream.synchronize()?;
    }
    Ok(())
}

fn forgotten_registration_keeps_its_memory(fx: &Fixture) -> Outcome {
    let (registered, mut array) =
        (Registered::new(&fx.device, vec![1u32; LEN])?, fx.alloc().zeroed(LEN)?);
    fx.delay(&fx.stream, MOMENT)?;
    array.copy_from(&registered)?;
    mem::forget(registered);
    std::hint::black_box(vec![2u32; LEN]);
    assert_eq!(array.to_vec()?, [1; LEN]);
    Ok(())
}

fn owner_that_holds_its_elements_inline_works(fx: &Fixture) -> Outcome {
    struct Inline([u8; 3]);
    impl Deref for Inline {
        type Target = [u8];
        fn deref(&self) -> &[u8] {
            &self.0
        }
    }
    let moved = Box::new(Registered::new(&fx.device, Inline([1, 2, 3]))?);
    assert_eq!(fx.alloc().copy(&*moved)?.to_vec()?, [1, 2, 3]);
    assert_eq!(moved.into_inner()?.0, [1, 2, 3]);
    Ok(())
}

fn read_only_map_is_a_source(fx: &Fixture) -> Outcome {
    let (bytes, mut file) = (noise::<u8>(20_001, fx.seed), tempfile::tempfile()?);
    file.write_all(&bytes)?;
    // SAFETY: nothing else has the file.
    let map = Registered::new(&fx.device, unsafe { memmap2::Mmap::map(&file) }?)?;
    assert_same(&fx.alloc().copy(&map)?.to_vec()?, &bytes, "the map");
    assert_same(&map.into_inner()?, &bytes, "the owner");
    Ok(())
}

fn kernels_reach_registered_memory(fx: &Fixture) -> Outcome {
    let mut dst = RegisteredMut::new(&fx.device, vec![1; LEN])?;
    let src = Registered::new(&fx.device, vec![2; LEN])?;
    let address = dst.as_slice()?.as_ptr();
    assert_eq!(fx.stream.access(&dst, |dst| dst.as_ptr())?, address);
    fx.mix(&fx.stream, dst.as_device_slice_mut(), src.as_device_slice())?;
    assert_eq!(dst.as_mut_slice()?, [mixed(1, 2); LEN]);
    Ok(())
}

fn copy_and_drop_do_not_wait(fx: &Fixture) -> Outcome {
    let (registered, mut array) =
        (Registered::new(&fx.device, vec![1u32; LEN])?, fx.alloc().zeroed(LEN)?);
    let stall = fx.stall(&fx.stream)?;
    array.copy_from(&registered)?;
    drop(registered);
    assert!(stall.is_holding());
    drop(stall);
    assert_eq!(array.to_vec()?, [1; LEN]);
    Ok(())
}

fn scope_ends_after_its_copies_even_by_panic(fx: &Fixture) -> Outcome {
    for panics in [false, true] {
        let (mut values, sevens) = (vec![0u32; LEN], fx.alloc().filled(LEN, 7)?);
        let ended = catch_unwind(AssertUnwindSafe(|| {
            fx.device.with_registered_mut(&mut values[1..], |view| {
                fx.delay(&fx.stream, MOMENT).unwrap();
                view.into_on_mut(&fx.stream).copy_from(sevens.slice(1..)).unwrap();
                if panics {
                    unwind("in the scope");
                }
            })
        }));
        assert_eq!(matches!(ended, Ok(Ok(()))), !panics);
        assert_eq!((values[0], &values[1..]), (0, &[7; LEN - 1][..]));
    }
    Ok(())
}

/// Reads `part` with every kind of copy.
fn check_copies(fx: &Fixture, part: &Registered<Part>) -> Outcome {
    let (expected, view) = (part.as_slice()?, part.as_device_slice());
    assert_same(&fx.alloc().copy(part)?.to_vec()?, expected, "a copy");
    assert_same(&fx.alloc().upload(expected)?.to_vec()?, expected, "an upload");
    assert_same(&view.to_vec()?, expected, "a download");
    let mut ends = fx.alloc::<u8>().zeroed(4)?;
    ends.copy_2d_from(part, Rectangle::new(2, 2).source_pitch(expected.len() - 2))?;
    assert_eq!(ends.to_vec()?, [&expected[..2], &expected[expected.len() - 2..]].concat());
    Ok(())
}

fn overlapping_ranges_work_and_end_in_either_order(fx: &Fixture) -> Outcome {
    let bytes: Arc<[u8]> = noise(40_000, fx.seed).into();
    let page = bytes.as_ptr().align_offset(4096);
    let pairs = [
        [5001..15_000, 5001..15_000],
        [5001..15_000, 3..30_001],
        [3..30_001, 5001..15_000],
        [5001..15_000, 9999..25_000],
        [5001..15_000, 15_000..25_000],
        [page + 10..page + 90, page + 100..page + 120],
    ];
    for (ranges, first_to_end) in pairs.iter().flat_map(|ranges| [(ranges, 0), (ranges, 1)]) {
        let mut parts = Vec::new();
        for range in ranges {
            parts.push(Registered::new(&fx.device, Part(bytes.clone(), range.clone()))?);
        }
        parts.iter().try_for_each(|part| check_copies(fx, part))?;
        parts.remove(first_to_end).into_inner()?;
        check_copies(fx, &parts[0])?;
        if let Some(simulator) = fx.device.simulator() {
            assert!(simulator.counts().pinned_bytes >= parts[0].as_slice()?.len());
        }
        parts.remove(0).into_inner()?;
    }
    assert!(fx.device.simulator().is_none_or(|simulator| simulator.counts().pinned_bytes == 0));
    Ok(())
}

fn empty_range_does_nothing(fx: &Fixture) -> Outcome {
    fx.device.default_stream()?;
    let before = fx.simulator().counts();
    let empty = RegisteredMut::new(&fx.device, Vec::<u64>::new())?;
    assert!(empty.as_slice()?.is_empty() && empty.into_inner()?.is_empty());
    // SAFETY: there are no bytes.
    unsafe {
        fx.device.register(std::ptr::null(), 0)?;
        fx.device.unregister(std::ptr::null(), 0)?;
    }
    assert_eq!(fx.simulator().counts(), before);
    Ok(())
}

fn raw_registrations_are_counted(fx: &Fixture) -> Outcome {
    let bytes = noise::<u8>(LEN, fx.seed);
    let (middle, pinned) = (bytes[100..].as_ptr(), || fx.simulator().counts().pinned_bytes);
    // SAFETY: `bytes` outlives the registrations, and the copy is waited for.
    unsafe {
        fx.device.register(middle, 200)?;
        fx.device.register(middle, 200)?;
        let across_the_edge = DeviceSlice::from_raw_parts(&fx.stream, middle, 300);
        assert_eq!(fx.alloc().copy(across_the_edge)?.to_vec()?, bytes[100..400]);
        assert_error!(fx.device.unregister(middle, 199), Error::InvalidArgument { .. });
        fx.device.unregister(middle, 200)?;
        assert_eq!(pinned(), 200);
        fx.device.unregister(middle, 200)?;
        assert_eq!(pinned(), 0);
        assert_error!(fx.device.unregister(middle, 200), Error::InvalidArgument { .. });
    }
    Ok(())
}

fn memory_pinned_by_others_is_left_to_them(fx: &Fixture) -> Outcome {
    // To the table of registrations, the pinned pool is as another library.
    let pinned = PinnedBox::from_slice(&fx.device, &[1u32; LEN])?;
    let copy = fx.device.with_registered(pinned.as_slice()?, |view| fx.alloc().copy(view))??;
    assert_eq!(copy.to_vec()?, [1; LEN]);
    assert_eq!(fx.alloc().copy(&pinned)?.to_vec()?, [1; LEN]);
    if let Some(simulator) = fx.device.simulator() {
        assert_eq!(simulator.counts().pinned_bytes, fx.device.pinned_stats().reserved_bytes);
    }
    Ok(())
}

fn failure_gives_the_owner_back(fx: &Fixture) -> Outcome {
    fx.simulator().fail_call(0);
    let refused = RegisteredMut::new(&fx.device, vec![1u8; 3]).unwrap_err();
    assert!(matches!(refused.error, Error::Driver { .. }));

    let mut registered = RegisteredMut::new(&fx.device, refused.value)?;
    registered.as_device_slice_mut().slice_mut(1..).fill(2)?;
    fx.simulator().fail_call(0);
    assert_eq!(registered.into_inner().unwrap_err().value.into_inner()?, [1, 2, 2]);
    Ok(())
}
