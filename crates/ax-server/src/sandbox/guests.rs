//! Processes that clients start beside a Task's command. Their output is spooled, so that it can be read again.

use std::collections::VecDeque;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use ax_sandbox::{Command, Handle, Input, Output, Process};
use parking_lot::Mutex;
use rustix::process::Signal;
use tokio::io::AsyncReadExt;
use tokio::sync::watch;

use super::RunSandbox;
use crate::error::{Error, Result, blocking};

/// Each holds descriptors of the server's. The oldest that has exited makes way for a new one.
const REMEMBERED: usize = 128;
const CHUNK: usize = 64 << 10;

#[derive(Default)]
pub(super) struct Guests(Mutex<VecDeque<Arc<Guest>>>);

pub(crate) struct Guest {
    pub(crate) id: String,
    pub(crate) argv: Vec<String>,
    pub(crate) started: SystemTime,
    pub(crate) handle: Handle,
    pub(crate) stdin: tokio::sync::Mutex<Option<Input>>,
    pub(crate) progress: watch::Sender<Progress>,
    /// Of stdout and stderr. They lie in the sandbox's folder, and so count towards its disk limit.
    spools: [Arc<Spool>; 2],
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Progress {
    pub(crate) spooled: [u64; 2],
    /// Set once all output is spooled.
    pub(crate) exit: Option<(i32, SystemTime)>,
}

struct Spool(File, PathBuf);

impl Spool {
    fn create(path: &Path) -> Result<Arc<Self>> {
        Ok(Arc::new(Self(File::create_new(path)?, path.into())))
    }
}

impl Drop for Spool {
    fn drop(&mut self) {
        // It may have gone with its folder.
        let _ = std::fs::remove_file(&self.1);
    }
}

impl RunSandbox {
    /// `command` has a pipe for each output.
    pub(crate) async fn start_guest(&self, command: Command, timeout: Option<Duration>) -> Result<Arc<Guest>> {
        let (id, argv) = (uuid::Uuid::new_v4().to_string(), command.argv.clone());
        let spool = |stream| Spool::create(&self.folder.0.join(format!("{id}.{stream}")));
        let spools = [spool("stdout")?, spool("stderr")?];
        let Process { stdin, stdout, stderr, handle } = match self.sandbox.spawn(command).await {
            Err(error @ ax_sandbox::Error::System { .. }) => return Err(error.into()),
            other => other.map_err(|error| Error::Invalid(error.to_string()))?,
        };
        let (started, stdin, progress) = (SystemTime::now(), stdin.into(), watch::Sender::default());
        let guest = Arc::new(Guest { id, argv, started, handle, stdin, progress, spools });
        let mut guests = self.guests.0.lock();
        if guests.len() >= REMEMBERED {
            let Some(oldest) = guests.iter().position(|guest| guest.progress.borrow().exit.is_some()) else {
                guest.handle.kill_all();
                return Err(Error::Conflict(format!("{REMEMBERED} processes are running already; end one first")));
            };
            guests.remove(oldest);
        }
        guests.push_back(guest.clone());
        tokio::spawn(guest.clone().attend([Some(stdout), stderr], timeout));
        Ok(guest)
    }

    pub(crate) fn guest(&self, id: &str) -> Result<Arc<Guest>> {
        let found = self.guests.0.lock().iter().find(|guest| guest.id == id).cloned();
        found.ok_or_else(|| Error::NotFound(format!("process {id:?} not found")))
    }
}

impl Guest {
    async fn attend(self: Arc<Self>, [stdout, stderr]: [Option<Output>; 2], timeout: Option<Duration>) {
        let exit = async {
            if tokio::time::timeout(timeout.unwrap_or(Duration::MAX), self.handle.wait()).await.is_err() {
                self.handle.kill_all();
            }
            // The end of the sandbox has killed it.
            self.handle.wait().await.unwrap_or(128 + Signal::KILL.as_raw())
        };
        let spool = |stream| {
            let guest = self.clone();
            move |bytes| guest.clone().spool(stream, bytes)
        };
        let (code, out, err) =
            tokio::join!(exit, until_exit(&self.handle, stdout, spool(0)), until_exit(&self.handle, stderr, spool(1)));
        if let Err(error) = out.and(err) {
            tracing::warn!("some output of a guest process is lost: {error}");
        }
        self.progress.send_modify(|progress| progress.exit = Some((code, SystemTime::now())));
    }

    async fn spool(self: Arc<Self>, stream: usize, bytes: Vec<u8>) -> Result<()> {
        let (spool, offset) = (self.spools[stream].clone(), self.progress.borrow().spooled[stream]);
        let end = offset + bytes.len() as u64;
        blocking(move || spool.0.write_all_at(&bytes, offset)).await?;
        self.progress.send_modify(|progress| progress.spooled[stream] = end);
        Ok(())
    }

    /// The first piece of the output between `start` and `end`.
    pub(crate) async fn read(&self, stream: usize, start: u64, end: u64) -> Result<Vec<u8>> {
        let spool = self.spools[stream].clone();
        let mut bytes = vec![0; usize::try_from(end - start).unwrap_or(CHUNK).min(CHUNK)];
        blocking(move || spool.0.read_exact_at(&mut bytes, start).map(|()| bytes)).await
    }
}

/// Passes on all that a process wrote before it exited, and does not wait for those that it left behind.
pub(crate) async fn until_exit<F: Future<Output = Result<()>>>(
    handle: &Handle,
    output: Option<Output>,
    pass: impl Fn(Vec<u8>) -> F,
) -> Result<()> {
    let Some(mut output) = output else { return Ok(()) };
    loop {
        let mut bytes = Vec::with_capacity(CHUNK);
        tokio::select! {
            biased;
            _ = handle.wait() => break,
            read = output.read_buf(&mut bytes) => if read? == 0 { return Ok(()) },
        }
        pass(bytes).await?;
    }
    let rest = output.drain();
    // A background process that still has the pipe would die of writing to a closed one.
    tokio::spawn(async move { tokio::io::copy(&mut output, &mut tokio::io::sink()).await });
    if rest.is_empty() { Ok(()) } else { pass(rest).await }
}
