//! Finds out whether this host can run sandboxes, and what to change if it cannot.

use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::{fs, thread};

use ax_core::owner::{ID_COUNT, IdMap};

use crate::error::{Context, Error};
use crate::identity::host_owner;
use crate::inside::can_hold_renames;
use crate::launcher::Launcher;
use crate::requirements::{kernel, seccomp};
use crate::spec::{Limits, Runtime, Spec, Volume};
use crate::wire::ID_TRIAL_ARGV;

const SINGLE_ID: &str = "a single id: sandboxes have root, but chown, su and sudo change nothing";
const COPIED_FILES: &str = "each sandbox starts from a copy of its files, and an image's folders cannot be renamed";

/// The result of one check. If it is not `ok`, or is `limited`, `detail` gives the cause and the fix.
#[derive(Clone, Debug)]
pub struct Check {
    pub name: String,
    pub ok: bool,
    /// Sandboxes run, but lack something.
    pub limited: bool,
    pub detail: String,
}

/// Checks the host by starting real sandboxes below `folder`. Whether overlays work depends on its file system.
pub fn diagnose_in(folder: &Path) -> Vec<Check> {
    let check = |name: &str, result: Result<String, Error>| Check {
        name: name.into(),
        ok: result.is_ok(),
        limited: false,
        detail: result.unwrap_or_else(|error| error.to_string()),
    };
    let optional = |name: &str, without: &str, result: Result<String, Error>| Check {
        name: name.into(),
        ok: true,
        limited: result.is_err(),
        detail: result.unwrap_or_else(|error| format!("{without}\n{error}")),
    };
    let namespaces = try_sandbox(folder, false, None).map(|()| "a sandbox starts".into());
    let overlay = match namespaces {
        Ok(_) => try_sandbox(folder, true, None).map(|()| format!("works in {}", folder.display())),
        Err(_) => Err(Error::unavailable("it cannot be tried without a sandbox", "mend user namespaces first")),
    };
    vec![
        check("kernel", kernel()),
        check("user namespaces", namespaces),
        check("overlay", overlay),
        check("seccomp", seccomp()),
        optional("renames", COPIED_FILES, renames()),
        optional("users", SINGLE_ID, try_ids()),
        optional("cgroups", "runs that ask for --cpu or --memory are refused", try_cgroups()),
    ]
}

fn renames() -> Result<String, Error> {
    can_hold_renames().then(|| "folders can be renamed".into()).ok_or_else(|| {
        Error::unavailable(
            "a seccomp filter around ax has the one listener that Linux allows",
            "under WSL2, set networkingMode=NAT in .wslconfig and run `wsl --shutdown`; in a container, turn off the \
             runtime's interception of system calls",
        )
    })
}

/// Asks a new process, because only one without threads can enter a user namespace.
fn try_ids() -> Result<String, Error> {
    const ACTION: &str = "try the ids for sandboxes";
    let output =
        Command::new("/proc/self/exe").arg0(ID_TRIAL_ARGV[0]).arg(ID_TRIAL_ARGV[1]).output().context(ACTION)?;
    let map = serde_json::from_slice::<Result<IdMap, Error>>(&output.stderr).context(ACTION)??;
    let [root, first, last] = [0, 1, ID_COUNT - 1].map(|id| map.to_host((id, id)).0);
    let source = if rustix::process::geteuid().is_root() { "which no account has" } else { "from /etc/subuid" };
    Ok(format!("root in a sandbox is uid {root} here, and its other users are {first} to {last}, {source}"))
}

fn try_cgroups() -> Result<String, Error> {
    let limits = Limits { cpu_millis: Some(1000), memory_bytes: Some(1 << 30), ..Limits::default() };
    Launcher::new().can_enforce(&limits).map(|()| "limits on CPU and memory can be enforced".into())
}

/// Starts a sandbox under `runtime` below `folder`, and stops it.
pub fn try_runtime(folder: &Path, runtime: Runtime) -> Result<(), Error> {
    try_sandbox(folder, true, Some(runtime))
}

/// Returns the spec of a sandbox that is only started to see that it can be, and makes its folders in the empty `scratch`.
pub fn trial_spec(scratch: &Path, overlay: bool, runtime: Option<Runtime>) -> Result<Spec, Error> {
    let [dir, lower, upper] = ["dir", "lower", "upper"].map(|name| scratch.join(name));
    let (uid, gid) = host_owner();
    for path in [&dir, &lower, &upper] {
        fs::create_dir(path).and_then(|()| chown(path, Some(uid), Some(gid))).context(format_args!("make {path:?}"))?;
    }
    let volume = Volume { path: "/workspace".into(), lowers: Vec::from_iter(overlay.then_some(lower)), upper };
    Ok(Spec { dir, volumes: vec![volume], runtime, ..Spec::default() })
}

fn try_sandbox(folder: &Path, overlay: bool, runtime: Option<Runtime>) -> Result<(), Error> {
    let scratch = tempfile::tempdir_in(folder).context(format_args!("make a folder in {folder:?}"))?;
    let spec = trial_spec(scratch.path(), overlay, runtime)?;
    let dir = spec.dir.clone();
    // The caller may be on a runtime's thread, where another runtime cannot block.
    let trial = thread::spawn(|| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().context("start a runtime")?;
        runtime.block_on(async {
            Launcher::new().start(spec).await?.stop().await;
            Ok(())
        })
    });
    let result = trial.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    // The kernel leaves this folder with mode 000, which would keep an ordinary user from removing the scratch.
    let _ = rustix::fs::chmod(dir.join("work-0/work"), rustix::fs::Mode::RWXU);
    result
}
