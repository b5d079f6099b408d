//! How a program is installed on this machine: its links, and the Python that its virtualenv was made from.

use std::fs;
use std::path::{Component, Path, PathBuf};

/// A sandbox's `PATH`, unless its image has one.
pub const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const VIRTUALENV: &str = "pyvenv.cfg";
const LIBRARIES: [&str; 2] = ["lib", "lib64"];
/// Linux follows at most this many symbolic links.
const MAX_LINKS: usize = 40;

/// Whether `path` is in a system folder, which a sandbox gets from the host or from its image.
pub fn is_system(path: &Path) -> bool {
    ["/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc"].iter().any(|own| path.starts_with(own))
}

/// Returns the absolute `path`, followed by each target in its chain of symbolic links.
pub fn links_from(path: &Path) -> Vec<PathBuf> {
    let follow = |link: &PathBuf| {
        let target = link.parent()?.join(fs::read_link(link).ok()?);
        let mut plain = PathBuf::new();
        for part in target.components() {
            if part == Component::ParentDir { _ = plain.pop() } else { plain.push(part) }
        }
        // If a folder on the path is a link, ".." leads elsewhere than the text suggests.
        let folder = target.parent()?.canonicalize().ok()?;
        if plain.parent()?.canonicalize().is_ok_and(|same| same == folder) {
            Some(plain)
        } else {
            Some(folder.join(target.file_name()?))
        }
    };
    std::iter::successors(Some(path.to_owned()), follow).take(MAX_LINKS).collect()
}

/// Returns the virtualenv that `path` is, or is in.
pub fn virtualenv_of(path: &Path) -> Option<&Path> {
    path.ancestors().find(|folder| folder.join(VIRTUALENV).is_file())
}

/// Returns the folders that a virtualenv's interpreter needs. The virtualenv is untrusted, so these are only the `bin`
/// and `lib` of a real Python installation, and each `bin` with a link on the way to it.
pub fn interpreter_folders(virtualenv: &Path) -> Vec<PathBuf> {
    let links = links_from(&virtualenv.join("bin/python"));
    let mut bins: Vec<_> = links.iter().filter_map(|link| link.parent()).filter(|bin| bin.ends_with("bin")).collect();
    if bins.last().is_none_or(|bin| libraries(bin).is_empty()) {
        bins.clear();
    }
    // If the virtualenv has a copy of Python in place of a link, its `home` setting names the installation.
    let settings = fs::read_to_string(virtualenv.join(VIRTUALENV)).unwrap_or_default();
    let home = settings.lines().filter_map(|line| line.split_once('=')).find(|(key, _)| key.trim() == "home");
    bins.extend(home.map(|(_, bin)| Path::new(bin.trim())).filter(|bin| !libraries(bin).is_empty()));
    bins.into_iter().flat_map(|bin| libraries(bin).into_iter().chain([bin.into()])).collect()
}

/// Returns the folders beside `bin` that hold Python's standard library.
fn libraries(bin: &Path) -> Vec<PathBuf> {
    let is_plain = bin.is_absolute() && bin.components().all(|part| part != Component::ParentDir);
    let Some(prefix) = bin.parent().filter(|_| is_plain && bin.ends_with("bin")) else { return Vec::new() };
    let has_python = |library: &PathBuf| {
        fs::read_dir(library).into_iter().flatten().flatten().any(|entry| {
            let name = entry.file_name();
            ["python", "pypy"].iter().any(|start| name.to_string_lossy().starts_with(start))
                && entry.path().join("os.py").is_file()
        })
    };
    LIBRARIES.iter().map(|name| prefix.join(name)).filter(has_python).collect()
}
