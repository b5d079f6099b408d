//! The server's end of the link to a gVisor guest, which it closes for the time of a checkpoint.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UdpSocket;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::time::timeout;

use crate::control::Control;
use crate::egress::DNS;
use crate::error::{Context, Error};
use crate::link::messages::{GuestRequest, MAX_CONNECTIONS};
use crate::link::{Link, NEW_LINK, SAME_LINK, Side, Substream, splice};
use crate::stream::{Input, Output};
use crate::wire::Request;

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub(super) struct Connection {
    pub(super) link: Arc<Link>,
    /// Who waits for the link to be closed.
    closers: mpsc::UnboundedSender<oneshot::Sender<Closed>>,
}

/// The pipes are empty, and the relay waits in a read. Dropping this ends the link, and with it the relay.
#[derive(Debug)]
pub(super) struct Closed(oneshot::Sender<()>);

impl Closed {
    pub(super) fn reopen(self) {
        // If the link has ended, the next request says so.
        let _ = self.0.send(());
    }
}

impl Connection {
    /// Starts the task that runs the link on the standard streams of `runsc`, and serves the guest's requests.
    pub(super) fn open(outer: Arc<Control>, mut input: Input, output: Output) -> Self {
        let ((link, mut frames), permits) = (Link::new(Side::Server), Arc::new(Semaphore::new(2 * MAX_CONNECTIONS)));
        let mut accept = move |request, mut substreams: Vec<Substream>| {
            if let (Some(substream), Ok(permit)) = (substreams.pop(), permits.clone().try_acquire_owned()) {
                let outer = outer.clone();
                tokio::spawn(async move {
                    match request {
                        GuestRequest::Dial(address) => dial(&outer, address, substream).await,
                        GuestRequest::LookUp => drop(timeout(LOOKUP_TIMEOUT, look_up(&outer, substream)).await),
                    }
                    drop(permit);
                });
            }
        };
        let (running, (closers, mut waiting)) = (link.clone(), mpsc::unbounded_channel::<oneshot::Sender<Closed>>());
        tokio::spawn(async move {
            let (mut output, mut greeting) = (BufReader::new(output), NEW_LINK);
            let _: Option<()> = async {
                loop {
                    input.write_u8(greeting).await.ok()?;
                    running.run(&mut frames, &mut output, &mut input, &mut accept).await.ok()?;
                    // The relay says when it is ready for a checkpoint.
                    output.read_u8().await.ok()?;
                    let (reopen, reopened) = oneshot::channel();
                    waiting.try_recv().ok()?.send(Closed(reopen)).ok()?;
                    reopened.await.ok()?;
                    greeting = SAME_LINK;
                }
            }
            .await;
            // However the link ends, the sandbox is then seen as stopped.
            running.end();
        });
        Self { link, closers }
    }

    pub(super) async fn close(&self) -> Result<Closed, Error> {
        let (closer, closed) = oneshot::channel();
        self.closers.send(closer).map_err(|_| Error::Stopped)?;
        self.link.close();
        closed.await.map_err(|_| Error::Stopped)
    }
}

async fn dial(outer: &Control, address: SocketAddr, substream: Substream) {
    let dialled = async { outer.socket(address.is_ipv6()).await?.connect(address).await.context("connect") }.await;
    substream.0.send_message(&dialled.as_ref().map(drop));
    if let Ok(mut stream) = dialled {
        splice(&mut stream, substream, ()).await;
    }
}

async fn look_up(outer: &Control, (sender, mut receiver): Substream) -> Option<()> {
    let socket = UdpSocket::from_std(outer.descriptor(Request::OpenDatagramSocket).await.ok()?.into()).ok()?;
    socket.send_to(&receiver.item().await?, DNS).await.ok()?;
    let mut answer = vec![0; 4096];
    let length = socket.recv(&mut answer).await.ok()?;
    sender.send(&answer[..length]);
    Some(())
}
