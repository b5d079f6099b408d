//! Sandboxes that run nothing. They know three commands: `exit CODE`, `sleep SECONDS`, and `stubborn`, which runs until
//! SIGKILL.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use async_trait::async_trait;
use ax_host::backend::{
    Afterwards, Backend, Checkpoint, Child, Control, Egress, Error, Launch, Limits, Load, Pipe, RootWork, Sandbox,
    Spec, Waits,
};
use futures::future::BoxFuture;
use parking_lot::Mutex;
use rustix::process::Signal;
use tokio::io::{AsyncRead, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::SetOnce;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

#[derive(Clone, Default)]
pub(super) struct FakeBackend(Arc<Mutex<Journal>>);

#[derive(Default)]
struct Journal {
    /// For each sandbox that was started, whether it has stopped.
    sandboxes: Vec<CancellationToken>,
    most_at_once: usize,
    commands: usize,
    signals: Vec<i32>,
}

impl FakeBackend {
    pub(super) fn live(&self) -> usize {
        self.0.lock().sandboxes.iter().filter(|stopped| !stopped.is_cancelled()).count()
    }

    pub(super) fn most_at_once(&self) -> usize {
        self.0.lock().most_at_once
    }

    pub(super) fn commands(&self) -> usize {
        self.0.lock().commands
    }

    pub(super) fn signals(&self) -> Vec<i32> {
        self.0.lock().signals.clone()
    }
}

#[async_trait]
impl Backend for FakeBackend {
    async fn can_enforce(&self, _: Limits) -> Result<(), Error> {
        Ok(())
    }

    async fn can_limit_memory(&self) -> bool {
        true
    }

    async fn start(&self, _: Spec) -> Result<(Box<dyn Sandbox>, Option<Egress>), Error> {
        let (stopped, live, mut journal) = (CancellationToken::new(), self.live() + 1, self.0.lock());
        journal.sandboxes.push(stopped.clone());
        journal.most_at_once = journal.most_at_once.max(live);
        Ok((Box::new(FakeSandbox { backend: self.clone(), stopped }), None))
    }
}

struct FakeSandbox {
    backend: FakeBackend,
    stopped: CancellationToken,
}

impl Drop for FakeSandbox {
    fn drop(&mut self) {
        self.stopped.cancel();
    }
}

#[async_trait]
impl Sandbox for FakeSandbox {
    async fn launch(&self, launch: Launch) -> Result<Child, Error> {
        let Launch::Spawn(command) = launch else { return Err(Error::InitNotReplaceable) };
        let (seconds, code) = match Vec::from_iter(command.argv.iter().map(String::as_str))[..] {
            ["exit", code] => (Some(0), code.parse().unwrap()),
            ["sleep", seconds] => (Some(seconds.parse().unwrap()), 0),
            ["stubborn"] => (None, 0),
            _ => return Err(Error::CommandNotFound { program: command.argv[0].clone() }),
        };
        self.backend.0.lock().commands += 1;
        let ends = seconds.map(|seconds| Instant::now() + Duration::from_secs(seconds));
        let (backend, stopped) = (self.backend.clone(), self.stopped.clone());
        let control = Box::new(FakeProcess { backend, stopped, ends, code, killed_by: SetOnce::new() });
        Ok(Child { control, stdin: None, stdout: Box::new(Silence), stderr: None })
    }

    async fn listen(&self, _: u16) -> Result<TcpListener, Error> {
        Ok(TcpListener::bind("127.0.0.1:0").await.unwrap())
    }

    async fn connect(&self, port: u16) -> Result<TcpStream, Error> {
        Err(Error::NotListening { port })
    }

    async fn load(&self) -> Result<Load, Error> {
        if self.stopped.is_cancelled() { Err(Error::Stopped) } else { Ok(Load::default()) }
    }

    async fn waits(&self) -> Result<Waits, Error> {
        Ok(Waits { ports: Vec::new(), has_timer: false })
    }

    async fn heartbeat(&self, _: Duration) -> Result<(), Error> {
        Ok(())
    }

    async fn in_root(&self, _: &str, _: RootWork) -> Result<(), Error> {
        Err(Error::Stopped)
    }

    async fn open_root(&self) -> Result<std::os::fd::OwnedFd, Error> {
        Err(Error::Stopped)
    }

    async fn link_calls(&self) -> Option<u64> {
        None
    }

    async fn pause(&self) -> Result<Box<dyn Send>, Error> {
        Ok(Box::new(()))
    }

    async fn while_stopped(&self, work: BoxFuture<'_, ()>) -> Result<bool, Error> {
        work.await;
        Ok(true)
    }

    fn can_run_on(&self) -> bool {
        false
    }

    async fn checkpoint(&self, _: Afterwards) -> Result<Checkpoint, Error> {
        Err(Error::NoCheckpoints)
    }

    async fn resume(&self) -> Result<(), Error> {
        Err(Error::NoCheckpoints)
    }

    async fn oom_killed(&self) -> bool {
        false
    }

    async fn reclaim_memory(&self) {}

    async fn vacate(&self) {
        self.stopped.cancel();
    }

    async fn stop(&self) {
        self.stopped.cancel();
    }
}

struct FakeProcess {
    backend: FakeBackend,
    stopped: CancellationToken,
    /// None for a process that ends only on SIGKILL.
    ends: Option<Instant>,
    code: i32,
    killed_by: SetOnce<i32>,
}

#[async_trait]
impl Control for FakeProcess {
    fn pid(&self) -> i32 {
        2
    }

    async fn wait(&self) -> Result<i32, Error> {
        tokio::select! {
            biased;
            signal = self.killed_by.wait() => Ok(128 + signal),
            Some(()) = futures::future::OptionFuture::from(self.ends.map(tokio::time::sleep_until)) => Ok(self.code),
            () = self.stopped.cancelled() => Err(Error::Stopped),
        }
    }

    fn signal(&self, signal: i32) {
        self.backend.0.lock().signals.push(signal);
        if self.ends.is_some() || signal == Signal::KILL.as_raw() {
            let _ = self.killed_by.set(signal);
        }
    }

    fn kill_all(&self) {
        self.signal(Signal::KILL.as_raw());
    }

    fn resize(&self, _: u16, _: u16) {}

    fn keep_as(&self, _: &str) {}
}

struct Silence;

impl AsyncRead for Silence {
    fn poll_read(self: Pin<&mut Self>, _: &mut Context<'_>, _: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

impl Pipe for Silence {
    fn drain(&mut self) -> Vec<u8> {
        Vec::new()
    }
}
