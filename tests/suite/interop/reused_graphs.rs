//! Graphs that run on other arrays, and graphs that share scratch.

use std::thread;

use streambox::{
    AsyncAllocator, Backend, Device, DeviceBox, DeviceSlice, DeviceSliceMut, Error, Graph, Grid,
    Kernel, MemoryKind, Module, PinnedBox, Pool, Rectangle, Registered, Result, SharedScratch,
    Strategy, Stream, embed_files,
};

use super::graphs::assert_refused;
use crate::harness::*;

pub fn cases() -> Vec<Case> {
    let everywhere = [
        case(one_graph_serves_100_requests_as_eager_work_would).one_seed(),
        case(launches_are_ordered_on_the_arrays_that_they_are_given),
        case(views_at_any_offset_and_any_kind_of_memory_will_do).one_seed(),
        case(copy_across_the_edges_of_registrations_moves).any_strategy(),
        case(rectangles_and_long_elements_move).any_strategy(),
        case(other_types_and_lengths_are_refused).any_strategy(),
        case(array_whose_address_was_given_out_must_stay).any_strategy(),
        case(arrays_that_overlapped_must_overlap_alike).any_strategy(),
        case(array_that_was_cast_must_be_aligned_alike).any_strategy(),
        case(eight_graphs_share_16_mib).one_seed(),
        case(sharing_graphs_take_turns_on_any_streams_and_threads),
        case(shared_scratch_stays_with_its_pool_and_goes_with_its_graphs).any_strategy(),
        case(scratch_keeps_its_allocators_label).any_strategy(),
    ];
    // During a capture, no other case could wait for the whole device.
    let mut cases = Vec::from(everywhere.map(|case| case.on(WITH_KERNELS).exclusive()));
    cases.extend([
        case(launch_with_does_not_wait).on(STALLABLE).exclusive(),
        case(foreign_work_on_scratch_stays_while_the_rest_moves).on(CUDA).exclusive(),
        case(nodes_are_updated_for_device_memory_of_any_pool).on(CUDA).child(),
    ]);
    cases
}

const LEN: usize = 4099;

/// A step that has every kind of node, and that shows work which is lost, repeated or misplaced.
struct Step<'a> {
    fx: &'a Fixture,
    /// The host has no kernels in its graphs.
    mix: Option<Kernel>,
}

type Arrays<'a> = (DeviceSlice<'a, u32>, DeviceSliceMut<'a, u32>);

impl<'a> Step<'a> {
    fn new(fx: &'a Fixture) -> Result<Self> {
        let load =
            || Module::load(&fx.device, embed_files!("../harness/kernels.ptx"))?.kernel("mix");
        Ok(Self { fx, mix: (fx.backend == Backend::Cuda).then(load).transpose()? })
    }

    fn run(&self, stream: &Stream, (x, y): Arrays<'_>) -> Result<()> {
        let mut y = y.into_on_mut(stream);
        let wide = self.fx.alloc_on::<f64>(stream).convert(&y)?;
        y.slice_mut(2..).convert_from(wide.slice(..wide.len() - 2))?;
        y.slice_mut(..1).copy_from(x.slice(5..6))?;
        y.slice_mut(1..2).fill(3)?;
        y.slice_mut(9..15).cast_mut::<[u32; 3]>()?.fill([4, 5, 6])?;
        y.slice_mut(100..2100).copy_from(x.slice(7..2007))?;
        let Some(mix) = &self.mix else { return Ok(()) };
        // SAFETY: these are its parameters, and both arrays are that long.
        unsafe { mix.launch(stream, Grid::covering(x.len()), (y, x, x.len())) }
    }

    /// Captures it on arrays whose memory has then gone back to the system.
    fn capture_and_free(&self) -> Result<Graph> {
        let pool = self.fx.pool_builder().build()?;
        let words = AsyncAllocator::<u32>::with_pool(&self.fx.stream, &pool)?;
        let (x, mut y) = (words.zeroed(LEN)?, words.zeroed(LEN)?);
        let graph = self.fx.stream.capture((&x, &mut y), |stream, it| self.run(stream, it))?;
        drop((x, y));
        pool.trim().map(|()| graph)
    }

    /// What running it eagerly `times` times makes of these values.
    fn eagerly(&self, x: &[u32], y: &[u32], times: usize) -> Result<Vec<u32>> {
        let (x, mut y) = (self.fx.alloc().upload(x)?, self.fx.alloc().upload(y)?);
        (0..times).try_for_each(|_| self.run(&self.fx.stream, (x.slice(..), y.slice_mut(..))))?;
        y.to_vec()
    }
}

