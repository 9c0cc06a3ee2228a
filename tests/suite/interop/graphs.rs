//! Capturing work into a graph, and what may and may not happen meanwhile.

use std::{
    mem::MaybeUninit,
    panic::{AssertUnwindSafe, catch_unwind},
    ptr::null_mut,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread,
    time::{Duration, Instant},
};

use streambox::{
    AsyncAllocator, Backend, DeviceBox, DeviceSliceMut, DeviceVec, Error, Graph, PinnedBox, Result,
    Stream, UntypedAllocator,
};

use crate::harness::{
    libcuda::{Handle, cu},
    *,
};

pub fn cases() -> Vec<Case> {
    // During a capture, no other case could wait for the whole device.
    let capturing = [
        case(step_with_scratch_replays_1000_times_beside_an_allocating_stream).one_seed(),
        case(capture_runs_nothing_and_each_launch_reads_the_latest_values),
        case(launches_on_two_streams_take_turns),
        case(scratch_is_reused_within_the_graph_and_kept_for_its_life),
        case(dropped_graph_keeps_its_scratch_until_its_launch_ends),
        case(launch_on_other_arrays_is_refused).any_strategy(),
        case(array_in_another_place_of_the_list_is_refused).any_strategy(),
        case(array_made_where_the_first_was_freed_is_refused),
        case(what_cannot_be_replayed_is_refused_and_the_capture_goes_on).any_strategy(),
        case(boxes_are_dropped_and_other_streams_work_during_a_capture),
        case(escaped_scratch_and_stream_can_only_be_dropped).any_strategy(),
        case(failed_or_panicking_capture_leaks_nothing).any_strategy(),
        case(empty_graph_launches).any_strategy(),
    ];
    let others = [
        case(another_librarys_capture_is_refused_and_ends_well).on(CUDA).exclusive(),
        case(drop_and_trim_spare_another_librarys_capture_and_leak_nothing).on(CUDA).exclusive(),
        case(launch_on_another_thread_loses_no_wait_of_the_stream).on(CUDA).exclusive(),
        case(opencl_has_no_graphs).on(OPENCL).any_strategy(),
    ];
    capturing.map(|case| case.on(WITH_KERNELS).exclusive()).into_iter().chain(others).collect()
}

const LEN: usize = 4099;

/// Rotates `values` left by one, through two scratch arrays.
fn rotate(fx: &Fixture, stream: &Stream, mut values: DeviceSliceMut<'_, u32>) -> Result<()> {
    let wide = fx.alloc_on::<f64>(stream).convert(&values)?;
    let old = fx.alloc_on::<u32>(stream).convert(&wide)?;
    let (mut body, mut end) = values.split_at_mut(old.len() - 1);
    body.copy_from(old.slice(1..))?;
    end.copy_from(old.slice(..1))
}

fn rotation(fx: &Fixture, values: &mut DeviceBox<u32>) -> Result<Graph> {
    fx.stream.capture(values, |stream, values| rotate(fx, stream, values))
}

fn rotated(values: &[u32], by: usize) -> Vec<u32> {
    [&values[by..], &values[..by]].concat()
}

fn step_with_scratch_replays_1000_times_beside_an_allocating_stream(fx: &Fixture) -> Outcome {
    let (first, with_kernel) = (noise::<u32>(LEN, fx.seed), fx.backend == Backend::Cuda);
    let (mut values, mut digest) = (fx.alloc().upload(&first)?, fx.alloc::<u32>().zeroed(LEN)?);
    let (done, other) = (AtomicBool::new(false), fx.device.new_stream()?);
    let churn = || -> Result<()> {
        loop {
            (1..=8).try_for_each(|n| fx.alloc_on::<u32>(&other).filled(n * LEN, !0).map(drop))?;
            other.synchronize()?;
            if done.load(SeqCst) {
                return Ok(());
            }
        }
    };
    let mut replay = || {
        let graph = fx.stream.capture((&mut values, &mut digest), |stream, (values, digest)| {
            if with_kernel {
                fx.mix(stream, digest, fx.alloc_on(stream).copy(&values)?.slice(..))?;
            }
            rotate(fx, stream, values)
        })?;
        (0..1000).try_for_each(|_| graph.launch(&fx.stream, (&mut values, &mut digest)))?;
        fx.stream.synchronize()
    };
    thread::scope(|scope| {
        let churning = scope.spawn(churn);
        let replayed = catch_unwind(AssertUnwindSafe(&mut replay));
        done.store(true, SeqCst);
        churning.join().unwrap().and(replayed.unwrap())
    })?;

    assert_same(&values.to_vec()?, &rotated(&first, 1000), "the rotated values");
    if with_kernel {
        let mut expected = vec![0; LEN];
        (0..1000).for_each(|step| mix_slices(&mut expected, &rotated(&first, step)));
        assert_same(&digest.to_vec()?, &expected, "the kernel's digest of every step");
    }
    Ok(())
}

