//! A Python module whose arrays PyTorch, CuPy, JAX and NumPy take without a copy, and the reverse.
//!
//! ```python
//! stream = streambox_py.Stream("cuda")
//! tensor = torch.from_dlpack(stream.full((2, 3), 1.0))
//! array = stream.from_dlpack(tensor + 1)
//! ```

mod capsule;
mod cupy;
mod frameworks;
mod typed;
mod weights;

use std::{collections::HashSet, fmt::Display, io, path::PathBuf};

use pyo3::{
    exceptions::{PyBufferError, PyMemoryError, PyRuntimeError, PyTypeError, PyValueError},
    prelude::*,
    types::{IntoPyDict, PyCapsule, PyTuple},
};
use streambox::{AsyncAllocator, Device, DlpackAbi, Error, Tensor};

/// The host, as DLPack numbers devices.
const CPU: (u32, i32) = (1, 0);

#[pymodule]
mod streambox_py {
    #[pymodule_export]
    use super::{
        Array, Stream,
        cupy::CuPyAllocator,
        frameworks::{Allocator, Block, configure, resume, stats, suspend, trim},
    };
}

fn exception(error: Error) -> PyErr {
    match error {
        Error::OutOfMemory { .. } => PyMemoryError::new_err(error.to_string()),
        Error::InvalidArgument { .. } | Error::SizeOverflow { .. } => {
            PyValueError::new_err(error.to_string())
        }
        Error::Io { kind, .. } => io::Error::new(kind, error.to_string()).into(),
        _ => PyRuntimeError::new_err(error.to_string()),
    }
}

/// What the protocol raises when a tensor cannot change hands.
fn refusal(reason: impl Display) -> PyErr {
    PyBufferError::new_err(reason.to_string())
}

/// A stream of the device `"cpu"` or `"cuda"`.
#[pyclass(frozen, module = "streambox_py")]
struct Stream(streambox::Stream);

#[pymethods]
impl Stream {
    #[new]
    #[pyo3(signature = (device, ordinal = 0))]
    fn new(py: Python<'_>, device: &str, ordinal: usize) -> PyResult<Self> {
        let device = match (device, ordinal) {
            ("cpu", 0) => Device::host(),
            ("cuda", _) => py.detach(|| Device::cuda(ordinal)),
            _ => {
                return Err(PyValueError::new_err(format!(
                    "no {device}:{ordinal}: use cpu or cuda"
                )));
            }
        };
        let device = device.map_err(exception)?;
        // A device that closes at exit would call producers' deleters in a dying interpreter.
        std::mem::forget(device.clone());
        py.detach(|| device.new_stream()).map(Self).map_err(exception)
    }

    /// A new array, each element of which is `value`. Does not wait.
    #[pyo3(signature = (shape, value, dtype = "float32"))]
    fn full(&self, py: Python<'_>, shape: Vec<usize>, value: f64, dtype: &str) -> PyResult<Array> {
        let (dtype, size) = typed::number(dtype)?;
        let bytes = shape.iter().fold(size, |bytes, &size| bytes.saturating_mul(size));
        py.detach(|| {
            let bytes = frameworks::allocator(&self.0)?.uninit(bytes).map_err(exception)?;
            // SAFETY: nothing reads it before the fill, and if that fails it is dropped.
            let tensor = Tensor::from_bytes(unsafe { bytes.assume_init() }, dtype, &shape);
            let mut tensor = tensor.map_err(exception)?;
            typed::fill(&mut tensor, value).map(|()| Array(tensor))
        })
    }

    /// What `streambox.load_safetensors` calls.
    #[pyo3(name = "_load_safetensors")]
    fn load_safetensors(
        &self,
        py: Python<'_>,
        path: PathBuf,
        dtype: Option<&str>,
        names: Option<HashSet<String>>,
    ) -> PyResult<Vec<(String, Array)>> {
        let tensors = py.detach(|| weights::load(&self.0, &path, dtype, names))?;
        Ok(tensors.into_iter().map(|(name, tensor)| (name, Array(tensor))).collect())
    }

