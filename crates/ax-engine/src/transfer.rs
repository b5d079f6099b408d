//! Exports and imports runs as NDJSON.

mod export;
mod staging;

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use ax_core::event::BatchEvent::BatchPlanned;
use ax_core::event::ConversationEvent::TurnStarted;
use ax_core::event::JobEvent::ModelChosen;
use ax_core::event::{Agent, Asker, Entry, Event, GONE, ModelSource};
use ax_core::export::{FORMAT, Header, Object, SHARED_FOLDER, Shared};
use ax_core::id::{Atespace, Seq, SnapshotId};
use ax_core::manifest::split_pin;
use ax_core::message::Blob;
use ax_core::resource::Kind;
use ax_core::spec::Profile;
use ax_core::state::State;
use ax_core::summary::Need;
use ax_host::{FileStore, Pin};
use ax_store::Record;
use futures::StreamExt;
use tokio::fs::File;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncSeekExt, AsyncWriteExt, BufReader, BufWriter};
use tokio_util::codec::{FramedRead, LinesCodec};

use self::staging::Staging;
use crate::caller::Caller;
use crate::clock::now;
use crate::error::{Error, Result, blocking};
use crate::quota::Quotas;
use crate::run::{Change, Runs};
use crate::{actor, requests};

/// An event holds at most a model's answer, which is twice as long as a message, and escaping can make that six times
/// as long.
const LONGEST_LINE: usize = 13 * ax_core::message::MAX_MESSAGE_BYTES;
/// How much of an import's events is held in memory, and goes into one commit.
const PART_BYTES: usize = 16 << 20;

pub struct Transfers {
    pub(crate) runs: Arc<Runs>,
    pub(crate) files: Arc<FileStore>,
    pub(crate) quotas: Arc<Quotas>,
}

impl Transfers {
    /// Imports a run. If `name` is empty, the run keeps its exported name.
    pub async fn import(
        &self,
        caller: Caller,
        atespace: Atespace,
        name: String,
        text: impl AsyncRead + Unpin,
    ) -> Result<Record> {
        // A client can be arbitrarily slow, so its objects are pinned. A hold would delay collection.
        let pin = self.files.space(&atespace).lease([]);
        let mut staging = Staging::new(&*self.runs.store, &atespace);
        let imported = async {
            let export = self.read(&atespace, text, &pin).await?;
            self.create(caller, &atespace, name, export, &mut staging).await
        };
        let imported = imported.await;
        staging.discard().await;
        imported.or_else(|error| self.files.marks.add(&atespace).map_err(Error::from).and(Err(error)))
    }

    async fn create(
        &self,
        caller: Caller,
        atespace: &Atespace,
        name: String,
        Export { header, events, brought }: Export,
        staging: &mut Staging<'_>,
    ) -> Result<Record> {
        let (by, mut lines) = (actor::within(atespace), BufReader::new(events).lines());
        let (mut run, mut part, mut part_bytes, mut named) = (None, Vec::new(), 0, BTreeSet::new());
        while let Some(line) = lines.next_line().await? {
            let mut entry: Entry = serde_json::from_str(&line)?;
            // Only the owner's imports keep their attribution. Other imports are attributed to the importer.
            if caller != Caller::Owner && (entry.by.is_some() || entry.seq == Seq(1)) {
                entry.by.clone_from(&by);
            }
            admit(caller, &mut entry, &header, &brought)?;
            named.extend(entry.event.snapshots());
            let state = match (&mut run, &entry.event) {
                (Some((_, state)), _) => {
                    State::apply(state, &entry);
                    state
                }
                (run @ None, Event::Created(creation)) => {
                    &mut run.insert((creation.clone(), State::new(creation, entry.time))).1
                }
                (None, _) => break,
            };
            part.push(entry);
            part_bytes += line.len();
            if part_bytes > PART_BYTES {
                staging.add(std::mem::take(&mut part), &state.summary).await?;
                part_bytes = 0;
            }
        }
        let (mut creation, state) =
            run.ok_or_else(|| Error::Invalid("the first event of an export is `created`".into()))?;
        if state.needed_snapshots().contains(&GONE) {
            return Err(Error::Invalid("the export lacks the latest files of its run".into()));
        }
        self.check_whole(atespace, named, brought).await?;
        // A stage of a preparation has a name that no Task of a user's can have.
        let is_stage = creation.kind == Kind::Task && header.name.contains('.');
        let exported = if is_stage { stage_as_task(&header.name) } else { header.name };
        let name =
            requests::new_name(atespace.clone(), creation.kind, if name.is_empty() { exported } else { name }, "")?;
        creation.spec.clone_from(&state.summary.spec);
        requests::check_creation(caller, &name, &creation)?;
        // An import must not start by itself, wait for a sub-agent that it lacks, or name another run's saved memory.
        let asked_by_child = state
            .conversation()
            .and_then(|conversation| conversation.pending())
            .is_some_and(|question| matches!(question.asker, Asker::Child { .. }));
        let is_unfinished = state.summary.need != Need::Nothing || asked_by_child || state.summary.memory.is_some();
        let (run, ending) = (self.runs.open_new(&name), is_unfinished.then_some(Event::Imported));
        let change = if let Some(log) = staging.log.clone() {
            staging.add(part, &state.summary).await?;
            Change::Fork(
                run,
                Record { summary: Arc::new(state.summary), ..log },
                header.last_seq,
                Vec::from_iter(ending),
            )
        } else {
            part.extend(ending.map(|event| Entry { seq: header.last_seq.next(), time: now(), by, event }));
            Change::Create(run, part)
        };
        match self.runs.commit(vec![change]).await {
            Err(Error::Exists(why)) => Err(Error::Exists(format!("{why}; import it under another --name"))),
            other => Ok(other?.swap_remove(0)),
        }
    }

