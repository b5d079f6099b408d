//! What instructions do to a stage's files.

mod copy;
mod java;
mod mode;
mod step;

use std::io::Read;
use std::path::{Path, PathBuf};

use ax_core::id::SnapshotId;
use ax_core::owner::{Accounts, Ids, MAX_ACCOUNTS_BYTES, ROOT_IDS};
use ax_snapshot::{EntryKind, Root, RootEditor, Tree};

pub use self::copy::unpack;
pub use self::step::Mounted;
use crate::error::{Error, Result};

/// Something to copy or to mount.
#[derive(Debug, Clone)]
pub enum Input {
    /// To copy, `pattern` may have wildcards.
    Path {
        root: Root,
        pattern: String,
    },
    Text {
        name: String,
        text: String,
    },
    /// The file at `path`, which is to be called `name`.
    Download {
        root: Root,
        path: PathBuf,
        name: String,
    },
}

pub struct Editor(pub RootEditor);

impl Editor {
    /// Returns the root's changes once it has a folder at `path`. Those that were missing belong to `owner`.
    pub fn make_folder(&mut self, root: &Root, path: &Path, owner: &str) -> Result<SnapshotId> {
        let path = self.0.resolve(root, path)?;
        if self.0.kind(root, &path)? == Some(EntryKind::Folder) {
            return Ok(root.changes);
        }
        let owner = self.owner(root, owner)?.unwrap_or(ROOT_IDS);
        self.place(root, &path, Tree::folder(owner), owner)
    }

    fn place(&mut self, root: &Root, path: &Path, tree: Tree, owner: Ids) -> Result<SnapshotId> {
        let mut whole = Tree::folder(owner);
        whole.add(path, tree, owner)?;
        Ok(self.0.put(root, whole)?)
    }

    /// Looks `USER[:GROUP]` up in the root's own accounts. A uid alone is the gid too.
    fn owner(&mut self, root: &Root, written: &str) -> Result<Option<Ids>> {
        if written.is_empty() {
            return Ok(None);
        }
        let accounts = self.accounts(root)?;
        let account = accounts.find(written).map_err(Error::Instruction)?;
        Ok(Some(if written.parse::<u32>().is_ok() { (account.uid, account.uid) } else { account.ids() }))
    }

    fn accounts(&mut self, root: &Root) -> Result<Accounts> {
        let [passwd, group] = ["/etc/passwd", "/etc/group"].map(|path| self.text(root, Path::new(path)));
        Ok(Accounts { passwd: passwd?.unwrap_or_default(), group: group?.unwrap_or_default() })
    }

    /// Reads a small file, following links.
    fn text(&mut self, root: &Root, path: &Path) -> Result<Option<String>> {
        Ok(self.bytes(root, path)?.map(|bytes| String::from_utf8_lossy(&bytes).into()))
    }

    fn bytes(&mut self, root: &Root, path: &Path) -> Result<Option<Vec<u8>>> {
        let read = |_: &mut RootEditor, file: &mut dyn Read| {
            let mut bytes = Vec::new();
            file.take(MAX_ACCOUNTS_BYTES as u64).read_to_end(&mut bytes).map_err(ax_snapshot::Error::Visit)?;
            Ok(bytes)
        };
        Ok(self.0.open(root, &self.0.resolve(root, path)?, read)?)
    }
}
