//! Limits. These need a cgroup in which the tests' user can set them.

use std::path::{Path, PathBuf};

use ax_scripted::{Answer, ModelServer, Provider};

use super::outcome;
use crate::rig::{Rig, until};

const HOG: &str = "python3 -c 'a = b\"x\" * (400 << 20)'";
/// Stops by itself, should the limit fail.
const FILLER: &str = "for i in $(seq 200); do head -c 1M /dev/zero > /tmp/$i; done; sleep 1000";
const BOMB: &str = "
import os, time
for count in range(500):
    try:
        if os.fork() == 0: time.sleep(1000)
    except BlockingIOError:
        raise SystemExit(f'stopped at {count}')";

#[test]
fn a_memory_hog_a_fork_bomb_and_a_disk_filler_each_end_alone() {
    let rig = Rig::new();
    let start = |name, limit: [&str; 2], command: [&str; 3]| {
        rig.ax(&[&["run", "-d", "--name", name], &limit[..], &["--"], &command[..]].concat());
    };
    start(
        "neighbour",
        ["--memory", "64Mi"],
        ["sh", "-c", "until [ -e go ]; do sleep 0.1; done; head -c 30M /dev/zero > /tmp/a"],
    );
    start("hog", ["--memory", "64Mi"], ["sh", "-c", HOG]);
    start("bomb", ["--pids", "20"], ["python3", "-c", BOMB]);
    start("filler", ["--disk", "16Mi"], ["sh", "-c", FILLER]);
    start("one-file", ["--disk", "16Mi"], ["sh", "-c", "head -c 200M /dev/zero > big; stat -c %s big"]);
    let reasons = ["hog", "bomb", "filler", "one-file"].map(|task| outcome(&rig, task)["reason"].take());
    assert_eq!(reasons, ["OOMKilled", "Error", "DiskLimitExceeded", "DiskLimitExceeded"]);
    assert!(rig.run(&["logs", "bomb"]).err.contains("stopped at 19"));
    assert!(rig.events("one-file", "files_changed").is_empty());
    rig.ax(&["cp", rig.write("go", "").to_str().unwrap(), "task/neighbour:/workspace"]);
    assert_eq!(outcome(&rig, "neighbour")["phase"], "Completed");
}

#[test]
fn a_sandbox_without_a_memory_limit_has_a_default_one_and_is_the_kernels_first_victim() {
    for rig in Rig::for_each_user() {
        assert_eq!(rig.ax(&["run", "--", "cat", "/proc/self/oom_score_adj"]), "1000");
        assert_ne!(std::fs::read_to_string(format!("/proc/{}/oom_score_adj", rig.server_pid())).unwrap(), "1000\n");
    }

    let mut rig = Rig::new();
    let marker = format!("unlimited-{}", rig.folder.path().display());
    rig.ax(&["run", "-d", "--name", "t", "--", "sh", "-c", "echo up; sleep 1000; true", &marker]);
    rig.until_printed("t", "up");
    let read = |path: PathBuf| std::fs::read_to_string(path).unwrap_or_default();
    let mut processes = std::fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path());
    let memberships = read(processes.find(|pid| read(pid.join("cmdline")).contains(&marker)).unwrap().join("cgroup"));
    let cgroup = memberships.lines().find(|line| line.contains("/ax-")).unwrap().split_once(":/").unwrap().1;
    let limit = read(format!("/sys/fs/cgroup/memory/{cgroup}/memory.limit_in_bytes").into())
        + &read(format!("/sys/fs/cgroup/{cgroup}/memory.max").into());
    let system = rustix::system::sysinfo();
    let percent =
        (limit.trim().parse::<u64>().unwrap() + (1 << 20)) * 100 / (system.totalram * u64::from(system.mem_unit));
    assert_eq!(percent, 75);

    rig.ax(&["daemon", "stop"]);
    rig.configure("sandbox: {default_memory_limit: 64Mi}");
    rig.ax(&["run", "-d", "--name", "hog", "--", "sh", "-c", HOG]);
    assert_eq!(outcome(&rig, "hog")["reason"], "OOMKilled");
    rig.ax(&["run", "--memory", "1Gi", "--", "sh", "-c", HOG]);
}

#[test]
fn a_conversation_is_told_of_its_limits_and_goes_on() {
    let mut rig = Rig::new();
    rig.configure("sandbox: {default_disk_limit: 16Mi}");
    let calls = ["echo kept > a", HOG, FILLER, "cat a; ls /tmp"].map(Answer::bash);
    let model = ModelServer::script(calls.into_iter().chain([Answer::text("done")]).collect());
    rig.env.extend(model.env(Provider::Anthropic));
    rig.ax(&["exec", "--conversation", "c", "--yes", "--memory", "64Mi", "--input", "go"]);
    let results = rig.events("conversation/c", "tool_finished");
    let output = |index: usize| results[index]["output"].as_str().unwrap().trim();
    assert!(output(1).contains("out of memory") && output(2).contains("disk limit of 16Mi"), "{results:?}");
    assert_eq!(output(3), "kept");
}

#[test]
fn a_limit_that_the_host_cannot_enforce_stops_a_task_unless_the_operator_allows_it() {
    let mut rig = Rig::for_each_user().pop().unwrap();
    let done = rig.run(&["run", "--name", "t", "--memory", "64Mi", "--", "echo", "ran"]);
    assert!(done.code == 125 && done.err.contains("LimitUnenforceable"), "{done:?}");
    assert!(rig.events("t", "started").is_empty());
    rig.ax(&["daemon", "stop"]);
    rig.configure("sandbox: {allow_unenforced_limits: true}");
    assert_eq!(rig.ax(&["run", "--name", "u", "--memory", "64Mi", "--", "echo", "ran"]), "ran");
    assert!(rig.status("u")["conditions"].to_string().contains("LimitUnenforceable"));
}

fn find_folders(below: &Path, name: &str) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(below).into_iter().flatten().flatten();
    let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path());
    folders.flat_map(|folder| if folder.ends_with(name) { vec![folder] } else { find_folders(&folder, name) }).collect()
}

#[test]
fn no_cgroup_is_left_after_a_crash() {
    let rig = Rig::new();
    let script = &format!("echo ready; sleep 1000; : {}", rig.home().display());
    rig.ax(&[
        "run",
        "-d",
        "--name",
        "t",
        "--recovery",
        "manual",
        "--cpu",
        "100m",
        "--memory",
        "64Mi",
        "--",
        "sh",
        "-c",
        script,
    ]);
    rig.until_printed("t", "ready");
    // Inside, a sandbox's own cgroup is `/`.
    let mut processes = std::fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path());
    let read = |path: std::path::PathBuf| std::fs::read_to_string(path).unwrap_or_default();
    let shell = processes.find(|process| read(process.join("cmdline")).contains(script.as_str())).unwrap();
    let listed = read(shell.join("cgroup"));
    let name = listed.split(['/', '\n']).rfind(|part| part.starts_with("ax-") && *part != "ax-server").unwrap();
    let cgroups = find_folders(Path::new("/sys/fs/cgroup"), name);
    assert!(!cgroups.is_empty(), "{listed}");
    rig.crash();
    rig.status("t");
    until(|| cgroups.iter().all(|cgroup| !cgroup.exists()).then_some(()));
}
