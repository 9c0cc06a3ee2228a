#![doc = include_str!("manual/front_page.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]
#![cfg_attr(not(test), deny(clippy::unwrap_used))]

#[macro_use]
mod macros;

// What every layer may use.
mod element;
mod error;
mod identity;
mod sys;

// The layers, from the driver up. Each imports only those before it.
mod backend;

mod order;

mod pool;

mod transfer;

mod debug;

mod device;

mod array;

// The subsystems. They stand on `array`, and none imports another.
mod graph;
mod host_memory;
#[cfg(feature = "opencl")]
mod image;
mod interop;
mod kernel;
#[cfg(feature = "safetensors")]
mod safetensors;
#[cfg(target_os = "linux")]
mod sharing;

#[cfg(feature = "build")]
pub mod build;
#[cfg(doc)]
#[cfg_attr(docsrs, doc(auto_cfg = false))]
pub mod manual;

#[doc(no_inline)]
pub use half::{bf16, f16};

// Devices, streams and pools.
pub use self::{
    backend::{CallCounts, DeviceInfo, MemoryInfo, MemoryKind, Priority, Simulator},
    debug::LiveArrays,
    device::{Device, Pool, PoolBuilder, Stream, Timer, Timing},
    error::{Error, Refused, Result},
    identity::{Backend, DeviceId},
    order::{Event, EventFuture},
    pool::{PoolStats, Strategy},
};

// Arrays.
pub use self::{
    array::{
        Accessible, Arguments, AsDeviceSlice, AsDeviceSliceMut, AsyncAllocator, Deleter, DeviceBox,
        DeviceSlice, DeviceSliceMut, DeviceSource, DeviceVec, RawSlice, RawSliceMut, Resident,
        ResidentMut, Spillable, workspace,
    },
    element::{Element, Number},
};

// Host memory.
pub use self::{
    array::Rectangle,
    host_memory::{PinnedBox, Registered, RegisteredMut},
    transfer::PinnedStats,
};

// Users' kernels, objects and graphs.
#[doc(hidden)]
pub use self::kernel::__Embedded;
pub use self::{
    graph::{Graph, SharedScratch},
    kernel::{
        ByValue, ConstructFrom, DeviceCode, DeviceObject, Grid, Kernel, KernelArguments, Module,
        Prototype,
    },
};

// Other processes.
#[cfg(target_os = "linux")]
pub use self::sharing::SharedBox;

// Other libraries.
pub use self::interop::UntypedAllocator;
#[cfg(feature = "cudarc")]
pub use self::interop::{CudarcView, CudarcViewMut};
#[cfg(feature = "dlpack")]
pub use self::interop::{DlpackAbi, DlpackType, ManagedTensor, Tensor};
#[cfg(feature = "opencl")]
pub use self::{
    device::DeviceType,
    image::{Image, ImagePool, MemoryScope},
};

/// What [`arguments!`] expands to, and what the Python package is built on. It is no part of the API.
#[doc(hidden)]
pub mod __private {
    pub use crate::{
        array::{
            arguments::{Lend, Seal},
            rebind::Rebind,
        },
        interop::UntypedBlock,
    };
    pub type Access<'a> = crate::order::Access<'a>;
}

/// Loads and saves models' weights in the safetensors format. Needs the feature `safetensors`.
///
/// ```
/// use streambox::weights::{self, Checkpoint, Dtype};
/// use streambox::{AsyncAllocator, Device};
///
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("model.safetensors");
/// let stream = Device::best()?.new_stream()?;
/// let bias = AsyncAllocator::<f32>::new(&stream).upload(&[1.0, 2.0])?;
/// weights::save(&path, [("bias", Dtype::F32, &[2][..], bias.cast()?)], &[])?;
///
/// let checkpoint = Checkpoint::open(&path)?;
/// let wide = checkpoint.tensor("bias")?.load(&AsyncAllocator::<f64>::new(&stream))?;
/// assert_eq!(wide.to_vec()?, [1.0, 2.0]);
///
/// let all = checkpoint.load(&AsyncAllocator::new(&stream), |it| Some(it.dtype()), |_, _| ())?;
/// assert_eq!(all["bias"].bytes.cast::<f32>()?.to_vec()?, [1.0, 2.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[cfg(feature = "safetensors")]
pub mod weights {
    #[doc(no_inline)]
    pub use ::safetensors::Dtype;

    pub use super::safetensors::{Checkpoint, LoadedTensor, StoredTensor, save};
}

/// Runs the README's examples as tests.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
