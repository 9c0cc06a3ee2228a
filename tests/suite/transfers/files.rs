//! Arrays from and to files, readers and writers.

use std::{
    fs::{self, File},
    io::{self, ErrorKind, Read, Seek, Write},
    panic::{AssertUnwindSafe, catch_unwind},
};

use streambox::{Backend, Error, PinnedBox, bf16};

use super::{
    STAGED, alone_and_with_threads, assert_nothing_staged, pinned_bytes_at_rest, with_threads,
};
use crate::harness::{
    Case, Fixture, KIB, MIB, MOMENT, Outcome, assert_error, assert_same, case, noise, unwind,
};

const LONG: usize = STAGED + MIB + 13;

pub fn cases() -> Vec<Case> {
    vec![
        case(files_round_trip_at_any_offset).one_seed().exclusive(),
        case(long_file_arrives_whole_from_few_threads_and_many).on(&[Backend::Cuda]).exclusive(),
        case(numbers_of_a_file_are_converted).one_seed().exclusive(),
        case(short_file_gives_its_end_before_anything_is_allocated).one_seed(),
        case(file_that_fails_gives_the_offset_and_leaks_nothing).one_seed().exclusive(),
        #[cfg(target_os = "linux")]
        case(full_disk_gives_the_offset_and_leaks_nothing).child(),
        #[cfg(unix)]
        case(file_that_appends_is_refused).one_seed(),
        case(reluctant_readers_and_writers_move_every_byte).one_seed(),
        case(readers_and_writers_that_stop_give_the_count).one_seed().exclusive(),
        case(reader_sees_nothing_of_earlier_transfers).one_seed(),
        case(writers_see_the_writes_of_other_streams).many_seeds(),
    ]
}

fn file_of(bytes: &[u8]) -> io::Result<File> {
    let mut file = tempfile::tempfile()?;
    file.write_all(bytes).map(|()| file)
}

fn contents(mut file: &File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.rewind().and_then(|()| file.read_to_end(&mut bytes)).map(|_| bytes)
}

fn files_round_trip_at_any_offset(fx: &Fixture) -> Outcome {
    let bytes = noise::<u8>(LONG + 5000, fx.seed);
    let source = file_of(&bytes)?;
    alone_and_with_threads(fx, || {
        for (offset, len) in [(0, 0), (9, 1), (0, 1000), (4095, 50 * KIB), (3, LONG / 12)] {
            let part = &bytes[offset..][..len * 12];
            let array = fx.alloc::<[u32; 3]>().read_file(&source, offset as u64, len)?;
            assert_same(&array.cast::<u8>()?.to_vec()?, part, ("read_file", len));

            let target = file_of(&vec![9; part.len() + 7])?;
            array.write_file(&target, 5)?;
            assert_same(
                &contents(&target)?,
                &[&[9; 5], part, &[9; 2]].concat(),
                ("write_file", len),
            );
        }
        Ok(())
    })
}

/// Few write it past the cache, and many do not.
fn long_file_arrives_whole_from_few_threads_and_many(fx: &Fixture) -> Outcome {
    let bytes = noise::<u8>(65 * MIB + 13, fx.seed);
    let file = file_of(&bytes)?;
    [(4, 3), (14, 5)].into_iter().try_for_each(|(threads, offset)| {
        with_threads(fx, threads, || {
            let array = fx.alloc::<u8>().read_file(&file, offset as u64, bytes.len() - offset)?;
            assert_same(&array.to_vec()?, &bytes[offset..], threads);
            Ok(())
        })
    })
}

fn numbers_of_a_file_are_converted(fx: &Fixture) -> Outcome {
    let floats = Vec::from_iter((0..2 * MIB + 77).map(|i| (i % 70_001) as f32 - 30_000.5));
    let file = file_of(&[&[0], bytemuck::cast_slice(&floats)].concat())?;
    alone_and_with_threads(fx, || {
        for floats in [&floats[..0], &floats[..3], &floats] {
            let narrow = fx.alloc::<bf16>().read_file_converted::<f32>(&file, 1, floats.len())?;
            let expected = Vec::from_iter(floats.iter().map(|&x| bf16::from_f32(x)));
            assert_same(&narrow.to_vec()?, &expected, "narrowed");
            let wide = fx.alloc::<f64>().read_file_converted::<f32>(&file, 1, floats.len())?;
            let expected = Vec::from_iter(floats.iter().map(|&x| f64::from(x)));
            assert_same(&wide.to_vec()?, &expected, "widened");
        }
        Ok(())
    })
}

