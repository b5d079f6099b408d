//! Limits on CPU, memory and processes.

use std::path::{Path, PathBuf};
use std::{fs, mem};

use ax_sandbox::{Error, Launcher, Limits, Sandbox, Spec};
use rustix::process::{Pid, Signal, kill_process};

use crate::fixture::{Host, command, finish, is_gvisor, python, sh, until};

tests![
    a_memory_hog_ends_alone,
    the_memory_of_a_paused_sandbox_is_reclaimed,
    a_cpu_limit_throttles,
    forks_stop_at_the_limit,
    a_sandbox_without_limits_has_no_cgroup_but_a_cap_on_processes,
    a_limit_of_zero_is_refused,
    cgroups_go_with_their_sandbox,
    a_spares_cgroup_is_used_only_for_the_same_limits,
    a_sweep_removes_only_its_own_servers_leftovers,
];

const MEMORY: Limits = Limits { cpu_millis: None, memory_bytes: Some(160 << 20), pids: None, file_bytes: None };

/// Root must be able to enforce limits. Another user may lack a cgroup, and must then be refused with the way out.
async fn limited(host: &Host, launcher: &Launcher, limits: Limits) -> Option<Sandbox> {
    let (checked, started) =
        (launcher.check_limits(limits).await, launcher.start(Spec { limits, ..host.spec() }).await);
    assert_eq!(checked.is_ok(), started.is_ok(), "{checked:?}, {started:?}");
    if let Err(error) = &started {
        assert!(!rustix::process::geteuid().is_root(), "{error}");
        assert!(matches!(error, Error::Unavailable { fix, .. } if fix.contains("--user --scope -p Delegate=yes")));
    }
    started.ok()
}

/// Returns the cgroups of each launcher's oldest sandbox. Younger ones may be a spare's.
fn cgroups(host: &Host) -> Vec<PathBuf> {
    let split = |folder: &Path| {
        let (launcher, number) = folder.file_name().unwrap().to_str().unwrap().rsplit_once('-').unwrap();
        (launcher.to_owned(), number.parse::<u64>().unwrap())
    };
    let all = all_cgroups(host);
    let is_oldest = |(launcher, number)| {
        !all.iter().map(|folder| split(folder)).any(|other| other.0 == launcher && other.1 < number)
    };
    all.iter().filter(|folder| is_oldest(split(folder))).cloned().collect()
}

/// Returns the folders of the cgroups that launchers named after `host` have made.
pub(crate) fn all_cgroups(host: &Host) -> Vec<PathBuf> {
    let prefix = format!("ax-{:.16}-", blake3::hash(host.path.to_str().unwrap().as_bytes()).to_hex());
    let (mut found, mut folders) = (Vec::new(), vec![PathBuf::from("/sys/fs/cgroup")]);
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            if entry.file_name().to_str().unwrap().starts_with(&prefix) {
                found.push(entry.path());
            } else if entry.file_type().unwrap().is_dir() {
                folders.push(entry.path());
            }
        }
    }
    found
}

async fn a_memory_hog_ends_alone() {
    let host = Host::new();
    let Some(sandbox) = limited(&host, &host.launcher, MEMORY).await else { return };
    assert_eq!(python(&sandbox, "print(len(b'x' * (16 << 20)) >> 20)").await, "16");
    assert!(!sandbox.was_oom_killed().await);
    let hog = sandbox.spawn(command(&["python3", "-c", "b'x' * (512 << 20)"])).await.unwrap();
    let end = hog.handle.wait().await;
    assert!(sandbox.was_oom_killed().await);
    // To the host, gVisor and all in it are one process.
    if !is_gvisor() {
        assert_eq!(end.unwrap(), 128 + libc::SIGKILL);
        assert_eq!(sh(&sandbox, "echo alive").await, "alive");
    }
    sandbox.stop().await;
    assert!(sandbox.was_oom_killed().await);
}

async fn the_memory_of_a_paused_sandbox_is_reclaimed() {
    let host = Host::new();
    let Some(sandbox) = limited(&host, &host.launcher, MEMORY).await else { return };
    let counters =
        cgroups(&host).into_iter().flat_map(|at| ["memory.current", "memory.usage_in_bytes"].map(|f| at.join(f)));
    let counter = counters.into_iter().find(|path| path.exists()).unwrap();
    let used = || fs::read_to_string(&counter).unwrap().trim().parse::<u64>().unwrap();
    let sum = sh(&sandbox, "head -c 40000000 /dev/urandom > file; sync file; cksum file").await;
    let (pause, before) = (sandbox.pause().await.unwrap(), used());
    sandbox.reclaim_memory();
    assert!(used() + 30_000_000 < before, "from {before} to {}", used());
    drop(pause);
    assert_eq!(sh(&sandbox, "cksum file").await, sum);
    sandbox.stop().await;
}

