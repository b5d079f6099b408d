//! Listens in the guest's network for what is meant for the server or the gateway, and forwards it over the link.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use rustix::net::sockopt::{ip_original_dst, ipv6_original_dst, set_socket_linger};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::sync::{Mutex, Semaphore, watch};
use tokio::time::{Instant, sleep, sleep_until};

use super::redirect;
use crate::egress::{DNS, PROXY};
use crate::error::{Context, Error};
use crate::inside::capture::REDIRECT_PORT;
use crate::link::messages::{GuestRequest, MAX_CONNECTIONS};
use crate::link::{Link, Substream, splice};

/// gVisor restores a closed connection that is still in TIME_WAIT before the relay has set the routes again, and
/// crashes if it led to another address than the loopback's.
const TIME_WAIT: Duration = Duration::from_secs(61);
/// How long an answer that is already on its way gets to arrive before the connections are cut.
const CLOSE_DELAY: Duration = Duration::from_millis(50);

/// The guest's network, which lasts until its link is closed.
pub(super) struct Network {
    link: Arc<Link>,
    /// Each task that has a socket holds a receiver.
    is_disconnected: watch::Sender<bool>,
    /// Each connection holds a receiver for as long as the guest may send on it.
    sending: watch::Sender<()>,
    permits: Arc<Semaphore>,
    /// The time at which the latest redirected connection leaves TIME_WAIT.
    time_wait_ends: Mutex<Instant>,
}

impl Network {
    pub(super) fn new(link: Arc<Link>) -> Arc<Self> {
        let (permits, time_wait_ends) = (Arc::new(Semaphore::new(MAX_CONNECTIONS)), Mutex::new(Instant::now()));
        Arc::new(Self {
            link,
            is_disconnected: watch::Sender::new(false),
            sending: watch::Sender::new(()),
            permits,
            time_wait_ends,
        })
    }

    /// Sends all TCP and DNS to the gateway.
    pub(super) async fn capture(self: &Arc<Self>) -> Result<(), Error> {
        const ACTION: &str = "listen in the sandbox";
        redirect::start().context("redirect the connections of a gVisor sandbox")?;
        self.listen(PROXY.port()).await?;
        for address in
            [SocketAddr::from((Ipv4Addr::LOCALHOST, REDIRECT_PORT)), (Ipv6Addr::LOCALHOST, REDIRECT_PORT).into()]
        {
            tokio::spawn(self.clone().accept(TcpListener::bind(address).await.context(ACTION)?, true));
        }
        tokio::spawn(self.clone().answer_lookups(Arc::new(UdpSocket::bind(DNS).await.context(ACTION)?)));
        Ok(())
    }

    pub(super) async fn listen(self: &Arc<Self>, port: u16) -> Result<(), Error> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await;
        tokio::spawn(
            self.clone().accept(listener.context(format_args!("listen on port {port} in the sandbox"))?, false),
        );
        Ok(())
    }

    pub(super) async fn connect(&self, port: u16) -> Result<TcpStream, Error> {
        // A program that binds "localhost" may have taken only ::1.
        let addresses = [SocketAddr::from((Ipv4Addr::LOCALHOST, port)), (Ipv6Addr::LOCALHOST, port).into()];
        TcpStream::connect(addresses.as_slice()).await.map_err(|_| Error::NotListening { port })
    }

    pub(super) async fn join(&self, mut stream: TcpStream, substream: Substream) {
        self.until_disconnected(async move { splice(&mut stream, substream, ()).await }).await;
    }

    pub(super) async fn all_sent(&self) {
        self.sending.closed().await;
    }

    /// Closes every socket, and returns once the network can be checkpointed.
    pub(super) async fn disconnect(&self) {
        sleep(CLOSE_DELAY).await;
        self.is_disconnected.send_replace(true);
        self.is_disconnected.closed().await;
        let time_wait_ends = *self.time_wait_ends.lock().await;
        sleep_until(time_wait_ends).await;
    }

    async fn until_disconnected<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let mut is_disconnected = self.is_disconnected.subscribe();
        tokio::select! {
            biased;
            () = async { drop(is_disconnected.wait_for(|is_disconnected| *is_disconnected).await) } => None,
            result = work => Some(result),
        }
    }

    async fn accept(self: Arc<Self>, listener: TcpListener, is_redirected: bool) {
        let accepting = async {
            while let Ok(permit) = self.permits.clone().acquire_owned().await {
                let Ok((stream, _)) = listener.accept().await else {
                    sleep(Duration::from_millis(100)).await;
                    continue;
                };
                let (network, sending) = (self.clone(), self.sending.subscribe());
                tokio::spawn(async move {
                    network.forward(stream, is_redirected, sending).await;
                    drop(permit);
                });
            }
        };
        self.until_disconnected(accepting).await;
    }

    async fn forward(&self, mut stream: TcpStream, is_redirected: bool, sending: watch::Receiver<()>) {
        let passing = async {
            let address = if is_redirected { destination(&stream) } else { stream.local_addr() };
            let ((), substream) = self.link.request(&GuestRequest::Dial(address.ok()?)).await.ok()?;
            splice(&mut stream, substream, sending).await;
            Some(())
        };
        match self.until_disconnected(passing).await {
            Some(Some(())) if is_redirected => *self.time_wait_ends.lock().await = Instant::now() + TIME_WAIT,
            // A reset leaves nothing in TIME_WAIT.
            _ if is_redirected => drop(set_socket_linger(&stream, Some(Duration::ZERO))),
            _ => {}
        }
    }

    async fn answer_lookups(self: Arc<Self>, socket: Arc<UdpSocket>) {
        let mut query = vec![0; 4096];
        let answering = async {
            loop {
                let Ok((length, requester)) = socket.recv_from(&mut query).await else { continue };
                let ([(sender, mut receiver)], network, socket) =
                    (self.link.open(&GuestRequest::LookUp), self.clone(), socket.clone());
                sender.send(&query[..length]);
                let answer = async move { socket.send_to(&receiver.item().await?, requester).await.ok() };
                tokio::spawn(async move { network.until_disconnected(answer).await });
            }
        };
        self.until_disconnected::<()>(answering).await;
    }
}

fn destination(stream: &TcpStream) -> io::Result<SocketAddr> {
    Ok(if stream.local_addr()?.is_ipv4() { ip_original_dst(stream)?.into() } else { ipv6_original_dst(stream)?.into() })
}