    /// Checks the form of each line, and stores the objects.
    async fn read(&self, atespace: &Atespace, text: impl AsyncRead + Unpin, pin: &Pin) -> Result<Export> {
        let mut events = BufWriter::new(File::from_std(tempfile::tempfile_in(&self.files.folder)?));
        let mut lines = FramedRead::new(text, LinesCodec::new_with_max_length(LONGEST_LINE)).enumerate();
        let (mut header, mut last, mut brought) = (None::<Header>, Seq(0), HashSet::new());
        let mut batch = self.files.space(atespace).leased_batch(pin);
        let mut storage = self.quotas.storage_left(atespace).await?;
        while let Some((index, line)) = lines.next().await {
            let wrong =
                |why: &dyn std::fmt::Display| Error::Invalid(format!("line {} of the export: {why}", index + 1));
            let line = line.map_err(|error| match index {
                0 => wrong(&format!("{error}; this is neither what `ax export` writes nor a log of Google's AX")),
                _ => wrong(&error),
            })?;
            let line = line.trim_start_matches('\u{feff}').trim();
            if line.is_empty() {
            } else if header.is_none() {
                let read: Header =
                    serde_json::from_str(line).map_err(|_| wrong(&"this is not the header that `ax export` writes"))?;
                if read.format != FORMAT {
                    return Err(wrong(&format!(
                        "this ax reads the format {FORMAT}, not {:?}; upgrade ax",
                        read.format
                    )));
                }
                header = Some(read);
            } else if Shared::of_line(line.as_bytes()).is_some() {
                return Err(Error::Invalid(format!(
                    "this is an archive, whose files are in the folder {SHARED_FOLDER:?} beside it; give `ax import` the archive's path"
                )));
            } else if let Object { object: Some(Blob(object)) } =
                serde_json::from_str(line).map_err(|error| wrong(&error))?
            {
                storage.take(object.len())?;
                let put;
                (batch, put) = tokio::task::spawn_blocking(move || {
                    let put = batch.put(&object);
                    (batch, put)
                })
                .await?;
                brought.insert(put.map_err(|error| wrong(&error))?);
            } else {
                let entry: Entry = serde_json::from_str(line).map_err(|error| wrong(&error))?;
                last = last.next();
                if entry.seq != last {
                    return Err(wrong(&format!("event {} stands where {last} should", entry.seq)));
                }
                events.write_all(line.as_bytes()).await?;
                events.write_u8(b'\n').await?;
            }
        }
        let header = header.ok_or_else(|| Error::Invalid("the export is empty".into()))?;
        if header.last_seq != last {
            return Err(Error::Invalid(format!(
                "the export has {last} of its {} events; it was cut short",
                header.last_seq
            )));
        }
        blocking(move || batch.commit()).await?;
        events.flush().await?;
        events.rewind().await?;
        Ok(Export { header, events: events.into_inner(), brought })
    }

