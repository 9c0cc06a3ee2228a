//! What the back end does when the driver fails a call.

use super::{
    super::fake::{Fake, Kind, Model},
    *,
};

/// A kernel's fault, which is no refusal of the call that reports it.
pub(super) const ILLEGAL_ADDRESS: i32 = 700;

#[track_caller]
pub(super) fn assert_failed<T>(result: Result<T>, function: &str, expected: i32) {
    match result.err() {
        Some(Error::Driver { call, code, .. }) => assert_eq!((call, code), (function, expected)),
        other => panic!("expected {function} to fail, but got {other:?}"),
    }
}

/// A stream, and some known bytes on its device.
struct Loaded {
    queue: Box<dyn Queue>,
    addr: Addr,
    bytes: Vec<u8>,
}

impl Loaded {
    fn new(fake: &Fake, len: usize) -> Self {
        let (queue, bytes) = (fake.gpu.new_queue(Priority::Normal).unwrap(), noise(len));
        let addr = fake.gpu.new_heap(MemoryKind::Device).unwrap().allocate(&*queue, len).unwrap();
        // SAFETY: the allocation is that long, and the fake keeps it.
        unsafe { queue.write(addr, raw_bytes(&bytes)) }.unwrap();
        fake.take_calls();
        Self { queue, addr, bytes }
    }

    /// Downloads the bytes, and checks them if that succeeds.
    fn read(&self) -> Result<()> {
        let mut found = vec![0u8; self.bytes.len()];
        // SAFETY: the allocation is that long, and initialised.
        unsafe { self.queue.read(&mut *(&raw mut found[..] as *mut RawBytes), self.addr) }?;
        assert!(found == self.bytes);
        Ok(())
    }
}

#[test]
fn download_whose_later_piece_is_refused_waits_for_the_earlier_one() {
    const HALF: usize = 1 << 20;
    let fake = Fake::new();
    let (loaded, mut host) = (Loaded::new(&fake, 2 * HALF), vec![MaybeUninit::new(0); 2 * HALF]);
    let start = Addr::flat(host.as_mut_ptr());
    fake.on("cuMemcpyAsync", || Ok(()));
    fake.fail("cuMemcpyAsync", code::INVALID_VALUE);
    // SAFETY: the allocation is that long, and the vector outlives every call.
    let read = unsafe {
        assert!(fake.gpu.pinning().unwrap().register(start, HALF, false).unwrap());
        loaded.queue.read(&mut host, loaded.addr)
    };
    assert_failed(read, "cuMemcpyAsync", code::INVALID_VALUE);
    assert_eq!(fake.model().pending, []);
}

#[test]
fn rows_whose_pitch_is_refused_are_copied_one_by_one() {
    let fake = Fake::new();
    let (source, mut target) = (Loaded::new(&fake, 15), Loaded::new(&fake, 6));
    let (dst, src) = (Rows { addr: target.addr, pitch: 2 }, Rows { addr: source.addr, pitch: 5 });
    fake.fail("cuMemcpy2DAsync_v2", code::INVALID_VALUE);
    // SAFETY: both sides hold the rows.
    unsafe { target.queue.copy_rows(dst, src, 2, 3) }.unwrap();
    target.bytes = source.bytes.chunks(5).flat_map(|row| &row[..2]).copied().collect();
    target.read().unwrap();
}

#[test]
fn call_that_is_refused_without_a_context_is_made_again_in_one() {
    use code::*;
    let fake = Fake::new();
    let (queue, context) = (fake.gpu.new_queue(Priority::Normal).unwrap(), fake.gpu.context);
    // SAFETY: the call only writes its output.
    let current = move || output(|out| unsafe { context.api.cuCtxGetCurrent(out) }).unwrap();
    for refusal in [INVALID_VALUE, INVALID_CONTEXT, INVALID_HANDLE, CONTEXT_IS_DESTROYED] {
        for _ in 0..2 {
            let needs_context = move || (current() == context.handle).then_some(()).ok_or(refusal);
            fake.on("cuStreamSynchronize", needs_context);
            fake.on("cuStreamIsCapturing", needs_context);
        }
        queue.synchronize().unwrap();
        queue.check_host_copy().unwrap();
        assert_eq!(current(), CUcontext(0));
    }
    assert_eq!(fake.count("cuStreamSynchronize"), 8);
    assert_eq!(fake.count("cuStreamIsCapturing"), 8);
}

#[test]
fn other_failures_are_not_hidden_by_a_second_try() {
    let fake = Fake::new();
    let queue = fake.gpu.new_queue(Priority::Normal).unwrap();
    let heap = Arc::new(heap::Pools::new(fake.gpu.context)).create().unwrap();
    fake.fail("cuStreamSynchronize", ILLEGAL_ADDRESS);
    assert_failed(queue.synchronize(), "cuStreamSynchronize", ILLEGAL_ADDRESS);
    fake.fail("cuMemAllocFromPoolAsync", code::OUT_OF_MEMORY);
    assert!(matches!(heap.allocate(&*queue, 256), Err(Error::OutOfMemory { .. })));
    assert_eq!(fake.count("cuMemAllocFromPoolAsync"), 1);
}

#[test]
fn failed_map_is_rolled_back_from_any_step() {
    for step in ["cuMemCreate", "cuMemMap", "cuMemSetAccess"] {
        let fake = Fake::new();
        let held = || [Kind::Pages, Kind::Mapping].map(|kind| fake.model().live(kind));
        let reservation = fake.gpu.paging().unwrap().reserve(Model::PAGE).unwrap();
        let map = || {
            let pages = fake.gpu.paging().unwrap().create(Model::PAGE)?;
            // SAFETY: the page is the whole reservation, and is mapped only by the call that succeeds.
            unsafe { reservation.map(0, &*pages) }.map(|()| pages)
        };
        fake.fail(step, code::OUT_OF_MEMORY);
        assert!(matches!(map(), Err(Error::OutOfMemory { .. })), "{step}");
        assert_eq!(held(), [0, 0], "{step}");

        let pages = map().unwrap();
        // SAFETY: that is the mapping, and nothing has used it.
        unsafe { reservation.unmap(0..Model::PAGE) }.unwrap();
        drop((reservation, pages));
        assert_eq!((held(), fake.model().live(Kind::Reservation)), ([0, 0], 0));
    }
}

#[test]
fn download_outlasts_failed_waits_unless_the_device_is_dead() {
    const UNKNOWN: i32 = 999;
    let fake = Fake::new();
    let loaded = Loaded::new(&fake, 2 << 20);
    (0..3).for_each(|_| fake.fail("cuStreamSynchronize", UNKNOWN));
    assert_failed(loaded.read(), "cuStreamSynchronize", UNKNOWN);
    assert!(fake.model().pending.is_empty(), "the copy outlived its destination");

    fake.take_calls();
    fake.fail("cuStreamSynchronize", ILLEGAL_ADDRESS);
    assert_failed(loaded.read(), "cuStreamSynchronize", ILLEGAL_ADDRESS);
    assert_eq!(fake.count("cuStreamSynchronize"), 1);
    fake.model().pending.clear();
}

#[test]
fn event_that_is_found_complete_is_waited_for_too() {
    let fake = Fake::new();
    let event = fake.gpu.new_event(false).unwrap();
    fake.take_calls();
    fake.fail("cuEventQuery", code::NOT_READY);
    assert_eq!([(); 2].map(|()| event.is_complete().unwrap()), [false, true]);
    assert_eq!(fake.take_calls(), ["cuEventQuery", "cuEventQuery", "cuEventSynchronize"]);
}
