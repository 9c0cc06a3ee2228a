//! Arrays whose elements the host computes, straight into staging memory.
//!
//! That is users' code, and may panic. So each array is written as one that is in use is, by
//! operations that are noted one by one.

use std::{mem::MaybeUninit, ops::Range};

use super::{AsyncAllocator, DeviceBox};
use crate::{backend::Addr, element::Element, error::Result};

/// The size of the first array for what an iterator gives beyond its hint. Each later one is an
/// eighth of all before it, if that is more, whatever the hint says: it may be wrong every time.
const FIRST_SEGMENT: usize = 64 << 10;

/// ### Arrays that the host computes
impl<T: Element> AsyncAllocator<T> {
    /// The elements `f(0)` to `f(len - 1)`, with no copy of them all on the host. It waits as
    /// [`upload`](Self::upload) does.
    ///
    /// The copying threads share the calls of a long array, in any order. If one panics, so does this
    /// call, and nothing is leaked.
    ///
    /// ```
    /// # use streambox::{AsyncAllocator, Device};
    /// let squares = AsyncAllocator::new(&Device::best()?.new_stream()?).from_fn(4, |i| i * i)?;
    /// assert_eq!(squares.to_vec()?, [0, 1, 4, 9]);
    /// # Ok::<(), streambox::Error>(())
    /// ```
    #[track_caller]
    pub fn from_fn(&self, len: usize, f: impl Fn(usize) -> T + Sync) -> Result<DeviceBox<T>> {
        let array = self.uninit(len)?;
        let span = array.as_span();
        let fill = |range: Range<usize>, buffer: Addr| {
            // SAFETY: the buffer is the piece's, and has room for its elements.
            unsafe { write_each(buffer, range.map(&f)) };
            Ok(())
        };
        span.staging(span.plan(size_of::<T>()))?.upload(&fill, &|chunk| span.send(chunk))?;
        // SAFETY: the pieces cover it.
        Ok(unsafe { array.assume_init() })
    }

    /// All that an iterator gives, on this thread and with no copy of it all on the host. It waits as
    /// [`upload`](Self::upload) does.
    ///
    /// If the lower bound of its [size hint](Iterator::size_hint) is not its length, the elements are
    /// gathered on the device, which for a moment holds them twice.
    ///
    /// ```
    /// # use streambox::{AsyncAllocator, Device};
    /// let numbers = AsyncAllocator::<u32>::new(&Device::best()?.new_stream()?);
    /// assert_eq!(numbers.upload_iter((1..8).filter(|n| n % 3 == 0))?.to_vec()?, [3, 6]);
    /// # Ok::<(), streambox::Error>(())
    /// ```
    #[track_caller]
    pub fn upload_iter(&self, values: impl IntoIterator<Item = T>) -> Result<DeviceBox<T>> {
        let mut values = values.into_iter().fuse().peekable();
        let (mut segments, mut len, mut room) = (Vec::new(), 0usize, values.size_hint().0);
        loop {
            let segment = self.uninit(room)?;
            let written = segment.write_from(&mut values)?;
            len = len.saturating_add(written);
            let has_ended = values.peek().is_none();
            if has_ended && len == room && written == room {
                // SAFETY: every element has been written.
                return Ok(unsafe { segment.assume_init() });
            }
            segments.push((segment, written));
            if has_ended {
                break;
            }
            let (least, most) = values.size_hint();
            let first = (FIRST_SEGMENT / size_of::<T>().max(1)).min(most.unwrap_or(usize::MAX));
            room = first.max(len / 8).max(least).max(1);
        }
        self.initialised(len, |mut rest| {
            segments.iter().try_for_each(|(segment, written)| {
                rest.slice(..*written).copy_from(segment.as_span().slice(..*written))?;
                rest = rest.slice(*written..);
                Ok(())
            })
        })
    }
}

impl<T> DeviceBox<MaybeUninit<T>> {
    /// Writes a new box from its start, until it is full or `values` end. Gives how many there were.
    fn write_from(&self, values: &mut impl Iterator<Item = T>) -> Result<usize> {
        let span = self.as_span();
        let staging = span.staging(span.plan(size_of::<T>()).unshared())?;
        if span.bytes() == 0 {
            return Ok(values.take(span.len).count());
        }
        for chunk in staging.chunks() {
            let mut chunk = chunk?;
            let Range { start, end } = chunk.range;
            // SAFETY: the chunk is this thread's until it is sent, and has room for that many.
            chunk.range.end = start + unsafe { write_each(chunk.addr, values.take(end - start)) };
            span.send(&chunk)?;
            if chunk.range.end < end {
                return Ok(chunk.range.end);
            }
        }
        Ok(span.len)
    }
}

/// Gives how many `values` there were.
///
/// # Safety
/// `buffer` is writable for them all. It need not be aligned.
#[inline]
unsafe fn write_each<T>(buffer: Addr, values: impl Iterator<Item = T>) -> usize {
    let (start, mut written) = (buffer.as_ptr::<T>(), 0);
    for value in values {
        // SAFETY: the caller's promise.
        unsafe { start.add(written).write_unaligned(value) };
        written += 1;
    }
    written
}
