//! ADD's URLs and git repositories. Like a Workspace's clone, each is fetched in a sandbox that has the host's tools, so
//! the gateway judges it.

use ax_build::{Input, Repository};
use ax_core::event::Files;
use ax_core::id::SnapshotId;
use ax_core::prepare::BuildStep;
use ax_snapshot::{Root, empty};

use super::stage::key_of;
use super::{Build, Stopped};
use crate::caller::Caller;

const FOLDER: &str = "/download";
const FILE: &str = "file";

const DOWNLOAD: &str = r#"set -e
curl --fail --silent --show-error --location --proto-redir =http,https --globoff --remote-time --output file --url "$1"
touch -a file
chmod 600 file
found=$(sha256sum file)
[ -z "$2" ] || [ "$found" = "$2  file" ] || { echo "its checksum is sha256:${found%% *}, and not the one given"; exit 1; }"#;

const CLONE: &str = r#"set -e
export GIT_TERMINAL_PROMPT=0
git init --quiet .
git remote add origin -- "$1"
git fetch --quiet --depth 1 origin -- "${2:-HEAD}" || git fetch --quiet origin -- "${2:-HEAD}"
git -c advice.detachedHead=false checkout --quiet FETCH_HEAD
git submodule update --quiet --init --recursive
found=$(git rev-parse HEAD)
case $found in "$3"*) ;; *) echo "its commit is $found, and not the one given"; exit 1 ;; esac
[ "$4" = true ] || find . -name .git -prune -exec rm -rf {} +"#;

impl Build<'_> {
    pub(super) async fn download(&mut self, url: &str, sha256: String) -> Result<Input, Stopped> {
        let files = self.fetch(DOWNLOAD, &[url, &sha256], !sha256.is_empty()).await?;
        let path = url.split('?').next().and_then(|url| url.splitn(4, '/').nth(3)).unwrap_or_default();
        let name = percent_encoding::percent_decode_str(path).decode_utf8_lossy();
        let name = name.rsplit('/').next().filter(|name| !["", ".", ".."].contains(name)).unwrap_or("download");
        Ok(Input::Download { root: Root::of_files(files), path: FILE.into(), name: name.into() })
    }

    pub(super) async fn clone_repository(&mut self, repository: Repository) -> Result<Input, Stopped> {
        let Repository { url, revision, folder, commit, keeps_history } = repository;
        let is_pinned = !commit.is_empty() || (revision.len() >= 40 && revision.chars().all(|c| c.is_ascii_hexdigit()));
        let files = self.fetch(CLONE, &[&url, &revision, &commit, &keeps_history.to_string()], is_pinned).await?;
        Ok(Input::Path { root: Root::of_files(files), pattern: folder })
    }

    /// Runs `script`, and returns the files that it left. It is run for each build unless what it gets `is_pinned`.
    async fn fetch(&mut self, script: &str, arguments: &[&str], is_pinned: bool) -> Result<SnapshotId, Stopped> {
        let command = [&["sh", "-c", script, "add"], arguments].concat();
        let task = BuildStep {
            key: key_of(&command),
            command: command.into_iter().map(String::from).collect(),
            profile: self.request.spec.profile.clone(),
            files: Files::from([(FOLDER.into(), empty())]),
            folder: FOLDER.into(),
            pin: String::new(),
            by_owner: self.caller == Caller::Owner,
            tags: Default::default(),
        };
        let report = self.perform(task, None, !self.uses_cache || !is_pinned).await?;
        Ok(report.files.get(FOLDER).copied().unwrap_or_else(empty))
    }
}
