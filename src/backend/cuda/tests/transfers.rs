//! Which calls a transfer makes of the driver: the paths that only this back end takes.

use std::thread;

use super::{
    super::fake::{Fake, Kind, Model},
    failures::{ILLEGAL_ADDRESS, assert_failed},
    *,
};
use crate::{AsDeviceSliceMut, AsyncAllocator, Device, PinnedBox, Pool, RegisteredMut};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

struct Scene {
    device: Device,
    bytes: AsyncAllocator<u8>,
    fake: Fake,
}

impl Scene {
    fn new() -> Result<Self> {
        Self::with(Attribute::MemoryPoolsSupported, 1)
    }

    fn with(attribute: Attribute, value: i32) -> Result<Self> {
        let mut model = Model::default();
        model.attributes.insert(attribute as i32, value);
        let fake = Fake::with(model);
        let device = Device::new(fake.gpu.clone())?;
        device.set_copy_threads(2);
        Ok(Self { bytes: AsyncAllocator::new(&device.new_stream()?), device, fake })
    }

    fn waits(&self) -> usize {
        ["cuStreamSynchronize", "cuCtxSynchronize"].map(|call| self.fake.count(call)).iter().sum()
    }

    fn pinned(&self) -> [usize; 2] {
        [Kind::Pinned, Kind::Registered].map(|kind| self.fake.model().live(kind))
    }
}

/// The fake makes a copy of pageable memory at once, and leaves one of pinned memory pending.
#[test]
fn short_uploads_are_queued_from_the_pinned_pool_with_few_events() -> Result<()> {
    let (s, values) = (Scene::new()?, noise(8 * KIB));
    let arrays = Result::<Vec<_>>::from_iter((0..20).map(|_| s.bytes.upload(&values)))?;
    assert_eq!(s.fake.model().pending.len(), 20);
    assert_eq!((s.fake.count("cuEventRecord"), s.waits()), (0, 0));
    assert_eq!(s.device.pinned_stats().live_bytes, 20 * values.len());

    // Nothing waits, and yet the blocks come back.
    (0..2000).try_for_each(|_| s.bytes.upload(&values).map(drop))?;
    assert!(s.fake.count("cuEventRecord") <= 64 && s.waits() == 0);
    assert_eq!(s.device.pinned_stats().reserved_bytes, 2 * MIB);

    assert!(arrays.iter().all(|array| array.to_vec().unwrap() == values));
    assert_eq!(s.device.pinned_stats().live_bytes, 0);
    s.device.trim_pinned()?;
    assert_eq!(s.pinned(), [0, 0]);
    Ok(())
}

#[test]
fn only_the_first_short_upload_to_an_idle_stream_is_the_drivers() -> Result<()> {
    let (s, values) = (Scene::new()?, noise(32 * KIB));
    let mut array = s.bytes.upload(&values)?;
    s.bytes.stream().synchronize()?;
    for staged in 0..3 {
        array.upload(&values)?;
        assert_eq!(s.device.pinned_stats().live_bytes, staged * values.len());
    }
    Ok(())
}

#[test]
fn every_size_round_trips() -> Result<()> {
    let (s, values) = (Scene::new()?, noise(10 * MIB));
    let edges = [2 * KIB, 8 * KIB, 128 * KIB, 256 * KIB, 512 * KIB, MIB, 4 * MIB, 9 * MIB];
    for len in edges.into_iter().flat_map(|edge| edge - 1..=edge + 1) {
        assert!(s.bytes.upload(&values[1..=len])?.to_vec()? == values[1..=len], "{len} bytes");
    }
    Ok(())
}

#[test]
fn blocks_of_a_stream_that_is_dropped_or_left_come_back() -> Result<()> {
    let (s, values) = (Scene::new()?, noise(8 * KIB));
    s.bytes.upload(&values)?;
    AsyncAllocator::new(&s.device.new_stream()?).upload(&values)?;
    s.device.trim_pinned()?;
    assert_eq!((s.pinned(), s.device.pinned_stats().reserved_bytes), ([0, 0], 0));
    Ok(())
}

