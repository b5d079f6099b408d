//! Records a Task's requests that have side effects, and answers repeated requests from that recording.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use ax_core::egress::Target;
use ax_core::event::Event;
use ax_core::event::TaskEvent::{
    ConnectionOpened, ModelAnswered, ModelRequested, ReplayDiverged, Replayed, RequestAnswered, RequestSent,
};
use ax_core::id::{RunId, Seq};
use ax_core::replay::{Reply, Request, restore};
use ax_core::task::{Match, Recording};
use ax_gateway::{BufferedResponse, ReviewDecision, ReviewRequest};
use ax_gateway::{HeaderName, HeaderValue, StatusCode};
use tokio::sync::Mutex;

use super::hooks::{hold, hold_request};
use crate::error::{Error, Result};
use crate::run::{Run, Runs};

/// How long an unrecorded request waits for the recorded ones. It may come from a thread that is merely ahead.
const OTHERS_CATCH_UP: Duration = Duration::from_millis(500);
const LONGEST_URL: usize = 1000;
const UNANSWERED: &str = "Send this again? An earlier attempt sent it, and its outcome is unknown:";
const DIFFERENT: &str =
    "Send this? An earlier attempt sent this host a request that differs from it, and may have done the same:";

pub(super) struct Replay {
    /// This is weak because the run owns its sandbox, which owns this.
    run: Weak<Run>,
    /// Whether requests other than a model's are recorded and replayed.
    pub(super) is_on: bool,
    /// Another Task's recording, which takes the place of the model.
    source: Option<(RunId, Recording)>,
    /// For each target, why the user declined a repeated connection. An entry is locked while the user is asked.
    declined: parking_lot::Mutex<HashMap<String, Arc<Mutex<Option<String>>>>>,
}

pub(super) enum Found {
    Answer(BufferedResponse),
    /// An earlier attempt sent it, and got no answer.
    Unanswered,
    New,
    /// It is not in the other Task's recording, and so cannot be answered.
    Absent(String),
}

impl Replay {
    pub(super) async fn load(run: &Arc<Run>) -> Result<Self> {
        let (is_on, chosen) =
            run.lock().await.map(|log| (log.replays(), log.recording().and_then(Recording::source).cloned()))?;
        let mut source = None;
        if let Some(chosen) = chosen {
            if run.runs.store.get(chosen.run).await?.is_none() {
                return Err(Error::Conflict(format!("task/{}, which it replays, is gone", chosen.task)));
            }
            let state = run.runs.fold_whole(chosen.run, chosen.until).await?;
            source = state.recording().map(|recording| (chosen.run, recording.clone().of_last_attempt()));
        }
        Ok(Self { run: Arc::downgrade(run), is_on, source, declined: Default::default() })
    }

    pub(super) fn run(&self) -> Result<Arc<Run>> {
        self.run.upgrade().ok_or(Error::Stopping)
    }

    /// Looks a request up in the recording, and logs a replayed answer or the first divergence. A request that
    /// `is_free` never counts as a divergence.
    pub(super) async fn consult(&self, run: &Arc<Run>, request: &Request, body: &[u8], is_free: bool) -> Result<Found> {
        if !self.is_on {
            return Ok(Found::New);
        }
        let mut progress = None;
        loop {
            let log = run.lock().await?;
            let Some(own) = log.recording() else { return Ok(Found::New) };
            let (holder, recorded) = self.source.as_ref().map_or((run.id, own), |(id, recorded)| (*id, recorded));
            let absent = || format!("{} {} has no answer in the recording", request.method, request.url);
            let (expected, difference) = match (own.find(recorded, request), self.source.is_some()) {
                (Match::Answer { request: seq, answer }, _) => {
                    let mut answer = read_answer(&run.runs, holder, answer).await?;
                    answer.body = recorded.renumbered(seq, request, &answer.body).map_or(answer.body, Into::into);
                    log.append(vec![Event::Task(Replayed { request: seq, model: request.model.clone() })]).await?;
                    return Ok(Found::Answer(answer));
                }
                (_, true) if is_free || own.has_diverged() => return Ok(Found::Absent(absent())),
                (Match::Unanswered, false) => return Ok(Found::Unanswered),
                (Match::New, false) => return Ok(Found::New),
                (Match::Differs { .. }, false) if is_free => return Ok(Found::New),
                (Match::Differs { .. }, false) if progress.replace(own.progress()) != Some(own.progress()) => {
                    drop(log);
                    tokio::time::sleep(OTHERS_CATCH_UP).await;
                    continue;
                }
                (Match::Differs { expected }, _) => {
                    let (other, other_body) = read_request(&run.runs, holder, expected).await?;
                    (Some(expected), request.difference(body, &other, &other_body))
                }
                (Match::Unanswered | Match::New, true) => (None, absent()),
            };
            log.append(vec![Event::Task(ReplayDiverged { expected, difference: difference.clone() })]).await?;
            return Ok(if self.source.is_some() { Found::Absent(difference) } else { Found::New });
        }
    }

