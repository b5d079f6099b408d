//! What a sandbox is made of, and what runs in it.

use std::path::{Component, Path, PathBuf, absolute};

use ax_core::owner::Account;
use serde::{Deserialize, Serialize};

use crate::error::{Context, Error};

/// The home folder of the user `agent`.
pub const HOME: &str = "/home/agent";
/// Where a sandbox with [`Users::on_host_system`] has `sudo`.
pub const SUDO_FOLDER: &str = "/run/ax/bin";
pub(crate) const USER: &str = "agent";
/// The uid and gid of `agent`, and of every PID 1 in its own user namespace.
pub(crate) const AGENT_ID: u32 = 1000;
/// This is enough for any build, and it contains a fork bomb where there is no cgroup.
pub(crate) const DEFAULT_PIDS: u64 = 4096;
/// Each is a symlink into `/usr` on most hosts, and a folder on older ones.
pub(crate) const USR_SIBLINGS: [&str; 6] = ["/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32"];
const MAX_HOSTNAME: usize = 64;

/// A sandbox. `/tmp` and [`HOME`] are private folders in `dir`, unless a volume has that path.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Spec {
    /// An existing scratch folder for this sandbox alone, on the same mount as the volumes' upper folders. It is
    /// handed to [`host_owner`](crate::host_owner). The caller removes it once the sandbox has stopped.
    pub dir: PathBuf,
    /// The name is cut to the kernel's 64 bytes. An empty one means `sandbox`.
    pub hostname: String,
    pub volumes: Vec<Volume>,
    /// Host files or folders, shown read-only at the same path.
    pub mounts: Vec<PathBuf>,
    /// Host folders that look empty even where they lie below `/usr` or a mount.
    pub hidden: Vec<PathBuf>,
    /// Small text files to put into the root, outside every volume.
    pub files: Vec<(PathBuf, String)>,
    /// Small text files to show, read-only, in place of files in `mounts`.
    pub covers: Vec<(PathBuf, String)>,
    /// The path of the entry in `files` whose PEM certificates are added to the trust stores of the system and of Java.
    pub authorities: Option<PathBuf>,
    /// Sends all TCP and DNS traffic to the sockets of [`Sandbox::take_egress`](crate::Sandbox::take_egress).
    pub network: bool,
    /// The layers of an image, like a [`Volume`]'s lower folders. If there are any, they take the place of the host's
    /// `/usr`, as the starting content of a writable root.
    pub image: Vec<PathBuf>,
    /// More lower folders of the writable root, which lie on the image's and hold a run's earlier changes.
    pub root_lowers: Vec<PathBuf>,
    /// The upper folder of the image's overlay, like a [`Volume`]'s. The default is a new folder in `dir`.
    pub image_upper: Option<PathBuf>,
    /// Without this, the only user is `agent`, who has no capabilities.
    pub users: Option<Users>,
    pub limits: Limits,
    /// Prepares for [`Sandbox::replace_init`](crate::Sandbox::replace_init).
    pub replaceable_init: bool,
    /// The OCI runtime, or `None` for a native sandbox.
    pub runtime: Option<Runtime>,
    /// An existing folder for [`Sandbox::checkpoint`](crate::Sandbox::checkpoint). It is handed over like `dir`.
    pub memory: Option<PathBuf>,
    /// Starts from the checkpoint in `memory`. The rest of the spec, and the files, must be as they were then.
    pub restores: bool,
}

/// Gives a sandbox root and other users, whose files have the ids of [`id_map`](crate::id_map), and a writable `/`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Users {
    /// Who runs the commands that name no user.
    pub account: Account,
    /// Shows the host's `/usr` read-only, and adds `account` to `/etc/passwd`. [`Spec::image`] is then no whole system.
    pub on_host_system: bool,
    /// Whether [`id_map`](crate::id_map) has one id only. Every file then seems to be its reader's, and calls that would
    /// change an owner or a process's ids report success and do nothing.
    pub has_single_id: bool,
}

/// An OCI runtime that can run without root.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Runtime {
    /// An absolute path outside `/tmp`, which [`host_owner`](crate::host_owner) may execute.
    pub program: PathBuf,
    /// The flags that come before the verb.
    pub args: Vec<String>,
    /// A runtime that is not gVisor has runc's command line, and makes containers on the host's kernel.
    pub is_gvisor: bool,
}

/// What all commands of a sandbox may use together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    /// Thousandths of a core.
    pub cpu_millis: Option<u64>,
    /// This includes swap and `/dev/shm`.
    pub memory_bytes: Option<u64>,
    /// The number of processes and threads, which is 4096 by default.
    pub pids: Option<u64>,
    /// The size of any one file. A process that writes past it gets SIGXFSZ.
    pub file_bytes: Option<u64>,
}

