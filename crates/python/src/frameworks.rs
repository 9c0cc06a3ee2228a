//! The native side of `streambox.torch`, `streambox.cupy` and `streambox.numba`: the pools that they
//! share, and blocks of them that a Python object owns.

use std::{error::Error as StdError, ffi::c_int, mem, ptr};

use pyo3::{exceptions::PyRuntimeError, prelude::*};
use streambox::{__private::UntypedBlock, AsyncAllocator, Backend, Stream};
use streambox_torch::pools::{self, Gpu};

use super::exception;

fn pool_exception(error: Box<dyn StdError + Send + Sync>) -> PyErr {
    error.downcast().map_or_else(|it| PyRuntimeError::new_err(it.to_string()), |it| exception(*it))
}

/// For this module's own arrays, which join the frameworks' pool once any of them has asked for it.
pub fn allocator(stream: &Stream) -> PyResult<AsyncAllocator<u8>> {
    let device = stream.device();
    if device.backend() == Backend::Cuda && pools::is_configured() {
        Gpu::open(device.ordinal() as c_int).map_err(pool_exception)?;
    }
    Ok(AsyncAllocator::new(stream))
}

#[pyfunction(name = "_configure")]
pub fn configure(py: Python<'_>, limit: Option<usize>, suspendable: bool) -> PyResult<()> {
    py.detach(|| pools::configure(limit, suspendable)).map_err(pool_exception)
}

#[pyfunction(name = "_stats")]
pub fn stats(py: Python<'_>, device: c_int) -> PyResult<(usize, usize, usize, usize)> {
    let it =
        py.detach(|| Gpu::open(device).map(|gpu| gpu.pool().stats())).map_err(pool_exception)?;
    Ok((it.live_bytes, it.peak_live_bytes, it.reserved_bytes, it.peak_reserved_bytes))
}

#[pyfunction(name = "_trim")]
pub fn trim(py: Python<'_>) -> PyResult<()> {
    py.detach(|| Gpu::opened().try_for_each(|gpu| gpu.pool().trim())).map_err(exception)
}

#[pyfunction(name = "_suspend")]
pub fn suspend(py: Python<'_>) -> PyResult<()> {
    py.detach(|| pools::set_suspended(true)).map_err(pool_exception)
}

#[pyfunction(name = "_resume")]
pub fn resume(py: Python<'_>) -> PyResult<()> {
    py.detach(|| pools::set_suspended(false)).map_err(pool_exception)
}

/// Allocates on a framework's stream, which `owner` keeps alive for as long as this and its blocks
/// are.
///
/// With `fences`, each free puts an event on the stream. On the default stream that orders the
/// earlier work of all blocking streams before their later work, so any of them may use a block.
#[pyclass(frozen, name = "_Allocator", module = "streambox_py")]
pub struct Allocator {
    bytes: AsyncAllocator<u8>,
    /// Whether a stream that its blocks are for can be under capture. The default one cannot.
    may_be_captured: bool,
    fences: bool,
}

#[pymethods]
impl Allocator {
    #[new]
    pub fn new(
        py: Python<'_>,
        device: c_int,
        handle: usize,
        owner: Py<PyAny>,
        fences: bool,
    ) -> PyResult<Self> {
        let open = || {
            let gpu = Gpu::open(device)?;
            // SAFETY: the default stream is never destroyed. The owner keeps any other, or else
            // `install` has asked the user to.
            let stream = unsafe {
                match ptr::with_exposed_provenance_mut::<std::ffi::c_void>(handle) {
                    // The same one as PyTorch's, so that memory passes between them with no event.
                    handle if handle.is_null() => gpu.stream(handle),
                    handle => Stream::from_cuda(gpu.pool().device(), handle, owner),
                }
            }?;
            let bytes = AsyncAllocator::with_pool(&stream, gpu.pool())?;
            Ok(Self { bytes, may_be_captured: handle != 0 || fences, fences })
        };
        py.detach(open).map_err(pool_exception)
    }

    /// Waits only if it is recovering from a lack of memory.
    pub fn allocate(&self, py: Python<'_>, size: usize) -> PyResult<Block> {
        // The interpreter's lock is kept only where the driver is not called.
        let cached = (!self.may_be_captured).then(|| UntypedBlock::cached(&self.bytes, size));
        let memory = match cached.flatten() {
            Some(memory) => memory,
            None => py.detach(|| UntypedBlock::new(&self.bytes, size)).map_err(exception)?,
        };
        let fence = self.fences.then(|| self.bytes.stream().clone());
        Ok(Block { address: memory.address().expose_provenance(), memory: Some(memory), fence })
    }
}

/// Memory that is freed, in its stream's order, when Python lets go of this.
#[pyclass(frozen, name = "_Block", module = "streambox_py")]
pub struct Block {
    #[pyo3(get)]
    pub address: usize,
    memory: Option<UntypedBlock>,
    fence: Option<Stream>,
}

impl Drop for Block {
    fn drop(&mut self) {
        if self.fence.as_ref().is_some_and(|stream| stream.record().is_err()) {
            // Without its fence it may be in use for ever.
            mem::forget(self.memory.take());
        }
    }
}
