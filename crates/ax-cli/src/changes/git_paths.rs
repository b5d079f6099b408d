//! The places in a user's folder, outside `.git`, from which git reads hooks and settings. A pull never writes there.

use std::path::{Path, PathBuf};

use anyhow::Result;
use ax_snapshot::{git_in, git_output};

use super::path_of;

/// Runs a git query. It starts no other program, so it is safe in another user's repository too.
fn ask(folder: &Path, arguments: &[&str]) -> Result<Vec<u8>> {
    Ok(git_output(git_in(folder).args(["-c", "safe.directory=*"]).args(arguments), b"")?)
}

pub(super) fn locate(folder: &Path, name: &str) -> Result<PathBuf> {
    Ok(folder.join(path_of(&ask(folder, &["rev-parse", "--git-path", name])?)))
}

/// Returns where git keeps the repository, the hooks and the configuration of `folder` and of its submodules. A setting
/// or a link can put any of them outside `.git`.
pub(super) fn own_folders(folder: &Path) -> Vec<PathBuf> {
    let found = [".", "objects/..", "hooks", "config"].into_iter().filter_map(|name| locate(folder, name).ok());
    let hooks = locate(folder, "hooks").into_iter().flat_map(std::fs::read_dir).flatten().flatten();
    let found = found.chain(hooks.map(|hook| hook.path())).chain(included_files(folder));
    let found = found.map(|path| resolved(&path)).filter(|path| !folder.starts_with(path));
    found.chain(submodules(folder).iter().flat_map(|top| own_folders(top))).collect()
}

/// Returns the submodules that are checked out.
fn submodules(folder: &Path) -> Vec<PathBuf> {
    let index = folder.join(".gitmodules").exists().then(|| ask(folder, &["ls-files", "--stage", "-z"]).ok()).flatten();
    let entries = index.iter().flat_map(|index| index.split(|byte| *byte == 0));
    let names = entries.filter_map(|entry| entry.strip_prefix(b"160000 ")?.splitn(2, |byte| *byte == b'\t').nth(1));
    names
        .map(|name| folder.join(path_of(name)))
        .filter(|top| resolved(top) == *top && top.join(".git").exists())
        .collect()
}

/// Returns the files that the configuration includes, whether they exist yet or not.
fn included_files(folder: &Path) -> Vec<PathBuf> {
    let query = ["config", "--null", "--show-origin", "--type=path", "--get-regexp", r"^include(if\..*)?\.path$"];
    let (top, found) = (ask(folder, &["rev-parse", "--show-cdup"]), ask(folder, &query).unwrap_or_default());
    let top = folder.join(path_of(&top.unwrap_or_default()));
    let fields: Vec<_> = found.split(|byte| *byte == 0).collect();
    let included = |pair: &[&[u8]]| {
        let (origin, value) = (pair[0].strip_prefix(b"file:")?, pair[1].splitn(2, |byte| *byte == b'\n').nth(1)?);
        Some(top.join(path_of(origin)).parent()?.join(path_of(value)))
    };
    fields.chunks_exact(2).filter_map(included).collect()
}

/// Resolves links and `..` in the part of `path` that exists.
fn resolved(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| match path.parent().zip(path.file_name()) {
        Some((parent, name)) => resolved(parent).join(name),
        None => path.into(),
    })
}
