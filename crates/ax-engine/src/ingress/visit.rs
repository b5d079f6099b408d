//! A client's use of a sandbox for commands and files of its own, which leave nothing in the log.

use std::sync::Arc;
use std::time::Duration;

use ax_core::id::Seq;
use ax_core::resource::Kind;
use ax_host::{Command, Host, Stdio, Use, UseGuard};
use ax_store::Record;

use super::{Ingress, enter_live, wake};
use crate::admission::Purpose;
use crate::documents;
use crate::error::{Error, Result};
use crate::hosts::{PATIENCE, Plan};
use crate::run::{Run, RunHost, Working};
use crate::snapshots;

/// Access to the host of a conversation or of a Task that allows it, or to a copy of any run's past.
pub struct Visit {
    host: Arc<RunHost>,
    variables: Vec<(String, String)>,
    kind: VisitKind,
}

enum VisitKind {
    Task {
        _in_use: UseGuard,
    },
    Conversation {
        run: Arc<Run>,
        _in_use: UseGuard,
        _working: Working,
    },
    /// The host ends with the visit.
    Past,
}

impl Drop for Visit {
    fn drop(&mut self) {
        if matches!(self.kind, VisitKind::Past) {
            let copy = self.host.clone();
            tokio::spawn(async move { copy.discard().await });
        }
    }
}

impl Ingress {
    /// Visits a run as it is now, or a copy of its files after the event `at` if that is not zero.
    pub async fn visit(&self, record: &Record, at: Seq) -> Result<Visit> {
        let run = self.runs.open(record);
        let is_ended_step = record.summary.is_build_step() && record.summary.status.phase.is_ended();
        let at = if at == Seq(0) && is_ended_step { record.last_seq } else { at };
        match at {
            Seq(0) if run.name.kind == Kind::Conversation => self.visit_conversation(run).await,
            Seq(0) if run.name.kind == Kind::Sandbox => {
                let (host, _in_use) = wake(&run, Use::Session, Duration::MAX).await?;
                Ok(Visit { host, variables: Vec::new(), kind: VisitKind::Task { _in_use } })
            }
            Seq(0) => Visit::of_task(&run).await,
            at => {
                let (state, _pin) = snapshots::state_at(&self.runs, record, at).await?;
                snapshots::check_saved(&run.name, &state)?;
                let host = self.hosts.start_beside(&run, Plan::of_past(&run.name, &state), Purpose::Look).await;
                Ok(Visit {
                    host: host.map_err(|error| error.about(&run.name))?,
                    variables: Vec::new(),
                    kind: VisitKind::Past,
                })
            }
        }
    }

    /// Visits a conversation. This needs no `debug`, because the caller could also start a turn and approve its
    /// commands.
    async fn visit_conversation(&self, run: Arc<Run>) -> Result<Visit> {
        let until_live = async {
            let mut changes = run.changes();
            loop {
                if let Some(entered) = enter_live(&run, Use::Session) {
                    return entered;
                }
                let _ = changes.changed().await;
            }
        };
        // A tool call holds the workspace until it ends, and a shell does not wait for that.
        let (host, _in_use, _workspace) = tokio::select! {
            biased;
            (host, in_use) = until_live => (host, in_use, None),
            workspace = self.hosts.lock_for_client(&run) => {
                let workspace = workspace?;
                let stopped = || Error::Conflict(format!("{} has just stopped; try again", run.name));
                let (host, in_use) = enter_live(&run, Use::Session).ok_or_else(stopped)?;
                (host, in_use, Some(workspace))
            }
        };
        let kind = VisitKind::Conversation { run, _in_use, _working: host.work() };
        Ok(Visit { host, variables: Vec::new(), kind })
    }
}

impl Visit {
    /// Wakes the Task if it sleeps.
    pub async fn of_task(run: &Arc<Run>) -> Result<Self> {
        let (name, log) = (&run.name, run.lock().await?);
        let phase = log.summary.status.phase;
        if name.kind != Kind::Task {
            return Err(Error::Invalid(format!("{name} is not a Task; `ax ssh` opens its sandbox")));
        } else if phase.is_ended() {
            let past = format!("`ax ssh --at {}` opens a copy of its files", run.last_seq());
            return Err(Error::Conflict(format!("{name} has ended, as {phase}; {past}")));
        } else if !log.summary.spec.debug {
            let fix = "set `debug: true` in its spec, or start it with `ax run --debug`";
            return Err(Error::Conflict(format!("{name} does not allow debugging; {fix}")));
        }
        drop(log);
        let (host, _in_use) = wake(run, Use::Session, PATIENCE).await?;
        Ok(Self {
            host,
            variables: documents::variables(&run.lock().await?).collect(),
            kind: VisitKind::Task { _in_use },
        })
    }

    pub fn host(&self) -> &Host {
        &self.host
    }

    /// A command with the variables and the working folder of the run's own.
    pub fn command(&self, argv: Vec<String>, stdio: Stdio) -> Command {
        let mut command = self.host.command(argv, stdio);
        command.env.extend(self.variables.iter().cloned());
        command
    }

    /// Logs what a command has changed in a conversation. A tool call that is under way does that itself when it ends.
    pub async fn save_files(&self) -> Result<()> {
        let VisitKind::Conversation { run, .. } = &self.kind else { return Ok(()) };
        let Ok(_workspace) = run.workspace.try_lock() else { return Ok(()) };
        run.save_files(&self.host).await
    }
}
