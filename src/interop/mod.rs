//! Sharing streams, arrays and pools with other libraries.

#[cfg(feature = "cudarc")]
mod cudarc;
#[cfg(feature = "cust")]
mod cust;
#[cfg(feature = "dlpack")]
mod dlpack;
mod untyped;
mod untyped_block;

#[cfg(feature = "cudarc")]
pub use self::cudarc::{CudarcView, CudarcViewMut};
#[cfg(feature = "dlpack")]
pub use self::dlpack::{DlpackAbi, DlpackType, ManagedTensor, Tensor};
pub use self::{untyped::UntypedAllocator, untyped_block::UntypedBlock};
