//! `ax import`.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use ax_compat::legacy;
use ax_core::export::{Object, SHARED_FOLDER, Shared, line};
use ax_core::id::SnapshotId;
use ax_core::message::Blob;
use ax_proto::v1::ImportRequest;
use ax_proto::v1::import_request::{Options, Request};
use ax_snapshot::{SharedFiles, decompressed};

use crate::client::{Client, Document, send_all};
use crate::exit::{self, Code, usage};
use crate::output::{note, say};

const PIECE_BYTES: usize = 1 << 20;

#[derive(clap::Args)]
pub(super) struct Args {
    /// What `ax export` wrote, an archive of `ax gc`, - for standard input, or a SQLite log of Google's AX
    file: PathBuf,
    /// The run's new name [default: the one it had]
    #[arg(long)]
    name: Option<String>,
}

impl Args {
    pub(super) async fn execute(self, client: &Client) -> Result<Code> {
        if self.file == Path::new("-") {
            self.import(client, io::stdin()).await?;
        // Only a regular file is probed for SQLite, because probing a pipe would consume its first bytes.
        } else if self.file.is_file() && legacy::is_legacy(&self.file) {
            return self.import_legacy(client).await;
        } else {
            let file = File::open(&self.file).with_context(|| format!("cannot read {}", self.file.display()))?;
            self.import(client, file).await?;
        }
        Ok(exit::DONE)
    }

    async fn import_legacy(&self, client: &Client) -> Result<Code> {
        let (conversations, file) = (legacy::export(&self.file)?, self.file.display());
        match conversations.len() {
            0 => note!("{file} holds no conversations."),
            count @ 2.. if self.name.is_some() => {
                return Err(usage(format!("--name is for one run, but {file} holds {count} conversations")));
            }
            _ => {}
        }
        let mut code = exit::DONE;
        for (id, export) in conversations {
            if let Err(error) = self.import(client, Cursor::new(export)).await {
                code = exit::report(&error.context(format!("conversation {id:?}")), exit::FAILED);
            }
        }
        Ok(code)
    }

    async fn import(&self, client: &Client, export: impl Read + Send + 'static) -> Result<()> {
        let options = Options { atespace: client.atespace(), name: self.name.clone().unwrap_or_default() };
        let (unreadable, file) = (format!("cannot read {}", self.file.display()), self.file.clone());
        let produce = move |send: &mut dyn FnMut(ImportRequest) -> io::Result<()>| {
            send(ImportRequest { request: Some(Request::Options(options)) })?;
            let mut piece = Vec::new();
            let mut add = |data: &[u8], is_last: bool| {
                piece.extend_from_slice(data);
                while piece.len() >= PIECE_BYTES || (is_last && !piece.is_empty()) {
                    let data = piece.drain(..piece.len().min(PIECE_BYTES)).collect();
                    send(ImportRequest { request: Some(Request::Data(data)) })?;
                }
                io::Result::Ok(())
            };
            let mut export = decompressed(BufReader::new(export)).context(unreadable.clone())?;
            let (mut text, mut is_line_start) = (Vec::new(), true);
            // A long line is read in parts, so that a file without line breaks does not fill the memory.
            while export.by_ref().take(PIECE_BYTES as u64).read_until(b'\n', &mut text).context(unreadable.clone())? > 0
            {
                if is_line_start && Shared::of_line(&text).is_some() {
                    export.read_to_end(&mut text).context(unreadable.clone())?;
                    let Shared { shared } = serde_json::from_slice(&text).context(unreadable.clone())?;
                    send_shared(&file, &shared, |line| add(line, false))?;
                } else {
                    add(&text, false)?;
                }
                is_line_start = text.ends_with(b"\n");
                text.clear();
            }
            Ok(add(&[], true)?)
        };
        let mut stub = client.stub().await?;
        let run = Document::try_from(send_all(produce, async |requests| stub.import(requests).await).await?)?;
        say!("{} imported", run.title())
    }
}

/// Sends the objects of an archive, as the lines that an export would have for them.
fn send_shared(archive: &Path, snapshots: &[SnapshotId], mut send: impl FnMut(&[u8]) -> io::Result<()>) -> Result<()> {
    let real = archive.canonicalize().ok().filter(|path| path.is_file()).with_context(|| {
        format!(
            "this is an archive, whose files are in the folder {SHARED_FOLDER:?} beside it; give the archive's path"
        )
    })?;
    let folder = real.with_file_name(SHARED_FOLDER);
    let object = |_, object: &[u8]| send(&line(&Object { object: Some(Blob(object.into())) })?);
    SharedFiles::to_read(&folder).and_then(|files| files.closure(snapshots, object)).with_context(|| {
        format!("cannot read the archive's files from {}, which has to be copied together with it", folder.display())
    })
}
