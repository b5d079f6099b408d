//! This program and its libraries, which a guest gets because an image may have another C library, or none.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::bundle::GUEST_PROGRAM;
use crate::error::{Context, Error};

const FOLDER: &str = "/.ax";

pub(super) struct Program {
    /// Paths on the host, each with its path in the guest.
    pub(super) files: Vec<(PathBuf, PathBuf)>,
    pub(super) argv: Vec<String>,
}

impl Program {
    pub(super) fn own() -> Result<Self, Error> {
        let path = std::env::current_exe().context("find ax's own program")?;
        if !path.exists() {
            return Err(Error::unavailable("ax's program was replaced while this server ran", "restart the server"));
        }
        let mut program = Self { files: vec![(path, GUEST_PROGRAM.into())], argv: Vec::new() };
        // SAFETY: `getauxval` has no preconditions.
        let loader = unsafe { libc::getauxval(libc::AT_BASE) };
        for (address, library) in libraries() {
            let inside = Path::new(FOLDER).join(library.file_name().unwrap_or_default());
            if address == loader {
                program.argv = vec![inside.display().to_string(), "--library-path".into(), FOLDER.into()];
            }
            program.files.push((library, inside));
        }
        program.argv.push(GUEST_PROGRAM.into());
        Ok(program)
    }
}

/// Returns this process's shared libraries, each with the address that it is loaded at.
fn libraries() -> Vec<(u64, PathBuf)> {
    unsafe extern "C" fn note(object: *mut libc::dl_phdr_info, _: usize, found: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid object with a name, and `found` is the vector below.
        let (address, name, found) = unsafe {
            ((*object).dlpi_addr, CStr::from_ptr((*object).dlpi_name), &mut *found.cast::<Vec<(u64, PathBuf)>>())
        };
        found.push((address, OsStr::from_bytes(name.to_bytes()).into()));
        0
    }
    let mut found: Vec<(u64, PathBuf)> = Vec::new();
    // SAFETY: the vector outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut found).cast()) };
    // The first object is the program itself, and the vDSO has no path.
    found.into_iter().skip(1).filter(|(_, path)| path.is_absolute()).collect()
}
