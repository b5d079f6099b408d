//! Keeps one PID 1, with its cgroups, ready for the next sandbox. It has made its namespaces, and what it can build
//! without a spec.
//!
//! Its mounts are a copy of the host's, so it is discarded when those change: it would show the old ones, and keep an
//! unmounted disk in use.

use std::fs::File;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::io::Interest;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use crate::cgroup::{Cgroups, Membership, Names};
use crate::error::Context;
use crate::sys::{blocking, watch};
use crate::wire::{PrepareRequest, SpareSetup};
use crate::zygote::{Forked, Zygote};

/// Leaves the cores to the sandbox that has just started. Starts that follow each other faster use no spare.
const DELAY: Duration = Duration::from_millis(4);

type Prepared = (Forked, (Cgroups, Membership));

#[derive(Debug, Default)]
pub(crate) struct Spare(Mutex<Option<Slot>>);

#[derive(Debug)]
struct Slot {
    setup: SpareSetup,
    /// Dropping this makes `task` return.
    waiting: oneshot::Sender<()>,
    task: JoinHandle<Option<Prepared>>,
}

impl Spare {
    /// Prepares a spare unless there is one. The caller guesses that the next sandbox will be like the last.
    pub(crate) fn refill(&self, zygote: &Arc<Zygote>, names: &Arc<Names>, setup: SpareSetup) {
        self.slot().get_or_insert_with(|| {
            let (waiting, wanted) = oneshot::channel();
            let task = tokio::spawn(prepare(zygote.clone(), names.clone(), setup.clone(), wanted));
            Slot { setup, waiting, task }
        });
    }

    pub(crate) async fn take(&self, wanted: &SpareSetup) -> Option<Prepared> {
        // What a spare lacks can be added, but nothing can be taken away.
        let fits = |Slot { setup, .. }: &Slot| {
            wanted.network >= setup.network
                && wanted.limits == setup.limits
                && (setup.root.is_none() || wanted.root == setup.root)
        };
        let Slot { waiting, task, .. } = self.slot().take().filter(fits)?;
        drop(waiting);
        task.await.ok()?
    }

    fn slot(&self) -> MutexGuard<'_, Option<Slot>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Makes a spare and holds it until it is `wanted`. A failure is left for the next start to meet and report.
async fn prepare(
    zygote: Arc<Zygote>,
    names: Arc<Names>,
    setup: SpareSetup,
    mut wanted: oneshot::Receiver<()>,
) -> Option<Prepared> {
    tokio::time::timeout(DELAY, &mut wanted).await.err()?;
    // Each descriptor reports a change once. The second is for a report that tokio has taken but not yet passed on.
    let open = || File::open("/proc/self/mountinfo").context("watch the host's mounts");
    let limits = setup.limits;
    let opened = blocking(move || Ok((open()?, open()?, Cgroups::create(&names, limits)?)));
    let (watched, mounts, cgroups) = opened.await.ok()?;
    let changes = watch(watched.into(), Interest::PRIORITY).ok()?;
    let init = zygote.fork(true).await.ok()?;
    let request = PrepareRequest { setup, cgroups: cgroups.1.shown.clone(), cgroup_folders: cgroups.0.folders() };
    init.control.send(&request, &Vec::from_iter(cgroups.1.files.iter().map(AsFd::as_fd))).await.ok()?;
    tokio::select! {
        _ = changes.ready(Interest::PRIORITY) => return None,
        _ = wanted => {}
    }
    let mut changed_or_dead = [PollFd::new(&mounts, PollFlags::PRI), PollFd::new(&init.pidfd, PollFlags::IN)];
    (poll(&mut changed_or_dead, Some(&Timespec::default())) == Ok(0)).then_some((init, cgroups))
}
