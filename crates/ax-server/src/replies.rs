//! The answers of gRPC handlers, single and streamed.

use ax_engine::actor;
use ax_engine::error::Error;
use ax_engine::node::Node;
use futures::StreamExt;
use futures::stream::BoxStream;
use tokio::sync::{broadcast, mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use crate::error::Result;

pub(crate) type Answer<T> = Result<tonic::Response<T>, Status>;
pub(crate) type Replies<T> = BoxStream<'static, Result<T, Status>>;

pub(crate) async fn answer<T>(work: impl Future<Output = Result<T>>) -> Answer<T> {
    Ok(tonic::Response::new(work.await?))
}

/// The sending end of a streamed answer. Replies are boxed, because even an idle channel allocates 32 slots.
pub(crate) struct Outbox<T>(mpsc::Sender<Box<Result<T, Status>>>);

impl<T> Outbox<T> {
    pub(crate) async fn send(&self, reply: T) -> Result<()> {
        Ok(self.0.send(Box::new(Ok(reply))).await.map_err(|_| Error::Aborted("the client went away".into()))?)
    }

    /// Like [`Outbox::send`], for a blocking thread.
    pub(crate) fn send_blocking(&self, reply: T) -> std::io::Result<()> {
        self.0.blocking_send(Box::new(Ok(reply))).map_err(|_| std::io::Error::other("the client went away"))
    }
}

/// Streams what `produce` sends, and then its error if it has one. It is dropped if the client goes away.
pub(crate) fn stream<T, F>(produce: impl FnOnce(Outbox<T>) -> F) -> Replies<T>
where
    T: Send + 'static,
    F: Future<Output = Result<()>> + Send + 'static,
{
    let (sender, receiver) = mpsc::channel(4);
    // Without the box, the task would reserve space for this future twice.
    let producing = Box::pin(actor::inherit(produce(Outbox(sender.clone()))));
    tokio::spawn(async move {
        let result = tokio::select! {
            result = producing => result,
            () = sender.closed() => return,
        };
        if let Err(error) = result {
            let _ = sender.send(Box::new(Err(error.into()))).await;
        }
    });
    ReceiverStream::new(receiver).map(|reply| *reply).boxed()
}

/// The next change for a watch.
pub(crate) async fn next_change<T: Clone>(node: &Node, changes: &mut broadcast::Receiver<T>) -> Result<T, Error> {
    tokio::select! {
        biased;
        change = changes.recv() => change.map_err(|_| Error::Aborted("the watch fell behind; start it again".into())),
        () = node.stopping.cancelled() => Err(Error::Stopping),
    }
}
