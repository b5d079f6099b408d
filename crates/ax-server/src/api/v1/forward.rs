//! `ax port-forward`: one TCP connection to a Task, as a stream of pieces.

use std::sync::Arc;

use ax_proto::v1::forward_request::Request as Part;
use ax_proto::v1::{ForwardRequest, Piece};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tonic::Streaming;

use super::{first, run_of};
use crate::error::{Result, invalid};
use crate::replies::Outbox;
use ax_engine::caller::Caller;
use ax_engine::error::Error;
use ax_engine::ingress::Ingress;
use ax_engine::requests::Requests;
use ax_host::Use;

const PIECE: usize = 64 << 10;

pub(super) async fn serve(
    engine: Arc<Requests>,
    ingress: Arc<Ingress>,
    caller: Caller,
    mut requests: Streaming<ForwardRequest>,
    outbox: Outbox<Piece>,
) -> Result<()> {
    let Some(Part::Open(open)) = first(&mut requests).await?.request else {
        return Err(invalid("the first request of a forwarded connection is `open`"));
    };
    let record = run_of(&engine, caller, open.run.as_ref()).await?;
    let port = ingress.port(caller, &record, &open.port, true).await?;
    if open.dry_run {
        return Ok(());
    }
    let (mut stream, _in_use) = port.connect(Use::Session).await?;
    let (mut from_task, mut to_task) = stream.split();
    let inward = async {
        while let Some(ForwardRequest { request: Some(Part::Data(data)) }) = requests.message().await? {
            // A program that has stopped reading may still have output to send.
            if to_task.write_all(&data).await.is_err() {
                break;
            }
        }
        let _ = to_task.shutdown().await;
        Result::<()>::Ok(())
    };
    let outward = async {
        loop {
            let mut data = Vec::with_capacity(PIECE);
            let length = from_task.read_buf(&mut data).await?;
            outbox.send(Piece { data }).await?;
            if length == 0 {
                return Ok(());
            }
        }
    };
    let relayed = engine.runs.node.stopping.run_until_cancelled(futures::future::try_join(inward, outward)).await;
    relayed.ok_or(Error::Stopping)?.map(drop)
}
