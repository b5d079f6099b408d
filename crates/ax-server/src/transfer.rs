//! A run as NDJSON, out and in.

use std::collections::{BTreeSet, HashSet};
use std::io;

use ax_core::event::{Agent, Asker, Entry, Event, ModelSource};
use ax_core::export::{FORMAT, Header, Object, line};
use ax_core::id::{Atespace, Seq, SnapshotId};
use ax_core::message::Blob;
use ax_core::resource::Kind;
use ax_core::spec::Profile;
use ax_core::state::State;
use ax_core::summary::Need;
use ax_store::Record;
use futures::StreamExt;
use tokio::io::AsyncRead;
use tokio::sync::mpsc;
use tokio_util::codec::{FramedRead, LinesCodec};

use crate::caller::Caller;
use crate::error::{Error, Result, blocking};
use crate::requests;
use crate::run::{Change, commit, new_id, now};
use crate::server::Server;

/// An event holds a message, and escaping can make that six times as long.
const LONGEST_LINE: usize = 8 * ax_core::message::MAX_MESSAGE_BYTES;
/// The events of an import are one commit, and are held in memory until then.
const MOST_EVENT_BYTES: usize = 1 << 30;

pub(crate) async fn export(
    server: &'static Server,
    record: Record,
    files: bool,
    lines: mpsc::Sender<Vec<u8>>,
) -> Result<()> {
    let gone = || Error::Aborted("the client went away".into());
    let header = Header { format: FORMAT.into(), name: record.name.name.clone(), last_seq: record.last_seq, files };
    lines.send(line(&header)?).await.map_err(|_| gone())?;
    let (mut after, mut snapshots) = (Seq(0), BTreeSet::new());
    while after < record.last_seq {
        for entry in
            server.store.read(record.id, after).await?.into_iter().take_while(|entry| entry.seq <= record.last_seq)
        {
            snapshots.extend(entry.event.snapshots());
            lines.send(line(&entry)?).await.map_err(|_| gone())?;
            after = entry.seq;
        }
    }
    if files {
        let (space, roots): (_, Vec<SnapshotId>) =
            (server.files.space(&record.name.atespace), snapshots.into_iter().collect());
        let send = move |_, object: &[u8]| {
            lines.blocking_send(line(&Object { object: Some(Blob(object.into())) })?).map_err(io::Error::other)
        };
        blocking(move || space.closure(&roots, send)).await?;
    }
    Ok(())
}

/// An empty `name` keeps the exported one.
pub(crate) async fn import(
    server: &'static Server,
    caller: Caller,
    atespace: Atespace,
    name: String,
    text: impl AsyncRead + Unpin,
) -> Result<Record> {
    let _hold = server.files.hold().await;
    let imported = async {
        let (header, mut entries, brought) = read(server, &atespace, text).await?;
        let by = crate::auth::actor::within(&atespace);
        for entry in &mut entries {
            // Only the owner is believed about who did what elsewhere.
            if caller != Caller::Owner && (entry.by.is_some() || entry.seq == Seq(1)) {
                entry.by.clone_from(&by);
            }
            admit(caller, entry, &header, &brought)?;
        }
        check_whole(server, &atespace, &entries, brought).await?;
        let Some(Entry { time, event: Event::Created(creation), .. }) = entries.first() else {
            return Err(Error::Invalid("the first event of an export is `created`".into()));
        };
        let name =
            requests::new_name(atespace.clone(), creation.kind, if name.is_empty() { header.name } else { name }, "")?;
        let mut state = State::new(creation, *time);
        entries[1..].iter().for_each(|entry| state.apply(entry));
        let mut creation = creation.clone();
        creation.spec.clone_from(&state.summary.spec);
        requests::check_creation(caller, &name, &creation)?;
        // An import starts nothing by itself, and brings no sub-agents.
        let asked_by_child =
            state.conversation.pending().is_some_and(|question| matches!(question.asker, Asker::Child { .. }));
        // Nor does it bring memory, or get to name another's.
        if state.summary.need != Need::Nothing || asked_by_child || state.summary.memory.is_some() {
            entries.push(Entry { seq: header.last_seq.next(), time: now(), by, event: Event::Imported });
        }
        let run = server.runs.open(server, new_id(), &name);
        match commit(server, vec![Change::Create(run, entries)]).await {
            Err(Error::Exists(why)) => Err(Error::Exists(format!("{why}; import it under another --name"))),
            other => Ok(other?.swap_remove(0)),
        }
    };
    imported.await.or_else(|error| server.files.mark_garbage(&atespace).and(Err(error)))
}

