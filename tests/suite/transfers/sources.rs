//! Arrays from closures, iterators and unaligned bytes.

use std::{
    collections::HashSet,
    iter,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Mutex, mpsc},
    thread,
    time::Duration,
};

use streambox::{AsyncAllocator, Error, bf16, f16};

use super::{
    STAGED, alone_and_with_threads, assert_nothing_staged, pinned_bytes_at_rest, with_threads,
};
use crate::harness::{
    CPU, Case, Fixture, HOST, KIB, MIB, Outcome, SIMULATED, WITH_KERNELS, assert_error,
    assert_same, case, heap, noise, unwind,
};

pub fn cases() -> Vec<Case> {
    vec![
        case(closure_gives_each_element).one_seed().exclusive(),
        case(elements_of_any_size_and_alignment_work).one_seed().exclusive(),
        case(closure_runs_on_several_threads).on(HOST).exclusive(),
        case(panic_reaches_the_caller_and_leaks_nothing).one_seed().exclusive(),
        case(sources_may_call_back_in).one_seed().exclusive(),
        case(iterator_gives_all_its_items_whatever_its_hint).one_seed(),
        case(sources_work_without_pinned_memory).on(SIMULATED).one_seed(),
        case(sources_work_from_a_closure).on(CPU).one_seed(),
        case(sources_take_no_copy_of_it_all).on(SIMULATED).child(),
        case(capture_refuses_a_source_before_reading_it).on(WITH_KERNELS).one_seed().exclusive(),
        case(array_takes_just_its_size_in_unaligned_bytes).one_seed(),
        case(bytes_convert_at_every_alignment).one_seed(),
        case(conversions_take_no_scratch_of_full_size).on(SIMULATED).one_seed(),
    ]
}

