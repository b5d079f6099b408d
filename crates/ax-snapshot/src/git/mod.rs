//! The user's own git repositories, as an import reads them. Git is never run on a repository that an agent wrote.

mod config;
mod copy;

use std::ffi::OsStr;
use std::io::{Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

pub(crate) use self::copy::{Part, STAGED, cleaned_part};
use crate::error::{At, Error, Result};
use crate::patterns::GIT;

/// These variables would point git at another repository than the one that is meant.
const LOCATING: [&str; 6] =
    ["GIT_DIR", "GIT_WORK_TREE", "GIT_COMMON_DIR", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_NAMESPACE"];

/// Returns a git command for the repository that holds `folder`, whatever the environment says.
pub fn git_in(folder: &Path) -> Command {
    let mut command = Command::new("git");
    for name in LOCATING {
        command.env_remove(name);
    }
    // An agent can leave files that make a folder look like a bare repository, with a configuration of its choosing.
    command.args(["-c", "safe.bareRepository=explicit", "-c", "core.fsmonitor="]);
    command.current_dir(folder).stdin(Stdio::null());
    command
}

/// Runs a git command on `input`, and returns its output without the last line break.
pub fn git_output(command: &mut Command, input: &[u8]) -> Result<Vec<u8>> {
    let program = Path::new("git");
    if !input.is_empty() {
        let mut file = tempfile::tempfile().at(program)?;
        file.write_all(input).and_then(|()| file.rewind()).at(program)?;
        command.stdin(file);
    }
    let mut output = command.output().at(program)?;
    if !output.status.success() {
        return Err(Error::Invalid(format!("git failed: {}", String::from_utf8_lossy(&output.stderr).trim())));
    }
    output.stdout.pop_if(|byte| *byte == b'\n');
    Ok(output.stdout)
}

/// Returns a command that only reads, and that runs no program which the repository's configuration names. Such a
/// command is safe in another user's repository too.
pub fn reader(folder: &Path) -> Command {
    let mut command = git_in(folder);
    command.args(["-c", "safe.directory=*"]).env("GIT_ALLOW_PROTOCOL", "");
    command
}

/// Returns the files of ignore rules that git reads besides `.gitignore`, weakest first, and whether it ignores case.
pub(crate) fn exclude_files(folder: &Path) -> (Vec<PathBuf>, bool) {
    let query = ["config", "--null", "--type=path", "--get-regexp", r"^core\.(excludesfile|ignorecase)$"];
    let settings = config::parse(&git_output(reader(folder).args(query), b"").unwrap_or_default());
    let usual = std::env::var_os("XDG_CONFIG_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
    let usual = usual.or_else(|| Some(std::env::home_dir()?.join(".config"))).map(|path| path.join("git/ignore"));
    let global = config::last(&settings, "core.excludesfile").map(|path| folder.join(path)).or(usual);
    let own = Layout::of(folder).map(|layout| layout.common.join("info/exclude"));
    (global.into_iter().chain(own).collect(), config::is_on(&settings, "core.ignorecase"))
}

/// The folders in which git keeps the repository of one working tree. All paths are absolute.
pub(crate) struct Layout {
    top: PathBuf,
    /// The folder with `HEAD` and the index.
    own: PathBuf,
    /// The folder with the objects, the references and the configuration. It differs from `own` in a linked worktree.
    common: PathBuf,
}

impl Layout {
    /// Finds the repository of `top`, or returns `None` if that has no `.git`, or one that leads nowhere.
    pub(crate) fn of(top: &Path) -> Option<Self> {
        let entry = top.join(GIT);
        let own = if entry.is_dir() { entry.canonicalize().ok()? } else { pointer(&entry, b"gitdir: ")? };
        let common = pointer(&own.join("commondir"), b"").filter(|common| own.starts_with(common));
        let layout = Self { top: top.into(), common: common.unwrap_or_else(|| own.clone()), own };
        (layout.own == top.join(GIT) || layout.own.join("HEAD").is_file()).then_some(layout)
    }

    /// Returns whether the repository lies in `folder`, or itself says that this working tree is its own. A stray
    /// `.git` file must not bring the history of whichever repository it names.
    pub(crate) fn belongs_to(&self, folder: &Path) -> bool {
        let named = |tree: &str| self.own.join(tree).canonicalize().is_ok_and(|tree| tree == self.top);
        self.common.starts_with(folder)
            || pointer(&self.own.join("gitdir"), b"") == Some(self.top.join(GIT))
            || config::last(&self.settings(), "core.worktree").is_some_and(named)
    }

    /// Returns the repository's own settings, without those of the files that it includes.
    fn settings(&self) -> config::Settings {
        let files = [self.common.join("config"), self.own.join("config.worktree")];
        files.iter().filter(|file| file.is_file()).flat_map(|file| settings_in(&self.top, file)).collect()
    }
}

fn settings_in(folder: &Path, file: &Path) -> config::Settings {
    let arguments = ["config", "--null", "--list", "--no-includes", "--file"];
    config::parse(&git_output(reader(folder).args(arguments).arg(file), b"").unwrap_or_default())
}

/// Returns the real path that a file of one line names after `prefix`.
fn pointer(file: &Path, prefix: &[u8]) -> Option<PathBuf> {
    let bytes = file.is_file().then(|| std::fs::read(file).ok())??;
    file.parent()?.join(OsStr::from_bytes(bytes.strip_prefix(prefix)?.trim_ascii_end())).canonicalize().ok()
}