/// Stores the objects, and returns their ids with the header and the events.
async fn read(
    server: &Server,
    atespace: &Atespace,
    text: impl AsyncRead + Unpin,
) -> Result<(Header, Vec<Entry>, HashSet<SnapshotId>)> {
    let mut lines = FramedRead::new(text, LinesCodec::new_with_max_length(LONGEST_LINE)).enumerate();
    let (mut header, mut entries, mut brought, mut bytes) = (None::<Header>, Vec::<Entry>::new(), HashSet::new(), 0);
    let mut batch = server.files.space(atespace).batch();
    let mut storage = crate::quota::Storage::left(server, atespace).await?;
    while let Some((index, line)) = lines.next().await {
        let wrong = |why: &dyn std::fmt::Display| Error::Invalid(format!("line {} of the export: {why}", index + 1));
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
                return Err(wrong(&format!("this ax reads the format {FORMAT}, not {:?}; upgrade ax", read.format)));
            }
            header = Some(read);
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
            bytes += line.len();
            if entry.seq != Seq(entries.len() as u64 + 1) {
                return Err(wrong(&format!("event {} stands where {} should", entry.seq, entries.len() + 1)));
            } else if bytes > MOST_EVENT_BYTES {
                return Err(wrong(&"the events are over the limit of 1 GiB for one import"));
            }
            entries.push(entry);
        }
    }
    let header = header.ok_or_else(|| Error::Invalid("the export is empty".into()))?;
    if header.last_seq != Seq(entries.len() as u64) {
        return Err(Error::Invalid(format!(
            "the export has {} of its {} events; it was cut short",
            entries.len(),
            header.last_seq
        )));
    }
    blocking(move || batch.commit()).await?;
    Ok((header, entries, brought))
}

/// A tree that was brought could still name a folder or a chunk that only another run here has.
async fn check_whole(
    server: &Server,
    atespace: &Atespace,
    entries: &[Entry],
    brought: HashSet<SnapshotId>,
) -> Result<()> {
    let named = entries.iter().filter_map(|entry| entry.event.files()).flat_map(|files| files.values().copied());
    let roots: BTreeSet<SnapshotId> = named.filter(|snapshot| *snapshot != ax_snapshot::empty()).collect();
    let (space, roots) = (server.files.space(atespace), Vec::from_iter(roots));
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

/// Takes from an event whatever would reach beyond the import.
fn admit(caller: Caller, entry: &mut Entry, header: &Header, brought: &HashSet<SnapshotId>) -> Result<()> {
    for snapshot in entry.event.snapshots_mut() {
        if !header.files {
            *snapshot = ax_snapshot::empty();
        } else if *snapshot != ax_snapshot::empty() && !brought.contains(snapshot) {
            return Err(Error::Invalid(format!(
                "event {} names snapshot {snapshot}, which the export does not bring",
                entry.seq
            )));
        }
    }
    let agent = match &mut entry.event {
        Event::Created(creation) if !matches!(creation.kind, Kind::Task | Kind::Conversation) => {
            return Err(Error::Invalid(format!("a {} has no log", creation.kind)));
        }
        Event::Created(creation) => {
            (creation.parent, creation.draws_on, creation.step) = (None, None, None);
            creation.by_owner &= caller == Caller::Owner;
            return caller.may_ask_for(&creation.spec.profile);
        }
        Event::Updated { spec, .. } => return caller.may_ask_for(&spec.profile),
        Event::Authored { by_owner, private_network } if *by_owner || *private_network => {
            return caller.require_owner("import a Task that the owner changed");
        }
        Event::Prepared(preparation) => {
            let images = [preparation.lent.as_ref().map(|lent| &lent.image), Some(&preparation.image)];
            let mut profiles =
                images.into_iter().flatten().map(|image| Profile { image: image.clone(), ..Profile::default() });
            return profiles.try_for_each(|profile| caller.may_ask_for(&profile));
        }
        Event::ModelChosen(settings) if caller != Caller::Owner => {
            (settings.keyed, settings.source) =
                (true, Some(ModelSource { name: settings.model.to_string(), ..Default::default() }));
            None
        }
        Event::TurnStarted(start) => Some(&mut start.agent),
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