#[test]
fn pinned_slice_is_staged_only_if_its_stream_is_busy() -> Result<()> {
    let (s, values) = (Scene::new()?, noise(2 * MIB));
    let mut source = PinnedBox::from_slice(&s.device, &values)?;
    let mut arrays = vec![s.bytes.upload(source.as_slice()?)?];
    assert_eq!((s.device.pinned_stats().live_bytes, s.waits()), (2 * MIB, 1));

    arrays.push(s.bytes.copy(&arrays[0])?);
    arrays.push(s.bytes.upload(source.as_slice()?)?);
    assert_eq!(s.waits(), 1);
    source.as_mut_slice()?.fill(0);
    assert!(arrays.iter().all(|array| array.to_vec().unwrap() == values));
    Ok(())
}

#[test]
fn device_that_reads_pageable_memory_in_place_is_never_left_any() -> Result<()> {
    for (len, limit) in [1, 100 * KIB].into_iter().flat_map(|len| [(len, 8 * MIB), (len, 0)]) {
        let s = Scene::with(Attribute::PageableMemoryAccessUsesHostPageTables, 1)?;
        s.device.set_pinned_limit(limit);
        let mut values = vec![7; len];
        let array = s.bytes.upload(&values)?;
        values.fill(0);
        // From the pinned pool, the copy need not have been waited for.
        assert_eq!(s.fake.model().pending.len(), usize::from(limit > 0));
        assert!(array.to_vec()? == vec![7; len]);
    }
    Ok(())
}

#[test]
fn block_of_a_short_download_serves_again_after_a_refused_copy() -> Result<()> {
    let s = Scene::new()?;
    let array = s.bytes.upload(&[7; 100])?;
    s.fake.fail("cuMemcpyAsync", code::INVALID_VALUE);
    assert_failed(array.to_vec(), "cuMemcpyAsync", code::INVALID_VALUE);
    assert_eq!(array.to_vec()?, [7; 100]);
    assert_eq!((s.pinned(), s.device.pinned_stats().live_bytes), ([1, 0], 0));
    Ok(())
}

#[test]
fn block_of_a_short_download_is_kept_after_a_failed_wait() -> Result<()> {
    let s = Scene::new()?;
    let array = s.bytes.upload(&[7; 100])?;
    s.fake.fail("cuStreamSynchronize", ILLEGAL_ADDRESS);
    assert_failed(array.to_vec(), "cuStreamSynchronize", ILLEGAL_ADDRESS);
    assert_eq!(s.fake.model().pending.len(), 1, "the copy might yet write to the block");
    assert_eq!(s.device.pinned_stats().live_bytes, 256);
    assert_eq!(array.to_vec()?, [7; 100]);
    assert_eq!(s.device.pinned_stats().live_bytes, 0);
    Ok(())
}

#[test]
fn short_copies_work_while_the_driver_has_no_pinned_memory() -> Result<()> {
    let (s, values) = (Scene::new()?, noise(10 * KIB));
    (0..2).for_each(|_| s.fake.fail("cuMemHostAlloc", code::OUT_OF_MEMORY));
    let array = s.bytes.upload(&values)?;
    assert!(array.to_vec()? == values && s.pinned() == [0, 0]);
    assert!(array.to_vec()? == values && s.pinned() == [1, 0]);
    Ok(())
}

#[test]
#[cfg(target_os = "linux")]
fn large_slab_is_registered_where_that_works_and_is_as_good() -> Result<()> {
    use Attribute::CanUseHostPointerForRegisteredMem as Reaches;
    for (reaches, refuses, expected) in [(1, false, [0, 1]), (1, true, [1, 0]), (0, false, [1, 0])]
    {
        let (s, values) = (Scene::with(Reaches, reaches)?, noise(9 * MIB + 1));
        if refuses {
            s.fake.fail("cuMemHostRegister_v2", code::INVALID_VALUE);
        }
        let pinned = PinnedBox::from_slice(&s.device, &values)?;
        assert!(s.pinned() == expected && pinned.as_slice()? == values);
        drop(pinned);
        s.device.trim_pinned()?;
        assert_eq!(s.pinned(), [0, 0]);
    }
    Ok(())
}

