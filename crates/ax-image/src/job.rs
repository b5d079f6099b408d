//! What a caller asks for.

use std::sync::Arc;

use ax_core::id::SnapshotId;
use ax_core::manifest::split_pin;
use ax_core::owner::IdMap;

use crate::cache::{entry_name, variant};
use crate::digest::Digest;
use crate::error::Cause;
use crate::reference::Source;
use crate::registry::Client;
use crate::scope::{Audience, Scope};

/// Which image is wanted, and by whom.
#[derive(Clone, Copy)]
pub struct Pull<'a> {
    pub reference: &'a str,
    /// The [`digest`](crate::Image::digest) that an earlier pull gave, or the pin of a built image. If it is set,
    /// exactly that image is returned, from the cache if possible.
    pub digest: Option<&'a str>,
    /// The atespace. An image that not everybody could fetch is served only in the same atespace.
    pub scope: &'a str,
    /// Whether the caller is the server's owner, who alone may name host paths and private networks, or use the
    /// server's Docker credentials.
    pub owner: bool,
    /// The atespace's own logins, each the text of a Docker `config.json`.
    pub logins: &'a [String],
    /// The atespace's snapshots, which hold its built images.
    pub space: Option<&'a ax_snapshot::Space>,
    /// Who the image's files belong to on disk.
    pub ids: IdMap,
    /// Whether the run was stored before images had users, so that it can do with the image as it was unpacked then.
    pub is_legacy: bool,
}

/// Everything that decides the outcome of a pull, so that equal jobs can share one.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Job {
    pub(crate) reference: String,
    pub(crate) source: Source,
    /// The digest, if the caller or the reference gives one.
    pub(crate) pinned: Option<Digest>,
    /// The snapshot of a built image.
    pub(crate) stored: Option<SnapshotId>,
    pub(crate) scope: Scope,
    logins: Arc<[String]>,
    pub(crate) ids: IdMap,
}

impl Job {
    pub(crate) fn new(request: Pull<'_>) -> Result<Self, Cause> {
        let source = Source::parse(request.reference)?;
        let (digest, stored) = request.digest.map(split_pin).unzip();
        let named = match &source {
            Source::Registry(reference) => reference.digest(),
            Source::Local(_) if !request.owner => {
                let message = "only the server's owner may name a host path; push the image to a registry";
                return Err(Cause::Refused(message.into()));
            }
            Source::Local(_) | Source::Scratch => None,
        };
        Ok(Self {
            reference: request.reference.into(),
            pinned: digest.or(named).map(str::parse).transpose()?,
            stored: stored.flatten(),
            source,
            scope: Scope::of_caller(request.scope, request.owner),
            logins: request.logins.into(),
            ids: request.ids,
        })
    }

    pub(crate) fn client(&self) -> Client<'_> {
        Client { is_owner: self.scope.audience == Audience::Owner, logins: &self.logins }
    }

    /// Returns what the names of the image's records begin with.
    pub(crate) fn key(&self, digest: Digest) -> Digest {
        Digest::of(self.stored.map_or_else(|| self.source.at(digest), |snapshot| format!("{snapshot}@{digest}")))
    }

    pub(crate) fn record_name(&self, digest: Digest) -> String {
        entry_name(self.key(digest), &variant(self.ids))
    }
}