fn one_graph_serves_100_requests_as_eager_work_would(fx: &Fixture) -> Outcome {
    let (step, streams) = (Step::new(fx)?, fx.streams::<3>()?);
    let graph = step.capture_and_free()?;
    let values = |request: u64| [0, 1000].map(|salt| noise::<u32>(LEN, request + salt));
    let upload = |[x, y]: [Vec<u32>; 2]| Ok((fx.alloc().upload(&x)?, fx.alloc().upload(&y)?));
    let mut requests = (0..100).map(values).map(upload).collect::<Result<Vec<_>>>()?;
    for _ in 0..2 {
        for ((x, y), stream) in requests.iter_mut().zip(streams.iter().cycle()) {
            graph.launch_with(stream, (&*x, y))?;
        }
    }
    for (request, (_, found)) in (0..).zip(&requests) {
        let [x, y] = values(request);
        assert_same(&found.to_vec()?, &step.eagerly(&x, &y, 2)?, request);
    }
    Ok(())
}

fn launches_are_ordered_on_the_arrays_that_they_are_given(fx: &Fixture) -> Outcome {
    let (step, [writer, launcher]) = (Step::new(fx)?, fx.streams()?);
    let (mut first_x, mut first_y) = (fx.alloc().zeroed(LEN)?, fx.alloc().zeroed(LEN)?);
    let graph = fx.stream.capture((&first_x, &mut first_y), |stream, it| step.run(stream, it))?;
    let (mut x, mut y) = (fx.alloc::<u32>().zeroed(LEN)?, fx.alloc::<u32>().zeroed(LEN)?);
    fx.delay(&writer, MOMENT)?;
    x.on_mut(&writer).fill(1)?;
    graph.launch_with(&launcher, (&x, &mut y))?;
    drop(x);
    let _heir = fx.alloc::<u32>().filled(LEN, 9)?;
    // The first launch has yet to run as the graph goes back to its own arrays.
    first_x.fill(2)?;
    graph.launch(&fx.stream, (&first_x, &mut first_y))?;
    assert_same(&y.to_vec()?, &step.eagerly(&[1; LEN], &[0; LEN], 1)?, "the other arrays");
    assert_same(&first_y.to_vec()?, &step.eagerly(&[2; LEN], &[0; LEN], 1)?, "its own");
    Ok(())
}

fn views_at_any_offset_and_any_kind_of_memory_will_do(fx: &Fixture) -> Outcome {
    let step = Step::new(fx)?;
    let (graph, x, y) = (step.capture_and_free()?, noise::<u32>(LEN, 1), noise::<u32>(LEN, 2));
    let expected = step.eagerly(&x, &y, 1)?;
    let mut pools = Vec::from_iter(STRATEGIES.iter().map(|&it| fx.pool_builder().strategy(it)));
    pools.push(Pool::builder(&fx.device).kind(MemoryKind::Managed));
    let check = |mut room: DeviceSliceMut<'_, u32>, offset: usize| -> Outcome {
        room.fill(7)?;
        let (mut source, rest) = room.slice_mut(offset..).into_split_at_mut(LEN);
        let mut target = rest.into_slice_mut(..LEN);
        source.upload(&x).and_then(|()| target.upload(&y))?;
        graph.launch_with(&fx.stream, (&source, target))?;
        let whole = [&vec![7; offset][..], &x, &expected, &vec![7; 64 - offset]].concat();
        assert_same(&room.to_vec()?, &whole, offset);
        Ok(())
    };
    for offset in [0, 1, 2, 3, 31, 63] {
        for pool in &pools {
            let words = AsyncAllocator::with_pool(&fx.stream, &pool.clone().build()?)?;
            check(words.zeroed(2 * LEN + 64)?.slice_mut(..), offset)?;
        }
        check(PinnedBox::zeroed(&fx.device, 2 * LEN + 64)?.slice_mut(..), offset)?;
    }
    Ok(())
}

fn copy_across_the_edges_of_registrations_moves(fx: &Fixture) -> Outcome {
    let (first, mut y) = (PinnedBox::<u32>::zeroed(&fx.device, LEN)?, fx.alloc().zeroed(LEN)?);
    let graph = fx.stream.capture((&first, &mut y), |_, (x, mut y)| y.copy_from(x))?;
    let values = std::sync::Arc::<[u32]>::from(noise::<u32>(LEN, 1));
    fx.device.with_registered(&values[1000..2000], |_| {
        let whole = Registered::new(&fx.device, values.clone())?;
        graph.launch_with(&fx.stream, (&whole, &mut y))?;
        whole.into_inner().map(drop).map_err(Error::from)
    })??;
    assert_same(&y.to_vec()?, &values, "the copy");
    Ok(())
}

