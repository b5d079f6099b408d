//! What a checkpoint under gVisor keeps beside a host's files: its processes, and the `/tmp` that they may rely on.

use std::path::{Path, PathBuf};

use ax_core::event::Memory;
use ax_sandbox::{Spec, Volume};
use ax_snapshot::{Layer, empty};

use crate::error::{Error, Result, blocking};
use crate::file_store::Scratch;
use crate::volumes::Volumes;

pub(crate) struct MemoryFolders {
    /// This folder is outside the host's, because memory does not count towards the disk limit.
    checkpoint: Scratch,
    /// This folder stays empty if the host's volumes already cover `/tmp`, as with an image.
    tmp: PathBuf,
}

impl MemoryFolders {
    /// Readies `spec` for checkpoints, and to start from `memory` if there is one.
    pub(crate) async fn restore(volumes: &Volumes, memory: Option<Memory>, spec: &mut Spec) -> Result<Self> {
        let folders = Self { checkpoint: volumes.store.scratch(), tmp: spec.dir.join("kept-tmp") };
        let mut taken = spec.volumes.iter().map(|volume| &volume.path).chain(&spec.mounts);
        if spec.image.is_none() && !taken.any(|path| path == Path::new("/tmp")) {
            spec.volumes.push(Volume { path: "/tmp".into(), lower: None, upper: folders.tmp.clone() });
        }
        (spec.memory, spec.restores) = (Some(folders.checkpoint.path().into()), memory.is_some());
        let Memory { checkpoint, tmp } = memory.unwrap_or(Memory { checkpoint: empty(), tmp: empty() });
        let (space, owner) = (volumes.store.space(&volumes.atespace), volumes.store.owner);
        blocking(move || {
            Layer::restore(&space, empty(), checkpoint, folders.checkpoint.path(), owner)?;
            Layer::restore(&space, empty(), tmp, &folders.tmp, owner)?;
            Ok::<_, Error>(folders)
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
        let (hold, folders) = (store.hold(), [self.checkpoint.path().to_owned(), self.tmp.clone()]);
        let (memory, pins) = blocking(move || {
            let (_hold, space) = (hold, store.space(&atespace));
            let [checkpoint, tmp] = folders.map(|folder| {
                Layer::plain(&space, &folder).with_writer_probe(ax_sandbox::may_be_open_for_writing).snapshot()
            });
            let memory = Memory { checkpoint: checkpoint?, tmp: tmp? };
            Ok::<_, Error>((memory, memory.snapshots().map(|snapshot| store.pin(&atespace, snapshot))))
        })
        .await?;
        volumes.keep(pins);
        Ok(memory)
    }
}
