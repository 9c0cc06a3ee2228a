//! A copy whose result goes to memory, and not to the copying core's cache.
//!
//! The link reads the cache of a busy core fast, but that of a sleeping one at a third of the rate.

use std::ptr;

/// As [`ptr::copy_nonoverlapping`]. The bytes may be uninitialised.
///
/// # Safety
/// As for that.
#[cfg(target_arch = "x86_64")]
pub(super) unsafe fn copy(src: *const u8, dst: *mut u8, bytes: usize) {
    const LINE: usize = 64;
    let head = dst.align_offset(LINE).min(bytes);
    let tail = bytes - (bytes - head) % LINE;
    // SAFETY: every access is within the ranges but the prefetch, which cannot fault, and the stores
    // are aligned. Intrinsics would not do, for they take their bytes to be initialised. The fence
    // orders the stores before whatever tells another thread of them.
    unsafe {
        ptr::copy_nonoverlapping(src, dst, head);
        for at in (head..tail).step_by(LINE) {
            std::arch::asm!(
                "prefetcht1 [{src} + 4096]",
                ".irp at, 0, 16, 32, 48",
                "movdqu {word}, [{src} + \\at]",
                "movntdq [{dst} + \\at], {word}",
                ".endr",
                src = in(reg) src.add(at),
                dst = in(reg) dst.add(at),
                word = out(xmm_reg) _,
                options(nostack, preserves_flags),
            );
        }
        std::arch::x86_64::_mm_sfence();
        ptr::copy_nonoverlapping(src.add(tail), dst.add(tail), bytes - tail);
    }
}

#[cfg(not(target_arch = "x86_64"))]
pub(super) use ptr::copy_nonoverlapping as copy;

#[cfg(test)]
mod tests {
    #[test]
    fn copies_just_its_bytes_at_every_alignment() {
        let source: Vec<u8> = (1..=255).collect();
        for (start, len) in (0..64).flat_map(|start| (0..200).map(move |len| (start, len))) {
            let (mut copy, mut expected) = ([0; 300], [0; 300]);
            expected[start..start + len].copy_from_slice(&source[3..3 + len]);
            // SAFETY: both ranges are within their arrays.
            unsafe { super::copy(source[3..].as_ptr(), copy[start..].as_mut_ptr(), len) };
            assert_eq!(copy, expected, "{len} bytes to {start}");
        }
    }
}
