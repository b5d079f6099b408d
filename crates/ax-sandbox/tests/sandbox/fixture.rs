//! Folders, sandboxes and commands as a server would make them.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, lchown};
use std::path::{Path, PathBuf};
use std::time::Duration;

use ax_core::owner::Accounts;
use ax_sandbox::{
    Command, HOME, Launcher, Output, Process, Runtime, Sandbox, Spec, Stdio, Users, Volume, host_owner, id_map,
};
use tempfile::TempDir;
use tokio::io::AsyncReadExt;

/// The OCI runtime whose path is in `AX_TEST_RUNTIME`.
pub(crate) fn runtime() -> Option<Runtime> {
    let program = PathBuf::from(std::env::var_os("AX_TEST_RUNTIME")?);
    Some(Runtime { is_gvisor: program.ends_with("runsc"), program, args: Vec::new() })
}

pub(crate) fn is_gvisor() -> bool {
    runtime().is_some_and(|runtime| runtime.is_gvisor)
}

/// A private folder, with a path inside that would break mount options.
pub(crate) struct Host {
    pub(crate) launcher: Launcher,
    pub(crate) path: PathBuf,
    _root: TempDir,
}

impl Host {
    pub(crate) fn new() -> Self {
        let root = tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempdir().unwrap();
        let path = root.path().join("a, b:c=d\\").join("long".repeat(60)).join("er".repeat(100));
        fs::create_dir_all(&path).unwrap();
        Self { launcher: Launcher::with_name(path.to_str().unwrap()), path, _root: root }
    }

    /// A new folder with these files, all owned by the sandboxes' user.
    pub(crate) fn folder(&self, files: &[(&str, &str)]) -> PathBuf {
        let folder = tempfile::tempdir_in(&self.path).unwrap().keep();
        give(&folder);
        for (name, text) in files {
            let path = folder.join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(&path, text).unwrap();
            path.ancestors().take_while(|path| *path != folder).for_each(give);
        }
        folder
    }

    pub(crate) fn overlay(&self, path: &str, files: &[(&str, &str)]) -> Volume {
        Volume { path: path.into(), lowers: vec![self.folder(files)], upper: self.folder(&[]) }
    }

    pub(crate) fn spec(&self) -> Spec {
        Spec { dir: self.folder(&[]), hostname: "box".into(), runtime: runtime(), ..Spec::default() }
    }

    /// A sandbox with root and `user`, on the host's system.
    pub(crate) fn spec_for(&self, user: &str) -> Spec {
        let account = Accounts::default().find_or_invent(user).unwrap();
        let users = Users { account, on_host_system: true, has_single_id: id_map().is_single() };
        let (lower, upper) = (self.folder(&[("home/agent/.keep", "")]), self.folder(&[]));
        fs::set_permissions(&upper, Permissions::from_mode(0o755)).unwrap();
        Spec { users: Some(users), root_lowers: vec![lower], image_upper: Some(upper), ..self.spec() }
    }

    pub(crate) async fn start(&self, spec: Spec) -> Sandbox {
        self.launcher.start(spec).await.unwrap()
    }

    pub(crate) async fn sandbox(&self) -> Sandbox {
        self.start(self.spec()).await
    }
}

pub(crate) fn give(path: &Path) {
    let (uid, gid) = host_owner();
    lchown(path, Some(uid), Some(gid)).unwrap();
}

pub(crate) fn command(argv: &[&str]) -> Command {
    Command {
        argv: argv.iter().map(ToString::to_string).collect(),
        env: Vec::new(),
        cwd: HOME.into(),
        user: String::new(),
        stdio: Stdio::Pipes { stdin: false, merge_stderr: true },
    }
}

pub(crate) fn shell(script: &str) -> Command {
    command(&["sh", "-ec", script])
}

pub(crate) async fn read_all(output: &mut Output) -> String {
    let mut text = String::new();
    output.read_to_string(&mut text).await.unwrap();
    text
}

pub(crate) async fn read_until(output: &mut Output, end: &str) {
    let mut seen = Vec::new();
    while !seen.ends_with(end.as_bytes()) {
        let byte = output.read_u8().await;
        seen.push(byte.unwrap_or_else(|_| panic!("no {end:?} in {:?}", String::from_utf8_lossy(&seen))));
    }
}

pub(crate) async fn finish(mut process: Process) -> (i32, String) {
    let text = read_all(&mut process.stdout).await;
    (process.handle.wait().await.unwrap(), text)
}

/// The output of a command that must succeed.
pub(crate) async fn output(sandbox: &Sandbox, command: Command) -> String {
    let (code, text) = finish(sandbox.spawn(command).await.unwrap()).await;
    assert_eq!(code, 0, "{text}");
    text.trim_end().into()
}

pub(crate) async fn sh(sandbox: &Sandbox, script: &str) -> String {
    output(sandbox, shell(script)).await
}

pub(crate) async fn sh_as(sandbox: &Sandbox, user: &str, script: &str) -> String {
    output(sandbox, Command { user: user.into(), ..shell(script) }).await
}

pub(crate) async fn python(sandbox: &Sandbox, program: &str) -> String {
    output(sandbox, command(&["python3", "-c", program])).await
}

pub(crate) async fn until(mut condition: impl AsyncFnMut() -> bool) {
    while !condition().await {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}