#[test]
fn batches_take_a_launch_for_hundreds_of_copies() -> Result<()> {
    let (s, values) = (Scene::new()?, noise(3000));
    let sources = s.bytes.upload_batch(&Vec::from_iter(values.chunks(3)))?;
    let mut targets = s.bytes.upload_batch(&[&[0; 3][..]; 1000])?;
    s.bytes.stream().copy_batch(targets.iter_mut().zip(&sources))?;
    assert_eq!((s.fake.count("cuLaunchKernel"), s.fake.count("cuMemcpyAsync")), (15, 0));
    assert!(targets.iter().flat_map(|array| array.to_vec().unwrap()).eq(values));
    Ok(())
}

#[test]
fn batch_copies_what_kernels_cannot_reach_by_the_driver() -> Result<()> {
    let s = Scene::with(Attribute::CanUseHostPointerForRegisteredMem, 0)?;
    let (source, mut host) = (s.bytes.upload(&[1, 2])?, RegisteredMut::new(&s.device, vec![0; 2])?);
    let (front, back) = host.as_device_slice_mut().into_split_at_mut(1);
    s.bytes.stream().copy_batch([(front, source.slice(1..)), (back, source.slice(..1))])?;
    assert_eq!((host.into_inner()?, s.fake.count("cuLaunchKernel")), (vec![2, 1], 0));
    Ok(())
}

#[test]
fn long_future_pins_nothing_on_its_own_thread_and_keeps_the_values_of_the_call() -> Result<()> {
    let (s, values) = (Scene::new()?, noise(40 * MIB));
    let mut array = s.bytes.upload(&values)?;
    s.device.trim_pinned()?;
    let future = array.to_vec_async();
    assert_eq!(s.pinned(), [0, 0]);
    array.upload(&vec![0; values.len()])?;

    let caller = thread::current().id();
    s.fake.on("cuMemcpyAsync", move || (thread::current().id() != caller).then_some(()).ok_or(1));
    assert!(pollster::block_on(future)? == values);
    assert_eq!(s.device.pool().stats().live_bytes, values.len());
    Ok(())
}

#[test]
fn long_future_leaves_the_last_of_the_devices_memory_alone() -> Result<()> {
    let (s, values) = (Scene::new()?, noise(20 * MIB));
    let array = s.bytes.upload(&values)?;
    let _rest = s.bytes.uninit(s.device.memory_info()?.free.unwrap() - 60 * MIB)?;
    let (live, future) = (s.device.pool().stats().live_bytes, array.to_vec_async());
    assert_eq!(s.device.pool().stats().live_bytes, live);
    assert!(pollster::block_on(future)? == values);
    Ok(())
}

#[test]
fn long_future_takes_from_its_arrays_pool_only_if_that_has_room_to_spare() -> Result<()> {
    let (s, values) = (Scene::new()?, noise(16 * MIB));
    for (limit, copies) in [(100 * MIB, 2), (60 * MIB, 1)] {
        let pool = Pool::builder(&s.device).limit(limit).build()?;
        let array = AsyncAllocator::with_pool(s.bytes.stream(), &pool)?.upload(&values)?;
        let future = array.to_vec_async();
        assert_eq!(pool.stats().live_bytes, copies * values.len());
        assert!(pollster::block_on(future)? == values);
    }
    assert_eq!(s.device.pool().stats().peak_live_bytes, 0);
    Ok(())
}

#[test]
fn short_download_asks_about_no_address() -> Result<()> {
    let (s, values) = (Scene::new()?, noise(16 * KIB));
    let array = s.bytes.upload(&values)?;
    s.fake.take_calls();
    assert_eq!(array.to_vec()?, values);
    assert_eq!((s.fake.count("cuPointerGetAttributes"), s.waits()), (0, 1));
    Ok(())
}