    pub(super) async fn review(self: Arc<Self>, review: ReviewRequest) -> Result<ReviewDecision> {
        let (run, digest) = (self.run()?, review.digest());
        if !self.is_on || review.method.is_safe() {
            if review.approval {
                hold_request(&run, &review, "").await?;
            }
            return Ok(ReviewDecision::Send);
        }
        let url = review.url.chars().take_while(|char| *char != '?').take(LONGEST_URL).collect();
        let request = Request { method: review.method.to_string(), url, digest, ..Request::default() };
        let warning = match self.consult(&run, &request, &[], false).await? {
            Found::Answer(answer) => return Ok(ReviewDecision::Answer(answer)),
            Found::Absent(why) => return Ok(ReviewDecision::Deny(why)),
            Found::Unanswered => Some(UNANSWERED),
            Found::New => None,
        };
        let repetition = run.lock().await?.recording().and_then(|recording| recording.repetition(&request));
        let warning = warning.or(repetition.as_ref().map(|_| DIFFERENT));
        if review.approval || warning.is_some() {
            hold_request(&run, &review, warning.unwrap_or_default()).await?;
        }
        let events = repetition.into_iter().chain([Event::Task(RequestSent(Box::new(request)))]);
        let request = run.append(events.collect()).await?.last_seq;
        Ok(ReviewDecision::Record(Box::new(move |BufferedResponse { status, headers, body }| {
            let headers = headers
                .iter()
                .map(|(name, value)| (name.to_string(), String::from_utf8_lossy(value.as_bytes()).into()));
            let reply = Reply::new(status.into(), headers.collect(), &body);
            let events = reply.map(|reply| Event::Task(RequestAnswered { request, reply: Box::new(reply) }));
            // If this append fails, the request's outcome stays unknown, which is safe.
            Box::pin(
                async move { drop(tokio::spawn(async move { run.append(events.into_iter().collect()).await }).await) },
            )
        })))
    }

    /// Admits a connection that the gateway cannot read. If an earlier attempt made it too, the user is asked, once for
    /// each target and attempt.
    pub(super) async fn admit_opaque(self: Arc<Self>, target: Target) -> Result<()> {
        let (run, target) = (self.run()?, target.to_string());
        let declined = self.declined.lock().entry(target.clone()).or_default().clone();
        let mut declined = declined.lock().await;
        let log = run.lock().await?;
        let Some(recording) = log.recording().filter(|recording| !recording.has_opened(&target)) else { return Ok(()) };
        let (is_repeat, attempt) = (recording.opened_before(&target), log.summary.status.attempts);
        drop(log);
        if is_repeat && declined.is_none() {
            let question = format!(
                "Connect to {target} again? An earlier attempt did, and ax could not read what it sent, so that may \
                 happen twice."
            );
            match hold(&run, &format!("{target} in attempt {attempt}"), &question, || None).await {
                Err(Error::Denied(why)) => *declined = Some(why),
                approved => approved?,
            }
        }
        if let Some(why) = declined.clone() {
            return Err(Error::Denied(why));
        }
        run.append(vec![Event::Task(ConnectionOpened { target })]).await.map(drop)
    }
}

async fn read_answer(runs: &Runs, run: RunId, seq: Seq) -> Result<BufferedResponse> {
    let wrong = || Error::Internal(format!("event {seq} of the recording is not an answer"));
    let reply = match runs.store.read(run, Seq(seq.0 - 1)).await?.into_iter().next().ok_or_else(wrong)?.event {
        Event::Task(ModelAnswered(answer)) => answer.reply.ok_or_else(wrong)?,
        Event::Task(RequestAnswered { reply, .. }) => *reply,
        _ => return Err(wrong()),
    };
    let header =
        |(name, value): &(String, String)| HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value).ok());
    let (status, headers) = (StatusCode::from_u16(reply.status).map_err(|_| wrong())?, reply.headers.iter());
    Ok(BufferedResponse { status, headers: headers.filter_map(header).collect(), body: reply.body()?.into() })
}

/// Reads a recorded request and its body. The body is empty unless it is a model request.
async fn read_request(runs: &Runs, run: RunId, seq: Seq) -> Result<(Request, Vec<u8>)> {
    let (mut bodies, mut after) = (HashMap::new(), Seq(0));
    loop {
        let page = runs.store.read(run, after).await?;
        after =
            page.last().ok_or_else(|| Error::Internal(format!("event {seq} of the recording is not a request")))?.seq;
        for entry in page {
            match entry.event {
                Event::Task(ModelRequested { request, body }) => {
                    bodies.insert(entry.seq, body);
                    if entry.seq == seq {
                        return Ok((*request, restore(&bodies, seq).unwrap_or_default()));
                    }
                }
                Event::Task(RequestSent(request)) if entry.seq == seq => return Ok((*request, Vec::new())),
                _ => {}
            }
        }
    }
}
