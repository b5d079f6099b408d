//! What all OCI runtimes have in common: the bundle's configuration, the command line, and how errors are reported.

use std::path::Path;
use std::time::Duration;

use ax_core::owner::ID_COUNT;
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;

use super::program::Program;
use crate::bundle::{BUNDLE, Bundle, ROOT};
use crate::cgroup::Membership;
use crate::error::Error;
use crate::spec::{AGENT_ID, Command, DEFAULT_PIDS, Limits, Runtime, Spec, Stdio};
use crate::stream::Output;
use crate::wire::BuildRequest;

const CONTAINER_NAME: &str = "sandbox";
const MAX_STDERR_BYTES: u64 = 1 << 20;
const STDERR_TIMEOUT: Duration = Duration::from_secs(2);
/// How much is kept at each end of a long line. gVisor prints whole structures ahead of the cause.
const LINE_END_BYTES: usize = 120;

/// The parts of `config.json` that depend on the runtime.
pub(super) struct Container {
    pub(super) guest_flag: &'static str,
    pub(super) capabilities: Vec<&'static str>,
    /// The mounts besides `/proc`.
    pub(super) mounts: Vec<Value>,
}

/// Returns the request that has the outer PID 1 make a bundle for `spec`.
pub(super) fn outer_sandbox(spec: &Spec, program: Program, container: Container, cgroups: &Membership) -> BuildRequest {
    // The guest applies the limits. Under gVisor each thread has one or two on the host, and all memory is one file.
    let pids = spec.limits.pids.unwrap_or(DEFAULT_PIDS).saturating_mul(3).saturating_add(1024);
    let limits = Limits { pids: Some(pids), ..Limits::default() };
    let config = config(spec, program.argv, container);
    let bundle = Bundle { is_gvisor: spec.uses_gvisor(), program: program.files, config };
    BuildRequest {
        spec: Spec { limits, replaceable_init: false, ..spec.clone() },
        bundle: Some(bundle),
        cgroups: cgroups.shown.clone(),
    }
}

/// The container has all ids that the outer sandbox's commands have. If that is only `agent`, it is the container's root.
fn config(spec: &Spec, mut args: Vec<String>, Container { guest_flag, capabilities, mut mounts }: Container) -> String {
    args.push(guest_flag.into());
    mounts.insert(0, json!({"destination": "/proc", "type": "proc", "source": "proc"}));
    // A range cannot span two of the namespace above, where root has one of its own.
    let ranges = if spec.has_id_range() { &[(0, 0, 1), (1, 1, ID_COUNT - 1)][..] } else { &[(0, AGENT_ID, 1)] };
    let ids = Vec::from_iter(
        ranges.iter().map(|(inner, outer, size)| json!({"containerID": inner, "hostID": outer, "size": size})),
    );
    json!({
        "ociVersion": "1.0.2",
        "root": {"path": Path::new(BUNDLE).join(ROOT)},
        "hostname": spec.hostname,
        "mounts": mounts,
        "process": {
            "args": args,
            "cwd": "/",
            "env": ["PATH=/", "HOME=/"],
            "user": {"uid": 0, "gid": 0},
            "noNewPrivileges": !spec.has_id_range(),
            "capabilities": {"bounding": capabilities, "effective": capabilities, "permitted": capabilities},
        },
        "linux": {
            "namespaces": (["user", "mount", "pid", "ipc", "uts"].map(|kind| json!({"type": kind}))),
            "uidMappings": ids,
            "gidMappings": ids,
        },
    })
    .to_string()
}

/// Returns the command that runs `runtime` with `arguments` on the sandbox's container.
pub(super) fn command(runtime: &Runtime, arguments: &[&str], stdin: bool) -> Command {
    let mut argv = vec![runtime.program.display().to_string()];
    argv.extend(runtime.args.iter().cloned().chain([format!("--root={BUNDLE}/state")]));
    argv.extend(arguments.iter().chain([&CONTAINER_NAME]).map(ToString::to_string));
    Command {
        argv,
        env: Vec::new(),
        cwd: BUNDLE.into(),
        user: String::new(),
        stdio: Stdio::Pipes { stdin, merge_stderr: false },
    }
}

/// Adds the fix to an error that says that the runtime's program cannot be executed.
pub(super) fn explain_spawn(runtime: &Runtime, error: Error) -> Error {
    match error.exit_code() {
        Some(_) => Error::unavailable(
            format_args!("cannot run the OCI runtime {:?} as the sandboxes' user", runtime.program),
            "install it where any user may run it, such as /usr/local/bin",
        ),
        None => error,
    }
}

/// Returns the guest's `answer` to its first request or, if the runtime ended instead, the error that it printed.
pub(super) async fn check_start(
    runtime: &Runtime,
    verb: &str,
    answer: Result<(), Error>,
    stderr: Option<Output>,
) -> Result<(), Error> {
    let Some(mut stderr) = stderr else { return answer };
    if matches!(answer, Err(Error::Stopped)) {
        return Err(failed(runtime, verb, error_summary(stderr, STDERR_TIMEOUT).await));
    }
    // A runtime that found the pipe closed or full would die or hang.
    tokio::spawn(async move { tokio::io::copy(&mut stderr, &mut tokio::io::sink()).await });
    answer
}

pub(super) fn failed(runtime: &Runtime, verb: &str, cause: impl Into<String>) -> Error {
    Error::System { action: format!("{verb} the sandbox with {}", runtime.program.display()), cause: cause.into() }
}

/// Returns the first two lines that a runtime prints within `timeout`, shortened.
pub(super) async fn error_summary(stderr: Output, timeout: Duration) -> String {
    let mut bytes = Vec::new();
    let _ = tokio::time::timeout(timeout, stderr.take(MAX_STDERR_BYTES).read_to_end(&mut bytes)).await;
    let text = String::from_utf8_lossy(&bytes);
    let shorten = |line: &str| {
        if line.len() <= 3 * LINE_END_BYTES {
            return line.to_owned();
        }
        let (head, tail) =
            (line.floor_char_boundary(LINE_END_BYTES), line.ceil_char_boundary(line.len() - LINE_END_BYTES));
        format!("{} … {}", &line[..head], &line[tail..])
    };
    let lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
    let lines: Vec<_> = lines.take_while(|line| !line.starts_with("goroutine ")).take(2).map(shorten).collect();
    if lines.is_empty() { "it ended without a word, as it does when memory runs out".into() } else { lines.join("; ") }
}