    /// Checks that the export includes every object of its snapshots. Otherwise it could read another run's files.
    async fn check_whole(
        &self,
        atespace: &Atespace,
        named: BTreeSet<SnapshotId>,
        brought: HashSet<SnapshotId>,
    ) -> Result<()> {
        let (space, roots) = (self.files.space(atespace), Vec::from_iter(named));
        let lacking = blocking(move || {
            let mut lacking = None;
            let walked = space.closure(&roots, |id, _: &[u8]| {
                if id != ax_snapshot::empty() && !brought.contains(&id) {
                    lacking = Some(id);
                }
                Ok(())
            });
            walked.map(|_| lacking)
        });
        match lacking.await? {
            Some(id) => Err(Error::Invalid(format!("a snapshot needs object {id}, which the export does not bring"))),
            None => Ok(()),
        }
    }
}

/// An export that has been read to its end.
struct Export {
    header: Header,
    /// A file of its events, a line each.
    events: File,
    /// Its objects, which are stored by now.
    brought: HashSet<SnapshotId>,
}

/// Turns `WORKSPACE.STAGE-HASH` into a valid label. The Workspace's name is cut to make room.
fn stage_as_task(name: &str) -> String {
    let (workspace, rest) = name.split_once('.').unwrap_or_default();
    format!("{workspace:.*}-{rest}", 62_usize.saturating_sub(rest.len()))
}

/// Checks an imported event, and strips what would give access to anything outside the import.
fn admit(caller: Caller, entry: &mut Entry, header: &Header, brought: &HashSet<SnapshotId>) -> Result<()> {
    let is_output = matches!(entry.event, Event::OutputStored(_));
    for snapshot in entry.event.snapshots_mut() {
        if if is_output { !brought.contains(snapshot) } else { !header.files } {
            *snapshot = ax_snapshot::empty();
        }
    }
    // Without its snapshot, a built image is found by its name and its digest.
    if let Some(pin) = entry.event.image_pin_mut().filter(|_| !header.files) {
        pin.truncate(split_pin(pin).0.len());
    }
    if let Some(snapshot) = entry.event.snapshots().find(|it| *it != ax_snapshot::empty() && !brought.contains(it)) {
        let seq = entry.seq;
        return Err(Error::Invalid(format!("event {seq} names snapshot {snapshot}, which the export does not bring")));
    }
    let agent = match &mut entry.event {
        Event::Created(creation) if !creation.kind.is_run() => {
            return Err(Error::Invalid(format!("a {} has no log", creation.kind)));
        }
        Event::Created(creation) => {
            (creation.parent, creation.draws_on, creation.stage) = (None, None, None);
            creation.attempt.iter_mut().for_each(|attempt| (attempt.worker, attempt.copies) = Default::default());
            creation.by_owner &= caller == Caller::Owner;
            if creation.snapshot.as_ref().is_some_and(|snapshot| snapshot.owners_image) {
                caller.require_owner("import a run whose image was pulled for the owner")?;
            }
            return caller.may_ask_for(&creation.spec.profile);
        }
        // Nothing checks the specs among an imported batch's cases, so it must start none until it is submitted again.
        Event::Batch(BatchPlanned { plan: Some(plan), .. }) => {
            plan.only_verifies = true;
            None
        }
        Event::BudgetShared { holder } => {
            *holder = None;
            None
        }
        Event::Updated { spec, .. } => return caller.may_ask_for(&spec.profile),
        Event::Authored { by_owner, private_network } if *by_owner || *private_network => {
            return caller.require_owner("import a Task that the owner changed");
        }
        Event::Prepared(preparation) => {
            let lent = preparation.defaults.as_ref().map(|lent| lent.image.as_str());
            let images = lent.into_iter().chain([split_pin(&preparation.image).0]);
            let mut profiles = images.map(|image| Profile { image: image.into(), ..Profile::default() });
            return profiles.try_for_each(|profile| caller.may_ask_for(&profile));
        }
        Event::Job(ModelChosen(settings)) if caller != Caller::Owner => {
            (settings.keyed, settings.source) =
                (true, Some(ModelSource { name: settings.model.to_string(), ..Default::default() }));
            None
        }
        Event::Conversation(TurnStarted(start)) => Some(&mut start.agent),
        Event::Forked(fork) => {
            fork.spec.iter().try_for_each(|spec| caller.may_ask_for(&spec.profile))?;
            fork.agent.as_mut()
        }
        _ => None,
    };
    // A model that needs a key is called only at a URL that the owner gave with that key.
    if let (Some(Agent::Planner { settings, .. } | Agent::Gemini { settings, .. }), Caller::User) = (agent, caller) {
        (settings.keyed, settings.source) = (true, None);
    }
    Ok(())
}
