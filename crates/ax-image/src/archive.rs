//! Reads files by name from a folder or a tar archive, without unpacking it.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

const GZIP: &[u8] = &[0x1f, 0x8b];
const ZSTD: &[u8] = &[0x28, 0xb5, 0x2f, 0xfd];

/// A range of bytes in an open file.
#[derive(Clone)]
pub(crate) struct FileRange {
    file: Arc<File>,
    offset: u64,
    left: u64,
}

impl FileRange {
    pub(crate) fn whole(path: &Path) -> io::Result<Self> {
        let metadata = path.metadata()?;
        // Opening a pipe would wait for ever.
        if !metadata.is_file() {
            return Err(io::Error::other("not a regular file"));
        }
        Ok(Self { file: Arc::new(File::open(path)?), offset: 0, left: metadata.len() })
    }
}

impl Read for FileRange {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = buffer.len().min(usize::try_from(self.left).unwrap_or(usize::MAX));
        let count = self.file.read_at(&mut buffer[..wanted], self.offset)?;
        self.offset += count as u64;
        self.left -= count as u64;
        Ok(count)
    }
}

/// Decompresses `source` according to its magic bytes. Docker's archives do not say how a layer is compressed, and
/// manifests often say it wrongly.
pub(crate) fn decompress<'a>(source: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut source = BufReader::with_capacity(1 << 16, source);
    Ok(match source.fill_buf()? {
        start if start.starts_with(GZIP) => Box::new(flate2::bufread::MultiGzDecoder::new(source)),
        start if start.starts_with(ZSTD) => Box::new(zstd::Decoder::with_buffer(source)?),
        _ => Box::new(source),
    })
}

pub(crate) enum Archive {
    Folder(PathBuf),
    Tar(HashMap<PathBuf, FileRange>),
}

impl Archive {
    /// Opens a folder or a tar archive. A compressed archive is first expanded into an anonymous file in `work`, of at
    /// most `room` bytes.
    pub(crate) fn open(path: &Path, work: &Path, free_bytes: u64) -> io::Result<Self> {
        if path.is_dir() {
            return Ok(Self::Folder(path.to_owned()));
        }
        let whole = FileRange::whole(path)?;
        let mut start = [0; 4];
        whole.clone().read_exact(&mut start)?;
        let mut file = whole.file.clone();
        if start.starts_with(GZIP) || start == ZSTD {
            file = Arc::new(tempfile::tempfile_in(work)?);
            if io::copy(&mut decompress(whole)?.take(free_bytes), &mut file)? == free_bytes {
                return Err(io::Error::other("it expands to more than an image may take"));
            }
            file.rewind()?;
        }
        let (mut members, mut links) = (HashMap::new(), Vec::new());
        for entry in tar::Archive::new(&*file).entries_with_seek()? {
            let entry = entry?;
            let name = normalize(&entry.path()?);
            match entry.link_name()? {
                // `docker save` stores a repeated layer as a link to the first.
                Some(target) if entry.header().entry_type().is_symlink() => {
                    links.push((normalize(&name.with_file_name(&*target)), name));
                }
                Some(target) => links.push((normalize(&target), name)),
                None => {
                    let part = FileRange { file: file.clone(), offset: entry.raw_file_position(), left: entry.size() };
                    members.insert(name, part);
                }
            }
        }
        for (target, name) in links {
            members.extend(members.get(&target).cloned().map(|part| (name, part)));
        }
        Ok(Self::Tar(members))
    }

    pub(crate) fn member(&self, name: &str) -> io::Result<FileRange> {
        let name = normalize(Path::new(name));
        match self {
            Self::Folder(folder) => FileRange::whole(&folder.join(name)),
            Self::Tar(members) => members.get(&name).cloned().ok_or_else(|| io::ErrorKind::NotFound.into()),
        }
    }
}

/// Makes a path relative, and removes its `.` and `..` parts. A `..` never leads above the root.
pub(crate) fn normalize(path: &Path) -> PathBuf {
    let mut clean = PathBuf::new();
    for component in path.components() {
        match component {
            Component::Normal(name) => clean.push(name),
            Component::ParentDir => _ = clean.pop(),
            _ => {}
        }
    }
    clean
}
