//! `ax import`.

use std::fs::File;
use std::io::{self, Cursor, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use ax_compat::legacy;
use ax_proto::v1::ImportRequest;
use ax_proto::v1::import_request::{Options, Request};

use crate::client::{Client, Document, send_all};
use crate::exit::{self, Code, usage};
use crate::output::{note, say};

const PIECE_BYTES: u64 = 1 << 20;

#[derive(clap::Args)]
pub(super) struct Args {
    /// What `ax export` wrote, - for standard input, or a SQLite log of Google's AX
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

    async fn import(&self, client: &Client, mut export: impl Read + Send + 'static) -> Result<()> {
        let options = Options { atespace: client.atespace(), name: self.name.clone().unwrap_or_default() };
        let unreadable = format!("cannot read {}", self.file.display());
        let produce = move |send: &mut dyn FnMut(ImportRequest) -> io::Result<()>| {
            send(ImportRequest { request: Some(Request::Options(options)) })?;
            loop {
                let mut piece = Vec::new();
                if export.by_ref().take(PIECE_BYTES).read_to_end(&mut piece).context(unreadable.clone())? == 0 {
                    return Ok(());
                }
                send(ImportRequest { request: Some(Request::Data(piece)) })?;
            }
        };
        let mut stub = client.stub().await?;
        let run = Document::try_from(send_all(produce, async |requests| stub.import(requests).await).await?)?;
        say!("{} imported", run.title())
    }
}
