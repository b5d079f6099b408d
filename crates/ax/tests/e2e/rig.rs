//! The real binary, with a folder and a local server of its own.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};
use std::{fs, thread};

use ax_scripted::S3Server;
use ax_scripted::stores::Database;
use rustix::process::{Pid, Signal, geteuid, kill_process};
use serde_json::Value;
use tempfile::TempDir;

/// Only turns a hang into a failure. `AX_TEST_PATIENCE`, in seconds, shortens the wait for one.
pub(crate) static PATIENCE: LazyLock<Duration> = LazyLock::new(|| {
    Duration::from_secs(std::env::var("AX_TEST_PATIENCE").map_or(120, |seconds| seconds.parse().unwrap()))
});
/// Has no account, and owns nothing on the host.
const OTHER_USER: u32 = 42_424;

pub(crate) struct Rig {
    /// All that commands get of an environment.
    pub(crate) env: Vec<(&'static str, String)>,
    /// Holds `work`, where commands start, and `home`, which is `AX_HOME`.
    pub(crate) folder: TempDir,
    /// The bytes of heap and stack that each command may have, and so the server that it starts.
    pub(crate) memory_cap: Option<u64>,
    program: PathBuf,
    user: Option<u32>,
    config: Option<PathBuf>,
    /// Under `scripts/on-postgres`, what holds the log.
    database: Option<Database>,
}

/// A command that has ended. The texts lack their trailing white space.
#[derive(Debug)]
pub(crate) struct Done {
    pub(crate) code: i32,
    pub(crate) out: String,
    pub(crate) err: String,
}

impl Rig {
    /// On SQLite and a folder or, under `scripts/on-postgres`, on PostgreSQL and S3.
    pub(crate) fn new() -> Self {
        let mut rig = Self::on_sqlite();
        rig.database = Database::create();
        if rig.database.is_some() {
            rig.env.extend(S3Server::ENV.map(|(name, value)| (name, value.into())));
            rig.configure("{}");
        }
        rig
    }

