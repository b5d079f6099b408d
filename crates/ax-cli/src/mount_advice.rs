//! Works out which `--mount` would let a sandbox run a program that is installed on this machine.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use ax_config::installed::{SYSTEM_PATH, is_system, links_from, virtualenv_of};
use ax_core::spec::Profile;

use crate::text;

/// How many `#!` lines are followed, and how many bytes of one are read. Both limits are Linux's.
pub(crate) const MAX_INTERPRETERS: usize = 4;
const MAX_LINE_BYTES: u64 = 256;

/// Returns advice for a command that was not found or could not be executed. For `sh -c`, every word of the script is
/// tried as the program.
pub(crate) fn advice_for_command(command: &[String], profile: &Profile) -> Option<String> {
    let script = match command {
        [shell, flag, script, ..] if shell.ends_with("sh") && flag.starts_with('-') && flag.ends_with('c') => script,
        _ => "",
    };
    let words = script.split(|c: char| !c.is_alphanumeric() && !"-_.+/".contains(c));
    command.first().map(String::as_str).into_iter().chain(words).find_map(|program| advice(program, profile))
}

/// Returns the program that a shell's `output` says was not found. An agent controls the output, so paths are rejected.
pub(crate) fn named_in(output: &str) -> Option<&str> {
    let line = output
        .lines()
        .find_map(|line| line.strip_suffix(": command not found").or(line.strip_suffix(": not found")))?;
    line.rsplit(": ").next().filter(|name| !name.contains('/'))
}

/// Says how to make `program` run in the sandbox. Returns `None` if this machine lacks the program too, or if neither a
/// mount nor its full path would help.
pub(crate) fn advice(program: &str, profile: &Profile) -> Option<String> {
    let (mut finder, mut actions) = (MountFinder { profile, folders: BTreeSet::new() }, Vec::new());
    let path = finder.find(program)?;
    if !program.contains('/') || program.starts_with('/') {
        finder.program(&path, 0);
    } else if virtualenv_of(&path).is_some() || path.iter().any(|name| name == "node_modules") {
        finder.program(&path, 0);
        actions.push(format!("run it as {}", text::word(&path.to_string_lossy())));
    } else {
        // The script itself is copied in by --dir, so only its interpreter needs a mount.
        finder.interpreter_of(&path, 0);
    }
    let mut folders = Vec::from_iter(finder.folders);
    folders.dedup_by(|inner, outer| inner.starts_with(outer));
    let flags: String =
        folders.iter().map(|path| format!(" --mount {}", text::word(&path.to_string_lossy()))).collect();
    if !flags.is_empty() {
        actions.insert(0, format!("add{flags}"));
    }
    (!actions.is_empty())
        .then(|| format!("To run {} from this machine, {}", text::word(program), actions.join(", and ")))
}

struct MountFinder<'a> {
    profile: &'a Profile,
    folders: BTreeSet<PathBuf>,
}

impl MountFinder<'_> {
    /// Looks for a program in the sandbox's `PATH`, then in the project's virtualenv and in the user's `PATH`.
    fn find(&mut self, name: &str) -> Option<PathBuf> {
        if name.contains('/') {
            return find_in_user_path(name);
        }
        let inside = self.profile.search_path.iter().map(String::as_str).chain(SYSTEM_PATH.split(':'));
        inside.map(|folder| Path::new(folder).join(name)).find(|path| is_program(path)).or_else(|| {
            let path = find_in_user_path(name);
            if path.as_deref().and_then(virtualenv_of).is_none()
                && let Some(virtualenv) = self.unmounted_virtualenv_with(name)
            {
                // The virtualenv needs its own mount even below a mounted folder, because only that adds it to the
                // sandbox's PATH.
                self.folders.insert(virtualenv.clone());
                return Some(virtualenv.join("bin").join(name));
            }
            let path = path?;
            // The sandbox may see this folder already, but searches it only if it is mounted.
            if is_system(&path) && self.profile.image.is_empty() {
                self.folders.extend(path.parent().map(Into::into));
            }
            Some(path)
        })
    }

    /// Finds an unmounted virtualenv that has the program `name`, in the current folder or in a mounted one.
    fn unmounted_virtualenv_with(&self, name: &str) -> Option<PathBuf> {
        let mounts = Vec::from_iter(self.profile.mounts.iter().map(|mount| mount.path.clone()));
        let projects = std::env::current_dir().into_iter().chain(mounts.clone());
        projects.flat_map(|project| [".venv", "venv", "env"].map(|folder| project.join(folder))).find(|folder| {
            let program = folder.join("bin").join(name);
            is_program(&program) && virtualenv_of(&program) == Some(folder.as_path()) && !mounts.contains(folder)
        })
    }

    fn program(&mut self, path: &Path, depth: usize) {
        for link in links_from(path) {
            let virtualenv = virtualenv_of(&link);
            let needed = virtualenv.unwrap_or(&link);
            if !is_system(needed) && !self.profile.mounts.iter().any(|mount| needed.starts_with(&mount.path)) {
                self.folders.insert(virtualenv.map_or_else(|| installation(&link), Into::into).into());
            }
            // Mounting a virtualenv also mounts its interpreter.
            if virtualenv.is_some() {
                return;
            }
        }
        self.interpreter_of(path, depth);
    }

    fn interpreter_of(&mut self, script: &Path, depth: usize) {
        let name = interpreter_name(script);
        if let Some(path) = name.filter(|_| depth < MAX_INTERPRETERS).and_then(|name| self.find(&name)) {
            self.program(&path, depth + 1);
        }
    }
}

/// Returns the interpreter that a script's `#!` line names.
pub(crate) fn interpreter_name(script: &Path) -> Option<String> {
    let mut start = Vec::new();
    File::open(script).and_then(|file| file.take(MAX_LINE_BYTES).read_to_end(&mut start)).ok()?;
    let start = String::from_utf8_lossy(start.strip_prefix(b"#!")?);
    let mut words = start.lines().next()?.split_whitespace();
    words.find(|word| !word.ends_with("/env") && !word.starts_with('-') && !word.contains('=')).map(Into::into)
}

fn is_program(path: &Path) -> bool {
    path.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0)
}

/// Returns the program that the user's shell would run for `name`.
pub(crate) fn find_in_user_path(name: &str) -> Option<PathBuf> {
    if name.contains('/') {
        return std::path::absolute(name).ok().filter(|path| is_program(path));
    }
    user_path().into_iter().map(|folder| folder.join(name)).find(|path| is_program(path))
}

/// Whether a folder holds much more than one program. That is true of `~/.local` and the folders above it.
pub(crate) fn is_shared(folder: &Path) -> bool {
    std::env::home_dir().unwrap_or_default().join(".local").starts_with(folder) || folder.parent().is_none()
}

/// Returns the outermost `node_modules` folder that contains `program`.
pub(crate) fn packages_around(program: &Path) -> Option<&Path> {
    program.ancestors().filter(|folder| folder.ends_with("node_modules")).last()
}

/// Returns the absolute entries of the user's `PATH`.
pub(crate) fn user_path() -> Vec<PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).filter(|entry| entry.is_absolute()).collect()
}

/// Returns the smallest folder that holds a program and what it is likely to load.
fn installation(program: &Path) -> &Path {
    let folder = program.parent().unwrap_or(program);
    let has_more_beside =
        |prefix: &&Path| folder.ends_with("shims") || (folder.ends_with("bin") && prefix.join("lib").is_dir());
    let choices = [packages_around(program), folder.parent().filter(has_more_beside), Some(folder)];
    choices.into_iter().flatten().find(|folder| !is_shared(folder)).unwrap_or(program)
}