fn capture_runs_nothing_and_each_launch_reads_the_latest_values(fx: &Fixture) -> Outcome {
    let [writer, reader] = fx.streams()?;
    let (mut x, mut y) = (fx.alloc::<u8>().filled(LEN, 1)?, fx.alloc::<f32>().zeroed(LEN)?);
    let graph = fx.stream.capture((&x, &mut y), |_, (x, mut y)| y.convert_from(x))?;
    assert_same(&y.to_vec()?, &[0.0; LEN], "the output before a launch");
    for value in [2, 3] {
        fx.delay(&writer, MOMENT)?;
        x.on_mut(&writer).fill(value)?;
        graph.launch(&fx.stream, (&x, &mut y))?;
        x.on_mut(&writer).fill(0)?;
        assert_same(&y.on(&reader).to_vec()?, &[f32::from(value); LEN], "the output");
    }
    Ok(())
}

fn launches_on_two_streams_take_turns(fx: &Fixture) -> Outcome {
    let (first, streams) = (noise::<u32>(LEN, fx.seed), fx.streams::<2>()?);
    let mut values = fx.alloc().upload(&first)?;
    let graph = rotation(fx, &mut values)?;
    fx.delay(&streams[0], MOMENT)?;
    (0..6).try_for_each(|turn| graph.launch(&streams[turn % 2], &mut values))?;
    assert_same(&values.to_vec()?, &rotated(&first, 6), "the values");
    Ok(())
}

fn scratch_is_reused_within_the_graph_and_kept_for_its_life(fx: &Fixture) -> Outcome {
    let first = noise::<u32>(LEN, fx.seed);
    let mut values = fx.alloc().upload(&first)?;
    let graph = fx.stream.capture(&mut values, |stream, mut values| {
        (0..10).try_for_each(|_| rotate(fx, stream, values.slice_mut(..)))
    })?;
    fx.pool.trim()?;
    assert_eq!(fx.pool.stats().live_bytes, LEN * (4 + 8 + 4));
    let bystander = fx.alloc::<u32>().filled(LEN, 7)?;
    graph.launch(&fx.stream, &mut values)?;
    assert_same(&values.to_vec()?, &rotated(&first, 10), "the values");
    assert_same(&bystander.to_vec()?, &[7; LEN], "a later array");
    Ok(())
}

fn dropped_graph_keeps_its_scratch_until_its_launch_ends(fx: &Fixture) -> Outcome {
    let (first, late) = (noise::<u32>(LEN, fx.seed), fx.device.new_stream()?);
    let mut values = fx.alloc().upload(&first)?;
    let graph = rotation(fx, &mut values)?;
    fx.delay(&late, MOMENT)?;
    graph.launch(&late, &mut values)?;
    drop(graph);
    let heirs = [fx.alloc::<u32>().filled(2 * LEN, 7)?, fx.alloc().filled(LEN, 7)?];
    assert_same(&values.to_vec()?, &rotated(&first, 1), "the values");
    for heir in heirs {
        assert_same(&heir.to_vec()?, &vec![7; heir.len()], "a later array");
    }
    Ok(())
}

#[track_caller]
pub(super) fn assert_refused<T>(result: Result<T>, words: &str) {
    let error = result.err().expect("the call is refused");
    assert!(
        matches!(error, Error::InvalidArgument { .. } | Error::Unsupported { .. }),
        "{error:?}"
    );
    assert!(error.to_string().contains(words), "{error}");
}

