//! COPY and ADD.

use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use ax_core::id::SnapshotId;
use ax_core::owner::ROOT_IDS;
use ax_snapshot::{EntryKind, Exclusions, Glob, Root, RootEditor, Tree};

use super::mode::ModeChange;
use super::{Editor, Input};
use crate::error::{Result, refuse};
use crate::stage::{Copy, cleaned};

/// One thing to copy.
struct Piece {
    /// Its path below a destination that is a folder. It is empty for a folder of which only the contents are copied.
    name: PathBuf,
    tree: Tree,
}

impl Editor {
    /// Returns the root's changes after the copy, and a hash of what was copied where.
    pub fn copy(&mut self, root: &Root, copy: &Copy, inputs: Vec<Input>) -> Result<(SnapshotId, String)> {
        let (owner, mode) = (self.owner(root, &copy.owner)?, ModeChange::parse(&copy.mode)?);
        let mut pieces = Vec::new();
        for input in inputs {
            pieces.extend(self.pieces(copy, input)?);
        }
        let destination = self.0.resolve(root, &copy.destination)?;
        let is_folder = copy.into_folder
            || copy.keeps_parents
            || pieces.iter().any(|piece| piece.tree.is_folder())
            || self.0.kind(root, &destination)? == Some(EntryKind::Folder);
        if !is_folder && pieces.len() > 1 {
            refuse!("several files cannot all become {0}; write {0}/ for a folder", copy.destination.display());
        }
        let maker = owner.unwrap_or(ROOT_IDS);
        let mut whole = Tree::folder(maker);
        for Piece { name, mut tree } in pieces {
            owner.into_iter().for_each(|owner| tree.set_owner(owner));
            tree.change_modes(|own, is_folder| mode.apply(own, is_folder));
            if tree.is_folder() && name.as_os_str().is_empty() {
                tree = tree.contents(maker);
            }
            whole.add(&if is_folder { destination.join(name) } else { destination.clone() }, tree, maker)?;
        }
        let digest = whole.digest();
        Ok((self.0.put(root, whole)?, digest))
    }

    fn pieces(&mut self, copy: &Copy, input: Input) -> Result<Vec<Piece>> {
        let (root, pattern) = match input {
            Input::Path { root, pattern } => (root, pattern),
            Input::Text { name, text } => {
                let name = cleaned(name.as_ref()).iter().skip(1).collect();
                return Ok(vec![Piece { name, tree: self.0.file(text.as_bytes(), 0o644)? }]);
            }
            Input::Download { root, path, name } => {
                let piece = self.piece(&root, &path, name.into(), copy.unpacks[1], &Exclusions::default())?;
                return Ok(Vec::from_iter(piece));
            }
        };
        let mut exclusions = Exclusions::default();
        copy.exclude.iter().try_for_each(|pattern| exclusions.add(pattern))?;
        // `--parents` keeps the folders after a `/./`, or all of them.
        let pivot = pattern.split_once("/./").map_or(1, |(above, _)| cleaned(above.as_ref()).iter().count());
        let (mut pieces, mut paths) = (Vec::new(), Vec::new());
        let names =
            cleaned(pattern.as_ref()).iter().skip(1).map(|name| name.to_string_lossy().into()).collect::<Vec<_>>();
        self.expand(&root, "/".into(), &names, copy.keeps_parents, &mut paths)?;
        for path in paths {
            let name = PathBuf::from(path.file_name().unwrap_or_default());
            let real = match path.parent().filter(|_| copy.keeps_links) {
                Some(folder) => self.0.resolve(&root, folder)?.join(&name),
                None => self.0.resolve(&root, &path)?,
            };
            let is_folder = self.0.kind(&root, &real)? == Some(EntryKind::Folder);
            let name = match copy.keeps_parents {
                true => path.iter().skip(pivot).collect(),
                false if is_folder => PathBuf::new(),
                false => name,
            };
            if exclusions.excludes(&name) {
                continue;
            }
            match self.piece(&root, &real, name, copy.unpacks[0], &exclusions)? {
                Some(piece) => pieces.push(piece),
                None if has_wildcards(&pattern) => {}
                None => refuse!("{}", missing(&pattern, &copy.from)),
            }
        }
        Ok(pieces)
    }

    fn piece(
        &mut self,
        root: &Root,
        path: &Path,
        name: PathBuf,
        unpacks: bool,
        rules: &Exclusions,
    ) -> Result<Option<Piece>> {
        if unpacks && let Some(Some(tree)) = self.0.open(root, path, unpack)? {
            return Ok(Some(Piece { name: PathBuf::new(), tree }));
        }
        Ok(self.0.read(root, path, rules)?.map(|tree| Piece { name, tree }))
    }

    /// Adds the paths below `at` that `names` match. With `is_deep`, a name `**` stands for any number of folders.
    fn expand(
        &self,
        root: &Root,
        at: PathBuf,
        names: &[String],
        is_deep: bool,
        found: &mut Vec<PathBuf>,
    ) -> Result<()> {
        let Some((name, rest)) = names.split_first() else {
            found.push(at);
            return Ok(());
        };
        if !has_wildcards(name) {
            return self.expand(root, at.join(name), rest, is_deep, found);
        }
        let (glob, is_any_depth) = (Glob::of_path(name)?, is_deep && name == "**");
        if is_any_depth {
            self.expand(root, at.clone(), rest, is_deep, found)?;
        }
        for (entry, kind) in self.0.list(root, &self.0.resolve(root, &at)?)? {
            if is_any_depth && kind == EntryKind::Folder && !rest.is_empty() {
                self.expand(root, at.join(entry), names, is_deep, found)?;
            } else if !is_any_depth && glob.matches(&entry.to_string_lossy()) {
                self.expand(root, at.join(entry), rest, is_deep, found)?;
            }
        }
        Ok(())
    }
}

pub(super) fn missing(path: &str, from: &str) -> String {
    match from {
        "" => format!("the context has no {path}, or .dockerignore leaves it out"),
        from => format!("{from} has no {path}"),
    }
}

fn has_wildcards(text: &str) -> bool {
    text.contains(['*', '?', '['])
}

/// Returns what a tar archive holds, whether or not it is compressed. Its name does not count, as in Docker.
pub fn unpack(editor: &mut RootEditor, file: &mut dyn Read) -> Result<Option<Tree>, ax_snapshot::Error> {
    let mut file = BufReader::new(file);
    let mut plain: Box<dyn Read> = match file.fill_buf().map_err(ax_snapshot::Error::Visit)? {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(file)),
        [b'B', b'Z', b'h', ..] => Box::new(bzip2::bufread::MultiBzDecoder::new(file)),
        [0xfd, b'7', b'z', b'X', b'Z', ..] => Box::new(lzma_rust2::XzReader::new(file, true)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(zstd::Decoder::with_buffer(file).map_err(ax_snapshot::Error::Visit)?),
        _ => Box::new(file),
    };
    editor.unpack(&mut plain)
}
