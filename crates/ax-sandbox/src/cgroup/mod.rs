//! The cgroups that hold one sandbox's commands to its limits. PID 1 stays outside, so no limit can end it.
//!
//! Every function here blocks. Only dropping [`Cgroups`] does not.

mod hierarchy;

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, SystemTime};
use std::{io, thread};

use self::hierarchy::{Hierarchy, Version, refused};
use crate::error::{Context, Error};
use crate::spec::Limits;
use crate::wire::Shown;

/// How long a sweep waits for the processes of a killed server's sandboxes to end.
const SWEEP_ATTEMPTS: u32 = 200;
const SWEEP_PAUSE: Duration = Duration::from_millis(10);

/// Names cgroups `ax-SERVER-INSTANCE-NUMBER`, so that a server knows those of its earlier instances.
#[derive(Debug)]
pub(crate) struct Names {
    server: String,
    instance: String,
    next: AtomicU64,
}

impl Names {
    pub(crate) fn new(server: &str) -> Self {
        let server = format!("ax-{:.16}-", blake3::hash(server.as_bytes()).to_hex());
        let started = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        Self { instance: format!("{server}{started:x}-"), server, next: AtomicU64::new(0) }
    }

    fn next(&self) -> String {
        format!("{}{}", self.instance, self.next.fetch_add(1, Ordering::Relaxed))
    }

    /// Removes the cgroups of earlier instances. It searches whole hierarchies, because one may have been started from another cgroup.
    pub(crate) fn sweep(&self) -> Result<(), Error> {
        let mut folders = hierarchy::mount_points()?;
        let mut result = Ok(());
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
                let name = entry.file_name().to_string_lossy().into_owned();
                if !entry.file_type().is_ok_and(|kind| kind.is_dir()) || name.starts_with(&self.instance) {
                    continue;
                }
                if name.starts_with(&self.server) {
                    result = result.and(remove_when_empty(&entry.path()));
                } else {
                    folders.push(entry.path());
                }
            }
        }
        result
    }
}

