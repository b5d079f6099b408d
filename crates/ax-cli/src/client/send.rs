//! Sends a stream of requests that a blocking producer reads from files.

use std::io;

use anyhow::Result;
use futures::stream::BoxStream;
use futures::{StreamExt, stream};
use tokio::sync::mpsc;
use tonic::{Response, Status};

/// Makes a call with what `produce` sends from a thread of its own.
///
/// The stream ends only if `produce` succeeds, so that the server never takes a part for the whole.
pub(crate) async fn send_all<Request: Send + 'static, T>(
    produce: impl FnOnce(&mut dyn FnMut(Request) -> io::Result<()>) -> Result<()> + Send + 'static,
    call: impl AsyncFnOnce(BoxStream<'static, Request>) -> Result<Response<T>, Status>,
) -> Result<T> {
    let (sender, receiver) = mpsc::channel(4);
    let producer = tokio::task::spawn_blocking(move || {
        let send = |request| sender.blocking_send(request).map_err(|_| io::Error::from(io::ErrorKind::BrokenPipe));
        let produced = produce(&mut |request| send(Some(request))).and_then(|()| Ok(send(None)?));
        // If the server stopped reading, its response has the reason.
        if sender.is_closed() { Ok(()) } else { produced }
    });
    let requests = stream::unfold(receiver, async |mut receiver| match receiver.recv().await {
        Some(request) => Some((request?, receiver)),
        None => std::future::pending().await,
    });
    tokio::select! {
        response = call(requests.boxed()) => Ok(response?.into_inner()),
        Err(error) = async { producer.await? } => Err(error),
    }
}
