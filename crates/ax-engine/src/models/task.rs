//! Chooses what answers a Task's model calls: a model, or another Task's recording. The choice is logged once.

use std::sync::Arc;
use std::time::Duration;

use ax_core::budget::unpriced;
use ax_core::endpoint::Access;
use ax_core::event::JobEvent::{ModelChosen, RecordingChosen};
use ax_core::event::{Creation, Event, ModelSettings, ModelSource, Outcome, Reason};
use ax_core::id::Atespace;
use ax_core::replay::Source;
use ax_core::resource::Kind;
use ax_core::spec::Profile;
use ax_core::state::State;
use ax_core::task::Recording;
use ax_store::Record;

use super::agents::check_no_secret;
use super::{Models, how_to_bring_key};
use crate::caller::Caller;
use crate::clock::now;
use crate::error::{Error, Result};
use crate::keys::Credentials;
use crate::run::{Run, Runs};

impl Models {
    /// Returns the event that logs the choice.
    pub(crate) async fn choose_for_task(
        &self,
        atespace: &Atespace,
        profile: &Profile,
        by_owner: bool,
        credentials: Option<Arc<Credentials>>,
    ) -> Result<Event> {
        let name = profile.model.as_ref().map(|model| model.name.clone()).unwrap_or_default();
        let resolved = self.resolve(atespace, &name, Caller::owner_if(by_owner), credentials).await?;
        let (model, base_url, spec) = (resolved.model, resolved.base_url, resolved.spec);
        let listed_prices = self
            .settings
            .reload_config()
            .unwrap_or_else(|_| self.settings.config())
            .models
            .facts(&model, now())
            .prices
            .map(Box::new);
        let prices = spec.prices.and_then(|given| given.complete(listed_prices.as_deref())).map(Box::new);
        if profile.budget.cost_usd.is_some() && prices.is_none() && listed_prices.is_none() {
            return Err(Error::Invalid(unpriced(model)));
        }
        check_no_secret(model.provider, &base_url)?;
        let (pinned, names_host) = (spec.pinned, resolved.names_host);
        let source = Some(ModelSource { name, by_owner, names_host, prices, pinned, ..ModelSource::default() });
        let keyed = !resolved.access.map_err(Error::KeyMissing)?.is_empty();
        let settings = ModelSettings::new(model, base_url, keyed, Duration::from_secs(3600).into());
        Ok(Event::Job(ModelChosen(Box::new(ModelSettings { pinned: true, listed_prices, source, ..settings }))))
    }

    /// Returns the events that follow a Task's creation. The model is chosen now, so that the client sees errors at
    /// once.
    pub(crate) async fn first_events(
        &self,
        runs: &Runs,
        atespace: &Atespace,
        creation: &Creation,
        credentials: Arc<Credentials>,
        recorded: Option<Record>,
    ) -> Result<Vec<Event>> {
        let profile = &creation.spec.profile;
        match (&profile.model, recorded) {
            (Some(_), Some(_)) => Err(Error::Invalid("a replay calls no model; leave the model out".into())),
            (None, Some(recorded)) => replaying(runs, &recorded).await,
            (None, None) if profile.budget.cost_usd.is_some() => {
                Err(Error::Invalid(unpriced("a Task without a model")))
            }
            (None, None) => Ok(Vec::new()),
            (Some(_), None) => {
                let chosen = self.choose_for_task(atespace, profile, creation.by_owner, Some(credentials)).await?;
                Ok(vec![chosen])
            }
        }
    }

    /// The model's key and headers, or `None` if they are missing.
    pub async fn access(&self, run: &Run, settings: &ModelSettings) -> Result<Option<Access>> {
        let credentials = run.credentials();
        self.access_for(&run.name.atespace, settings, credentials).await
    }

    /// Returns the event that must be logged before the Task can start, if there is one.
    pub(crate) async fn obstacle(&self, run: &Run, state: &State) -> Result<Option<Event>> {
        let (summary, missing) = (&state.summary, |why| Event::waiting(Reason::CredentialMissing, why));
        match &state.model {
            Some(settings) if self.access(run, settings).await?.is_none() => {
                Ok(Some(missing(how_to_bring_key(settings))))
            }
            None if summary.spec.profile.model.is_some() => {
                let credentials = run.credentials();
                match self
                    .choose_for_task(&run.name.atespace, &summary.spec.profile, summary.by_owner, credentials)
                    .await
                {
                    Ok(chosen) => Ok(Some(chosen)),
                    Err(Error::KeyMissing(why)) => Ok(Some(missing(why))),
                    Err(Error::Invalid(why) | Error::NotFound(why) | Error::Denied(why)) => {
                        Ok(Some(summary.ending(Outcome::failed(Reason::ModelFailed, why))))
                    }
                    Err(error) => Err(error),
                }
            }
            _ => Ok(None),
        }
    }

    /// Resumes a Task that waited for a key, if the server now has the key.
    pub(crate) async fn resume_with_key(&self, run: &Arc<Run>) -> Result<()> {
        let log = run.lock().await?;
        if log.summary.status.reason == Some(Reason::CredentialMissing)
            && !matches!(self.obstacle(run, &log).await?, Some(Event::Waiting { .. }))
        {
            log.append(vec![Event::Resumed]).await?;
        }
        Ok(())
    }
}

async fn replaying(runs: &Runs, recorded: &Record) -> Result<Vec<Event>> {
    if recorded.name.kind != Kind::Task {
        return Err(Error::Invalid(format!("{} cannot be replayed: only a Task can", recorded.name)));
    }
    let state = runs.fold_whole(recorded.id, recorded.last_seq).await?;
    let (task, recording) =
        (recorded.name.name.clone(), state.recording().cloned().map(Recording::of_last_attempt).unwrap_or_default());
    let source = match recording.source() {
        Some(source) => source.clone(),
        None if recording.is_empty() => {
            let how = "a Task records its model calls if it has --model, and its other requests with --recovery replay";
            return Err(Error::Conflict(format!("{} has recorded nothing; {how}", recorded.name)));
        }
        None => {
            Source { task, run: recorded.id, until: recorded.last_seq, model_calls: recording.answered_model_calls() }
        }
    };
    let model = state.model.map(|settings| {
        let base_url = settings.model.provider.default_base_url().into();
        Event::Job(ModelChosen(Box::new(ModelSettings {
            base_url,
            keyed: false,
            listed_prices: None,
            source: None,
            ..settings
        })))
    });
    Ok(model.into_iter().chain([Event::Job(RecordingChosen(source))]).collect())
}