fn rectangles_and_long_elements_move(fx: &Fixture) -> Outcome {
    let zeroed = || fx.alloc::<u8>().zeroed(10_000);
    let (x, mut y) = (fx.alloc().upload(&noise::<u8>(10_000, 1))?, zeroed()?);
    let work = |(x, mut y): (DeviceSlice<'_, u8>, DeviceSliceMut<'_, u8>)| {
        y.cast_mut::<[u8; 5000]>()?.fill(std::array::from_fn(|i| i as u8))?;
        y.copy_2d_from(x, Rectangle::new(3, 50).source_pitch(7).destination_pitch(100))
    };
    let graph = fx.stream.capture((&zeroed()?, &mut zeroed()?), |_, arrays| work(arrays))?;
    graph.launch_with(&fx.stream, (&x, &mut y))?;
    let mut expected = zeroed()?;
    work((x.slice(..), expected.slice_mut(..)))?;
    assert_same(&y.to_vec()?, &expected.to_vec()?, "the result");
    Ok(())
}

fn other_types_and_lengths_are_refused(fx: &Fixture) -> Outcome {
    let mut y = fx.alloc::<u32>().zeroed(9)?;
    let graph = fx.stream.capture(&mut fx.alloc::<u32>().zeroed(8)?, |_, mut x| x.fill(1))?;
    assert_refused(graph.launch_with(&fx.stream, ()), "0 in place of 1");
    assert_refused(graph.launch_with(&fx.stream, &mut y), "36 bytes in place of 32");
    assert_refused(graph.launch_with(&fx.stream, y.slice_mut(..7)), "28 bytes in place of 32");
    assert_refused(graph.launch_with(&fx.stream, y.slice(..8)), "borrows differ");
    assert_refused(graph.launch_with(&fx.stream, y.slice_mut(..8).cast_mut::<f32>()?), "types");
    let mut abroad = AsyncAllocator::<u32>::new(&Device::simulated(0)?.new_stream()?).zeroed(8)?;
    assert_error!(graph.launch_with(&fx.stream, &mut abroad), Error::WrongDevice { .. });
    assert_eq!(y.to_vec()?, [0; 9]);
    graph.launch_with(&fx.stream, y.slice_mut(1..))?;
    assert_eq!(y.to_vec()?, [0, 1, 1, 1, 1, 1, 1, 1, 1]);
    Ok(())
}

fn array_whose_address_was_given_out_must_stay(fx: &Fixture) -> Outcome {
    let filled = |value| fx.alloc::<u32>().filled(4, value);
    let (weights, mut y) = (filled(1)?, filled(0)?);
    let graph = fx.stream.capture((&mut filled(0)?, &weights), |stream, (mut y, weights)| {
        stream.access(weights.slice(3..), |_| ())?;
        y.copy_from(weights)
    })?;
    let refused = graph.launch_with(&fx.stream, (&mut y, &filled(2)?));
    assert_refused(refused, "array 1 cannot be replaced: `access` gave out its raw address");
    assert_eq!(y.to_vec()?, [0; 4]);
    graph.launch_with(&fx.stream, (&mut y, &weights))?;
    assert_eq!(y.to_vec()?, [1; 4]);
    drop(weights);
    assert_refused(graph.launch_with(&fx.stream, (&mut y, &filled(2)?)), "cannot be replaced");
    Ok(())
}

fn arrays_that_overlapped_must_overlap_alike(fx: &Fixture) -> Outcome {
    let (first, mut out) = (fx.alloc::<u32>().zeroed(3)?, fx.alloc::<u32>().zeroed(2)?);
    let graph = fx
        .stream
        .capture((&first, first.slice(1..), &mut out), |_, (_, b, mut out)| out.copy_from(b))?;
    let values = fx.alloc::<u32>().upload(&[1, 2, 3])?;
    let refused = graph.launch_with(&fx.stream, (&values, values.slice(..2), &mut out));
    assert_refused(refused, "arrays 0 and 1 overlapped");
    graph.launch_with(&fx.stream, (&values, values.slice(1..), &mut out))?;
    assert_eq!(out.to_vec()?, [2, 3]);
    Ok(())
}

