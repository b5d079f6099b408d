//! Finds the user's own server, starts it on demand and stops it.

use std::fs::{File, TryLockError};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ax_config::home::Home;
use ax_config::{Config, SKILLS_DIR};
use ax_core::model::Provider;
use ax_proto::v1::{Credentials, HelloRequest, HelloResponse, StopRequest};
use rustix::process::{Pid, test_kill_process};
use tokio::io::AsyncReadExt;
use tokio::process::Command;
use tokio::time::{sleep, timeout};

use super::{Client, Server, Stub, address};
use crate::status::{is_broken, is_stopping};

pub(crate) const VERSION: &str = env!("CARGO_PKG_VERSION");
/// A server that has just been given thousands of Tasks can be slow to answer on a busy machine.
const HELLO_TIMEOUT: Duration = Duration::from_secs(120);
/// How many times a command starts or replaces the local server before it gives up.
const MAX_STARTS: usize = 5;

/// A local server that has answered `Hello`.
pub(crate) struct RunningServer {
    stub: Stub,
    pub(crate) hello: HelloResponse,
}

pub(crate) fn config(home: &Home) -> Result<Config> {
    Ok(home.config.as_deref().map(Config::load).transpose()?.unwrap_or_default())
}

pub(crate) fn credentials(home: &Home) -> Credentials {
    // An invalid ax.yaml is reported by the code that needs the rest of it.
    let named = if home.confirmed { config(home).unwrap_or_default() } else { Config::default() };
    let names = Provider::ALL
        .into_iter()
        .flat_map(|provider| provider.key_variables().iter().copied().chain([provider.base_url_variable()]));
    let set = |name: &str| Some((name.into(), std::env::var(name).ok().filter(|value| !value.is_empty())?));
    // The path is made absolute, because the server has another working folder.
    let skills = set(SKILLS_DIR).and_then(|(name, path): (String, String)| {
        Some((name, std::path::absolute(path).ok()?.into_os_string().into_string().ok()?))
    });
    let variables = names.filter_map(set).chain(named.variables().filter_map(set)).chain(skills).collect();
    Credentials { variables, config_confirmed: home.confirmed }
}

/// Connects to a server of this version, which it starts if need be.
pub(super) async fn connect(home: &Home) -> Result<Stub> {
    let say_hello = async || say_hello(home, Some(credentials(home))).await;
    if let Some(server) = say_hello().await?.filter(|server| server.hello.version == VERSION) {
        return Ok(server.stub);
    }
    let lock = open(&home.folder.join("start.lock"))?;
    let _only_starter = tokio::task::spawn_blocking(move || lock.lock().map(|()| lock)).await??;
    for _ in 0..MAX_STARTS {
        match say_hello().await? {
            None if super::systemd::start_if_installed(home).await => {}
            None => start(home).await?,
            Some(server) if server.hello.version == VERSION => return Ok(server.stub),
            Some(server) if server.hello.on_demand && server.hello.active_runs == 0 => server.stop(home).await?,
            Some(RunningServer { hello, .. }) => {
                let state =
                    if hello.on_demand { "has runs at work" } else { "was started with `ax serve` or by systemd" };
                bail!(
                    "this is ax {VERSION}, but the local server (pid {}) is ax {} and {state}: stop it with \
                     `ax daemon stop`, and unfinished runs go on under the new one",
                    hello.pid,
                    hello.version
                );
            }
        }
    }
    bail!("the local server keeps going away; see {}", home.server_messages().display())
}

impl Client {
    /// Returns a connection that has just answered. It starts no server, so polling with it does not undo `ax daemon
    /// stop`.
    pub(crate) async fn stub_if_running(&self) -> Result<Stub> {
        let Server::Local(home) = &self.server else {
            self.call(async |ax| ax.hello(HelloRequest::default()).await).await?;
            return self.stub().await;
        };
        let known = self.stub.lock().await.clone();
        if let Some(mut stub) = known
            && stub.hello(HelloRequest::default()).await.is_ok()
        {
            return Ok(stub);
        }
        let server = say_hello(home, Some(credentials(home))).await?;
        let server = server.context("the local server is not running; start it with `ax daemon start`")?;
        Ok(self.stub.lock().await.insert(server.stub).clone())
    }
}

