//! `ax backup` and `ax restore`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use ax_compat::legacy;
use ax_config::Log;
use ax_config::home::{LOG, create_private, log_folder};
use ax_proto::v1::BackupRequest;
use indicatif::HumanBytes;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use crate::client::{Client, Globals, local};
use crate::exit::{self, Code, usage};
use crate::output::{Structured, say};
use crate::text;

/// The file in a backup that lists the others.
const CONTENTS: &str = "backup.json";
const FORMAT: &str = "ax.backup/1";

#[derive(Serialize, Deserialize)]
struct Contents {
    format: String,
    /// The BLAKE3 hash of each file, by its path.
    files: BTreeMap<String, String>,
}

#[derive(clap::Args)]
#[command(
    after_help = "Runs go on meanwhile. The copy is of one moment, and has the log, the snapshots, the keys for \
Secrets and identities, and the archives in the server's own folder. Only you can read it; keep it as you would keep \
those keys. It is for a server on SQLite. `ax restore` puts it in place."
)]
pub(super) struct Args {
    /// A folder that does not exist yet, or is empty
    folder: PathBuf,
    /// The form of the output [default: text]
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Structured>,
}

#[derive(clap::Args)]
#[command(after_help = "Checks every file, and copies it to where the server of AX_HOME and --config looks. It never \
replaces anything, so use a new AX_HOME or move the old one aside. The runs that were at work go on as after a crash.")]
pub(super) struct RestoreArgs {
    /// What `ax backup` wrote
    folder: PathBuf,
}

/// Files that are written into a private folder, which is removed unless they are moved out of it.
struct Draft {
    folder: TempDir,
    hashes: BTreeMap<String, String>,
    open: Option<(String, File, blake3::Hasher)>,
    bytes: u64,
}

impl Draft {
    fn new(parent: &Path) -> Result<Self> {
        let folder = tempfile::Builder::new()
            .prefix(".unfinished-")
            .permissions(fs::Permissions::from_mode(0o700))
            .tempdir_in(parent);
        let folder = folder.with_context(|| format!("cannot write in {}", parent.display()))?;
        Ok(Self { folder, hashes: BTreeMap::new(), open: None, bytes: 0 })
    }

    fn begin(&mut self, name: &str) -> Result<()> {
        self.end()?;
        let is_plain = Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(is_plain, "a backup cannot hold a file named {name:?}");
        let path = self.folder.path().join(name);
        path.parent().map(create_private).transpose()?;
        let file = File::options().write(true).create_new(true).mode(0o600).open(&path);
        let file = file.with_context(|| format!("cannot create {}", path.display()))?;
        self.open = Some((name.into(), file, blake3::Hasher::new()));
        Ok(())
    }

    fn end(&mut self) -> io::Result<()> {
        let Some((name, file, hasher)) = self.open.take() else { return Ok(()) };
        self.hashes.insert(name, hasher.finalize().to_string());
        file.sync_all()
    }

    fn sync(&mut self) -> io::Result<()> {
        self.end()?;
        let folders = BTreeSet::from_iter(self.hashes.keys().flat_map(|name| Path::new(name).ancestors().skip(1)));
        folders.iter().try_for_each(|folder| File::open(self.folder.path().join(folder))?.sync_all())
    }
}

