//! Reaches a run's sandbox from outside: wakes it, and waits until its port answers.

use std::sync::Arc;
use std::time::Duration;

use ax_core::manifest::Listener;
use ax_core::resource::{Kind, Name};
use ax_core::task::Task;
use ax_store::Record;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};

use crate::caller::Caller;
use crate::error::{Error, Result};
use crate::run::Run;
use crate::sandbox::{RunSandbox, Stay, Use};
use crate::server::Server;
use crate::{requests, resources};

/// How long a Task gets to start, and then to listen.
const PATIENCE: Duration = Duration::from_secs(60);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

/// A port that a caller may connect to.
pub(crate) struct Door {
    run: Arc<Run>,
    pub(crate) listener: Listener,
}

impl Door {
    /// `wanted` is a listener's name or port, or empty for the first. With `debugging`, a conversation and a Task that allows
    /// that are open on any port.
    pub(crate) async fn find(
        server: &'static Server,
        caller: Caller,
        record: &Record,
        wanted: &str,
        debugging: bool,
    ) -> Result<Self> {
        let (name, spec) = (&record.name, &record.summary.spec);
        if name.kind == Kind::Conversation && debugging {
            caller.may_touch(record)?;
            let port = wanted.parse().ok().filter(|port| *port > 0);
            let port =
                port.ok_or_else(|| Error::Invalid(format!("name a port of {name} by its number, such as 8080")))?;
            return Ok(Self {
                run: requests::open(server, record),
                listener: Listener { port, ..Listener::default() },
            });
        }
        let gateway = match &spec.profile.gateway {
            Some(gateway) => {
                resources::gateway(server, &Name { kind: Kind::Gateway, name: gateway.name.clone(), ..name.clone() })
                    .await?
            }
            None => None,
        };
        let declared = gateway.as_ref().and_then(|(gateway, _)| gateway.listener(wanted)).cloned();
        // By declaring a listener, the owner has opened it to all who may use the router.
        if (declared.is_none() && debugging) || !gateway.is_some_and(|(_, by_owner)| by_owner) {
            caller.may_touch(record)?;
        }
        let any = wanted.parse().ok().filter(|port| *port > 0 && debugging && spec.debug);
        let listener = declared.or(any.map(|port| Listener { port, ..Listener::default() })).ok_or_else(|| {
            let which = if wanted.is_empty() { String::new() } else { format!(" {wanted:?}") };
            let or = if debugging { ", or name a port and give the Task `debug: true`" } else { "" };
            Error::Invalid(format!("{name} has no listener{which}; declare one in its Gateway's spec.listeners{or}"))
        })?;
        if name.kind != Kind::Task {
            return Err(Error::Invalid(format!("{name} has no listeners; `ax port-forward` reaches its ports")));
        }
        Ok(Self { run: requests::open(server, record), listener })
    }

    /// The Task is not suspended for idleness, nor frozen, while the `Stay` lives.
    pub(crate) async fn connect(&self, kind: Use) -> Result<(TcpStream, Stay)> {
        let (name, port) = (&self.run.name, self.listener.port);
        let (mut sandbox, mut stay) = self.enter(kind).await?;
        let start = Instant::now();
        loop {
            match sandbox.sandbox.connect(port).await {
                Ok(stream) => return Ok(stream.set_nodelay(true).map(|()| (stream, stay))?),
                Err(error) if start.elapsed() > PATIENCE => {
                    return Err(Error::Aborted(format!("{name}: {error}, after {}s", PATIENCE.as_secs())));
                }
                Err(ax_sandbox::Error::NotListening { .. }) => sleep(LONGEST_PAUSE.min(start.elapsed() / 10)).await,
                Err(ax_sandbox::Error::Stopped) => {
                    sandbox.presence.close();
                    drop((sandbox, stay));
                    (sandbox, stay) = self.enter(kind).await?;
                }
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// A new sandbox would be of no use to a conversation, as nothing would start a server in it.
    async fn enter(&self, kind: Use) -> Result<(Arc<RunSandbox>, Stay)> {
        let name = &self.run.name;
        if name.kind == Kind::Task {
            return wake(&self.run, kind).await;
        }
        enter_live(&self.run, kind).ok_or_else(|| {
            Error::Conflict(format!("nothing is running in {name}; start a server there in a turn or with `ax ssh`"))
        })
    }
}

fn enter_live(run: &Run, kind: Use) -> Option<(Arc<RunSandbox>, Stay)> {
    run.live_sandbox().and_then(|live| live.presence.enter(kind).map(|stay| (live, stay)))
}

/// The sandbox of a conversation's tools, which is started if it has none. It stays for as long as the `Stay` lives.
pub(crate) async fn enter_conversation(run: &Arc<Run>) -> Result<(Arc<RunSandbox>, Stay)> {
    let name = &run.name;
    // A tool call holds the workspace until it ends.
    let _workspace = tokio::select! {
        biased;
        entered = until_live(run) => return Ok(entered),
        workspace = run.workspace.lock() => workspace,
    };
    let log = run.lock().await?;
    if log.is_terminating() {
        return Err(Error::Conflict(format!("{name} is being deleted")));
    } else if crate::workspaces::is_due(&log) {
        return Err(Error::Conflict(format!("{name} has no files until a turn has prepared its Workspaces")));
    }
    drop(log);
    // The driver is what stops the sandbox again.
    let started = run.ensure_sandbox().await.inspect(|_| run.kick())?;
    started.map_err(|outcome| Error::Conflict(format!("{name}: {}", outcome.message)))?;
    enter_live(run, Use::Session).ok_or_else(|| Error::Conflict(format!("{name} has just stopped; try again")))
}

async fn until_live(run: &Run) -> (Arc<RunSandbox>, Stay) {
    let mut changes = run.changes();
    loop {
        if let Some(entered) = enter_live(run, Use::Session) {
            return entered;
        }
        // The sender is part of the run, so it is never gone.
        let _ = changes.changed().await;
    }
}

/// The sandbox of a Task, which is resumed if it sleeps or was suspended. Callers that come together cause one wake,
/// and one that comes during a suspension gets the next sandbox.
pub(crate) async fn wake(run: &Arc<Run>, kind: Use) -> Result<(Arc<RunSandbox>, Stay)> {
    let mut changes = run.changes();
    let waking = async {
        let mut asleep_at = None;
        loop {
            changes.mark_unchanged();
            if let Some(entered) = enter_live(run, kind) {
                if let Some(since) = asleep_at.as_ref().map(std::time::Instant::elapsed) {
                    run.server.telemetry.metrics.wake.observe(since.as_secs_f64());
                }
                return Ok(entered);
            } else if run.server.draining.is_cancelled() {
                return Err(Error::Stopping);
            }
            asleep_at.get_or_insert_with(std::time::Instant::now);
            run.decide(|state| Task::wake(&state.summary)).await?;
            // The sender is part of the run, so it is never gone.
            let _ = run.server.draining.run_until_cancelled(changes.changed()).await;
        }
    };
    match timeout(PATIENCE, waking).await {
        Ok(woken) => woken,
        Err(_) => {
            let (name, why) = (&run.name, run.lock().await?.summary.status.message.clone());
            Err(Error::Aborted(format!("{name} has not started within {}s: {why}", PATIENCE.as_secs())))
        }
    }
}
