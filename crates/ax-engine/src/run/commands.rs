//! The commands that are running in a Sandbox's host, so that any client can feed and signal them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use ax_host::{FileChange, Handle, Input, Watcher};
use parking_lot::Mutex;
use tokio::sync::{Notify, RwLock, SetOnce, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::error::Result;

#[derive(Default)]
pub(crate) struct Commands {
    /// By their ids.
    pub(crate) running: Mutex<HashMap<String, Arc<LiveCommand>>>,
    pub(crate) watches: Mutex<HashMap<String, Arc<LiveWatch>>>,
    /// The calls that have yet to log something.
    pub(crate) calls: TaskTracker,
    /// A call locks this for reading until its command has started or its edit is logged. A checkpoint locks it for
    /// writing, so that it holds just the commands that the log has.
    pub(crate) starts: Arc<RwLock<()>>,
    /// The host is about to be killed. Its driver logs the results of the commands that this cuts off.
    pub(crate) stopping: CancellationToken,
}

impl Commands {
    /// Whether the end of the host would cut off no command and no watch.
    pub(crate) fn is_unused(&self) -> bool {
        self.running.lock().is_empty() && self.watches.lock().is_empty()
    }
}

/// A watch of some files, whose changes wait here until a client takes them.
pub(crate) struct LiveWatch {
    /// None once the watch has failed, with the cause in `changes`.
    pub(crate) watcher: tokio::sync::Mutex<Option<Watcher>>,
    pub(crate) changes: watch::Sender<Result<Vec<FileChange>>>,
    pub(crate) removed: CancellationToken,
}

#[derive(Default)]
pub(crate) struct LiveCommand {
    /// Its own variables. The log has only their names.
    pub(crate) env: BTreeMap<String, String>,
    /// Set once the start has been tried, and None if that failed.
    pub(crate) handle: SetOnce<Option<Handle>>,
    /// None once the input is closed.
    pub(crate) input: Arc<tokio::sync::Mutex<Option<Input>>>,
    pub(crate) is_terminal: bool,
    /// The ids of the calls that have fed or signalled it.
    pub(crate) served: Mutex<HashSet<String>>,
    /// Asks for all output that has arrived to be logged, which `flushed` then confirms.
    pub(crate) flush: Notify,
    pub(crate) flushed: Notify,
    /// It logs nothing more.
    pub(crate) gone: CancellationToken,
}
