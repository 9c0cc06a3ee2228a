//! Arrays from and to files, readers and writers. The bytes are the elements' own, in the host's order.

use std::{
    fs::File,
    io::{Read, Write},
    ops::Range,
    slice,
};

use bytemuck::NoUninit;

use super::{
    AsyncAllocator, DeviceBox,
    span::{Span, size_of_array},
    traits::Array,
};
use crate::{
    backend::{Addr, RawBytes},
    element::{self, Element, Number, Scalar},
    error::Result,
    transfer::{
        Direction,
        file::{self, FileSource, READ_AT_ONCE},
    },
};

/// # Safety
/// Staging has lent this thread `len` bytes at `buffer`, for as long as the result is used.
unsafe fn lent<'a>(buffer: Addr, len: usize) -> &'a mut RawBytes {
    // SAFETY: the caller's promise.
    unsafe { slice::from_raw_parts_mut(buffer.as_ptr(), len) }
}

impl Span<'_> {
    /// Reads its bytes from a range of a file that has been [checked](file::check_readable).
    fn read_file(self, file: &File, offset: u64) -> Result<()> {
        let threads = self.stream.device().transfers().threads();
        self.read_part(&FileSource::new(file, offset, self.bytes(), threads), 0)
    }

    /// Reads its bytes from `at` bytes into `source`.
    fn read_part(self, source: &FileSource<'_>, at: usize) -> Result<()> {
        let bytes = self.as_bytes();
        let plan = source.adapt_bytes(bytes.plan(1), self.stream.timeline().driver());
        let fill = |range: Range<usize>, buffer| {
            // SAFETY: the buffer is the piece's.
            source.stage(at + range.start, unsafe { lent(buffer, range.len()) }, &plan)
        };
        bytes.staging(plan)?.upload(&fill, &|chunk| bytes.send(chunk))
    }

    /// As [`read_file`](Self::read_file), where the file has numbers of the type `from`.
    pub(crate) fn read_file_converted(
        self,
        to: Scalar,
        file: &File,
        offset: u64,
        from: Scalar,
    ) -> Result<()> {
        if to == from || self.len == 0 {
            return self.read_file(file, offset);
        }
        let threads = self.stream.device().transfers().threads();
        let source = FileSource::new(file, offset, self.len * from.size(), threads);
        if from.size() < to.size() {
            let read = |scratch: Span<'_>, start| scratch.read_part(&source, start * from.size());
            return self.convert_on_device(Direction::Up, from, to, read);
        }
        let fill = |range: Range<usize>, buffer: Addr| {
            let step = if source.is_direct() { range.len() } else { READ_AT_ONCE / from.size() };
            let mut numbers = Box::<[u8]>::new_uninit_slice(range.len().min(step) * from.size());
            range.clone().step_by(step).try_for_each(|start| {
                let (len, dst) = (step.min(range.end - start), (start - range.start) * to.size());
                source.read(start * from.size(), &mut numbers[..len * from.size()])?;
                let (dst, src) = (buffer.add(dst).as_ptr(), numbers.as_ptr().cast());
                // SAFETY: that many have just been read, and the piece's buffer has room for them.
                unsafe { element::convert(dst, to, src, from, len) };
                Ok(())
            })
        };
        self.staging(source.adapt(self.plan(from.size())))?.upload(&fill, &|chunk| self.send(chunk))
    }

    /// Its elements are initialised, and have no padding.
    fn write_file(self, file: &File, offset: u64) -> Result<()> {
        let bytes = self.as_bytes();
        let staging = bytes.staging(bytes.plan(1))?;
        file::check_writable(file, offset, bytes.len)?;
        staging.download(&|chunk| bytes.receive(chunk), &|range, buffer| {
            // SAFETY: the buffer is the piece's, and holds bytes of the elements.
            let piece = unsafe { slice::from_raw_parts(buffer.as_ptr(), range.len()) };
            file::write_at(file, offset + range.start as u64, piece)
        })
    }

    fn read_from(self, reader: &mut dyn Read) -> Result<()> {
        let bytes = self.as_bytes();
        bytes.staging(bytes.plan(1).unshared())?.chunks().try_for_each(|chunk| {
            let chunk = chunk?;
            // SAFETY: the chunk is this thread's until it is sent.
            let buffer = file::cleared(unsafe { lent(chunk.addr, chunk.range.len()) });
            file::read(reader, chunk.range.start as u64, buffer)?;
            bytes.send(&chunk)
        })
    }

    /// Its elements are initialised, and have no padding.
    fn write_to(self, writer: &mut dyn Write) -> Result<()> {
        let bytes = self.as_bytes();
        let staging = bytes.staging(bytes.plan(1).unshared())?;
        staging.download_in_order(&|chunk| bytes.receive(chunk), |range, buffer| {
            // SAFETY: the buffer is the chunk's, and holds bytes of the elements.
            let chunk = unsafe { slice::from_raw_parts(buffer.as_ptr(), range.len()) };
            file::write(writer, range.start as u64, chunk)
        })
    }
}

