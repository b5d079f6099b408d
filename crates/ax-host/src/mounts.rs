//! What mounted programs need in order to run: their place in `PATH`, a virtualenv's interpreter, and the project that
//! it has as an editable install.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use ax_config::installed::{SYSTEM_PATH, interpreter_folders, is_system, links_from, virtualenv_of};
use ax_core::folders::Folders;
use ax_core::spec::Profile;

use crate::editable;
use crate::error::{Error, Result, blocking};

/// How many entries of a folder are searched for virtualenvs.
const MOST_ENTRIES: usize = 1000;

/// The parts of the machine that a sandbox can see.
#[derive(Default)]
pub(crate) struct Mounts {
    pub(crate) paths: Vec<PathBuf>,
    /// Files below `paths` whose contents the sandbox sees replaced, each with its new text.
    pub(crate) covers: Vec<(PathBuf, String)>,
}

/// Returns the profile's mounts, plus the interpreter of each virtualenv that is a mount, is directly inside one, or is
/// reached through the search path or `program`.
pub(crate) async fn gather(profile: &Profile, program: Option<String>, known: &Folders) -> Result<Mounts> {
    let mut mounts: Vec<_> = profile.mounts.iter().map(|mount| mount.path.clone()).collect();
    if mounts.is_empty() {
        return Ok(Mounts::default());
    }
    let known = known.clone();
    let searched: Vec<_> = profile.search_path.iter().map(PathBuf::from).collect();
    blocking(move || {
        let is_mounted = |path: &Path| mounts.iter().any(|mount| path.starts_with(mount));
        let entries = |folder: &PathBuf| std::fs::read_dir(folder).into_iter().flatten().flatten().take(MOST_ENTRIES);
        let within = mounts.iter().chain(&searched).flat_map(entries).map(|entry| entry.path());
        let starts = within.chain(mounts.clone()).chain(program.map(PathBuf::from)).filter(|path| is_mounted(path));
        let paths: Vec<_> = starts.flat_map(|path| links_from(&path)).collect();
        let virtualenvs: BTreeSet<_> =
            paths.iter().filter_map(|path| virtualenv_of(path)).filter(|found| is_mounted(found)).collect();
        // A conda environment or a Python from pyenv has a site-packages too.
        let prefixes = mounts.iter().map(PathBuf::as_path).chain(searched.iter().filter_map(|bin| bin.parent()));
        let environments: BTreeSet<_> = prefixes.filter(|it| is_mounted(it)).chain(virtualenvs.clone()).collect();
        let machine = rustix::system::uname();
        let is_project = |folder: &Path| known.came_from(machine.nodename().to_bytes(), folder);
        let covers = environments.into_iter().flat_map(|found| editable::redirections(found, is_project)).collect();
        let needed = virtualenvs.into_iter().flat_map(interpreter_folders);
        let needed: BTreeSet<_> = needed.filter(|folder| !is_mounted(folder) && !is_system(folder)).collect();
        mounts.extend(needed);
        Ok::<_, Error>(Mounts { paths: mounts, covers })
    })
    .await
}

/// Returns a `PATH` variable with `folders` in front of the `PATH` in `env`, or None if `folders` is empty.
pub(crate) fn search_path<'a>(
    folders: &[String],
    env: impl DoubleEndedIterator<Item = &'a (String, String)>,
) -> Option<(String, String)> {
    let rest = env.rev().find(|(name, _)| name == "PATH").map_or(SYSTEM_PATH, |(_, value)| value);
    (!folders.is_empty()).then(|| ("PATH".into(), format!("{}:{rest}", folders.join(":"))))
}
