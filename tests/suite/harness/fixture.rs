//! What a case is given: a device, and a stream and a pool of its own.

use std::{
    thread,
    time::{Duration, Instant},
};

use streambox::{
    AsyncAllocator, Backend, Device, Pool, PoolBuilder, Result, Simulator, Strategy, Stream,
};

use super::{Outcome, libcuda};

pub struct Fixture {
    pub backend: Backend,
    pub strategy: Strategy,
    /// The simulated device's seed. Cases take their own random numbers from it too.
    pub seed: u64,
    pub device: Device,
    pub stream: Stream,
    pub pool: Pool,
    pub(super) exclusive: bool,
}

pub(super) fn open(backend: Backend, seed: u64) -> Result<Device> {
    match backend {
        Backend::Host => Device::host(),
        Backend::Simulated => Device::simulated(seed),
        Backend::Cuda => Device::cuda(0),
        #[cfg(feature = "opencl")]
        Backend::OpenCl => Device::find_opencl(None, streambox::DeviceType::Gpu),
        #[cfg(not(feature = "opencl"))]
        Backend::OpenCl => Device::opencl(0),
        _ => unreachable!("the suite does not know {backend}"),
    }
}

impl Fixture {
    pub fn new(backend: Backend, strategy: Strategy, seed: u64) -> Outcome<Self> {
        let device = open(backend, seed)?;
        let pool = Pool::builder(&device).strategy(strategy).build()?;
        let stream = device.new_stream()?;
        if backend == Backend::Cuda {
            // Loading a module may wait for the whole device, so not in the middle of a case.
            stream.access((), |()| libcuda::load_kernels())?;
        }
        Ok(Self { backend, strategy, seed, device, stream, pool, exclusive: false })
    }

    /// An allocator on the fixture's stream and pool.
    pub fn alloc<T>(&self) -> AsyncAllocator<T> {
        self.alloc_on(&self.stream)
    }

    /// An allocator on the fixture's pool.
    pub fn alloc_on<T>(&self, stream: &Stream) -> AsyncAllocator<T> {
        AsyncAllocator::with_pool(stream, &self.pool).expect("the stream is on the pool's device")
    }

    /// New streams: `let [a, b] = fx.streams()?`.
    pub fn streams<const N: usize>(&self) -> Result<[Stream; N]> {
        let streams = (0..N).map(|_| self.device.new_stream()).collect::<Result<Vec<_>>>()?;
        Ok(streams.try_into().expect("there are N of them"))
    }

    /// A builder for another pool of the fixture's device and strategy.
    pub fn pool_builder(&self) -> PoolBuilder {
        Pool::builder(&self.device).strategy(self.strategy)
    }

    /// The controls of the simulated device.
    pub fn simulator(&self) -> Simulator {
        self.device.simulator().expect("the case runs only on the simulated device")
    }

    /// Whether frees are stream-ordered. If not, they may wait and nothing bounds them.
    pub fn has_pools(&self) -> bool {
        std::env::var_os("STREAMBOX_NO_POOLS").is_none_or(|value| value.is_empty() || value == "0")
    }

    /// Checks that no error is pending and that every array was given back.
    pub fn check_clean(&self) -> Outcome {
        self.stream.synchronize()?;
        assert_eq!(self.pool.stats().live_bytes, 0, "bytes are still live after the case");
        Ok(())
    }
}

/// Asserts that a simulated device, all of whose handles have been dropped, comes to hold nothing.
#[track_caller]
pub fn assert_released(simulator: &Simulator) {
    // The last of the clean-up may be on another thread.
    let start = Instant::now();
    loop {
        let c = simulator.counts();
        if c.live_allocations + c.pinned_bytes + c.live_events + c.live_streams + c.pending == 0 {
            return;
        }
        assert!(start.elapsed() < Duration::from_secs(5), "the dropped device still holds {c:?}");
        thread::sleep(Duration::from_micros(100));
    }
}
