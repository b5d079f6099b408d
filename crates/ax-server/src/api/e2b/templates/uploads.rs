//! The files that a template copies. The SDK names each archive by a hash, and sends it to a signed URL.

use std::io::Seek;
use std::time::Duration;

use ax_core::Timestamp;
use ax_core::access::Role;
use ax_core::event::Files;
use ax_core::id::{Atespace, SnapshotId};
use ax_core::manifest::Body as Spec;
use ax_core::resource::{Kind, Name, Tags};
use ax_engine::caller::Caller;
use ax_engine::error::Error;
use ax_proto::RELAYED_HEADER;
use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use futures::TryStreamExt;
use serde_json::json;
use tokio::io::AsyncWriteExt;

use super::record::LABEL;
use crate::api::e2b::account::Account;
use crate::api::e2b::{Adapter, E2b, Result};
use crate::api::query::json_response;
use crate::error::{invalid, unauthenticated};
use crate::wire::e2b::header;

const VOLUME: &str = "/files";
/// Nobody else can supply files under a hash that the owner's build names.
const OWNERS_PREFIX: &str = "e2b-owners-files-";
const LINK_LIFE: Duration = Duration::from_hours(1);
/// An upload is offered for reuse for half of this time, so it is still there when its build starts.
pub(super) const KEPT_FOR: Duration = Duration::from_hours(48);

fn name_of(account: &Account, hash: &str) -> String {
    let prefix = if account.caller == Caller::Owner { OWNERS_PREFIX } else { "e2b-files-" };
    format!("{prefix}{:.32}", blake3::hash(hash.as_bytes()).to_hex())
}

/// Returns the files with this hash, and when they came.
pub(super) async fn find(e2b: &E2b, account: &Account, hash: &str) -> Result<Option<(SnapshotId, Timestamp)>> {
    let found = e2b.resources.find(&account.atespace, Kind::Snapshot, &name_of(account, hash)).await?;
    let found = found.filter(|snapshot| snapshot.by_owner == (account.caller == Caller::Owner));
    Ok(found.and_then(|snapshot| match snapshot.manifest.body {
        Spec::Snapshot(spec) => spec.volumes.get(VOLUME).copied().zip(snapshot.manifest.metadata.creation_timestamp),
        _ => None,
    }))
}

/// The first is the one to give out.
async fn signatures(e2b: &E2b, atespace: &str, name: &str, expiry: i64) -> Result<Vec<blake3::Hash>> {
    Ok(e2b.identities.accepted_tags("e2b upload", json!([atespace, name, expiry]).to_string().as_bytes()).await?)
}

pub(super) async fn link(
    State(e2b): Adapter,
    account: Account,
    headers: HeaderMap,
    Path((_, hash)): Path<(String, String)>,
) -> Result<(StatusCode, Response)> {
    account.require(Role::User)?;
    let (name, atespace, now) = (name_of(&account, &hash), account.atespace.as_str(), Timestamp::now());
    let present = find(&e2b, &account, &hash).await?.is_some_and(|(_, came)| ax_core::later(came, KEPT_FOR / 2) > now);
    let expiry = ax_core::later(now, LINK_LIFE).as_second();
    let path = format!("uploads/{atespace}/{name}/{expiry}/{}", signatures(&e2b, atespace, &name, expiry).await?[0]);
    let has_tls = e2b.settings.config().tls.is_some() || header(&headers, "x-forwarded-proto") == Some("https");
    let scheme = if has_tls && !headers.contains_key(RELAYED_HEADER) { "https" } else { "http" };
    let url = format!("{scheme}://{}/{path}", account.authority);
    Ok((StatusCode::CREATED, json_response(&json!({"present": present, "url": url}))))
}

pub(super) async fn receive(
    State(e2b): Adapter,
    Path((atespace, name, expiry, given)): Path<(String, String, i64, String)>,
    body: Body,
) -> Result<StatusCode> {
    let accepted = signatures(&e2b, &atespace, &name, expiry).await?;
    if !blake3::Hash::from_hex(given).is_ok_and(|given| accepted.contains(&given))
        || expiry < Timestamp::now().as_second()
    {
        return Err(unauthenticated("the link for this upload is wrong, or has expired").into());
    }
    let (atespace, mut room) = (atespace.parse::<Atespace>()?, e2b.builder.largest_archive());
    let (mut pieces, mut file) = (body.into_data_stream(), tokio::fs::File::from_std(e2b.builder.scratch_file()?));
    while let Some(piece) =
        pieces.try_next().await.map_err(|error| invalid(format!("the upload broke off: {error}")))?
    {
        room = room.checked_sub(piece.len() as u64).ok_or_else(|| invalid("the upload is over the disk limit"))?;
        file.write_all(&piece).await.map_err(Error::from)?;
    }
    file.flush().await.map_err(Error::from)?;
    let mut file = file.into_std().await;
    file.rewind().map_err(Error::from)?;
    let (snapshot, _pin) = e2b.builder.unpack(&atespace, file).await?;
    let caller = Caller::owner_if(name.starts_with(OWNERS_PREFIX));
    // With the time among its tags, the same files are written again, and so are kept longer.
    let tags = Tags {
        labels: [(LABEL.into(), "upload".into())].into(),
        annotations: [(LABEL.into(), Timestamp::now().to_string())].into(),
    };
    let name = Name { atespace, kind: Kind::Snapshot, name };
    e2b.builder.keep(caller, name, tags, Files::from([(VOLUME.into(), snapshot)])).await?;
    Ok(StatusCode::OK)
}