fn value(index: usize) -> u64 {
    (index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

fn values(len: usize) -> Vec<u64> {
    (0..len).map(value).collect()
}

const LONG: usize = STAGED / 8 + 1001;

fn closure_gives_each_element(fx: &Fixture) -> Outcome {
    alone_and_with_threads(fx, || {
        for len in [0, 1, 1000, 64 * KIB + 1, LONG] {
            assert_same(&fx.alloc().from_fn(len, value)?.to_vec()?, &values(len), len);
        }
        assert_error!(fx.alloc().from_fn(usize::MAX / 2, value), Error::SizeOverflow { .. });
        Ok(())
    })
}

fn elements_of_any_size_and_alignment_work(fx: &Fixture) -> Outcome {
    #[derive(Clone, Copy, Debug, PartialEq, bytemuck::AnyBitPattern)]
    #[repr(C, align(256))]
    struct Padded(u64);

    fn check<T: streambox::Element + PartialEq + std::fmt::Debug>(
        fx: &Fixture,
        len: usize,
        make: fn(usize) -> T,
    ) -> Outcome {
        let expected = Vec::from_iter((0..len).map(make));
        assert_same(&fx.alloc().from_fn(len, make)?.to_vec()?, &expected, "from_fn");
        assert_same(
            &fx.alloc().upload_iter((0..len).map(make))?.to_vec()?,
            &expected,
            "upload_iter",
        );
        Ok(())
    }
    alone_and_with_threads(fx, || {
        check(fx, 5, |_| ())?;
        check(fx, 3, |i| Padded(value(i)))?;
        check(fx, 20_000, |i| Padded(value(i)))?;
        check(fx, 130_000, |i| [i as u8, (i >> 8) as u8, (i >> 16) as u8, 1, 2, 3, 4])?;
        check(fx, 70, |i| [i as u8; 70_001])
    })
}

fn closure_runs_on_several_threads(fx: &Fixture) -> Outcome {
    let threads = Mutex::new(HashSet::new());
    let is_alone = || threads.lock().unwrap().len() < 2;
    // Help is not promised for any one piece, so they are slow until it has come.
    let note = |index: usize| {
        if index.is_multiple_of(10_000) && is_alone() {
            threads.lock().unwrap().insert(thread::current().id());
            thread::sleep(Duration::from_millis(2));
        }
        1u64
    };
    with_threads(fx, 3, || {
        for _ in (0..50).take_while(|_| is_alone()) {
            assert_eq!(fx.alloc().from_fn(LONG, note)?.read(0)?, 1);
        }
        assert!(!is_alone());
        Ok(())
    })
}

fn panic_reaches_the_caller_and_leaks_nothing(fx: &Fixture) -> Outcome {
    let before = pinned_bytes_at_rest(fx)?;
    alone_and_with_threads(fx, || {
        for first in [0, LONG / 2, LONG - 1] {
            let failing = |i| match i {
                _ if i == first => unwind("the first"),
                _ if i > first => unwind("a later one"),
                _ => value(i),
            };
            let calls: [&dyn Fn() -> streambox::Result<_>; 2] =
                [&|| fx.alloc().from_fn(LONG, failing), &|| {
                    fx.alloc().upload_iter((0..LONG).map(failing))
                }];
            for call in calls {
                let payload = catch_unwind(AssertUnwindSafe(call)).unwrap_err();
                assert_eq!(payload.downcast_ref(), Some(&"the first"));
                assert_nothing_staged(fx, before)?;
            }
        }
        assert_same(&fx.alloc().from_fn(LONG, value)?.to_vec()?, &values(LONG), "the next");
        Ok(())
    })
}

fn sources_may_call_back_in(fx: &Fixture) -> Outcome {
    let (allocator, all) = (fx.alloc(), values(LONG));
    let nested = |i: usize| match i % 200_000 {
        7 => allocator.upload(&all).and_then(|array| array.read(i)).unwrap(),
        _ => all[i],
    };
    alone_and_with_threads(fx, || {
        assert_same(&allocator.from_fn(LONG, nested)?.to_vec()?, &all, "from_fn");
        assert_same(&allocator.upload_iter((0..LONG).map(nested))?.to_vec()?, &all, "upload_iter");
        Ok(())
    })
}

/// Says that it has a number of items, whatever it has.
struct Hinted<I>(I, usize);

impl<I: Iterator> Iterator for Hinted<I> {
    type Item = I::Item;

    fn next(&mut self) -> Option<I::Item> {
        self.0.next()
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.1, Some(self.1))
    }
}

fn iterator_gives_all_its_items_whatever_its_hint(fx: &Fixture) -> Outcome {
    for len in [0, 1, 8 * KIB, 32 * KIB, 100_001] {
        for hint in [0, 1, len / 2, len, len + 1, 2 * len + 5] {
            let before = fx.pool.stats().allocations;
            let array = fx.alloc().upload_iter(Hinted((0..len).map(value), hint))?;
            let made = fx.pool.stats().allocations - before;
            assert!(made < 128, "{made} arrays for {len} items with a hint of {hint}");
            assert_same(&array.to_vec()?, &values(len), (len, hint));
            assert_eq!(fx.pool.stats().live_arrays, usize::from(len > 0));
        }
    }
    let mut count = 0;
    let resuming = iter::from_fn(|| (count += 1, count != 3).1.then_some(count));
    assert_eq!(fx.alloc::<u8>().upload_iter(resuming)?.to_vec()?, [1, 2]);
    assert_error!(fx.alloc().upload_iter(iter::repeat(1u64)), Error::SizeOverflow { .. });
    Ok(())
}

fn round_trip(
    allocator: &AsyncAllocator<u64>,
) -> streambox::Result<[streambox::DeviceBox<u64>; 3]> {
    let batch = allocator.upload_batch(&[&values(LONG), &[1]])?.swap_remove(0);
    Ok([allocator.from_fn(LONG, value)?, allocator.upload_iter((0..LONG).map(value))?, batch])
}

fn sources_work_without_pinned_memory(fx: &Fixture) -> Outcome {
    // The second has room for a chunk at a time.
    for limit in [0, MIB] {
        fx.device.set_pinned_limit(limit);
        alone_and_with_threads(fx, || {
            for array in round_trip(&fx.alloc())? {
                assert_same(&array.to_vec()?, &values(LONG), limit);
            }
            Ok(())
        })?;
        assert_eq!(fx.device.pinned_stats().peak_reserved_bytes, limit);
    }
    Ok(())
}

fn sources_work_from_a_closure(fx: &Fixture) -> Outcome {
    let (allocator, (send, receive)) = (fx.alloc(), mpsc::channel());
    fx.stream.run_on_host((), move |()| send.send(round_trip(&allocator)).unwrap())?;
    fx.stream.synchronize()?;
    for array in receive.recv()?? {
        assert_same(&array.to_vec()?, &values(LONG), "from a closure");
    }
    Ok(())
}

fn sources_take_no_copy_of_it_all(fx: &Fixture) -> Outcome {
    const LEN: usize = 160 * KIB;
    let (before, caller) = (heap::live_bytes(), thread::current().id());
    let element = |i: usize| {
        assert!(heap::live_bytes() < before + MIB && thread::current().id() == caller);
        [i as u8; KIB]
    };
    assert_eq!(fx.alloc().from_fn(LEN, element)?.read(LEN - 1)?, [255; KIB]);
    assert_eq!(fx.alloc().upload_iter((0..LEN).map(element))?.read(LEN - 1)?, [255; KIB]);
    assert!(fx.device.pinned_stats().peak_reserved_bytes <= 64 * MIB);
    Ok(())
}

fn capture_refuses_a_source_before_reading_it(fx: &Fixture) -> Outcome {
    let (mut array, mut input) = (fx.alloc::<u8>().zeroed(3)?, &[1u8, 2, 3][..]);
    fx.stream.capture(&mut array, |stream, mut array| {
        assert_error!(array.read_from(&mut input), Error::Unsupported { .. });
        let allocator = fx.alloc_on::<u8>(stream);
        assert_error!(allocator.from_fn(1, |_| unwind("called")), Error::Unsupported { .. });
        assert_error!(allocator.upload_batch(&[&[1], &[2]]), Error::Unsupported { .. });
        Ok(())
    })?;
    assert_eq!(input.len(), 3);
    Ok(())
}

fn array_takes_just_its_size_in_unaligned_bytes(fx: &Fixture) -> Outcome {
    let (mut array, bytes) = (fx.alloc::<u16>().zeroed(3)?, [9, 1, 1, 2, 2]);
    array.slice_mut(1..).upload_bytes(&bytes[1..])?;
    assert_error!(array.upload_bytes(&bytes), Error::LengthMismatch { expected: 6, found: 5, .. });
    assert_eq!(array.to_vec()?, [0, 0x101, 0x202]);
    Ok(())
}

fn bytes_convert_at_every_alignment(fx: &Fixture) -> Outcome {
    for (len, skip) in
        [0, 1, 513, 70_001].into_iter().flat_map(|len| (0..4).map(move |it| (len, it)))
    {
        // Any bits but a NaN's.
        let floats =
            noise::<f32>(len, fx.seed).into_iter().map(|x| if x.is_nan() { 0.5 } else { x });
        let floats = Vec::from_iter(floats);
        let bytes = [&[0; 3][..skip], bytemuck::cast_slice(&floats)].concat();
        macro_rules! check {
            ($($type:ty: $convert:expr),*) => {$(
                let found = fx.alloc::<$type>().upload_bytes_converted::<f32>(&bytes[skip..])?;
                let expected = Vec::from_iter(floats.iter().copied().map($convert));
                assert_same(&found.to_vec()?, &expected, (stringify!($type), len, skip));
            )*};
        }
        check!(bf16: bf16::from_f32, f16: f16::from_f32, i32: |x| x as i32, f32: |x| x, f64: f64::from);
    }
    assert_error!(
        fx.alloc::<u8>().upload_bytes_converted::<f32>(&[0; 7]),
        Error::LengthMismatch { expected: 4, found: 7, .. }
    );
    Ok(())
}

fn conversions_take_no_scratch_of_full_size(fx: &Fixture) -> Outcome {
    let (bytes, pool) = (vec![0; 17 * MIB + 1], fx.device.pool());
    let narrow =
        AsyncAllocator::<u32>::new(&fx.stream).upload_bytes_converted::<u64>(&bytes[1..])?;
    assert_eq!(pool.stats().peak_live_bytes, narrow.len() * 4);
    drop(narrow);
    let wide = AsyncAllocator::<u64>::new(&fx.stream).upload_bytes_converted::<u32>(&bytes[1..])?;
    assert_eq!(pool.stats().peak_live_bytes, wide.len() * 8 + 8 * MIB);
    Ok(())
}
