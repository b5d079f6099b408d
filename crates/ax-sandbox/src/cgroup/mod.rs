//! The cgroups that hold one sandbox's commands to its limits. PID 1 stays outside, so no limit can end it.

mod hierarchy;

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};
use std::{io, thread};

use self::hierarchy::{Hierarchy, Version, refused};
use crate::error::{Context, Error};
use crate::spec::Limits;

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

    /// Looks through whole hierarchies, because an earlier instance may have been started from another cgroup.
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

/// One cgroup on v2, up to three on v1, none without limits. Dropping removes them, which needs them empty.
#[derive(Debug, Default)]
pub(crate) struct Cgroups {
    groups: Vec<Hierarchy>,
    /// The file that counts the kills for want of memory.
    oom_counter: Option<PathBuf>,
}

impl Cgroups {
    pub(crate) fn create(names: &Names, limits: &Limits) -> Result<Self, Error> {
        limits.check()?;
        let name = names.next();
        let mut cgroups = Self::default();
        if let Some(millis) = limits.cpu_millis {
            limit_cpu(&cgroups.group("cpu", &name)?, millis).map_err(|cause| refused("cpu", cause))?;
        }
        if let Some(bytes) = limits.memory_bytes {
            cgroups.oom_counter = Some(limit_memory(&cgroups.group("memory", &name)?, bytes)?);
        }
        // RLIMIT_NPROC enforces this limit too, so a host without the controller is not refused.
        if let Some(pids) = limits.pids
            && let Ok(group) = cgroups.group("pids", &name)
        {
            set(&group, "pids.max", pids.min(MAX_PIDS)).map_err(|cause| refused("pids", cause))?;
        }
        Ok(cgroups)
    }

    fn group(&mut self, controller: &str, name: &str) -> Result<Hierarchy, Error> {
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

    /// The files to which a process with one thread writes `0` to join.
    pub(crate) fn entrances(&self) -> Result<Vec<OwnedFd>, Error> {
        let open = |group: &Hierarchy| {
            // Moving one thread spares v1 a lock on all processes, which takes milliseconds.
            let path = group.folder.join(if group.version == Version::One { "tasks" } else { "cgroup.procs" });
            File::options().write(true).open(&path).map(OwnedFd::from).context(format_args!("open {path:?}"))
        };
        self.groups.iter().map(open).collect()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    /// The file to write, and what, for the kernel to page out all that it can.
    pub(crate) fn reclaim_request(&self) -> Option<(PathBuf, &'static str)> {
        let counter = self.oom_counter.as_ref()?;
        let is_two = counter.ends_with("memory.events");
        let (file, value) = if is_two { ("memory.reclaim", "1T") } else { ("memory.force_empty", "0") };
        Some((counter.with_file_name(file), value))
    }

    pub(crate) fn oom_killed(&self) -> bool {
        let counters = self.oom_counter.as_ref().and_then(|path| fs::read_to_string(path).ok()).unwrap_or_default();
        counters.lines().filter_map(|line| line.strip_prefix("oom_kill ")).any(|count| count != "0")
    }
}

impl Drop for Cgroups {
    fn drop(&mut self) {
        for group in &self.groups {
            // One that cannot be removed now falls to the next sweep.
            let _ = fs::remove_dir(&group.folder);
        }
    }
}

/// The kernel's ceiling on process ids.
const MAX_PIDS: u64 = 1 << 22;

fn set(group: &Hierarchy, file: &str, value: impl ToString) -> io::Result<()> {
    hierarchy::write(&group.folder.join(file), &value.to_string())
}

fn limit_cpu(group: &Hierarchy, millis: u64) -> io::Result<()> {
    // In microseconds. The kernel takes no quota below a millisecond, so a tiny share needs a long period.
    let period: u64 = if millis < 10 { 1_000_000 } else { 100_000 };
    let quota = millis.saturating_mul(period / 1000);
    if group.version == Version::Two {
        return set(group, "cpu.max", format!("{quota} {period}"));
    }
    set(group, "cpu.cfs_period_us", period)?;
    match set(group, "cpu.cfs_quota_us", quota) {
        // More than a cgroup above allows, whose tighter limit then holds.
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(()),
        other => other,
    }
}

/// Returns the file that counts kills.
fn limit_memory(group: &Hierarchy, bytes: u64) -> Result<PathBuf, Error> {
    let (memory, swap, swap_value, counter) = match group.version {
        // The second limit is on memory and swap together.
        Version::One => ("memory.limit_in_bytes", "memory.memsw.limit_in_bytes", bytes, "memory.oom_control"),
        Version::Two => ("memory.max", "memory.swap.max", 0, "memory.events"),
    };
    set(group, memory, bytes).map_err(|cause| refused("memory", cause))?;
    if group.version == Version::One {
        // A new cgroup inherits its parent's choice to freeze a process instead of killing it.
        set(group, counter, 0).map_err(|cause| refused("memory", cause))?;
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
    Ok(group.folder.join(counter))
}
