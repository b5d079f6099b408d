//! Changes as `ax.v1` carries them.

use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::OsStringExt;

use ax_core::id::{ObjectId, ParseError};
use ax_proto::v1::pull_response::{Data, File, Item};
use ax_proto::v1::{FileChange, FileVersion};

use super::databases::Decisions;
use super::merge::{Emit, Incoming};
use super::{Change, GitRef, Merged, Merger, StoredChange, Version, contents};
use crate::{Error, Space, load};

impl From<Change> for FileChange {
    fn from(change: Change) -> Self {
        let version = |version| match version {
            Version::File { executable, size, digest } => {
                FileVersion { executable, size, digest: digest.0.into(), target: Vec::new() }
            }
            Version::Link(target) => FileVersion { target: target.into_os_string().into_vec(), ..Default::default() },
        };
        Self {
            path: change.path.into_os_string().into_vec(),
            old: change.old.map(version),
            new: change.new.map(version),
        }
    }
}

impl TryFrom<FileChange> for Change {
    type Error = ParseError;

    fn try_from(change: FileChange) -> Result<Self, ParseError> {
        let version = |FileVersion { executable, size, digest, target }| match <[u8; 32]>::try_from(digest) {
            Ok(digest) => Ok(Version::File { executable, size, digest: ObjectId(digest) }),
            Err(_) if !target.is_empty() => Ok(Version::Link(OsString::from_vec(target).into())),
            Err(_) => Err(ParseError("a file's version has neither a digest nor a target".into())),
        };
        let (old, new) = (change.old.map(version).transpose()?, change.new.map(version).transpose()?);
        Ok(Self { path: OsString::from_vec(change.path).into(), old, new })
    }
}

impl From<GitRef> for ax_proto::v1::GitRef {
    fn from(GitRef { repository, name, id }: GitRef) -> Self {
        Self { repository: repository.into_os_string().into_vec(), name, id }
    }
}

/// A change, and what became of it.
pub type Fate = (Change, Result<Merged, Error>);

impl Space {
    /// Passes on all that [`Merger::merge_all`] needs. Deletions come first, since they make room.
    pub fn send(&self, mut changes: Vec<StoredChange>, send: impl Fn(Item) -> io::Result<()>) -> Result<(), Error> {
        let send = |item| send(item).map_err(Error::Visit);
        changes.sort_by_key(|change| !change.is_deletion() || change.is_in_database());
        changes.iter().try_for_each(|stored| {
            send(Item::File(File {
                change: Some(stored.change().into()),
                base: stored.base(self)?,
                withheld_modes: stored.withheld_modes.clone(),
                reverts_edit: stored.reverts_edit,
                database: stored.database.iter().cloned().map(Into::into).collect(),
            }))?;
            contents(stored.new.as_ref()).map_or(Ok(()), |new| {
                load::content(self, new, |offset, bytes| send(Item::Data(Data { offset, bytes })))
            })
        })
    }
}

impl Merger {
    /// Merges those of the changes that are `wanted`. If `receive` fails, the file that was cut off stays as it was.
    pub fn merge_all<E: From<ParseError> + From<Error>>(
        &self,
        mut receive: impl FnMut() -> Result<Option<Item>, E>,
        mut wanted: impl FnMut(&Change) -> Result<bool, E>,
    ) -> Result<Vec<Fate>, E> {
        // `ahead` holds the item that ended a file's data.
        let (mut ahead, mut fates, mut decisions) = (None, Vec::new(), Decisions::default());
        while let Some(item) = ahead.take().unwrap_or_else(&mut receive)? {
            let Item::File(file) = item else { continue };
            let change = Change::try_from(file.change.unwrap_or_default())?;
            if !wanted(&change)? {
                continue;
            }
            let incoming = Incoming {
                change: change.clone(),
                base: Some(file.base),
                withheld_modes: file.withheld_modes,
                attributes: None,
                reverts_edit: file.reverts_edit,
                database: file.database.into_iter().map(Change::try_from).collect::<Result<_, _>>()?,
            };
            let data = |emit: Emit<'_>| {
                while let Ok(Some(Item::Data(data))) = ahead.insert(receive()) {
                    emit(data.offset, &data.bytes)?;
                }
                if matches!(ahead, Some(Err(_))) { Err(Error::Changed(change.path.clone())) } else { Ok(()) }
            };
            fates.push(self.journaled(change.clone(), || self.merge_one(incoming, &mut decisions, data))?);
        }
        Ok(fates)
    }
}
