//! A host's processes. Every process starts through its [`ProcessTable`], and all output is read through [`Output`].

mod spool;

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::ops::Deref;
use std::path::Path;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, SystemTime};

use ax_core::event::Stream;
use parking_lot::Mutex;
use tokio::io::AsyncWrite;
use tokio_util::io::poll_read_buf;

pub use self::spool::Spooled;
use crate::backend::{self, Child, Control, Launch, Pipe, Sandbox};
use crate::error::{Error, Result};

const CHUNK: usize = 64 << 10;
/// The limit on spooled processes, each of which holds file descriptors of the server. At the limit, the oldest one
/// that has exited is dropped.
const MOST_SPOOLED: usize = 128;

pub type Input = Box<dyn AsyncWrite + Send + Unpin>;

/// A process whose caller feeds it and reads its output.
pub struct Process {
    pub handle: Handle,
    pub stdin: Option<Input>,
    pub output: Output,
}

/// Controls a process. See [`Control`] for most of its methods.
#[derive(Clone)]
pub struct Handle(Arc<Entry>);

struct Entry {
    id: String,
    argv: Vec<String>,
    started: SystemTime,
    control: Box<dyn Control>,
}

impl Deref for Handle {
    type Target = dyn Control;

    fn deref(&self) -> &Self::Target {
        &*self.0.control
    }
}

impl Handle {
    /// Returns the process's id. Unlike a pid, it is never reused.
    pub fn id(&self) -> &str {
        &self.0.id
    }

    pub fn argv(&self) -> &[String] {
        &self.0.argv
    }

    pub fn started(&self) -> SystemTime {
        self.0.started
    }

    /// Waits for the exit code. If `interrupt` finishes first, this kills the process and its descendants, and also
    /// returns the output of `interrupt`.
    pub async fn wait_or_kill<T>(
        &self,
        interrupt: impl Future<Output = T>,
    ) -> (Result<i32, backend::Error>, Option<T>) {
        let cause = tokio::select! {
            biased;
            exit = self.wait() => return (exit, None),
            cause = interrupt => cause,
        };
        self.kill_all();
        (self.wait().await, Some(cause))
    }
}

/// The standard output and the standard error of a process.
pub struct Output {
    pipes: VecDeque<(Stream, Box<dyn Pipe>)>,
    /// The process at whose exit the output ends. Without one, it ends when the pipes close.
    process: Option<Handle>,
    has_exited: bool,
}

impl Output {
    /// Keeps reading after the process has exited, until its descendants have closed the pipes too.
    pub fn until_closed(self) -> Self {
        Self { process: None, ..self }
    }

    /// Takes the standard output away, for a caller that speaks a protocol with the process.
    pub fn take_stdout(&mut self) -> Option<Box<dyn Pipe>> {
        let index = self.pipes.iter().position(|(stream, _)| *stream == Stream::Stdout)?;
        self.pipes.remove(index).map(|(_, pipe)| pipe)
    }

    /// Returns the next piece of output, or None after the last. The pipes are read only as fast as this is called, so
    /// a flood waits there and not in memory. It is cancel-safe.
    pub async fn next(&mut self) -> io::Result<Option<(Stream, Vec<u8>)>> {
        if !self.has_exited {
            let exit = pin!(futures::future::OptionFuture::from(self.process.as_ref().map(|process| process.wait())));
            tokio::select! {
                biased;
                Some(_) = exit => self.has_exited = true,
                piece = read_any(&mut self.pipes) => return piece,
            }
        }
        while let Some((stream, mut pipe)) = self.pipes.pop_front() {
            let rest = pipe.drain();
            // A background process that still has the pipe would die of writing to a closed one.
            tokio::spawn(async move { tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await });
            if !rest.is_empty() {
                return Ok(Some((stream, rest)));
            }
        }
        Ok(None)
    }
}

/// Reads from the pipes in rotation, so that heavy output on one does not starve the other.
async fn read_any(pipes: &mut VecDeque<(Stream, Box<dyn Pipe>)>) -> io::Result<Option<(Stream, Vec<u8>)>> {
    let mut bytes = Vec::with_capacity(CHUNK);
    poll_fn(|context| {
        for _ in 0..pipes.len() {
            let Some((stream, mut pipe)) = pipes.pop_front() else { break };
            let read = poll_read_buf(Pin::new(&mut pipe), context, &mut bytes)?;
            if read != Poll::Ready(0) {
                pipes.push_back((stream, pipe));
            }
            if !bytes.is_empty() {
                return Poll::Ready(Ok(Some((stream, std::mem::take(&mut bytes)))));
            }
        }
        if pipes.is_empty() { Poll::Ready(Ok(None)) } else { Poll::Pending }
    })
    .await
}

/// Starts a host's processes, and remembers those that have no caller to read their output.
#[derive(Default)]
pub(crate) struct ProcessTable {
    spooled: Mutex<VecDeque<Arc<Spooled>>>,
}

impl ProcessTable {
    pub(crate) async fn start(&self, sandbox: &dyn Sandbox, launch: Launch) -> Result<Process, backend::Error> {
        let argv = match &launch {
            Launch::Spawn(command) | Launch::AsInit(command) => command.argv.clone(),
            Launch::Reattach(_) => Vec::new(),
        };
        let Child { control, stdin, stdout, stderr } = sandbox.launch(launch).await?;
        let (id, started) = (uuid::Uuid::new_v4().to_string(), SystemTime::now());
        let handle = Handle(Arc::new(Entry { id, argv, started, control }));
        let pipes = [(Stream::Stdout, stdout)].into_iter().chain(stderr.map(|pipe| (Stream::Stderr, pipe))).collect();
        Ok(Process { output: Output { pipes, process: Some(handle.clone()), has_exited: false }, handle, stdin })
    }

    /// Takes over a process, and keeps its output in files in `folder`.
    pub(crate) fn spool(&self, process: Process, folder: &Path, timeout: Option<Duration>) -> Result<Arc<Spooled>> {
        let (handle, mut spooled) = (process.handle.clone(), self.spooled.lock());
        let started = match spooled.iter().position(|old| old.progress().borrow().exit.is_some()) {
            _ if spooled.len() < MOST_SPOOLED => Spooled::start(process, folder, timeout),
            Some(oldest) => {
                spooled.remove(oldest);
                Spooled::start(process, folder, timeout)
            }
            None => Err(Error::Conflict(format!("{MOST_SPOOLED} processes are running already; end one first"))),
        };
        started.inspect(|started| spooled.push_back(started.clone())).inspect_err(|_| handle.kill_all())
    }

    pub(crate) fn find(&self, id: &str) -> Result<Arc<Spooled>> {
        let found = self.spooled.lock().iter().find(|process| process.handle.id() == id).cloned();
        found.ok_or_else(|| Error::NotFound(format!("process {id:?} not found")))
    }
}
