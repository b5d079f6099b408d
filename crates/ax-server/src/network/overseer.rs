//! A run as its gateway sees it: a log for decisions, Secrets for headers, and somebody to approve requests.

use std::sync::{Arc, Weak};

use async_trait::async_trait;
use ax_core::egress::{Decision, Hold, Tally};
use ax_core::event::Event;
use ax_core::manifest::Header;
use ax_gateway::{Overseer, Review, Ruling};
use tokio::sync::Mutex;
use tokio_util::task::AbortOnDropHandle;

use crate::error::{Error, Result};
use crate::resources::secret;
use crate::run::Run;

pub(super) struct Journal {
    /// The run owns its sandbox, and so this.
    run: Weak<Run>,
    /// Locked until the event is durable, so that a repeat cannot be dialled before the first is logged. Nothing
    /// once the gateway has closed.
    tally: Arc<Mutex<Option<Tally>>>,
}

impl Journal {
    pub(super) fn new(run: &Run) -> Self {
        let run = run.server.runs.in_memory(run.id).as_ref().map(Arc::downgrade).unwrap_or_default();
        Self { run, tally: Arc::new(Some(Tally::default()).into()) }
    }

    pub(super) async fn log_repeats(&self) -> Result<()> {
        let mut tally = self.tally.lock().await;
        self.log(tally.as_mut()).await
    }

    pub(super) async fn close(&self) -> Result<()> {
        let mut tally = self.tally.lock().await.take();
        self.log(tally.as_mut()).await
    }

    async fn log(&self, tally: Option<&mut Tally>) -> Result<()> {
        let counts = tally.into_iter().flat_map(Tally::drain);
        let events = counts.map(|(decision, repeats)| Event::Egress { decision: decision.into(), repeats }).collect();
        self.run()?.append(events).await.map(drop)
    }

    fn run(&self) -> Result<Arc<Run>> {
        self.run.upgrade().ok_or(Error::Stopping)
    }
}

async fn record(run: Arc<Run>, tally: Arc<Mutex<Option<Tally>>>, decision: Decision) -> Result<()> {
    let mut tally = tally.lock().await;
    let Some(decision) = tally.as_mut().ok_or(Error::Stopping)?.note(decision) else { return Ok(()) };
    let logged = run.append(vec![Event::Egress { decision: decision.into(), repeats: 0 }]).await;
    logged.map(drop).inspect_err(|_| *tally = Some(Tally::default()))
}

async fn hold(run: Arc<Run>, request: Review) -> Result<Ruling> {
    let (digest, description, mut changes) = (request.digest(), request.description(), run.changes());
    loop {
        let log = run.lock().await?;
        match log.hold(&digest, &description) {
            Hold::Wait(events) => drop(log.append(events).await?),
            Hold::Release(events, verdict) => {
                log.append(events).await?;
                return Ok(verdict.map_or_else(Ruling::Deny, |()| Ruling::Send));
            }
        }
        // The sender is part of the run, so it is never gone.
        let _ = changes.changed().await;
    }
}

/// What takes the log's lock runs in a task of its own, because a client can stall the task that serves it.
#[async_trait]
impl Overseer for Journal {
    async fn record(&self, decision: Decision) -> Result<(), String> {
        // It goes on if the client hangs up, since the tally may take it for logged by then.
        let logged = async { tokio::spawn(record(self.run()?, self.tally.clone(), decision)).await? };
        logged.await.map_err(|error| format!("the connection cannot be logged: {error}"))
    }

    async fn credential(&self, header: &Header) -> Result<String, String> {
        let key = header.secret_key_ref.as_ref().ok_or("this version of ax has no identities")?;
        let run = self.run().map_err(|error| error.to_string())?;
        let value = secret(run.server, &run.name.atespace, key).await;
        value.map(|value| value.expose().into()).map_err(|error| error.to_string())
    }

    async fn review(&self, request: &Review) -> Ruling {
        let held = async { AbortOnDropHandle::new(tokio::spawn(hold(self.run()?, request.clone()))).await? };
        held.await.unwrap_or_else(|error| Ruling::Deny(error.to_string()))
    }
}
