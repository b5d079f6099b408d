//! What a host needs of the operating system. ax-sandbox provides it, and the engine's tests provide a fake.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use ax_core::owner::Account;
pub use ax_sandbox::{Afterwards, Checkpoint, Command, Egress, Error, Limits, Load, Spec, Waits};
use futures::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};

#[async_trait]
pub trait Backend: Send + Sync {
    /// Fails with the reason if this machine cannot enforce `limits`.
    async fn can_enforce(&self, limits: Limits) -> Result<(), Error>;

    async fn can_limit_memory(&self) -> bool;

    /// Starts a sandbox. Also returns the sockets for a gateway, if `spec` asks for a network.
    async fn start(&self, spec: Spec) -> Result<(Box<dyn Sandbox>, Option<Egress>), Error>;
}

/// How a process is started.
pub enum Launch {
    Spawn(Command),
    /// The command takes the place of PID 1.
    AsInit(Command),
    /// The command is there already, and a checkpoint has kept it by this name.
    Reattach(String),
}

pub type RootWork = Box<dyn FnOnce(BorrowedFd<'_>, &Account) + Send>;

/// The methods are those of [`ax_sandbox::Sandbox`].
#[async_trait]
pub trait Sandbox: Send + Sync {
    async fn launch(&self, launch: Launch) -> Result<Child, Error>;
    async fn listen(&self, port: u16) -> Result<TcpListener, Error>;
    async fn connect(&self, port: u16) -> Result<TcpStream, Error>;
    async fn load(&self) -> Result<Load, Error>;
    async fn waits(&self) -> Result<Waits, Error>;
    async fn heartbeat(&self, time: Duration) -> Result<(), Error>;
    async fn in_root(&self, user: &str, work: RootWork) -> Result<(), Error>;
    async fn open_root(&self) -> Result<OwnedFd, Error>;
    async fn link_calls(&self) -> Option<u64>;
    /// The processes stay stopped until the result is dropped.
    async fn pause(&self) -> Result<Box<dyn Send>, Error>;
    /// Does `work` while no process runs, and returns whether all of them stayed stopped.
    async fn while_stopped(&self, work: BoxFuture<'_, ()>) -> Result<bool, Error>;
    fn can_run_on(&self) -> bool;
    async fn checkpoint(&self, afterwards: Afterwards) -> Result<Checkpoint, Error>;
    async fn resume(&self) -> Result<(), Error>;
    async fn oom_killed(&self) -> bool;
    async fn reclaim_memory(&self);
    async fn vacate(&self);
    async fn stop(&self);
}

/// A process that has just started.
pub struct Child {
    pub control: Box<dyn Control>,
    pub stdin: Option<Box<dyn AsyncWrite + Send + Unpin>>,
    pub stdout: Box<dyn Pipe>,
    pub stderr: Option<Box<dyn Pipe>>,
}

/// The methods are those of [`ax_sandbox::Handle`].
#[async_trait]
pub trait Control: Send + Sync {
    fn pid(&self) -> i32;
    async fn wait(&self) -> Result<i32, Error>;
    fn signal(&self, signal: i32);
    fn kill_all(&self);
    fn resize(&self, rows: u16, cols: u16);
    fn keep_as(&self, name: &str);
}

pub trait Pipe: AsyncRead + Send + Unpin {
    /// Returns what the pipe holds now, without waiting for more.
    fn drain(&mut self) -> Vec<u8>;
}

impl Pipe for ax_sandbox::Output {
    fn drain(&mut self) -> Vec<u8> {
        Self::drain(self)
    }
}

/// Real sandboxes.
pub struct Linux(Arc<ax_sandbox::Launcher>);

impl Linux {
    /// Creates the backend, and removes what an earlier server called `name` left. A server keeps its `name` across
    /// restarts.
    pub fn new(name: &str) -> Self {
        let launcher = Arc::new(ax_sandbox::Launcher::with_name(name));
        let sweeper = launcher.clone();
        tokio::task::spawn_blocking(move || sweeper.sweep().inspect_err(|error| tracing::warn!("{error}")));
        Self(launcher)
    }
}

#[async_trait]
impl Backend for Linux {
    async fn can_enforce(&self, limits: Limits) -> Result<(), Error> {
        self.0.check_limits(limits).await
    }

    async fn can_limit_memory(&self) -> bool {
        self.0.supports_memory_limit().await
    }

    async fn start(&self, spec: Spec) -> Result<(Box<dyn Sandbox>, Option<Egress>), Error> {
        let mut sandbox = self.0.start(spec).await?;
        let egress = sandbox.take_egress();
        Ok((Box::new(LinuxSandbox(Arc::new(sandbox))), egress))
    }
}

struct LinuxSandbox(Arc<ax_sandbox::Sandbox>);

#[async_trait]
impl Sandbox for LinuxSandbox {
    async fn launch(&self, launch: Launch) -> Result<Child, Error> {
        let ax_sandbox::Process { stdin, stdout, stderr, handle } = match launch {
            Launch::Spawn(command) => self.0.spawn(command).await?,
            Launch::AsInit(command) => self.0.replace_init(command).await?,
            Launch::Reattach(name) => self.0.reattach(&name).await?,
        };
        Ok(Child {
            control: Box::new(LinuxProcess { handle }),
            stdin: stdin.map(|stdin| Box::new(stdin) as _),
            stdout: Box::new(stdout),
            stderr: stderr.map(|stderr| Box::new(stderr) as _),
        })
    }

    async fn listen(&self, port: u16) -> Result<TcpListener, Error> {
        self.0.listen(port).await
    }

    async fn connect(&self, port: u16) -> Result<TcpStream, Error> {
        self.0.connect(port).await
    }

    async fn load(&self) -> Result<Load, Error> {
        self.0.load().await
    }

    async fn waits(&self) -> Result<Waits, Error> {
        self.0.waits().await
    }

    async fn heartbeat(&self, time: Duration) -> Result<(), Error> {
        self.0.heartbeat(time).await
    }

    async fn in_root(&self, user: &str, work: RootWork) -> Result<(), Error> {
        self.0.in_root(user, work).await
    }

    async fn open_root(&self) -> Result<OwnedFd, Error> {
        self.0.open_root().await
    }

    async fn link_calls(&self) -> Option<u64> {
        self.0.link_calls().await
    }

    async fn pause(&self) -> Result<Box<dyn Send>, Error> {
        Ok(Box::new(self.0.pause().await?))
    }

    async fn while_stopped(&self, work: BoxFuture<'_, ()>) -> Result<bool, Error> {
        let standstill = self.0.stand_still().await?;
        work.await;
        Ok(standstill.end().await)
    }

    fn can_run_on(&self) -> bool {
        self.0.can_run_on()
    }

    async fn checkpoint(&self, afterwards: Afterwards) -> Result<Checkpoint, Error> {
        self.0.checkpoint(afterwards).await
    }

    async fn resume(&self) -> Result<(), Error> {
        self.0.resume().await
    }

    async fn oom_killed(&self) -> bool {
        self.0.was_oom_killed().await
    }

    async fn reclaim_memory(&self) {
        let sandbox = self.0.clone();
        let _ = tokio::task::spawn_blocking(move || sandbox.reclaim_memory()).await;
    }

    async fn vacate(&self) {
        self.0.vacate().await;
    }

    async fn stop(&self) {
        self.0.stop().await;
    }
}

struct LinuxProcess {
    handle: ax_sandbox::Handle,
}

#[async_trait]
impl Control for LinuxProcess {
    fn pid(&self) -> i32 {
        self.handle.pid()
    }

    async fn wait(&self) -> Result<i32, Error> {
        self.handle.wait().await
    }

    fn signal(&self, signal: i32) {
        self.handle.signal(signal);
    }

    fn kill_all(&self) {
        self.handle.kill_all();
    }

    fn resize(&self, rows: u16, cols: u16) {
        self.handle.resize(rows, cols);
    }

    fn keep_as(&self, name: &str) {
        self.handle.keep_as(name);
    }
}
