//! `ateenv.v1alpha`: processes and files in the sandbox of a Task that has `debug`. It is served inside that sandbox,
//! and on the server's own port to callers who name the Task in a header.

mod files;
mod processes;

use std::sync::Arc;
use std::time::Duration;

use ax_api::guest::file_system_service_server::FileSystemServiceServer;
use ax_api::guest::process_service_server::ProcessServiceServer;
use ax_api::v1::MAX_FRAME_BYTES;
use ax_core::resource::{Kind, Name};
use ax_core::summary::{Need, Phase};
use ax_sandbox::{Command, Stdio};
use tokio::time::{Instant, sleep};
use tonic::Request;

use crate::caller::Caller;
use crate::error::{Error, Result};
use crate::metadata::{self, Inside};
use crate::requests;
use crate::run::Run;
use crate::sandbox::RunSandbox;
use crate::server::Server;

const TARGET: &str = "ate-target-actor";
/// How long a Task that is about to start is waited for.
const PATIENCE: Duration = Duration::from_secs(10);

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
                let target = headers.get(TARGET).and_then(|value| value.to_str().ok()?.split_once('/'));
                let (atespace, name) = target
                    .ok_or_else(|| Error::Invalid(format!("name the Task in the header {TARGET}: ATESPACE/TASK")))?;
                let name = Name { atespace: atespace.parse()?, kind: Kind::Task, name: name.into() };
                requests::open(server, &requests::get(server, caller, &name).await?)
            }
        };
        Ok((Visit::begin(&run).await?, message))
    }
}

/// Access to a running Task that allows it.
pub(super) struct Visit {
    pub(super) sandbox: Arc<RunSandbox>,
    variables: Vec<(String, String)>,
}

impl Visit {
    pub(super) async fn begin(run: &Arc<Run>) -> Result<Self> {
        let (name, patience) = (&run.name, Instant::now() + PATIENCE);
        if name.kind != Kind::Task {
            return Err(Error::Invalid(format!("{name} is not a Task; `ax cp` reaches a conversation's files")));
        }
        loop {
            let log = run.lock().await?;
            if !log.summary.spec.debug {
                let fix = "set `debug: true` in its spec, or start it with `ax run --debug`";
                return Err(Error::Conflict(format!("{name} does not allow debugging; {fix}")));
            }
            let phase = log.summary.status.phase;
            if let Some(sandbox) = run.live_sandbox().filter(|_| phase == Phase::Running) {
                return Ok(Self { sandbox, variables: metadata::variables(&log).collect() });
            }
            if (phase != Phase::Running && log.summary.need != Need::Room) || Instant::now() > patience {
                return Err(Error::Conflict(format!("{name} is {phase}, and only a running Task has a sandbox")));
            }
            drop(log);
            sleep(Duration::from_millis(10)).await;
        }
    }

    /// With the variables and the working folder of the Task's own command.
    pub(super) fn command(&self, argv: Vec<String>, stdio: Stdio) -> Command {
        let mut command = self.sandbox.command(argv, stdio);
        command.env.extend(self.variables.iter().cloned());
        command
    }
}
