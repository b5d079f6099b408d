//! How sandboxes start and end.

use std::fs;
use std::path::PathBuf;
use std::process::Stdio;

use ax_sandbox::{Error, Launcher, Limits, Spec};
use futures::future::join_all;
use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::Child;

use crate::fixture::{Host, command, is_gvisor, read_all, read_until, runtime, sh, shell, until};
use crate::limits::all_cgroups;

tests![
    many_sandboxes_start_at_once,
    orphans_are_reaped,
    stop_returns_when_no_process_is_left,
    a_sandbox_is_vacated_with_or_without_processes_left,
    dropping_a_sandbox_kills_it,
    killing_the_server_leaves_no_process,
    a_dead_launcher_is_replaced_and_its_sandboxes_live_on,
    a_spare_is_used_once_and_a_dead_one_is_passed_over,
    diagnosis_passes_here_and_names_an_unusable_folder,
];

/// The variable that turns this program into [`serve`].
pub(crate) const SERVE_IN: &str = "AX_TEST_SERVE_IN";

/// A small server. For each line of input it starts a sandbox with a busy tree of processes, and prints how many of
/// its sandboxes work. The second has its PID 1 replaced.
pub(crate) async fn serve(dir: PathBuf) {
    let launcher = Launcher::with_name(dir.to_str().unwrap());
    let memory_bytes = launcher.supports_memory_limit().await.then_some(1 << 30);
    let mut sandboxes = Vec::new();
    // A read that blocked the runtime would keep the launcher from forking its spare.
    let mut lines = BufReader::new(tokio::io::stdin()).lines();
    while let Some(line) = lines.next_line().await.unwrap() {
        let dir = dir.join(line);
        fs::create_dir(&dir).unwrap();
        let replaceable_init = sandboxes.len() == 1;
        let limits = Limits { memory_bytes, ..Limits::default() };
        let sandbox = launcher
            .start(Spec { dir, limits, replaceable_init, runtime: runtime(), ..Spec::default() })
            .await
            .unwrap();
        if replaceable_init {
            sandbox.replace_init(command(&["sleep", "1000"])).await.unwrap();
        }
        sh(&sandbox, "trap '' HUP TERM; setsid sleep 1000 >/dev/null 2>&1 &").await;
        sandboxes.push(sandbox);
        println!("{}", join_all(sandboxes.iter().map(|sandbox| sh(sandbox, "echo ok"))).await.len());
    }
    std::process::exit(0);
}

struct Server(Child, PathBuf);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.start_kill();
        Launcher::with_name(self.1.to_str().unwrap()).sweep().unwrap();
    }
}

impl Server {
    fn new(host: &Host) -> Self {
        let mut command = tokio::process::Command::new("/proc/self/exe");
        command.env(SERVE_IN, &host.path).stdin(Stdio::piped()).stdout(Stdio::piped());
        Self(command.spawn().unwrap(), host.path.clone())
    }

    async fn start_sandbox(&mut self, number: usize) {
        let line = format!("{number}\n");
        self.0.stdin.as_mut().unwrap().write_all(line.as_bytes()).await.unwrap();
        let mut answer = String::new();
        BufReader::new(self.0.stdout.as_mut().unwrap()).read_line(&mut answer).await.unwrap();
        assert_eq!(answer, line);
    }

    /// The zygote comes first.
    fn descendants(&self) -> Vec<i32> {
        let pids = fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        let parents: Vec<(i32, i32)> = pids.filter_map(|pid| Some((pid, live_parent(pid)?))).collect();
        let mut found = vec![self.0.id().unwrap().cast_signed()];
        let mut next = 0;
        while let Some(&pid) = found.get(next) {
            found.extend(parents.iter().filter(|(_, parent)| *parent == pid).map(|(child, _)| child));
            next += 1;
        }
        found.split_off(1)
    }

    fn spare(&self) -> Option<i32> {
        let is_spare =
            |pid: &i32| fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|name| name == "ax-spare\n");
        self.descendants().into_iter().find(is_spare)
    }
}

/// The parent of a process, unless the process has ended.
fn live_parent(pid: i32) -> Option<i32> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let mut fields = stat.rsplit(')').next()?.split_whitespace();
    fields.next().filter(|state| *state != "Z")?;
    fields.next()?.parse().ok()
}

async fn many_sandboxes_start_at_once() {
    let host = Host::new();
    let names: Vec<_> = (0..30).map(|n| format!("box-{n}")).collect();
    let sandboxes = join_all(names.iter().map(|name| host.start(Spec { hostname: name.clone(), ..host.spec() }))).await;
    assert_eq!(join_all(sandboxes.iter().map(|sandbox| sh(sandbox, "uname -n"))).await, names);
}

