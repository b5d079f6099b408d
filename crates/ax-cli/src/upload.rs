//! Sends `--dir` to the server: only the objects that it lacks.

mod consent;
pub(crate) mod push;

use std::collections::{BTreeSet, HashSet, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use ax_core::id::ObjectId;
use ax_proto::v1::{UploadRequest, UploadResponse};
use ax_snapshot::{Exclusions, Import, Scope, Withhold};
use indicatif::ProgressBar;
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Status, Streaming};

pub(crate) use self::consent::Consent;
use crate::changes::{Folder, listed, withheld};
use crate::client::{Client, Reconnector, Stub};
use crate::output::note;
use crate::status::cut_short;
use crate::text;
use crate::view::progress;

const IDS_PER_REQUEST: usize = 16 << 10;
const BYTES_PER_REQUEST: usize = 1 << 20;
const REQUESTS_IN_FLIGHT: usize = 4;
const SLOW: Duration = Duration::from_millis(500);

/// A snapshot that the server keeps at least until this is dropped.
pub(crate) struct Upload {
    /// The snapshot's id, in hex.
    pub(crate) snapshot: String,
    /// The paths that were left out because the user has not agreed to send them.
    pub(crate) withheld: Vec<PathBuf>,
    atespace: String,
    open: Exchange,
}

impl Upload {
    /// Makes this upload keep the snapshot of another too, so that any number of them need only one open stream.
    pub(crate) async fn keep(&mut self, other: Self) -> Result<()> {
        let offered = vec![other.snapshot.parse::<ObjectId>()?.0.into()];
        self.open.send(UploadRequest { atespace: self.atespace.clone(), offered, ..Default::default() });
        Ok(self.open.receive().await.map(drop)?)
    }
}

/// Sends a folder under its ignore rules or, if `whole`, any path with all that it holds. Says what it left out.
pub(crate) async fn upload(
    client: &Client,
    atespace: String,
    path: &Path,
    whole: bool,
    consent: Consent,
) -> Result<Upload> {
    let import = consent
        .within_bounds(path, ".axignore", async |most| match whole {
            true => scan(client, path, Scope { whole, most }, Withhold::default()).await,
            false => scan_folder(client, &Folder::open(path)?, Scope { whole, most }, BTreeSet::new(), consent).await,
        })
        .await?;
    let mut ignored: Vec<_> = import.ignored().iter().map(PathBuf::as_path).collect();
    ignored.sort_by_key(|path| path.iter().count());
    if !ignored.is_empty() {
        note!("Left out as ignored: {}. A line !PATH in .axignore brings one back.", listed(ignored.into_iter()));
    }
    if !import.ignored_but_tracked().is_empty() {
        let tracked = listed(import.ignored_but_tracked().iter().map(PathBuf::as_path));
        note!("Careful: git's history is sent, and it still has {tracked}. A line .git in .axignore keeps it out.");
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
    send_import(client, atespace, path, import).await
}

/// Sends the context of a build.
pub(crate) async fn upload_context(
    client: &Client,
    path: &Path,
    rules: Exclusions,
    consent: Consent,
) -> Result<Upload> {
    let scan = async |most| {
        let (own, exclude, rules) = (path.to_owned(), client.private_paths(), rules.clone());
        let work = async { Ok(spawn_blocking(move || Import::scan_context(&own, &exclude, most, &rules)).await??) };
        copying(path, &ProgressBar::hidden(), work).await
    };
    send_import(client, client.atespace(), path, consent.within_bounds(path, ".dockerignore", scan).await?).await
}

/// Sends a folder that was sent before, to be compared with what it was. The paths in `never_sent` need consent.
async fn upload_edits(
    client: &Client,
    folder: &Folder,
    never_sent: BTreeSet<PathBuf>,
    consent: Consent,
) -> Result<Upload> {
    let import = scan_folder(client, folder, Scope::default(), never_sent, consent).await?;
    send_import(client, client.atespace(), &folder.path, import).await
}

async fn scan_folder(
    client: &Client,
    folder: &Folder,
    scope: Scope,
    never_sent: BTreeSet<PathBuf>,
    consent: Consent,
) -> Result<Import> {
    let withhold = |reasons: Withhold| Withhold { paths: never_sent.clone(), ..reasons };
    let known = withheld::reasons(folder, None)?;
    let mut import = scan(client, &folder.path, scope, withhold(known.clone())).await?;
    let found = withheld::reasons(folder, Some(&import))?;
    if found != known {
        import = scan(client, &folder.path, scope, withhold(found)).await?;
    }
    if !import.withheld().is_empty() && consent.to_send_withheld(import.withheld()).await? {
        withheld::trust(folder)?;
        import = scan(client, &folder.path, scope, Withhold::default()).await?;
    }
    withheld::remember(folder, &import).map(|()| import)
}

async fn scan(client: &Client, path: &Path, scope: Scope, withhold: Withhold) -> Result<Import> {
    let (own, exclude) = (path.to_owned(), client.private_paths());
    let work = async { Ok(spawn_blocking(move || Import::scan_scope(&own, &exclude, scope, withhold)).await??) };
    copying(path, &ProgressBar::hidden(), work).await
}

async fn send_import(client: &Client, atespace: String, path: &Path, import: Import) -> Result<Upload> {
    let (bar, import) = (ProgressBar::hidden(), Arc::new(import));
    let work = async {
        let mut reconnector = Reconnector::new(client);
        loop {
            match send(reconnector.stub().await?, atespace.clone(), &import, &bar).await {
                Ok(exchange) => return Ok(exchange),
                Err(error) => reconnector.recover(error.downcast::<Status>()?).await?,
            }
        }
    };
    let open = copying(path, &bar, work).await?;
    Ok(Upload { snapshot: import.root().to_string(), withheld: import.withheld().into(), atespace, open })
}

async fn copying<T>(path: &Path, bar: &ProgressBar, work: impl Future<Output = Result<T>>) -> Result<T> {
    let message = format!("Copying {}", text::line(&path.to_string_lossy()));
    progress::when_slow(bar, SLOW, message, work)
        .await
        .with_context(|| format!("cannot copy {} into the sandbox", path.display()))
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

/// Reads as many objects from the front of `wanted` as fit in a request. Returns them and the rest of `wanted`.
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
    /// Queues a request. If the stream has ended, the next `receive` says why.
    fn send(&self, request: UploadRequest) {
        let _ = self.requests.send(request);
    }

    async fn receive(&mut self) -> Result<UploadResponse, Status> {
        self.responses.message().await?.ok_or_else(cut_short)
    }
}
