//! What a suspension under gVisor keeps beside a Task's files: its processes, and the `/tmp` that they may rely on.

use std::path::{Path, PathBuf};
use std::time::Duration;

use ax_core::event::{Event, Memory};
use ax_sandbox::{Handle, Spec, Volume};
use ax_snapshot::{Layer, empty};

use super::{RunSandbox, Scratch};
use crate::error::{Error, Result, blocking};
use crate::run::Run;

/// For a command that has asked to sleep to be sent its answer.
const LAST_ANSWER: Duration = Duration::from_secs(1);

pub(super) struct Keep {
    /// Outside the sandbox's folder, since memory does not count towards the disk limit.
    checkpoint: Scratch,
    /// It stays empty where `/tmp` is among the run's files, as with an image.
    tmp: PathBuf,
}

impl Keep {
    /// Readies a sandbox for checkpoints, and to start from `memory`.
    pub(super) async fn prepare(run: &Run, memory: Option<Memory>, spec: &mut Spec) -> Result<Self> {
        let files = &run.server.files;
        let keep = Self { checkpoint: Scratch(files.scratch_path()), tmp: spec.dir.join("kept-tmp") };
        let mut taken = spec.volumes.iter().map(|volume| &volume.path).chain(&spec.mounts);
        if spec.image.is_none() && !taken.any(|path| path == Path::new("/tmp")) {
            spec.volumes.push(Volume { path: "/tmp".into(), lower: None, upper: keep.tmp.clone() });
        }
        (spec.memory, spec.restores) = (Some(keep.checkpoint.0.clone()), memory.is_some());
        let Memory { checkpoint, tmp } = memory.unwrap_or(Memory { checkpoint: empty(), tmp: empty() });
        let (space, owner) = (files.space(&run.name.atespace), files.owner);
        blocking(move || {
            Layer::restore(&space, empty(), checkpoint, &keep.checkpoint.0, owner)?;
            Layer::restore(&space, empty(), tmp, &keep.tmp, owner)?;
            Ok::<_, Error>(keep)
        })
        .await
    }

    /// Once it is restored, the checkpoint only takes up room.
    pub(super) async fn clear(&self) -> Result<()> {
        let folder = self.checkpoint.0.clone();
        blocking(move || std::fs::read_dir(folder)?.try_for_each(|entry| std::fs::remove_file(entry?.path()))).await
    }
}

impl RunSandbox {
    pub(crate) fn can_keep_memory(&self) -> bool {
        self.keep.is_some()
    }

    /// Unless the command has ended, nothing runs afterwards.
    pub(crate) async fn checkpoint(&self, command: &Handle) -> Result<()> {
        // A command that has asked to sleep finds its answer when it wakes.
        let pause = self.sandbox.pause().await;
        if pause.is_ok() && self.presence.answer_sleeper() {
            let _ = tokio::time::timeout(LAST_ANSWER, self.presence.until(|usage| !usage.is_waiting())).await;
        }
        Ok(self.sandbox.checkpoint(command).await?)
    }

    /// Stores the checkpoint. It comes after the last snapshot of the files, and is safe from collection as that is.
    pub(crate) async fn store_memory(&self, run: &Run) -> Result<Event> {
        let keep = self.keep.as_ref().ok_or_else(|| Error::Internal("the sandbox keeps no memory".into()))?;
        let (store, atespace, volumes) = (&run.server.files, run.name.atespace.clone(), self.volumes.clone());
        let (hold, folders) = (store.hold().await, [keep.checkpoint.0.clone(), keep.tmp.clone()]);
        blocking(move || {
            let (_hold, space) = (hold, store.space(&atespace));
            let [checkpoint, tmp] = folders.map(|folder| {
                Layer::plain(&space, &folder).with_writer_probe(ax_sandbox::may_be_open_for_writing).snapshot()
            });
            let memory = Memory { checkpoint: checkpoint?, tmp: tmp? };
            volumes.lock().pins.extend(memory.snapshots().map(|snapshot| store.pin(&atespace, snapshot)));
            Ok::<_, Error>(Event::MemoryKept(memory))
        })
        .await
    }
}
