//! Picks the calls that repeat a pattern over a range. The kernels are in `kernels/fill.cuh`.
//!
//! A pattern may hold a struct's padding, so its bytes are moved about but never looked at.

use std::mem::MaybeUninit;

use super::{
    module::{Function, Module, arguments},
    queue::Stream,
    raw,
};
use crate::{
    backend::{Addr, Queue, RawBytes},
    error::Result,
};

const THREADS: u32 = 256;
/// The size of each store.
const WORD: usize = 16;
/// A span's body starts on a cache line, so that no two warps share one.
const LINE: usize = 128;
/// The sizes of the kernels' `Pattern` and `Piece`.
const PATTERN: usize = 16 * WORD;
const PIECE: usize = 4000;
/// The driver's memset is half the cost of a launch to issue, but a seventh slower to run.
const MEMSET_LIMIT: usize = 4 << 20;
/// Up to here, bytes are sent as kernels' arguments and stored one by one.
const SEED_LIMIT: usize = 64 << 10;

/// The kernels' `Span`: aligned words between two ragged ends.
#[derive(Debug, PartialEq)]
#[repr(C)]
struct Span {
    body: u64,
    words: u64,
    period: u32,
    head: u32,
    tail: u32,
}

impl Span {
    fn new(dst: Addr, bytes: usize, element: usize) -> Self {
        let head = (dst.offset.wrapping_neg() % LINE).min(bytes);
        Self {
            body: raw(dst.add(head)),
            words: ((bytes - head) / WORD) as u64,
            // The least common multiple of the element and a word, in words. An element that
            // overflowed this would be 4 GiB, passed by value.
            period: (element >> element.trailing_zeros().min(WORD.ilog2())) as u32,
            head: head as u32,
            tail: ((bytes - head) % WORD) as u32,
        }
    }

    fn period_bytes(&self) -> usize {
        self.period as usize * WORD
    }

    /// Enough for a thread a word, and at least the block that writes the ends.
    fn threads(&self) -> usize {
        (self.words as usize).max(1)
    }
}

/// All of a fill or a conversion, as one call of the driver. A graph can set a node to it.
pub(super) enum OneCall<'a> {
    /// The element has 1, 2 or 4 bytes, and `dst` is aligned to that.
    Memset {
        dst: Addr,
        bytes: usize,
        element: &'a RawBytes,
    },
    Kernel {
        kernel: Function,
        blocks: usize,
        threads: u32,
        arguments: &'a [*const ()],
    },
}

impl OneCall<'_> {
    /// # Safety
    /// As for the [`Queue`] call that it was planned for.
    #[inline]
    pub(super) unsafe fn enqueue(self, stream: &Stream) -> Result<()> {
        // SAFETY: the caller vouches for the ranges, and the plan for the rest.
        unsafe {
            match self {
                Self::Memset { dst, bytes, element } => memset(stream, dst, bytes, element),
                Self::Kernel { kernel, blocks, threads, arguments } => {
                    kernel.launch_linear(stream, blocks, threads, arguments)
                }
            }
        }
    }
}

pub(super) struct Filler {
    fill: Function,
    seed: Function,
    repeat_bytes: Function,
    repeat_words: Function,
}

impl Filler {
    pub(super) fn of(module: &Module) -> Result<Self> {
        Ok(Self {
            fill: module.function("fill")?,
            seed: module.function("seed")?,
            repeat_bytes: module.function("repeat_bytes")?,
            repeat_words: module.function("repeat_words")?,
        })
    }