async fn a_cpu_limit_throttles() {
    let host = Host::new();
    let limits = Limits { cpu_millis: Some(100), ..Limits::default() };
    let Some(sandbox) = limited(&host, &host.launcher, limits).await else { return };
    let statistics = cgroups(&host)[0].join("cpu.stat");
    let _busy = sandbox.spawn(command(&["sh", "-c", "while :; do :; done"])).await.unwrap();
    until(async || !fs::read_to_string(&statistics).unwrap().contains("nr_throttled 0\n")).await;
    sandbox.stop().await;
}

async fn forks_stop_at_the_limit() {
    let host = Host::new();
    let spec = || Spec { limits: Limits { pids: Some(10), ..Limits::default() }, ..host.spec() };
    let sandboxes = [host.start(spec()).await, host.start(spec()).await];
    let program = "import os, signal
for made in range(100):
    try:
        if os.fork() == 0: os.closerange(0, 3); signal.pause()
    except BlockingIOError: break
print(made)";
    for sandbox in &sandboxes {
        assert_eq!(python(sandbox, program).await, "9");
    }
    for sandbox in &sandboxes {
        assert_eq!(sandbox.process_count().await.unwrap(), 9);
        sandbox.stop().await;
    }
}

async fn a_sandbox_without_limits_has_no_cgroup_but_a_cap_on_processes() {
    let host = Host::new();
    let sandbox = host.sandbox().await;
    assert!(cgroups(&host).is_empty());
    assert!(sh(&sandbox, "bash -c 'ulimit -Hu'").await.parse::<u32>().unwrap() <= 4099);
}

async fn a_limit_of_zero_is_refused() {
    let host = Host::new();
    let spec = Spec { limits: Limits { cpu_millis: Some(0), ..Limits::default() }, ..host.spec() };
    assert!(matches!(host.launcher.start(spec).await, Err(Error::ZeroLimit { name }) if name == "cpu"));
}

async fn cgroups_go_with_their_sandbox() {
    let host = Host::new();
    for stop in [true, false] {
        let limits = Limits { cpu_millis: Some(1500), pids: Some(50), ..MEMORY };
        let Some(sandbox) = limited(&host, &host.launcher, limits).await else { return };
        sandbox.spawn(command(&["sleep", "1000"])).await.unwrap();
        let folders = cgroups(&host);
        assert!(!folders.is_empty());
        let gone = || folders.iter().all(|folder| !folder.exists());
        if stop {
            sandbox.stop().await;
            assert!(gone());
        }
        drop(sandbox);
        until(async || gone()).await;
    }
}

async fn a_spares_cgroup_is_used_only_for_the_same_limits() {
    let host = Host::new();
    let Some(mut sandbox) = limited(&host, &host.launcher, MEMORY).await else { return };
    for (bytes, is_used) in [(MEMORY.memory_bytes.unwrap(), true), (200 << 20, false)] {
        until(async || all_cgroups(&host).len() == 2).await;
        sandbox.stop().await;
        let prepared = cgroups(&host).remove(0);
        sandbox = host.start(Spec { limits: Limits { memory_bytes: Some(bytes), ..MEMORY }, ..host.spec() }).await;
        sandbox.spawn(command(&["sleep", "1000"])).await.unwrap();
        until(async || prepared.exists() == is_used).await;
        let read = |file: &str| fs::read_to_string(cgroups(&host)[0].join(file)).unwrap_or_default();
        assert_eq!(read("memory.limit_in_bytes") + &read("memory.max"), format!("{bytes}\n"));
        assert_ne!(read("cgroup.procs"), "");
    }
    sandbox.stop().await;
}

async fn a_sweep_removes_only_its_own_servers_leftovers() {
    let host = Host::new();
    let name = host.path.to_str().unwrap();
    let spec = Spec { limits: MEMORY, replaceable_init: true, ..host.spec() };
    let (earlier, later, other) =
        (Launcher::with_name(name), Launcher::with_name(name), Launcher::with_name(&name[1..]));
    let Some(current) = limited(&host, &later, MEMORY).await else { return };
    // This ends its processes and keeps its cgroup, as the death of a server would.
    let (own, left) = (cgroups(&host), earlier.start(spec).await.unwrap());
    let leftovers: Vec<_> = cgroups(&host).into_iter().filter(|folder| !own.contains(folder)).collect();
    finish(left.replace_init(command(&["true"])).await.unwrap()).await;
    if is_gvisor() {
        // There, the runtime is in the cgroup too, and ends only with the server.
        kill_members(&leftovers[0]);
    }
    mem::forget(left);
    drop(earlier);
    other.sweep().unwrap();
    assert!(leftovers[0].exists());
    later.sweep().unwrap();
    assert!(!leftovers[0].exists());
    assert_eq!(own.len(), 1);
    until(async || cgroups(&host) == own).await;
    current.stop().await;
}

fn kill_members(cgroup: &Path) {
    for pid in fs::read_to_string(cgroup.join("cgroup.procs")).unwrap().lines() {
        // One may end with another.
        let _ = kill_process(Pid::from_raw(pid.parse().unwrap()).unwrap(), Signal::KILL);
    }
}
