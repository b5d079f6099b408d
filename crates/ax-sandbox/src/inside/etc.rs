//! Writes ax's own files into the sandbox's `/etc`.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::fs::{AtFlags, Mode, OFlags, ResolveFlags, openat, openat2, symlinkat, unlinkat};
use rustix::io::Errno;

use super::mount::{FILE_MODE, make_path};
use crate::spec::{AGENT_ID, HOME, USER};

const BASE_PASSWD: &str = "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/nonexistent:/bin/false\n";
const BASE_GROUP: &str = "root:x:0:\nnogroup:x:65534:\n";
pub(super) const MAX_FILE: u64 = 4 << 20;

/// Writes our files. In an image, its accounts and its name service settings stay.
pub(super) fn write(root: &OwnedFd) -> io::Result<()> {
    let etc = make_path(root.as_fd(), Path::new("etc"), true)?;
    let passwd = read(root, "etc/passwd").unwrap_or_else(|| BASE_PASSWD.into());
    let group = read(root, "etc/group").unwrap_or_else(|| BASE_GROUP.into());
    replace(&etc, "passwd", &with_agent(&passwd, &format!("{AGENT_ID}:{AGENT_ID}:{USER}:{HOME}:/bin/sh")))?;
    replace(&etc, "group", &with_agent(&group, &format!("{AGENT_ID}:")))?;
    replace(&etc, "resolv.conf", b"nameserver 127.0.0.1\n")?;
    if read(root, "etc/nsswitch.conf").is_none() {
        replace(&etc, "nsswitch.conf", b"passwd: files\ngroup: files\nhosts: files dns\n")?;
    }
    match symlinkat("/proc/self/mounts", etc, "mtab") {
        Err(Errno::EXIST) => Ok(()),
        other => Ok(other?),
    }
}

pub(super) fn write_hostname(root: &OwnedFd, hostname: &str) -> io::Result<()> {
    let etc = make_path(root.as_fd(), Path::new("etc"), true)?;
    let hosts = format!("127.0.0.1 localhost\n::1 localhost ip6-localhost\n127.0.1.1 {hostname}\n");
    replace(&etc, "hostname", format!("{hostname}\n").as_bytes())?;
    replace(&etc, "hosts", hosts.as_bytes())
}

/// Puts our account first, so that it is the one found for an id which the image also uses.
fn with_agent(accounts: &[u8], fields: &str) -> Vec<u8> {
    let own = format!("{USER}:");
    let others = accounts.split_inclusive(|byte| *byte == b'\n').filter(|line| !line.starts_with(own.as_bytes()));
    format!("{own}x:{fields}\n").bytes().chain(others.flatten().copied()).collect()
}

/// Opens `path` inside `root`. An image may have anything there: a link to a host's file, a FIFO, a huge file.
pub(super) fn open(root: &OwnedFd, path: &Path, flags: OFlags, resolve: ResolveFlags) -> Result<OwnedFd, Errno> {
    let flags = flags | OFlags::NONBLOCK | OFlags::CLOEXEC;
    loop {
        match openat2(root, path, flags, Mode::empty(), resolve | ResolveFlags::IN_ROOT) {
            // A mount or a rename anywhere on the host disturbed the lookup of "..".
            Err(Errno::AGAIN) => {}
            other => return other,
        }
    }
}

fn read(root: &OwnedFd, path: &str) -> Option<Vec<u8>> {
    let file = open(root, Path::new(path), OFlags::RDONLY, ResolveFlags::empty()).ok()?;
    let mut content = Vec::new();
    File::from(file).take(MAX_FILE).read_to_end(&mut content).ok()?;
    Some(content)
}

pub(super) fn replace(etc: &OwnedFd, name: &str, content: &[u8]) -> io::Result<()> {
    match unlinkat(etc, name, AtFlags::empty()) {
        Err(Errno::NOENT) => {}
        other => other?,
    }
    let file = openat(etc, name, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC, FILE_MODE)?;
    File::from(file).write_all(content)
}

/// Writes one of [`Spec::files`](crate::Spec::files).
pub(super) fn put(root: &OwnedFd, path: &Path, text: &str) -> io::Result<()> {
    let name = path.file_name().and_then(|name| name.to_str());
    let (folder, name) = path.parent().zip(name).ok_or(io::ErrorKind::InvalidFilename)?;
    replace(&make_path(root.as_fd(), folder, true)?, name, text.as_bytes())
}
