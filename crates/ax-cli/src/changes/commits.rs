//! Brings an agent's commits into the user's repositories, as branches.
//!
//! Of the agent's `.git` only the objects come here. They are put into a new, empty repository, from which the user's
//! fetches with every check on, as it would from a stranger's.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ax_proto::v1::pull_request::Scope;
use ax_proto::v1::{GitRef, PullRequest};
use ax_snapshot::{Change, Destination, Merger, Version, git_in, git_output};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use super::withheld::{self, RuleFiles};
use super::{git_paths, listed, path_of, pull, shown};
use crate::client::Client;
use crate::output::{note, say};
use crate::text;

/// A repository of the user's.
pub(crate) struct Repository {
    top: PathBuf,
    /// The user and group to act as, where root works in somebody else's folder.
    owner: Option<(u32, u32)>,
}

/// Prints each branch that it makes or moves, and returns whether there was one.
pub(super) async fn bring(client: &Client, request: &PullRequest, folder: &Path, refs: &[GitRef]) -> Result<bool> {
    let mut any = false;
    for refs in refs.chunk_by(|a, b| a.repository == b.repository) {
        let place = path_of(&refs[0].repository);
        let Some(repository) = Repository::open(folder, place) else {
            let place = if place.as_os_str().is_empty() { "this folder".into() } else { shown(place) };
            note!(
                "The agent has made commits, but {place} is not the top of a git repository. `ax cp` copies its .git."
            );
            continue;
        };
        let request = PullRequest { repository: refs[0].repository.clone(), receipts: Vec::new(), ..request.clone() };
        let (tags, refs): (Vec<_>, Vec<_>) = refs.iter().partition(|found| found.name.starts_with("refs/tags/"));
        let mut source = None;
        for found in refs {
            ensure!(is_id(&found.id), "{:?} is not a commit", found.id);
            if repository
                .git(&["for-each-ref", "--count=1", "--contains", &found.id])
                .is_ok_and(|refs| !refs.is_empty())
            {
                continue;
            }
            let branch = repository.fetch(client, &request, &mut source, found).await?;
            let within = if place.as_os_str().is_empty() { String::new() } else { format!(" in {}", shown(place)) };
            say!("{:<9} {branch}{within}", "branch")?;
            any = true;
        }
        let lacking: Vec<_> =
            tags.iter().filter(|tag| repository.git(&["show-ref", "--verify", "--", &tag.name]).is_err()).collect();
        if !lacking.is_empty() {
            let names = listed(lacking.iter().map(|tag| Path::new(tag.name.trim_start_matches("refs/tags/"))));
            note!("A pull makes no tags, so it left out the agent's: {names}.");
        }
    }
    Ok(any)
}

