//! One PID 1 that is forked before it is needed. It has its namespaces by then, and what it can build without a spec.
//!
//! Its mounts are a copy of the host's, so it is given up when those change: it would show the old ones, and keep an
//! unmounted disk in use.

use std::fs::File;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::io::Interest;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use crate::stream::watch;
use crate::wire::Ahead;
use crate::zygote::{Forked, Zygote};

/// The sandbox that has just started gets the cores first. Starts that follow each other faster use no spare.
const DELAY: Duration = Duration::from_millis(4);
const MOUNTS: &str = "/proc/self/mountinfo";

#[derive(Debug, Default)]
pub(crate) struct Spare(Mutex<Option<Kept>>);

#[derive(Debug)]
struct Kept {
    ahead: Ahead,
    /// Dropping it makes `keeper` return.
    waiting: oneshot::Sender<()>,
    keeper: JoinHandle<Option<Forked>>,
}

impl Spare {
    /// The next sandbox is taken to be like the last.
    pub(crate) fn replace(&self, zygote: &Arc<Zygote>, ahead: Ahead) {
        self.slot().get_or_insert_with(|| {
            let (waiting, wanted) = oneshot::channel();
            Kept { ahead, waiting, keeper: tokio::spawn(keep(zygote.clone(), ahead, wanted)) }
        });
    }

    pub(crate) async fn take(&self, wanted: Ahead) -> Option<Forked> {
        // What it lacks can be added, but nothing can be taken away.
        let suits = |Kept { ahead, .. }: &Kept| wanted.network >= ahead.network && wanted.is_plain >= ahead.is_plain;
        let Kept { waiting, keeper, .. } = self.slot().take().filter(suits)?;
        drop(waiting);
        keeper.await.ok()?
    }

    fn slot(&self) -> MutexGuard<'_, Option<Kept>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Any failure is left for the next start to meet and report.
async fn keep(zygote: Arc<Zygote>, ahead: Ahead, mut wanted: oneshot::Receiver<()>) -> Option<Forked> {
    tokio::time::timeout(DELAY, &mut wanted).await.err()?;
    // Each descriptor reports a change once, and the runtime may not have passed its report on yet.
    let (mounts, watched) = (File::open(MOUNTS).ok()?, File::open(MOUNTS).ok()?);
    let changes = watch(watched.into(), Interest::PRIORITY).ok()?;
    let init = zygote.fork(true).await.ok()?;
    init.control.send(&ahead, &[]).await.ok()?;
    tokio::select! {
        _ = changes.ready(Interest::PRIORITY) => return None,
        _ = wanted => {}
    }
    let mut changed_or_dead = [PollFd::new(&mounts, PollFlags::PRI), PollFd::new(&init.pidfd, PollFlags::IN)];
    (poll(&mut changed_or_dead, Some(&Timespec::default())) == Ok(0)).then_some(init)
}
