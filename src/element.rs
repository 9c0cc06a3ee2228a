//! Which types an array can hold, and what converting between numbers means.

use bytemuck::{AnyBitPattern, Pod};
use half::{bf16, f16, slice::HalfFloatSliceExt};
use num_traits::AsPrimitive;

/// Plain data, which can be copied bit by bit between the host and a device.
///
/// Any [`AnyBitPattern`] type qualifies, padded or not. `bool` does not: use `u8` for masks.
///
/// ```
/// #[derive(Clone, Copy, bytemuck::AnyBitPattern)]
/// #[repr(C)]
/// struct Sample { value: f64, flags: u8 }
///
/// fn is_element<T: streambox::Element>() {}
/// is_element::<Sample>();
/// ```
pub trait Element: AnyBitPattern + Send + Sync {}

impl<T: AnyBitPattern + Send + Sync> Element for T {}

/// A number that converts to every other: the integers up to 64 bits, `usize`, `isize`, `f32`,
/// `f64`, [`f16`](struct@f16) and [`bf16`].
///
/// Between primitives a conversion is Rust's `as`: floats saturate to integers and NaN gives 0.
/// To `f16` and `bf16` it rounds once, to nearest even. Every back end gives the same values.
pub trait Number: Element + Pod + Convert {}

/// The run-time name of a [`Number`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scalar {
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    U64,
    I64,
    F16,
    BF16,
    F32,
    F64,
}

/// Evaluates `$body` with `$T` naming the type that `$scalar` stands for.
macro_rules! with_scalar {
    ($scalar:expr, $T:ident => $body:expr) => {
        with_scalar!($scalar, $T => $body;
            U8 u8, I8 i8, U16 u16, I16 i16, U32 u32, I32 i32, U64 u64, I64 i64,
            F16 f16, BF16 bf16, F32 f32, F64 f64)
    };
    ($scalar:expr, $T:ident => $body:expr; $($name:ident $type:ty),*) => {
        match $scalar {
            $(Scalar::$name => {
                type $T = $type;
                $body
            })*
        }
    };
}

impl Scalar {
    pub(crate) fn size(self) -> usize {
        with_scalar!(self, T => size_of::<T>())
    }

    /// The type's name in Rust, which kernels' names are made from.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::F16 => "f16",
            Self::BF16 => "bf16",
            _ => with_scalar!(self, T => std::any::type_name::<T>()),
        }
    }
}

/// Seals [`Number`]. A conversion widens without loss to `u64`, `i64` or `f64`, then narrows, so
/// that it rounds at most once.
pub trait Convert: Copy + 'static {
    const SCALAR: Scalar;
    fn convert<T: Convert>(self) -> T;
    fn of_u64(value: u64) -> Self;
    fn of_i64(value: i64) -> Self;
    fn of_f64(value: f64) -> Self;
}

macro_rules! primitives {
    ($($type:ty: $scalar:expr, $of:ident;)*) => {$(
        impl Number for $type {}
        impl Convert for $type {
            const SCALAR: Scalar = $scalar;
            #[inline] fn convert<T: Convert>(self) -> T { T::$of(self.as_()) }
            #[inline] fn of_u64(value: u64) -> Self { value.as_() }
            #[inline] fn of_i64(value: i64) -> Self { value.as_() }
            #[inline] fn of_f64(value: f64) -> Self { value.as_() }
        }
    )*};
}

primitives! {
    u8: Scalar::U8, of_u64;
    u16: Scalar::U16, of_u64;
    u32: Scalar::U32, of_u64;
    u64: Scalar::U64, of_u64;
    usize: if usize::BITS == 64 { Scalar::U64 } else { Scalar::U32 }, of_u64;
    i8: Scalar::I8, of_i64;
    i16: Scalar::I16, of_i64;
    i32: Scalar::I32, of_i64;
    i64: Scalar::I64, of_i64;
    isize: if isize::BITS == 64 { Scalar::I64 } else { Scalar::I32 }, of_i64;
    f32: Scalar::F32, of_f64;
    f64: Scalar::F64, of_f64;
}

