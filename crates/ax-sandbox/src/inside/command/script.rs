//! Hands a shell a script that Linux would refuse as an argument.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::IntoRawFd;
use std::path::Path;

use rustix::fs::{MemfdFlags, memfd_create};

/// Linux takes 128 KiB in one argument, and under a small stack no more in all arguments and variables together.
const LONGEST_ARGUMENT: usize = 64 << 10;
const SHELLS: [&str; 6] = ["sh", "bash", "dash", "ash", "ksh", "zsh"];

/// Returns the arguments for `program`. For `SHELL -c SCRIPT` they have the shell read a long script from a descriptor
/// that stays open across `exec`.
///
/// NUL characters are left out, as a terminal leaves them out. Other arguments stay as they are.
pub(super) fn arguments_for(program: &str, arguments: &[String]) -> io::Result<Vec<String>> {
    let is_shell = Path::new(program).file_name().is_some_and(|name| SHELLS.iter().any(|shell| name == *shell));
    let [flags, script, rest @ ..] = arguments else { return Ok(arguments.into()) };
    if !(is_shell && flags.starts_with('-') && !flags.starts_with("--") && flags.contains('c')) {
        return Ok(arguments.into());
    }
    let mut script = script.replace('\0', "");
    if script.len() > LONGEST_ARGUMENT {
        let mut file = File::from(memfd_create("script", MemfdFlags::empty())?);
        file.write_all(script.as_bytes())?;
        script = format!(". /proc/self/fd/{}", file.into_raw_fd());
    }
    Ok([&[flags.clone(), script], rest].concat())
}
