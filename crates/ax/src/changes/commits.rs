//! Brings an agent's commits into the user's repository, as a branch.
//!
//! Of the agent's `.git` only the objects come here. They are put into a new, empty repository, from which the user's
//! fetches with every check on, as it would from a stranger's.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use ax_api::v1::PullRequest;
use ax_api::v1::pull_request::Scope;
use ax_snapshot::{Change, Version};

use super::{path_of, pull};
use crate::client::Client;
use crate::output::note;

/// Would point git at another repository than the one that is meant.
const LOCATING: [&str; 6] =
    ["GIT_DIR", "GIT_WORK_TREE", "GIT_COMMON_DIR", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_NAMESPACE"];

/// Returns the branch, if it was made or moved. `commit` is empty where the agent has made none.
pub(super) async fn bring(
    client: &Client,
    mut request: PullRequest,
    folder: &Path,
    commit: &str,
) -> Result<Option<String>> {
    if commit.is_empty() {
        return Ok(None);
    }
    ensure!(commit.len() >= 40 && commit.bytes().all(|byte| byte.is_ascii_hexdigit()), "{commit:?} is not a commit");
    if !folder.join(".git").exists() {
        note!("The agent has made commits, but this folder is not the top of a git repository.");
        return Ok(None);
    }
    if git(folder, &["for-each-ref", "--count=1", "--contains", commit]).is_ok_and(|refs| !refs.is_empty()) {
        return Ok(None);
    }
    let name = request.run.as_ref().map(|run| run.name.replace(|c: char| !c.is_ascii_alphanumeric() && c != '_', "-"));
    let branch = format!("ax/{}", name.unwrap_or_default());

    let scratch = tempfile::tempdir().context("cannot make a temporary folder")?;
    let (source, objects) = (scratch.path(), scratch.path().join("objects"));
    let format = if commit.len() == 64 { "--object-format=sha256" } else { "--object-format=sha1" };
    git(source, &["init", "--quiet", "--bare", "--template=", format])?;
    std::fs::write(objects.join("info/alternates"), locate(folder, "objects")?.as_os_str().as_bytes())?;
    let fetch = |branch: &str| {
        git(source, &["update-ref", "refs/heads/agent", commit])?;
        let options = ["--quiet", "--no-tags", "--no-recurse-submodules", "--no-write-fetch-head", "--no-auto-gc"];
        let (settings, refs) = (
            ["-c", "fetch.fsckObjects=true", "-c", "protocol.file.allow=always", "fetch"],
            format!("refs/heads/agent:refs/heads/{branch}"),
        );
        git(folder, &[&settings[..], &options, &[&source.to_string_lossy(), &refs]].concat()).map(|_| branch.to_owned())
    };
    let mut fetched = Ok(None);
    // The folder has the older objects, unless the run's repository came from elsewhere.
    for scope in [Scope::NewGitObjects, Scope::AllGitObjects] {
        request.set_scope(scope);
        let fates = pull::receive(pull::open(client, &request).await?.1, &objects, &[], is_object).await?;
        fates.into_iter().try_for_each(|(_, fate)| fate.map(drop))?;
        // A branch that has other commits, or is checked out, is the user's work by now.
        fetched = fetch(&branch).or_else(|_| fetch(&format!("{branch}-{}", &commit[..7]))).map(Some);
        if fetched.is_ok() {
            break;
        }
    }
    fetched
}

/// Loose objects and packs. All else in that folder, such as `info/alternates`, could steer git.
fn is_object(change: &Change) -> bool {
    let hex = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    let named_so = match change.path.to_str().and_then(|path| path.split_once('/')) {
        Some(("pack", name)) => name.rsplit_once('.').is_some_and(|(stem, kind)| {
            matches!(kind, "pack" | "idx") && stem.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
        }),
        Some((fan, name)) => fan.len() == 2 && hex(fan) && hex(name),
        None => false,
    };
    named_so && matches!(change.new, Some(Version::File { .. }))
}

/// Where git keeps the repository, the hooks and the configuration of `folder`. A setting or a link can put any of
/// them outside `.git`.
pub(super) fn own_folders(folder: &Path) -> Vec<PathBuf> {
    let found = [".", "objects/..", "hooks", "config"].into_iter().filter_map(|name| locate(folder, name).ok());
    let hooks = locate(folder, "hooks").into_iter().flat_map(std::fs::read_dir).flatten().flatten();
    let found = found.chain(hooks.map(|hook| hook.path())).chain(included_files(folder));
    found.map(|path| resolved(&path)).filter(|path| !folder.starts_with(path)).collect()
}

/// The files that the configuration includes, whether they exist yet or not.
fn included_files(folder: &Path) -> Vec<PathBuf> {
    let query = ["config", "--null", "--show-origin", "--type=path", "--get-regexp", r"^include(if\..*)?\.path$"];
    let (top, found) = (git(folder, &["rev-parse", "--show-cdup"]), git(folder, &query).unwrap_or_default());
    let top = folder.join(path_of(&top.unwrap_or_default()));
    let fields: Vec<_> = found.split(|byte| *byte == 0).collect();
    let included = |pair: &[&[u8]]| {
        let (origin, value) = (pair[0].strip_prefix(b"file:")?, pair[1].splitn(2, |byte| *byte == b'\n').nth(1)?);
        Some(top.join(path_of(origin)).parent()?.join(path_of(value)))
    };
    fields.chunks_exact(2).filter_map(included).collect()
}

/// Without links and `..`, as far as it exists.
fn resolved(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| match path.parent().zip(path.file_name()) {
        Some((parent, name)) => resolved(parent).join(name),
        None => path.into(),
    })
}

fn locate(folder: &Path, name: &str) -> Result<PathBuf> {
    Ok(folder.join(path_of(&git(folder, &["rev-parse", "--git-path", name])?)))
}

fn git(folder: &Path, arguments: &[&str]) -> Result<Vec<u8>> {
    let mut command = Command::new("git");
    for name in LOCATING {
        command.env_remove(name);
    }
    // An agent can leave files that make a folder look like a bare repository, with a configuration of its choosing.
    command.args(["-c", "safe.bareRepository=explicit"]);
    if arguments.first() == Some(&"update-ref") {
        command.arg("--git-dir=.");
    }
    let mut output =
        command.args(arguments).current_dir(folder).stdin(Stdio::null()).output().context("cannot run git")?;
    ensure!(output.status.success(), "git failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    output.stdout.pop_if(|byte| *byte == b'\n');
    Ok(output.stdout)
}
