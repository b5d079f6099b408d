//! Sandboxes under an OCI runtime.
//!
//! Our own PID 1 first sets a *stage*: the namespaces, the file tree and the gateway's sockets of a native sandbox,
//! with the tree as a bundle and not as the root. The runtime runs on the stage without privileges, and so ends with
//! it. The container's process is this program again, the *guest*, which forks commands as any PID 1 of ours does.

pub(crate) mod link;
mod program;
pub(crate) mod tunnel;

use std::fs;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::io::AsyncReadExt;
use tokio::time::timeout;

use self::program::Program;
use self::tunnel::Tunnel;
use crate::cgroup::{Cgroups, Names};
use crate::control::Control;
use crate::error::{Context, Error};
use crate::identity::host_owner;
use crate::inside::{CONTAINER_GUEST, GVISOR_GUEST};
use crate::process::Process;
use crate::spec::{AGENT_ID, Command, DEFAULT_PIDS, Limits, Runtime, Spec, Stdio};
use crate::stream::Output;
use crate::wire::{Channel, Plan};

/// On the stage, a file system of its own covers this folder of the host.
pub(crate) const BUNDLE: &str = "/tmp";
/// The container's root, in the bundle.
pub(crate) const ROOT: &str = "rootfs";
/// Where a guest on the host's kernel finds the sandbox's tree. It starts outside of that, where no image can put
/// code into it before it has given up its privileges.
pub(crate) const TREE: &str = "/sandbox";
pub(crate) const MEMORY: &str = "memory";
/// The sandbox's `/tmp`, in the bundle.
pub(crate) const TMP: &str = "tmp";
const NAME: &str = "sandbox";
/// Beside a checkpoint, what it depends on.
const MADE_WITH: &str = "made-with";
const MAX_COMPLAINT: u64 = 1 << 20;
/// Of a long line, this much is kept at each end. gVisor prints whole structures ahead of the cause.
const ENDS: usize = 120;
const LONGEST_TO_COMPLAIN: Duration = Duration::from_secs(2);

/// What PID 1 needs beyond a [`Spec`] to set a stage.
#[derive(Serialize, Deserialize)]
pub(crate) struct Stage {
    pub(crate) is_gvisor: bool,
    /// As in [`Program`].
    pub(crate) program: Vec<(PathBuf, PathBuf)>,
    pub(crate) config: String,
}

/// Whoever runs a sandbox's commands.
#[derive(Debug)]
pub(crate) enum Guest {
    /// It takes descriptors, as a native sandbox's PID 1 does, or is that.
    Near(Arc<Control>),
    Far(Box<Tunnel>, Memory),
}

/// What it takes to write a checkpoint.
#[derive(Debug)]
pub(crate) struct Memory {
    runtime: Runtime,
    folder: Option<PathBuf>,
    made_with: String,
}

/// Sets the stage and starts the runtime on it. Also returns the sockets for a gateway.
pub(crate) async fn start(
    stage: &Arc<Control>,
    cgroups: &[OwnedFd],
    runtime: &Runtime,
    spec: &Spec,
) -> Result<(Guest, Vec<OwnedFd>), Error> {
    let program = Program::own()?;
    let memory = Memory::prepare(runtime, spec, &program)?;
    let config = config(runtime, spec, program.argv);
    // Under gVisor each thread has one or two on the host, and all memory is one file.
    let pids = spec.limits.pids.unwrap_or(DEFAULT_PIDS).saturating_mul(3).saturating_add(1024);
    let outer =
        Spec { limits: Limits { pids: Some(pids), ..Limits::default() }, replaceable_init: false, ..spec.clone() };
    let plan =
        Plan { spec: outer, stage: Some(Stage { is_gvisor: runtime.is_gvisor, program: program.files, config }) };
    let sockets = stage.build(&plan, if runtime.is_gvisor { cgroups } else { &[] }).await?;
    let unusable = |error: Error| match error.exit_code() {
        Some(_) => Error::unavailable(
            format_args!("cannot run the OCI runtime {:?} as the sandboxes' user", runtime.program),
            "install it where any user may run it, such as /usr/local/bin",
        ),
        None => error,
    };

    let (started, complaints) = if runtime.is_gvisor {
        let verb: &[&str] = if spec.restores { &["restore", "--image-path", MEMORY] } else { &["run"] };
        let Process { stdin, stdout, stderr, .. } =
            stage.spawn(runtime.command(verb, true), false).await.map_err(unusable)?;
        let tunnel = Tunnel::new(stage.clone(), stdin.ok_or(Error::Stopped)?, stdout);
        let Spec { network, limits, replaceable_init, .. } = *spec;
        let started = tunnel.start(Spec { network, limits, replaceable_init, ..Spec::default() }).await;
        (started.map(|()| Guest::Far(Box::new(tunnel), memory)), stderr)
    } else {
        let (ours, theirs) = Channel::open()?;
        let command = runtime.command(&["run", "--detach", "--no-new-keyring"], false);
        let Process { stderr, .. } = stage.spawn_with_input(command, theirs).await.map_err(unusable)?;
        let guest = Control(ours);
        let started = guest.build(&Plan { spec: spec.clone(), stage: None }, cgroups).await;
        (started.map(|_| Guest::Near(Arc::new(guest))), stderr)
    };
    match (started, complaints) {
        (Err(Error::Stopped), Some(complaints)) => {
            let verb = if spec.restores { "restore" } else { "start" };
            Err(runtime.failed(verb, complaint(complaints, LONGEST_TO_COMPLAIN).await))
        }
        (started, complaints) => {
            // A runtime that found the pipe closed or full would die or hang.
            complaints
                .map(|mut pipe| tokio::spawn(async move { tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await }));
            Ok((started?, sockets))
        }
    }
}

