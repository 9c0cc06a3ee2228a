//! Two GPUs: those of the fake driver, and one real GPU that is opened twice.

use super::{
    super::fake::{Fake, Kind, Model},
    *,
};
use crate::{
    AsDeviceSliceMut, AsyncAllocator, Device, DeviceVec, PinnedBox, Pool, RegisteredMut, Strategy,
};

const STRATEGIES: [Strategy; 3] = [Strategy::Cached, Strategy::Direct, Strategy::Mapped];
const LEN: usize = 3 << 20;

fn two_fakes() -> Result<(Fake, [Device; 2])> {
    let fake = Fake::new();
    let devices = [Device::new(fake.gpu.clone())?, Device::new(fake.second_gpu())?];
    Ok((fake, devices))
}

fn one_gpu_twice() -> Result<[Device; 2]> {
    let mut context = Gpu::of(&*open(0)?, "")?.context;
    context.id.ordinal = 1000;
    Ok([Device::cuda(0)?, Device::new(Arc::new(Gpu::open(context)?))?])
}

fn allocator(device: &Device, strategy: Strategy) -> Result<AsyncAllocator<u8>> {
    let pool = Pool::builder(device).strategy(strategy).build()?;
    AsyncAllocator::with_pool(&device.new_stream()?, &pool)
}

fn there_and_back(here: &AsyncAllocator<u8>, there: &AsyncAllocator<u8>) -> Result<()> {
    let values = noise(LEN);
    let mut moved = here.transfer(&there.transfer(&here.upload(&values)?)?)?;
    moved.move_to(there.stream())?;
    assert!(moved.to_vec()? == values);
    Ok(())
}

/// Through each kind of the first device's host memory, from and to the second's own memory.
fn through_host_arrays([first, second]: &[Device; 2]) -> Result<()> {
    let there = AsyncAllocator::<u8>::new(&second.new_stream()?);
    let mut pinned = PinnedBox::zeroed(first, LEN)?;
    let mut registered = RegisteredMut::new(first, vec![0; LEN])?;
    for mut host in [pinned.as_device_slice_mut(), registered.as_device_slice_mut()] {
        let values = noise(LEN);
        host.transfer_from(&there.upload(&values)?)?;
        assert!(there.transfer(&host)?.to_vec()? == values);
    }
    Ok(())
}

#[test]
fn copies_both_ways_grant_no_access() -> Result<()> {
    let (fake, [first, second]) = two_fakes()?;
    there_and_back(&allocator(&first, Strategy::Cached)?, &allocator(&second, Strategy::Direct)?)?;
    assert_eq!((fake.count("cuMemcpyPeerAsync"), fake.count("cuMemPoolSetAccess")), (3, 0));
    Ok(())
}

/// Suspending waits for the pool's own device alone.
#[test]
fn suspendable_pools_device_follows_a_copy_that_the_other_makes() -> Result<()> {
    let (fake, [first, second]) = two_fakes()?;
    for suspendable in [false, true] {
        let pool = Pool::builder(&first).suspendable(suspendable).build()?;
        let source = AsyncAllocator::<u8>::with_pool(&first.new_stream()?, &pool)?.zeroed(LEN)?;
        let mut target = allocator(&second, Strategy::Cached)?.zeroed(LEN)?;
        fake.take_calls();
        target.transfer_from(&source)?;
        let calls = fake.take_calls();
        let copy = calls.iter().position(|&call| call == "cuMemcpyPeerAsync").unwrap();
        assert_eq!(calls[copy..].contains(&"cuStreamWaitEvent"), suspendable, "{calls:?}");
    }
    Ok(())
}

#[test]
fn host_arrays_take_ordinary_copies() -> Result<()> {
    let (fake, devices) = two_fakes()?;
    through_host_arrays(&devices)?;
    assert_eq!(fake.count("cuMemcpyPeerAsync"), 0);
    Ok(())
}

#[test]
fn pages_are_exportable_where_the_device_has_such() -> Result<()> {
    for (supported, refused) in [(true, false), (false, false), (true, true)] {
        let mut model = Model::default();
        model.attributes.insert(Attribute::FileDescriptorsSupported as i32, supported.into());
        let fake = Fake::with(model);
        if refused {
            fake.fail("cuMemCreate", code::NOT_SUPPORTED);
        }
        let bytes = allocator(&Device::new(fake.gpu.clone())?, Strategy::Mapped)?;
        let _array = bytes.uninit(LEN)?;
        let model = fake.model();
        let expected = if supported && !refused { model.live(Kind::Pages) } else { 0 };
        assert!(model.live(Kind::Pages) > 0 && model.exportable.len() == expected);
    }
    Ok(())
}

