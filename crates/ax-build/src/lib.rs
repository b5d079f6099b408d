//! Reads Dockerfiles, and does what their instructions do to an image's settings and files. It starts no sandbox and
//! uses no network: `ax-engine` runs the steps that need those.
#![cfg(target_os = "linux")]
#![forbid(unsafe_code)]

mod dockerfile;
mod error;
mod files;
mod stage;
#[cfg(test)]
mod tests;
mod words;

pub use dockerfile::{Command, Dockerfile, Flags, Instruction, Line, Source, Transfer};
pub use error::{Error, Mistake};
pub use files::{Editor, Input, Mounted, unpack};
pub use stage::{Action, Arguments, Copy, MountKind, Origin, Repository, Run, Settings};
pub use words::literal;
