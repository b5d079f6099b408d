//! The upper folders of one host, which other hosts can have as lower folders once nothing writes to them.

use std::time::Duration;

use ax_core::event::Files;
use ax_snapshot::{Layer, Lease, Stack};
use parking_lot::Mutex;
use tokio::sync::oneshot;

/// How long a host gets to end for another's sake. After that, the other writes a copy of the files.
const PATIENCE: Duration = Duration::from_secs(5);

pub(crate) struct Uppers {
    pub(crate) state: Mutex<State>,
    /// A snapshot that was taken when nothing could write any more.
    last: Mutex<Option<Files>>,
    /// Where to send a request, while the host's owner is waiting for one.
    listener: Mutex<Option<oneshot::Sender<FilesWanted>>>,
    asking: tokio::sync::Mutex<()>,
    /// Pins the snapshots that the host started from, on which all its later ones are built.
    _first: Lease,
}

pub(crate) struct State {
    pub(crate) by_path: Vec<Upper>,
    /// Pins the latest snapshots. A layer reuses their objects, so those must stay even if no event names them.
    pub(crate) pins: Vec<Lease>,
    pub(crate) is_given_up: bool,
}

pub(crate) struct Upper {
    pub(crate) path: String,
    pub(crate) layer: Layer,
    pub(crate) below: Stack,
}

/// Another host's request that this one end. Dropping it says that the last snapshot is taken, or that it is refused.
pub struct FilesWanted {
    _answer: oneshot::Sender<()>,
}

impl State {
    pub(crate) fn give_up(&mut self) -> Vec<Upper> {
        self.is_given_up = true;
        std::mem::take(&mut self.by_path)
    }
}

impl Uppers {
    pub(crate) fn new(by_path: Vec<Upper>, _first: Lease) -> Self {
        let state = Mutex::new(State { by_path, pins: Vec::new(), is_given_up: false });
        Self { state, last: Mutex::default(), listener: Mutex::default(), asking: Default::default(), _first }
    }

    pub(crate) fn last(&self) -> Option<Files> {
        self.last.lock().clone()
    }

    pub(crate) fn set_last(&self, last: Option<Files>) {
        *self.last.lock() = last;
    }

    pub(crate) async fn until_asked(&self) -> FilesWanted {
        let (sender, asked) = oneshot::channel();
        *self.listener.lock() = Some(sender);
        match asked.await {
            Ok(request) => request,
            // A later listener has taken this one's place.
            Err(_) => std::future::pending().await,
        }
    }

    pub(super) async fn ask_host_to_end(&self) {
        let _turn = self.asking.lock().await;
        let ((_answer, answered), listener) = (oneshot::channel(), self.listener.lock().take());
        if listener.is_some_and(|listener| listener.send(FilesWanted { _answer }).is_ok()) {
            let _ = tokio::time::timeout(PATIENCE, answered).await;
        }
    }
}
