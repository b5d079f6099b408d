//! A server whose resolver and trusted roots lead to one site on loopback.

use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use ax_scripted::{Nameserver, Site};
use serde_json::Value;
use tempfile::TempDir;

/// Only turns a hang into a failure.
const PATIENCE: Duration = Duration::from_secs(60);

pub(super) struct Rig {
    pub(super) site: Site,
    pub(super) nameserver: Nameserver,
    pub(super) env: Vec<(&'static str, String)>,
    pub(super) folder: TempDir,
}

impl Rig {
    pub(super) fn new() -> Self {
        let (site, nameserver, folder) = (Site::start(), Nameserver::start(), tempfile::tempdir().unwrap());
        fs::create_dir(folder.path().join("work")).unwrap();
        fs::write(folder.path().join("root.pem"), &site.root_pem).unwrap();
        fs::write(folder.path().join("ax.yaml"), format!("egress: {{nameserver: \"{}\"}}", nameserver.address))
            .unwrap();
        Self { site, nameserver, env: Vec::new(), folder }
    }

    /// In `arguments`, `$A` and `$B` are two names of the site, with its port.
    pub(super) fn spawn(&self, arguments: &[&str]) -> Child {
        let (folder, port) = (self.folder.path(), self.site.port);
        let fill = |text: &&str| {
            text.replace("$A", &format!("a.site.test:{port}")).replace("$B", &format!("b.site.test:{port}"))
        };
        let mut command = Command::new(env!("CARGO_BIN_EXE_ax"));
        command
            .arg("--config")
            .arg(folder.join("ax.yaml"))
            .args(arguments.iter().map(fill))
            .current_dir(folder.join("work"));
        command.env_clear().env("AX_HOME", folder.join("home")).env("SSL_CERT_FILE", folder.join("root.pem"));
        command
            .envs(self.env.clone())
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    }

    /// The output of a command that must succeed.
    #[track_caller]
    pub(super) fn ax(&self, arguments: &[&str]) -> String {
        let (code, out, err) = finish(self.spawn(arguments));
        assert_eq!(code, 0, "{arguments:?}: {out}\n{err}");
        out
    }

    pub(super) fn events(&self, run: &str, kind: &str) -> Vec<Value> {
        let lines = self.ax(&["events", run, "-o", "json"]);
        let events = lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        events.filter(|event| event["type"] == kind).collect()
    }

    pub(super) fn crash(&self) {
        let status: Value = serde_json::from_str(&self.ax(&["daemon", "status", "-o", "json"])).unwrap();
        let pid = rustix::process::Pid::from_raw(status["pid"].as_i64().unwrap().try_into().unwrap()).unwrap();
        rustix::process::kill_process(pid, rustix::process::Signal::KILL).unwrap();
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        finish(self.spawn(&["daemon", "stop"]));
    }
}

/// The exit code, the output and the errors.
pub(super) fn finish(child: Child) -> (i32, String, String) {
    let output = child.wait_with_output().unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim_end().to_owned();
    (output.status.code().unwrap(), text(&output.stdout), text(&output.stderr))
}

#[track_caller]
pub(super) fn until<T>(mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(start.elapsed() < PATIENCE, "the condition never held");
        thread::sleep(Duration::from_millis(10));
    }
}
