//! The async runtime's threads do no work on file systems.

use std::fs;
use std::path::PathBuf;

use ax_sandbox::{Launcher, Limits, Spec};
use rustix::fs::{Access, access};

use crate::fixture::{Host, runtime, sh, until};

tests![the_async_thread_names_no_path_in_a_system_call];

/// The variable that turns this program into [`use_sandboxes`].
pub(crate) const TRACED_IN: &str = "AX_TEST_TRACED_IN";
const MARKER: &str = "/the-traced-part";

/// Takes sandboxes through each way of starting and ending, between two system calls that name [`MARKER`].
pub(crate) async fn use_sandboxes(dir: PathBuf) {
    let dirs = ["stopped", "vacated", "dropped"].map(|name| dir.join(name));
    dirs.iter().for_each(|dir| fs::create_dir(dir).unwrap());
    let (launcher, runtime) = (Launcher::new(), runtime());
    // The C library reads some settings of the kernel once, when it first needs them.
    tokio::task::spawn_blocking(|| vec![0u8; 64]).await.unwrap();
    access(MARKER, Access::EXISTS).unwrap_err();
    for (index, dir) in dirs.into_iter().enumerate() {
        let memory_bytes = launcher.supports_memory_limit().await.then_some((1 + index as u64 / 2) << 30);
        let limits = Limits { memory_bytes, pids: Some(100), ..Limits::default() };
        launcher.check_limits(limits).await.unwrap();
        let sandbox = launcher.start(Spec { dir, limits, runtime: runtime.clone(), ..Spec::default() }).await.unwrap();
        // The launcher prepares a spare meanwhile.
        sh(&sandbox, "sleep 0.05").await;
        match index {
            0 => sandbox.stop().await,
            1 => sandbox.vacate().await,
            _ => {}
        }
        assert!(!sandbox.was_oom_killed().await);
    }
    drop(launcher);
    let has_cleaned_up = async || {
        let names = || fs::read_dir("/proc/self/task").unwrap().map(|task| fs::read(task.unwrap().path().join("comm")));
        let tasks = tokio::runtime::Handle::current().metrics().num_alive_tasks();
        let is_cleaning = move || names().flatten().any(|name| name.windows(6).any(|part| part == b"-clean"));
        tasks == 0 && !tokio::task::spawn_blocking(is_cleaning).await.unwrap()
    };
    until(has_cleaned_up).await;
    access(MARKER, Access::EXISTS).unwrap_err();
    std::process::exit(0);
}

/// Without `-f`, strace sees only the main thread, which is the one thread of the async runtime.
async fn the_async_thread_names_no_path_in_a_system_call() {
    let host = Host::new();
    let mut strace = tokio::process::Command::new("strace");
    // An ordinary user may be unable to reach this program by its path, or through another process's entry in /proc.
    strace.args(["-e", "trace=%file", "-e", "signal=none", "/proc/self/fd/0"]);
    strace.stdin(fs::File::open("/proc/self/exe").unwrap());
    let output = strace.env(TRACED_IN, &host.path).output().await.unwrap();
    let trace = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{trace}");
    let [_, traced, _] = trace.split(MARKER).collect::<Vec<_>>()[..] else { panic!("{trace}") };
    // The first and the last line are parts of the markers' calls.
    let calls: Vec<_> = traced.lines().skip(1).collect();
    assert_eq!(calls[..calls.len() - 1], [""; 0]);
}
