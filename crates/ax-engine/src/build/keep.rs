//! Stores the files that a build needs before it begins, for a client that cannot upload snapshots, and what it leaves
//! besides its image.

use std::fs::File;
use std::path::PathBuf;

use ax_core::event::Files;
use ax_core::id::{Atespace, SnapshotId};
use ax_core::manifest::{Body, Manifest, SnapshotSettings, SnapshotSpec};
use ax_core::resource::{Metadata, Name, Tags};
use ax_host::Pin;
use ax_snapshot::{Root, RootEditor, empty};

use super::Builder;
use crate::caller::Caller;
use crate::error::{Error, Result, blocking};

impl Builder {
    /// The most bytes that [`Self::unpack`] takes.
    pub fn largest_archive(&self) -> u64 {
        self.hosts.disk_limit_for(&Default::default())
    }

    /// Returns a file with no name, on the disk that sandboxes use.
    pub fn scratch_file(&self) -> Result<File> {
        Ok(tempfile::tempfile_in(self.files.scratch_folder())?)
    }

    /// Stores what a tar archive holds, whether or not it is compressed.
    pub async fn unpack(&self, atespace: &Atespace, mut archive: File) -> Result<(SnapshotId, Pin)> {
        self.quotas.storage_left(atespace).await?.take(1)?;
        self.files.marks.add(atespace)?;
        let (space, room) = (self.files.space(atespace), self.largest_archive());
        blocking(move || {
            let pin = space.lease([]);
            let mut editor = RootEditor::new(space, &pin, ax_host::id_map(), room);
            let tree = match ax_build::unpack(&mut editor, &mut archive) {
                Err(ax_snapshot::Error::OutOfBounds) => Err(Error::Invalid("the files are over the disk limit".into())),
                tree => tree?.ok_or_else(|| Error::Invalid("the upload is not a tar archive".into())),
            };
            Ok::<_, Error>((editor.put(&Root::of_files(empty()), tree?)?, pin))
        })
        .await
    }

    /// Stores a context that has each of `folders` under its name. Fails if one of them is no longer stored.
    pub async fn context(&self, atespace: &Atespace, folders: Vec<(String, SnapshotId)>) -> Result<(SnapshotId, Pin)> {
        let mut pins = Vec::new();
        for (_, snapshot) in &folders {
            pins.push(self.files.pin_uploaded(atespace, *snapshot).await?);
        }
        let space = self.files.space(atespace);
        let pin = space.lease([]);
        blocking(move || space.from_parts(&pin, &[], &folders).map(|context| (context, pin))).await
    }

    /// Stores a file, as the one entry of a snapshot.
    pub async fn store_file(&self, atespace: &Atespace, name: &str, bytes: Vec<u8>) -> Result<(SnapshotId, Pin)> {
        let (space, _hold, file) = (self.files.space(atespace), self.files.hold(), [(PathBuf::from(name), bytes)]);
        let snapshot = blocking(move || space.from_files(empty(), &file)).await?;
        Ok((snapshot, self.files.pin(atespace, snapshot)))
    }

    /// Writes a Snapshot of pinned `volumes`, in place of any that has the name. If the owner writes it, it is the
    /// owner's alone.
    pub async fn keep(&self, caller: Caller, name: Name, tags: Tags, volumes: Files) -> Result<()> {
        let settings = SnapshotSettings { owner_only: caller == Caller::Owner, ..SnapshotSettings::default() };
        let body = Body::Snapshot(SnapshotSpec { volumes, settings, ..SnapshotSpec::default() });
        let metadata = Metadata { name: name.name, atespace: name.atespace, tags, ..Metadata::default() };
        self.images.put_patiently(caller, Manifest { metadata, body }).await.map(drop)
    }
}
