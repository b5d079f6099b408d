//! Where runs are placed. Only [`Placement`] knows whether there is one server or many.

use std::sync::Arc;

use async_trait::async_trait;
use ax_core::batch::Draw;
use ax_core::budget::Admission;
use ax_core::event::Files;
use ax_core::id::{Epoch, RunId};
use ax_core::manifest::Manifest;
use ax_core::summary::Summary;
use ax_core::worker::{Allocation, Worker};
use ax_host::Host;
use ax_store::{Record, ServerId};
use serde::{Deserialize, Serialize};

use crate::caller::Caller;
use crate::error::{Error, Result};
use crate::keys::Credentials;

/// [`Alone`] implements this for a server with a store of its own, and ax-server for those that share a PostgreSQL.
#[async_trait]
pub trait Placement: Send + Sync {
    /// Whether a server holds a run from its first lock until it calls [`Placement::release`].
    fn holds_runs(&self) -> bool;

    /// Lets other servers claim a run. `is_idle` says that its driver found nothing to do.
    fn release(&self, run: RunId, epoch: Epoch, is_idle: bool);

    /// Whether a run that was just created here also starts here.
    fn starts_here(&self, run: &Summary) -> bool;

    /// The other server that holds a run, if one does.
    async fn holder(&self, run: RunId) -> Result<Option<ServerId>>;

    /// The name of the server that holds a run, for its status. It is empty where no name is worth showing.
    async fn holder_name(&self, run: RunId) -> Result<String>;

    /// Forwards a request to the server that holds its run. Fails with [`Error::Deleted`] if that server finds no run.
    async fn forward(&self, holder: ServerId, caller: Caller, request: Forwarded<'_>) -> Result<()>;

    /// The servers of a cluster that take runs, as they last described themselves. Empty where there is no cluster.
    fn takers(&self) -> Vec<(ServerId, Worker)>;

    fn is_me(&self, server: ServerId) -> bool;

    async fn ask(&self, server: ServerId, question: &Question) -> Result<Answer>;

    /// Gives the keys that a client of the owner's has sent to the other workers, as far as they can be reached.
    async fn share_keys(&self, credentials: &Credentials);

    /// Takes a snapshot of a run whose sandbox, if it has one, is not on this server.
    async fn capture_elsewhere(&self, run: &Record, logging: Logging) -> Result<Capture>;

    /// Whether some other server is large enough for a Task.
    fn fits_elsewhere(&self, wanted: Allocation) -> bool;

    /// Whether this server does the work that only one server needs to do.
    fn is_leader(&self) -> bool;

    /// Whether this server's own folder lasts as long as the log does.
    fn keeps_folder(&self) -> bool;

    /// Makes a host, in which no command runs yet, end before another server may take its run.
    async fn fence(&self, host: &Arc<Host>) -> Result<()>;

    /// Lists all servers. `own` describes this one.
    async fn workers(&self, own: Worker) -> Result<Vec<Worker>>;
}

pub enum Forwarded<'a> {
    Cancel(&'a Record),
    Delete(&'a Record),
    Apply(&'a Manifest),
}

/// What one server asks another on behalf of a batch.
#[derive(Serialize, Deserialize)]
pub enum Question {
    Draw { batch: RunId, draw: Draw },
    HasImage { image: String },
}

#[derive(Serialize, Deserialize)]
pub enum Answer {
    Drawn(Admission),
    HasImage(bool),
}

/// Whether a snapshot that a reader asks for goes into the log. A failure is logged either way.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Logging {
    Logged,
    Transient,
}

/// The result of a reader's request for a snapshot.
pub enum Capture {
    Taken(Files),
    /// The snapshot failed, with this message for the reader.
    Failed(String),
    /// The run has no sandbox, so its log has all of its files.
    NoSandbox,
}

pub struct Alone;

#[async_trait]
impl Placement for Alone {
    fn holds_runs(&self) -> bool {
        false
    }

    fn release(&self, _: RunId, _: Epoch, _: bool) {}

    fn starts_here(&self, _: &Summary) -> bool {
        true
    }

    async fn holder(&self, _: RunId) -> Result<Option<ServerId>> {
        Ok(None)
    }

    async fn holder_name(&self, _: RunId) -> Result<String> {
        Ok(String::new())
    }

    async fn forward(&self, holder: ServerId, _: Caller, _: Forwarded<'_>) -> Result<()> {
        Err(Error::Held(holder))
    }

    fn takers(&self) -> Vec<(ServerId, Worker)> {
        Vec::new()
    }

    fn is_me(&self, _: ServerId) -> bool {
        true
    }

    async fn ask(&self, server: ServerId, _: &Question) -> Result<Answer> {
        Err(Error::Held(server))
    }

    async fn share_keys(&self, _: &Credentials) {}

    async fn capture_elsewhere(&self, _: &Record, _: Logging) -> Result<Capture> {
        Ok(Capture::NoSandbox)
    }

    fn fits_elsewhere(&self, _: Allocation) -> bool {
        false
    }

    fn is_leader(&self) -> bool {
        true
    }

    fn keeps_folder(&self) -> bool {
        true
    }

    async fn fence(&self, _: &Arc<Host>) -> Result<()> {
        Ok(())
    }

    async fn workers(&self, own: Worker) -> Result<Vec<Worker>> {
        Ok(vec![own])
    }
}
