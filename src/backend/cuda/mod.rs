//! The CUDA back end, on each device's primary context, with the driver loaded at run time.

#[cfg(feature = "cust")]
mod abi_check;
mod api;
mod batch;
mod context;
mod convert;
mod copy;
mod device;
mod event;
#[cfg(test)]
mod fake;
mod fill;
mod foreign_streams;
mod graph;
mod heap;
mod info;
mod module;
mod node;
mod paging;
mod pinning;
mod program;
mod queue;
#[cfg(target_os = "linux")]
mod sharing;
mod sys;
#[cfg(test)]
mod tests;
mod wait_lock;

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use self::{
    api::{Api, output},
    context::Context,
    device::Gpu,
};
use super::{Addr, Driver};
use crate::{
    error::{Error, Result},
    sys::sync::Mutex,
};

/// The number of CUDA devices: 0 without a driver.
pub(crate) fn count() -> usize {
    Api::get().map_or(0, count_in)
}

/// Whether the machine has a GPU for this process, be it one that cannot be opened.
pub(crate) fn has_a_gpu() -> bool {
    count() > 0 || api::START_FAILED.load(Relaxed)
}

fn count_in(api: &Api) -> usize {
    // SAFETY: the call only writes its output.
    output(|count| unsafe { api.cuDeviceGetCount(count) }).map_or(0, |count| count as usize)
}

/// Opens a device, once for the life of the process.
pub(crate) fn open(ordinal: usize) -> Result<Arc<dyn Driver>> {
    static OPENED: Mutex<BTreeMap<usize, Arc<Gpu>>> = Mutex::new(BTreeMap::new());

    let absent = |reason| Error::NoDevice { requested: format!("cuda:{ordinal}"), reason };
    let api = Api::get().map_err(|reason| absent(reason.to_owned()))?;
    let mut opened = OPENED.lock();
    if let Some(gpu) = opened.get(&ordinal) {
        return Ok(gpu.clone());
    }
    let count = count_in(api);
    if ordinal >= count {
        return Err(absent(info::list_devices(api, count)));
    }
    let context = Context::retain(api, ordinal).map_err(|api::Failure { call, code }| {
        absent(format!("{call} failed: {} (code {code})", api.describe(code)))
    })?;
    let gpu = Arc::new(Gpu::open(context).map_err(|error| absent(error.to_string()))?);
    opened.insert(ordinal, gpu.clone());
    Ok(gpu)
}

pub(super) fn is_exhaustion(code: i32) -> bool {
    code == sys::code::OUT_OF_MEMORY
}

pub(super) fn is_fatal(code: i32) -> bool {
    sys::code::FATAL.contains(&code)
}

/// An address as the driver takes it.
#[inline]
fn raw(addr: Addr) -> u64 {
    addr.offset as u64
}

/// An address as the driver gave it.
#[inline]
fn flat(address: u64) -> Addr {
    Addr { buffer: 0, offset: address as usize }
}
