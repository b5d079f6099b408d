//! Sends `--dir` to the server: only the objects that it lacks.

use std::collections::{HashSet, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use ax_api::v1::{UploadRequest, UploadResponse};
use ax_core::id::ObjectId;
use ax_snapshot::{Import, Scope};
use indicatif::ProgressBar;
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Status, Streaming};

use crate::changes::listed;
use crate::client::{Client, Link, Stub, cut_short};
use crate::output::note;
use crate::view::{progress, text};

const IDS_PER_REQUEST: usize = 16 << 10;
const BYTES_PER_REQUEST: usize = 1 << 20;
const REQUESTS_IN_FLIGHT: usize = 4;
const SLOW: Duration = Duration::from_millis(500);

/// A snapshot that the server keeps at least until this is dropped.
#[derive(Default)]
pub(crate) struct Upload {
    /// In hex, and empty where there was no folder.
    pub(crate) snapshot: String,
    _open: Option<Exchange>,
}

pub(crate) async fn upload(client: &Client, dir: Option<&Path>) -> Result<Upload> {
    let Some(dir) = dir else { return Ok(Upload::default()) };
    upload_to(client, client.atespace(), dir).await
}

pub(crate) async fn upload_to(client: &Client, atespace: String, dir: &Path) -> Result<Upload> {
    upload_scope(client, atespace, dir, Scope::default()).await
}

/// Says what it left out.
pub(crate) async fn upload_scope(client: &Client, atespace: String, path: &Path, scope: Scope) -> Result<Upload> {
    let (import, upload) = scan_and_send(client, atespace, path, client.private_paths(), scope).await?;
    let mut ignored: Vec<_> = import.ignored().iter().map(PathBuf::as_path).collect();
    ignored.sort_by_key(|path| path.iter().count());
    if !ignored.is_empty() {
        note!("Left out as ignored: {}. A line !PATH in .axignore brings one back.", listed(ignored.into_iter()));
    }
    if !import.foreign_repositories().is_empty() {
        let stray = listed(import.foreign_repositories().iter().map(PathBuf::as_path));
        note!(
            "Git will not work at {stray}: the repository that it names does not name it back. Try `git worktree repair`."
        );
    }
    if !import.skipped().is_empty() {
        let skipped = listed(import.skipped().iter().map(PathBuf::as_path));
        note!("Left out {skipped}: sockets, pipes and devices cannot be copied.");
    }
    Ok(upload)
}

/// A folder that was sent before, to be compared with what it was. That never looks in `.git`.
pub(crate) async fn upload_edits(client: &Client, dir: &Path) -> Result<Upload> {
    let exclude = [client.private_paths(), vec![dir.join(".git")]].concat();
    Ok(scan_and_send(client, client.atespace(), dir, exclude, Scope::default()).await?.1)
}

async fn scan_and_send(
    client: &Client,
    atespace: String,
    dir: &Path,
    exclude: Vec<PathBuf>,
    scope: Scope,
) -> Result<(Arc<Import>, Upload)> {
    let bar = ProgressBar::hidden();
    let work = async {
        let path = dir.to_owned();
        let import =
            Arc::new(spawn_blocking(move || Import::scan_scope(&path, &exclude, scope, Default::default())).await??);
        let mut link = Link::new(client);
        loop {
            match send(link.stub().await?, atespace.clone(), &import, &bar).await {
                Ok(exchange) => return anyhow::Ok((import, exchange)),
                Err(error) => link.recover(error.downcast::<Status>()?).await?,
            }
        }
    };
    let message = format!("Copying {}", text::line(&dir.to_string_lossy()));
    let (import, exchange) = progress::when_slow(&bar, SLOW, message, work)
        .await
        .with_context(|| format!("cannot copy {} into the sandbox", dir.display()))?;
    let upload = Upload { snapshot: import.root().to_string(), _open: Some(exchange) };
    Ok((import, upload))
}

async fn send(mut stub: Stub, atespace: String, import: &Arc<Import>, bar: &ProgressBar) -> Result<Exchange> {
    let blank = UploadRequest { atespace, ..Default::default() };
    let offer =
        |ids: &[ObjectId]| UploadRequest { offered: ids.iter().map(|id| id.0.into()).collect(), ..blank.clone() };
    let (requests, receiver) = mpsc::unbounded_channel();
    requests.send(offer(&[import.root()]))?;
    let responses = stub.upload(UnboundedReceiverStream::new(receiver)).await?.into_inner();
    let mut exchange = Exchange { requests, responses };

    let mut wanted = VecDeque::new();
    if !exchange.receive().await?.missing.is_empty() {
        for ids in import.objects().chunks(IDS_PER_REQUEST) {
            exchange.send(offer(ids));
            let missing: HashSet<_> = exchange.receive().await?.missing.into_iter().collect();
            wanted.extend(ids.iter().filter(|id| missing.contains(&id.0[..])));
        }
    }
    progress::count(bar, wanted.len());

    let mut in_flight = VecDeque::new();
    while !wanted.is_empty() || !in_flight.is_empty() {
        if wanted.is_empty() || in_flight.len() == REQUESTS_IN_FLIGHT {
            exchange.receive().await?;
            bar.inc(in_flight.pop_front().unwrap_or_default());
            continue;
        }
        let import = Arc::clone(import);
        let objects;
        (objects, wanted) = spawn_blocking(move || read_batch(&import, wanted)).await??;
        in_flight.push_back(objects.len() as u64);
        exchange.send(UploadRequest { objects, ..blank.clone() });
    }
    exchange.send(UploadRequest { commit: true, ..blank });
    exchange.receive().await?;
    Ok(exchange)
}

/// A request's worth of objects from the front of `wanted`, and the rest of `wanted`.
fn read_batch(import: &Import, mut wanted: VecDeque<ObjectId>) -> Result<(Vec<Vec<u8>>, VecDeque<ObjectId>)> {
    let (mut objects, mut bytes) = (Vec::new(), 0);
    while bytes < BYTES_PER_REQUEST
        && let Some(id) = wanted.pop_front()
    {
        let object = import.read(id)?;
        bytes += object.len();
        objects.push(object);
    }
    Ok((objects, wanted))
}

struct Exchange {
    requests: mpsc::UnboundedSender<UploadRequest>,
    responses: Streaming<UploadResponse>,
}

impl Exchange {
    /// If the stream has ended, the next `receive` says why.
    fn send(&self, request: UploadRequest) {
        let _ = self.requests.send(request);
    }

    async fn receive(&mut self) -> Result<UploadResponse, Status> {
        self.responses.message().await?.ok_or_else(cut_short)
    }
}
