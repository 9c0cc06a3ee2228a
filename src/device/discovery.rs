//! Opening an OpenCL device by platform name and type.

pub use crate::backend::opencl::DeviceType;
use crate::{backend::opencl, device::Device, error::Result};

impl Device {
    /// The first OpenCL device of a type, on a platform whose name contains `platform` in either
    /// case, or on any. A CPU stands in for a missing GPU, with a logged warning.
    ///
    /// Devices below OpenCL 1.2 are passed over. The error lists what was found, and why it would
    /// not do.
    ///
    /// ```no_run
    /// use streambox::{Device, DeviceType};
    ///
    /// let device = Device::find_opencl(Some("nvidia"), DeviceType::Gpu)?;
    /// # Ok::<(), streambox::Error>(())
    /// ```
    pub fn find_opencl(platform: Option<&str>, kind: DeviceType) -> Result<Self> {
        Self::opencl(opencl::find(platform, kind)?)
    }
}
