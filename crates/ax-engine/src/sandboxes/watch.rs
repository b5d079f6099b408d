//! Watches of a Sandbox's files. A [`Watch`] belongs to the host, so any client can ask for its changes at any time.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use ax_host::{FileChange, Host, Use, Watcher};
use tokio::time::sleep;

use super::{file_error, state_of};
use crate::error::{Error, Result};
use crate::ingress::wake;
use crate::run::{LiveWatch, Run, RunHost};

const MOST_WATCHES: usize = 128;
const MOST_WAITING_CHANGES: usize = 200_000;

/// The changes since the watcher's last look. The error is [`Error::Aborted`] once the host has ended.
pub async fn look(watcher: &mut Watcher, host: &Host) -> Result<Vec<FileChange>> {
    watcher.look(host).await.map_err(|error| file_error("watch", &watcher.path, &error))
}

/// A watch lasts until it is removed or its host ends, and keeps the Sandbox awake.
#[derive(Clone)]
pub struct Watch {
    pub id: String,
    host: Arc<RunHost>,
    live: Arc<LiveWatch>,
}

impl Watch {
    pub async fn start(run: &Arc<Run>, id: String, user: String, path: PathBuf, is_recursive: bool) -> Result<Self> {
        state_of(run, &*run.lock().await?)?;
        let (host, in_use) = wake(run, Use::Session, Duration::MAX).await?;
        if host.commands.watches.lock().len() >= MOST_WATCHES {
            return Err(Error::Exhausted(format!("{} has {MOST_WATCHES} watches; stop one first", run.name)));
        }
        let watcher = Watcher::start(&host, user, path.clone(), is_recursive).await;
        let watcher = Some(watcher.map_err(|error| file_error("watch", &path, &error))?).into();
        let changes = tokio::sync::watch::Sender::new(Ok(Vec::new()));
        let live = Arc::new(LiveWatch { watcher, changes, removed: host.commands.stopping.child_token() });
        host.commands.watches.lock().insert(id.clone(), live.clone());
        let watch = Self { id, host: host.clone(), live: live.clone() };
        tokio::spawn(async move {
            let _in_use = in_use;
            // A file call makes a file, fills it and sets its owner under this lock. A look in between would report a
            // change of its owner.
            let between_edits = || async {
                let _saving = host.saving.lock().await;
                gather(&live, &host).await
            };
            while let Some(pause) = between_edits().await
                && live.removed.run_until_cancelled(sleep(pause)).await.is_some()
            {}
        });
        Ok(watch)
    }

    pub fn find(run: &Run, id: &str) -> Result<Self> {
        let found = run.host().and_then(|host| {
            let live = host.commands.watches.lock().get(id).cloned()?;
            Some(Self { id: id.into(), host, live })
        });
        found.ok_or_else(|| {
            Error::NotFound(format!("{} has no watch {id:?}; a watch ends with the processes", run.name))
        })
    }

    /// Returns the changes that nobody has taken yet.
    pub async fn take(&self) -> Result<Vec<FileChange>> {
        gather(&self.live, &self.host).await;
        self.take_gathered()
    }

    /// Like [`Watch::take`], but waits until there are changes.
    pub async fn next(&self) -> Result<Vec<FileChange>> {
        let mut changes = self.live.changes.subscribe();
        let arrival = async { drop(changes.wait_for(|changes| !changes.as_ref().is_ok_and(Vec::is_empty)).await) };
        let ended = || Error::Aborted("the watch has ended with the Sandbox's processes".into());
        self.live.removed.run_until_cancelled(arrival).await.ok_or_else(ended)?;
        self.take_gathered()
    }

    fn take_gathered(&self) -> Result<Vec<FileChange>> {
        let mut taken = Ok(Vec::new());
        self.live
            .changes
            .send_modify(|changes| taken = changes.as_mut().map(std::mem::take).map_err(|why| why.clone()));
        taken
    }

    pub fn remove(&self) {
        self.host.commands.watches.lock().remove(&self.id);
        self.live.removed.cancel();
    }
}

/// Adds the latest changes to those that wait. Returns when to do so again, or None if the watch has failed.
async fn gather(live: &LiveWatch, host: &Host) -> Option<Duration> {
    let mut watcher = live.watcher.lock().await;
    let found = look(watcher.as_mut()?, host).await;
    live.changes.send_modify(|changes| match (changes.as_mut(), found) {
        (Ok(waiting), Ok(found)) if waiting.len() < MOST_WAITING_CHANGES => waiting.extend(found),
        (_, found) => {
            let overflow = || Error::Conflict(format!("{MOST_WAITING_CHANGES} changes were not taken; watch anew"));
            (*changes, *watcher) = (Err(found.err().unwrap_or_else(overflow)), None);
        }
    });
    Some(watcher.as_ref()?.pause)
}

/// A call does this before it answers, so that no watch misses a change that the next call undoes.
pub(super) async fn look_at_all(host: &RunHost) {
    let watches = Vec::from_iter(host.commands.watches.lock().values().cloned());
    for live in watches {
        gather(&live, host).await;
    }
}
