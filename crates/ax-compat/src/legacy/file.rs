//! Opens another program's SQLite file without changing its folder. Read-only mode is not enough, because in WAL mode
//! that still creates two files.

use std::fs;
use std::path::{Path, PathBuf};

use rusqlite::{Connection, OpenFlags};

use super::Cause;

pub(super) fn open(path: &Path) -> Result<Connection, Cause> {
    let path = fs::canonicalize(path)?;
    if !path.is_file() {
        return Err("it is not a regular file".into());
    }
    // An immutable file is read without its write-ahead log, which may hold the newest events.
    let options = if has_companion(&path, "-wal") { "readonly_shm=1" } else { "immutable=1" };
    let escaped: String = path.as_os_str().as_encoded_bytes().iter().map(|byte| format!("%{byte:02x}")).collect();
    let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_URI;
    Ok(Connection::open_with_flags(format!("file:{escaped}?{options}"), flags)?)
}

/// Opens the file and calls `read`. An immutable file is read without locks, so this refuses one that is half written
/// or that changes meanwhile.
pub(super) fn read_unchanged<T>(path: &Path, read: impl FnOnce(&Connection) -> Result<T, Cause>) -> Result<T, Cause> {
    let path = fs::canonicalize(path)?;
    let modified = path.metadata()?.modified()?;
    if has_companion(&path, "-journal") {
        return Err("a write is under way or was cut off; stop AX, and if the -journal file beside it stays, \
                    query the log once with sqlite3 to roll that write back"
            .into());
    }
    let result = read(&open(&path)?);
    if path.metadata()?.modified()? != modified {
        return Err("it changed while it was read; stop AX and try again".into());
    }
    result
}

fn has_companion(path: &Path, suffix: &str) -> bool {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    PathBuf::from(name).metadata().is_ok_and(|metadata| metadata.len() > 0)
}
