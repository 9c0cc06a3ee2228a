//! Reads and writes that move every byte or say at which they stopped. Those of a file are at a
//! position, so that threads can share it.

use std::{
    fs::File,
    io::{self, ErrorKind, Read, Write},
};

use super::{Plan, direct::Direct, uncached};
use crate::{
    backend::{Driver, RawBytes},
    error::{Error, Result},
};

/// What errors call a file, since an open one has no name.
const FILE: &str = "the file";

/// How many bytes a thread reads before it converts or copies them. They stay in its cache.
pub(crate) const READ_AT_ONCE: usize = 64 << 10;

#[derive(Clone, Copy)]
enum Verb {
    Read,
    Write,
}

impl Verb {
    fn failed(self, path: &str, offset: u64, error: &io::Error) -> Error {
        let verb = if let Self::Read = self { "read" } else { "write" };
        let message = format!("cannot {verb} at byte {offset}: {error}");
        Error::Io { path: path.to_owned(), message, kind: error.kind(), offset: Some(offset) }
    }

    /// For a call that moves nothing.
    fn stopped(self) -> io::Error {
        match self {
            Self::Read => io::Error::new(ErrorKind::UnexpectedEof, "it is too short"),
            Self::Write => io::Error::new(ErrorKind::WriteZero, "it takes no more"),
        }
    }

    /// Calls `step`, with the count so far, until it has moved `bytes`. They start at `offset`.
    fn all(
        self,
        path: &str,
        offset: u64,
        bytes: usize,
        mut step: impl FnMut(usize) -> io::Result<usize>,
    ) -> Result<()> {
        let mut done = 0;
        while done < bytes {
            match step(done)
                .and_then(|moved| if moved == 0 { Err(self.stopped()) } else { Ok(moved) })
            {
                Ok(moved) => done = done.saturating_add(moved),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(self.failed(path, offset + done as u64, &error)),
            }
        }
        Ok(())
    }
}

/// Fills `dst`, after `offset` bytes that were read before.
pub(crate) fn read(reader: &mut dyn Read, offset: u64, dst: &mut [u8]) -> Result<()> {
    Verb::Read.all("the reader", offset, dst.len(), |done| reader.read(&mut dst[done..]))
}

/// Writes all of `src`, after `offset` bytes that were written before.
pub(crate) fn write(writer: &mut dyn Write, offset: u64, src: &[u8]) -> Result<()> {
    Verb::Write.all("the writer", offset, src.len(), |done| writer.write(&src[done..]))
}

/// A range of a file that [`check_readable`] has passed, and the fastest way to read it.
pub(crate) struct FileSource<'a> {
    file: &'a File,
    start: u64,
    direct: Option<Direct<'a>>,
}

impl<'a> FileSource<'a> {
    /// For the caller and so many `threads` more to read.
    pub(crate) fn new(file: &'a File, start: u64, bytes: usize, threads: usize) -> Self {
        Self { file, start, direct: Direct::open(file, start, bytes, threads) }
    }

    /// Whether each read goes to the disk, so that short ones are slow.
    pub(crate) fn is_direct(&self) -> bool {
        self.direct.is_some()
    }

    /// `plan`, with pieces that suit it.
    pub(crate) fn adapt(&self, plan: Plan) -> Plan {
        if self.is_direct() { plan.for_a_disk() } else { plan }
    }

    /// `plan`, for chunks that [`stage`](Self::stage) fills and `driver` reads.
    pub(crate) fn adapt_bytes(&self, plan: Plan, driver: &dyn Driver) -> Plan {
        if self.is_direct() || driver.is_host() { self.adapt(plan) } else { plan.for_a_file() }
    }

    /// As [`read`](Self::read), into a piece of a chunk.
    pub(crate) fn stage(&self, at: usize, dst: &mut RawBytes, plan: &Plan) -> Result<()> {
        // A file is written past the cache from its start, or not at all.
        if !plan.is_uncached(0) {
            return self.read(at, dst);
        }
        let mut buffer = Box::<[u8]>::new_uninit_slice(READ_AT_ONCE);
        (at..).step_by(READ_AT_ONCE).zip(dst.chunks_mut(READ_AT_ONCE)).try_for_each(|(at, part)| {
            self.read(at, &mut buffer[..part.len()])?;
            // SAFETY: both hold that many bytes, and one is borrowed exclusively.
            unsafe {
                uncached::copy(
                    buffer.as_ptr().cast::<u8>(),
                    part.as_mut_ptr().cast::<u8>(),
                    part.len(),
                )
            };
            Ok(())
        })
    }

    /// Fills `dst` from `at` bytes into the range.
    pub(crate) fn read(&self, at: usize, dst: &mut RawBytes) -> Result<()> {
        let offset = self.start + at as u64;
        Verb::Read.all(FILE, offset, dst.len(), |done| {
            let (offset, rest) = (offset + done as u64, &mut dst[done..]);
            // Some file systems refuse a direct read only when it is made.
            let read = self.direct.as_ref().and_then(|direct| direct.read(offset, rest).ok());
            read.map_or_else(|| os::read(self.file, offset, rest), Ok)
        })
    }
}

