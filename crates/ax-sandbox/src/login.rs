//! Finds out who a command or a file operation acts as, and takes on those ids.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::BorrowedFd;

use ax_core::owner::{Account, Accounts, MAX_ACCOUNTS_BYTES};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat, openat2};
use rustix::io::Errno;
use rustix::process::{Gid, Uid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use crate::error::Error;
use crate::spec::Users;

pub(crate) struct Login {
    pub(crate) account: Account,
    groups: Vec<u32>,
}

impl Login {
    pub(crate) fn root() -> Self {
        Self { account: Account::root(), groups: Vec::new() }
    }

    pub(crate) fn agent(user: &str) -> Result<Self, Error> {
        if ["", "agent", "1000", "agent:agent", "1000:1000"].contains(&user) {
            return Ok(Self { account: Account::agent(), groups: Vec::new() });
        }
        let cause = "this run has only the user agent; start one with --user, or a new one with --image";
        Err(Error::BadUser { user: user.into(), cause: cause.into() })
    }

    /// Looks `user` up in the files below `root`. An empty one stands for the sandbox's own.
    pub(crate) fn find(users: &Users, user: &str, root: BorrowedFd<'_>) -> Result<Self, Error> {
        let refuse = |cause: String| Error::BadUser { user: user.into(), cause };
        let passwd = if user.is_empty() { String::new() } else { read(root, "etc/passwd") };
        let accounts = Accounts { passwd, group: read(root, "etc/group") };
        let account = if user.is_empty() { users.account.clone() } else { accounts.find(user).map_err(refuse)? };
        if users.has_single_id && ![0, users.account.uid].contains(&account.uid) {
            let cause =
                "this server has a single id, and so only root and the run's own user; `ax doctor` gives the fix";
            return Err(refuse(cause.into()));
        }
        Ok(Self { groups: accounts.groups_of(&account), account })
    }

    /// Changes the calling thread's ids. It loses its capabilities if it was root and no longer is.
    pub(crate) fn assume(&self) -> io::Result<()> {
        let (uid, gid) = (Uid::from_raw(self.account.uid), Gid::from_raw(self.account.gid));
        set_thread_groups(&Vec::from_iter(self.groups.iter().copied().map(Gid::from_raw)))?;
        set_thread_res_gid(gid, gid, gid)?;
        Ok(set_thread_res_uid(uid, uid, uid)?)
    }
}

/// Root may have put anything there, such as a pipe or a link to `/proc`. What is no regular file counts as empty.
fn read(root: BorrowedFd<'_>, path: &str) -> String {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let opened = loop {
        match openat2(root, path, flags, Mode::empty(), ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS) {
            // A rename anywhere on the host disturbed the lookup of "..".
            Err(Errno::AGAIN) => {}
            // gVisor lacks this call. There `root` is the caller's own.
            Err(Errno::NOSYS) => break openat(root, path, flags, Mode::empty()),
            other => break other,
        }
    };
    let mut text = Vec::new();
    if let Ok(file) = opened.map(File::from)
        && let Some(about) = file.metadata().ok().filter(std::fs::Metadata::is_file)
    {
        let _ = file.take(about.len().min(MAX_ACCOUNTS_BYTES as u64)).read_to_end(&mut text);
    }
    String::from_utf8_lossy(&text).into()
}
