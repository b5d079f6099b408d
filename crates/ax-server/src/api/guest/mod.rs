//! `ateenv.v1alpha`: processes and files in the sandbox of a Task that has `debug`. It is served inside that sandbox,
//! and on the server's own port to callers who name the Task in a header.

mod files;
mod processes;

use std::sync::Arc;

use ax_core::id::Seq;
use ax_core::resource::Kind;
use ax_proto::guest::file_system_service_server::FileSystemServiceServer;
use ax_proto::guest::process_service_server::ProcessServiceServer;
use ax_proto::v1::MAX_FRAME_BYTES;
use ax_sandbox::{Command, Stdio};
use ax_store::Record;
use tonic::Request;

use crate::caller::Caller;
use crate::error::{Error, Result};
use crate::metadata::{self, Inside};
use crate::run::Run;
use crate::sandbox::{Plan, Provision, RunSandbox, Stay, Use};
use crate::server::Server;
use crate::{ingress, live_files, requests};

#[derive(Clone, Copy)]
pub(crate) enum Guests {
    /// A request is about the sandbox that it came from, whatever it names.
    Inside,
    Outside(&'static Server),
}

impl Guests {
    pub(crate) fn processes(self) -> ProcessServiceServer<Self> {
        ProcessServiceServer::new(self).max_decoding_message_size(MAX_FRAME_BYTES)
    }

    pub(crate) fn files(self) -> FileSystemServiceServer<Self> {
        FileSystemServiceServer::new(self).max_decoding_message_size(MAX_FRAME_BYTES)
    }

    async fn visit<T>(self, request: Request<T>) -> Result<(Visit, T)> {
        let caller = Caller::of(&request);
        let (headers, extensions, message) = request.into_parts();
        let run = match self {
            Self::Inside => Inside::of(&extensions).ok_or_else(|| Error::NotFound("the run has ended".into()))?.0,
            Self::Outside(server) => {
                let name = super::router::target(&headers.into_headers())?;
                requests::open(server, &requests::get(server, caller, &name).await?)
            }
        };
        Ok((Visit::begin(&run).await?, message))
    }
}

/// Access to the sandbox of a conversation or of a Task that allows it, or to a copy of any run's past.
pub(super) struct Visit {
    pub(super) sandbox: Arc<RunSandbox>,
    variables: Vec<(String, String)>,
    /// Nothing for a copy, which ends with the visit.
    stay: Option<Stay>,
}

impl Drop for Visit {
    fn drop(&mut self) {
        if self.stay.is_none() {
            let copy = self.sandbox.clone();
            tokio::spawn(async move { copy.discard().await });
        }
    }
}

impl Visit {
    /// Wakes the Task if it sleeps.
    pub(super) async fn begin(run: &Arc<Run>) -> Result<Self> {
        let (name, log) = (&run.name, run.lock().await?);
        let phase = log.summary.status.phase;
        let past = format!("`ax ssh --at {}` opens a copy of its files", log.record().last_seq);
        if name.kind != Kind::Task {
            return Err(Error::Invalid(format!("{name} is not a Task; `ax ssh` opens its sandbox")));
        } else if phase.is_ended() {
            return Err(Error::Conflict(format!("{name} has ended, as {phase}; {past}")));
        } else if !log.summary.spec.debug {
            let fix = "set `debug: true` in its spec, or start it with `ax run --debug`";
            return Err(Error::Conflict(format!("{name} does not allow debugging; {fix}")));
        }
        drop(log);
        let (sandbox, stay) = ingress::wake(run, Use::Session).await?;
        Ok(Self { sandbox, variables: metadata::variables(&run.lock().await?).collect(), stay: Some(stay) })
    }

    /// It needs no `debug`: whoever may open a shell may also give the conversation a turn, and approve its commands.
    pub(super) async fn conversation(run: &Arc<Run>) -> Result<Self> {
        let (sandbox, stay) = ingress::enter_conversation(run).await?;
        Ok(Self { sandbox, variables: Vec::new(), stay: Some(stay) })
    }

    pub(super) async fn past(run: &Arc<Run>, record: &Record, at: Seq) -> Result<Self> {
        let state = live_files::state_at(run.server, record, at).await?;
        live_files::check_saved(&run.name, &state)?;
        let plan = Plan::of_past(&state);
        let starting = async {
            let provision = Provision::gather(run, &plan).await?;
            RunSandbox::start(run, plan, provision).await
        };
        let sandbox =
            starting.await.map_err(|outcome| Error::Conflict(format!("{}: {}", run.name, outcome.message)))?;
        Ok(Self { sandbox, variables: Vec::new(), stay: None })
    }

    /// With the variables and the working folder of the Task's own command.
    pub(super) fn command(&self, argv: Vec<String>, stdio: Stdio) -> Command {
        let mut command = self.sandbox.command(argv, stdio);
        command.env.extend(self.variables.iter().cloned());
        command
    }
}