fn array_that_was_cast_must_be_aligned_alike(fx: &Fixture) -> Outcome {
    let (first, mut out) = (fx.alloc::<u8>().zeroed(9)?, fx.alloc::<f64>().zeroed(1)?);
    let graph = fx.stream.capture((first.slice(1..8), &mut out), |_, (bytes, mut out)| {
        out.convert_from(bytes.slice(3..).cast::<u32>()?)
    })?;
    let bytes = fx.alloc::<u8>().upload(&[0, 0, 0, 0, 0, 0, 0, 0, 7, 0, 0, 0])?;
    for start in [0, 2, 3, 4] {
        let refused = graph.launch_with(&fx.stream, (bytes.slice(start..start + 7), &mut out));
        assert_refused(refused, "array 0 is misaligned");
    }
    graph.launch_with(&fx.stream, (bytes.slice(5..), &mut out))?;
    assert_eq!(out.to_vec()?, [7.0]);
    Ok(())
}

fn launch_with_does_not_wait(fx: &Fixture) -> Outcome {
    let step = Step::new(fx)?;
    let (graph, expected) = (step.capture_and_free()?, step.eagerly(&[1; LEN], &[0; LEN], 1)?);
    let new = |_| Ok((fx.alloc().filled(LEN, 1u32)?, fx.alloc::<u32>().zeroed(LEN)?));
    let mut requests = (0..20).map(new).collect::<Result<Vec<_>>>()?;
    let stall = fx.stall(&fx.stream)?;
    requests.iter_mut().try_for_each(|(x, y)| graph.launch_with(&fx.stream, (&*x, y)))?;
    assert!(stall.is_holding());
    drop(stall);
    for (_, y) in requests {
        assert_same(&y.to_vec()?, &expected, "a request");
    }
    Ok(())
}

fn nodes_are_updated_for_device_memory_of_any_pool(fx: &Fixture) -> Outcome {
    let step = Step::new(fx)?;
    let graph = step.capture_and_free()?;
    logs::capture(log::LevelFilter::Debug);
    // The driver does not move a copy between its plain allocations and mapped pages.
    let is_alike = |it: Strategy| (it == Strategy::Mapped) == (fx.strategy == Strategy::Mapped);
    for &strategy in STRATEGIES.iter().filter(|&&it| fx.has_pools() || is_alike(it)) {
        let pool = fx.pool_builder().strategy(strategy).build()?;
        let words = AsyncAllocator::<u32>::with_pool(&fx.stream, &pool)?;
        graph.launch_with(
            &fx.stream,
            (&words.zeroed(LEN)?, words.zeroed(LEN + 1)?.slice_mut(1..)),
        )?;
        let fell_back = logs::take().into_iter().find(|(_, line)| line.contains("each step"));
        assert_eq!(fell_back, None, "{strategy:?}");
    }
    Ok(())
}

fn foreign_work_on_scratch_stays_while_the_rest_moves(fx: &Fixture) -> Outcome {
    let weights = fx.alloc::<u32>().filled(LEN, 5)?;
    let arrays = (&weights, &mut fx.alloc::<u32>().zeroed(LEN)?);
    let graph = fx.stream.capture(arrays, |stream, (weights, mut y)| {
        let mut scratch = fx.alloc_on(stream).copy(&y)?;
        fx.mix(stream, scratch.slice_mut(..), weights)?;
        y.copy_from(&scratch)
    })?;
    let new = |value| fx.alloc().filled(LEN, value);
    let mut requests = (0..4).map(new).collect::<Result<Vec<_>>>()?;
    requests.iter_mut().try_for_each(|y| graph.launch_with(&fx.stream, (&weights, y)))?;
    for (value, y) in (0..).zip(requests) {
        assert_same(&y.to_vec()?, &[mixed(value, 5); LEN], value);
    }
    Ok(())
}

/// Passes `value` to `out` through each of `parts` scratch arrays, which are all live at once.
fn relay(
    (fx, scratch): (&Fixture, &SharedScratch),
    out: &mut DeviceBox<u32>,
    value: u32,
    parts: &[usize],
) -> Result<Graph> {
    scratch.capture(&fx.stream, out, |stream, mut out| {
        let part = |(len, index): (&usize, u32)| fx.alloc_on(stream).filled(len / 4, value + index);
        let parts = parts.iter().zip(0..).map(part).collect::<Result<Vec<_>>>()?;
        let ends = parts.iter().flat_map(|part| [part.slice(..1), part.slice(part.len() - 1..)]);
        out.chunks_mut(1).zip(ends).try_for_each(|(mut out, end)| out.copy_from(end))
    })
}

