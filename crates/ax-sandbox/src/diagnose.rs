//! Finds out whether this host can run sandboxes, and what to change if it cannot.

use std::os::unix::fs::chown;
use std::path::Path;
use std::{fs, thread};

use crate::error::{Context, Error};
use crate::identity::host_owner;
use crate::launcher::Launcher;
use crate::requirements::{kernel, seccomp};
use crate::spec::{Runtime, Spec, Volume};

/// The result of one check. If it is not `ok`, `detail` gives the cause and the fix.
#[derive(Clone, Debug)]
pub struct Check {
    pub name: String,
    pub ok: bool,
    pub detail: String,
}

/// Checks the host by starting real sandboxes below `folder`. Whether overlays work depends on its file system.
pub fn diagnose_in(folder: &Path) -> Vec<Check> {
    let check = |name: &str, result: Result<String, Error>| Check {
        name: name.into(),
        ok: result.is_ok(),
        detail: result.unwrap_or_else(|error| error.to_string()),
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
    ]
}

/// Starts a sandbox under `runtime` below `folder`, and stops it.
pub fn try_runtime(folder: &Path, runtime: Runtime) -> Result<(), Error> {
    try_sandbox(folder, true, Some(runtime))
}

fn try_sandbox(folder: &Path, overlay: bool, runtime: Option<Runtime>) -> Result<(), Error> {
    let scratch = tempfile::tempdir_in(folder).context(format_args!("make a folder in {folder:?}"))?;
    let [dir, lower, upper] = ["dir", "lower", "upper"].map(|name| scratch.path().join(name));
    let (uid, gid) = host_owner();
    for path in [&dir, &lower, &upper] {
        fs::create_dir(path).and_then(|()| chown(path, Some(uid), Some(gid))).context(format_args!("make {path:?}"))?;
    }
    let volume = Volume { path: "/workspace".into(), lowers: Vec::from_iter(overlay.then_some(lower)), upper };
    let spec = Spec { dir: dir.clone(), volumes: vec![volume], runtime, ..Spec::default() };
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