fn remove_when_empty(folder: &Path) -> Result<(), Error> {
    let mut attempts = 1..SWEEP_ATTEMPTS;
    loop {
        match fs::remove_dir(folder) {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy && attempts.next().is_some() => {
                thread::sleep(SWEEP_PAUSE);
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            other => return other.context(format_args!("remove the cgroup {folder:?}")),
        }
    }
}

/// What PID 1 needs to know of a sandbox's cgroups.
#[derive(Debug)]
pub(crate) struct Membership {
    /// A process with one thread joins the cgroups by writing `0` to the first half of these files, and returns to the
    /// server's through the second half.
    pub(crate) files: Vec<OwnedFd>,
    pub(crate) shown: Vec<Shown>,
}

/// One cgroup on v2, up to three on v1, and none without limits. Dropping this removes them in the background.
#[derive(Debug)]
pub(crate) struct Cgroups {
    groups: Vec<Hierarchy>,
    memory: Option<Hierarchy>,
    /// Keeps the answer of [`oom_killed`](Self::oom_killed) after the removal.
    oom_killed: AtomicBool,
    removal: Once,
}

impl Cgroups {
    pub(crate) fn create(names: &Names, limits: Limits) -> Result<(Self, Membership), Error> {
        limits.check()?;
        let name = names.next();
        let (groups, memory, oom_killed) = Default::default();
        let mut cgroups = Self { groups, memory, oom_killed, removal: Once::new() };
        if let Some(millis) = limits.cpu_millis {
            limit_cpu(&cgroups.add_group("cpu", &name)?, millis).map_err(|cause| refused("cpu", cause))?;
        }
        if let Some(bytes) = limits.memory_bytes {
            let group = cgroups.add_group("memory", &name)?;
            limit_memory(cgroups.memory.insert(group), bytes)?;
        }
        // RLIMIT_NPROC enforces this limit too, so a host without the controller is not refused.
        if let Some(pids) = limits.pids
            && let Ok(group) = cgroups.add_group("pids", &name)
        {
            set(&group, "pids.max", pids.min(MAX_PIDS)).map_err(|cause| refused("pids", cause))?;
        }
        let servers: Vec<_> = cgroups.groups.iter().map(Hierarchy::of_server).collect();
        let files = cgroups.groups.iter().chain(&servers).map(open_join_file).collect::<Result<_, _>>()?;
        let shown = cgroups.shown(&name);
        Ok((cgroups, Membership { files, shown }))
    }

    fn shown(&self, name: &str) -> Vec<Shown> {
        let top = Path::new("/sys/fs/cgroup");
        let Some(first) = self.groups.first() else { return Vec::new() };
        if self.groups.iter().all(|group| group.version == Version::Two) {
            return vec![Shown { path: top.into(), folder: first.folder.clone(), is_own: true }];
        }
        let show = |(controller, server): &(&str, Hierarchy)| {
            let own = self.groups.iter().find(|group| group.folder == server.folder.join(name));
            Shown { path: top.join(controller), folder: own.unwrap_or(server).folder.clone(), is_own: own.is_some() }
        };
        // The JVM ignores every limit of v1 unless the controllers that have none are mounted too.
        hierarchy::on_version_one()
            .iter()
            .map(show)
            .filter(|shown| shown.is_own || !shown.path.ends_with("pids"))
            .collect()
    }

    fn add_group(&mut self, controller: &str, name: &str) -> Result<Hierarchy, Error> {
        let parent = hierarchy::parent_for(controller)?;
        let group = Hierarchy { folder: parent.folder.join(name), ..parent };
        // Controllers may share a hierarchy.
        if !self.groups.contains(&group) {
            fs::create_dir(&group.folder).map_err(|cause| {
                refused(controller, format!("cannot make a cgroup in {:?}: {cause}", parent.folder))
            })?;
            self.groups.push(group.clone());
        }
        Ok(group)
    }

    pub(crate) fn folders(&self) -> Vec<PathBuf> {
        self.groups.iter().map(|group| group.folder.clone()).collect()
    }

    /// Has the kernel page out all that it can.
    pub(crate) fn reclaim_memory(&self) {
        // The write fails if less than all memory could be reclaimed.
        let _ = self.memory.as_ref().map(|group| match group.version {
            Version::One => set(group, "memory.force_empty", 0),
            Version::Two => set(group, "memory.reclaim", "1T"),
        });
    }

    pub(crate) fn oom_killed(&self) -> bool {
        let Some(group) = &self.memory else { return false };
        let file = if group.version == Version::One { "memory.oom_control" } else { "memory.events" };
        let counters = fs::read_to_string(group.folder.join(file)).unwrap_or_default();
        let killed = counters.lines().filter_map(|line| line.strip_prefix("oom_kill ")).any(|count| count != "0");
        self.oom_killed.fetch_or(killed, Ordering::SeqCst) || killed
    }

    /// Removes the cgroups, which must be empty.
    pub(crate) fn remove(&self) {
        self.removal.call_once(|| {
            self.oom_killed();
            remove_all(&self.folders());
        });
    }

    pub(crate) fn are_removed(&self) -> bool {
        self.groups.is_empty() || self.removal.is_completed()
    }
}

impl Drop for Cgroups {
    fn drop(&mut self) {
        if !self.are_removed() {
            let folders = self.folders();
            let _ = thread::Builder::new().name("cgroup-cleanup".into()).spawn(move || remove_all(&folders));
        }
    }
}

/// Removes empty cgroups. The next sweep takes any that cannot be removed now.
pub(crate) fn remove_all(folders: &[PathBuf]) {
    folders.iter().for_each(|folder| drop(fs::remove_dir(folder)));
}

fn open_join_file(group: &Hierarchy) -> Result<OwnedFd, Error> {
    // Moving one thread avoids v1's lock on all processes, which takes milliseconds.
    let path = group.folder.join(if group.version == Version::One { "tasks" } else { "cgroup.procs" });
    File::options().write(true).open(&path).map(OwnedFd::from).context(format_args!("open {path:?}"))
}

/// The kernel's ceiling on process ids.
const MAX_PIDS: u64 = 1 << 22;

fn set(group: &Hierarchy, file: &str, value: impl ToString) -> io::Result<()> {
    hierarchy::write(&group.folder.join(file), &value.to_string())
}

fn limit_cpu(group: &Hierarchy, millis: u64) -> io::Result<()> {
    // Both values are in microseconds. The kernel takes no quota below a millisecond, so a tiny share needs a long period.
    let period: u64 = if millis < 10 { 1_000_000 } else { 100_000 };
    let quota = millis.saturating_mul(period / 1000);
    if group.version == Version::Two {
        return set(group, "cpu.max", format!("{quota} {period}"));
    }
    set(group, "cpu.cfs_period_us", period)?;
    match set(group, "cpu.cfs_quota_us", quota) {
        // A parent cgroup allows less than this, and its tighter limit holds.
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(()),
        other => other,
    }
}

fn limit_memory(group: &Hierarchy, bytes: u64) -> Result<(), Error> {
    let (memory, swap, swap_value) = match group.version {
        // The second limit is on memory and swap together.
        Version::One => ("memory.limit_in_bytes", "memory.memsw.limit_in_bytes", bytes),
        Version::Two => ("memory.max", "memory.swap.max", 0),
    };
    set(group, memory, bytes).map_err(|cause| refused("memory", cause))?;
    if group.version == Version::One {
        // A new cgroup inherits its parent's choice to freeze a process instead of killing it.
        set(group, "memory.oom_control", 0).map_err(|cause| refused("memory", cause))?;
    }
    match set(group, swap, swap_value) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            if fs::read_to_string("/proc/swaps").is_ok_and(|swaps| swaps.lines().count() > 1) {
                return Err(Error::unavailable(
                    "cannot enforce a memory limit: the host has swap, which its kernel does not count",
                    "boot with `swapaccount=1`, or turn swap off",
                ));
            }
        }
        other => other.map_err(|cause| refused("memory", cause))?,
    }
    Ok(())
}