    /// Gives `body` the one call that makes a fill, or gives `None` if the element is too long.
    #[inline]
    pub(super) fn plan<R>(
        &self,
        dst: Addr,
        bytes: usize,
        element: &RawBytes,
        body: impl FnOnce(OneCall<'_>) -> R,
    ) -> Option<R> {
        let size = element.len();
        if bytes <= MEMSET_LIMIT && matches!(size, 1 | 2 | 4) && dst.offset.is_multiple_of(size) {
            return Some(body(OneCall::Memset { dst, bytes, element }));
        }
        let span = Span::new(dst, bytes, size);
        let mut pattern = [MaybeUninit::uninit(); PATTERN];
        let rotated = element.iter().cycle().skip(span.head as usize % size);
        let period = pattern.get_mut(..span.period_bytes())?;
        period.iter_mut().zip(rotated).for_each(|(to, from)| *to = *from);
        let (blocks, arguments) =
            (span.threads().div_ceil(THREADS as usize), arguments![span, pattern]);
        Some(body(OneCall::Kernel { kernel: self.fill, blocks, threads: THREADS, arguments }))
    }

    /// # Safety
    /// As for [`Queue::fill`].
    pub(super) unsafe fn fill(
        &self,
        stream: &Stream,
        dst: Addr,
        bytes: usize,
        element: &RawBytes,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        if let Some(result) = self.plan(dst, bytes, element, |call| unsafe { call.enqueue(stream) })
        {
            return result;
        }

        // A longer period is written once, and the device copies it from there.
        let span = Span::new(dst, bytes, element.len());
        let first_period = span.head as usize + span.period_bytes();
        let seeded = if bytes <= SEED_LIMIT { bytes } else { first_period.min(bytes) };
        // SAFETY: both steps stay within the caller's range, and the first writes all that the
        // second reads.
        let steps = || unsafe {
            self.seed(stream, dst, seeded, element)?;
            if seeded < bytes {
                launch(stream, self.repeat_words, span.threads(), arguments![span])?;
            }
            Ok(())
        };
        steps().inspect_err(|_| stream.abandon())
    }

    /// Repeats `element` over `bytes`, at least its size, a byte to a thread.
    ///
    /// # Safety
    /// As for [`Queue::fill`].
    unsafe fn seed(
        &self,
        stream: &Stream,
        dst: Addr,
        bytes: usize,
        element: &RawBytes,
    ) -> Result<()> {
        let send = |dst: Addr, bytes: usize, part: &RawBytes| {
            let mut piece = [MaybeUninit::uninit(); PIECE];
            piece[..part.len()].copy_from_slice(part);
            let (dst, len, period) = (raw(dst), bytes as u32, part.len() as u32);
            // SAFETY: each call below names a part of the range, and the arguments are the kernel's.
            unsafe { launch(stream, self.seed, bytes, arguments![dst, len, period, piece]) }
        };
        if element.len() <= PIECE {
            return send(dst, bytes, element);
        }
        // Hundreds of launches could fill the driver's queue, and wait. But a graph can hold only
        // what is among a kernel's arguments.
        if element.len() > SEED_LIMIT && !stream.is_capturing()? {
            // SAFETY: the range holds at least one element.
            unsafe { stream.write(dst, element) }?;
        } else {
            for (index, part) in element.chunks(PIECE).enumerate() {
                send(dst.add(index * PIECE), part.len(), part)?;
            }
        }
        let (dst, len, period) = (raw(dst), bytes as u64, element.len() as u64);
        let rest = (bytes - element.len()).max(1);
        // SAFETY: the first element is in place, and the arguments are the kernel's.
        unsafe { launch(stream, self.repeat_bytes, rest, arguments![dst, len, period]) }
    }
}

/// # Safety
/// As for [`Function::launch`].
unsafe fn launch(
    stream: &Stream,
    kernel: Function,
    threads: usize,
    arguments: &[*const ()],
) -> Result<()> {
    // SAFETY: the caller vouches for the arguments.
    unsafe { kernel.launch_linear(stream, threads.div_ceil(THREADS as usize), THREADS, arguments) }
}

/// # Safety
/// As for [`Queue::fill`]. The element has 1, 2 or 4 bytes, and `dst` is aligned to that.
#[inline]
unsafe fn memset(stream: &Stream, dst: Addr, bytes: usize, element: &RawBytes) -> Result<()> {
    let (dst, value, handle) = (raw(dst), element.as_ptr(), stream.handle);
    // SAFETY: each arm reads the element's own size. The caller vouches for the range.
    stream.context.enqueue(|api| unsafe {
        match element.len() {
            1 => api.cuMemsetD8Async(dst, value.read(), bytes, handle),
            2 => {
                api.cuMemsetD16Async(dst, std::ptr::read_unaligned(value.cast()), bytes / 2, handle)
            }
            _ => {
                api.cuMemsetD32Async(dst, std::ptr::read_unaligned(value.cast()), bytes / 4, handle)
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use super::{super::flat, *};

    #[test]
    fn span_is_exactly_the_range_with_an_aligned_body() {
        for start in 4096..4096 + 2 * LINE as u64 {
            for bytes in (1..300).chain([(1 << 36) + 5]) {
                let Span { body, words, head, tail, .. } = Span::new(flat(start), bytes, 1);
                assert_eq!(body - u64::from(head), start);
                assert_eq!(body + words * WORD as u64 + u64::from(tail), start + bytes as u64);
                assert!(words == 0 || body.is_multiple_of(LINE as u64));
                assert!(head.max(tail) <= THREADS);
            }
        }
    }

    #[test]
    fn period_is_the_fewest_words_that_hold_whole_elements() {
        for size in (1..600).chain([5000, 1 << 20]) {
            let fewest = (1..).find(|words| (words * WORD).is_multiple_of(size)).unwrap();
            assert_eq!(Span::new(flat(0), size, size).period as usize, fewest, "{size} bytes");
        }
    }
}
