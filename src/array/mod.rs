//! Typed arrays: a thin shell over [`Span`](span::Span), which does the work in bytes.

/// Calls a macro with the type parameters of each tuple that can be an argument list.
macro_rules! for_each_tuple {
    ($each:ident) => { for_each_tuple!($each: A B C D E F G H I J K L M N O P); };
    ($each:ident:) => { $each!(); };
    ($each:ident: $first:ident $($rest:ident)*) => {
        $each!($first $($rest)*);
        for_each_tuple!($each: $($rest)*);
    };
}

#[macro_use]
mod methods;

mod access;
mod accessible;
mod allocator;
mod boxed;
mod foreign;
mod graph;
mod host;
#[cfg(feature = "opencl")]
mod image;
mod kernel;
mod migrate;
mod raw;
mod rebind;
mod slice;
mod span;
mod storage;
mod traits;
mod vec;
mod watched;
mod workspace;

#[cfg(feature = "opencl")]
pub use self::image::{Image, ImagePool, MemoryScope};
#[cfg(feature = "cudarc")]
pub(crate) use self::rebind::{Binder, Rebind};
pub use self::{
    access::Arguments,
    accessible::Accessible,
    allocator::AsyncAllocator,
    boxed::DeviceBox,
    foreign::Deleter,
    graph::Graph,
    host::*,
    kernel::*,
    raw::{RawSlice, RawSliceMut},
    slice::{DeviceSlice, DeviceSliceMut},
    traits::{AsDeviceSlice, AsDeviceSliceMut, DeviceSource},
    vec::DeviceVec,
    workspace::workspace,
};

/// Marks a type as holding `T`s on a device: invariant, and `Send` and `Sync` since whatever gives
/// the host a `T` asks for those itself.
type Holds<T> = std::marker::PhantomData<fn(T) -> T>;
