//! Makes Python's editable installs (`pip install -e`) import the sandbox's copy of a project, not the machine's.

use std::fs;
use std::path::{Path, PathBuf};

use ax_core::spec::WORKSPACE;

const LARGEST_FILE: u64 = 1 << 20;

/// Returns the files in `environment` that point into the project, each rewritten to point into the workspace.
/// `is_project` says whether a folder of the machine, by its real path, is the one that the workspace was copied from.
pub(crate) fn redirections(environment: &Path, is_project: impl Fn(&Path) -> bool) -> Vec<(PathBuf, String)> {
    let Ok(real_environment) = environment.canonicalize() else { return Vec::new() };
    let in_workspace = |path: &str| {
        let path = Path::new(path);
        let project = path.ancestors().find(|folder| folder.canonicalize().is_ok_and(|real| is_project(&real)))?;
        // The environment is often in the project, and is mounted, not copied.
        let below = path.strip_prefix(project).ok().filter(|_| !path.starts_with(environment))?;
        Path::new(WORKSPACE).iter().chain(below).collect::<PathBuf>().into_os_string().into_string().ok()
    };
    let entries = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let files = entries(environment.join("lib")).flat_map(|python| entries(python.join("site-packages")));
    let redirect = |file: PathBuf| {
        let name = file.file_name()?.to_str()?;
        let is_list = name.ends_with(".pth") || name.ends_with(".egg-link");
        // Import hooks, such as __editable___app_finder.py from setuptools and _editable_impl_app.py from Hatch.
        let is_hook = name.starts_with('_') && name.contains("editable") && name.ends_with(".py");
        // The server can read more than the sandbox, so it follows no link out of the environment.
        let is_own = || file.canonicalize().is_ok_and(|real| real.starts_with(&real_environment));
        let is_small = || file.metadata().is_ok_and(|it| it.is_file() && it.len() <= LARGEST_FILE);
        let text = ((is_list || is_hook) && is_own() && is_small()).then(|| fs::read_to_string(&file))?.ok()?;
        let redirected = replace_paths(&text, in_workspace);
        (redirected != text).then_some((file, redirected))
    };
    files.filter_map(redirect).collect()
}

/// Replaces the absolute paths that are a whole line or a whole Python string.
fn replace_paths(text: &str, replace: impl Fn(&str) -> Option<String>) -> String {
    let piece = |piece: &str| piece.starts_with('/').then(|| replace(piece)).flatten().unwrap_or_else(|| piece.into());
    let line = |line: &str| {
        let content = line.trim_end();
        if content.starts_with('/') {
            return piece(content) + &line[content.len()..];
        }
        let quoted = |line: &str, quote: &str| Vec::from_iter(line.split(quote).map(piece)).join(quote);
        quoted(&quoted(line, "\""), "'")
    };
    text.split_inclusive('\n').map(line).collect()
}
