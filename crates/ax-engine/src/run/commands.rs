//! The commands that are running in a Sandbox's host, so that any client can feed and signal them.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use ax_host::{Handle, Input};
use parking_lot::Mutex;
use tokio::sync::{Notify, RwLock, SetOnce};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

#[derive(Default)]
pub(crate) struct Commands {
    /// By their ids.
    pub(crate) running: Mutex<HashMap<String, Arc<LiveCommand>>>,
    /// The calls that have yet to log something.
    pub(crate) calls: TaskTracker,
    /// A call locks this for reading until its command has started or its edit is logged. A checkpoint locks it for
    /// writing, so that it holds just the commands that the log has.
    pub(crate) starts: Arc<RwLock<()>>,
    /// The host is about to be killed. Its driver logs the results of the commands that this cuts off.
    pub(crate) stopping: CancellationToken,
}

#[derive(Default)]
pub(crate) struct LiveCommand {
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
