//! Lets programs rename a folder that comes from an overlay's lower layer, which the kernel refuses with EXDEV in a
//! user namespace. Each rename waits while PID 1 looks at it. For a folder on an overlay, a child of PID 1 first
//! rebuilds it in the upper layer.
//!
//! The kernel then runs the original call. Nothing is allowed or denied here and the child has no more rights than
//! the sandbox's root, and changes nothing that a program can see. So one that changes the path meanwhile gains nothing.
//!
//! Calls for hard links wait here too, only to be counted. A snapshot has to know of them, and no notification tells.

use std::collections::VecDeque;
use std::ffi::{CStr, OsStr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{io, mem};

use libc::{c_long, seccomp_notif, seccomp_notif_resp};
use rustix::fs::{AtFlags, FileType, Mode, OFlags, ResolveFlags, StatxFlags, fstatfs, openat, openat2, statat, statx};
use rustix::io::{Errno, pread};
use rustix::process::{Pid, Signal, kill_process};

use super::command::CommandLimits;
use super::{block_only, copy_up};
use crate::sys::{exit, fork};
use crate::wire;

pub(super) const CALLS: &[c_long] = &[
    #[cfg(target_arch = "x86_64")]
    libc::SYS_rename,
    RENAMEAT,
    libc::SYS_renameat2,
];
pub(super) const LINK_CALLS: &[c_long] = &[
    #[cfg(target_arch = "x86_64")]
    libc::SYS_link,
    libc::SYS_linkat,
];
#[cfg(target_arch = "x86_64")]
const RENAMEAT: c_long = libc::SYS_renameat;
#[cfg(target_arch = "aarch64")]
const RENAMEAT: c_long = 38;
const PATH_MAX: usize = 4096;
const LOOKUPS: usize = 64;
/// Each waiting rename holds a descriptor of PID 1's. Renames beyond these go straight to the kernel.
const MAX_WAITING: usize = 128;

pub(super) struct Renames {
    listeners: Vec<OwnedFd>,
    /// The `/proc` of PID 1's own namespace.
    proc: OwnedFd,
    /// Folders may overlap, so only the first is worked on.
    waiting: VecDeque<(Call, Vec<Folder>)>,
    worker: Option<Pid>,
    /// The requests that wait for the worker to end. This is `Some` once the sandbox is about to be killed.
    ending: Option<Vec<OwnedFd>>,
    link_calls: u64,
}

#[derive(Clone, Copy)]
struct Call {
    listener: usize,
    id: u64,
}

struct Folder {
    parent: OwnedFd,
    name: PathBuf,
}

impl Renames {
    pub(super) fn new(listeners: Vec<OwnedFd>, proc: OwnedFd) -> Self {
        const SYNC_WAKE_UP: u64 = 1;
        for listener in &listeners {
            // This hands the CPU straight to the other side. Linux 6.6 added this; before, renames only wait longer.
            // SAFETY: this request takes its argument by value.
            unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS, SYNC_WAKE_UP) };
        }
        Self { listeners, proc, waiting: VecDeque::new(), worker: None, ending: None, link_calls: 0 }
    }

    pub(super) fn listeners(&self) -> &[OwnedFd] {
        &self.listeners
    }

    pub(super) fn worker(&self) -> Option<Pid> {
        self.worker
    }

    /// Returns None if no call is held here.
    pub(super) fn link_calls(&self) -> Option<u64> {
        (!self.listeners.is_empty()).then_some(self.link_calls)
    }

    /// Takes one call from a listener that is readable.
    pub(super) fn receive(&mut self, listener: usize, limits: &CommandLimits) {
        // SAFETY: all zeros is a valid notification, and the kernel asks for that.
        let mut notification: seccomp_notif = unsafe { mem::zeroed() };
        let fd = self.listeners[listener].as_raw_fd();
        // SAFETY: this request writes one notification.
        if unsafe { libc::ioctl(fd, libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut notification) } != 0 {
            return;
        }
        let call = Call { listener, id: notification.id };
        if LINK_CALLS.contains(&notification.data.nr.into()) {
            self.link_calls += 1;
            return self.resume(call);
        }
        let from_worker = self.worker.is_some_and(|pid| pid.as_raw_pid().cast_unsigned() == notification.pid);
        if !from_worker
            && self.waiting.len() < MAX_WAITING
            && let Ok(folders) = self.folders_to_copy(&notification)
            && !folders.is_empty()
        {
            self.waiting.push_back((call, folders));
            self.start_worker(limits);
        } else {
            self.resume(call);
        }
    }

    /// Handles the exit of any process. If it is the worker, the kernel now runs the call, whether the copy worked or not.
    pub(super) fn reaped(&mut self, pid: Pid, limits: &CommandLimits) {
        if self.worker.take_if(|worker| *worker == pid).is_some() {
            // A program that got EXDEV now would begin to copy the folder itself.
            if self.ending.is_none() {
                self.resume_first();
            }
            self.start_worker(limits);
        }
    }

    /// Has the worker stop as soon as every entry is in its place, and then answers `requester`.
    pub(super) fn end(&mut self, requester: OwnedFd, limits: &CommandLimits) {
        self.ending.get_or_insert_default().push(requester);
        for signal in [Signal::TERM, Signal::CONT] {
            // The worker may have ended.
            let _ = self.worker.map(|worker| kill_process(worker, signal));
        }
        self.start_worker(limits);
    }

    fn start_worker(&mut self, limits: &CommandLimits) {
        if let Some(requesters) = &mut self.ending {
            if self.worker.is_none() {
                requesters.drain(..).for_each(|requester| wire::answer_value(requester, Ok(())));
            }
            return;
        }
        while let (None, Some((_, folders))) = (self.worker, self.waiting.front()) {
            // SAFETY: PID 1 has one thread.
            match unsafe { fork() } {
                Ok(None) => {
                    let copy = |folder: &Folder| Ok(copy_up::folder(&folder.parent, &folder.name)?);
                    let ready =
                        block_only(&[]).and_then(|_| limits.enter()).and_then(|()| limits.identities.become_helper());
                    let copied = ready.and_then(|()| folders.iter().try_for_each(copy));
                    exit(copied.is_err().into())
                }
                Ok(worker) => self.worker = worker,
                Err(_) => self.resume_first(),
            }
        }
    }

    fn resume_first(&mut self) {
        if let Some((call, _)) = self.waiting.pop_front() {
            self.resume(call);
        }
    }

    fn resume(&self, call: Call) {
        const CONTINUE: u32 = 1;
        let response = seccomp_notif_resp { id: call.id, val: 0, error: 0, flags: CONTINUE };
        let fd = self.listeners[call.listener].as_raw_fd();
        // SAFETY: this request reads one response. It fails only if the caller no longer waits.
        unsafe { libc::ioctl(fd, libc::SECCOMP_IOCTL_NOTIF_SEND, &raw const response) };
    }

    /// Returns the folders that the call is to move within an overlay: its source, and in an exchange its target.
    fn folders_to_copy(&self, notification: &seccomp_notif) -> io::Result<Vec<Folder>> {
        let ([a, b, c, d, flags, _], call) = (notification.data.args, c_long::from(notification.data.nr));
        let cwd = i64::from(libc::AT_FDCWD).cast_unsigned();
        let relative = [RENAMEAT, libc::SYS_renameat2].contains(&call);
        let exchanges = call == libc::SYS_renameat2 && flags & u64::from(libc::RENAME_EXCHANGE) != 0;
        let (source, target) = if relative { ((a, b), (c, d)) } else { ((cwd, a), (cwd, b)) };
        let is_folder = |entry: &Folder| {
            let found = statat(&entry.parent, &entry.name, AtFlags::SYMLINK_NOFOLLOW);
            found.is_ok_and(|found| FileType::from_raw_mode(found.st_mode) == FileType::Directory)
        };
        let source = self.locate(notification.pid, source)?;
        if !(exchanges || is_folder(&source)) || fstatfs(&source.parent)?.f_type != libc::OVERLAYFS_SUPER_MAGIC {
            return Ok(Vec::new());
        }
        let target = self.locate(notification.pid, target)?;
        let mount = |dir, name: &Path| statx(dir, name, AtFlags::EMPTY_PATH, StatxFlags::MNT_ID).map(|s| s.stx_mnt_id);
        let volume = mount(&target.parent, Path::new(""))?;
        if mount(&source.parent, Path::new(""))? != volume {
            return Ok(Vec::new());
        }
        let moved = [source].into_iter().chain(exchanges.then_some(target)).filter(is_folder);
        Ok(moved
            .filter(|it| {
                statx(&it.parent, &it.name, AtFlags::empty(), StatxFlags::MNT_ID).is_ok_and(|s| s.stx_mnt_id == volume)
            })
            .collect())
    }

    /// Resolves a system call's pair of descriptor and path as process `pid` would.
    fn locate(&self, pid: u32, (dir, address): (u64, u64)) -> io::Result<Folder> {
        let open = |name: String, flags| openat(&self.proc, name, flags | OFlags::CLOEXEC, Mode::empty());
        let mut buffer = [0; PATH_MAX];
        let length = pread(open(format!("{pid}/mem"), OFlags::RDONLY)?, &mut buffer, address)?;
        let path = CStr::from_bytes_until_nul(&buffer[..length]).map_err(io::Error::other)?;
        let path = Path::new(OsStr::from_bytes(path.to_bytes()));
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
        #[expect(clippy::cast_possible_truncation, reason = "the kernel reads this argument as an int")]
        let dir = dir as i32;
        // The process may be in a `chroot`.
        let (start, scope) = match dir {
            _ if path.is_absolute() => ("root".into(), ResolveFlags::IN_ROOT),
            libc::AT_FDCWD => ("cwd".into(), ResolveFlags::empty()),
            _ => (format!("fd/{dir}"), ResolveFlags::empty()),
        };
        let start = open(format!("{pid}/{start}"), OFlags::PATH)?;
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let resolve =
            || openat2(&start, Path::new(".").join(parent), flags, Mode::empty(), scope | ResolveFlags::NO_MAGICLINKS);
        // The kernel gives up on ".." if anything on the machine is renamed meanwhile.
        let parent = std::iter::repeat_with(resolve).take(LOOKUPS).find(|found| !matches!(found, Err(Errno::AGAIN)));
        Ok(Folder { parent: parent.ok_or(Errno::AGAIN)??, name: name.into() })
    }
}
