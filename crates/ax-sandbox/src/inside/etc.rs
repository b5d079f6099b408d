//! Writes ax's own files into the sandbox's `/etc`.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use ax_core::owner::{Account, Accounts, ROOT_IDS};
use rustix::fs::{AtFlags, Gid, Mode, OFlags, ResolveFlags, Uid, fchmod, fchown, openat, openat2, symlinkat, unlinkat};
use rustix::io::Errno;

use super::mount::{FILE_MODE, FOLDER_MODE, make_path};
use crate::identity::init_ids;
use crate::spec::{AGENT_ID, HOME, USER, Users};

const BASE_PASSWD: &str = "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/nonexistent:/bin/false\n";
const BASE_GROUP: &str = "root:x:0:\nnogroup:x:65534:\n";
const APT: &str = "/etc/apt/apt.conf.d";
pub(super) const MAX_FILE: u64 = 4 << 20;

/// Writes our files. In an image, its accounts and its name service settings stay.
pub(super) fn write(root: &OwnedFd, users: Option<&Users>) -> io::Result<()> {
    let etc = make_path(root.as_fd(), Path::new("etc"), true)?;
    let passwd = || read(root, "etc/passwd").unwrap_or_else(|| BASE_PASSWD.into());
    let group = || read(root, "etc/group").unwrap_or_else(|| BASE_GROUP.into());
    match users {
        None => {
            replace(&etc, "passwd", &with_agent(&passwd(), &format!("{AGENT_ID}:{AGENT_ID}:{USER}:{HOME}:/bin/sh")))?;
            replace(&etc, "group", &with_agent(&group(), &format!("{AGENT_ID}:")))?;
        }
        Some(users) if users.on_host_system => {
            let [passwd, group] = [passwd(), group()].map(|text| String::from_utf8_lossy(&text).into());
            add_account(root, &etc, Accounts { passwd, group }, users)?;
        }
        Some(users)
            if users.has_single_id && open(root, Path::new(APT), OFlags::DIRECTORY, ResolveFlags::empty()).is_ok() =>
        {
            // apt checks that it has really become its unprivileged user.
            put(root, &Path::new(APT).join("00ax-single-id"), "APT::Sandbox::User \"root\";\n")?;
        }
        Some(_) => {}
    }
    replace(&etc, "resolv.conf", b"nameserver 127.0.0.1\n")?;
    if read(root, "etc/nsswitch.conf").is_none() {
        replace(&etc, "nsswitch.conf", b"passwd: files\ngroup: files\nhosts: files dns\n")?;
    }
    match symlinkat("/proc/self/mounts", etc, "mtab") {
        Err(Errno::EXIST) => Ok(()),
        other => Ok(other?),
    }
}

/// Gives a root that has no image's accounts those of root and of its own user, and their homes.
fn add_account(root: &OwnedFd, etc: &OwnedFd, mut accounts: Accounts, users: &Users) -> io::Result<()> {
    let Account { name, uid, gid, home } = &users.account;
    if accounts.user_name(*uid).is_none() {
        let shell = if Path::new("/bin/bash").exists() { "/bin/bash" } else { "/bin/sh" };
        accounts.passwd = format!("{}\n{name}:x:{uid}:{gid}::{home}:{shell}\n", accounts.passwd.trim_end());
    }
    if accounts.group_name(*gid).is_none() {
        accounts.group = format!("{}\n{name}:x:{gid}:\n", accounts.group.trim_end());
    }
    for (file, text) in [("passwd", &accounts.passwd), ("group", &accounts.group)] {
        if read(root, &format!("etc/{file}")).is_none_or(|old| old != text.as_bytes()) {
            replace(etc, file, text.as_bytes())?;
        }
    }
    for (account, mode) in [(&Account::root(), Mode::RWXU), (&users.account, FOLDER_MODE)] {
        let home = Path::new(&account.home);
        if open(root, home, OFlags::DIRECTORY, ResolveFlags::empty()).is_err_and(|error| error == Errno::NOENT) {
            let made = make_path(root.as_fd(), home, true)?;
            let folder = openat(made, ".", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
            let (uid, gid) = init_ids().to_host(if users.has_single_id { ROOT_IDS } else { account.ids() });
            fchmod(&folder, mode).and_then(|()| fchown(&folder, Some(Uid::from_raw(uid)), Some(Gid::from_raw(gid))))?;
        }
    }
    Ok(())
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
