//! A database and the side files that SQLite or DuckDB keeps beside it are one thing: mixing versions of them loses rows.

use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;

use crate::disk::{self, Opened};

/// SQLite's index of its write-ahead log. It is rebuilt whenever it is needed.
pub(crate) const INDEX: &str = "-shm";
/// The side files that hold data.
pub(crate) const LOGS: [&str; 3] = ["-wal", "-journal", ".wal"];
pub(crate) const HEADER_LENGTH: usize = 16;

/// Returns the name of the database that a side file of this name would belong to, and the suffix.
pub(crate) fn main_name(name: &OsStr) -> Option<(&OsStr, &'static str)> {
    LOGS.into_iter().chain([INDEX]).find_map(|suffix| {
        let main =
            name.as_bytes().strip_suffix(suffix.as_bytes()).filter(|main| !matches!(*main, b"" | b"." | b".."))?;
        Some((OsStr::from_bytes(main), suffix))
    })
}

pub(crate) fn side_name(main: &OsStr, suffix: &str) -> OsString {
    [main, suffix.as_ref()].into_iter().collect()
}

/// Returns whether a file that starts with `header` owns the file beside it that has `suffix`. An encrypted database
/// has no header to tell it by, but few other files are named like its log. A new database is empty until its first
/// commit.
pub(crate) fn owns(header: &[u8], suffix: &str) -> bool {
    matches!(suffix, "-wal" | INDEX)
        || header.is_empty()
        || header.starts_with(b"SQLite format 3\0")
        || header.get(8..12) == Some(b"DUCK")
}

/// Returns the name of the database in `dir` that `name` is a side file of.
pub(crate) fn owner_in<'a>(dir: &OwnedFd, name: &'a OsStr) -> Option<&'a OsStr> {
    let (main, suffix) = main_name(name)?;
    owns(&header_in(dir, main)?, suffix).then_some(main)
}

/// Returns whether a file starts as a log of SQLite does, and so is surely a part of its database.
pub(crate) fn is_sqlite_log(dir: &OwnedFd, name: &OsStr) -> bool {
    header_in(dir, name)
        .is_some_and(|header| matches!(header[..], [0x37, 0x7f, 0x06, ..] | [0xd9, 0xd5, 0x05, 0xf9, ..]))
}

/// Returns the first bytes of a regular file.
fn header_in(dir: &OwnedFd, name: &OsStr) -> Option<Vec<u8>> {
    let (_, Opened::File(file)) = disk::open(dir, name, disk::stat(dir, name).ok()??).ok()?? else { return None };
    let mut header = Vec::new();
    file.take(HEADER_LENGTH as u64).read_to_end(&mut header).ok().map(|_| header)
}