fn launch_on_other_arrays_is_refused(fx: &Fixture) -> Outcome {
    let (mut x, mut y) = (fx.alloc::<u32>().zeroed(8)?, fx.alloc::<u32>().zeroed(8)?);
    let graph = fx.stream.capture(&mut x, |_, mut x| x.fill(1))?;
    assert_refused(graph.launch(&fx.stream, ()), "0 in place of 1");
    assert_refused(graph.launch(&fx.stream, &mut y), "array 0 is another");
    assert_refused(graph.launch(&fx.stream, x.slice_mut(..7)), "array 0 is another");
    assert_refused(graph.launch(&fx.stream, &x), "borrows differ");
    assert_refused(graph.launch(&fx.stream, x.cast_mut::<f32>()?), "types");
    let elsewhere = streambox::Device::simulated(0)?.new_stream()?;
    assert_error!(graph.launch(&elsewhere, &mut x), Error::WrongDevice { .. });
    assert_eq!((x.to_vec()?, y.to_vec()?), (vec![0; 8], vec![0; 8]));
    graph.launch(&fx.stream, x.slice_mut(..))?;
    assert_eq!(x.to_vec()?, [1; 8]);
    Ok(())
}

fn array_made_where_the_first_was_freed_is_refused(fx: &Fixture) -> Outcome {
    let mut first = fx.alloc::<u32>().zeroed(LEN)?;
    let graph = fx.stream.capture(&mut first, |_, mut x| x.fill(1))?;
    drop(first);
    assert_refused(graph.launch(&fx.stream, &mut fx.alloc::<u32>().zeroed(LEN)?), "another");

    let pinned = || PinnedBox::<u32>::zeroed(&fx.device, LEN);
    let graph = fx.stream.capture(&mut pinned()?, |_, mut x| x.fill(1))?;
    fx.device.synchronize()?;
    assert_refused(graph.launch(&fx.stream, &mut pinned()?), "another");
    Ok(())
}

fn what_cannot_be_replayed_is_refused_and_the_capture_goes_on(fx: &Fixture) -> Outcome {
    let other = fx.device.new_stream()?;
    let (mut x, mut outside) = (fx.alloc::<u32>().zeroed(4)?, fx.alloc::<u32>().zeroed(4)?);
    let (empty, large) = (fx.stream.capture((), |_, ()| Ok(()))?, vec![0u32; 4 * MIB]);
    fx.stream.synchronize()?;
    let graph = fx.stream.capture(&mut x, |stream, mut x| {
        assert_refused(x.copy_from(&outside), "pass the array to `capture`");
        assert_refused(outside.fill(2), "this thread is capturing");
        assert_refused(fx.alloc().copy(&x), "this thread is capturing");
        assert_refused(outside.on_mut(&other).copy_from(&x), "only on the closure's stream");
        assert_refused(x.upload(&[2; 4]), "in a graph");
        assert_refused(fx.alloc_on(stream).upload(&large), "in a graph");
        assert_refused(x.to_vec(), "in a graph");
        assert_refused(x.as_slice(), "");
        assert_refused(stream.record(), "events");
        assert_refused(stream.wait_for(&other), "events");
        assert_refused(stream.run_on_host((), |()| ()), "");
        assert_refused(stream.capture((), |_, ()| Ok(())), "inside a graph");
        assert_refused(empty.launch(stream, ()), "inside a graph");
        assert_refused(DeviceVec::with_max_len(&fx.alloc_on::<u32>(stream), 4), "beforehand");
        assert_refused(UntypedAllocator::new(&fx.pool).allocate(stream, 4), "in a graph");
        if fx.backend == Backend::Cuda {
            assert_refused(fx.device.synchronize(), "being captured");
        }
        x.fill(1)
    })?;
    graph.launch(&fx.stream, &mut x)?;
    assert_eq!((x.to_vec()?, outside.to_vec()?), (vec![1; 4], vec![0; 4]));
    Ok(())
}

fn boxes_are_dropped_and_other_streams_work_during_a_capture(fx: &Fixture) -> Outcome {
    let (first, other) = (noise::<u32>(LEN, fx.seed), fx.device.new_stream()?);
    let (mut values, doomed) = (fx.alloc().upload(&first)?, fx.alloc::<u32>().filled(LEN, 5)?);
    let mut copy = None;
    let graph = fx.stream.capture(&mut values, |stream, values| {
        fx.delay(&other, MOMENT)?;
        copy = Some(fx.alloc_on(&other).copy(&doomed)?);
        drop(doomed);
        rotate(fx, stream, values)?;
        // The capturing thread is the only one that is kept off the real stream.
        let elsewhere = || fx.alloc::<u32>().filled(2 * LEN, 6)?.read(0);
        assert_eq!(thread::scope(|scope| scope.spawn(elsewhere).join()).unwrap()?, 6);
        // A dropped stream's frees would have this wait for the whole device.
        fx.alloc_on::<u32>(&fx.device.new_stream()?).zeroed(LEN)?;
        fx.pool.trim()
    })?;
    graph.launch(&fx.stream, &mut values)?;
    drop(graph);
    assert_same(&values.to_vec()?, &rotated(&first, 1), "the values");
    assert_same(&copy.unwrap().to_vec()?, &[5; LEN], "the copy");
    Ok(())
}

