//! A layer's archive without the contents of its files, which lie unpacked beside it. With those it gives back the
//! archive byte for byte, so the download need not be kept. Without them it still lists the layer's entries.
//!
//! It is a zstd stream of frames. Each has a file's number and a length, as little-endian u64s. The number zero means
//! that so many bytes of the archive follow.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::path::{Path, PathBuf};

const LITERAL: u64 = 0;

pub(crate) struct Writer(zstd::Encoder<'static, File>);

impl Writer {
    pub(crate) fn create(path: &Path) -> io::Result<Self> {
        zstd::Encoder::new(File::create_new(path)?, 1).map(Self)
    }

    pub(crate) fn literal(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file(LITERAL, bytes.len() as u64)?;
        self.0.write_all(bytes)
    }

    /// Notes that the archive goes on with the content of a file.
    pub(crate) fn file(&mut self, number: u64, size: u64) -> io::Result<()> {
        self.0.write_all([number, size].map(u64::to_le_bytes).as_flattened())
    }

    pub(crate) fn finish(self) -> io::Result<()> {
        self.0.finish().map(drop)
    }
}

/// Returns the path of a file by its number.
pub(crate) type Locate = Box<dyn Fn(u64) -> PathBuf + Send>;

/// Reads the archive.
pub(crate) struct Reader {
    frames: BufReader<zstd::Decoder<'static, BufReader<File>>>,
    /// Without this, files have their sizes but arbitrary contents.
    locate: Option<Locate>,
    part: Part,
    left: u64,
}

enum Part {
    Literal,
    File(File),
    Skipped,
}

impl Reader {
    pub(crate) fn open(path: &Path, locate: Option<Locate>) -> io::Result<Self> {
        let frames = BufReader::with_capacity(1 << 16, zstd::Decoder::new(File::open(path)?)?);
        Ok(Self { frames, locate, part: Part::Literal, left: 0 })
    }
}

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.left == 0 {
            if io::BufRead::fill_buf(&mut self.frames)?.is_empty() {
                return Ok(0);
            }
            let mut head = [[0; 8]; 2];
            self.frames.read_exact(head.as_flattened_mut())?;
            let [number, length] = head.map(u64::from_le_bytes);
            self.left = length;
            self.part = match &self.locate {
                _ if number == LITERAL => Part::Literal,
                Some(locate) => Part::File(File::open(locate(number))?),
                None => Part::Skipped,
            };
        }
        let count = buffer.len().min(usize::try_from(self.left).unwrap_or(usize::MAX));
        match &mut self.part {
            Part::Literal => self.frames.read_exact(&mut buffer[..count])?,
            Part::File(file) => file.read_exact(&mut buffer[..count])?,
            Part::Skipped => {}
        }
        self.left -= count as u64;
        Ok(count)
    }
}
