//! The hooks through which a Task's model proxy replays calls, charges budgets and writes to the log.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use ax_core::backoff::Backoff;
use ax_core::bill::Bill;
use ax_core::budget::unpriced;
use ax_core::catalog::CallPrices;
use ax_core::event::TaskEvent::{ModelAnswered, ModelRequested, Throttled, ThrottlingEnded};
use ax_core::event::{Event, ModelSettings};
use ax_core::id::RunId;
use ax_core::replay::{Chunks, ModelAnswer, Stored};
use ax_core::resource::Name;
use ax_gateway::{BufferedResponse, StatusCode};
use ax_gateway::{HostNetwork, ModelAccess, ModelCall, ModelDecision, ModelHooks, ModelProxy, Rejection};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::Networks;
use super::replay::{Found, Replay};
use crate::budget::{self, Budgets, Reserved};
use crate::clock::now;
use crate::error::{Error, Result};
use crate::run::Run;
use crate::settings::Settings;

/// How long a refusal is delayed for a command that is being stopped, so that it does not react as if the model failed.
const WHILE_STOPPING: Duration = Duration::from_secs(3);

/// A provider that asks for a longer wait is asked again after this long.
const LONGEST_THROTTLE: Duration = Duration::from_secs(600);

struct ModelLog {
    budgets: Arc<Budgets>,
    server: Arc<Settings>,
    replay: Arc<Replay>,
    settings: ModelSettings,
    stored: Mutex<Stored>,
    /// The attempt of a batch that the run is, or is below.
    attempt: Option<(RunId, Name)>,
}

impl Networks {
    /// Returns None for a run whose sandbox has no model.
    pub(super) async fn model_proxy(
        &self,
        run: &Arc<Run>,
        outside: Arc<HostNetwork>,
        replay: Arc<Replay>,
    ) -> Result<Option<Arc<ModelProxy>>> {
        let (settings, replaces) = run.lock().await.map(|log| (log.model.clone(), log.replaced_models.clone()))?;
        let Some(settings) = settings else { return Ok(None) };
        let access = ModelAccess {
            replaces,
            model: settings.model.clone(),
            base_url: settings.base_url.clone(),
            access: self.models.access(run, &settings).await?.unwrap_or_default(),
            pinned: settings.source.as_ref().is_some_and(|source| source.pinned),
        };
        let hooks = Arc::new(ModelLog {
            budgets: self.budgets.clone(),
            server: self.settings.clone(),
            replay,
            settings,
            stored: Mutex::default(),
            attempt: budget::attempt_of(run).await?.map(|attempt| (attempt.id, attempt.name)),
        });
        Ok(Some(Arc::new(ModelProxy::new(outside, ax_host::PROXY, access, hooks)?)))
    }
}

/// Logs the files as they are before a model call. If they cannot be saved, the call is made anyway.
async fn save_files(run: &Arc<Run>) {
    let _workspace = run.workspace.lock().await;
    let Some(host) = run.host() else { return };
    if let Err(error) = run.save_files(&host).await {
        tracing::warn!("{} calls its model with no snapshot: {error}", run.name);
    }
}

async fn stopping(gone: &CancellationToken, status: StatusCode, why: String) -> Rejection {
    gone.run_until_cancelled(tokio::time::sleep(WHILE_STOPPING)).await;
    Rejection::new(status, why)
}

/// Why a call is not made.
struct Refused(Rejection);

impl From<Error> for Refused {
    fn from(error: Error) -> Self {
        Self(Rejection::new(StatusCode::SERVICE_UNAVAILABLE, format!("the call cannot be logged: {error}")))
    }
}

impl ModelLog {
    fn attempt(&self) -> Option<Arc<Run>> {
        let (id, name) = self.attempt.as_ref()?;
        Some(self.replay.run().ok()?.runs.open_id(*id, name))
    }