    /// For a test that chooses the stores itself, or that is about an ax.yaml which was only found and so can name none.
    pub(crate) fn on_sqlite() -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("work")).unwrap();
        let home = folder.path().join("home").display().to_string();
        let env = vec![("AX_HOME", home), ("PATH", "/usr/local/bin:/usr/bin:/bin".into())];
        let program = env!("CARGO_BIN_EXE_ax").into();
        Self { env, folder, memory_cap: None, program, user: None, config: None, database: None }
    }

    /// A rig for the user who runs the tests and, where that is root, one for an ordinary user too.
    pub(crate) fn for_each_user() -> Vec<Self> {
        let other = geteuid().is_root().then(|| {
            let mut rig = Self::new();
            // The build folder may be closed to that user. A copy by this process could be open in another's child.
            let copy = rig.folder.path().join("ax");
            assert!(Command::new("cp").arg(&rig.program).arg(&copy).status().unwrap().success());
            for path in [rig.folder.path(), &rig.work()] {
                std::os::unix::fs::chown(path, Some(OTHER_USER), Some(OTHER_USER)).unwrap();
            }
            (rig.program, rig.user) = (copy, Some(OTHER_USER));
            rig
        });
        [Self::new()].into_iter().chain(other).collect()
    }

    pub(crate) fn work(&self) -> PathBuf {
        self.folder.path().join("work")
    }

    pub(crate) fn home(&self) -> PathBuf {
        self.folder.path().join("home")
    }

    /// What ax adds to each command that it suggests.
    pub(crate) fn config_flag(&self) -> String {
        self.config.as_ref().map(|config| format!(" --config {}", config.display())).unwrap_or_default()
    }

    /// The folder of the server that commands talk to.
    pub(crate) fn server_folder(&self) -> PathBuf {
        let Some(config) = &self.config else { return self.home() };
        let hash = blake3::hash(config.canonicalize().unwrap().as_os_str().as_encoded_bytes());
        self.home().join("configs").join(&hash.to_hex()[..16])
    }

    /// Whether the server has no sandbox's folder. The cache of a bucket does not count.
    pub(crate) fn is_scratch_empty(&self) -> bool {
        fs::read_dir(self.server_folder().join("scratch"))
            .unwrap()
            .all(|entry| entry.unwrap().file_name() == "snapshots")
    }

    /// Whether any snapshot is stored. A bucket is collected only every few minutes, so there this asks for a collection.
    pub(crate) fn has_snapshots(&self) -> bool {
        let Some(database) = &self.database else {
            return !crate::manifests::contents(&self.server_folder().join("snapshots/packs")).is_empty();
        };
        self.ax(&["gc", "-A"]);
        database.query("SELECT count(*) FROM ax.packs") != "0"
    }

    /// Writes a file below `work`.
    pub(crate) fn write(&self, path: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.work().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    /// Writes the ax.yaml that every later command is given with `--config`.
    pub(crate) fn configure(&mut self, yaml: &str) {
        let stores = self.database.iter().flat_map(|database| database.sections.as_object().unwrap().clone());
        let yaml = match serde_json::from_str(yaml) {
            Ok(Value::Object(own)) => Value::from_iter(stores.chain(own)).to_string(),
            _ => stores.fold(yaml.to_owned(), |yaml, (key, section)| format!("{yaml}\n{key}: {section}")),
        };
        fs::write(self.config.insert(self.folder.path().join("ax.yaml")), yaml).unwrap();
    }

    pub(crate) fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.program);
        if let Some(cap) = self.memory_cap {
            command = Command::new("prlimit");
            command.arg(format!("--data={cap}")).arg(&self.program);
        }
        if let Some(config) =
            self.config.as_ref().filter(|_| !arguments.iter().any(|word| ["--server", "--config"].contains(word)))
        {
            command.arg("--config").arg(config);
        }
        command.args(arguments).current_dir(self.work()).env_clear().envs(self.env.clone());
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        if let Some(user) = self.user {
            command.uid(user).gid(user);
        }
        command
    }

    pub(crate) fn spawn(&self, arguments: &[&str]) -> Child {
        self.command(arguments).spawn().unwrap()
    }

    pub(crate) fn run(&self, arguments: &[&str]) -> Done {
        finish(self.spawn(arguments))
    }

    pub(crate) fn run_with_input(&self, arguments: &[&str], input: impl Into<Vec<u8>>) -> Done {
        let mut child = self.command(arguments).stdin(Stdio::piped()).spawn().unwrap();
        let (mut stdin, input) = (child.stdin.take().unwrap(), input.into());
        thread::spawn(move || stdin.write_all(&input));
        finish(child)
    }

    /// The output of a command that must succeed.
    #[track_caller]
    pub(crate) fn ax(&self, arguments: &[&str]) -> String {
        let done = self.run(arguments);
        assert_eq!(done.code, 0, "{arguments:?}: {}\n{}", done.out, done.err);
        done.out
    }

    /// The errors of a command that must fail.
    #[track_caller]
    pub(crate) fn refused(&self, arguments: &[&str]) -> String {
        let done = self.run(arguments);
        assert_ne!(done.code, 0, "{arguments:?}: {}\n{}", done.out, done.err);
        done.err
    }

    #[track_caller]
    pub(crate) fn json(&self, arguments: &[&str]) -> Value {
        serde_json::from_str(&self.ax(&[arguments, &["-o", "json"]].concat())).unwrap()
    }

    #[track_caller]
    pub(crate) fn status(&self, run: &str) -> Value {
        self.json(&["get", run])["status"].take()
    }

    #[track_caller]
    pub(crate) fn log(&self, run: &str) -> Vec<Value> {
        self.ax(&["events", run, "-o", "json"]).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// The events of one type.
    #[track_caller]
    pub(crate) fn events(&self, run: &str, kind: &str) -> Vec<Value> {
        self.log(run).into_iter().filter(|event| event["type"] == kind).collect()
    }

    #[track_caller]
    pub(crate) fn until_printed(&self, run: &str, text: &str) {
        until(|| self.run(&["logs", run]).out.contains(text).then_some(()));
    }

    /// Starts `ax serve` on a free loopback port, and returns that as `HOST:PORT`. It stops with the rig.
    pub(crate) fn serve(&self) -> String {
        let mut server = self.spawn(&["serve", "--addr", "127.0.0.1:0"]);
        thread::spawn(move || {
            BufReader::new(server.stderr.take().unwrap())
                .lines()
                .map_while(Result::ok)
                .for_each(|line| eprintln!("{line}"));
            server.wait()
        });
        until(|| {
            let status: Value = serde_json::from_str(&self.run(&["daemon", "status", "-o", "json"]).out).ok()?;
            status["address"].as_str().filter(|address| !address.is_empty()).map(Into::into)
        })
    }

    #[track_caller]
    pub(crate) fn server_pid(&self) -> u32 {
        self.json(&["daemon", "status"])["pid"].as_u64().unwrap().try_into().unwrap()
    }

    /// `kill -9` of the server.
    #[track_caller]
    pub(crate) fn crash(&self) {
        let pid = self.server_pid();
        signal(pid, Signal::KILL);
        until(|| fs::read_link(format!("/proc/{pid}/exe")).is_err().then_some(()));
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.run(&["daemon", "stop"]);
    }
}

pub(crate) fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid.try_into().unwrap()).unwrap(), signal).unwrap();
}

/// Waits for a command. One that a signal ended has the code that a shell gives it.
pub(crate) fn finish(child: Child) -> Done {
    let (pid, (sender, receiver)) = (child.id(), std::sync::mpsc::channel());
    thread::spawn(move || sender.send(child.wait_with_output()));
    let Ok(output) = receiver.recv_timeout(*PATIENCE) else {
        let command = fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default().replace('\0', " ");
        signal(pid, Signal::KILL);
        panic!("{command}hung: {:?}", receiver.recv_timeout(Duration::from_secs(1)));
    };
    let (output, text) = (output.unwrap(), |bytes: &[u8]| String::from_utf8_lossy(bytes).trim_end().to_owned());
    let code = output.status.code().unwrap_or_else(|| 128 + output.status.signal().unwrap());
    Done { code, out: text(&output.stdout), err: text(&output.stderr) }
}

#[track_caller]
pub(crate) fn until<T>(mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(start.elapsed() < *PATIENCE, "the condition never held");
        thread::sleep(Duration::from_millis(25));
    }
}

/// A path in the repository, such as what `scripts/test-tools` installed under `.cache`.
#[track_caller]
pub(crate) fn repository(path: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap().join(path);
    assert!(path.exists(), "{} is missing; scripts/test installs what the tests need", path.display());
    path
}

/// Whether any process on the host has `marker` in its command line.
pub(crate) fn is_running(marker: &str) -> bool {
    let mut lines =
        fs::read_dir("/proc").unwrap().filter_map(|entry| fs::read(entry.ok()?.path().join("cmdline")).ok());
    lines.any(|line| String::from_utf8_lossy(&line).contains(marker))
}
