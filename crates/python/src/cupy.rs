//! What CuPy calls for memory. In Python this would take longer than CuPy's own pool does.

use std::{
    ffi::c_int,
    sync::{Mutex, MutexGuard, PoisonError},
};

use pyo3::{exceptions::PyMemoryError, prelude::*};

use super::frameworks::Allocator;

/// Each allocator that is kept keeps its stream alive, and a program may make streams for ever.
const MOST_STREAMS: usize = 64;

struct Known {
    device: c_int,
    stream: Py<PyAny>,
    allocator: Py<Allocator>,
}

#[pyclass(frozen, name = "_CuPyAllocator", module = "streambox_py")]
pub struct CuPyAllocator {
    get_device: Py<PyAny>,
    get_stream: Py<PyAny>,
    external_stream: Py<PyAny>,
    unowned_memory: Py<PyAny>,
    memory_pointer: Py<PyAny>,
    retry: Py<PyAny>,
    /// No Python code runs under its lock, since any may allocate.
    known: Mutex<Vec<Known>>,
}

#[pymethods]
impl CuPyAllocator {
    /// `cuda` is the module `cupy.cuda`. `get_stream(device)` gives the current one, and
    /// `retry(allocator, size, device)` meets a lack of memory.
    #[new]
    fn new(cuda: &Bound<'_, PyAny>, get_stream: Py<PyAny>, retry: Py<PyAny>) -> PyResult<Self> {
        Ok(Self {
            get_device: cuda.getattr("runtime")?.getattr("getDevice")?.unbind(),
            get_stream,
            external_stream: cuda.getattr("ExternalStream")?.unbind(),
            unowned_memory: cuda.getattr("UnownedMemory")?.unbind(),
            memory_pointer: cuda.getattr("MemoryPointer")?.unbind(),
            retry,
            known: Mutex::default(),
        })
    }

    /// A `MemoryPointer`, for work on CuPy's current stream.
    fn allocate<'py>(&self, size: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let py = size.py();
        let device = self.get_device.bind(py).call0()?;
        let stream = self.get_stream.bind(py).call1((&device,))?;
        let allocator = self.allocator(device.extract()?, stream)?;
        let block = match allocator.get().allocate(py, size.extract()?) {
            Err(error) if error.is_instance_of::<PyMemoryError>(py) => {
                self.retry.bind(py).call1((allocator, size, &device))?.cast_into()?
            }
            block => Bound::new(py, block?)?,
        };
        let memory = (block.get().address, size, block, device);
        self.memory_pointer.bind(py).call1((self.unowned_memory.bind(py).call1(memory)?, 0))
    }
}

impl CuPyAllocator {
    fn known(&self) -> MutexGuard<'_, Vec<Known>> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn allocator<'py>(
        &self,
        device: c_int,
        stream: Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, Allocator>> {
        let py = stream.py();
        let is_it = |it: &&Known| it.device == device && stream.is(&it.stream);
        if let Some(known) = self.known().iter().rfind(is_it) {
            return Ok(known.allocator.bind(py).clone());
        }
        let (handle, owner) = (stream.getattr("ptr")?.extract()?, stream.clone().unbind());
        let new = Bound::new(py, Allocator::new(py, device, handle, owner, false)?)?;
        // Such an object does not keep its stream, so the pool lets go of that with the array.
        if !stream.is_instance(self.external_stream.bind(py))? {
            let mut known = self.known();
            let oldest = (known.len() == MOST_STREAMS).then(|| known.remove(0));
            known.push(Known { device, stream: stream.unbind(), allocator: new.clone().unbind() });
            drop(known);
            drop(oldest);
        }
        Ok(new)
    }
}