// `half` rounds twice from `f64`, and differently on different CPUs, but is exact from `f32`.
macro_rules! halves {
    ($($type:ty: $scalar:expr;)*) => {$(
        impl Number for $type {}
        impl Convert for $type {
            const SCALAR: Scalar = $scalar;
            #[inline] fn convert<T: Convert>(self) -> T { self.to_f32().convert() }
            #[inline] fn of_u64(value: u64) -> Self { Self::from_f32(integer_to_odd(value)) }
            #[inline] fn of_f64(value: f64) -> Self { Self::from_f32(float_to_odd(value)) }
            #[inline]
            fn of_i64(value: i64) -> Self {
                let magnitude = Self::of_u64(value.unsigned_abs());
                if value < 0 { -magnitude } else { magnitude }
            }
        }
    )*};
}

halves! {
    f16: Scalar::F16;
    bf16: Scalar::BF16;
}

/// Rounds to odd: truncates, and sets the last bit if anything was lost. Rounding the result to a
/// type at least two bits narrower gives what rounding the original would.
#[inline]
fn float_to_odd(value: f64) -> f32 {
    let nearest = value as f32;
    if f64::from(nearest) == value || value.is_nan() {
        return nearest;
    }
    let overshot = f64::from(nearest).abs() > value.abs();
    f32::from_bits((nearest.to_bits() - u32::from(overshot)) | 1)
}

/// As [`float_to_odd`], for integers that `f64` cannot hold.
#[inline]
fn integer_to_odd(value: u64) -> f32 {
    let lost = (u64::BITS - value.leading_zeros()).saturating_sub(f32::MANTISSA_DIGITS);
    let inexact = value.trailing_zeros() < lost;
    (((value >> lost) | u64::from(inexact)) << lost) as f32
}

/// How many numbers are converted between two prefetches.
const STEP: usize = 128;

/// Processors prefetch only to the end of a page. Asking for the source's next converts 70 % faster,
/// and for the destination's a tenth faster again.
const LOOK_AHEAD: usize = 4096;

/// Converts `len` numbers in host memory.
///
/// # Safety
/// `src` is readable as `len` values of `from`, and `dst` writable as `len` values of `to`. `dst` is
/// aligned, and they do not overlap.
pub(crate) unsafe fn convert(dst: *mut u8, to: Scalar, src: *const u8, from: Scalar, len: usize) {
    for start in (0..len).step_by(STEP) {
        let len = STEP.min(len - start);
        // SAFETY: the step is within both ranges, which the caller vouches for.
        unsafe {
            let (dst, src) = (dst.add(start * to.size()), src.add(start * from.size()));
            prefetch(src.wrapping_add(LOOK_AHEAD), len * from.size());
            prefetch(dst.wrapping_add(LOOK_AHEAD), len * to.size());
            convert_step(dst, to, src, from, len);
        }
    }
}

/// # Safety
/// As for [`convert`], with at most [`STEP`] numbers.
unsafe fn convert_step(dst: *mut u8, to: Scalar, src: *const u8, from: Scalar, len: usize) {
    // SAFETY: every access is within the ranges that the caller vouches for, or the buffers.
    unsafe {
        // The first two are how weights are loaded.
        match (from, to) {
            // `half` converts a slice with vector instructions, but asks the processor for them again
            // on each single number. Neither side can be a slice itself.
            (Scalar::F32, Scalar::F16) => {
                let (mut floats, mut halves) = ([0f32; STEP], [f16::ZERO; STEP]);
                src.copy_to_nonoverlapping(floats.as_mut_ptr().cast(), len * from.size());
                halves[..len].convert_from_f32_slice(&floats[..len]);
                dst.cast::<f16>().copy_from_nonoverlapping(halves.as_ptr(), len);
            }
            (Scalar::F32, Scalar::BF16) => map(dst, src, len, bf16::from_f32),
            _ => {
                with_scalar!(to, T => with_scalar!(from, U => map(dst, src, len, U::convert::<T>)))
            }
        }
    }
}

/// # Safety
/// As for [`convert`].
#[inline]
unsafe fn map<U, T>(dst: *mut u8, src: *const u8, len: usize, convert: impl Fn(U) -> T) {
    for i in 0..len {
        // SAFETY: `i` is within both ranges, which the caller vouches for.
        unsafe { dst.cast::<T>().add(i).write(convert(src.cast::<U>().add(i).read_unaligned())) }
    }
}

/// Hints that some bytes, which need not exist, are about to be used.
#[cfg(target_arch = "x86_64")]
#[inline]
fn prefetch(start: *const u8, bytes: usize) {
    use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
    for line in (0..bytes).step_by(64) {
        // SAFETY: every x86-64 has the instruction, and it faults on no address.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(start.wrapping_add(line).cast()) }
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn prefetch(_start: *const u8, _bytes: usize) {}
