//! Plans the `.git` folder that a sandbox gets: one that stands alone, and that holds no credentials.

use std::collections::{BTreeMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use super::{Layout, config, git_output, reader, settings_in};
use crate::error::{At, Result};

/// Other working trees and submodules get a `.git` of their own, and the rest can hold URLs.
const FOLDERS_LEFT_OUT: [&str; 5] = ["worktrees", "modules", "remotes", "branches", "reftable"];
/// These folders hold the state of one working tree.
const OWN_FOLDERS: [&str; 3] = ["rebase-merge", "rebase-apply", "sequencer"];
const SHARED_FILES: [&str; 3] = ["packed-refs", "shallow", "description"];

/// A file in the copy with the output of `git diff-index --cached -z HEAD`, if anything is staged. From this and the
/// index, a pull learns what was committed without reading git's objects.
pub(crate) const STAGED: &str = "ax-staged";

type Parts = BTreeMap<OsString, Part>;

/// An entry of a folder that exists nowhere on disk as a whole.
pub(crate) enum Part {
    /// The file, link or folder at this absolute path.
    Disk(PathBuf),
    /// A file that was written for this import, so that its time means nothing.
    Scratch(PathBuf),
    Bytes(Vec<u8>),
    Folder(Parts),
}

impl Layout {
    /// Adds to `scratch` the folders that must last as long as the parts are read.
    pub(crate) fn parts(&self, scratch: &mut Vec<TempDir>) -> Result<Part> {
        let is_linked = self.own != self.common;
        let mut parts = list(&self.common, |name, is_folder| match is_folder {
            true => !(FOLDERS_LEFT_OUT.contains(&name) || is_linked && OWN_FOLDERS.contains(&name)),
            false => SHARED_FILES.contains(&name),
        })?;
        parts.extend(list(
            &self.own,
            |name, is_folder| if is_folder { OWN_FOLDERS.contains(&name) } else { is_state(name) },
        )?);

        let mut logs = cleaned_logs(&self.common.join("logs"))?;
        if is_linked {
            logs.remove(OsStr::new("HEAD"));
            logs.extend(cleaned_logs(&self.own.join("logs"))?.remove_entry(OsStr::new("HEAD")));
            let mut info = list(&self.common.join("info"), |name, _| name != "sparse-checkout")?;
            info.extend(list(&self.own.join("info"), |_, _| true)?);
            parts.insert("info".into(), Part::Folder(info));
        }
        parts.insert("logs".into(), Part::Folder(logs));

        let uses_lfs = parts.contains_key(OsStr::new("lfs"));
        if uses_lfs {
            parts.insert("lfs".into(), Part::Folder(list(&self.common.join("lfs"), |name, _| name == "objects")?));
            // Git LFS's hooks fail where the program is missing, and they only talk to its server.
            let hooks = self.common.join("hooks");
            let is_of_lfs =
                |name: &str| fs::read_to_string(hooks.join(name)).is_ok_and(|text| text.contains("git lfs post-"));
            parts.insert("hooks".into(), Part::Folder(list(&hooks, |name, _| !is_of_lfs(name))?));
        }
        let staged = self.ask(&["diff-index", "--cached", "-z", "--no-renames", "--ignore-submodules", "HEAD", "--"]);
        parts.extend(staged.ok().filter(|list| !list.is_empty()).map(|list| (STAGED.into(), Part::Bytes(list))));
        let settings = self.settings();
        parts.insert("config".into(), Part::Bytes(config::for_sandbox(&settings, uses_lfs).into()));
        if config::last(&settings, "extensions.refstorage") == Some("reftable") {
            parts.extend(self.references_as_files()?);
        }
        if self.common.join("objects/info/alternates").is_file() {
            let folder = tempfile::tempdir().at(&std::env::temp_dir())?;
            parts.insert("objects".into(), self.objects_with_borrowed(folder.path())?);
            scratch.push(folder);
        }
        Ok(Part::Folder(parts))
    }

    fn ask(&self, arguments: &[&str]) -> Result<Vec<u8>> {
        git_output(reader(&self.top).args(arguments), b"")
    }

    /// Converts a reftable to `HEAD` and `packed-refs`, which a pull and every version of git can read.
    fn references_as_files(&self) -> Result<Parts> {
        let line = |bytes: Vec<u8>| Part::Bytes(if bytes.is_empty() { bytes } else { [&bytes[..], b"\n"].concat() });
        let head = self.ask(&["symbolic-ref", "--quiet", "HEAD"]).map(|name| [b"ref: ", &name[..]].concat());
        Ok(Parts::from([
            ("HEAD".into(), line(head.or_else(|_| self.ask(&["rev-parse", "HEAD"]))?)),
            ("packed-refs".into(), line(self.ask(&["for-each-ref", "--format=%(objectname) %(refname)"])?)),
            ("refs".into(), Part::Folder(Parts::new())),
        ]))
    }

    /// Returns the repository's own objects, and a pack of those that it borrows. The lender's other objects stay out.
    fn objects_with_borrowed(&self, scratch: &Path) -> Result<Part> {
        let objects = self.common.join("objects");
        let alternates = objects.join("info/alternates");
        let mut lent = Vec::new();
        for lender in lines(&fs::read(&alternates).at(&alternates)?).map(|line| objects.join(OsStr::from_bytes(line))) {
            if lender.is_dir() {
                let all = ["cat-file", "--batch-all-objects", "--unordered", "--batch-check=%(objectname)"];
                lent.push(git_output(reader(&self.top).env("GIT_OBJECT_DIRECTORY", lender).args(all), b"")?);
            }
        }
        let lent: HashSet<_> = lent.iter().flat_map(|ids| lines(ids)).collect();
        let walk = ["rev-list", "--objects", "--no-object-names", "--all", "--reflog", "--indexed-objects"];
        let used = self.ask(&[&walk[..], &["--missing=allow-promisor"]].concat())?;
        let mut borrowed: Vec<_> = lines(&used).filter(|id| lent.contains(id)).collect();
        // The same objects give the same pack, which is then sent only once.
        borrowed.sort_unstable();

        let mut packs = list(&objects.join("pack"), |name, _| !name.starts_with("multi-pack-index"))?;
        if !borrowed.is_empty() {
            let pack = scratch.join("borrowed.pack");
            let mut packer = reader(&self.top);
            packer.args(["pack-objects", "--quiet", "--threads=1", "--stdout"]).stdout(File::create(&pack).at(&pack)?);
            git_output(&mut packer, &[borrowed.join(&b'\n'), b"\n".into()].concat())?;
            let name = git_output(reader(&self.top).arg("index-pack").arg(&pack), b"")?;
            for kind in ["pack", "idx"] {
                let name = format!("pack-{}.{kind}", String::from_utf8_lossy(&name));
                packs.insert(name.into(), Part::Scratch(pack.with_extension(kind)));
            }
        }
        let mut parts = list(&objects, |name, _| name != "info")?;
        parts.insert("pack".into(), Part::Folder(packs));
        Ok(Part::Folder(parts))
    }
}

/// Returns what to send in place of `path`, if it can hold the credentials of a repository that is not named `.git`: a
/// bare one, or one made with `--separate-git-dir`.
pub(crate) fn cleaned_part(path: &Path) -> Result<Option<Part>> {
    let Some((folder, name)) = path.parent().zip(path.file_name().and_then(OsStr::to_str)) else { return Ok(None) };
    let is_in_repository =
        || folder.join("HEAD").is_file() && (folder.join("objects").is_dir() || folder.join("commondir").is_file());
    let kind = || path.symlink_metadata().ok().filter(|_| is_in_repository());
    Ok(match name {
        "config" | "config.worktree" if kind().is_some_and(|kind| kind.is_file()) => {
            config::for_copy_in_place(&settings_in(Path::new("/"), path)).map(|text| Part::Bytes(text.into()))
        }
        "FETCH_HEAD" if kind().is_some_and(|kind| kind.is_file()) => Some(cleaned_log(path)?),
        "logs" if kind().is_some_and(|kind| kind.is_dir()) => Some(Part::Folder(cleaned_logs(path)?)),
        _ => None,
    })
}

/// Returns whether `name` is the index, `HEAD` or a file such as `MERGE_MSG`. `FETCH_HEAD` is left out, since it has
/// URLs.
fn is_state(name: &str) -> bool {
    let is_upper_case = name.bytes().all(|byte| byte.is_ascii_uppercase() || byte == b'_');
    name == "index" || name.starts_with("sharedindex.") || (is_upper_case && name != "FETCH_HEAD")
}

fn lines(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    bytes.split(|byte| *byte == b'\n').filter(|line| !line.is_empty())
}

/// Returns the entries that are `wanted`, given their names and whether they are folders. A link is not followed.
fn list(folder: &Path, wanted: impl Fn(&str, bool) -> bool) -> Result<Parts> {
    let mut parts = Parts::new();
    if folder.symlink_metadata().is_ok_and(|found| found.is_dir()) {
        for entry in fs::read_dir(folder).at(folder)? {
            let entry = entry.at(folder)?;
            if wanted(&entry.file_name().to_string_lossy(), entry.path().is_dir()) {
                parts.insert(entry.file_name(), Part::Disk(entry.path()));
            }
        }
    }
    Ok(parts)
}

/// Returns the reflogs in `folder` without credentials. A reflog quotes commands such as `git pull URL`.
fn cleaned_logs(folder: &Path) -> Result<Parts> {
    let mut parts = list(folder, |_, _| true)?;
    for (name, part) in &mut parts {
        let path = folder.join(name);
        match path.symlink_metadata() {
            Ok(found) if found.is_dir() => *part = Part::Folder(cleaned_logs(&path)?),
            Ok(found) if found.is_file() => *part = cleaned_log(&path)?,
            _ => {}
        }
    }
    Ok(parts)
}

fn cleaned_log(path: &Path) -> Result<Part> {
    Ok(Part::Bytes(config::without_credentials(&String::from_utf8_lossy(&fs::read(path).at(path)?)).into()))
}
