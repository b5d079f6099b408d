//! `.gitignore`, `.axignore` and `.dockerignore`. The first line is a path to match.
#![no_main]

#[path = "../../crates/ax-snapshot/src/glob.rs"]
mod glob;
#[path = "../../crates/ax-snapshot/src/patterns.rs"]
mod patterns;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// Stands for ax-snapshot's, which would bring SQLite with it.
mod error {
    #[derive(Debug, thiserror::Error)]
    pub enum Error {
        #[error("{0}")]
        Invalid(String),
    }

    pub type Result<T> = std::result::Result<T, Error>;
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let name = patterns::lines(bytes).next().unwrap_or_default();
    let (top, relative) = (Path::new("/top"), Path::new(OsStr::from_bytes(name)));
    for file in patterns::FILES {
        let mut all = patterns::Patterns::default();
        all.add(top, file, bytes);
        all.keeps(&top.join(relative), bytes.len() % 2 == 0);
    }
    if let Ok(exclusions) = glob::Exclusions::parse(bytes) {
        exclusions.excludes(relative);
        exclusions.may_bring_back_below(relative);
    }
});
