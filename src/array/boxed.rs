//! The array that owns its memory.

use std::{
    any::type_name,
    marker::PhantomData,
    mem::{ManuallyDrop, MaybeUninit},
};

use super::{
    AsyncAllocator, Holds,
    span::Span,
    storage::{Storage, is_tracing},
};
use crate::{
    device::{ArenaRef, Stream},
    element::Element,
    error::Result,
    sys::log,
};

/// An array on a device, made by an [`AsyncAllocator`].
///
/// Its operations run on its stream, and any stream can use it: each sees them in program order.
/// Dropping it does not wait, and its memory is reused only after every use, on every stream.
/// For shared ownership, put it in an `Arc`.
///
/// ```
/// use streambox::{AsyncAllocator, Device};
///
/// let stream = Device::best()?.new_stream()?;
/// let mut array = AsyncAllocator::<u32>::new(&stream).zeroed(4)?;
/// array.slice_mut(..2).upload(&[1, 2])?;
/// array.copy_within(..2, 2)?;
/// assert_eq!(array.to_vec()?, [1, 2, 1, 2]);
/// drop(array); // Freed in stream order, as by `cudaFreeAsync`.
/// # Ok::<(), streambox::Error>(())
/// ```
///
/// Every other array and view has the methods below too, or those of them that only read.
///
/// | To | Call | The host waits |
/// |---|---|---|
/// | set it | [`fill`](Self::fill), [`copy_from`](Self::copy_from), [`convert_from`](Self::convert_from) | no |
/// | set it from the host | [`upload`](Self::upload) | for a long one |
/// | read it back | [`to_vec`](Self::to_vec), [`download`](Self::download), [`read`](Self::read) | yes |
/// | read it back later | [`to_vec_async`](Self::to_vec_async) | no |
/// | use part of it | [`slice`](Self::slice), [`slice_mut`](Self::slice_mut), [`chunks`](Self::chunks) | no |
/// | use it on another stream | [`on`](Self::on), [`on_mut`](Self::on_mut) | no |
/// | give it to a kernel | [`Stream::access`] | no |
/// | copy it from another device | [`transfer_from`](Self::transfer_from) | unless both are CUDA's |
#[doc(alias("cudaFreeAsync", "cuMemFreeAsync", "cudaFree", "CudaSlice", "DeviceBuffer"))]
pub struct DeviceBox<T> {
    pub(crate) storage: Storage,
    len: usize,
    element: Holds<T>,
}

/// ### Its stream, and a copy
impl<T> DeviceBox<T> {
    /// A box that is not initialised, which safe code must not see until it is.
    #[inline(always)]
    #[track_caller]
    pub(crate) fn allocate(arena: &ArenaRef, len: usize) -> Result<Self> {
        // The two paths meet before the box is built, so that it can stay in registers until the
        // caller stores it. Copying a box that has just been written stalls the processor.
        let storage = match Storage::allocate_warm::<T>(arena, len) {
            Some(storage) => storage,
            None => Self::allocate_slowly(arena, len)?.into_storage(),
        };
        Ok(Self::from_storage(storage, len))
    }

    /// The same, if that takes nothing but a free block of the arena.
    #[inline]
    pub(crate) fn allocate_warm(arena: &ArenaRef, len: usize) -> Option<Self> {
        Some(Self::from_storage(Storage::allocate_warm::<T>(arena, len)?, len))
    }

    #[cold]
    #[inline(never)]
    #[track_caller]
    fn allocate_slowly(arena: &ArenaRef, len: usize) -> Result<Self> {
        let boxed = Self::from_storage(Storage::allocate::<T>(arena, len)?, len);
        boxed.log("allocate");
        Ok(boxed)
    }

    #[inline]
    pub(crate) fn from_storage(storage: Storage, len: usize) -> Self {
        Self { storage, len, element: PhantomData }
    }

    #[inline]
    pub(crate) fn into_storage(self) -> Storage {
        // SAFETY: the box is not dropped, so the storage has one owner.
        unsafe { std::ptr::read(&ManuallyDrop::new(self).storage) }
    }

    pub(crate) fn as_span(&self) -> Span<'_> {
        self.storage.span(self.len, size_of::<T>())
    }

    /// Makes `stream`, of the same device, the one that its operations run on. Does not wait.
    ///
    /// ```
    /// # use streambox::{AsyncAllocator, Device};
    /// # let device = Device::best()?;
    /// let (copies, compute) = (device.new_stream()?, device.new_stream()?);
    /// let mut batch = AsyncAllocator::<u8>::new(&copies).upload(&[1, 2])?;
    /// batch.set_stream(&compute)?;
    /// assert_eq!(batch.to_vec()?, [1, 2]); // On `compute`, after the upload.
    /// # Ok::<(), streambox::Error>(())
    /// ```
    pub fn set_stream(&mut self, stream: &Stream) -> Result<()> {
        self.as_span().check_device(stream)?;
        self.storage.set_stream(stream);
        Ok(())
    }

    /// A copy from the same pool, made on its stream. Does not wait.
    ///
    /// ```
    /// # use streambox::{AsyncAllocator, Device};
    /// # let numbers = AsyncAllocator::<u8>::new(&Device::best()?.new_stream()?);
    /// let mut array = numbers.upload(&[1, 2])?;
    /// let before = array.try_clone()?;
    /// array.fill(0)?;
    /// assert_eq!(before.to_vec()?, [1, 2]);
    /// # Ok::<(), streambox::Error>(())
    /// ```
    #[track_caller]
    #[doc(alias = "clone")]
    pub fn try_clone(&self) -> Result<Self>
    where
        T: Element,
    {
        AsyncAllocator::from_arena(self.storage.arena().on(self.stream())).copy(self)
    }

    #[inline]
    fn log(&self, action: &str) {
        #[cold]
        fn write(action: &str, name: &str, span: Span<'_>) {
            let Span { len, addr, stream, .. } = span;
            log::write(
                log::Level::Trace,
                "streambox",
                format_args!("{action} [{name}; {len}] at {addr} on {stream:?}"),
            );
        }
        if is_tracing() && !crate::sys::fork::in_child() {
            write(action, type_name::<T>(), self.as_span());
        }
    }
}

/// ### After a kernel has initialised it
impl<T> DeviceBox<MaybeUninit<T>> {
    /// Says that the array has been initialised.
    ///
    /// # Safety
    /// Operations on the array, which need not have run yet, have given every element a valid value.
    #[inline]
    pub unsafe fn assume_init(self) -> DeviceBox<T> {
        let len = self.len;
        DeviceBox::from_storage(self.into_storage(), len)
    }
}

impl<T> Drop for DeviceBox<T> {
    #[inline]
    fn drop(&mut self) {
        self.log("free");
    }
}
