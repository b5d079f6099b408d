//! `ax export` and `ax import`.

use std::sync::Arc;

use ax_engine::caller::Caller;
use ax_engine::requests::Requests;
use ax_engine::snapshots;
use ax_engine::transfer::Transfers;
use ax_proto::v1::import_request::Request as Part;
use ax_proto::v1::{ExportRequest, ImportRequest, Piece, Resource};
use futures::{StreamExt, TryStreamExt};
use tonic::Streaming;

use super::{first, resource, run_of};
use crate::error::{Result, invalid};
use crate::replies::{Replies, stream};

const PIECE_BYTES: usize = 1 << 20;

pub(super) struct TransferApi {
    pub(super) requests: Arc<Requests>,
    pub(super) transfers: Arc<Transfers>,
}

impl TransferApi {
    pub(super) async fn export(&self, caller: Caller, request: ExportRequest) -> Result<Replies<Piece>> {
        let mut record = run_of(&self.requests, caller, request.run.as_ref()).await?;
        // The log of a run that has ended is its whole history, a snapshot that failed included.
        if request.files && !(record.name.kind.is_job() && record.summary.status.phase.is_ended()) {
            record = snapshots::save(&self.requests.runs, &record).await?;
        }
        let transfers = self.transfers.clone();
        Ok(stream(move |outbox| async move {
            let (sender, mut lines) = tokio::sync::mpsc::channel::<Vec<u8>>(4);
            let relay = async {
                while let Some(line) = lines.recv().await {
                    for piece in line.chunks(PIECE_BYTES) {
                        outbox.send(Piece { data: piece.into() }).await?;
                    }
                }
                Ok(())
            };
            tokio::try_join!(async { Ok(transfers.export(record, request.files, sender).await?) }, relay).map(drop)
        }))
    }

    pub(super) async fn import(&self, caller: Caller, mut requests: Streaming<ImportRequest>) -> Result<Resource> {
        let Some(Part::Options(options)) = first(&mut requests).await?.request else {
            return Err(invalid("the first request of an import has its options"));
        };
        let pieces = requests.map_err(std::io::Error::other).map(|request| match request?.request {
            Some(Part::Data(data)) => Ok(bytes::Bytes::from(data)),
            _ => Err(std::io::Error::other("only the first request of an import has options")),
        });
        let text = tokio_util::io::StreamReader::new(pieces);
        resource(&self.transfers.import(caller, options.atespace.parse()?, options.name, text).await?)
    }
}