#[test]
fn vectors_pages_are_exportable_only_in_a_pool_that_maps() -> Result<()> {
    for (strategy, suspendable, exportable) in [
        (Strategy::Cached, false, 0),
        (Strategy::Direct, false, 0),
        (Strategy::Mapped, false, 1),
        (Strategy::Cached, true, 1),
    ] {
        let mut model = Model::default();
        model.attributes.insert(Attribute::FileDescriptorsSupported as i32, 1);
        let fake = Fake::with(model);
        let device = Device::new(fake.gpu.clone())?;
        let pool = Pool::builder(&device).strategy(strategy).suspendable(suspendable).build()?;
        let bytes = AsyncAllocator::<u8>::with_pool(&device.new_stream()?, &pool)?;
        let mut vector = DeviceVec::with_max_len(&bytes, LEN)?;
        vector.reserve(1)?;
        let model = fake.model();
        let pages = (model.live(Kind::Pages), model.exportable.len());
        assert_eq!(pages, (1, exportable), "{strategy:?}, suspendable: {suspendable}");
    }
    Ok(())
}

#[test]
fn grant_covers_a_pools_pages_before_and_after_and_no_other_pools() -> Result<()> {
    let (fake, [first, second]) = two_fakes()?;
    let (bytes, other) =
        (allocator(&first, Strategy::Mapped)?, allocator(&first, Strategy::Mapped)?);
    let _private = other.uninit(LEN)?;
    let private = fake.model().live(Kind::Mapping);
    let mut vector = DeviceVec::with_max_len(&bytes, 16 * LEN)?;
    vector.reserve(LEN)?;
    let _before = bytes.uninit(LEN)?;
    assert_eq!(fake.model().reached_by(1), 0);

    bytes.pool().grant_access(&second)?;
    let _after = (bytes.uninit(4 * LEN)?, bytes.uninit(1)?, vector.reserve(4 * LEN)?);
    let model = fake.model();
    assert_eq!(model.reached_by(1), model.live(Kind::Mapping) - private);
    Ok(())
}

#[test]
fn grant_of_a_drivers_pool_is_made_once_and_ends_with_it() -> Result<()> {
    let (fake, [first, second]) = two_fakes()?;
    let pool = Pool::builder(&first).build()?;
    [&second, &second, &first].into_iter().try_for_each(|peer| pool.grant_access(peer))?;
    assert_eq!((fake.count("cuMemPoolSetAccess"), fake.model().reached_by(1)), (1, 1));
    drop(pool);
    assert_eq!(fake.model().reached_by(1), 0);
    Ok(())
}

#[test]
fn grant_without_the_drivers_pools_enables_the_peers_context() -> Result<()> {
    let mut model = Model::default();
    model.attributes.insert(Attribute::MemoryPoolsSupported as i32, 0);
    let fake = Fake::with(model);
    let (first, second) = (Device::new(fake.gpu.clone())?, Device::new(fake.second_gpu())?);
    first.pool().grant_access(&second)?;
    assert_eq!(fake.model().reached_by(1), 1);
    fake.fail("cuCtxEnablePeerAccess", code::PEER_ACCESS_ALREADY_ENABLED);
    Pool::builder(&first).build()?.grant_access(&second)
}

#[test]
fn grant_is_refused_without_a_link_and_can_be_tried_again_after_a_failure() -> Result<()> {
    let (fake, [first, second]) = two_fakes()?;
    let bytes = allocator(&first, Strategy::Mapped)?;
    let _array = bytes.uninit(LEN)?;
    fake.model().linked = false;
    for peer in [&second, &Device::host()?] {
        let refusal = bytes.pool().grant_access(peer);
        assert!(matches!(refusal, Err(Error::Unsupported { .. })), "{refusal:?}");
    }
    assert_eq!(fake.model().reached_by(1), 0);

    fake.model().linked = true;
    fake.fail("cuMemSetAccess", code::INVALID_VALUE);
    assert!(bytes.pool().grant_access(&second).is_err());
    bytes.pool().grant_access(&second)?;
    let model = fake.model();
    assert_eq!(model.reached_by(1), model.live(Kind::Mapping));
    Ok(())
}

#[test]
#[ignore = "needs a CUDA device"]
fn one_gpu_opened_twice_copies_before_and_after_a_grant() -> Result<()> {
    let devices @ [first, second] = &one_gpu_twice()?;
    for strategy in STRATEGIES {
        let (here, there) = (allocator(first, strategy)?, allocator(second, strategy)?);
        there_and_back(&here, &there)?;
        here.pool().grant_access(second)?;
        there.pool().grant_access(first)?;
        let _cached = (here.uninit(8 * LEN)?, there.uninit(8 * LEN)?);
        there_and_back(&here, &there)?;
    }
    through_host_arrays(devices)
}