fn escaped_scratch_and_stream_can_only_be_dropped(fx: &Fixture) -> Outcome {
    let (mut x, mut escaped) = (fx.alloc::<u32>().zeroed(4)?, None);
    let graph = fx.stream.capture(&mut x, |stream, mut x| {
        x.copy_from(escaped.insert(fx.alloc_on(stream).filled(4, 1)?))
    })?;
    let mut escaped = escaped.unwrap();
    graph.launch(&fx.stream, &mut x)?;
    fx.device.synchronize()?;
    drop(graph);
    assert_eq!(fx.pool.stats().live_bytes, 16);
    assert_refused(escaped.fill(2), "has ended");
    assert_refused(AsyncAllocator::<u32>::new(escaped.stream()).uninit(4), "has ended");
    assert_refused(x.copy_from(&escaped), "only on the closure's stream");
    assert_refused(escaped.as_slice(), "");
    assert_eq!(x.to_vec()?, [1; 4]);
    Ok(())
}

fn failed_or_panicking_capture_leaks_nothing(fx: &Fixture) -> Outcome {
    let small = fx.pool_builder().limit(MIB).build()?;
    let mut x = fx.alloc().upload(&[1u32, 2, 3])?;
    let failed = fx.stream.capture(&mut x, |stream, x| {
        rotate(fx, stream, x)?;
        AsyncAllocator::<u8>::with_pool(stream, &small)?.uninit(2 * MIB).map(drop)
    });
    assert_error!(failed, Error::OutOfMemory { .. });
    let panicked = catch_unwind(AssertUnwindSafe(|| {
        fx.stream.capture(&mut x, |stream, x| {
            rotate(fx, stream, x)?;
            std::panic::resume_unwind(Box::new(()))
        })
    }));
    assert!(panicked.is_err());
    assert_eq!(fx.pool.stats().live_bytes, 12);
    fx.device.synchronize()?;
    rotation(fx, &mut x)?.launch(&fx.stream, &mut x)?;
    assert_eq!(x.to_vec()?, [2, 3, 1]);
    Ok(())
}

fn empty_graph_launches(fx: &Fixture) -> Outcome {
    let mut none = fx.alloc::<u32>().zeroed(0)?;
    let graph = fx
        .stream
        .capture(&mut none, |stream, mut none| none.copy_from(&fx.alloc_on(stream).zeroed(0)?))?;
    Ok(graph.launch(&fx.stream, &mut none)?)
}

fn wrapped_stream(fx: &Fixture) -> Result<Stream> {
    let owner = fx.device.new_stream()?;
    let handle = owner.cuda_handle()?;
    // SAFETY: the owner keeps the handle.
    unsafe { Stream::from_cuda(&fx.device, handle, owner) }
}

/// Runs `body` while the bare driver captures `theirs` in the strictest mode. The capture must end
/// well and hold nothing. It is ended even if `body` fails, or it would fail later cases too.
fn during_their_capture(fx: &Fixture, theirs: &Stream, body: impl FnOnce() -> Outcome) -> Outcome {
    const GLOBAL: i32 = 0;
    let handle = theirs.cuda_handle()?;
    // SAFETY: as declared in `cuda.h`.
    let begin = |()| unsafe { cu!(cuStreamBeginCapture_v2(handle => Handle, GLOBAL => i32)) };
    fx.stream.access((), begin)?;
    let outcome = catching(body);
    // SAFETY: as declared in `cuda.h`. Given no list, `cuGraphGetNodes` only counts.
    let nodes = fx.stream.access((), |()| unsafe {
        let (mut graph, mut nodes) = (null_mut(), 0);
        cu!(cuStreamEndCapture(handle => Handle, &mut graph => *mut Handle));
        cu!(cuGraphGetNodes(graph => Handle, null_mut() => *mut Handle, &mut nodes => *mut usize));
        cu!(cuGraphDestroy(graph => Handle));
        nodes
    })?;
    assert_eq!(nodes, 0, "our work is in their graph");
    outcome
}