fn short_file_gives_its_end_before_anything_is_allocated(fx: &Fixture) -> Outcome {
    let (file, words) = (file_of(&[0; 100])?, fx.alloc::<u32>());
    for (offset, len, stop) in [(1, 25, 100), (0, 1 << 50, 100), (500, 1, 500)] {
        assert_error!(
            words.read_file(&file, offset, len),
            Error::Io { kind: ErrorKind::UnexpectedEof, offset: Some(at), .. } if at == stop
        );
    }
    assert_error!(
        words.read_file_converted::<u64>(&file, 0, 13),
        Error::Io { offset: Some(100), .. }
    );
    assert_error!(words.read_file(&file, u64::MAX, 1), Error::InvalidArgument { .. });
    assert_error!(words.read_file(&file, 0, usize::MAX), Error::SizeOverflow { .. });
    assert_eq!((words.read_file(&file, 500, 0)?.len(), fx.pool.stats().peak_live_bytes), (0, 0));
    Ok(())
}

fn file_that_fails_gives_the_offset_and_leaks_nothing(fx: &Fixture) -> Outcome {
    let (path, before) =
        (tempfile::NamedTempFile::new()?.into_temp_path(), pinned_bytes_at_rest(fx)?);
    fs::write(&path, vec![0; LONG + 7])?;
    let (read_only, write_only) = (File::open(&path)?, File::options().write(true).open(&path)?);
    alone_and_with_threads(fx, || {
        assert_error!(
            fx.alloc::<u8>().read_file(&write_only, 7, LONG),
            Error::Io { offset: Some(7), .. }
        );
        let written = fx.alloc::<u8>().zeroed(LONG)?.write_file(&read_only, 7);
        assert_error!(written, Error::Io { message, .. } if message.contains("write at byte 7"));
        assert_nothing_staged(fx, before)
    })
}

/// A limit on the size of files stops a write in the middle, as a full disk does.
#[cfg(target_os = "linux")]
fn full_disk_gives_the_offset_and_leaks_nothing(fx: &Fixture) -> Outcome {
    const ROOM: usize = 3 * MIB + 5;
    let limit = libc::rlimit { rlim_cur: ROOM as _, rlim_max: ROOM as _ };
    let bytes = noise::<u8>(LONG, fx.seed);
    // The driver may have files of its own to write.
    drop(fx.alloc().upload(&bytes)?.to_vec()?);
    // SAFETY: the process is this case's own, and the limit is a valid one.
    unsafe {
        libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
        assert_eq!(libc::setrlimit(libc::RLIMIT_FSIZE, &limit), 0);
    }
    alone_and_with_threads(fx, || {
        let file = tempfile::tempfile()?;
        assert_error!(
            fx.alloc().upload(&bytes)?.write_file(&file, 0),
            Error::Io { kind: ErrorKind::FileTooLarge, offset: Some(at), .. } if at == ROOM as u64
        );
        assert_same(&contents(&file)?, &bytes[..ROOM], "what fitted");
        assert_nothing_staged(fx, 0)
    })
}

#[cfg(unix)]
fn file_that_appends_is_refused(fx: &Fixture) -> Outcome {
    let path = tempfile::NamedTempFile::new()?.into_temp_path();
    let (file, array) = (File::options().append(true).open(&path)?, fx.alloc().upload(&[1u8, 2])?);
    assert_error!(array.write_file(&file, 0), Error::InvalidArgument { .. });
    array.write_to(&file)?;
    assert_eq!(fs::read(&path)?, [1, 2]);
    Ok(())
}

/// Is interrupted at every other call, and moves some of the bytes at the rest. When it has moved
/// `room` bytes, it does as `end` does.
struct Reluctant {
    bytes: Vec<u8>,
    done: usize,
    room: usize,
    calls: usize,
    end: fn() -> io::Result<usize>,
}

impl Reluctant {
    fn new(bytes: &[u8], room: usize, end: fn() -> io::Result<usize>) -> Self {
        Self { bytes: bytes.to_vec(), done: 0, room, calls: 0, end }
    }