async fn orphans_are_reaped() {
    let host = Host::new();
    let sandbox = host.sandbox().await;
    sh(&sandbox, "for i in 1 2 3 4 5 6 7 8; do (sleep 0.01 &); done").await;
    until(async || sh(&sandbox, "cd /proc; set -- [0-9]*; echo $#").await == "2").await;
    assert_eq!(sandbox.process_count().await.unwrap(), 0);
}

async fn stop_returns_when_no_process_is_left() {
    let host = Host::new();
    let spec = host.spec();
    let sandbox = host.start(spec.clone()).await;
    let mut process = sandbox.spawn(shell("setsid flock lock sh -c 'echo held; sleep 1000' & wait")).await.unwrap();
    read_until(&mut process.stdout, "held\n").await;
    let lock = fs::File::open(spec.dir.join("home/lock")).unwrap();
    // gVisor keeps locks to itself.
    assert_eq!(lock.try_lock().is_ok(), is_gvisor());
    sandbox.stop().await;
    lock.try_lock().unwrap();
    assert!(matches!(process.handle.wait().await, Err(Error::Stopped)));
    assert!(matches!(sandbox.spawn(shell("")).await, Err(Error::Stopped)));
    sandbox.stop().await;
}

async fn a_sandbox_is_vacated_with_or_without_processes_left() {
    let host = Host::new();
    for script in ["touch lock; echo held", "setsid flock lock sh -c 'echo held; sleep 1000' &"] {
        let spec = host.spec();
        let sandbox = host.start(spec.clone()).await;
        let mut process = sandbox.spawn(shell(script)).await.unwrap();
        read_until(&mut process.stdout, "held\n").await;
        process.handle.wait().await.unwrap();
        sandbox.vacate().await;
        fs::File::open(spec.dir.join("home/lock")).unwrap().try_lock().unwrap();
        assert!(matches!(sandbox.spawn(shell("")).await, Err(Error::Stopped)));
        sandbox.stop().await;
    }
}

async fn dropping_a_sandbox_kills_it() {
    let host = Host::new();
    let sandbox = host.sandbox().await;
    let mut process = sandbox.spawn(command(&["sleep", "1000"])).await.unwrap();
    drop(sandbox);
    assert_eq!(read_all(&mut process.stdout).await, "");
    assert!(matches!(process.handle.wait().await, Err(Error::Stopped)));
}

async fn killing_the_server_leaves_no_process() {
    let host = Host::new();
    let mut server = Server::new(&host);
    server.start_sandbox(1).await;
    server.start_sandbox(2).await;
    until(async || server.spare().is_some()).await;
    let processes = server.descendants();
    match runtime() {
        Some(_) => assert!(processes.len() > 7),
        None => assert_eq!(processes.len(), 7, "the zygote, a spare, two of PID 1 and sleep, and one replaced PID 1"),
    }
    let cgroups = all_cgroups(&host).len();
    server.0.kill().await.unwrap();
    until(async || processes.iter().all(|pid| live_parent(*pid).is_none())).await;
    assert_eq!(all_cgroups(&host).len(), cgroups.saturating_sub(1), "the spare removes its cgroup");
}

async fn a_dead_launcher_is_replaced_and_its_sandboxes_live_on() {
    let host = Host::new();
    let mut server = Server::new(&host);
    server.start_sandbox(1).await;
    kill_process(Pid::from_raw(server.descendants()[0]).unwrap(), Signal::KILL).unwrap();
    server.start_sandbox(2).await;
}

async fn a_spare_is_used_once_and_a_dead_one_is_passed_over() {
    let host = Host::new();
    let mut server = Server::new(&host);
    server.start_sandbox(1).await;
    server.start_sandbox(2).await;
    until(async || server.spare().is_some()).await;
    let first = server.spare().unwrap();
    server.start_sandbox(3).await;
    until(async || server.spare().is_some_and(|spare| spare != first)).await;
    assert!(live_parent(first).is_some());
    let second = server.spare().unwrap();
    kill_process(Pid::from_raw(second).unwrap(), Signal::KILL).unwrap();
    until(async || !fs::exists(format!("/proc/{second}")).unwrap()).await;
    server.start_sandbox(4).await;
}

async fn diagnosis_passes_here_and_names_an_unusable_folder() {
    let host = Host::new();
    let checks = ax_sandbox::diagnose_in(&host.path);
    assert!(checks.len() == 7 && checks.iter().all(|check| check.ok), "{checks:?}");
    assert_eq!(fs::read_dir(&host.path).unwrap().count(), 0);
    let checks = ax_sandbox::diagnose_in(&host.path.join("missing"));
    assert!(checks.iter().any(|check| !check.ok && check.detail.contains("missing")), "{checks:?}");
}
