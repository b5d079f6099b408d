//! A background process. Its output is kept in files, so that any client can read it, any number of times.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use ax_core::event::Stream;
use rustix::process::Signal;
use tokio::sync::{Mutex, watch};

use super::{CHUNK, Handle, Input, Output, Process};
use crate::error::{Result, blocking};

pub struct Spooled {
    pub handle: Handle,
    pub stdin: Mutex<Option<Input>>,
    progress: watch::Sender<Progress>,
    /// The files for stdout and stderr. They are in the host's folder, so they count towards its disk limit.
    files: [Arc<SpoolFile>; 2],
}

#[derive(Clone, Copy, Default)]
pub struct Progress {
    /// How many bytes of stdout and of stderr can be read.
    pub spooled: [u64; 2],
    /// The exit code and its time. It is set once all output can be read.
    pub exit: Option<(i32, SystemTime)>,
}

struct SpoolFile(File, PathBuf);

impl Drop for SpoolFile {
    fn drop(&mut self) {
        // The file may have been removed with its folder.
        let _ = std::fs::remove_file(&self.1);
    }
}

impl Spooled {
    pub(super) fn start(process: Process, folder: &Path, timeout: Option<Duration>) -> Result<Arc<Self>> {
        let Process { handle, stdin, output } = process;
        let create = |stream| {
            let path = folder.join(format!("{}.{stream}", handle.id()));
            File::create_new(&path).map(|file| Arc::new(SpoolFile(file, path)))
        };
        let files = [create("stdout")?, create("stderr")?];
        let spooled = Arc::new(Self { handle, stdin: stdin.into(), progress: watch::Sender::default(), files });
        tokio::spawn(spooled.clone().run(output, timeout.unwrap_or(Duration::MAX)));
        Ok(spooled)
    }

    async fn run(self: Arc<Self>, output: Output, timeout: Duration) {
        let ((exit, _), kept) = tokio::join!(self.handle.wait_or_kill(tokio::time::sleep(timeout)), self.keep(output));
        if let Err(error) = kept {
            tracing::warn!("some output of a guest process is lost: {error}");
        }
        // A process with no exit code was killed when the sandbox ended.
        let code = exit.unwrap_or(128 + Signal::KILL.as_raw());
        self.progress.send_modify(|progress| progress.exit = Some((code, SystemTime::now())));
    }

    async fn keep(&self, mut output: Output) -> Result<()> {
        while let Some((stream, bytes)) = output.next().await? {
            let index = usize::from(stream == Stream::Stderr);
            let (file, offset) = (self.files[index].clone(), self.progress.borrow().spooled[index]);
            let end = offset + bytes.len() as u64;
            blocking(move || file.0.write_all_at(&bytes, offset)).await?;
            self.progress.send_modify(|progress| progress.spooled[index] = end);
        }
        Ok(())
    }

    pub fn progress(&self) -> watch::Receiver<Progress> {
        self.progress.subscribe()
    }

    /// Returns the first piece of the output between `start` and `end`. `index` is 0 for stdout and 1 for stderr.
    pub async fn read(&self, index: usize, start: u64, end: u64) -> Result<Vec<u8>> {
        let file = self.files[index].clone();
        let mut bytes = vec![0; usize::try_from(end - start).unwrap_or(CHUNK).min(CHUNK)];
        blocking(move || file.0.read_exact_at(&mut bytes, start).map(|()| bytes)).await
    }
}
