//! The hooks through which a gateway logs its decisions, reads Secrets for headers, and asks for approvals.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use ax_core::egress::{Decision, HeldRequest, Tally, Target};
use ax_core::event::Event;
use ax_core::manifest::Header;
use ax_core::state::Hold;
use ax_gateway::{EgressHooks, ReviewDecision, ReviewRequest};
use ax_host::GatewayHooks;
use tokio::sync::Mutex;
use tokio_util::task::AbortOnDropHandle;

use super::replay::Replay;
use super::rules::Rules;
use crate::error::{Error, Result};
use crate::identity::{Identities, Tokens};
use crate::resources::Resources;
use crate::run::Run;

/// How often repeated decisions are logged.
const TALLY_PERIOD: Duration = Duration::from_secs(60);

pub(super) struct RunHooks {
    resources: Arc<Resources>,
    identities: Arc<Identities>,
    /// The rules follow their Gateway for as long as this holds them.
    _rules: Arc<Rules>,
    _tallying: AbortOnDropHandle<()>,
    replay: Arc<Replay>,
    /// The counts of repeated decisions, or None once the gateway has closed. It stays locked until an event is
    /// durable, so that a repeat cannot be dialled before the first connection is logged.
    tally: Arc<Mutex<Option<Tally>>>,
    tokens: Tokens,
}

impl RunHooks {
    pub(super) fn start(
        replay: Arc<Replay>,
        rules: Arc<Rules>,
        resources: Arc<Resources>,
        identities: Arc<Identities>,
    ) -> Arc<Self> {
        Arc::new_cyclic(|hooks: &std::sync::Weak<Self>| {
            let hooks = hooks.clone();
            let _tallying = AbortOnDropHandle::new(tokio::spawn(async move {
                loop {
                    tokio::time::sleep(TALLY_PERIOD).await;
                    let Some(hooks) = hooks.upgrade() else { return };
                    // The driver deals with a log that cannot be written.
                    let _ = hooks.flush().await;
                }
            }));
            let tally = Arc::new(Some(Tally::default()).into());
            Self { resources, identities, _rules: rules, _tallying, replay, tally, tokens: Tokens::default() }
        })
    }

    async fn log(&self, tally: Option<&mut Tally>) -> Result<()> {
        let counts = tally.into_iter().flat_map(Tally::drain);
        let events = counts.map(|(decision, repeats)| Event::Egress { decision: decision.into(), repeats }).collect();
        self.run()?.append(events).await.map(drop)
    }

    fn run(&self) -> Result<Arc<Run>> {
        self.replay.run()
    }
}

#[async_trait]
impl GatewayHooks for RunHooks {
    async fn flush(&self) -> Result<(), String> {
        let mut tally = self.tally.lock().await;
        self.log(tally.as_mut()).await.map_err(|error| error.to_string())
    }

    async fn close(&self) -> Result<(), String> {
        let mut tally = self.tally.lock().await.take();
        self.log(tally.as_mut()).await.map_err(|error| error.to_string())
    }
}

async fn record(run: Arc<Run>, tally: Arc<Mutex<Option<Tally>>>, decision: Decision) -> Result<()> {
    let mut tally = tally.lock().await;
    let Some(decision) = tally.as_mut().ok_or(Error::Stopping)?.note(decision) else { return Ok(()) };
    let logged = run.append(vec![Event::Egress { decision: decision.into(), repeats: 0 }]).await;
    logged.map(drop).inspect_err(|_| *tally = Some(Tally::default()))
}

/// Logs that a held request's client has gone, if it is dropped while the request still waits.
struct HangUp(Option<(Arc<Run>, String)>);

impl Drop for HangUp {
    fn drop(&mut self) {
        if let (Some((run, digest)), Ok(runtime)) = (self.0.take(), tokio::runtime::Handle::try_current()) {
            // If this fails, the run was deleted, or it logs the hang-up when it recovers.
            runtime.spawn(async move { run.decide(|state| Ok(state.hang_up(Some(&digest)))).await.is_ok() });
        }
    }
}

/// Waits for an approval, and fails with `Denied` if it is refused. `request` is logged with the question.
pub(super) async fn hold(
    run: &Arc<Run>,
    digest: &str,
    description: &str,
    request: impl Fn() -> Option<HeldRequest>,
) -> Result<()> {
    let (mut changes, _waiting) = (run.changes(), run.awaits_answer());
    let mut hang_up = HangUp(Some((run.clone(), digest.into())));
    loop {
        let log = run.lock().await?;
        match log.hold(digest, description) {
            Hold::Wait(mut events) => {
                if let [Event::ApprovalRequested(_)] = events[..] {
                    events.extend(request().map(|request| Event::RequestHeld(request.into())));
                }
                log.append(events).await?;
            }
            Hold::Release(events, verdict) => {
                hang_up.0 = None;
                log.append(events).await?;
                return verdict.map_err(Error::Denied);
            }
        }
        let _ = changes.changed().await;
    }
}

/// Waits for the approval of a request that the gateway has read. `warning` may be empty.
pub(super) async fn hold_request(run: &Arc<Run>, review: &ReviewRequest, warning: &str) -> Result<()> {
    let description = format!("{warning} {}", review.description());
    hold(run, &review.exact_digest(), description.trim_start(), || Some(review.held(warning))).await
}

/// Work that locks the log runs in its own task, because a client can stall the task that serves it.
#[async_trait]
impl EgressHooks for RunHooks {
    async fn record(&self, decision: Decision) -> Result<(), String> {
        // The task continues if the client disconnects, since the tally may already count the decision as logged.
        let logged = async { tokio::spawn(record(self.run()?, self.tally.clone(), decision)).await? };
        logged.await.map_err(|error| format!("the connection cannot be logged: {error}"))
    }

    async fn credential(&self, header: &Header) -> Result<String, String> {
        let run = self.run().map_err(|error| error.to_string())?;
        let value = match (&header.secret_key_ref, &header.identity) {
            (Some(key), _) => self.resources.secret(&run.name.atespace, key).await.map(|value| value.expose().into()),
            (None, Some(identity)) => self.tokens.get(&self.identities, &run, &identity.audience).await,
            (None, None) => Err(Error::Invalid("it has neither secretKeyRef nor identity".into())),
        };
        value.map_err(|error| error.to_string())
    }

    fn reviews_all(&self) -> bool {
        self.replay.is_on
    }

    async fn review(&self, request: &ReviewRequest) -> ReviewDecision {
        let held = async { AbortOnDropHandle::new(tokio::spawn(self.replay.clone().review(request.clone()))).await? };
        held.await.unwrap_or_else(|error| ReviewDecision::Deny(error.to_string()))
    }

    async fn admit_opaque(&self, target: &Target) -> Result<(), String> {
        if !self.replay.is_on {
            return Ok(());
        }
        let held =
            async { AbortOnDropHandle::new(tokio::spawn(self.replay.clone().admit_opaque(target.clone()))).await? };
        held.await.map_err(|error| error.to_string())
    }
}
