//! Items as `ax.v1` carries them.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use ax_core::id::ParseError;
use ax_proto::v1::FileItem;
use ax_proto::v1::file_item::Kind;

use crate::Item;

impl From<Item> for FileItem {
    fn from(item: Item) -> Self {
        let bytes = |path: PathBuf| path.into_os_string().into_vec();
        let (kind, path, mode, mtime_ns, position, data) = match item {
            Item::Folder { path, mode, mtime_ns } => (Kind::Folder, path, mode, mtime_ns, 0, Vec::new()),
            Item::File { path, mode, mtime_ns, size } => (Kind::File, path, mode, mtime_ns, size, Vec::new()),
            Item::Data { offset, bytes } => (Kind::Data, PathBuf::new(), 0, 0, offset, bytes),
            Item::Link { path, target, mtime_ns } => (Kind::Link, path, 0, mtime_ns, 0, bytes(target)),
        };
        Self { kind: kind.into(), path: bytes(path), mode, mtime_ns, position, data }
    }
}

impl TryFrom<FileItem> for Item {
    type Error = ParseError;

    fn try_from(item: FileItem) -> Result<Self, ParseError> {
        let (kind, FileItem { path, mode, mtime_ns, position, data, .. }) = (item.kind(), item);
        let path = OsString::from_vec(path).into();
        Ok(match kind {
            Kind::Folder => Self::Folder { path, mode, mtime_ns },
            Kind::File => Self::File { path, mode, mtime_ns, size: position },
            Kind::Data => Self::Data { offset: position, bytes: data },
            Kind::Link => Self::Link { path, target: OsString::from_vec(data).into(), mtime_ns },
            Kind::Unspecified => return Err(ParseError("a file item has no kind".into())),
        })
    }
}