/// ### Arrays from files
impl<T: Element> AsyncAllocator<T> {
    /// The `len` elements that start at any byte of a file. The copying threads read them straight
    /// into staging memory, and it waits as [`upload`](Self::upload) does.
    ///
    /// A file that is too short or fails gives [`Error::Io`](crate::Error::Io), with the offset. The
    /// file's own position is not used, and only Windows changes it. On Linux, a long range that is not
    /// in the system's cache is read past it the first time, which is faster.
    ///
    /// ```
    /// # use streambox::{AsyncAllocator, Device};
    /// let words = AsyncAllocator::<u32>::new(&Device::best()?.new_stream()?);
    /// let file = tempfile::tempfile()?;
    /// words.upload(&[1, 2, 3])?.write_file(&file, 100)?;
    /// assert_eq!(words.read_file(&file, 104, 2)?.to_vec()?, [2, 3]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[track_caller]
    pub fn read_file(&self, file: &File, byte_offset: u64, len: usize) -> Result<DeviceBox<T>> {
        file::check_readable(file, byte_offset, size_of_array::<T>(len)?)?;
        self.initialised(len, |span| span.read_file(file, byte_offset))
    }
}

#[cfg(feature = "safetensors")]
impl AsyncAllocator<u8> {
    /// A box of each size, from consecutive bytes of a file that has been checked to have them. They
    /// are one transfer, so the threads and the link do not pause between them.
    #[track_caller]
    pub(crate) fn read_file_batch(
        &self,
        file: &File,
        offset: u64,
        sizes: impl Iterator<Item = usize>,
    ) -> Result<Vec<DeviceBox<u8>>> {
        let mut end = 0;
        let places = Vec::from_iter(sizes.map(|size| {
            end += size;
            end - size..end
        }));
        let threads = self.stream().device().transfers().threads();
        let source = FileSource::new(file, offset, end, threads);
        let plan = crate::transfer::Plan::new(end, 1, 1, threads);
        let plan = source.adapt_bytes(plan, self.stream().timeline().driver());
        // SAFETY: the places are consecutive, and `fill` writes the whole of the buffer that it is lent.
        unsafe {
            let fill = |range: Range<usize>, buffer| {
                source.stage(range.start, lent(buffer, range.len()), &plan)
            };
            self.scattered(places.iter().map(Range::len), &places, plan, &fill)
        }
    }
}

/// ### Arrays converted from files
impl<T: Number> AsyncAllocator<T> {
    /// As [`read_file`](Self::read_file), from `len` numbers of the type `U`, converting each.
    #[track_caller]
    pub fn read_file_converted<U: Number>(
        &self,
        file: &File,
        byte_offset: u64,
        len: usize,
    ) -> Result<DeviceBox<T>> {
        file::check_readable(file, byte_offset, size_of_array::<U>(len)?)?;
        self.initialised(len, |span| {
            span.read_file_converted(T::SCALAR, file, byte_offset, U::SCALAR)
        })
    }
}

readable! {
    //! ### Writing to files and writers

    /// Writes its bytes at any byte of a file, on the copying threads, and waits for its stream.
    /// Elements that have padding do not compile, and a file that was opened to append is refused.
    ///
    /// A failure gives [`Error::Io`](crate::Error::Io) with an offset, up to which everything has been
    /// written. Some of the rest may be too. The file's own position is not used, and only Windows
    /// changes it.
    pub fn write_file(&self, file: &File, byte_offset: u64) -> Result<()>
    where
        T: Element + NoUninit,
    {
        self.span().write_file(file, byte_offset)
    }

    /// Gives its bytes to a writer, in order and on this thread, and waits for its stream. It does not
    /// flush. Elements that have padding do not compile.
    ///
    /// A failure gives [`Error::Io`](crate::Error::Io), with the count of the bytes that were taken.
    pub fn write_to(&self, mut writer: impl Write) -> Result<()>
    where
        T: Element + NoUninit,
    {
        self.span().write_to(&mut writer)
    }
}

writable! {
    //! ### Reading from readers

    /// Takes exactly its size in bytes from a reader, on this thread, and uploads them on its stream.
    /// It waits as [`upload`](Self::upload) does.
    ///
    /// A reader that ends early or fails gives [`Error::Io`](crate::Error::Io), with the count of the
    /// bytes that it gave. The array may then be partly written.
    ///
    /// ```
    /// # use streambox::{AsyncAllocator, Device};
    /// let mut array = AsyncAllocator::<u8>::new(&Device::best()?.new_stream()?).zeroed(3)?;
    /// let (mut input, mut output) = (&b"abcde"[..], Vec::new());
    /// array.read_from(&mut input)?;
    /// array.write_to(&mut output)?;
    /// assert_eq!((&output[..], input), (&b"abc"[..], &b"de"[..]));
    /// # Ok::<(), streambox::Error>(())
    /// ```
    pub fn read_from(&mut self, mut reader: impl Read) -> Result<()>
    where
        T: Element,
    {
        self.span().read_from(&mut reader)
    }
}