    async fn open(&self, call: ModelCall, gone: &CancellationToken) -> Result<ModelDecision, Refused> {
        let (ModelCall { request, body, other_models, worst }, run) = (call, self.replay.run()?);
        let is_free = request.model.is_empty();
        if !is_free {
            gone.run_until_cancelled(save_files(&run)).await;
        }
        let waiting = run.awaits_answer();
        match self.replay.consult(&run, &request, &body, is_free).await? {
            Found::Answer(answer) => return Ok(ModelDecision::Answer(answer)),
            Found::Absent(why) if is_free => return Err(Refused(Rejection::new(StatusCode::NOT_FOUND, why))),
            Found::Absent(why) => return Err(Refused(stopping(gone, StatusCode::BAD_REQUEST, why).await)),
            Found::Unanswered | Found::New => {}
        }

        let config = self.server.config();
        let prices = CallPrices::new(&config.models, &self.settings, &request.model, &other_models, now());
        let mut reservation = None;
        if !is_free {
            let reserving = self.budgets.reserve(&run, prices.worst(worst));
            match gone.run_until_cancelled(reserving).await.ok_or(Error::Stopping)?? {
                Reserved::Granted(reserved) => reservation = Some(reserved),
                Reserved::Unpriced => {
                    return Err(Refused(Rejection::new(StatusCode::FORBIDDEN, unpriced(&prices.unpriced().name))));
                }
                Reserved::Exhausted(why) => {
                    return Err(Refused(stopping(gone, StatusCode::PAYMENT_REQUIRED, why).await));
                }
            }
        }

        let chunks = Chunks::of(&body);
        let body = self.stored.lock().pieces(&body, &chunks);
        let (is_stored, intent) = (!body.is_empty(), Event::Task(ModelRequested { request: Box::new(request), body }));
        let request = match &reservation {
            Some(reservation) => reservation.log(|_| Some(intent)).await?.unwrap_or_default(),
            None => run.append(vec![intent]).await?.last_seq,
        };
        if is_stored {
            self.stored.lock().learn(request, &chunks);
        }
        Ok(ModelDecision::Send(Box::new(move |answer: ModelAnswer, bill: Bill| {
            Box::pin(async move {
                let _waiting = waiting;
                let cost_usd = prices.cost(&config.models, &bill, now());
                let result = Event::Task(ModelAnswered(Box::new(ModelAnswer { request, cost_usd, ..answer })));
                let logged = match &reservation {
                    Some(reservation) => reservation.log(|_| Some(result)).await.map(drop),
                    None => run.append(vec![result]).await.map(drop),
                };
                logged.map_err(|error| format!("the answer cannot be logged: {error}"))
            })
        })))
    }
}

#[async_trait]
impl ModelHooks for ModelLog {
    async fn admit(&self, call: ModelCall, gone: &CancellationToken) -> Result<ModelDecision, Rejection> {
        self.open(call, gone).await.map_err(|Refused(rejection)| rejection)
    }

    /// Only the calls of a batch wait. Any other client is told, and may have its own way to deal with it.
    async fn throttle(&self, refusal: &BufferedResponse, earlier: u32) -> Option<Duration> {
        let attempt = self.attempt()?;
        if ax_agents::model::is_out_of_credit(refusal.status, &refusal.body) {
            // Waiting is of no use.
            self.failed().await;
            return None;
        }
        let Some(asked) = ax_agents::model::wait_after(refusal.status, &refusal.headers, &refusal.body) else {
            self.passed().await;
            return None;
        };
        // The request itself may be what makes the provider fail, so those waits have an end.
        let backoff = match refusal.status.as_u16() {
            429 | 529 => Backoff::RATE_LIMITS,
            500 => Backoff::CALLS,
            _ => Backoff::SERVER_ERRORS,
        };
        // The jitter keeps the attempts that were refused together from coming back together.
        let jitter = 1.0 + f64::from(uuid::Uuid::new_v4().as_bytes()[0]) / 1024.0;
        let wait = asked.max(backoff.after(earlier)?).min(LONGEST_THROTTLE).mul_f64(jitter);
        attempt.append(vec![Event::Task(Throttled { until: ax_core::later(now(), wait) })]).await.ok()?;
        Some(wait)
    }

    /// An agent that fails now is not at fault, and must not be graded.
    async fn failed(&self) {
        let Some(attempt) = self.attempt() else { return };
        if let Err(error) = attempt.append(vec![Event::Task(Throttled { until: now() })]).await {
            tracing::warn!("cannot log that the provider of {} has failed: {error}", attempt.name);
        }
    }

    async fn passed(&self) {
        let Some(attempt) = self.attempt() else { return };
        let ended = attempt.decide(|state| {
            Ok(Vec::from_iter(state.summary.status.throttled_until.map(|_| Event::Task(ThrottlingEnded))))
        });
        if let Err(error) = ended.await {
            tracing::warn!("cannot log that {} is no longer throttled: {error}", attempt.name);
        }
    }
}