fn is_hex(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn is_id(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && is_hex(text)
}

impl Repository {
    /// Opens the repository at `place` in `folder`. An agent chose `place`, so no link may lead from there to another
    /// repository.
    pub(crate) fn open(folder: &Path, place: &Path) -> Option<Self> {
        let top = folder.join(place);
        let top = top.canonicalize().ok().filter(|real| *real == top && real.starts_with(folder))?;
        let found = top.join(".git").metadata().ok()?;
        let is_others = rustix::process::geteuid().is_root() && found.uid() != 0;
        Some(Self { top, owner: is_others.then(|| (found.uid(), found.gid())) })
    }

    pub(crate) fn has_commit(&self, id: &str) -> bool {
        is_id(id) && self.git(&["cat-file", "-e", id]).is_ok()
    }

    fn git(&self, arguments: &[&str]) -> Result<Vec<u8>> {
        self.git_at(&self.top, arguments)
    }

    fn git_at(&self, folder: &Path, arguments: &[&str]) -> Result<Vec<u8>> {
        let mut command = git_in(folder);
        if let Some((uid, gid)) = self.owner {
            command.uid(uid).gid(gid).env_remove("HOME").env_remove("XDG_CONFIG_HOME");
        }
        Ok(git_output(command.args(arguments), b"")?)
    }

    fn give_to_owner(&self, path: &Path) -> Result<()> {
        Ok(self.owner.map_or(Ok(()), |(uid, gid)| std::os::unix::fs::chown(path, Some(uid), Some(gid)))?)
    }

    fn scratch(&self) -> Result<TempDir> {
        let scratch = tempfile::tempdir().context("cannot make a temporary folder")?;
        self.give_to_owner(scratch.path()).map(|()| scratch)
    }

    /// Returns the branch that now has the commit. `source` keeps the agent's objects from one call to the next.
    async fn fetch(
        &self,
        client: &Client,
        request: &PullRequest,
        source: &mut Option<TempDir>,
        found: &GitRef,
    ) -> Result<String> {
        let source = match source {
            Some(source) => source.path(),
            None => {
                let scratch = self.scratch()?;
                let format = if found.id.len() == 64 { "--object-format=sha256" } else { "--object-format=sha1" };
                self.git_at(scratch.path(), &["init", "--quiet", "--bare", "--template=", format])?;
                let (objects, own) = (scratch.path().join("objects"), git_paths::locate(&self.top, "objects")?);
                fs::write(objects.join("info/alternates"), own.as_os_str().as_bytes())?;
                self.give_to_owner(&objects.join("info/alternates"))?;
                // A shallow clone lacks the parents of these commits.
                if let Ok(shallow) = fs::read(git_paths::locate(&self.top, "shallow")?) {
                    fs::write(scratch.path().join("shallow"), shallow)?;
                    self.give_to_owner(&scratch.path().join("shallow"))?;
                }
                download(client, request, Scope::NewGitObjects, &objects, is_object).await?;
                self.bring_lfs_objects(client, request).await?;
                source.insert(scratch).path()
            }
        };
        let prepare_fetch = || {
            self.git_at(source, &["--git-dir=.", "update-ref", "refs/heads/agent", &found.id])?;
            let settings = ["-c", "fetch.fsckObjects=true", "-c", "protocol.file.allow=always", "fetch"];
            let options = ["--quiet", "--no-tags", "--no-recurse-submodules", "--no-write-fetch-head", "--no-auto-gc"];
            anyhow::Ok(move |target: &str| {
                self.git(
                    &[&settings[..], &options, &[&source.to_string_lossy(), &format!("refs/heads/agent{target}")]]
                        .concat(),
                )
            })
        };
        // The folder has the older objects, unless the run's repository came from elsewhere.
        if prepare_fetch().and_then(|fetch| fetch("")).is_err() {
            download(client, request, Scope::AllGitObjects, &source.join("objects"), is_object).await?;
            prepare_fetch()?("")?;
        }
        self.guard_ignore_rules(&found.id)?;

        let run = request.run.as_ref().map(|run| run.name.as_str()).unwrap_or_default();
        let own = found.name.trim_start_matches("refs/heads/").trim_start_matches("refs/");
        let name = if found.name == "HEAD" { run.into() } else { format!("{run}-{}", text::excerpt(own, 100)) };
        let branch = format!("ax/{}", name.replace(|c: char| !c.is_ascii_alphanumeric() && c != '_', "-"));
        let fetch = prepare_fetch()?;
        let create = |branch: String| fetch(&format!(":refs/heads/{branch}")).map(|_| branch);
        // A branch that has other commits, or is checked out, is the user's work by now.
        create(branch.clone()).or_else(|_| create(format!("{branch}-{}", &found.id[..7])))
    }

    /// Guards against the commit's ignore files and newly tracked files, which take effect once the user checks it out.
    fn guard_ignore_rules(&self, commit: &str) -> Result<()> {
        let changed = |filter: &str| {
            let log = ["log", "--format=", "--name-only", "-z", "-m", "--root", "--no-renames", "--no-show-signature"];
            let names = self.git(&[&log[..], &[filter, commit, "--not", "--all"]].concat())?;
            let names = names.split(|byte| *byte == 0).filter(|name| !name.is_empty());
            anyhow::Ok(names.map(|name| path_of(name).to_owned()).collect::<Vec<_>>())
        };
        withheld::mark_added(&self.top, &changed("--diff-filter=A")?)?;
        let rule_files = RuleFiles::load()?;
        for path in changed("--diff-filter=ADMT")?.iter().filter(|path| rule_files.contains(&self.top.join(path))) {
            let theirs = self.git(&["cat-file", "blob", &format!("{commit}:{}", path.display())]).unwrap_or_default();
            // The pull has guarded the version that it wrote.
            if theirs.trim_ascii_end() != fs::read(self.top.join(path)).unwrap_or_default().trim_ascii_end() {
                withheld::guard(&self.top, &self.top.join(path))?;
            }
        }
        Ok(())
    }

    /// Downloads the large files that the agent's commits point to, and checks each against its hash.
    async fn bring_lfs_objects(&self, client: &Client, request: &PullRequest) -> Result<()> {
        let (scratch, git) = (self.scratch()?, git_paths::locate(&self.top, "objects/..")?);
        for path in download(client, request, Scope::NewLfsObjects, scratch.path(), is_lfs_object).await? {
            let (from, to) = (scratch.path().join(&path), git.join("lfs/objects").join(&path));
            let (mut file, mut hasher, mut buffer) = (File::open(&from)?, Sha256::new(), vec![0; 1 << 16]);
            while let count @ 1.. = file.read(&mut buffer)? {
                hasher.update(&buffer[..count]);
            }
            ensure!(path.ends_with(hex::encode(hasher.finalize())), "the LFS object {} is damaged", shown(&path));
            if to.exists() {
                continue;
            }
            let folders: Vec<_> = to.ancestors().skip(1).take_while(|folder| !folder.exists()).collect();
            for folder in folders.into_iter().rev() {
                fs::create_dir(folder)?;
                self.give_to_owner(folder)?;
            }
            let partial = to.with_extension("partial");
            fs::copy(&from, &partial)?;
            self.give_to_owner(&partial)?;
            fs::rename(partial, to)?;
        }
        Ok(())
    }
}

/// Writes the `wanted` files of a scope into `folder`, and returns their paths.
async fn download(
    client: &Client,
    request: &PullRequest,
    scope: Scope,
    folder: &Path,
    wanted: fn(&Change) -> bool,
) -> Result<Vec<PathBuf>> {
    let items = pull::open(client, &PullRequest { scope: scope.into(), ..request.clone() }).await?.1;
    let merger = Merger::new(File::open(folder)?.into(), &[], Destination::User);
    let fates = pull::receive(items, merger, move |change| {
        Ok(wanted(change) && matches!(change.new, Some(Version::File { .. })))
    })
    .await?;
    fates.into_iter().map(|(change, fate)| Ok(fate.map(|_| change.path)?)).collect()
}

/// Returns whether the file is a loose object or a pack. Any other file there, such as `info/alternates`, could control
/// git.
fn is_object(change: &Change) -> bool {
    match change.path.to_str().and_then(|path| path.split_once('/')) {
        Some(("pack", name)) => name.rsplit_once('.').is_some_and(|(stem, kind)| {
            matches!(kind, "pack" | "idx") && stem.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
        }),
        Some((fan, name)) => fan.len() == 2 && is_hex(fan) && is_hex(name),
        None => false,
    }
}

fn is_lfs_object(change: &Change) -> bool {
    let id = change.path.file_name().and_then(|name| name.to_str()).filter(|id| is_id(id));
    id.is_some_and(|id| change.path == Path::new(&format!("{}/{}/{id}", &id[..2], &id[2..4])))
}
