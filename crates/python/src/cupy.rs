//! What CuPy calls for memory. In Python this would take longer than CuPy's own pool does.

use std::{
    ffi::c_int,
    mem,
    sync::{Mutex, MutexGuard, PoisonError},
};

use pyo3::{exceptions::PyMemoryError, intern, prelude::*};

use super::frameworks::Allocator;

/// Each allocator that is kept keeps its stream alive, and a program may make streams for ever.
const MOST_STREAMS: usize = 64;

/// By device and handle.
type Allocators = Vec<((c_int, usize), Py<Allocator>)>;

#[pyclass(frozen, name = "_CuPyAllocator", module = "streambox_py")]
pub struct CuPyAllocator {
    get_device: Py<PyAny>,
    get_current_stream: Py<PyAny>,
    external_stream: Py<PyAny>,
    unowned_memory: Py<PyAny>,
    memory_pointer: Py<PyAny>,
    retry: Py<PyAny>,
    /// No Python code runs under its lock, since any may allocate.
    allocators: Mutex<Allocators>,
}

#[pymethods]
impl CuPyAllocator {
    /// `cuda` is the module `cupy.cuda`. `retry(allocator, size, device)` meets a lack of memory.
    #[new]
    fn new(cuda: &Bound<'_, PyAny>, retry: Py<PyAny>) -> PyResult<Self> {
        Ok(Self {
            get_device: cuda.getattr("runtime")?.getattr("getDevice")?.unbind(),
            get_current_stream: cuda.getattr("get_current_stream")?.unbind(),
            external_stream: cuda.getattr("ExternalStream")?.unbind(),
            unowned_memory: cuda.getattr("UnownedMemory")?.unbind(),
            memory_pointer: cuda.getattr("MemoryPointer")?.unbind(),
            retry,
            allocators: Mutex::default(),
        })
    }

    /// A `MemoryPointer`, for work on CuPy's current stream.
    fn allocate<'py>(&self, py: Python<'py>, size: usize) -> PyResult<Bound<'py, PyAny>> {
        let device = self.get_device.bind(py).call0()?.extract()?;
        let allocator = self.allocator(device, self.get_current_stream.bind(py).call0()?)?;
        let block = match allocator.get().allocate(py, size) {
            Err(error) if error.is_instance_of::<PyMemoryError>(py) => {
                self.retry.bind(py).call1((allocator, size, device))?.cast_into()?
            }
            block => Bound::new(py, block?)?,
        };
        let memory = (block.get().address, size, block, device);
        self.memory_pointer.bind(py).call1((self.unowned_memory.bind(py).call1(memory)?, 0))
    }
}

impl CuPyAllocator {
    fn allocators(&self) -> MutexGuard<'_, Allocators> {
        self.allocators.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn allocator<'py>(
        &self,
        device: c_int,
        stream: Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, Allocator>> {
        let py = stream.py();
        let key = (device, stream.getattr(intern!(py, "ptr"))?.extract()?);
        if let Some((_, known)) = self.allocators().iter().rfind(|(it, _)| *it == key) {
            return Ok(known.bind(py).clone());
        }
        // Such an object does not keep its stream, so the pool lets go of that with the array.
        let is_external = stream.is_instance(self.external_stream.bind(py))?;
        let new = Bound::new(py, Allocator::new(py, device, key.1, stream.unbind(), false)?)?;
        if !is_external {
            let mut kept = self.allocators();
            let forgotten = (kept.len() >= MOST_STREAMS).then(|| mem::take(&mut *kept));
            kept.push((key, new.clone().unbind()));
            drop(kept);
            drop(forgotten);
        }
        Ok(new)
    }
}