async fn complaint(output: Output, patience: Duration) -> String {
    let mut bytes = Vec::new();
    // Whatever has arrived will do.
    let _ = timeout(patience, output.take(MAX_COMPLAINT).read_to_end(&mut bytes)).await;
    let text = String::from_utf8_lossy(&bytes);
    let shorten = |line: &str| match line.len() {
        length if length <= 3 * ENDS => line.to_owned(),
        length => {
            format!("{} … {}", &line[..line.floor_char_boundary(ENDS)], &line[line.ceil_char_boundary(length - ENDS)..])
        }
    };
    let lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
    let lines: Vec<_> = lines.take_while(|line| !line.starts_with("goroutine ")).take(2).map(shorten).collect();
    if lines.is_empty() { "it ended without a word, as it does when memory runs out".into() } else { lines.join("; ") }
}

impl Runtime {
    fn command(&self, verb: &[&str], stdin: bool) -> Command {
        // The tree is shared because the server changes and reads it. The relay needs a raw socket to set its rules.
        let gvisor = ["--network=none", "--ignore-cgroups", "--file-access=shared", "--overlay2=none", "--net-raw"];
        let (program, state) = (self.program.display().to_string(), format!("--root={BUNDLE}/state"));
        let own = gvisor.into_iter().filter(|_| self.is_gvisor).chain([&*state]).chain(verb.iter().copied());
        let argv = [program].into_iter().chain(self.args.clone()).chain(own.chain([NAME]).map(String::from)).collect();
        Command { argv, env: Vec::new(), cwd: BUNDLE.into(), stdio: Stdio::Pipes { stdin, merge_stderr: false } }
    }

    fn failed(&self, verb: &str, cause: String) -> Error {
        Error::System { action: format!("{verb} the sandbox with {}", self.program.display()), cause }
    }
}

/// The container's root user is the stage's only one. The guest makes that `agent` in a user namespace of its own.
fn config(runtime: &Runtime, spec: &Spec, mut args: Vec<String>) -> String {
    let mut mounts = vec![json!({"destination": "/proc", "type": "proc", "source": "proc"})];
    let capabilities: &[&str] = if runtime.is_gvisor {
        args.push(GVISOR_GUEST.into());
        // Otherwise gVisor puts a /tmp of its own there.
        let source = Path::new(BUNDLE).join(TMP);
        mounts.push(json!({"destination": "/tmp", "type": "bind", "source": source, "options": ["rbind"]}));
        let options = ["mode=1777", "size=1073741824"];
        mounts.push(json!({"destination": "/dev/shm", "type": "tmpfs", "source": "tmpfs", "options": options}));
        &[
            "CAP_SYS_ADMIN",
            "CAP_SETUID",
            "CAP_SETFCAP",
            "CAP_KILL",
            "CAP_NET_ADMIN",
            "CAP_NET_RAW",
            "CAP_NET_BIND_SERVICE",
        ]
    } else {
        args.push(CONTAINER_GUEST.into());
        &["CAP_SETFCAP"]
    };
    let ids = json!([{"containerID": 0, "hostID": AGENT_ID, "size": 1}]);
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
            "noNewPrivileges": true,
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

impl Memory {
    /// A checkpoint maps files by name, and gVisor does not notice if they have changed since.
    fn prepare(runtime: &Runtime, spec: &Spec, program: &Program) -> Result<Self, Error> {
        // Installing or upgrading a library rewrites this.
        let host = spec.image.is_none().then_some(Path::new("/etc/ld.so.cache"));
        let files = program.files.iter().map(|(path, _)| path.as_path()).chain([runtime.program.as_path()]).chain(host);
        let stamps: Vec<_> =
            files.map(|path| fs::metadata(path).map(|file| (file.size(), file.mtime())).ok()).collect();
        let made_with = format!("{stamps:?}");
        if let Some(folder) = &spec.memory {
            let (uid, gid) = host_owner();
            chown(folder, Some(uid), Some(gid)).context(format_args!("hand {folder:?} to the sandbox"))?;
            if spec.restores && fs::read_to_string(folder.join(MADE_WITH)).ok().as_ref() != Some(&made_with) {
                let cause = "ax, the runtime or the host's libraries have changed since the checkpoint";
                return Err(runtime.failed("restore", cause.into()));
            }
        }
        Ok(Self { runtime: runtime.clone(), folder: spec.memory.clone(), made_with })
    }

    /// The folder must be empty. Whether this works or not, it ends the guest.
    pub(crate) async fn write(&self, stage: &Control) -> Result<(), Error> {
        let failed = |cause: String| self.runtime.failed("checkpoint", cause);
        let folder = self.folder.as_ref().ok_or_else(|| failed("it has no folder for its memory".into()))?;
        let command = self.runtime.command(&["checkpoint", "--image-path", MEMORY], false);
        let Process { stdout: _open, stderr, handle, .. } = stage.spawn(command, false).await?;
        let cause = complaint(stderr.ok_or(Error::Stopped)?, Duration::MAX).await;
        if handle.wait().await? != 0 {
            return Err(failed(cause));
        }
        let note = fs::File::create_new(folder.join(MADE_WITH));
        note.and_then(|mut note| note.write_all(self.made_with.as_bytes())).context("write a checkpoint")
    }
}

/// gVisor counts processes itself, and its own threads are not the sandbox's.
pub(crate) fn cgroups(names: &Names, spec: &Spec) -> Result<Cgroups, Error> {
    spec.limits.check()?;
    let is_gvisor = spec.runtime.as_ref().is_some_and(|runtime| runtime.is_gvisor);
    Cgroups::create(names, &Limits { pids: spec.limits.pids.filter(|_| !is_gvisor), ..spec.limits })
}
