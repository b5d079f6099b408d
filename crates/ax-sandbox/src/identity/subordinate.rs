//! The ids that `/etc/subuid` and `/etc/subgid` grant to a server that is not root.

use std::ffi::CStr;
use std::os::fd::BorrowedFd;
use std::process::{Command, Stdio};
use std::{fs, io};

use ax_core::owner::{ID_COUNT, IdMap};
use rustix::process::Pid;

use super::own_ids;
use crate::error::Error;
use crate::namespace;

/// Enters a user namespace that maps our own ids and the granted ones to themselves. The error says how to get some.
///
/// # Safety
///
/// The process must have one thread.
pub(super) unsafe fn enter() -> Result<IdMap, Error> {
    let own = own_ids();
    // SAFETY: with one thread, nothing else uses the entry that this returns, whose name is a C string.
    let name = unsafe { libc::getpwuid(own.0).as_ref().map(|entry| CStr::from_ptr(entry.pw_name).to_string_lossy()) };
    let names = [name.map_or_else(|| own.0.to_string(), Into::into), own.0.to_string()];
    let first = |path: &str| {
        first_granted(&fs::read_to_string(path).unwrap_or_default(), &names).ok_or_else(|| {
            Error::unavailable(
                format_args!("{path} grants {} no range of {ID_COUNT} ids", names[0]),
                format_args!(
                    "run `sudo usermod --add-subuids 100000-165535 --add-subgids 100000-165535 {}` with a range that \
                     nobody else has there, and then `ax daemon stop`",
                    names[0]
                ),
            )
        })
    };
    let map = IdMap::range(own, (first("/etc/subuid")?, first("/etc/subgid")?));
    let write = |child: Pid, _: BorrowedFd<'_>| {
        let mut tools = ["newuidmap", "newgidmap"].into_iter().zip(namespace::map_texts(map, map));
        tools.try_for_each(|(tool, text)| run(tool, child, &text))
    };
    // SAFETY: the caller has one thread.
    let entered = unsafe { namespace::create(|| Ok(()), write) }.and_then(|made| namespace::enter(&made));
    entered.map(|()| map).map_err(|cause| {
        Error::unavailable(
            format_args!("cannot use the ids in /etc/subuid: {cause}"),
            "install newuidmap, which is in the package uidmap or shadow-utils and does not work under \
             NoNewPrivileges, and then run `ax daemon stop`",
        )
    })
}

fn run(tool: &str, child: Pid, text: &str) -> io::Result<()> {
    let mut command = Command::new(tool);
    command.arg(child.as_raw_pid().to_string()).args(text.split_whitespace()).stdin(Stdio::null());
    let output = command.output().map_err(|cause| io::Error::other(format!("cannot run {tool}: {cause}")))?;
    if output.status.success() {
        return Ok(());
    }
    Err(io::Error::other(String::from_utf8_lossy(&output.stderr).trim()))
}

/// Each line is `OWNER:FIRST:COUNT`.
pub(super) fn ranges(text: &str) -> impl Iterator<Item = (&str, u32, u32)> {
    text.lines().filter_map(|line| {
        let mut fields = line.trim().split(':');
        Some((fields.next()?, fields.next()?.parse().ok()?, fields.next()?.parse().ok()?))
    })
}

fn first_granted(text: &str, names: &[String]) -> Option<u32> {
    let is_ours = |owner: &str| names.iter().any(|name| name == owner);
    ranges(text).find(|(owner, _, count)| is_ours(owner) && *count >= ID_COUNT - 1).map(|(_, first, _)| first)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_range_that_is_ours_and_large_enough_is_taken() {
        let text = "# ours\nother:100000:65536\nme:200000:10\n\n7:300000:65536\r\nme:400000:65536";
        assert_eq!(first_granted(text, &["me".into(), "7".into()]), Some(300_000));
        assert_eq!(first_granted(text, &["you".into()]), None);
    }
}
