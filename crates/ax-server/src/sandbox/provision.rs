//! What must be settled before a sandbox starts: its runtime, its limits and its image.

use ax_core::event::{Event, Outcome, Preparation, Reason};
use ax_core::quantity::Quantity;
use ax_core::state::State;
use ax_core::summary::Condition;
use ax_image::{Image, Pull};
use ax_proto::v1::delta;
use ax_sandbox::{Limits, Runtime};

use super::Plan;
use crate::run::Run;
use crate::server::Server;

const ENFORCED: &str = "LimitsEnforced";

pub(crate) struct Provision {
    pub(super) image: Option<Image>,
    pub(super) limits: Limits,
    pub(super) runtime: Option<Runtime>,
    /// Why the sandbox goes without some of its limits.
    unenforced: Vec<String>,
}

impl Provision {
    /// A failure is the outcome for the Task or the turn. Dropping the future gives up its share in a pull.
    pub(crate) async fn gather(run: &Run, plan: &Plan) -> Result<Self, Outcome> {
        let tell = |line: String| run.show(delta::Kind::Progress, line.as_bytes());
        let runtime = super::runtime::choose(run.server, &run.name.atespace, &plan.profile.sandbox.runtime)
            .map_err(|why| Outcome::failed(Reason::SandboxFailed, why))?;
        let (limits, unenforced) = limits(run.server, &plan.profile.resources.limits)?;
        unenforced.iter().for_each(|why| tell(format!("going without a limit: {why}")));
        let pull = Pull {
            reference: &plan.profile.image,
            digest: plan.digest.as_deref(),
            scope: run.name.atespace.as_str(),
            owner: plan.owners_image,
        };
        let image = match pull.reference {
            "" => None,
            _ => Some(run.server.images.pull(pull, tell).await),
        };
        let image = image.transpose().map_err(|error| Outcome::failed(Reason::ImagePullFailed, error.to_string()))?;
        Ok(Self { image, limits, runtime, unenforced })
    }

    /// What the log does not say yet. It pins the image, so that a tag that moves cannot change a run under way.
    pub(crate) fn event(&self, state: &State) -> Option<Event> {
        let image = self.image.as_ref().map(|image| image.digest.clone()).unwrap_or_default();
        let condition = match self.unenforced.join("; ") {
            why if why.is_empty() => Condition::new(ENFORCED, true, "Enforced", ""),
            why => Condition::new(ENFORCED, false, Reason::LimitUnenforceable, why),
        };
        let logged = state.summary.status.conditions.iter().find(|logged| logged.kind == ENFORCED);
        let is_news = logged.map_or("", |logged| &logged.message) != condition.message;
        (is_news || image != state.prepared.as_deref().unwrap_or_default()).then(|| {
            let conditions = is_news.then_some(condition).into_iter().collect();
            Event::Prepared(Box::new(Preparation {
                files: state.files.clone(),
                image,
                conditions,
                ..Preparation::default()
            }))
        })
    }
}

/// The memory limit of a sandbox that has no other. It leaves the host and the server a quarter.
fn most_memory() -> u64 {
    let system = rustix::system::sysinfo();
    system.totalram * u64::from(system.mem_unit) / 4 * 3
}

/// The limits that the host enforces, and why it cannot enforce the others.
fn limits(server: &Server, asked: &ax_core::spec::Limits) -> Result<(Limits, Vec<String>), Outcome> {
    let mut unenforced = Vec::new();
    let mut enforceable = |limit: Option<u64>, alone: Limits| {
        limit.filter(|_| server.launcher.can_enforce(&alone).map_err(|why| unenforced.push(why.to_string())).is_ok())
    };
    let cpu_millis = asked.cpu.as_ref().map(Quantity::millis);
    let [memory_bytes, pids, file_bytes] =
        [&asked.memory, &asked.pids, &asked.disk].map(|limit| limit.as_ref().map(Quantity::whole));
    let config = server.config();
    let default_memory = config.sandbox.default_memory_limit.as_ref();
    // The built-in default gives way where there is no cgroup. One that the operator has set does not.
    let memory_bytes = memory_bytes.or(default_memory.map(Quantity::whole));
    let limits = Limits {
        cpu_millis: enforceable(cpu_millis, Limits { cpu_millis, ..Limits::default() }),
        memory_bytes: enforceable(memory_bytes, Limits { memory_bytes, ..Limits::default() })
            .or_else(|| server.launcher.can_limit_memory().then(most_memory)),
        pids,
        file_bytes,
    };
    if unenforced.is_empty() || config.sandbox.allow_unenforced_limits {
        return Ok((limits, unenforced));
    }
    let or = "To run without it, set sandbox.allow_unenforced_limits in ax.yaml";
    Err(Outcome::failed(Reason::LimitUnenforceable, format!("{}. {or}", unenforced.join(". "))))
}