fn another_librarys_capture_is_refused_and_ends_well(fx: &Fixture) -> Outcome {
    let theirs = wrapped_stream(fx)?;
    let mut kept = fx.alloc_on::<u32>(&theirs).filled(LEN, 1)?;
    let doomed: DeviceBox<MaybeUninit<u32>> = fx.alloc_on(&theirs).uninit(LEN)?;
    during_their_capture(fx, &theirs, || {
        assert_refused(kept.fill(2), "another library is capturing");
        assert_refused(theirs.capture((), |_, ()| Ok(())), "another library is capturing");
        assert_refused(UntypedAllocator::new(&fx.pool).allocate(&theirs, 4), "another library");
        drop(doomed);
        assert_eq!(fx.alloc::<u32>().filled(16 * MIB, 3)?.read(0)?, 3);
        Ok(())
    })?;
    assert_same(&kept.to_vec()?, &[1; LEN], "the array");
    Ok(())
}

fn drop_and_trim_spare_another_librarys_capture_and_leak_nothing(fx: &Fixture) -> Outcome {
    // Runs the clean-up that earlier cases have left on the device.
    fx.pool.trim()?;
    let theirs = wrapped_stream(fx)?;
    let words = fx.alloc_on::<u32>(&theirs);
    // The large one leaves a whole chunk, or whole pages, for `trim` to try to give back.
    let (kept, large, shared) =
        (words.filled(LEN, 1)?, words.zeroed(4 * MIB)?, words.filled(LEN, 2)?);
    assert_eq!(shared.on(&fx.stream).read(0)?, 2);

    during_their_capture(fx, &theirs, || {
        drop((large, shared));
        assert_refused(fx.pool.trim(), "another library is capturing");
        assert_eq!(fx.pool.stats().live_bytes, 4 * LEN);
        Ok(())
    })?;

    // A drop that failed would be reported here.
    theirs.synchronize()?;
    assert_same(&kept.to_vec()?, &[1; LEN], "the array that was kept");
    drop(kept);
    fx.pool.trim()?;
    let stats = fx.pool.stats();
    assert_eq!((stats.live_bytes, stats.reserved_bytes), (0, 0));
    assert_eq!(stats.driver_reserved_bytes.unwrap_or(0), 0);
    Ok(())
}

/// Each read makes the stream wait for a late write, while the other thread is launching on it.
fn launch_on_another_thread_loses_no_wait_of_the_stream(fx: &Fixture) -> Outcome {
    let [writer] = fx.streams()?;
    let (mut values, mut late) = (fx.alloc().zeroed(LEN)?, fx.alloc_on(&writer).zeroed(1)?);
    let (graph, is_due) = (rotation(fx, &mut values)?, AtomicBool::new(false));
    let mut read_late = |round: u32| -> Result<u32> {
        fx.delay(&writer, Duration::from_micros(200))?;
        late.fill(round)?;
        is_due.store(true, SeqCst);
        let start = Instant::now();
        while start.elapsed() < Duration::from_micros((round % 16).into()) {}
        fx.alloc().copy(&late)?.read(0)
    };
    thread::scope(|scope| {
        let reader = scope.spawn(|| (1..=2000).map(&mut read_late).collect::<Result<Vec<_>>>());
        while !reader.is_finished() {
            if is_due.swap(false, SeqCst) {
                (0..3).try_for_each(|_| graph.launch(&fx.stream, &mut values))?;
            }
        }
        assert_same(&reader.join().unwrap()?, &Vec::from_iter(1..=2000), "the reads");
        Ok(())
    })
}

fn opencl_has_no_graphs(fx: &Fixture) -> Outcome {
    assert_refused(fx.stream.capture((), |_, ()| Ok(())), "graphs");
    Ok(())
}

fn array_in_another_place_of_the_list_is_refused(fx: &Fixture) -> Outcome {
    type Either<'a> = (Option<&'a DeviceBox<u32>>, Option<&'a mut DeviceBox<u32>>);
    let mut array = fx.alloc::<u32>().zeroed(LEN)?;
    let exclusive: Either<'_> = (None, Some(&mut array));
    let graph = fx.stream.capture(exclusive, |_, (_, view)| view.unwrap().fill(7))?;
    let shared: Either<'_> = (Some(&array), None);
    assert!(graph.launch(&fx.stream, shared).is_err(), "it wrote through a shared borrow");
    Ok(())
}