    /// Another library's array, without a copy, in order on this stream.
    #[allow(clippy::wrong_self_convention, reason = "the protocol's name")]
    fn from_dlpack(&self, array: &Bound<'_, PyAny>) -> PyResult<Array> {
        let py = array.py();
        let options = [("stream", self.0.dlpack_stream())].into_py_dict(py)?;
        options.set_item("max_version", (1, 0))?;
        let capsule = match array.call_method("__dlpack__", (), Some(&options)) {
            // A producer from before DLPack 1.
            Err(error) if error.is_instance_of::<PyTypeError>(py) => {
                options.del_item("max_version")?;
                array.call_method("__dlpack__", (), Some(&options))?
            }
            capsule => capsule?,
        };
        // SAFETY: the producer was given this stream. Python code keeps its own order from here.
        unsafe { Tensor::import_bytes(&self.0, capsule::take(&capsule)?) }
            .map(Array)
            .map_err(refusal)
    }

    /// Waits for its work, and lets go of the imported arrays that have been dropped.
    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.0.synchronize()).map_err(exception)
    }

    /// The `CUstream`.
    #[getter]
    fn cuda_handle(&self) -> PyResult<usize> {
        self.0.cuda_handle().map(|handle| handle.expose_provenance()).map_err(exception)
    }

    /// The bytes that are live in the device's pool: this module's arrays, and those of the
    /// frameworks that it is installed under.
    #[getter]
    fn live_bytes(&self) -> usize {
        self.0.device().pool().stats().live_bytes
    }
}

/// An array on a stream.
#[pyclass(module = "streambox_py")]
struct Array(Tensor<u8>);

impl Array {
    /// A copy on its own device, or on the host.
    fn copy(&self, to_the_host: bool) -> streambox::Result<Tensor<u8>> {
        let own = self.0.stream();
        let stream = if to_the_host { Device::host()?.default_stream()? } else { own.clone() };
        let bytes = AsyncAllocator::new(&stream).transfer(self.0.view())?;
        Tensor::from_bytes(bytes, self.0.dtype(), self.0.shape())
    }
}

#[pymethods]
impl Array {
    /// The name of its elements' type, such as `"float32"` or `"bool"`.
    #[getter]
    fn dtype(&self) -> String {
        self.0.dtype().to_string()
    }

    /// The size of each dimension.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.shape())
    }

    /// Where its first element is.
    #[getter]
    fn address(&self) -> PyResult<usize> {
        self.0.stream().access(&self.0, |raw| raw.as_ptr().addr()).map_err(exception)
    }

    /// Sets every element. Does not wait.
    fn fill(&mut self, py: Python<'_>, value: f64) -> PyResult<()> {
        py.detach(|| typed::fill(&mut self.0, value))
    }

    /// Its elements as floats, in row-major order. Waits for them.
    fn values(&self, py: Python<'_>) -> PyResult<Vec<f64>> {
        py.detach(|| typed::values(&self.0))
    }

    fn __dlpack_device__(&self) -> PyResult<(u32, i32)> {
        self.0.stream().device().dlpack_device().map_err(refusal)
    }

    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<isize>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(u32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        let own = self.__dlpack_device__()?;
        let elsewhere = dl_device.filter(|&asked| asked != own);
        if let Some(asked) = elsewhere.filter(|&asked| asked != CPU || copy == Some(false)) {
            return Err(refusal(format!(
                "the array is on device {own:?}, and not on {asked:?}: only the CPU can have a copy"
            )));
        }
        let abi = match max_version {
            Some((1.., _)) => DlpackAbi::Versioned,
            _ => DlpackAbi::Legacy,
        };
        let copy = (copy == Some(true) || elsewhere.is_some())
            .then(|| py.detach(|| self.copy(elsewhere.is_some())));
        let copy = copy.transpose().map_err(exception)?;
        let tensor = copy.as_ref().unwrap_or(&self.0);
        // SAFETY: the protocol has the consumer give a live stream, and keep its own order.
        let mut managed = py.detach(|| unsafe { tensor.export(abi, stream) }).map_err(refusal)?;
        if copy.is_some() {
            managed.set_copied().map_err(refusal)?;
        }
        capsule::wrap(py, managed)
    }
}