impl Limits {
    pub(crate) fn check(&self) -> Result<(), Error> {
        let limits = [("cpu", self.cpu_millis), ("memory", self.memory_bytes), ("pids", self.pids)];
        match limits.into_iter().find(|(_, limit)| *limit == Some(0)) {
            Some((name, _)) => Err(Error::ZeroLimit { name: name.into() }),
            None => Ok(()),
        }
    }
}

/// A writable folder. Its host folders exist and belong to [`host_owner`](crate::host_owner).
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Volume {
    /// Where it appears inside. Volumes may nest.
    pub path: PathBuf,
    /// The starting content, topmost first, in the form of an overlay with `userxattr`. These folders are never written.
    /// None may be named twice, and the kernel takes 500. If there are any, `upper` is an overlay's upper folder.
    pub lowers: Vec<PathBuf>,
    /// Where writes go.
    pub upper: PathBuf,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Command {
    pub argv: Vec<String>,
    /// These variables add to or replace the defaults: `PATH`, `HOME`, `USER`, `LANG` and, on a terminal, `TERM`.
    pub env: Vec<(String, String)>,
    pub cwd: PathBuf,
    /// `NAME|UID[:GROUP|GID]`, which is looked up in the sandbox's own files. Empty means the sandbox's own user.
    pub user: String,
    pub stdio: Stdio,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Stdio {
    /// Without `stdin`, the command reads `/dev/null`.
    Pipes { stdin: bool, merge_stderr: bool },
    /// A controlling terminal from the sandbox's own devpts.
    Terminal { rows: u16, cols: u16 },
}

impl Spec {
    pub fn has_image(&self) -> bool {
        !self.image.is_empty()
    }

    /// Whether `/` can be written, and its changes go to `image_upper`.
    pub(crate) fn has_own_root(&self) -> bool {
        self.has_image() || self.users.is_some()
    }

    /// Whether `/usr` is the host's.
    pub(crate) fn shows_host_system(&self) -> bool {
        self.users.as_ref().map_or(!self.has_image(), |users| users.on_host_system)
    }

    /// Whether its users have ids of their own on the host.
    pub(crate) fn has_id_range(&self) -> bool {
        self.users.as_ref().is_some_and(|users| !users.has_single_id)
    }

    pub(crate) fn uses_gvisor(&self) -> bool {
        self.runtime.as_ref().is_some_and(|runtime| runtime.is_gvisor)
    }

    /// Refuses what cannot be built, and makes host paths independent of the server's working folder.
    pub(crate) fn checked(mut self) -> Result<Self, Error> {
        self.limits.check()?;
        let layers = self.volumes.iter_mut().flat_map(|volume| volume.lowers.iter_mut().chain([&mut volume.upper]));
        let of_root = self.image.iter_mut().chain(&mut self.root_lowers).chain(&mut self.image_upper);
        for path in layers.chain(of_root).chain(&mut self.hidden).chain([&mut self.dir]) {
            *path = absolute(&*path).context(format_args!("use the folder {path:?}"))?;
        }
        self.memory = self.memory.map(absolute).transpose().context("use the folder for checkpoints")?;
        if self.restores && !self.uses_gvisor() {
            return Err(Error::NoCheckpoints);
        }
        self.mounts.sort();
        self.mounts.dedup();
        let targets: Vec<_> = self.volumes.iter().map(|volume| &volume.path).chain(&self.mounts).collect();
        for (index, path) in targets.iter().enumerate() {
            check_target(path)?;
            if targets[..index].contains(path) {
                return Err(Error::bad_path(path, "two folders would lie there; give one of them another path"));
            }
        }
        self.hostname.truncate(self.hostname.floor_char_boundary(MAX_HOSTNAME));
        self.hostname = self.hostname.replace(|c: char| !c.is_ascii_alphanumeric() && !"._".contains(c), "-");
        if self.hostname.is_empty() {
            self.hostname = "sandbox".into();
        }
        Ok(self)
    }
}

fn check_target(path: &Path) -> Result<(), Error> {
    if !path.is_absolute() || path.components().any(|part| part == Component::ParentDir) {
        Err(Error::bad_path(path, "give an absolute path without \"..\""))
    } else if path.parent().is_none() || path.starts_with("/proc") || path == Path::new("/dev") {
        Err(Error::bad_path(path, "the sandbox has its own /, /proc and /dev; name another folder"))
    } else {
        Ok(())
    }
}
