//! Finds the smallest set of host paths that a sandbox needs to run an installed program. The user did not name these
//! paths, so they must hold only code. Folders that keep logins, such as `~/.local/bin`, `~/.codex` or npm's prefix,
//! are never among them.

use std::path::{Path, PathBuf};

use ax_config::installed::{interpreter_folders, is_system, links_from, virtualenv_of};
use ax_core::spec::Profile;

use crate::mount_advice::{MAX_INTERPRETERS, find_in_user_path, interpreter_name, is_shared, packages_around};

#[derive(Default)]
pub(super) struct Installation {
    /// The path by which the sandbox starts the program.
    pub(super) program: String,
    pub(super) mounts: Vec<PathBuf>,
    /// The folders of the program's interpreters.
    pub(super) search_path: Vec<String>,
}

impl Installation {
    /// Returns `None` if the program cannot be mounted. Paths that `flags` already mount are left out.
    pub(super) fn find(command: &str, flags: &Profile) -> Option<Self> {
        let is_mounted = |path: &Path| flags.mounts.iter().any(|mount| path.starts_with(&mount.path));
        let found = find_in_user_path(command)?;
        // A version manager's shim must be called by its own name.
        let links = links_from(&found);
        let program = if links.iter().all(|link| is_mounted(link)) { found } else { found.canonicalize().ok()? };
        if is_system(&program) && !flags.image.is_empty() {
            return None;
        }
        let mut installation = Self { program: program.to_str()?.into(), ..Self::default() };
        // A virtualenv's interpreter is mounted with the virtualenv.
        let interpreter = |script: &PathBuf| {
            find_in_user_path(&interpreter_name(script).filter(|_| virtualenv_of(script).is_none())?)?
                .canonicalize()
                .ok()
        };
        let chain = std::iter::successors(Some(program), interpreter).take(1 + MAX_INTERPRETERS);
        for (depth, path) in chain.enumerate().filter(|(_, path)| !is_system(path) && !is_mounted(path)) {
            installation.mounts.extend(code_of(&path));
            installation.search_path.extend(path.parent().and_then(Path::to_str).filter(|_| depth > 0).map(Into::into));
        }
        Some(installation)
    }
}

/// Returns the paths of the program and of what it loads.
fn code_of(program: &Path) -> Vec<PathBuf> {
    // The virtualenv is not mounted whole, because it may hold a pip.conf or be the project's own folder.
    if let Some(virtualenv) = virtualenv_of(program).filter(|virtualenv| !is_shared(virtualenv)) {
        let own = ["bin", "lib", "lib64", "pyvenv.cfg"].map(|name| virtualenv.join(name));
        let all = own.into_iter().chain(interpreter_folders(virtualenv));
        return all.filter(|path| path.exists() && !is_system(path)).collect();
    } else if let Some(packages) = packages_around(program) {
        return vec![packages.into()];
    }
    let prefix = program.parent().filter(|folder| folder.ends_with("bin")).and_then(Path::parent);
    match prefix.filter(|prefix| !is_shared(prefix) && prefix.join("lib").is_dir()) {
        Some(prefix) => vec![prefix.join("bin"), prefix.join("lib")],
        None => vec![program.into()],
    }
}
