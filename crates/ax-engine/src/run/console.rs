//! What passes between a Task's command and its attached client, apart from the log.

use std::time::Duration;

use ax_core::id::Seq;
use tokio::sync::{Mutex, mpsc, watch};

/// How long a command's input stays open for a client that has not attached yet.
const PATIENCE: Duration = Duration::from_secs(5);

pub enum Input {
    Bytes(Vec<u8>),
    End,
    Resize { rows: u16, cols: u16 },
}

pub struct Console {
    pub input: mpsc::Sender<Input>,
    pub(crate) unread: Mutex<mpsc::Receiver<Input>>,
    /// The last event that the attached client was sent.
    client: watch::Sender<Option<watch::Receiver<Seq>>>,
}

impl Default for Console {
    fn default() -> Self {
        let (input, unread) = mpsc::channel(4);
        Self { input, unread: Mutex::new(unread), client: watch::Sender::default() }
    }
}

impl Console {
    pub fn attach(&self, progress: watch::Receiver<Seq>) {
        self.client.send_replace(Some(progress));
    }

    /// Waits briefly for a client to attach, and returns whether one did.
    pub(crate) async fn has_client(&self) -> bool {
        tokio::time::timeout(PATIENCE, self.client.subscribe().wait_for(Option::is_some)).await.is_ok()
    }

    /// Waits until the client has been sent event `seq`, or has gone.
    pub(crate) async fn until_sent(&self, seq: Seq) {
        let Some(mut progress) = self.client.borrow().clone() else { return };
        let _ = progress.wait_for(|sent| *sent >= seq).await;
    }
}