/// Writes all of `src` to a range that [`check_writable`] has passed.
pub(crate) fn write_at(file: &File, offset: u64, src: &[u8]) -> Result<()> {
    Verb::Write
        .all(FILE, offset, src.len(), |done| os::write(file, offset + done as u64, &src[done..]))
}

/// Fails if the file is known to be too short, so that nothing need be allocated to find that out.
pub(crate) fn check_readable(file: &File, offset: u64, bytes: usize) -> Result<()> {
    let end = end_of(offset, bytes)?;
    match file.metadata() {
        Ok(about) if bytes > 0 && about.is_file() && about.len() < end => {
            let why = format!("it has {} bytes, and {end} are needed", about.len());
            let error = io::Error::new(ErrorKind::UnexpectedEof, why);
            Err(Verb::Read.failed(FILE, about.len().max(offset), &error))
        }
        _ => Ok(()),
    }
}

/// Fails if the system would put the bytes somewhere else.
pub(crate) fn check_writable(file: &File, offset: u64, bytes: usize) -> Result<()> {
    if os::appends(file) {
        return Err(Error::invalid(
            "the file was opened to append, so it takes no position: open it to write, or use `write_to`",
        ));
    }
    end_of(offset, bytes).map(drop)
}

fn end_of(offset: u64, bytes: usize) -> Result<u64> {
    let end = offset.checked_add(bytes as u64).filter(|&end| end <= i64::MAX as u64);
    end.ok_or_else(|| Error::invalid(format!("no file has {bytes} bytes from byte {offset} on")))
}

#[cfg(unix)]
pub(super) mod os {
    use std::{
        fs::File,
        io,
        os::{fd::AsRawFd, unix::fs::FileExt},
    };

    use crate::backend::RawBytes;

    /// `std` reads only into bytes that are initialised, and clearing them would take as long again.
    pub(crate) fn read(file: &File, offset: u64, dst: &mut RawBytes) -> io::Result<usize> {
        let offset = libc::off_t::try_from(offset).map_err(io::Error::other)?;
        // SAFETY: the call writes no more than the bytes that it is given.
        let read =
            unsafe { libc::pread(file.as_raw_fd(), dst.as_mut_ptr().cast(), dst.len(), offset) };
        read.try_into().map_err(|_| io::Error::last_os_error())
    }

    pub(super) fn write(file: &File, offset: u64, src: &[u8]) -> io::Result<usize> {
        file.write_at(src, offset)
    }

    pub(super) fn appends(file: &File) -> bool {
        has_flag(file, libc::O_APPEND)
    }

    pub(crate) fn has_flag(file: &File, flag: libc::c_int) -> bool {
        // SAFETY: the call takes no pointer.
        let flags = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_GETFL) };
        flags >= 0 && flags & flag != 0
    }
}

#[cfg(windows)]
mod os {
    use std::{fs::File, io, os::windows::fs::FileExt};

    use crate::backend::RawBytes;

    pub(super) fn read(file: &File, offset: u64, dst: &mut RawBytes) -> io::Result<usize> {
        file.seek_read(super::cleared(dst), offset)
    }

    pub(super) fn write(file: &File, offset: u64, src: &[u8]) -> io::Result<usize> {
        file.seek_write(src, offset)
    }

    /// A handle does not tell.
    pub(super) fn appends(_file: &File) -> bool {
        false
    }
}

/// `bytes` as zeros, for code that may read them. They may have held another array, and its padding.
pub(crate) fn cleared(bytes: &mut RawBytes) -> &mut [u8] {
    // SAFETY: the same memory, all of which has just been written.
    unsafe {
        bytes.as_mut_ptr().write_bytes(0, bytes.len());
        std::slice::from_raw_parts_mut(bytes.as_mut_ptr().cast(), bytes.len())
    }
}

#[cfg(test)]
mod tests {
    use std::mem::MaybeUninit;

    use super::*;

    #[test]
    fn piece_that_is_copied_twice_has_its_bytes_or_says_where_the_file_ends() {
        let bytes = Vec::from_iter((0..3 * READ_AT_ONCE).map(|_| fastrand::u8(..)));
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&bytes).unwrap();
        let (source, plan) =
            (FileSource::new(&file, 3, 0, 0), Plan::new(1 << 30, 1, 1, 4).for_a_file());
        assert!(plan.is_uncached(0));

        let mut piece = vec![MaybeUninit::new(0); bytes.len() - 10];
        source.stage(7, &mut piece, &plan).unwrap();
        // SAFETY: it began as zeros.
        assert!(piece.iter().map(|it| unsafe { it.assume_init() }).eq(bytes[10..].iter().copied()));
        let short = source.stage(8, &mut piece, &plan);
        assert!(
            matches!(short, Err(Error::Io { offset: Some(at), .. }) if at == bytes.len() as u64)
        );
    }
}
