//! `ax port-forward`: one TCP connection to a Task, as a stream of pieces.

use ax_proto::v1::forward_request::Request as Part;
use ax_proto::v1::{ForwardRequest, Piece};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tonic::Streaming;

use super::{first, run_of};
use crate::api::Outbox;
use crate::caller::Caller;
use crate::error::{Error, Result};
use crate::ingress::Door;
use crate::sandbox::Use;
use crate::server::Server;

const PIECE: usize = 64 << 10;

pub(super) async fn serve(
    server: &'static Server,
    caller: Caller,
    mut requests: Streaming<ForwardRequest>,
    outbox: Outbox<Piece>,
) -> Result<()> {
    let Some(Part::Open(open)) = first(&mut requests).await?.request else {
        return Err(Error::Invalid("the first request of a forwarded connection is `open`".into()));
    };
    let record = run_of(server, caller, open.run.as_ref()).await?;
    let door = Door::find(server, caller, &record, &open.port, true).await?;
    if open.dry_run {
        return Ok(());
    }
    let (mut stream, _stay) = door.connect(Use::Session).await?;
    let (mut from_task, mut to_task) = stream.split();
    let inward = async {
        while let Some(ForwardRequest { request: Some(Part::Data(data)) }) = requests.message().await? {
            // A program that has stopped reading may still have something to say.
            if to_task.write_all(&data).await.is_err() {
                break;
            }
        }
        let _ = to_task.shutdown().await;
        Ok::<_, Error>(())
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
    let relayed = server.stopping.run_until_cancelled(futures::future::try_join(inward, outward)).await;
    relayed.ok_or(Error::Stopping)?.map(drop)
}
