//! Drives a conversation. One effect runs at a time, beside a loop that handles timers, sub-agents and requests.

use std::sync::Arc;

use ax_core::conversation::{Action, Effect};
use ax_core::event::{Outcome, Reason};
use ax_core::id::Seq;
use ax_core::idle::{LINGER, conversation_keeps_sandbox};
use ax_core::state::{Activity, Next};
use ax_core::summary::Need;
use ax_host::FileStore;
use futures::future::OptionFuture;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::budget::Budgets;
use crate::clock::{now, sleep_until};
use crate::effects::Effects;
use crate::error::{Error, Result};
use crate::mcp::Connections;
use crate::prepare::Preparations;
use crate::run::Run;
use crate::subagents::{self, SubAgents, Watch};

pub(crate) struct ConversationDriver {
    pub(crate) effects: Arc<Effects>,
    pub(crate) subagents: Arc<SubAgents>,
    pub(crate) preparations: Arc<Preparations>,
    pub(crate) budgets: Arc<Budgets>,
    pub(crate) files: Arc<FileStore>,
}

/// A running effect. Its task returns an outcome if the turn must end.
struct Running {
    turn: Seq,
    /// A tool call that is cut off may have an unknown outcome. Any other effect is only made again.
    is_tool: bool,
    stop: CancellationToken,
    task: AbortOnDropHandle<Result<Option<Outcome>>>,
}

async fn stop(running: &mut Option<Running>) -> Result<()> {
    let Some(running) = running.take() else { return Ok(()) };
    running.stop.cancel();
    running.task.await?.map(drop)
}

impl ConversationDriver {
    pub(super) async fn drive(&self, run: &Arc<Run>, servers: &Arc<Connections>) -> Result<()> {
        let (mut running, mut watch, mut changes) = (None::<Running>, Watch::default(), run.changes());
        let node = &run.runs.node;
        if run.host().is_none() {
            run.decide(|state| Ok(state.hang_up(None))).await?;
        }
        loop {
            run.forget_kicks();
            changes.mark_unchanged();
            let log = self.preparations.lock(run).await?;
            let (turn, need) = (log.open_turn().map(|turn| turn.seq), log.summary.need);
            if running.as_ref().is_some_and(|running| Some(running.turn) != turn) {
                drop(log);
                stop(&mut running).await?;
                continue;
            }
            let is_busy = running.is_some() || run.session.lock().attached;
            let (turn, activity) =
                (turn.unwrap_or_default(), Activity { is_calling_model: self.budgets.is_calling(run), is_busy });
            let until = match log.next(now(), activity) {
                Next::ChargeLostCall => {
                    drop(log);
                    self.budgets.charge_lost_call(run).await?;
                    continue;
                }
                Next::Delete => {
                    drop(log);
                    stop(&mut running).await?;
                    self.effects.agents.cancel(run).await?;
                    servers.close_all().await;
                    return super::delete(run, &self.files, &self.budgets).await;
                }
                Next::Turn(Action::Log(events)) => {
                    log.append(events).await?;
                    continue;
                }
                Next::Turn(Action::End(outcome)) => {
                    drop(log);
                    stop(&mut running).await?;
                    self.end_turn(run, servers, turn, outcome).await?;
                    continue;
                }
                Next::Job(_) => return Ok(()),
                _ if node.is_api_only() => return Ok(()),
                _ if (node.handing_on.is_cancelled() || node.is_unfit()) && running.is_none() => {
                    drop(log);
                    return release_hosts(run, servers).await;
                }
                Next::Prepare => {
                    self.preparations.prepare(run, log).await?;
                    continue;
                }
                Next::Turn(Action::Perform(effect)) => {
                    running = Some(self.perform(run, servers, turn, effect));
                    continue;
                }
                Next::Turn(Action::Delegate { call, agent, prompt }) => {
                    self.subagents.delegate(run, log, call, agent, prompt).await?;
                    continue;
                }
                Next::Turn(Action::Idle { until }) => until,
            };
            drop(log);
            watch.look(run, turn).await?;

            // The driver may leave while it waits: other wake-up times are in the store, and sub-agents kick their
            // parent.
            let (is_free, may_leave) = (running.is_none(), until.is_none() || need != Need::Driver);
            let is_in_tool = running.as_ref().is_some_and(|running| running.is_tool);
            tokio::select! {
                _ = changes.changed() => {}
                () = sleep_until(until) => {}
                Some(finished) = OptionFuture::from(running.as_mut().map(|running| &mut running.task)) => {
                    running = None;
                    if let Some(outcome) = finished?? {
                        self.end_turn(run, servers, turn, outcome).await?;
                    }
                }
                // Release the host even if the driver stays, because a sub-agent may be waiting for its capacity.
                () = linger(run, servers), if is_free && (may_leave || run.host().is_some()) => {
                    release_hosts(run, servers).await?;
                    if may_leave {
                        return Ok(());
                    }
                }
                _held = until_files_wanted(run) => run.put_host_away().await?,
                () = node.handing_on.cancelled(), if !is_in_tool => {
                    return if is_free { release_hosts(run, servers).await } else { Err(Error::Stopping) };
                }
                () = node.stopping.cancelled(), if is_in_tool => return Err(Error::Stopping),
            }
        }
    }

    fn perform(&self, run: &Arc<Run>, servers: &Arc<Connections>, turn: Seq, effect: Effect) -> Running {
        let (stop, is_tool) = (CancellationToken::new(), matches!(effect, Effect::Tool { .. }));
        let performing = self.effects.clone().perform(run.clone(), servers.clone(), turn, effect, stop.clone());
        Running { turn, is_tool, stop, task: AbortOnDropHandle::new(tokio::spawn(performing)) }
    }

    async fn end_turn(&self, run: &Arc<Run>, servers: &Connections, turn: Seq, outcome: Outcome) -> Result<()> {
        if matches!(outcome.reason, Some(Reason::Cancelled | Reason::DeadlineExceeded)) {
            release_hosts(run, servers).await?;
            self.effects.agents.cancel(run).await?;
        }
        subagents::end_turn(run, turn, outcome).await
    }
}

/// Returns when the host is no longer needed. A shell or a forwarded connection keeps it, and restarts the timer.
async fn linger(run: &Run, servers: &Connections) {
    let start = Instant::now();
    loop {
        tokio::time::sleep(LINGER).await;
        let host = run.host();
        let processes = OptionFuture::from(host.as_ref().map(|host| host.process_count())).await;
        let has_state = matches!(processes, Some(Ok(1..))) || servers.are_in_use();
        let usage = host.as_ref().map(|host| host.usage.get());
        let unused_for = usage.map_or(start, |usage| usage.last.max(start)).elapsed();
        if !conversation_keeps_sandbox(usage.is_some_and(|usage| usage.is_visited()), has_state, unused_for) {
            host.iter().for_each(|host| host.usage.close());
            return;
        }
    }
}

/// Returns when a fork could share the upper folders of a host that nothing uses. The next tool call starts another.
async fn until_files_wanted(run: &Run) -> impl Send {
    let Some(host) = run.host() else { return std::future::pending().await };
    host.until_files_wanted(|| run.workspace.clone().try_lock_owned().ok()).await
}

async fn release_hosts(run: &Arc<Run>, servers: &Connections) -> Result<()> {
    let _workspace = run.workspace.lock().await;
    servers.close_all().await;
    run.put_host_away().await
}
