//! `ax gc`, `ax df` and `ax backup`.

use std::io::{self, Read};
use std::sync::Arc;

use ax_core::keep_history::KeepHistory;
use ax_core::quantity::Span;
use ax_engine::backup::Backups;
use ax_engine::caller::Caller;
use ax_engine::collection::Collector;
use ax_engine::disk_usage::DiskReporter;
use ax_engine::retention::{Retention, Sweep, Swept};
use ax_engine::settings::Settings;
use ax_host::FileStore;
use ax_proto::v1::collect_response::Thinned;
use ax_proto::v1::{BackupPiece, BackupRequest, CollectRequest, CollectResponse, DiskUsageRequest, DiskUsageResponse};

use super::{optional, scope};
use crate::error::{Result, blocking};
use crate::replies::{Replies, stream};
use crate::wire::reference;

const PIECE_BYTES: u64 = 1 << 20;

pub(super) struct DiskApi {
    pub(super) settings: Arc<Settings>,
    pub(super) retention: Arc<Retention>,
    pub(super) collector: Arc<Collector>,
    pub(super) file_store: Arc<FileStore>,
    pub(super) disk: Arc<DiskReporter>,
    pub(super) backups: Arc<Backups>,
}

impl DiskApi {
    pub(super) async fn collect(&self, caller: Caller, request: CollectRequest) -> Result<CollectResponse> {
        let (atespace, dry_run) = (scope(&request.atespace)?, request.dry_run);
        let (policy, selector) = (self.settings.reload_config()?.retention.clone(), request.selector.parse()?);
        let (older_than, rule): (Option<Span>, Option<KeepHistory>) =
            (optional(&request.older_than)?, optional(&request.keep_history)?);
        let runs = request.uids.iter().map(|uid| uid.parse()).collect::<Result<_, _>>()?;
        let atespaces = match atespace.clone() {
            Some(one) => vec![one],
            None => self.collector.atespaces().await?,
        };
        let (before, mut swept) = (self.file_store.stored_bytes(&atespaces).await?, Swept::default());
        let sweep = Sweep { caller, atespace, selector, runs, dry_run };
        if let Some(age) = older_than.or(policy.max_age) {
            let files = request.files.unwrap_or(!policy.drops_files);
            self.retention.archive(&sweep, age.duration(), files, &mut swept).await?;
        }
        self.retention.thin(&sweep, rule.as_ref(), &mut swept).await?;
        let mut response = CollectResponse {
            runs: swept.archived.iter().map(reference).collect(),
            thinned: swept
                .thinned
                .iter()
                .map(|(run, steps)| Thinned { run: Some(reference(run)), steps: *steps })
                .collect(),
            failures: swept.failures,
            ..CollectResponse::default()
        };
        if !dry_run {
            self.collector.collect_now(&atespaces).await?;
            response.freed_bytes = before.saturating_sub(self.file_store.stored_bytes(&atespaces).await?);
        }
        if request.prune_archives && !dry_run {
            response.pruned_bytes = self.retention.prune_archives(sweep.atespace).await?;
        }
        if caller == Caller::Owner {
            response.archive = self.retention.folder()?.display().to_string();
        }
        Ok(response)
    }

    pub(super) async fn usage(&self, caller: Caller, request: DiskUsageRequest) -> Result<DiskUsageResponse> {
        let usage = self.disk.report(caller, scope(&request.atespace)?, request.top as usize).await?;
        Ok(DiskUsageResponse { json: serde_json::to_string(&usage)? })
    }

    pub(super) async fn backup(&self, caller: Caller, _: BackupRequest) -> Result<Replies<BackupPiece>> {
        caller.require_owner("back it up")?;
        let backup = self.backups.take().await?;
        Ok(stream(|outbox| {
            blocking(move || {
                Ok(backup.read(|path, mut file| {
                    let mut path =
                        path.to_str().ok_or_else(|| io::Error::other(format!("{path:?} is not UTF-8")))?.to_owned();
                    loop {
                        let mut data = Vec::new();
                        let length = file.by_ref().take(PIECE_BYTES).read_to_end(&mut data)?;
                        outbox.send_blocking(BackupPiece { path: std::mem::take(&mut path), data })?;
                        if (length as u64) < PIECE_BYTES {
                            return Ok(());
                        }
                    }
                })?)
            })
        }))
    }
}
