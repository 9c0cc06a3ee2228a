//! The device of the loom models. It runs nothing, and panics at work that could race.
//!
//! Each queue has a vector clock: for every queue, how much of its work comes before the next
//! thing enqueued here. Events carry clocks between queues, and to the host.
//!
//! ```sh
//! RUSTFLAGS="--cfg streambox_loom" cargo test --lib --target-dir target/loom loom
//! ```

use std::{
    any::Any,
    ops::Range,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::Ordering::{AcqRel, Relaxed},
    },
    time::Duration,
};

use loom::{sync::atomic::AtomicUsize, thread};

use super::{
    Addr, DeviceInfo, Driver, Heap, Job, MemoryInfo, MemoryKind, Priority, Queue, RawBytes,
    RawEvent, Rows,
};
use crate::{
    element::Scalar,
    error::Result,
    identity::{Backend, DeviceId},
};

/// Runs `body` under every schedule with up to two preemptions, or `LOOM_MAX_PREEMPTIONS`.
pub(crate) fn model(body: impl Fn(Arc<dyn Driver>) + Copy + Send + Sync + 'static) {
    model_up_to(2, body);
}

/// The same with another number of preemptions.
pub(crate) fn model_up_to(
    preemptions: usize,
    body: impl Fn(Arc<dyn Driver>) + Copy + Send + Sync + 'static,
) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(preemptions);
    model.max_branches = 10_000;
    model.check(move || {
        crate::sys::loom::begin_run();
        spawn(move || body(Arc::new(Mock::default()))).join().unwrap();
    });
}

/// Runs both at once, and gives their results.
pub(crate) fn race<A: Send + 'static, B>(
    a: impl FnOnce() -> A + Send + 'static,
    b: impl FnOnce() -> B,
) -> (A, B) {
    let (a, b) = (spawn(a), b());
    (a.join().unwrap(), b)
}

/// Loom's usual stack is too small for a debug build.
fn spawn<R: Send + 'static>(body: impl FnOnce() -> R + Send + 'static) -> thread::JoinHandle<R> {
    thread::Builder::new().stack_size(1 << 16).spawn(body).unwrap()
}

/// Enqueues work on `range`. Panics unless it comes after all earlier work that it conflicts with.
pub(crate) fn launch(queue: &dyn Queue, range: Range<usize>, writes: bool) -> Result<()> {
    let MockQueue { device, index } = (queue as &dyn Any).downcast_ref().unwrap();
    let mut state = device.call_on(*index);
    state.queues[*index][*index] += 1;
    let clock = merged(state.queues[*index], state.ended);
    let races = |old: &&Work| {
        (writes || old.writes)
            && (old.range.start < range.end && range.start < old.range.end)
            && clock[old.queue] < old.number
    };
    let new = Work { queue: *index, number: clock[*index], range: range.clone(), writes };
    if let Some(old) = state.work.iter().find(races) {
        panic!("{new:?} races with {old:?}");
    }
    state.work.push(new);
    Ok(())
}

const QUEUES: usize = 4;

type Clock = [u32; QUEUES];

fn merged(a: Clock, b: Clock) -> Clock {
    std::array::from_fn(|queue| a[queue].max(b[queue]))
}

#[derive(Debug)]
struct Work {
    queue: usize,
    number: u32,
    range: Range<usize>,
    writes: bool,
}

#[derive(Default)]
struct State {
    queues: Vec<Clock>,
    events: Vec<Clock>,
    /// Work ends only when the host waits for it.
    ended: Clock,
    work: Vec<Work>,
    allocated: usize,
}

#[derive(Clone, Default)]
struct Mock {
    state: Arc<Mutex<State>>,
    calls: Arc<AtomicUsize>,
    enqueued: Arc<[AtomicUsize; QUEUES]>,
}

impl Mock {
    /// Lets loom switch threads here, but orders no memory: a loom mutex would, and so hide an
    /// ordering that is too weak in the code under test.
    fn call(&self) -> MutexGuard<'_, State> {
        self.calls.fetch_add(1, Relaxed);
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A queue puts its calls in one order, and so each happens before the next.
    fn call_on(&self, queue: usize) -> MutexGuard<'_, State> {
        self.enqueued[queue].fetch_add(1, AcqRel);
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Trait methods that no model reaches.
macro_rules! unused {
    ($($($qualifier:ident)+ ($($argument:ty),*) -> $output:ty;)*) => {$(
        $($qualifier)+(&self, $(_: $argument),*) -> Result<$output> {
            unreachable!("the mock has no `{}`", stringify!($($qualifier)+))
        }
    )*};
}

impl Driver for Mock {
    fn id(&self) -> DeviceId {
        DeviceId { backend: Backend::Simulated, ordinal: 0 }
    }