fn relayed(value: u32, parts: usize) -> Vec<u32> {
    (0..2 * parts as u32).map(|end| value + end / 2).collect()
}

fn eight_graphs_share_16_mib(fx: &Fixture) -> Outcome {
    let shapes: [&[usize]; 8] = [
        &[16 * MIB],
        &[16 * MIB],
        &[8 * MIB; 2],
        &[MIB; 16],
        &[KIB, 16 * MIB],
        &[3 * MIB + 4, 5 * MIB, 7 * MIB],
        &[2 * MIB],
        &[KIB],
    ];
    let (scratch, mut graphs) = (SharedScratch::new(), Vec::new());
    for (parts, value) in shapes.into_iter().zip((0..).step_by(100)) {
        let mut out = fx.alloc().zeroed(2 * parts.len())?;
        graphs.push((relay((fx, &scratch), &mut out, value, parts)?, out, value));
    }
    let stats = fx.pool.stats();
    assert!(stats.live_bytes < 17 * MIB && stats.reserved_bytes <= 20 * MIB, "{stats:?}");
    graphs.iter_mut().try_for_each(|(graph, out, _)| graph.launch(&fx.stream, out))?;
    for (_, out, value) in graphs {
        assert_eq!(out.to_vec()?, relayed(value, out.len() / 2));
    }
    Ok(())
}

fn sharing_graphs_take_turns_on_any_streams_and_threads(fx: &Fixture) -> Outcome {
    let (scratch, mut jobs) = (SharedScratch::new(), Vec::new());
    for (stream, value) in fx.streams::<3>()?.into_iter().zip([100, 200, 300]) {
        let graph = relay((fx, &scratch), &mut fx.alloc().zeroed(4)?, value, &[64 * KIB; 2])?;
        jobs.push((graph, stream, value));
    }
    assert_eq!(fx.pool.stats().live_bytes, 128 * KIB);
    let serve = |(graph, stream, value): &(Graph, Stream, u32)| -> Result<()> {
        let mut outs = fx.alloc_on::<u32>(stream).zeroed(4 * 20)?;
        outs.chunks_mut(4).try_for_each(|out| graph.launch_with(stream, out))?;
        assert_eq!(outs.to_vec()?, relayed(*value, 2).repeat(20));
        Ok(())
    };
    thread::scope(|scope| {
        let threads = Vec::from_iter(jobs.iter().map(|job| scope.spawn(move || serve(job))));
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })?;

    let mut outs = fx.alloc::<u32>().zeroed(4 * jobs.len())?;
    for ((graph, stream, _), out) in jobs.iter().zip(outs.chunks_mut(4)) {
        graph.launch_with(stream, out)?;
    }
    assert_eq!(outs.to_vec()?, [100, 200, 300].map(|value| relayed(value, 2)).concat());
    Ok(())
}

fn shared_scratch_stays_with_its_pool_and_goes_with_its_graphs(fx: &Fixture) -> Outcome {
    let (scratch, other) = (SharedScratch::new(), fx.pool_builder().build()?);
    let with = |pool: &Pool, sizes: &[usize]| {
        scratch.capture(&fx.stream, (), |stream, ()| {
            let bytes = AsyncAllocator::<u8>::with_pool(stream, pool)?;
            sizes.iter().try_for_each(|&size| bytes.zeroed(size).map(drop))
        })
    };
    let live = || (fx.pool.stats().live_bytes, other.stats().live_bytes);
    let (first, elsewhere) = (with(&fx.pool, &[4096])?, with(&other, &[4096])?);
    // What was split is joined again.
    let second = with(&fx.pool, &[1000, 4096])?;
    assert_eq!(live(), (4096, 4096));
    drop((first, elsewhere));
    assert_eq!(live(), (4096, 0));
    second.launch(&fx.stream, ())?;
    drop(second);
    assert_eq!(live(), (0, 0));
    Ok(())
}

fn scratch_keeps_its_allocators_label(fx: &Fixture) -> Outcome {
    let pool = fx.pool_builder().tracked(true).build()?;
    let _graph = fx.stream.capture((), |stream, ()| {
        AsyncAllocator::<u8>::with_pool(stream, &pool)?.with_label("scores").zeroed(100).map(drop)
    })?;
    let live = pool.live_arrays()?;
    assert_eq!(Vec::from_iter(live.iter().map(|it| it.label.as_deref())), [Some("scores")]);
    Ok(())
}
