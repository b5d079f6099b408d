//! What passes between a Task's command and its attached client, apart from the log.

use std::time::Duration;

use ax_api::v1::{Delta, Update, update};
use ax_core::id::Seq;
use tokio::sync::{Mutex, mpsc, watch};

/// How long a command's input stays open for a client that has not attached yet.
const PATIENCE: Duration = Duration::from_secs(5);

type Reply = Box<Result<Update, tonic::Status>>;

pub(crate) enum Input {
    Bytes(Vec<u8>),
    End,
    Resize { rows: u16, cols: u16 },
}

pub(crate) struct Console {
    pub(crate) input: mpsc::Sender<Input>,
    pub(crate) unread: Mutex<mpsc::Receiver<Input>>,
    client: watch::Sender<Option<Client>>,
}

#[derive(Clone)]
struct Client {
    updates: mpsc::WeakSender<Reply>,
    /// The last event that it was sent.
    progress: watch::Receiver<Seq>,
}

impl Default for Console {
    fn default() -> Self {
        let (input, unread) = mpsc::channel(4);
        Self { input, unread: Mutex::new(unread), client: watch::Sender::default() }
    }
}

impl Console {
    pub(crate) fn attach(&self, updates: &mpsc::Sender<Reply>, progress: watch::Receiver<Seq>) {
        self.client.send_replace(Some(Client { updates: updates.downgrade(), progress }));
    }

    /// Whether a client attaches in time.
    pub(crate) async fn has_client(&self) -> bool {
        tokio::time::timeout(PATIENCE, self.client.subscribe().wait_for(Option::is_some)).await.is_ok()
    }

    /// Hands the client output that follows event `after` and is not logged. Waits for as long as the client is slow.
    pub(crate) async fn send(&self, after: Seq, delta: Delta) {
        let Some(mut client) = self.client.borrow().clone() else { return };
        if client.progress.wait_for(|sent| *sent >= after).await.is_ok()
            && let Some(updates) = client.updates.upgrade()
        {
            // A client that has gone away misses nothing that it wants.
            let _ = updates.send(Box::new(Ok(Update { update: Some(update::Update::Delta(delta)) }))).await;
        }
    }
}