    fn memory_info(&self) -> Result<MemoryInfo> {
        Ok(MemoryInfo { free: None, total: None })
    }

    fn new_queue(&self, _: Priority) -> Result<Box<dyn Queue>> {
        let queues = &mut self.call().queues;
        queues.push(Clock::default());
        Ok(Box::new(MockQueue { device: self.clone(), index: queues.len() - 1 }))
    }

    fn new_event(&self, _: bool) -> Result<Box<dyn RawEvent>> {
        let events = &mut self.call().events;
        events.push(Clock::default());
        Ok(Box::new(MockEvent { device: self.clone(), index: events.len() - 1 }))
    }

    fn new_heap(&self, _: MemoryKind) -> Result<Box<dyn Heap>> {
        Ok(Box::new(self.clone()))
    }

    fn synchronize(&self) -> Result<()> {
        let mut state = self.call();
        state.ended = state.queues.iter().copied().fold(state.ended, merged);
        Ok(())
    }

    unused! {
        fn info() -> DeviceInfo;
    }
}

impl Heap for Mock {
    fn is_stream_ordered(&self) -> bool {
        true
    }

    fn allocate(&self, _: &dyn Queue, bytes: usize) -> Result<Addr> {
        let mut state = self.call();
        state.allocated += bytes;
        Ok(Addr { buffer: 0, offset: state.allocated - bytes })
    }

    unsafe fn free(&self, queue: Option<&dyn Queue>, addr: Addr, bytes: usize) -> Result<()> {
        // A model that has failed must be left to unwind.
        let Some(queue) = queue.filter(|_| !std::thread::panicking()) else { return Ok(()) };
        launch(queue, addr.offset..addr.offset + bytes, true)
    }
}

struct MockQueue {
    device: Mock,
    index: usize,
}

impl Queue for MockQueue {
    fn handle(&self) -> usize {
        self.index
    }

    fn synchronize(&self) -> Result<()> {
        let mut state = self.device.call_on(self.index);
        state.ended = merged(state.ended, state.queues[self.index]);
        Ok(())
    }

    fn record(&self, event: &dyn RawEvent) -> Result<()> {
        let mut state = self.device.call_on(self.index);
        state.events[MockEvent::index(event)] = state.queues[self.index];
        Ok(())
    }

    fn wait(&self, event: &dyn RawEvent) -> Result<()> {
        let State { queues, events, .. } = &mut *self.device.call_on(self.index);
        queues[self.index] = merged(queues[self.index], events[MockEvent::index(event)]);
        Ok(())
    }

    unsafe fn write(&self, dst: Addr, src: &RawBytes) -> Result<()> {
        launch(self, dst.offset..dst.offset + src.len(), true)
    }

    unsafe fn read(&self, dst: &mut RawBytes, src: Addr) -> Result<()> {
        launch(self, src.offset..src.offset + dst.len(), false).and_then(|()| self.synchronize())
    }

    unused! {
        unsafe fn fill(Addr, usize, &RawBytes) -> ();
        unsafe fn convert(Addr, Scalar, Addr, Scalar, usize) -> ();
        unsafe fn copy(Addr, Addr, usize) -> ();
        unsafe fn copy_rows(Rows, Rows, usize, usize) -> ();
    }
}

struct MockEvent {
    device: Mock,
    index: usize,
}

impl MockEvent {
    fn index(event: &dyn RawEvent) -> usize {
        (event as &dyn Any).downcast_ref::<Self>().unwrap().index
    }
}

impl RawEvent for MockEvent {
    fn is_complete(&self) -> Result<bool> {
        let state = self.device.call();
        Ok(merged(state.ended, state.events[self.index]) == state.ended)
    }

    fn synchronize(&self) -> Result<()> {
        let mut state = self.device.call();
        state.ended = merged(state.ended, state.events[self.index]);
        Ok(())
    }

    unused! {
        fn notify(super::QueuePosition, Job) -> ();
        fn since(&dyn RawEvent) -> Duration;
    }
}
