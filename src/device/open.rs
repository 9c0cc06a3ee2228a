//! Opening a device. This is the one place that chooses between back ends.

use std::{
    collections::HashMap,
    env,
    sync::{Arc, LazyLock, Mutex, PoisonError, Weak},
};

use super::{Core, Device};
use crate::{
    backend::{Driver, cuda, host, opencl},
    error::{Error, Result},
    fork,
    identity::DeviceId,
};

const VARIABLE: &str = "STREAMBOX_DEVICE";

impl Device {
    /// The first CUDA device, else the first OpenCL GPU, else the host. Logs why it passed one over.
    ///
    /// `STREAMBOX_DEVICE` overrides the choice: `cuda:1`, `opencl`, `host`, or `simulated:7` for
    /// seed 7. A device named there that cannot be opened is an error. Waits as
    /// [`cuda`](Self::cuda) does.
    pub fn best() -> Result<Self> {
        fork::check()?;
        if let Some(name) = env::var_os(VARIABLE).filter(|name| !name.is_empty()) {
            return Self::named(&name.to_string_lossy());
        }
        let passed_over = |error: &Error| log::info!("passing over a GPU: {error}");
        let cuda = Self::cuda(0).inspect_err(passed_over);
        let gpu =
            cuda.or_else(|_| opencl::first_gpu().and_then(Self::opencl).inspect_err(passed_over));
        gpu.or_else(|_| Self::host())
    }

    /// A CUDA device, in its primary context, which it shares with other CUDA libraries. Opening
    /// it loads a kernel, which may wait for their work.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        Self::shared(|| cuda::open(ordinal))
    }

    /// An OpenCL device, counted across platforms. Needs the `opencl` feature.
    pub fn opencl(ordinal: usize) -> Result<Self> {
        Self::shared(|| opencl::open(ordinal))
    }

    /// The host as a device, whose streams run on worker threads.
    pub fn host() -> Result<Self> {
        // Opened once, like the other drivers, since an event can outlive the `Device`.
        static HOST: LazyLock<Arc<dyn Driver>> = LazyLock::new(host::open);
        Self::shared(|| Ok(Arc::clone(&HOST)))
    }

    /// A new device for tests, which runs work on the host as late, and as far out of order, as the
    /// streams allow. The same seed gives a single-threaded program the same schedule.
    pub fn simulated(seed: u64) -> Result<Self> {
        fork::check()?;
        fork::watch();
        Self::new(host::simulate(seed))
    }

    /// Every CUDA device, every OpenCL device, and the host. Logs those that do not open. Waits as
    /// [`cuda`](Self::cuda) does.
    pub fn all() -> Result<Vec<Self>> {
        let host = Self::host()?;
        let others =
            (0..cuda::count()).map(Self::cuda).chain((0..opencl::count()).map(Self::opencl));
        let opened =
            others.filter_map(|device| device.inspect_err(|error| log::warn!("{error}")).ok());
        Ok(opened.chain([host]).collect())
    }

    fn named(name: &str) -> Result<Self> {
        let lower = name.trim().to_ascii_lowercase();
        let (kind, number) = lower.split_once(':').unwrap_or((&lower, "0"));
        match (kind, number.parse::<u64>(), number.parse::<usize>()) {
            ("cuda", _, Ok(ordinal)) => Self::cuda(ordinal),
            ("opencl", _, Ok(ordinal)) => Self::opencl(ordinal),
            ("host", _, Ok(0)) => Self::host(),
            ("simulated", Ok(seed), _) => Self::simulated(seed),
            _ => Err(Error::NoDevice {
                requested: format!("{name:?}"),
                reason: format!("{VARIABLE} takes cuda:N, opencl:N, host or simulated:SEED"),
            }),
        }
    }

    /// The one `Device` for a real driver.
    fn shared(open: impl FnOnce() -> Result<Arc<dyn Driver>>) -> Result<Self> {
        static OPEN: LazyLock<Mutex<HashMap<DeviceId, Weak<Core>>>> = LazyLock::new(Mutex::default);
        fork::check()?;
        fork::watch();
        let driver = open()?;
        let mut devices = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        let entry = devices.entry(driver.id()).or_default();
        match entry.upgrade() {
            Some(core) => Ok(Self(core)),
            None => Self::new(driver).inspect(|device| *entry = Arc::downgrade(&device.0)),
        }
    }
}
