//! Drives a conversation. One effect runs at a time, beside a loop that heeds timers, sub-agents and requests.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ax_core::conversation::{Effect, Step};
use ax_core::event::{Outcome, Reason};
use ax_core::id::Seq;
use ax_core::message::{Message, USER};
use ax_core::summary::Need;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::children::{self, Call, Watch};
use super::{model, remote, tool};
use crate::agents::Choice;
use crate::error::{Error, Result};
use crate::run::{Run, now};
use crate::timers::sleep_until;

/// How long a conversation with nothing to do keeps its state and its sandbox in memory.
const LINGER: Duration = Duration::from_secs(5);
/// The same where a process that a tool call started is still running, or an MCP server has been called.
const LINGER_FOR_PROCESSES: Duration = Duration::from_secs(600);

/// An effect under way. It returns an outcome if the turn is to end with that.
struct Running {
    turn: Seq,
    stop: CancellationToken,
    task: AbortOnDropHandle<Result<Option<Outcome>>>,
}

impl Running {
    fn start(run: &Arc<Run>, turn: Seq, effect: Effect) -> Self {
        let (run, stop) = (run.clone(), CancellationToken::new());
        let stopped = stop.clone();
        let task = tokio::spawn(async move {
            match effect {
                Effect::Model => Some(model::call(&run, turn, &stopped).await),
                Effect::Agent => stopped.run_until_cancelled(remote::call(&run, turn)).await,
                Effect::Tool { call, name, tool } => Some(tool::run(&run, turn, call, name, tool, &stopped).await),
            }
            .unwrap_or(Ok(None))
        });
        Self { turn, stop, task: AbortOnDropHandle::new(task) }
    }
}

async fn stop(running: &mut Option<Running>) -> Result<()> {
    let Some(running) = running.take() else { return Ok(()) };
    running.stop.cancel();
    running.task.await?.map(drop)
}

pub(super) async fn drive(run: Arc<Run>) -> Result<()> {
    let (mut running, mut watch, mut changes) = (None::<Running>, Watch::default(), run.changes());
    if run.live_sandbox().is_none() {
        run.decide(|state| Ok(state.hang_up(None))).await?;
    }
    loop {
        run.forget_kicks();
        changes.mark_unchanged();
        let log = run.lock().await?;
        let turn = log.conversation.open_turn().map(|turn| turn.seq);
        if running.is_none() && crate::budget::has_lost_calls(&run, &log) {
            drop(log);
            crate::budget::charge_lost_call(&run).await?;
            continue;
        }
        if log.is_terminating() {
            drop(log);
            stop(&mut running).await?;
            super::a2a::cancel(&run).await?;
            return super::delete(&run).await;
        }
        if running.as_ref().is_some_and(|running| Some(running.turn) != turn) {
            drop(log);
            stop(&mut running).await?;
            continue;
        }
        let step = log.conversation.next(now(), running.is_some() || run.session.lock().attached);
        let (turn, need) = (turn.unwrap_or_default(), log.summary.need);
        let until = match step {
            Step::Idle { .. } | Step::Perform(_) | Step::Delegate { .. } if run.server.is_api_only() => return Ok(()),
            Step::Idle { until } => until,
            Step::Log(events) => {
                log.append(events).await?;
                continue;
            }
            Step::Perform(_) if crate::workspaces::is_due(&log) => {
                crate::workspaces::prepare(&run, log).await?;
                continue;
            }
            Step::Perform(effect) => {
                running = Some(Running::start(&run, turn, effect));
                continue;
            }
            Step::Delegate { call, agent, prompt } => {
                let call = Call {
                    id: call,
                    step: None,
                    choice: Choice { agent, ..Choice::default() },
                    inputs: vec![Message::text(USER, prompt)],
                };
                children::delegate(&run, log, call).await?;
                continue;
            }
            Step::End(outcome) => {
                drop(log);
                stop(&mut running).await?;
                end(&run, turn, outcome).await?;
                continue;
            }
        };
        drop(log);
        watch.look(&run, turn).await?;

        // Any other time that the run waits for is in the store, and a sub-agent that moves kicks its parent.
        let may_leave = running.is_none() && (until.is_none() || need != Need::Driver);
        let finished = async { (&mut running.as_mut()?.task).await.into() };
        tokio::select! {
            _ = changes.changed() => {}
            () = sleep_until(until) => {}
            Some(finished) = finished => {
                let finished: Result<Result<Option<Outcome>>, tokio::task::JoinError> = finished;
                running = None;
                if let Some(outcome) = finished?? {
                    end(&run, turn, outcome).await?;
                }
            }
            () = linger(&run), if may_leave => return release_sandbox(&run).await,
            () = run.server.stopping.cancelled() => {
                return if running.is_none() { release_sandbox(&run).await } else { Err(Error::Stopping) };
            }
        }
    }
}

async fn end(run: &Arc<Run>, turn: Seq, outcome: Outcome) -> Result<()> {
    if matches!(outcome.reason, Some(Reason::Cancelled | Reason::DeadlineExceeded)) {
        release_sandbox(run).await?;
        super::a2a::cancel(run).await?;
    }
    children::end_turn(run, turn, outcome).await
}

/// Returns when the sandbox is no longer needed. A shell or a forwarded connection keeps it, and starts the time afresh.
async fn linger(run: &Run) {
    let start = Instant::now();
    loop {
        tokio::time::sleep(LINGER).await;
        let live = run.live_sandbox();
        let has_processes = match &live {
            Some(live) => live.sandbox.process_count().await.is_ok_and(|count| count > 0),
            None => false,
        };
        let usage = live.as_ref().map(|live| live.presence.usage());
        let since = usage.map_or(start, |usage| usage.last.max(start));
        let is_busy = (has_processes || run.servers.are_in_use()) && since.elapsed() < LINGER_FOR_PROCESSES;
        if !is_busy && !usage.is_some_and(|usage| usage.is_visited()) {
            live.iter().for_each(|live| live.presence.close());
            return;
        }
    }
}

async fn release_sandbox(run: &Arc<Run>) -> Result<()> {
    let _workspace = run.workspace.lock().await;
    run.servers.close_all().await;
    run.put_sandbox_away().await
}