    fn step(&mut self, wanted: usize) -> io::Result<usize> {
        self.calls += 1;
        match wanted.min(70_001).min(self.room - self.done) {
            _ if self.calls % 2 == 1 => Err(ErrorKind::Interrupted.into()),
            0 => (self.end)(),
            len => Ok((len, self.done += len).0),
        }
    }
}

impl Read for Reluctant {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.step(buffer.len())?;
        buffer[..len].copy_from_slice(&self.bytes[self.done - len..self.done]);
        Ok(len)
    }
}

impl Write for Reluctant {
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        self.step(buffer.len()).inspect(|&len| self.bytes.extend(&buffer[..len]))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn reluctant_readers_and_writers_move_every_byte(fx: &Fixture) -> Outcome {
    let bytes = noise::<u8>(LONG + 1, fx.seed);
    for len in [0, 1, 300 * KIB, LONG] {
        let mut reader = Reluctant::new(&bytes, bytes.len(), || Ok(0));
        let mut writer = Reluctant::new(&[], len, || Ok(0));
        let mut array = fx.alloc::<u8>().filled(len + 1, 9)?;
        array.slice_mut(1..).read_from(&mut reader)?;
        array.slice(1..).write_to(&mut writer)?;
        assert_eq!((reader.done, array.read(0)?), (len, 9));
        assert_same(&writer.bytes, &bytes[..len], len);
    }
    let (mut pinned, mut out) = (PinnedBox::<u8>::zeroed(&fx.device, 9000)?, Vec::new());
    pinned.read_from(&bytes[..]).and_then(|()| pinned.write_to(&mut out))?;
    assert_same(&out, &bytes[..9000], "a pinned box");
    Ok(())
}

fn readers_and_writers_that_stop_give_the_count(fx: &Fixture) -> Outcome {
    use ErrorKind::{StorageFull, UnexpectedEof, WriteZero};
    let (bytes, before) = (noise::<u8>(LONG, fx.seed), pinned_bytes_at_rest(fx)?);
    let ends: [(fn() -> _, _); 3] = [
        (|| Ok(0), Some([UnexpectedEof, WriteZero])),
        (|| Err(StorageFull.into()), Some([StorageFull; 2])),
        (|| unwind("it broke"), None),
    ];
    for ((end, kinds), room) in ends.into_iter().flat_map(|it| [0, LONG - 1].map(|room| (it, room)))
    {
        let mut array = fx.alloc().upload(&bytes)?;
        let mut writer = Reluctant::new(&[], room, end);
        let outcomes = [
            catch_unwind(AssertUnwindSafe(|| array.read_from(Reluctant::new(&bytes, room, end)))),
            catch_unwind(AssertUnwindSafe(|| array.write_to(&mut writer))),
        ];
        let found = outcomes.map(|outcome| match outcome.ok()? {
            Err(Error::Io { kind, offset, .. }) if offset == Some(room as u64) => Some(kind),
            other => panic!("{other:?} after {room} bytes"),
        });
        assert_eq!(found, [0, 1].map(|i| kinds.map(|kinds| kinds[i])));
        assert_same(&writer.bytes, &bytes[..room], "what was taken");
        drop(array);
        assert_nothing_staged(fx, before)?;
    }
    Ok(())
}

fn reader_sees_nothing_of_earlier_transfers(fx: &Fixture) -> Outcome {
    struct Prying;
    impl Read for Prying {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            assert!(*buffer == *vec![0; buffer.len()]);
            buffer.fill(1);
            Ok(buffer.len())
        }
    }
    let mut array = fx.alloc().upload(&vec![7u8; LONG])?;
    (0..2).try_for_each(|_| fx.stream.synchronize().and_then(|()| array.read_from(Prying)))?;
    assert_eq!(array.read(LONG - 1)?, 1);
    Ok(())
}

fn writers_see_the_writes_of_other_streams(fx: &Fixture) -> Outcome {
    let ([other], mut array) = (fx.streams()?, fx.alloc::<u8>().zeroed(100)?);
    let (file, mut out) = (tempfile::tempfile()?, Vec::new());
    fx.delay(&other, MOMENT)?;
    array.on_mut(&other).fill(1)?;
    array.write_file(&file, 0)?;
    fx.delay(&other, MOMENT)?;
    array.on_mut(&other).read_from(io::repeat(2))?;
    array.write_to(&mut out)?;
    assert_eq!((contents(&file)?, out), (vec![1; 100], vec![2; 100]));
    Ok(())
}
