//! Makes many copies with few launches of the kernel in `kernels/copy_batch.cuh`.
//!
//! The driver takes about 4 µs for each copy, even of a batch of its own.

use super::{
    module::{Function, Module, arguments},
    queue::Stream,
    raw,
};
use crate::{
    backend::{Queue, RawCopy},
    error::Result,
};

/// As many as fit among a kernel's arguments.
const COPIES: usize = 200;
const THREADS: u32 = 256;
/// What a block copies of the longest copy of its launch.
const TILE: u32 = 16 << 10;
/// From here on, a copy takes longer than the driver's call for it.
const LONG: usize = 8 << 20;

/// The kernel's `Batch`.
#[repr(C)]
pub(super) struct Batch {
    pub dst: [u64; COPIES],
    pub src: [u64; COPIES],
    pub bytes: [u32; COPIES],
}

pub(super) struct BatchCopier(Function);

impl BatchCopier {
    pub(super) fn of(module: &Module) -> Result<Self> {
        module.function("copy_batch").map(Self)
    }

    /// # Safety
    /// As for [`Queue::copy_batch`].
    pub(super) unsafe fn copy(&self, stream: &Stream, copies: &[RawCopy]) -> Result<()> {
        let reaches = |addr| stream.shared.reach.check(addr).is_ok();
        let mut batch = Batch { dst: [0; COPIES], src: [0; COPIES], bytes: [0; COPIES] };
        for copies in copies.chunks(COPIES) {
            let mut len = 0;
            for &RawCopy { dst, src, bytes } in copies {
                if copies.len() > 1 && bytes < LONG && reaches(dst) && reaches(src) {
                    (batch.dst[len], batch.src[len]) = (raw(dst), raw(src));
                    batch.bytes[len] = bytes as u32;
                    len += 1;
                } else {
                    // SAFETY: the caller vouches for the ranges.
                    unsafe { stream.copy(dst, src, bytes) }?;
                }
            }
            if let Some(longest) = batch.bytes[..len].iter().max() {
                let grid = [len as u32, longest.div_ceil(TILE), 1];
                // SAFETY: as above. The argument is the kernel's, which reads its first `len` copies.
                unsafe { self.0.launch(stream, grid, [THREADS, 1, 1], 0, arguments![batch]) }?;
            }
        }
        Ok(())
    }
}
