//! How devices are named, in errors and in `STREAMBOX_DEVICE`.

use std::{fmt, str::FromStr};

use crate::error::{Error, Result};

/// The kind of a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// An NVIDIA GPU, through its driver.
    Cuda,
    /// A GPU or CPU, through OpenCL.
    OpenCl,
    /// The host's own cores and memory.
    Host,
    /// The host, with a seeded scheduler that runs work as late as it may.
    Simulated,
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Cuda => "cuda",
            Self::OpenCl => "opencl",
            Self::Host => "host",
            Self::Simulated => "simulated",
        })
    }
}

/// The name of a device, unique in the process. Prints as `cuda:0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct DeviceId {
    /// Its kind.
    pub backend: Backend,
    /// Its place among the devices of that kind.
    pub ordinal: usize,
}

impl DeviceId {
    pub(crate) const HOST: Self = Self { backend: Backend::Host, ordinal: 0 };
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { backend, ordinal } = self;
        // Padding takes a string of its own, which each line of a trace would pay for.
        match f.width().or(f.precision()) {
            Some(_) => f.pad(&format!("{backend}:{ordinal}")),
            None => write!(f, "{backend}:{ordinal}"),
        }
    }
}

/// The value that `text` names, in any case.
pub(crate) fn parse_name<T: Copy>(text: &str, kind: &str, names: &[(&str, T)]) -> Result<T> {
    let found = names.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
    found.map(|&(_, value)| value).ok_or_else(|| {
        let names = Vec::from_iter(names.iter().map(|&(name, _)| name)).join(", ");
        Error::invalid(format!("{text:?} is not a {kind}: use one of {names}"))
    })
}

/// Takes the name that it prints as, in any case.
///
/// ```
/// # use streambox::Backend;
/// assert_eq!("CUDA".parse::<Backend>()?, Backend::Cuda);
/// # Ok::<(), streambox::Error>(())
/// ```
impl FromStr for Backend {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let names = [
            ("cuda", Self::Cuda),
            ("opencl", Self::OpenCl),
            ("host", Self::Host),
            ("simulated", Self::Simulated),
        ];
        parse_name(text, "back end", &names)
    }
}