impl Write for Draft {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let (_, file, hasher) = self.open.as_mut().ok_or_else(|| io::Error::other("the data belongs to no file"))?;
        let length = file.write(data)?;
        hasher.update(&data[..length]);
        self.bytes += length as u64;
        Ok(length)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Args {
    pub(super) async fn execute(self, client: &Client) -> Result<Code> {
        // A link to a folder is followed, since the rename at the end would replace the link.
        let target = self.folder.canonicalize().or_else(|_| std::path::absolute(&self.folder))?;
        let (parent, shown) = (target.parent().unwrap_or(&target), text::word(&self.folder.display().to_string()));
        if target.exists() && !target.read_dir().is_ok_and(|mut entries| entries.next().is_none()) {
            bail!("{shown} exists already, and a backup replaces nothing; name a new folder");
        }
        create_private(parent)?;
        let mut draft = Draft::new(parent)?;
        tokio::select! {
            received = receive(client, &mut draft) => received.with_context(|| format!("cannot back up to {shown}"))?,
            _ = tokio::signal::ctrl_c() => return Ok(exit::INTERRUPTED),
        }
        fs::rename(draft.folder.path(), &target)
            .with_context(|| format!("cannot create {shown}; name a new folder"))?;
        draft.folder.disable_cleanup(true);
        File::open(parent)?.sync_all()?;
        match self.output {
            Some(form) => form.print(&serde_json::json!({"folder": target, "bytes": draft.bytes}))?,
            None => {
                say!("Copied {} to {shown}. It holds the server's keys, so keep it private.", HumanBytes(draft.bytes))?
            }
        }
        client.home().into_iter().for_each(local::note_other_servers);
        Ok(exit::DONE)
    }
}

async fn receive(client: &Client, draft: &mut Draft) -> Result<()> {
    let mut pieces = client.call(async |ax| ax.backup(BackupRequest {}).await).await?;
    while let Some(piece) = pieces.message().await? {
        if !piece.path.is_empty() {
            draft.begin(&piece.path)?;
        }
        draft.write_all(&piece.data)?;
    }
    draft.end()?;
    let contents = serde_json::to_vec_pretty(&Contents { format: FORMAT.into(), files: draft.hashes.clone() })?;
    draft.begin(CONTENTS)?;
    draft.write_all(&contents)?;
    Ok(draft.sync()?)
}

impl RestoreArgs {
    pub(super) fn execute(self, globals: &Globals) -> Result<Code> {
        if globals.server.is_some() || globals.context.is_some() || globals.atespace.is_some() {
            return Err(usage(
                "this restores all of the local server, so it takes no --server, --context or --atespace",
            ));
        }
        let (contents, home) = (self.contents()?, globals.home()?);
        let (folder, log) = match local::config(&home)?.log {
            Log::Default => (home.folder.clone(), home.folder.join(LOG)),
            _ if !home.confirmed => {
                bail!("./ax.yaml says where the log is; if you trust that file, pass --config ax.yaml")
            }
            Log::File(old) if legacy::is_legacy(&old) => (log_folder(&old), log_folder(&old).join(LOG)),
            Log::File(log) => (log_folder(&log), log),
            _ => bail!("a backup is restored to a log in a SQLite file; `ax migrate` then moves that to PostgreSQL"),
        };
        let lock = File::create(home.server_lock())?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => {
                bail!("a server is using {}; stop it with `ax daemon stop`", home.folder.display())
            }
            locked => locked?,
        }
        let tops = BTreeSet::from_iter(contents.files.keys().filter_map(|name| name.split('/').next()));
        let place = |top: &str| if top == LOG { log.clone() } else { folder.join(top) };
        let mut wal = log.clone().into_os_string();
        wal.push("-wal");
        let mut needed = [log.clone(), wal.into()].into_iter().chain(tops.iter().map(|top| place(top)));
        if let Some(taken) = needed.find(|path| path.symlink_metadata().is_ok()) {
            bail!(
                "{} exists, and a restore replaces nothing; move the old server's files aside, or set a new AX_HOME",
                taken.display()
            );
        }
        create_private(&folder)?;
        let mut draft = Draft::new(&folder)?;
        for (name, hash) in &contents.files {
            let path = self.folder.join(name);
            draft.begin(name)?;
            let copied = File::open(&path).and_then(|mut file| io::copy(&mut file, &mut draft));
            copied.and_then(|_| draft.end()).with_context(|| format!("cannot copy {}", path.display()))?;
            ensure!(
                draft.hashes[name] == *hash,
                "{} has changed since the backup was taken; restore another",
                path.display()
            );
        }
        draft.sync()?;
        // The log goes last, so that no server ever finds it without its files.
        for top in tops.iter().filter(|top| **top != LOG).chain([&LOG]) {
            fs::rename(draft.folder.path().join(top), place(top))?;
            File::open(place(top).with_file_name("."))?.sync_all()?;
        }
        say!("Restored {} to {}.", HumanBytes(draft.bytes), text::word(&folder.display().to_string()))?;
        Ok(exit::DONE)
    }

    fn contents(&self) -> Result<Contents> {
        let path = self.folder.join(CONTENTS);
        let wrong = || format!("{} is not a folder that `ax backup` wrote", self.folder.display());
        let json = fs::read(&path).with_context(|| format!("cannot read {}", path.display())).with_context(wrong)?;
        let contents: Contents = serde_json::from_slice(&json).with_context(wrong)?;
        ensure!(contents.format == FORMAT, "this ax reads the format {FORMAT}, not {:?}; upgrade ax", contents.format);
        ensure!(contents.files.contains_key(LOG), wrong());
        Ok(contents)
    }
}
