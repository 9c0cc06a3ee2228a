//! Device code that is part of the program, and the macros that put it there.

use std::{fmt, ptr};

/// The images of one CUDA module, embedded in the program by [`embed!`](crate::embed) or
/// [`embed_files!`](crate::embed_files). Each is PTX, a cubin or a fatbin.
#[derive(Clone, Copy)]
pub struct DeviceCode {
    pub(super) name: &'static str,
    /// Each is aligned, and followed by a zero that is part of the slice.
    pub(super) terminated: &'static [&'static [u8]],
}

impl DeviceCode {
    #[doc(hidden)]
    pub const fn __new(name: &'static str, terminated: &'static [&'static [u8]]) -> Self {
        Self { name, terminated }
    }

    /// The bytes of each file, for other libraries to load. Each is aligned to 16 bytes, and has a
    /// zero after its end. There are none if an optional build found no nvcc.
    pub fn images(&self) -> impl ExactSizeIterator<Item = &'static [u8]> + use<> {
        self.terminated.iter().map(|image| &image[..image.len() - 1])
    }

    /// The first image that is PTX, as `cust::module::Module::from_ptx` takes it.
    pub fn ptx(&self) -> Option<&'static str> {
        self.images().find_map(crate::backend::code::ptx_text)
    }
}

/// Equal if the images are, wherever each was embedded.
impl PartialEq for DeviceCode {
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self.terminated, other.terminated) || self.terminated == other.terminated
    }
}

impl Eq for DeviceCode {}

impl fmt::Debug for DeviceCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizes: Vec<_> = self.images().map(<[u8]>::len).collect();
        write!(f, "DeviceCode({:?}, images of {sizes:?} bytes)", self.name)
    }
}

/// A file's bytes, aligned and terminated as the driver needs.
#[doc(hidden)]
#[repr(C, align(16))]
pub struct __Embedded<const N: usize>(pub [u8; N], pub u8);

impl<const N: usize> __Embedded<N> {
    pub const fn terminated(&self) -> &[u8] {
        // SAFETY: the two fields are `N + 1` bytes with no gap.
        unsafe { std::slice::from_raw_parts(ptr::from_ref(self).cast(), N + 1) }
    }
}

/// The [`DeviceCode`] that this crate's build script compiled, by the name of its source file.
///
/// After `streambox::build::Kernels::new().file("kernels/saxpy.cu").compile()`, that is
/// `embed!("saxpy")`. It is a constant expression.
#[macro_export]
macro_rules! embed {
    ($name:literal) => {{
        // The build script's index of the module is a call of `images!`.
        use $crate::embed_files as images;
        ::core::include!(::core::concat!(
            ::core::env!("OUT_DIR", "`embed!` needs a build script that calls `streambox::build`"),
            "/streambox/",
            $name,
            ".rs"
        ))
    }};
}

/// The [`DeviceCode`] in ready-made PTX, cubin or fatbin files, which are versions of one module.
///
/// Paths are as for [`include_bytes!`]. It is a constant expression, and needs no build script.
///
/// ```
/// const FILL: streambox::DeviceCode =
///     streambox::embed_files!(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/ptx/bytes.ptx"));
/// assert!(FILL.ptx().is_some_and(|text| text.contains(".entry fill")));
/// ```
#[macro_export]
macro_rules! embed_files {
    (@named $name:tt [$($path:expr),*]) => {{
        static IMAGES: &[&[u8]] =
            &[$(const { &$crate::__Embedded(*::core::include_bytes!($path), 0) }.terminated()),*];
        $crate::DeviceCode::__new($name, IMAGES)
    }};
    ($first:expr $(, $rest:expr)* $(,)?) => {
        $crate::embed_files!(@named $first [$first $(, $rest)*])
    };
}
