//! What a checkpoint under gVisor keeps beside a host's files: its processes.

use ax_core::event::Memory;
use ax_sandbox::Spec;
use ax_snapshot::{Layer, empty};

use crate::error::{Error, Result, blocking};
use crate::file_store::Scratch;
use crate::volumes::Volumes;

pub(crate) struct MemoryFolder {
    /// This folder is outside the host's, because memory does not count towards the disk limit.
    checkpoint: Scratch,
}

impl MemoryFolder {
    /// Readies `spec` for checkpoints, and to start from `memory` if there is one.
    pub(crate) async fn restore(volumes: &Volumes, memory: Option<Memory>, spec: &mut Spec) -> Result<Self> {
        let folder = Self { checkpoint: volumes.store.scratch() };
        (spec.memory, spec.restores) = (Some(folder.checkpoint.path().into()), memory.is_some());
        let checkpoint = memory.map_or_else(empty, |memory| memory.checkpoint);
        let (space, owner) = (volumes.store.space(&volumes.atespace), volumes.store.owner);
        blocking(move || {
            Layer::restore(&space, empty(), checkpoint, folder.checkpoint.path(), owner)?;
            Ok::<_, Error>(folder)
        })
        .await
    }

    /// Removes the checkpoint's files once they are restored or stored, to free the disk space.
    pub(crate) async fn clear(&self) -> Result<()> {
        let folder = self.checkpoint.path().to_owned();
        blocking(move || std::fs::read_dir(folder)?.try_for_each(|entry| std::fs::remove_file(entry?.path()))).await
    }

    pub(crate) async fn store(&self, volumes: &Volumes) -> Result<Memory> {
        let (store, atespace) = (volumes.store.clone(), volumes.atespace.clone());
        let (hold, folder) = (store.hold(), self.checkpoint.path().to_owned());
        let (memory, pins) = blocking(move || {
            let (_hold, space) = (hold, store.space(&atespace));
            let mut layer = Layer::plain(&space, &folder).with_writer_probe(ax_sandbox::may_be_open_for_writing);
            let memory = Memory { checkpoint: layer.snapshot()?, tmp: empty() };
            Ok::<_, Error>((memory, memory.snapshots().map(|snapshot| store.pin(&atespace, snapshot))))
        })
        .await?;
        volumes.keep(pins);
        Ok(memory)
    }
}
