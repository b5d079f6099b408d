//! Reaches a run's sandbox from outside: wakes it, and waits until its port answers.

mod visit;

use std::sync::Arc;
use std::time::Duration;

use ax_core::manifest::Listener;
use ax_core::resource::{Kind, Name};
use ax_core::sandbox::Sandbox;
use ax_core::task::Task;
use ax_host::{SandboxError, Use, UseGuard};
use ax_store::Record;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};

pub use self::visit::Visit;
use crate::caller::Caller;
use crate::error::{Error, Result};
use crate::hosts::{Hosts, PATIENCE};
use crate::resources::Resources;
use crate::run::{Run, RunHost, Runs};

const LONGEST_PAUSE: Duration = Duration::from_millis(50);

pub struct Ingress {
    pub(crate) runs: Arc<Runs>,
    pub(crate) resources: Arc<Resources>,
    pub(crate) hosts: Arc<Hosts>,
}

/// A port that a caller may connect to.
pub struct IngressPort {
    run: Arc<Run>,
    pub listener: Listener,
}

impl Ingress {
    /// Finds a port that the caller may connect to. `wanted` is a listener's name or port, or empty for the first. With
    /// `debugging`, any port of a conversation or of a Task with `debug` is allowed.
    pub async fn port(&self, caller: Caller, record: &Record, wanted: &str, debugging: bool) -> Result<IngressPort> {
        let (name, spec) = (&record.name, &record.summary.spec);
        if name.kind == Kind::Conversation && debugging {
            caller.may_touch(record)?;
            let port = wanted.parse().ok().filter(|port| *port > 0);
            let port =
                port.ok_or_else(|| Error::Invalid(format!("name a port of {name} by its number, such as 8080")))?;
            return Ok(IngressPort { run: self.runs.open(record), listener: Listener { port, ..Listener::default() } });
        }
        let gateway = match &spec.profile.gateway {
            Some(gateway) => {
                self.resources
                    .gateway(&Name { kind: Kind::Gateway, name: gateway.name.clone(), ..name.clone() })
                    .await?
            }
            None => None,
        };
        let is_sandbox = name.kind == Kind::Sandbox;
        let declared = gateway.as_ref().and_then(|(gateway, _)| gateway.listener(wanted)).cloned();
        // A listener that the owner declared is open to everyone who may use the router.
        if (declared.is_none() && (debugging || is_sandbox)) || !gateway.is_some_and(|(_, by_owner)| by_owner) {
            caller.may_touch(record)?;
        }
        let any = wanted.parse().ok().filter(|port| *port > 0 && (is_sandbox || (debugging && spec.debug)));
        let listener = declared.or(any.map(|port| Listener { port, ..Listener::default() })).ok_or_else(|| {
            let which = if wanted.is_empty() { String::new() } else { format!(" {wanted:?}") };
            let or = if is_sandbox {
                ", or name a port by its number"
            } else if debugging {
                ", or name a port and give the Task `debug: true`"
            } else {
                ""
            };
            Error::Invalid(format!("{name} has no listener{which}; declare one in its Gateway's spec.listeners{or}"))
        })?;
        if !name.kind.is_job() {
            return Err(Error::Invalid(format!("{name} has no listeners; `ax port-forward` reaches its ports")));
        }
        Ok(IngressPort { run: self.runs.open(record), listener })
    }
}

impl IngressPort {
    /// The Task is not suspended for idleness, nor frozen, while the `UseGuard` lives.
    pub async fn connect(&self, kind: Use) -> Result<(TcpStream, UseGuard)> {
        self.connect_within(kind, PATIENCE).await
    }

    /// Like [`IngressPort::connect`]. Once the sandbox is awake, something must listen on the port within `patience`.
    pub async fn connect_within(&self, kind: Use, patience: Duration) -> Result<(TcpStream, UseGuard)> {
        let (name, port) = (&self.run.name, self.listener.port);
        let (mut host, mut in_use) = self.enter(kind).await?;
        let start = Instant::now();
        loop {
            match host.connect(port).await {
                Ok(stream) => return Ok(stream.set_nodelay(true).map(|()| (stream, in_use))?),
                Err(error) if start.elapsed() > patience => {
                    return Err(Error::Aborted(format!("{name}: {error}, after {}s", patience.as_secs())));
                }
                Err(SandboxError::NotListening { .. }) => sleep(LONGEST_PAUSE.min(start.elapsed() / 10)).await,
                Err(SandboxError::Stopped) => {
                    host.usage.close();
                    drop((host, in_use));
                    (host, in_use) = self.enter(kind).await?;
                }
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// Begins a use of the sandbox. A Task is woken, but a conversation is not, since nothing would listen in a new
    /// sandbox.
    async fn enter(&self, kind: Use) -> Result<(Arc<RunHost>, UseGuard)> {
        let name = &self.run.name;
        if name.kind.is_job() {
            return wake(&self.run, kind, PATIENCE).await;
        }
        enter_live(&self.run, kind).ok_or_else(|| {
            Error::Conflict(format!("nothing is running in {name}; start a server there in a turn or with `ax ssh`"))
        })
    }
}

fn enter_live(run: &Run, kind: Use) -> Option<(Arc<RunHost>, UseGuard)> {
    run.host().and_then(|live| live.usage.enter(kind).map(|in_use| (live, in_use)))
}

/// Returns a Task's sandbox, and resumes the Task if needed. Concurrent callers cause one wake, and a caller that
/// arrives during a suspension gets the next sandbox.
pub(crate) async fn wake(run: &Arc<Run>, kind: Use, patience: Duration) -> Result<(Arc<RunHost>, UseGuard)> {
    let mut changes = run.changes();
    let waking = async {
        let mut asleep_at = None;
        loop {
            changes.mark_unchanged();
            if let Some(entered) = enter_live(run, kind) {
                if let Some(since) = asleep_at.as_ref().map(std::time::Instant::elapsed) {
                    run.runs.telemetry.metrics.wake.observe(since.as_secs_f64());
                }
                return Ok(entered);
            } else if run.runs.node.draining.is_cancelled() {
                return Err(Error::Stopping);
            }
            asleep_at.get_or_insert_with(std::time::Instant::now);
            let wake = if run.name.kind == Kind::Sandbox { Sandbox::wake } else { Task::wake };
            run.decide(|state| wake(&state.summary)).await?;
            let _ = run.runs.node.draining.run_until_cancelled(changes.changed()).await;
        }
    };
    match timeout(patience, waking).await {
        Ok(woken) => woken,
        Err(_) => {
            let (name, why) = (&run.name, run.lock().await?.summary.status.message.clone());
            Err(Error::Aborted(format!("{name} has not started within {}s: {why}", patience.as_secs())))
        }
    }
}
