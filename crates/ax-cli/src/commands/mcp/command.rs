//! Runs one command in a Sandbox, and follows it to its result however often the connection breaks.

use anyhow::Result;
use ax_core::output::Excerpt;
use ax_proto::v1::command_update::Update;
use ax_proto::v1::{CommandResult, ExecRequest};
use tonic::Status;

use crate::client::{Client, Reconnector, Stub, random_id};
use crate::status::cut_short;

pub(super) struct Ran {
    pub(super) result: CommandResult,
    /// The event that has the result.
    pub(super) seq: u64,
    pub(super) printed: Excerpt,
    /// Whether the connection broke meanwhile, as it does when the server crashes.
    pub(super) reconnected: bool,
}

/// Runs `request` under a new id.
pub(super) async fn run(client: &Client, request: ExecRequest) -> Result<Ran> {
    let (mut request, mut reconnector) = (ExecRequest { id: random_id(), ..request }, Reconnector::new(client));
    let (mut printed, mut reconnected) = (Excerpt::default(), false);
    loop {
        match follow(reconnector.stub().await?, &mut request, &mut printed).await {
            Ok((result, seq)) => return Ok(Ran { result, seq, printed, reconnected }),
            Err(status) => reconnector.recover(status).await?,
        }
        reconnected = true;
    }
}

/// Sends `request`, and advances its `after`, so that sending it again repeats no output.
async fn follow(
    mut stub: Stub,
    request: &mut ExecRequest,
    printed: &mut Excerpt,
) -> Result<(CommandResult, u64), Status> {
    let mut updates = stub.sandboxes.exec(request.clone()).await?.into_inner();
    loop {
        let update = updates.message().await?.ok_or_else(cut_short)?;
        match update.update {
            Some(Update::Result(result)) => return Ok((result, update.seq)),
            Some(Update::Stdout(bytes) | Update::Stderr(bytes)) => printed.push(&bytes),
            Some(Update::Dropped(bytes)) => printed.push(format!("\n[{}]\n", crate::view::gap(bytes)).as_bytes()),
            Some(Update::Started(_)) | None => {}
        }
        request.after = update.seq;
    }
}