/// Sends `Hello` to the local server. Returns `None` if no server runs, or if it is stopping.
pub(crate) async fn say_hello(home: &Home, credentials: Option<Credentials>) -> Result<Option<RunningServer>> {
    use io::ErrorKind::{ConnectionRefused, ConnectionReset, NotFound};
    let socket = match home.with_socket(|path| UnixStream::connect(path)) {
        Err(error) if matches!(error.kind(), NotFound | ConnectionRefused | ConnectionReset) => return Ok(None),
        result => result.with_context(|| format!("cannot connect to {}", home.socket().display()))?,
    };
    let Ok(mut stub) = address::over_socket(socket).await else { return Ok(None) };
    let answer = timeout(HELLO_TIMEOUT, stub.hello(HelloRequest { credentials }))
        .await
        .ok()
        .with_context(|| format!("the local server does not answer; see {}", home.server_messages().display()))?;
    match answer {
        Ok(hello) => Ok(Some(RunningServer { stub, hello: hello.into_inner() })),
        Err(status) if is_broken(&status) || is_stopping(&status) => Ok(None),
        Err(status) => Err(status.into()),
    }
}

impl RunningServer {
    /// Stops the server, and returns once it has released the lock on its folder.
    pub(crate) async fn stop(self, home: &Home) -> Result<()> {
        let Self { mut stub, hello } = self;
        match stub.stop(StopRequest {}).await {
            Err(status) if !is_broken(&status) && !is_stopping(&status) => return Err(status.into()),
            _ => drop(stub),
        }
        let lock = open(&home.server_lock())?;
        let pid = hello.pid.try_into().ok().and_then(Pid::from_raw);
        // A blocking lock could end up waiting for the next server, which another command may start at any time.
        while matches!(lock.try_lock(), Err(TryLockError::WouldBlock))
            && pid.is_some_and(|pid| test_kill_process(pid).is_ok())
        {
            sleep(Duration::from_millis(5)).await;
        }
        Ok(())
    }
}

async fn start(home: &Home) -> Result<()> {
    ensure!(cfg!(target_os = "linux"), "a server needs Linux: name one with --server or AX_SERVER");
    let mut messages = open(&home.server_messages())?;
    let earlier = messages.seek(SeekFrom::End(0))?;
    let mut command = Command::new(std::env::current_exe().context("cannot find the ax binary")?);
    command.args(["serve", "--on-demand"]).env("AX_HOME", &home.root);
    // Only a file that the user named is passed, because naming it marks it as trusted. The server finds ./ax.yaml by
    // itself.
    if let Some(config) = home.config.as_ref().filter(|_| home.confirmed) {
        command.arg("--config").arg(config);
    }
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(open(&home.server_messages())?);
    let mut server = command.spawn().context("cannot start the local server")?;
    let mut stdout = server.stdout.take().context("the local server has no output")?;

    let mut line = [0; b"ready\n".len()];
    let ready = tokio::select! {
        read = stdout.read_exact(&mut line) => read.is_ok(),
        () = other_server(home, server.id()) => return Ok(server.kill().await?),
    };
    if ready {
        // Without a wait, a server that dies would stay a zombie for as long as this command runs.
        tokio::spawn(async move { server.wait().await });
        return Ok(());
    }
    let status = server.wait().await?;
    messages.seek(SeekFrom::Start(earlier))?;
    match io::read_to_string(messages)?.trim() {
        "" => bail!("the local server did not start ({status})"),
        written => bail!("the local server did not start: {}", written.trim_start_matches("Error: ")),
    }
}

/// Returns once a server other than `ours` answers. Ours would then wait for that server's lock for ever.
async fn other_server(home: &Home, ours: Option<u32>) {
    loop {
        sleep(Duration::from_millis(250)).await;
        if matches!(say_hello(home, None).await, Ok(Some(server)) if Some(server.hello.pid) != ours) {
            return;
        }
    }
}

fn open(path: &Path) -> Result<File> {
    let file = File::options().read(true).append(true).create(true).mode(0o600).open(path);
    file.with_context(|| format!("cannot open {}", path.display()))
}

/// Says so if the user may have meant the server of an `ax.yaml`, and has not named it.
pub(crate) fn note_other_servers(home: &Home) {
    if home.config.is_none() && home.root.join("configs").is_dir() {
        crate::output::note!(
            "This is about the server without an ax.yaml. Each ax.yaml has its own; name it with --config."
        );
    }
}
