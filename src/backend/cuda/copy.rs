//! Copies. What the driver does with host memory depends on whether it is pinned, and this file
//! evens that out.

use std::mem::MaybeUninit;

use super::{
    pinning::locate,
    queue::Stream,
    raw,
    sys::{Attribute, Copy2D, Side2D, code},
};
use crate::{
    backend::{Addr, Queue, RawBytes, Rows},
    element::Scalar,
    error::{Error, Result},
};

/// Up to here, one more copy on the host costs less than asking whether the memory is pinned.
const TINY: usize = 16 << 10;
/// Up to here, it costs less than waiting for the stream.
const SMALL: usize = 1 << 20;

/// # Safety
/// As for [`Queue::copy`].
pub(super) unsafe fn contiguous(stream: &Stream, dst: Addr, src: Addr, bytes: usize) -> Result<()> {
    // SAFETY: the caller vouches for the ranges, and kernels reach pinned memory by its address.
    unsafe {
        if is_host_to_host(stream, dst, src)? {
            stream.convert(dst, Scalar::U8, src, Scalar::U8, bytes)
        } else {
            stream
                .context
                .enqueue(|api| api.cuMemcpyAsync(raw(dst), raw(src), bytes, stream.handle))
        }
    }
}

/// The driver would wait for the stream and then make such a copy on the calling thread.
fn is_host_to_host(stream: &Stream, dst: Addr, src: Addr) -> Result<bool> {
    stream.context.enqueue(|api| {
        let is_pinned = |addr| Ok(locate(api, addr)?.is_some_and(|region| region.is_mapped_host));
        Ok(is_pinned(dst)? && is_pinned(src)?)
    })
}

/// # Safety
/// As for [`Queue::copy_rows`].
pub(super) unsafe fn rows(
    stream: &Stream,
    dst: Rows,
    src: Rows,
    width: usize,
    height: usize,
) -> Result<()> {
    let pitch = dst.pitch.max(src.pitch);
    if height == 1 || pitch == width {
        // SAFETY: the rows are these bytes, which the caller vouches for.
        return unsafe { contiguous(stream, dst.addr, src.addr, width * height) };
    }
    let fits = stream.context.attribute(Attribute::MaxPitch).is_some_and(|limit| pitch <= limit);
    if fits && !is_host_to_host(stream, dst.addr, src.addr)? {
        let side = |rows: Rows| Side2D::unified(raw(rows.addr), rows.pitch);
        let copy = Copy2D { src: side(src), dst: side(dst), width, height };
        // SAFETY: the caller vouches for the rows.
        match stream.context.enqueue(|api| unsafe { api.cuMemcpy2DAsync_v2(&copy, stream.handle) })
        {
            // The driver is free to refuse a pitch that it did not choose itself.
            Err(Error::Driver { code: code::INVALID_VALUE, .. }) => {}
            result => return result,
        }
    }
    let row = |rows: Rows, y| rows.addr.add(y * rows.pitch);
    // SAFETY: the caller vouches for each row.
    let copy_row = |y| unsafe { contiguous(stream, row(dst, y), row(src, y), width) };
    (0..height).try_for_each(copy_row).inspect_err(|_| stream.abandon())
}

/// The driver reads a pinned source when the stream gets there. So a small one is copied to pageable
/// memory first, and a large one waited for. The driver is taken to be done with a pageable source on
/// return, which its manual does not promise, unless the device could read that in place.
///
/// # Safety
/// As for [`Queue::write`].
pub(super) unsafe fn write(stream: &Stream, dst: Addr, src: &RawBytes) -> Result<()> {
    refuse_capture(stream)?;
    // SAFETY: the caller vouches for `dst`. This is only given pageable memory of `src`'s length.
    let from_pageable = |bytes: &RawBytes| unsafe {
        with_host(stream, dst, Addr::flat(bytes.as_ptr()), bytes.len())
    };
    let host = Addr::flat(src.as_ptr());
    if !stream.shared.reads_in_place {
        if src.len() <= TINY {
            let copy = &mut [MaybeUninit::uninit(); TINY][..src.len()];
            copy.copy_from_slice(src);
            return from_pageable(copy);
        }
        if pinned_bytes_at(stream, host)?.is_none() {
            from_pageable(src)?;
            // Another thread that shares the slice may have registered it just before the copy.
            return match pinned_bytes_at(stream, host) {
                Ok(None) => Ok(()),
                _ => stream.outlast(),
            };
        }
        if src.len() <= SMALL {
            return from_pageable(&Box::<RawBytes>::from(src));
        }
    }
    // SAFETY: each piece is within both ranges, and has been copied before `src` is given back.
    copy_pieces(stream, host, src.len(), |at, bytes| unsafe {
        with_host(stream, dst.add(at), host.add(at), bytes)
    })
}

/// # Safety
/// As for [`Queue::read`].
pub(super) unsafe fn read(stream: &Stream, dst: &mut RawBytes, src: Addr) -> Result<()> {
    refuse_capture(stream)?;
    let (host, bytes) = (Addr::flat(dst.as_mut_ptr()), dst.len());
    // SAFETY: each piece is within both ranges, and has been copied before `dst` is given back.
    copy_pieces(stream, host, bytes, |at, bytes| unsafe {
        with_host(stream, host.add(at), src.add(at), bytes)
    })
}

/// A graph would keep the slice's address, and use it at every launch.
pub(super) fn refuse_capture(stream: &Stream) -> Result<()> {
    stream.refuse_if_capturing(
        "copying a host slice while the stream is captured into a graph: \
         copy before or after the capture, or use pinned memory",
    )
}

/// Calls `copy` with the offset and size of each piece of a host range, then waits for the stream.
/// The driver refuses a copy that starts in a pinned range and runs past its end. It takes one
/// that starts in pageable memory whatever follows, though its manual does not promise that.
fn copy_pieces(
    stream: &Stream,
    host: Addr,
    bytes: usize,
    copy: impl Fn(usize, usize) -> Result<()>,
) -> Result<()> {
    let enqueue_all = || {
        let mut at = 0;
        while at < bytes {
            let piece = pinned_bytes_at(stream, host.add(at))?.unwrap_or(bytes).min(bytes - at);
            copy(at, piece)?;
            at += piece;
        }
        Ok(())
    };
    enqueue_all().and(stream.outlast())
}

/// How far the pinned or managed range that holds `addr` goes on from there.
fn pinned_bytes_at(stream: &Stream, addr: Addr) -> Result<Option<usize>> {
    let region = stream.context.enqueue(|api| locate(api, addr))?;
    Ok(region.map(|region| region.range.end - addr.offset))
}

/// A copy inside which the driver may wait: it does if a side is pageable, or both are the host's.
///
/// # Safety
/// Both ranges are valid for as long as the driver uses them.
#[inline]
pub(super) unsafe fn with_host(stream: &Stream, dst: Addr, src: Addr, bytes: usize) -> Result<()> {
    // SAFETY: the caller vouches for the ranges.
    stream
        .context
        .call(|api| unsafe { api.cuMemcpyAsync(raw(dst), raw(src), bytes, stream.handle) })
}
