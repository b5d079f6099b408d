//! `ax gc`.

use ax_core::id::Atespace;
use ax_core::quantity::Span;
use ax_proto::v1::{CollectRequest, CollectResponse};

use crate::caller::Caller;
use crate::error::Result;
use crate::retention::{self, Sweep};
use crate::server::Server;

pub(super) async fn collect(
    server: &'static Server,
    caller: Caller,
    request: CollectRequest,
) -> Result<CollectResponse> {
    let atespace: Option<Atespace> = (request.atespace != "*").then(|| request.atespace.parse()).transpose()?;
    let (policy, selector) = (server.reload_config()?.retention.clone(), request.selector.parse()?);
    let older_than: Option<Span> = (!request.older_than.is_empty()).then(|| request.older_than.parse()).transpose()?;
    let atespaces = match atespace.clone() {
        Some(one) => vec![one],
        None => server.files.atespaces(server).await?,
    };
    let (before, mut response) = (server.files.stored_bytes(&atespaces).await?, CollectResponse::default());
    if let Some(older_than) = older_than.or(policy.max_age).map(|age| age.duration()) {
        let (files, dry_run) = (request.files.unwrap_or(!policy.drops_files), request.dry_run);
        let gone = Sweep { caller, atespace, selector, older_than, files, dry_run }.run(server).await?;
        response.runs = gone.iter().map(crate::requests::reference).collect();
    }
    if !request.dry_run {
        server.files.collect_now(server, &atespaces).await?;
        response.freed_bytes = before.saturating_sub(server.files.stored_bytes(&atespaces).await?);
    }
    if caller == Caller::Owner {
        response.archive = retention::folder(server)?.display().to_string();
    }
    Ok(response)
}
